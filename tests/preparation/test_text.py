"""Strings, pairs, completions and chats give the scores of the tokens that they stand for."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from torch import nn

from architectures import Custom
from leaveout import InvalidArgument
from oracle import Oracle, assert_close, next_token_loss
from servers import scores_by_stubs
from texts import TEMPLATE, VOCABULARY, classifier, language_model, moods, sentences, tokenizer

TEXTS, QUERIES = sentences(1100), sentences(3, seed=1, longest=9)
EXACT = {"curvature": "exact", "damping": 0.1}
CLASSIFYING, GENERATING = {"loss": "cross_entropy", **EXACT}, {"loss": "causal_lm", **EXACT}


def encoded(*texts, **options):
    return dict(tokenizer()(*texts, padding=True, return_tensors="np", **options))


def numbers(texts):
    return np.array([mood == "glad" for mood in moods(texts)], int)


@pytest.fixture(scope="module")
def reviews(client):
    torch.manual_seed(0)
    module, texts = classifier(), pd.Series(TEXTS, [f"r{row}" for row in range(len(TEXTS))])
    return module, client.register("reviews", module, (texts, moods(TEXTS)), tokenizer=tokenizer(), **CLASSIFYING)


def test_strings_score_as_their_tokens_do(client, reviews):
    module, model = reviews
    plain = client.register("tokens", module, (encoded(TEXTS), numbers(TEXTS)), tokenizer=tokenizer(), **CLASSIFYING)
    expected = plain.scores((encoded(QUERIES), numbers(QUERIES)))
    assert_close(model.scores((QUERIES, moods(QUERIES))), expected)
    assert_close(model.scores((encoded(QUERIES), moods(QUERIES))), expected)
    assert_close(model.scores((QUERIES[1], moods(QUERIES)[1])), expected[1:2])
    assert_close(
        model.scores(datasets.Dataset.from_dict({"text": QUERIES, "label": moods(QUERIES), "n": [1, 2, 3]})), expected
    )
    assert_close(plain.scores((QUERIES, numbers(QUERIES))), expected)
    raw = {"raw": {"text": {"strings": QUERIES}}, "targets": {"strings": moods(QUERIES)}}
    assert_close(scores_by_stubs(client, "reviews", raw), expected)
    assert TEXTS[7] in plain.rows([7])["text"][0]


def test_results_carry_the_texts(reviews):
    top = next(reviews[1].influence(QUERIES, with_rows=True))
    assert top.data["text"].tolist() == [TEXTS[row] for row in top.rows]
    assert top.ids.tolist() == [f"r{row}" for row in top.rows]
    assert top.data.targets.tolist() == moods(top.data["text"])
    assert top.target in ("sad", "glad")


def test_sentence_pairs(client):
    module, own = classifier(), tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    first, second, labels = TEXTS[:20], TEXTS[20:40], numbers(TEXTS[:20])
    tokens = encoded(first, second, return_token_type_ids=True)
    pairs = list(zip(first, second, strict=True))
    model = client.register("pairs", module, (pairs, labels), tokenizer=own, **CLASSIFYING)
    assert_close(
        model.scores((pairs, labels)),
        client.register("tokens", module, (tokens, labels), **CLASSIFYING).scores((tokens, labels)),
    )


def test_a_module_without_a_mask_sees_queries_padded_as_its_rows_were(client):
    module = Custom(
        lambda m, x: m.head(m.table(x).mean(1)), table=nn.Embedding(len(VOCABULARY), 3), head=nn.Linear(3, 2)
    )
    ids, labels = encoded(TEXTS[:30])["input_ids"], numbers(TEXTS[:30])
    shortest = int((ids > 0).sum(1).argmin())
    model = client.register("bag", module, (TEXTS[:30], labels), tokenizer=tokenizer(), **CLASSIFYING)
    assert_close(
        model.scores(([TEXTS[shortest]], labels[[shortest]])), model.scores((ids[[shortest]], labels[[shortest]]))
    )


def test_long_rows_are_refused_unless_max_length_is_given(client, reviews):
    module, texts = reviews[0], [*TEXTS[:1050], "good " * 15]
    with pytest.raises(InvalidArgument, match=r"training row 1050 has 17 tokens, but the model takes 16; .*max_length"):
        client.register("long", module, (texts, moods(texts)), tokenizer=tokenizer(), **CLASSIFYING)
    with pytest.raises(InvalidArgument, match="query 1050 has 17 tokens"):
        reviews[1].scores(texts, rows=[0])
    texts = texts[-20:]
    model = client.register("long", module, (texts, numbers(texts)), tokenizer=tokenizer(), max_length=6, **CLASSIFYING)
    cut = encoded(texts, truncation=True, max_length=6)
    assert_close(model.scores(texts), client.register("cut", module, (cut, numbers(texts)), **CLASSIFYING).scores(cut))
    assert model.rows([19])["text"] == "good " * 15


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ((["ok", None], ["sad", "sad"]), "training row 1 has None for its text"),
        ((pd.Series([np.nan, "ok"]), ["sad", "sad"]), "training row 0 has nan for its text"),
        ((["ok", "ok"], ["sad", "happy"]), "training row 1 has the unknown label 'happy'; use one of .*'sad', 'glad'"),
        ((["ok", "\ud83d"], [0, 1]), "training row 1 has half of a surrogate"),
        (
            datasets.Dataset.from_dict({"title": ["a"], "body": ["b"], "label": [0]}),
            "which of the columns 'title', 'body'",
        ),
    ],
)
def test_a_bad_row_is_named(client, rows, message):
    with pytest.raises(InvalidArgument, match=message):
        client.register("bad", classifier(), rows, tokenizer=tokenizer(), **CLASSIFYING)


def test_numbers_that_may_be_the_classes_names_are_refused(client):
    rows, options = (TEXTS[:4], [1, 2, 2, 1]), {"tokenizer": tokenizer(), "classes": ["1", "2", "3"], **CLASSIFYING}
    with pytest.raises(InvalidArgument, match="names or the positions"):
        client.register("stars", classifier(), rows, **options)


def by_hand(rows):
    """Each row is a list of (words, whether their loss counts)."""
    ids = [[VOCABULARY[word] for words, _ in row for word in words.split()] for row in rows]
    labels = [[VOCABULARY[word] if counts else -100 for words, counts in row for word in words.split()] for row in rows]

    def padded(lists, filler):
        return torch.tensor([own + [filler] * (max(map(len, lists)) - len(own)) for own in lists])

    return {"input_ids": padded(ids, 0), "attention_mask": padded([[1] * len(own) for own in ids], 0)}, padded(
        labels, -100
    )


def test_only_a_completion_counts(client):
    module, prompts, completions = language_model(), TEXTS[:12], [f" {text}" for text in TEXTS[12:24]]
    rows = by_hand([[(f"[CLS] {a}", False), (f"{b} [SEP]", True)] for a, b in zip(prompts, completions, strict=True)])
    expected = Oracle(module, rows, next_token_loss).scores(rows, damping=0.1)
    model = client.register("completions", module, (prompts, completions), tokenizer=tokenizer(), **GENERATING)
    assert_close(model.scores((prompts, completions)), expected)
    assert_close(model.scores([{"prompt": prompts[0], "completion": completions[0]}]), expected[:1])
    assert_close(model.scores([(prompts[0], completions[0])]), expected[:1])
    raw = {"text": {"strings": prompts}, "completion": {"strings": completions}}
    assert_close(scores_by_stubs(client, "completions", {"raw": raw}), expected)
    assert model.rows([3])["completion"] == completions[3]
    with pytest.raises(InvalidArgument, match="query 1: it has no answer to score"):
        model.scores((["good", "good"], ["tea", ""]))
    with pytest.raises(InvalidArgument, match=r"query 0: .* the text is one token"):
        model.scores({"input_ids": [[7, 0, 0]], "attention_mask": [[1, 0, 0]]})


def test_plain_text_counts_whole(client):
    module, rows = language_model(), by_hand([[(f"[CLS] {text} [SEP]", True)] for text in TEXTS[:12]])
    model = client.register("plain", module, TEXTS[:12], tokenizer=tokenizer(), **GENERATING)
    assert_close(model.scores(TEXTS[:12]), Oracle(module, rows, next_token_loss).scores(rows, damping=0.1))


MARKED = (
    "{% for m in messages %}<{{ m.role }}> {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }} {{ eos_token }} {% endgeneration %}"
    "{% else %}{{ m.content }} {{ eos_token }} {% endif %}{% endfor %}"
)


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["by prefixes", "marked"])
def test_only_the_assistants_turns_count(client, template):
    module, own, texts = language_model(), tokenizer(), iter(sentences(40, longest=3))
    own.chat_template = template
    chats = [
        [{"role": role, "content": next(texts)} for role in ["user", "assistant"] * (1 + row % 2)] for row in range(8)
    ]
    rows = by_hand(
        [
            [
                part
                for m in chat
                for part in ((f"<{m['role']}>", False), (f"{m['content']} [SEP]", m["role"] == "assistant"))
            ]
            for chat in chats
        ]
    )
    expected = Oracle(module, rows, next_token_loss).scores(rows, damping=0.1)
    client.register("chats", module, datasets.Dataset.from_dict({"messages": chats}), tokenizer=own, **GENERATING)
    model = client.model("chats")  # which has only what the server tells it
    assert_close(model.scores(chats), expected)
    assert_close(model.scores(iter(chats[:2])), expected[:2])
    assert_close(model.scores(chats[1]), expected[1:2])
    assert model.rows([1])["chat"] == own.apply_chat_template(chats[1], tokenize=False)
    with pytest.raises(InvalidArgument, match=r"query 1 .* no message from the assistant"):
        model.scores([chats[0], chats[0][:1]])


def test_an_encoder_decoder(client):
    sizes = {"d_model": 4, "d_kv": 2, "d_ff": 6, "num_layers": 1, "num_heads": 2, "relative_attention_num_buckets": 8}
    module = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=len(VOCABULARY), decoder_start_token_id=0, **sizes))
    sources, answers = TEXTS[:10], TEXTS[10:20]
    model = client.register("t5", module, (sources, answers), tokenizer=tokenizer(), **GENERATING)
    labels = encoded(answers)["input_ids"]
    rows = encoded(sources), np.where(labels == 0, -100, labels)
    assert_close(
        model.scores((sources[:3], answers[:3])),
        client.register("t5", module, rows, **GENERATING).scores(rows)[:3],
        1e-5,
    )


def test_rows_in_the_other_forms_that_people_have(client, reviews):
    model, labels = reviews[1], moods(QUERIES)
    expected = model.scores((QUERIES, labels))
    swapped = datasets.Dataset.from_dict({"text": QUERIES, "label": labels})
    swapped = swapped.cast_column("label", datasets.ClassLabel(names=["glad", "sad"]))
    for queries in (list(zip(QUERIES, labels, strict=True)), (QUERIES, numbers(QUERIES)), swapped):
        assert_close(model.scores(queries), expected)
    assert_close(model.scores({"text": QUERIES[0], "label": labels[0]}), expected[:1])
    assert_close(model.scores({"text": QUERIES, "text_pair": ["ok"] * 3}), model.scores([(x, "ok") for x in QUERIES]))
    renumbered = client.register("swapped", reviews[0], swapped, tokenizer=tokenizer(), **CLASSIFYING)
    assert renumbered.rows(range(3)).targets.tolist() == numbers(QUERIES).tolist()
    assert_close(renumbered.scores((QUERIES, labels)), renumbered.scores(swapped))
    suspects = model.suspects(5)
    assert list(suspects.targets) == moods([TEXTS[row] for row in suspects.rows])
