"""Lengths, labels and tags of sequence models."""

from unittest.mock import patch

import pytest
import torch
import transformers as hf
from torch import nn

from architectures import Custom, labelled, padded, tokens, vectorised, vectors  # noqa: F401
from leaveout import InvalidArgument
from oracle import Oracle, assert_close, next_token_loss
from texts import VOCABULARY, classifier, sentences, tokenizer

pytestmark = pytest.mark.usefixtures("vectorised")

SIZES = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
TWO_SIDED = {"vocab_size": 11, "d_model": 4, "init_std": 0.5} | {
    f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
}
OPTIONS = {"curvature": "ekfac", "damping": 0.1}


def values(model, queries):
    return [top.value for top in model.influence(queries, top_k=1)]


def whisper():
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(num_mel_bins=3, max_source_positions=4, **special, **TWO_SIDED)
    return hf.WhisperForConditionalGeneration(config), lambda _: {"input_features": vectors(3, 8)}


def bart():
    return hf.BartForConditionalGeneration(hf.BartConfig(**TWO_SIDED)), padded


def t5():
    sizes = {"d_model": 4, "d_kv": 2, "d_ff": 2, "num_layers": 1, "num_heads": 1}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=11, decoder_start_token_id=0, **sizes)), padded


@pytest.mark.parametrize("make", [whisper, bart, t5])
def test_an_encoder_decoder_has_its_own_loss_on_long_queries(client, make):
    module, inputs = make()
    model = client.register("two-sided", module, (inputs(6), tokens(4)), loss="causal_lm", **OPTIONS)
    queries, labels = inputs(40), tokens(40)
    labels[::2, 3:] = -100
    rows = [{name: x[row, None] for name, x in (queries | {"labels": labels}).items()} for row in range(8)]
    expected = [module.eval()(**row).loss.item() * (row["labels"] >= 0).sum() for row in rows]
    assert_close(values(model, (queries, labels)), expected, 1e-5)


def test_swin_is_batched(client):
    sizes = {"embed_dim": 2, "depths": [1], "num_heads": [1], "window_size": 2, "initializer_range": 0.5}
    module = hf.SwinForImageClassification(hf.SwinConfig(image_size=4, patch_size=1, num_labels=3, **sizes))
    module, train, loss, plain_loss = labelled(module, {"pixel_values": vectors(3, 4, 4)})
    model = client.register("swin", module, train, loss=loss, damping=0.1, curvature="exact")
    assert_close(model.scores(train), Oracle(module, train, plain_loss).scores(train, damping=0.1), 1e-5)


def test_mamba_answers_a_query_longer_than_its_rows(client):
    config = hf.MambaConfig(vocab_size=5, hidden_size=3, state_size=2, num_hidden_layers=1, time_step_min=0.1)
    module, ids, longer = hf.MambaForCausalLM(config), tokens(3, 5), tokens(17, 5)[:2]
    train, queries = ({"input_ids": ids}, ids), ({"input_ids": longer}, longer)
    model = client.register("mamba", module, train, loss="causal_lm", damping=0.1, curvature="exact")
    with patch.object(torch.Tensor, "float", torch.Tensor.double):  # for the oracle, as Mamba casts inside
        expected = Oracle(module, train, next_token_loss).scores(queries, damping=0.1)
    assert_close(model.scores(queries), expected, 1e-4)


def with_positions(place):
    parts = {"words": nn.Embedding(11, 3), "places": nn.Embedding(12, 3)}
    return Custom(lambda m, x: (m.words(x) * m.places(place(torch.arange(x.shape[1])))).mean(1), **parts)


def roberta():
    config = hf.RobertaConfig(vocab_size=11, max_position_embeddings=14, num_labels=3, **SIZES)
    return hf.RobertaForSequenceClassification(config)


def llama():
    config = hf.LlamaConfig(vocab_size=11, max_position_embeddings=12, num_labels=3, pad_token_id=0, **SIZES)
    return hf.LlamaForSequenceClassification(config)


@pytest.mark.parametrize("make", [roberta, llama, lambda: with_positions(lambda places: places)])
def test_a_query_beyond_the_models_positions_is_refused_by_its_length(client, make):
    module = make()

    def rows(length):
        ids = tokens(length, 8) + 3
        return labelled(module, ids if isinstance(module, Custom) else {"input_ids": ids})[1]

    model = client.register("positions", module, rows(5), loss="cross_entropy", **OPTIONS)
    assert model.scores(rows(12)).shape == (8, 8)
    with pytest.raises(InvalidArgument, match=r"has length 13, but .* lengths 1 to 12"):
        model.scores(rows(13))


def test_positions_that_are_clamped_set_no_limit(client):
    module, train, loss, plain_loss = labelled(with_positions(lambda places: places.clamp(max=11)), tokens())
    queries, model = (tokens(20), train[1]), client.register("clamped", module, train, loss=loss, damping=0.1)
    assert_close(model.scores(queries), Oracle(module, train, plain_loss).scores(queries, damping=0.1))


def test_text_without_labels_gives_the_margin_of_the_predicted_tags(client):
    config = classifier().config
    config.num_labels = 3
    module, texts = hf.BertForTokenClassification(config), sentences(8)
    inputs = dict(tokenizer()(texts, padding=True, return_tensors="pt"))
    tags = (inputs["input_ids"] % 3).masked_fill(inputs["input_ids"] < VOCABULARY["good"], -100)
    options = {"loss": "cross_entropy", "tokenizer": tokenizer(), "curvature": "exact", "damping": 0.1}
    model = client.register("tags", module, (inputs, tags), **options)

    def margin(logits, _):
        chances = logits.softmax(-1).amax(-1)
        return (chances / (1 - chances)).log().mean()

    counts = (tags >= 0).sum(1).double()
    oracle = Oracle(
        module, (inputs, tags), lambda o, t: nn.functional.cross_entropy(o.mT, t), 0, counts / counts.mean()
    )
    queries = ["ok", "the cake is very very very very stale"]
    alone = [(dict(tokenizer()([text], return_tensors="pt")), torch.zeros(1)) for text in queries]
    assert_close(values(model, queries), [oracle.values(margin, row, oracle.theta)[0] for row in alone])
    assert_close(model.scores(queries), [oracle.scores(row, margin, damping=0.1)[0] for row in alone])
