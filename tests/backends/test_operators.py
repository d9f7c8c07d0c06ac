"""Ordinary PyTorch is on the allow-list: each layer, function and loss gives the oracle's scores.

A linear layer comes before each one, so that its first and second derivatives are both exercised.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from architectures import Custom, vectorised  # noqa: F401
from leaveout_server.backends.graph import operators
from oracle import Oracle, assert_close

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("vectorised")]

torch.manual_seed(0)  # the cases below are made on import
FLAT, LINE, PLANE, VOLUME = (4,), (2, 4), (2, 4, 4), (2, 2, 4, 4)
BY_AXES = {"1d": LINE, "2d": PLANE, "3d": VOLUME}


def each_axes(name, *arguments, **options):
    return {name + axes: (getattr(nn, name + axes)(*arguments, **options), shape) for axes, shape in BY_AXES.items()}


def named(names, shape, *arguments):
    return {name: (getattr(nn, name)(*arguments), shape) for name in names.split()}


def unpooled(axes):
    def forward(x):
        pooled, places = getattr(F, "max_pool" + axes)(x, 2, return_indices=True)
        return getattr(F, "max_unpool" + axes)(pooled, places, 2)

    return forward


def with_layer(layer, forward):
    return Custom(lambda m, x: forward(m.layer, x), layer=layer)


def order(x):
    return x.argsort(-1)


def written_in_place(x):
    out = x.new_empty(len(x), 3, 4)
    out[:, 0], out[:, 1:] = x[:, 1], x
    out.mul_(2).clamp_(-1, 1).masked_fill_(out > 0.9, 0)
    return out


def filled(x):
    out = x.sin()
    out[:, 0, 0] = 2
    out[:, 1, 1].zero_()
    return out.masked_fill(x > 0.5, x.new_tensor(3.0))


ACTIVATIONS = """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU
    RReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Dropout AlphaDropout"""
TRANSFORMER = {"dim_feedforward": 4, "batch_first": True}

GROUPS = {
    "activations": {**named(ACTIVATIONS, FLAT), **named("Softmax LogSoftmax Softmin", FLAT, 1)}
    | {"Threshold": (nn.Threshold(0.1, 2), FLAT), "tanh GELU": (nn.GELU("tanh"), FLAT)},
    "in-place activations": {
        name: (with_layer(getattr(nn, name)(inplace=True), lambda layer, x: layer(x * 2)), FLAT)
        for name in "CELU ELU Hardsigmoid Hardswish Hardtanh LeakyReLU Mish RReLU ReLU6 SELU SiLU Dropout".split()  # noqa: SIM905
    },
    "pooling": each_axes("MaxPool", 2) | each_axes("AvgPool", 2) | each_axes("LPPool", 2, 2),
    "adaptive pooling": each_axes("AdaptiveMaxPool", 3) | each_axes("AdaptiveAvgPool", 3),
    "unpooling": {axes: (unpooled(axes), shape) for axes, shape in BY_AXES.items()},
    "padding": each_axes("ReflectionPad", 1) | each_axes("ReplicationPad", 1) | each_axes("CircularPad", 1),
    "constant padding": each_axes("ConstantPad", 1, 0.5) | each_axes("ZeroPad", 1) | each_axes("Dropout"),
    "norms": each_axes("BatchNorm", 2)
    | each_axes("InstanceNorm", 2, affine=True)
    | {
        "tracked InstanceNorm": (nn.InstanceNorm1d(2, track_running_stats=True), LINE),
        "GroupNorm": (nn.GroupNorm(1, 2), PLANE),
        "LayerNorm": (nn.LayerNorm((2, 4), bias=False), LINE),
        "RMSNorm": (nn.RMSNorm(4), LINE),
        "LocalResponseNorm": (nn.LocalResponseNorm(2), PLANE),
        "SyncBatchNorm": (nn.SyncBatchNorm(2), PLANE),
    },
    "norms after an in-place step": {
        name: (nn.Sequential(layer, nn.ReLU(inplace=True), nn.Dropout2d()), PLANE)
        for name, layer in {
            "BatchNorm": nn.BatchNorm2d(2),
            "InstanceNorm": nn.InstanceNorm2d(2, affine=True),
            "tracked": nn.InstanceNorm2d(2, track_running_stats=True),
            "GroupNorm": nn.GroupNorm(2, 2),
        }.items()
    },
    "convolutions": each_axes("ConvTranspose", 2, 1, 2) | each_axes("Conv", 2, 1, 2, padding="valid"),
    "images": named("Softmax2d FeatureAlphaDropout", PLANE)
    | named("PixelUnshuffle ChannelShuffle Unfold", PLANE, 2)
    | {
        "PixelShuffle": (nn.PixelShuffle(2), (4, 2, 4)),
        "Fold": (nn.Fold(3, 2), (4, 4)),
        "grid_sample": (lambda x: F.grid_sample(x, F.affine_grid(x[:, :, 0, :3], x.shape)), PLANE),
    },
    "resizing": {
        f"{mode} {len(shape)}": (nn.Upsample(scale_factor=1.5, mode=mode), shape)
        for mode, shapes in {
            "nearest": BY_AXES.values(),
            "nearest-exact": BY_AXES.values(),
            "linear": [LINE],
            "bilinear": [PLANE],
            "bicubic": [PLANE],
            "trilinear": [VOLUME],
            "area": [PLANE],
        }.items()
        for shape in shapes
    }
    | {"antialias": (lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True), PLANE)},
    "sequences": {
        "RNN": (with_layer(nn.RNN(4, 2, batch_first=True), lambda layer, x: layer(x)[1][0]), LINE),
        "ReLU RNN": (with_layer(nn.RNN(4, 5, 1, "relu", False), lambda f, x: f(x.transpose(0, 1))[0].sum(0)), LINE),
        "RNNCell": (nn.RNNCell(4, 2), FLAT),
        "GRUCell": (with_layer(nn.GRUCell(4, 2), lambda cell, x: cell(x, cell(x))), FLAT),
        "LSTMCell": (with_layer(nn.LSTMCell(4, 2), lambda cell, x: cell(x, cell(x))[1]), FLAT),
        "Transformer": (with_layer(nn.Transformer(4, 2, 1, 1, **TRANSFORMER), lambda layer, x: layer(x, x)), LINE),
        "causal encoder": (
            with_layer(
                nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, **TRANSFORMER), 1),
                lambda layer, x: layer(x, mask=torch.ones(x.shape[1], x.shape[1]).triu(1).bool()),
            ),
            (3, 4),
        ),
        "masked encoder": (
            with_layer(
                nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, **TRANSFORMER), 1),
                lambda layer, x: layer(x, src_key_padding_mask=x[..., 0] > x[:, :1, 0]),
            ),
            (3, 4),
        ),
    },
    "tables": {
        **{
            f"{mode} bag": (
                with_layer(nn.EmbeddingBag(4, 2, mode=mode), lambda f, x: f(order(x)[:, :2]) * x[:, :2]),
                FLAT,
            )
            for mode in ("sum", "mean", "max")
        },
        "Embedding": (with_layer(nn.Embedding(4, 4), lambda f, x: f(order(x)) * x[..., None]), FLAT),
        "one_hot": (lambda x: F.one_hot(x.argmax(1), 4) * x, FLAT),
    },
    "reparametrised weights": {
        "weight_norm": (parametrizations.weight_norm(nn.Linear(4, 2)), FLAT),
        "spectral_norm": (parametrizations.spectral_norm(nn.Linear(4, 2)), FLAT),
        "orthogonal": (parametrizations.orthogonal(nn.Linear(4, 4)), FLAT),
    },
    "pairs": {
        "Bilinear": (with_layer(nn.Bilinear(4, 4, 2), lambda layer, x: layer(x[:, 0], x[:, 1])), LINE),
        "cosine_similarity": (lambda x: F.cosine_similarity(x[:, 0], x[:, 1]), LINE),
        "pairwise_distance": (lambda x: F.pairwise_distance(x[:, 0], x[:, 1]), LINE),
        "cdist": (lambda x: torch.cdist(x, x.sin() + 1), LINE),
        "normalize": (F.normalize, FLAT),
        "einsum": (lambda x: torch.einsum("bij,bkj,bkl->bil", x, x, x), LINE),
        "bmm": (lambda x: torch.baddbmm(x[:, :, :2], x, x.mT) @ x, LINE),
        "solve": (lambda x: torch.linalg.solve(x @ x.mT + torch.eye(2), x), LINE),
        "fft": (lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2) + torch.fft.fft2(x).real, LINE),
    },
    "tensor methods": {
        "statistics": (lambda x: torch.stack([x.std(1), x.var(1), x.amax(1), x.logsumexp(1), x.norm(dim=1)], 1), FLAT),
        "ranks": (
            lambda x: torch.cat([x.topk(2).values, x.sort().values, x.max(1, True).values, x.cumsum(1)], 1),
            FLAT,
        ),
        "gathers": (lambda x: x.gather(1, order(x)) + x.take_along_dim(order(x), 1) + x[:, [1, 1, 0, -1]], FLAT),
        "scatters": (lambda x: x.scatter(1, order(x), x.sin()) + x.scatter_add(1, order(x) // 2, x), FLAT),
        "shapes": (
            lambda x: torch.cat([*x.chunk(2, 2), x.flip(1).roll(1, 2).tril(), x.repeat_interleave(2, 2)], 2),
            LINE,
        ),
        "logic": (lambda x: torch.where((x > 0) & ~(x > 1) | (x < -1), x, x.sign()) * (x != 0).to(x.dtype), FLAT),
        "positions": (lambda x: x * torch.arange(4).float().add(1).log() + torch.linspace(0, 1, 4), FLAT),
        "a constant beside an in-place step": (lambda x: x.sin().add_(1) / torch.tensor(2.0).sqrt(), FLAT),
        "NumPy on a length": (lambda x: x.sum(1) / np.sqrt(x.shape[1]), LINE),
        "data": (lambda x: x * x.data.cos(), FLAT),
        "matrices": (
            lambda x: (x @ x.mT + torch.eye(2)).inverse() * (x @ x.mT + torch.eye(2)).logdet()[:, None, None],
            LINE,
        ),
        "assignment": (written_in_place, LINE),
        "fills": (filled, LINE),
        "isin": (lambda x: x * torch.isin(order(x), torch.tensor([0, 3]), invert=True), FLAT),
        "log_ndtr": (lambda x: torch.special.log_ndtr(x * 9), FLAT),
        "renorm": (lambda x: x.renorm(2, 0, 1.5), LINE),
        "addr": (lambda x: torch.stack([torch.addr(own, own[:, 0], own[1], beta=2, alpha=3) for own in x]), LINE),
        "a global mean, channels last": (lambda x: F.adaptive_avg_pool1d(x.mT, 1), LINE),
    },
}


def check(client, module, train, loss, plain_loss):
    model = client.register("operators", module, train, loss=loss, damping=0.1, curvature="exact")
    expected = Oracle(module, train, plain_loss).scores(train, damping=0.1)
    assert_close(model.scores(train), expected)
    assert not any("row by row" in note for note in model.info.notes)
    return model, expected


@pytest.mark.parametrize(("group", "name"), [(group, name) for group, cases in GROUPS.items() for name in cases])
def test_layers_and_functions(client, group, name):
    middle, shape = GROUPS[group][name]

    def forward(m, x):
        flat = m.middle(m.first(x)).reshape(len(x), -1)
        return (flat * torch.arange(flat.shape[1]).cos()).sum(1)

    module, train = Custom(forward, first=nn.Linear(4, 4), middle=middle), (torch.randn(3, *shape), torch.randn(3))
    model, expected = check(client, module, train, "mse", F.mse_loss)
    if name not in ("grid_sample",):
        assert_close(model.scores(train, refine=2), expected)


SIGNS, CHANCES, LABELS = torch.tensor([[1.0, -1, 1]] * 4), torch.rand(4, 3).softmax(1), torch.tensor([0, 2, 1, 2])
LOSSES = {
    "L1Loss": (nn.L1Loss(), CHANCES),
    "HuberLoss": (nn.HuberLoss(delta=0.5), CHANCES),
    "SmoothL1Loss": (nn.SmoothL1Loss(), CHANCES),
    "SoftMarginLoss": (nn.SoftMarginLoss(), SIGNS),
    "HingeEmbeddingLoss": (nn.HingeEmbeddingLoss(), SIGNS),
    "MultiLabelSoftMarginLoss": (nn.MultiLabelSoftMarginLoss(), SIGNS.relu()),
    "PoissonNLLLoss": (nn.PoissonNLLLoss(), CHANCES),
    "pos_weight": (lambda o, t: F.binary_cross_entropy_with_logits(o, t, pos_weight=o.new_tensor([1, 2, 3])), CHANCES),
    "BCELoss": (lambda o, t: F.binary_cross_entropy(o.sigmoid(), t), CHANCES),
    "NLLLoss": (lambda o, t: F.nll_loss(o.log_softmax(1), t), LABELS),
    "KLDivLoss": (lambda o, t: F.kl_div(o.log_softmax(1), t, reduction="batchmean"), CHANCES),
    "GaussianNLLLoss": (lambda o, t: F.gaussian_nll_loss(o, t, torch.ones_like(o) * 2), CHANCES),
    "MarginRankingLoss": (lambda o, t: F.margin_ranking_loss(o[:, 0], o[:, 1], t[:, 0], margin=2), SIGNS),
    "summed class weights": (lambda o, t: F.cross_entropy(o, t, o.new_tensor([1, 2, 3]), reduction="sum"), LABELS),
    "smoothed soft labels": (lambda o, t: F.cross_entropy(o, t, o.new_tensor([1, 2, 3]), label_smoothing=0.2), CHANCES),
    "a distribution": (lambda o, t: -torch.distributions.Categorical(logits=o).log_prob(t).mean(), LABELS),
    "ignore_index": (lambda o, t: F.cross_entropy(o, t, ignore_index=1, reduction="none"), LABELS),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(client, name):
    plain, targets = LOSSES[name]

    def loss(outputs, targets):  # doubled, so that no built-in loss stands in for its operators
        return 2 * plain(outputs, targets)

    model, _ = check(client, nn.Linear(4, 3), (torch.randn(4, 4), targets), loss, loss)
    assert model.info.loss == "custom"


def test_multi_margin_loss(client):
    def plain(outputs, label):  # PyTorch's has no second derivative for the oracle to take
        return ((1 - outputs[0, label] + outputs).relu().square().sum() - 1) / 3

    check(client, nn.Linear(4, 3), (torch.randn(4, 4), LABELS), nn.MultiMarginLoss(p=2), plain)


@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss(), nn.CrossEntropyLoss(label_smoothing=1e-12)])
@pytest.mark.parametrize("classes_last", [False, True])
def test_every_counted_position_weighs_the_same(client, loss, classes_last):
    """As in torch's mean over a batch. There are as many positions as classes, so only the trace tells them apart."""
    x, labels = torch.randn(4, 3, 2), torch.randint(3, (4, 3))
    labels[0, :2] = -100
    turned = classes_last and loss == "cross_entropy"
    module = nn.Linear(2, 3) if turned else Custom(lambda m, x: m.layer(x).mT, layer=nn.Linear(2, 3))
    counts = (labels >= 0).sum(1).double()
    oracle = Oracle(
        module, (x, labels), lambda o, t: F.cross_entropy(o.mT if turned else o, t), 0, counts / counts.mean()
    )
    model = client.register("positions", module, (x, labels), loss=loss, damping=0.1)
    assert_close(model.scores((x, labels)), oracle.scores((x, labels), damping=0.1))


def test_every_listed_operator_exists_and_is_not_random():
    for name in operators.ATEN:
        packet = getattr(torch.ops.aten, name)
        assert all(torch.Tag.nondeterministic_seeded not in getattr(packet, form).tags for form in packet.overloads())
