"""Losses as people write them, against real refits of the same training code in float64."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leaveout
from oracle import assert_close
from samples import classification, mlp, regression, trained

REMOVED = [3, 17, 40, 41, 77]


def fitted(module, x, y, loss, decay=0.0, kept=slice(None), scale=1.0):
    """The minimum of the loss of one batch plus the decay, by L-BFGS and then Newton's method."""
    module, x, y = copy.deepcopy(module).double(), x[kept].double(), y[kept]
    y = y.double() if y.is_floating_point() else y
    shapes = {name: p.shape for name, p in module.named_parameters()}

    def total(theta):
        parts = zip(shapes.items(), theta.split([shape.numel() for shape in shapes.values()]), strict=True)
        outputs = torch.func.functional_call(module, {name: part.view(shape) for (name, shape), part in parts}, x)
        return scale * loss(outputs, y) + decay / 2 * theta @ theta

    theta = nn.utils.parameters_to_vector(module.parameters()).detach().requires_grad_()

    def closure():
        theta.grad = None
        (value := total(theta)).backward()
        return value

    torch.optim.LBFGS([theta], max_iter=500, line_search_fn="strong_wolfe").step(closure)
    theta = theta.detach()
    for _ in range(3):
        hessian = torch.autograd.functional.hessian(total, theta)
        theta = theta - torch.linalg.pinv(hessian, rtol=1e-11) @ torch.autograd.functional.jacobian(total, theta)
    assert torch.autograd.functional.jacobian(total, theta).norm() < 1e-9
    nn.utils.vector_to_parameters(theta, module.parameters())
    return module.requires_grad_()


def first_output(module, x):
    return module(x.double()).detach().reshape(len(x), -1)[:, 0].numpy()


def classes(count, rows=120):
    x, y = map(torch.as_tensor, classification(rows, classes=count))
    return x, y if count > 2 else y.double()[:, None]


def numbers(rows=120):
    x, y = map(torch.as_tensor, regression(rows))
    return x, y[:, None]


def with_gaps(rows=120):
    """Three targets, of which -99 is missing. The first and last rows have no gaps."""
    x, y = numbers(rows)
    targets = torch.cat([y, y.sin(), y * x[:, :1]], 1)
    targets[20:100][torch.rand(80, 3) < 0.4] = -99
    targets[40] = -99
    return x, targets


@pytest.mark.parametrize(
    ("loss", "make", "outputs"),
    [
        (nn.CrossEntropyLoss(reduction="sum"), lambda: classes(3), 3),
        (nn.MSELoss(reduction="sum"), numbers, 1),
        (lambda o, t: (o - t).cosh().log().sum(), numbers, 1),
    ],
    ids=["cross-entropy", "squares", "a function"],
)
@pytest.mark.parametrize("batch", [None, 8])
def test_l2_is_the_weight_decay_of_a_summed_loss(client, loss, make, outputs, batch):
    x, y = make()
    scale = (batch or len(x)) / len(x)
    module = fitted(nn.Linear(4, outputs), x, y, loss, 1, scale=scale)
    after = fitted(module, x, y, loss, 1, np.delete(np.arange(len(x)), REMOVED), scale)
    for l2 in (1, None):
        model = client.register("summed", module, (x, y), loss=loss, l2=l2, batch_size=batch)
        assert model.info.l2 == pytest.approx(1)
        change = model.without(REMOVED, x[:9], measure=leaveout.Output(0)).change
        assert_close(change, first_output(after, x[:9]) - first_output(module, x[:9]), 1e-5)
    if batch:
        with pytest.raises(leaveout.InvalidArgument, match="batch_size"):
            client.register("summed", module, (x, y), loss=loss, l2=1)


def masked_mean(o, t):
    mask = t != -99
    return ((o - t).square() * mask).sum() / mask.sum()


def soft_dice(o, t):
    p = o.sigmoid()
    return 1 - (2 * (p * t).sum() + 1) / (p.sum() + t.sum() + 1)


def concordance(o, t):
    o, t = o[:, 0], t[:, 0]
    covariance = ((o - o.mean()) * (t - t.mean())).mean()
    return 1 - 2 * covariance / (o.var(unbiased=False) + t.var(unbiased=False) + (o.mean() - t.mean()) ** 2)


