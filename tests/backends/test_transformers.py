"""Hugging Face models as users have them, at toy sizes."""

import copy

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import leaveout
from architectures import ARCHITECTURES, Custom, labelled, padded, tokens, vectors
from leaveout_server.backends.graph.network import GraphNetwork
from oracle import Oracle, assert_close, next_token_loss
from samples import classification, mlp
from servers import metric, serving

SIZES = {"hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(width=4):
    sizes = SIZES | {"hidden_size": width}
    config = hf.LlamaConfig(vocab_size=11, num_key_value_heads=1, initializer_range=0.5, **sizes)
    inputs = padded()
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return hf.LlamaForCausalLM(config), (inputs, labels), "causal_lm", next_token_loss


def mixtral():
    config = hf.MixtralConfig(vocab_size=11, num_key_value_heads=1, num_local_experts=3, initializer_range=0.5, **SIZES)
    module = hf.MixtralForCausalLM(config)
    module.set_experts_implementation("eager")  # the default has no float64 for the oracle
    return module, *llama()[1:]


def vit():
    config = hf.ViTConfig(image_size=4, patch_size=2, num_channels=1, num_labels=3, initializer_range=0.5, **SIZES)
    return labelled(hf.ViTForImageClassification(config), {"pixel_values": vectors(1, 4, 4)})


def resnet():
    config = hf.ResNetConfig(
        num_channels=1, embedding_size=2, hidden_sizes=[2, 3], depths=[1, 1], num_labels=3, layer_type="basic"
    )
    return labelled(hf.ResNetForImageClassification(config), {"pixel_values": vectors(1, 12, 12)})


@pytest.mark.parametrize("make", [llama, mixtral, vit, resnet])
def test_scores_equal_the_oracle(client, make):
    module, train, loss, plain_loss = make()
    model = client.register("hub", module, train, loss=loss, damping=0.1, curvature="exact")
    # Llama's own norms and rotations round to float32, whatever its weights are.
    assert_close(model.scores(train), Oracle(module, train, plain_loss).scores(train, damping=0.1), 1e-5)


def test_an_encoder_decoder(client):
    sizes = {"d_model": 4, "d_kv": 2, "d_ff": 6, "num_layers": 1, "num_heads": 2, "relative_attention_num_buckets": 8}
    module = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=11, decoder_start_token_id=0, **sizes))
    inputs, labels = padded(), tokens(4)
    labels[::2, 3:] = -100
    model = client.register("t5", module, (inputs, labels), loss="causal_lm", damping=0.1, curvature="exact")
    assert model.info.loss == "seq2seq_lm"
    oracle = Oracle(
        module, (inputs | {"labels": labels}, labels), lambda o, t: F.cross_entropy(o[0], t[0], reduction="sum")
    )
    inputs, labels = padded(9), tokens(2)
    assert_close(
        model.scores((inputs, labels)), oracle.scores((inputs | {"labels": labels}, labels), damping=0.1), 1e-5
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_adapter_on_a_half_precision_base(tmp_path, dtype):
    base, train, loss, plain_loss = llama(width=256)
    base = base.to(dtype)
    with serving(tmp_path) as (server, client):
        for _ in range(2):
            settings = peft.LoraConfig(r=1, target_modules=["v_proj"], init_lora_weights=False)
            module = peft.get_peft_model(copy.deepcopy(base), settings)
            oracle = Oracle(module, train, plain_loss)
            module.requires_grad_(False)  # as a saved adapter is loaded
            model = client.register("lora", module, train, loss=loss, damping=1.0, curvature="ekfac")
            assert_close(model.scores(train, refine=200), oracle.scores(train, damping=1.0), 2e-3)
            base_bytes = sum(parameter.nbytes for parameter in base.parameters())
            assert base_bytes < sum(blob.stat().st_size for blob in (tmp_path / "blobs").iterdir()) < 1.2 * base_bytes
        held = metric(server, "leaveout_device_memory_bytes", use="models") / 2
        assert held < 1.3 * base_bytes + 4 * 3 * 256**2  # the weights as stored, and the bases


@pytest.mark.parametrize("name", ["BERT", "GPT-2"])
def test_rows_of_different_lengths_are_batched_by_length(client, monkeypatch, name):
    module, _, loss, plain_loss = ARCHITECTURES[name]()
    lists = [(tokens(length, 10)[0] + 1).tolist() for length in [2, 9, 3, 8, 2, 12, 4, 3]]
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), batch_first=True)
    targets = ids.masked_fill(ids == 0, -100) if loss == "causal_lm" else torch.arange(8) % 3
    train = {"input_ids": ids, "attention_mask": (ids > 0).long()}, targets
    shapes, trace = [], GraphNetwork.trace
    monkeypatch.setattr(GraphNetwork, "trace", lambda self, b: (shapes.append(b.inputs[0].shape), trace(self, b))[1])
    monkeypatch.setattr("leaveout_server.passes.rows.Rows.fitting", lambda *_: 2)

    ragged = {"input_ids": lists}, lists if loss == "causal_lm" else targets
    model = client.register("ragged", module, ragged, loss=loss, damping=0.1, curvature="exact")
    assert [tuple(shape) for shape in shapes[-4:]] == [(2, 12), (2, 8), (2, 3), (2, 2)]
    assert_close(model.scores(ragged), Oracle(module, train, plain_loss).scores(train, damping=0.1))


