"""Tracing is right whatever torch's settings and the weights' precision, and leaves those settings alone."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from architectures import Custom, ScaledGradient, labelled, padded, vectors
from leaveout import InvalidArgument
from oracle import Oracle, assert_close, next_token_loss


def settings():
    backends = torch.backends
    return (
        (backends.opt_einsum.enabled, backends.opt_einsum.strategy, backends.opt_einsum.is_available()),
        (backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled, backends.cudnn.enabled),
        (backends.cudnn.conv.fp32_precision, backends.cudnn.rnn.fp32_precision, torch.get_float32_matmul_precision()),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        (torch.get_default_dtype(), torch.get_default_device(), torch.get_rng_state().tolist()),
        (torch.distributions.Distribution._validate_args, nn.modules.transformer._detect_is_causal_mask),
    )


@contextmanager
def changed(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


CONVOLUTIONS = torch.backends.cudnn.conv
SETTINGS = {
    "none": nullcontext,
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "bfloat16": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
    "another device": lambda: torch.device("meta"),
    "greedy einsum": lambda: patch.object(torch.backends.opt_einsum, "strategy", "greedy"),
    "exact convolutions": lambda: changed(
        lambda: CONVOLUTIONS.fp32_precision, lambda value: setattr(CONVOLUTIONS, "fp32_precision", value), "ieee"
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_torchs_settings_change_no_score_and_are_kept(client, name):
    pytest.importorskip("opt_einsum")

    def forward(m, x):
        return m.last(torch.einsum("bti,ij,bsj->bj", m.first(x).tanh(), m.mix, x))

    parts = {"first": nn.Linear(4, 4), "mix": nn.Parameter(torch.randn(4, 4) / 9), "last": nn.Linear(4, 3)}
    module, train, loss, plain_loss = labelled(Custom(forward, **parts), vectors(2, 4))
    branching, longer = Custom(lambda m, x: forward(m, x if x.sum() < 99 else -x), **parts), (vectors(5, 4), train[1])
    with SETTINGS[name]():
        before = settings()
        scores = client.register("settings", module, train, loss=loss, damping=0.1).scores(longer)
        assert settings() == before
        with pytest.raises(InvalidArgument, match="cannot be exported"):
            client.register("settings", branching, train, loss=loss)
        assert settings() == before
    assert_close(scores, Oracle(module, train, plain_loss).scores(longer, damping=0.1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_trained_adapter_on_a_half_precision_llama(client, dtype):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=11, initializer_range=0.3, num_key_value_heads=1, **sizes)
    base = hf.LlamaForCausalLM(config).to(dtype)
    module = peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules=["q_proj", "v_proj"]))
    inputs = padded()
    inputs["attention_mask"][-1] = 1  # without padding, the module and its trace use different attention kernels
    train = inputs, inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    optimiser, losses = torch.optim.AdamW(module.parameters(), 0.02), []
    for _ in range(30):
        optimiser.zero_grad()
        losses.append(module(**inputs, labels=train[1]).loss)
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.8 * losses[0]
    assert {(p.requires_grad, p.dtype) for p in module.parameters()} == {(True, torch.float32), (False, dtype)}
    model = client.register("adapter", module, train, loss="causal_lm", damping=0.1)
    assert_close(model.scores(train), Oracle(module, train, next_token_loss).scores(train, damping=0.1), 1e-4)


@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: ScaledGradient.apply(x, 0.97), "gradient of 'first.weight'"),
        (lambda x: x + x.mean(0) / 20, "depend on the other rows"),
    ],
)
def test_half_precision_hides_no_fault(client, first, step, message):
    parts = {"first": nn.Linear(4, 5).to(first), "last": nn.Linear(5, 3).bfloat16()}
    module = Custom(lambda m, x: m.last(step(m.first(x)).bfloat16()), **parts)
    with pytest.raises(InvalidArgument, match=message):
        client.register("faulty", module, labelled(module, vectors(4))[1], loss="cross_entropy")


def test_a_module_that_runs_only_under_autocast(client):
    module, train, loss, _ = labelled(nn.Sequential(nn.Linear(4, 5).bfloat16(), nn.Linear(5, 3)), vectors(4))
    with torch.autocast("cpu", torch.bfloat16):
        model = client.register("mixed", module, train, loss=loss, damping=0.1)
    assert_close(model.scores(train), Oracle(module, train, F.cross_entropy).scores(train, damping=0.1))
