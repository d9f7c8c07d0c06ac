"""Tiny models of every kind that influence tools get wrong. Each case is (module, rows, loss name, plain loss)."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oracle import next_token_loss

ROWS = 8


@pytest.fixture
def vectorised(capfd, recwarn):
    """Fails a test in which vmap falls back to a loop over rows."""
    yield
    assert "performance drop" not in capfd.readouterr().err + str([str(warning.message) for warning in recwarn])


def labelled(module, inputs):
    return module, (inputs, torch.arange(ROWS) % 3), "cross_entropy", F.cross_entropy


def vectors(*shape):
    return torch.randn(ROWS, *shape)


def tokens(length=5, vocabulary=11):
    return torch.randint(vocabulary, (ROWS, length))


def padded(length=6):
    mask = (torch.arange(length) < torch.randint(2, length + 1, (ROWS, 1))).long()
    return {"input_ids": (tokens(length, 10) + 1) * mask, "attention_mask": mask}


class Custom(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.step = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.step(self, x)


def with_head(layer, *shape):
    x = vectors(*shape)
    return labelled(nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(layer(x)[0].numel(), 3)), x)


def frozen_and_unused():
    parts = {"first": nn.Linear(4, 5).requires_grad_(False), "idle": nn.Linear(2, 2), "last": nn.Linear(5, 3)}
    return labelled(Custom(lambda m, x: m.last(m.first(x).tanh()), **parts), vectors(4))


def called_twice():
    parts = {"shared": nn.Linear(4, 4), "last": nn.Linear(4, 3)}
    return labelled(Custom(lambda m, x: m.last(m.shared(m.shared(x).tanh())), **parts), vectors(4))


def tied():
    module = Custom(lambda m, x: m.out(m.table(x).cumsum(1).tanh()), table=nn.Embedding(11, 4), out=nn.Linear(4, 11))
    module.out.weight = module.table.weight
    ids = tokens()
    return module, (ids, ids), "causal_lm", next_token_loss


def training_mode():
    norm = nn.BatchNorm2d(3)
    for statistic in (norm.running_mean, norm.running_var, norm.weight.data):
        statistic.uniform_(0.5, 2)
    return with_head(nn.Sequential(nn.Conv2d(2, 3, 3), norm, nn.Dropout()), 2, 4, 4)


def in_place():
    def forward(m, x):
        x = m.relu(m.first(x))
        hidden = m.second(x)
        hidden += x
        return m.last(m.relu(hidden))

    parts = {
        "first": nn.Linear(4, 5),
        "second": nn.Linear(5, 5),
        "last": nn.Linear(5, 3),
        "relu": nn.ReLU(inplace=True),
    }
    return labelled(Custom(forward, **parts), vectors(4))


def multihead():
    def forward(m, x):
        x = x.transpose(0, 1)  # positions first, so the batch axis is not where it usually is
        return m.last(m.across(x, m.within(x, x, x)[0], x.tanh(), need_weights=False)[0].mean(0))

    parts = {"within": nn.MultiheadAttention(4, 2), "across": nn.MultiheadAttention(4, 2), "last": nn.Linear(4, 3)}
    return labelled(Custom(forward, **parts), vectors(5, 4))


def fused_attention():
    def forward(m, x):
        heads = m.mix(m.norm(x + m.places)).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        return m.last(F.scaled_dot_product_attention(*heads, is_causal=True).mean(2).flatten(1))

    parts = {"mix": nn.Linear(4, 12), "norm": nn.LayerNorm(4), "last": nn.Linear(4, 3)}
    return labelled(Custom(forward, places=nn.Parameter(torch.randn(1, 5, 4)), **parts), vectors(5, 4))


def recurrent(layer, width):
    parts = {"table": nn.Embedding(11, 3, padding_idx=0), "layer": layer, "last": nn.Linear(width, 3)}
    return labelled(Custom(lambda m, x: m.last(m.layer(m.table(x))[0].mean(1)), **parts), tokens())


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=11,
        n_positions=16,
        n_embd=4,
        n_layer=1,
        n_head=2,
        initializer_range=0.5,
        bos_token_id=0,
        eos_token_id=0,
    )
    inputs = padded()
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    labels[::2, :2] = -100  # a masked prompt
    return GPT2LMHeadModel(config), (inputs, labels), "causal_lm", next_token_loss


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 6}
    config = BertConfig(vocab_size=11, max_position_embeddings=16, num_labels=3, initializer_range=0.5, **sizes)
    return labelled(BertForSequenceClassification(config), padded())


def lora():
    from peft import LoraConfig, get_peft_model

    base, *rest = bert()
    return get_peft_model(base, LoraConfig(r=1, target_modules=["query", "value"], init_lora_weights=False)), *rest


ARCHITECTURES = {
    "frozen and unused": frozen_and_unused,
    "rank-1 LoRA": lora,
    "grouped convolution": lambda: with_head(nn.Conv2d(4, 6, 3, groups=2), 4, 4, 4),
    "depthwise convolution": lambda: with_head(nn.Conv2d(3, 3, 2, groups=3, padding="same", bias=False), 3, 3, 3),
    "reflect padding": lambda: with_head(nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), 2, 4, 3),
    "stride and dilation": lambda: with_head(nn.Conv2d(2, 3, (2, 3), (2, 1), (1, 2), (1, 2)), 2, 5, 4),
    "1-D convolution": lambda: with_head(nn.Conv1d(2, 4, 3, stride=2, dilation=2, groups=2), 2, 9),
    "3-D convolution": lambda: with_head(nn.Conv3d(2, 2, 2, padding=(0, 1, 0)), 2, 3, 2, 3),
    "transposed convolution": lambda: with_head(nn.ConvTranspose2d(2, 2, 2, stride=2), 2, 2, 2),
    "a layer called twice": called_twice,
    "tied embedding": tied,
    "training mode": training_mode,
    "in-place operators": in_place,
    "MultiheadAttention": multihead,
    "fused attention": fused_attention,
    "LSTM": lambda: recurrent(nn.LSTM(3, 3, 2, batch_first=True, bidirectional=True, proj_size=2), 4),
    "GRU": lambda: recurrent(nn.GRU(3, 3, batch_first=True, bias=False), 3),
    "GPT-2": gpt2,
    "BERT": bert,
}


class ScaledGradient(torch.autograd.Function):
    """The identity, with a gradient that an exported graph would not have."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * gradient, None