def test_padding_that_matters_is_kept(client):
    class Unmasked(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(11, 3)

        def forward(self, input_ids, attention_mask):
            return self.table(input_ids).mean(1) * attention_mask[:, :1]

    module, train, loss, plain_loss = labelled(Unmasked(), padded())
    model = client.register("unmasked", module, train, loss=loss, damping=0.1)
    assert_close(model.scores(train), Oracle(module, train, plain_loss).scores(train, damping=0.1))


def test_token_scores_and_the_remainder_add_up(client):
    parts = {"table": nn.Embedding(11, 3), "mix": nn.Linear(3, 4), "head": nn.Linear(4, 3)}
    module, train, loss, plain = labelled(
        Custom(lambda m, x: m.head(m.mix(m.table(x)).tanh().mean(1)), **parts), tokens()
    )
    model = client.register("tokens", module, train, loss=loss, damping=0.1)
    (top,) = model.influence((train[0][:1], train[1][:1]), top_k=3, tokens=True)

    oracle = Oracle(module, train, plain)
    curvature = oracle.gauss_newton() + 0.1 * torch.eye(len(oracle.theta), dtype=torch.float64)
    direction = torch.linalg.solve(curvature, oracle.gradients(plain, train)[0]) / 8
    net = oracle.module

    def share(row, position):
        """The score through one position alone, or through the head alone."""
        hidden = net.mix(net.table(train[0][row])).tanh()
        mask = (torch.arange(5) == position)[:, None]
        loss = plain(net.head(torch.where(mask, hidden, hidden.detach()).mean(0))[None], train[1][row, None])
        named = dict(zip(oracle.shapes, torch.autograd.grad(loss, list(net.parameters())), strict=True))
        return sum((named[n] * v).sum() for n, v in oracle.named(direction).items() if ("head" in n) == (position < 0))

    assert_close(top.token_scores, [[share(row, position) for position in range(5)] for row in top.rows])
    assert_close(top.token_remainder, [share(row, -1) for row in top.rows])
    with pytest.raises(leaveout.InvalidArgument, match="first input is a sequence"):
        client.register("flat", mlp(4, 2), classification(), loss=loss).influence(classification(), tokens=True)


@pytest.mark.parametrize(("name", "curvature"), [("GPT-2", "auto"), ("GPT-2", "ekfac"), ("LSTM", "auto")])
def test_the_estimate_foretells_the_build(client, name, curvature):
    module, train, loss, _ = ARCHITECTURES[name]()
    estimate = client.estimate(module, train, loss=loss, curvature=curvature)
    info = client.register("estimated", module, train, loss=loss, curvature=curvature).info
    assert (estimate.curvature, estimate.index, estimate.index_bytes) == (info.curvature, info.index, info.index_bytes)
    assert estimate.refusal is None
    assert 4 * info.parameters < estimate.upload_bytes < estimate.device_bytes < estimate.budget_bytes
    assert estimate.build_seconds > 0


def test_a_build_that_cannot_fit_is_refused_before_its_upload(tmp_path):
    train = np.zeros((3000, 3000), np.float32), np.arange(3000) % 2
    with serving(tmp_path, memory=2**26) as (server, client):
        with pytest.raises(leaveout.ResourceExhausted, match=r"needs .* GiB for 3,003,002 scored .* budget is 0.0625"):
            client.register("big", mlp(3000, 1000, 2), train, loss="cross_entropy")
        assert metric(server, "grpc_server_started_total", grpc_method="RegisterModel") == 0
