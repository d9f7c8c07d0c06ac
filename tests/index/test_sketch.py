"""The sketch finds the top rows, and never returns its own values."""

import numpy as np
import pytest
import torch
from torch import nn

from architectures import Custom
from leaveout_server.index import sketch
from leaveout_server.model.gradients import Lookup, Outer, Term, Whole
from leaveout_server.passes import precision
from leaveout_server.plan import budgets, planner
from oracle import assert_close
from samples import mlp
from servers import metric, serving

ROWS = 1200


def reader():
    """Embeds tokens, mixes each on its own, pools and classifies: 34,000 parameters."""
    parts = {"table": nn.Embedding(300, 32), "mix": mlp(32, 256, 64), "head": nn.Linear(64, 4)}
    ids = torch.randint(300, (ROWS + 20, 12))
    module = Custom(lambda m, x: m.head(m.mix(m.table(x)).tanh().mean(1)), **parts)
    return module, (ids[:ROWS], ids[:ROWS, 0] % 4), (ids[ROWS:], ids[ROWS:, 0] % 4)


@pytest.fixture(scope="module")
def sketched(tmp_path_factory):
    torch.manual_seed(0)
    module, train, queries = reader()
    with serving(tmp_path_factory.mktemp("store"), memory=2**27) as (_, client):
        yield client.register("sketched", module, train, loss="cross_entropy"), queries


def test_auto_sketches_what_would_exceed_the_budget(sketched):
    info = sketched[0].info
    assert (info.index, info.curvature) == ("sketch", "ekfac")
    assert info.index_bytes < ROWS * info.parameters * 4 / 20
    assert info.recall >= 0.95


@pytest.mark.parametrize(("select", "merit"), [("magnitude", np.abs), ("negative", np.negative)])
@pytest.mark.parametrize("rows", [None, np.arange(ROWS - 1, 0, -2)], ids=["all", "some"])
def test_top_rows_carry_exact_scores(sketched, select, merit, rows):
    model, queries = sketched
    scores, candidates = model.scores(queries), np.arange(ROWS) if rows is None else rows
    tops = list(model.influence(queries, select=select, rows=rows))
    best = candidates[np.argsort(-merit(scores[:, candidates]), axis=1)[:, :10]]
    assert np.mean([np.isin(wanted, top.rows) for wanted, top in zip(best, tops, strict=True)]) >= 0.95
    assert_close([top.scores for top in tops], [own[top.rows] for own, top in zip(scores, tops, strict=True)], 1e-4)
    assert np.median([top.rescored for top in tops]) < len(candidates) / 3


def test_bits_are_counted_alike_on_host_and_device():
    table, queries = (torch.randint(-(2**63), 2**63 - 1, (rows, 9000)) for rows in (20, 2))
    expected = [[np.unpackbits((row ^ query).numpy().view(np.uint8)).sum() for row in table] for query in queries]
    assert sketch.differing_bits(queries, table).tolist() == expected
    # A bf16 product may round counts by a few bits, where the sketch's own noise is about 400.
    assert np.abs(sketch.differing_bits_by_product(queries, table).numpy() - expected).max() <= 8


def test_a_lookup_folds_as_its_whole_gradient_does():
    lookup, scale = Lookup(torch.randint(7, (3, 9)), torch.randn(3, 1, 1, 9, 5), 7), torch.randn(1, 7, 5)
    flat = (lookup.whole()[:, 0] * scale).flatten(1)
    expected = torch.zeros(3, 8).index_add_(1, (torch.arange(35) + 3) % 8, flat)
    for term in (lookup, Whole(lookup.whole())):
        buckets = torch.zeros(3, 8)
        assert_close(term.fold_into(buckets, scale, 3), flat.square().sum(1), 1e-5)
        assert_close(buckets, expected, 1e-5)


@pytest.mark.parametrize("host_bytes", [0, 2**30], ids=["from Redis", "from the host"])
@pytest.mark.parametrize("kind", ["whole", "factored", "sketch"])
def test_an_index_beyond_the_budget_is_scanned_in_chunks(tmp_path, cache, monkeypatch, host_bytes, kind):
    from leaveout_server.runtime import device

    network, (x, y) = mlp(40, 60, 3), (torch.randn(600, 40), torch.randint(3, (600,)))
    monkeypatch.setattr(planner, "choose_index", lambda *_: kind)
    monkeypatch.setattr(budgets, "CHUNK_BYTES", 2**14 if kind == "sketch" else 2**17)

    def answers(model):
        tops = model.influence((x[:3], y[:3]), rows=range(599, 0, -1))
        return np.c_[model.scores((x[:3], y[:3]), rows=[599, 0, 300]), [top.scores for top in tops]]

    with serving(tmp_path, redis=cache.url) as (_, client):
        roomy = client.register("m", network, (x, y), loss="cross_entropy", curvature="ekfac")
        expected = answers(roomy)
    monkeypatch.setattr(device.Device, "index_bytes", roomy.info.index_bytes // 2)
    monkeypatch.setattr(device.Device, "overflow_bytes", host_bytes)
    with serving(tmp_path, redis=cache.url) as (server, client):
        assert_close(answers(client.model("m")), expected, 1e-4)
        reads = metric(server, "leaveout_cache_lookups_total", tier="redis")
        cache.flushall()
        assert_close(answers(client.model("m")), expected, 1e-4)
        assert (metric(server, "leaveout_cache_lookups_total", tier="redis") == reads) == bool(host_bytes)


def test_a_sketch_made_in_bfloat16_finds_the_same_rows_with_the_same_scores(tmp_path, monkeypatch):
    module, (x, y), queries = reader()
    monkeypatch.setattr(precision, "has_bfloat16", lambda _: True)
    folded, fold = set(), Term.fold_into

    def watched(term, *arguments):
        folded.add((type(term), next(term.pieces())[1].dtype))
        return fold(term, *arguments)

    monkeypatch.setattr(Term, "fold_into", watched)
    with serving(tmp_path, memory=2**26) as (_, client):
        model = client.register("rough", module, (x[:400], y[:400]), loss="cross_entropy")
        scores, tops = model.scores(queries), list(model.influence(queries))
    assert (model.info.index, model.info.curvature) == ("sketch", "ekfac")  # exact would be cheap, but does not fit
    # Training rows are sketched in bf16; a query, whose direction also gives the returned scores, is not.
    assert {dtype for _, dtype in folded} == {torch.bfloat16, torch.float32}
    assert (Outer, torch.float32) not in folded
    best = np.argsort(-np.abs(scores), axis=1)[:, :10]
    assert np.mean([np.isin(wanted, top.rows) for wanted, top in zip(best, tops, strict=True)]) >= 0.95
    assert_close([top.scores for top in tops], [own[top.rows] for own, top in zip(scores, tops, strict=True)], 1e-4)