def balanced_in_the_batch(o, t):
    each = F.binary_cross_entropy_with_logits(o, t, reduction="none")
    return ((each * t).sum() / t.sum().clamp(min=1) + (each * (1 - t)).sum() / (1 - t).sum().clamp(min=1)) / 2


def weighted_and_plain(o, t):
    return F.cross_entropy(o, t, o.new_tensor([1, 2, 5])) + 0.1 * o.square().mean()


OVER_A_BATCH = {
    "rmse": (lambda o, t: F.mse_loss(o, t).sqrt(), numbers, 1),
    "rmse by len": (lambda o, t: torch.sqrt(((o - t) ** 2).sum() / len(t)), numbers, 1),
    "rmse of each column": (lambda o, t: (o - t).square().mean(0).sqrt().mean(), lambda: two_columns(), 2),
    "norm": (lambda o, t: torch.linalg.norm(o - t), numbers, 1),
    "masked mean": (masked_mean, with_gaps, 3),
    "mean of the selected": (lambda o, t: (o - t)[t != -99].square().mean(), with_gaps, 3),
    "dice": (soft_dice, lambda: classes(2), 1),
    "r2": (lambda o, t: (o - t).square().sum() / (t - t.mean()).square().sum(), numbers, 1),
    "concordance": (concordance, numbers, 1),
    "balanced": (balanced_in_the_batch, lambda: classes(2), 1),
    "weighted and plain": (weighted_and_plain, lambda: classes(3), 3),
}


def two_columns():
    x, y = numbers()
    return x, torch.cat([y, 5 * y.sin()], 1)


@pytest.mark.parametrize("name", OVER_A_BATCH)
def test_a_function_of_sums_equals_refits(client, name):
    loss, make, outputs = OVER_A_BATCH[name]
    (x, y), first = make(), leaveout.Output(0)
    module = fitted(nn.Linear(4, outputs), x, y, loss, 0.05)
    model = client.register("sums", module, (x, y), loss=loss, l2=0.05)
    assert model.info.regime == "optimum"

    def change(rows, at=x[:9]):
        return first_output(fitted(module, x, y, loss, 0.05, rows), at) - first_output(module, at)

    everyone = np.arange(len(x))
    assert_close(model.without(REMOVED, x[:9], measure=first).change, change(np.delete(everyone, REMOVED)), 1e-5)
    left_out = model.leave_one_out([17])
    if name == "r2":
        assert "not defined for this row alone" in left_out.undefined[17]
    else:
        own = left_out.loo_output[0, 0] - first_output(module, x[17:18])
        assert_close(own, change(np.delete(everyone, 17), x[17:18]), 1e-3)
    # A score lies between the changes from taking a row once less and once more.
    slope = (change(np.delete(everyone, 17)) - change(np.append(everyone, 17))) / 2
    assert_close(model.scores(x[:9], measure=first)[:, 17], slope, 0.01)
    assert_close(model.scores(x[:9], measure=first, refine=3), model.scores(x[:9], measure=first))
    assert_close(-model.score_new((x[17:18], y[17:18]), x[:9], measure=first)[:, 0], slope, 0.01)


@pytest.mark.parametrize("curvature", ["exact", "ekfac"])
def test_rmse_on_a_network_gives_the_scores_of_the_squared_error(client, curvature):
    (x, y), network = numbers(), mlp(4, 6, 1).double()
    rmse, options = F.mse_loss(network(x), y).sqrt().item(), {"curvature": curvature, "l2": 0}
    plain = client.register("mse", network, (x, y), loss="mse", damping=0.01, **options)
    root = client.register("rmse", network, (x, y), loss=OVER_A_BATCH["rmse"][0], damping=0.005 / rmse, **options)
    assert_close(root.scores(x[:5]), plain.scores(x[:5]), 1e-3)


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: F.cross_entropy(F.normalize(o) @ F.normalize(t).mT / 0.1, torch.arange(len(o))),
        lambda o, t: F.softplus(-(o - o.mT[:1].mT.roll(1, 0)) * (t - t.roll(1, 0)).sign()).mean(),
        lambda o, t: (o - t).square().sum(1).topk(max(1, len(o) // 2)).values.mean(),
        lambda o, t: (o - t).abs().max(),
        lambda o, t: -(o[:, 0] - o[:, 0].logcumsumexp(0)).mean(),
    ],
    ids=["InfoNCE", "pairs", "hardest half", "worst", "Cox"],
)
def test_rows_that_interact_are_refused(client, loss):
    with pytest.raises(leaveout.InvalidArgument, match="rows interact"):
        client.register("interacting", nn.Linear(4, 3), (torch.randn(50, 4), torch.randn(50, 3)), loss=loss)


