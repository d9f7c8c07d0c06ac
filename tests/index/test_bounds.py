"""A sketch's queries rescore a bounded shortlist and say how far it can be trusted; `index_bytes` bounds its size."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import leaveout
from leaveout_server.curvature import damping
from leaveout_server.curvature.objective import Objective
from leaveout_server.index import sketch
from leaveout_server.plan import planner
from oracle import assert_close
from samples import mlp
from servers import serving

ROWS, QUERIES, LENGTH, VOCABULARY = 600, 24, 12, 200
MERITS = {"magnitude": np.abs, "positive": np.positive, "negative": np.negative}


@pytest.fixture(scope="module")
def language():
    """A briefly trained GPT-2. Half of the queries repeat most of a training row, and the others are new."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=48, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    ids = torch.multinomial(1 / torch.arange(1.0, VOCABULARY + 1), (ROWS + QUERIES) * LENGTH, True).view(-1, LENGTH)
    ids[ROWS::2, :-2] = ids[: QUERIES // 2, :-2]
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for batch in ids[:ROWS].repeat(3, 1).split(50):
        optimiser.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimiser.step()
    return model.eval(), ({"input_ids": ids[:ROWS]}, ids[:ROWS]), ({"input_ids": ids[ROWS:]}, ids[ROWS:])


def register(client, language, row_bytes):
    module, train, _ = language
    return client.register("lm", module, train, loss="causal_lm", curvature="ekfac", index_bytes=ROWS * row_bytes)


@pytest.fixture(scope="module", params=[8200, 600], ids=["wide", "narrow"])
def sketched(request, tmp_path_factory, language):
    with serving(tmp_path_factory.mktemp("store")) as (_, client):
        model = register(client, language, request.param)
        assert model.info.index == "sketch"
        assert ROWS * request.param / 2 < model.info.index_bytes <= ROWS * request.param
        yield model, language[2], model.scores(language[2])


@pytest.mark.parametrize("select", MERITS)
def test_certain_is_never_too_high(sketched, select):
    model, queries, scores = sketched
    tops = list(model.influence(queries, select=select))
    for top, own in zip(tops, scores, strict=True):
        assert_close(top.scores, own[top.rows], 1e-4)
        assert top.rows[: top.certain].tolist() == np.argsort(-MERITS[select](own))[: top.certain].tolist()
        assert ("do not stand out" in repr(top)) == (top.certain < 10)
    assert any(top.certain < 10 for top in tops)


def test_a_row_that_stands_out_is_found_and_certain(sketched):
    model, queries, scores = sketched
    second, first = np.sort(scores)[:, -2:].T
    tops = list(model.influence(queries, top_k=3, select="positive"))
    assert len(clear := np.flatnonzero(first > 2 * second)) >= 3
    assert [tops[query].rows[0] for query in clear] == scores[clear].argmax(1).tolist()
    assert all(tops[query].certain for query in clear)


def test_the_shortlist_does_not_grow_with_the_rows(sketched):
    model, queries, _ = sketched
    for rows in (range(ROWS // 5), None):
        assert max(top.rescored for top in model.influence(queries, rows=rows)) <= 40


def test_an_exhaustive_query_gives_the_exact_order(sketched):
    model, queries, scores = sketched
    tops = list(model.influence(queries, exhaustive=True))
    assert [top.rows.tolist() for top in tops] == np.argsort(-np.abs(scores))[:, :10].tolist()
    assert {(top.certain, top.rescored) for top in tops} == {(10, ROWS)}
    assert "stand out" not in repr(tops[0])


def test_queries_share_their_rescoring_passes(sketched, monkeypatch):
    model, (inputs, targets), _ = sketched
    run, along = [], sketch.scores_along
    monkeypatch.setattr(sketch, "scores_along", lambda *given: run.append(len(given[2])) or along(*given))
    (alone,) = model.influence(({"input_ids": inputs["input_ids"][[1]]}, targets[[1]]))
    assert sum(run) == alone.rescored
    run.clear()
    tops = list(model.influence(({"input_ids": inputs["input_ids"][[1] * 8]}, targets[[1] * 8])))
    assert sum(run) <= 1.2 * alone.rescored
    assert_close([top.scores for top in tops], [alone.scores] * 8, 1e-4)


def test_a_report_says_which_lists_are_in_doubt(sketched):
    model, (inputs, targets), _ = sketched
    page = model.report(({"input_ids": inputs["input_ids"][:2]}, targets[:2]), suspects=0, validate=False)
    assert "do not stand out" in page.html


def test_a_lossless_index_is_certain_of_every_row(client):
    x, y = torch.randn(300, 6), torch.randint(3, (300,))
    model = client.register("small", mlp(6, 8, 3), (x, y), loss="cross_entropy", curvature="ekfac")
    assert [top.certain for top in model.influence((x[:2], y[:2]), top_k=7)] == [7, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"index_bytes": 0}, "index_bytes must be 1 or more"),
        ({"index_bytes": "1GB"}, "index_bytes must be a whole number"),
        ({"index_bytes": 3000, "curvature": "ekfac"}, r"needs at least [\d,]+ bytes, but index_bytes is 3,000"),
        ({"index_bytes": 3000, "curvature": "exact"}, "pass curvature='ekfac'"),
    ],
)
def test_an_index_that_cannot_fit_its_bound_is_refused(client, options, message):
    x, y = torch.randn(300, 6), torch.randint(3, (300,))
    with pytest.raises(leaveout.InvalidArgument, match=message):
        client.register("cramped", mlp(6, 8, 3), (x, y), loss="cross_entropy", **options)


def test_the_default_sketch_narrows_to_the_memory_that_there_is(tmp_path):
    module = torch.nn.Sequential(torch.nn.Embedding(4000, 128), mlp(128, 64, 1), torch.nn.Flatten())
    sides = []
    with serving(tmp_path, memory=2**28) as (_, client):
        for rows in (2000, 12000):
            train = torch.randint(4000, (rows, 64)), torch.randn(rows, 64)
            estimate = client.estimate(module, train, loss="mse")
            assert estimate.index == "sketch" and estimate.index_bytes <= 2**27
            sides.append(estimate.plan.sketch_side)
    assert sides == [76, 44]


def test_a_sketch_names_a_row_without_a_finite_gradient(client, monkeypatch):
    """The curvature of a large model sees only a sample of rows, so the index may be the first to meet it."""
    monkeypatch.setattr(planner, "choose_index", lambda *_: "sketch")
    gradients = Objective.row_gradients

    def spoilt(objective, batch):
        return gradients(objective, replace(batch, weights=batch.weights / (batch.numbers != 77).to(batch.weights)))

    monkeypatch.setattr(damping, "calibrate", lambda _, inverse, added: inverse)
    monkeypatch.setattr(Objective, "row_gradients", spoilt)
    x, y = torch.randn(300, 6), torch.randint(3, (300,))
    with pytest.raises(leaveout.InvalidArgument, match="training row 77: the loss has no finite gradient"):
        client.register("spoilt", mlp(6, 8, 3), (x, y), loss="cross_entropy", curvature="ekfac")