@pytest.mark.parametrize(
    ("last", "outputs", "loss"),
    [(nn.Sigmoid(), 1, "binary_cross_entropy"), (nn.Softmax(1), 3, "cross_entropy"), (nn.Softplus(), 1, "poisson")],
    ids=["sigmoid", "softmax", "softplus"],
)
def test_probabilities_are_not_taken_for_logits(client, last, outputs, loss):
    module = nn.Sequential(nn.Linear(4, outputs), last, nn.Flatten())
    with pytest.raises(leaveout.InvalidArgument, match=f"ends in {type(last).__name__.lower()}.*torch loss"):
        client.register("twice", module, classes(max(2, outputs)), loss=loss)


def test_torchs_own_loss_says_that_a_sigmoid_is_taken_twice(client):
    (x, y), loss = classes(2), nn.BCEWithLogitsLoss()
    module = fitted(nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), x, y, loss, 0.01)
    model = client.register("twice", module, (x, y), loss=loss, l2=0.01)
    assert model.info.loss == "binary_cross_entropy"
    losses = [top.value for top in model.influence((x, y))]
    assert np.mean(losses) == pytest.approx(loss(module(x), y).item())


class Exp(nn.Module):
    def forward(self, x):
        return x.exp()


def by_hand(p, t):
    return -(t * p.log() + (1 - t) * (1 - p).log()).mean()


SPELLINGS = {
    "BCELoss": (2, "binary_cross_entropy", nn.Sigmoid(), nn.BCELoss()),
    "squeezed": (2, "binary_cross_entropy", nn.Sigmoid(), lambda p, t: F.binary_cross_entropy(p.squeeze(), t[:, 0])),
    "by hand": (2, "binary_cross_entropy", nn.Sigmoid(), by_hand),
    "a lambda": (3, "cross_entropy", nn.Identity(), lambda o, t: F.cross_entropy(o, t)),
    "NLLLoss": (3, "cross_entropy", nn.LogSoftmax(1), nn.NLLLoss()),
    "log_softmax twice": (3, "cross_entropy", nn.LogSoftmax(-1), "cross_entropy"),
    "softmax": (3, "cross_entropy", nn.Softmax(-1), lambda p, t: F.nll_loss((p + 1e-12).log(), t)),
    "means": (2, "poisson", Exp(), nn.PoissonNLLLoss(log_input=False)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_two_spellings_of_one_model_give_the_same_answers(client, name):
    count, named, last, loss = SPELLINGS[name]
    x, y = classes(count, 60)
    network = trained(mlp(4, 12, max(2, count)), x, y.long().ravel(), 150)
    network = network if count > 2 else nn.Sequential(network, nn.Linear(2, 1))
    spelled, x = nn.Sequential(network, last), x.float()
    plain = client.register("logits", network, (x, y), loss=named)
    other = client.register("spelled", spelled, (x, y), loss=loss, measures={"first": lambda o, t: o[:, 0]})
    assert (other.info.loss, other.info.temperature) == (named, plain.info.temperature)
    assert_close(other.scores((x, y)), plain.scores((x, y)))
    # Outputs are still the module's own.
    for measure in (leaveout.Output(0), "first"):
        assert_close([top.value for top in other.influence(x, measure=measure)], first_output(spelled.double(), x))
    assert_close(other.leave_one_out().loo_output, last(torch.as_tensor(plain.leave_one_out().loo_output)))


def test_a_loss_that_is_the_squared_error_only_nearby_stays_itself(client):
    model = client.register("huber", nn.Linear(4, 1), numbers(), loss=lambda o, t: 2 * F.huber_loss(o, t, delta=30))
    assert model.info.loss == "custom"
