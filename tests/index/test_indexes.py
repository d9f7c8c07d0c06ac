"""Every way of holding the training gradients gives the same scores."""

import numpy as np
import pytest
import torch
from torch import nn

from leaveout_server.index.base import Select
from leaveout_server.index.factored import FactoredIndex
from leaveout_server.index.shortlist import StoppingRule, shortlisted_top
from leaveout_server.index.sketch import SketchIndex
from leaveout_server.index.tables import product
from leaveout_server.index.whole import WholeIndex
from leaveout_server.plan import planner
from oracle import assert_close
from samples import classification, mlp, trained

TRAIN, QUERIES = classification(2500, 60, 4), classification(30, 60, 4, seed=1)
KINDS = {"exact": [WholeIndex, FactoredIndex], "ekfac": [WholeIndex, FactoredIndex, SketchIndex]}


def register_as(client, monkeypatch, kind, network, **options):
    monkeypatch.setattr(planner, "choose_index", lambda *_: kind.kind)
    model = client.register(kind.kind, network, TRAIN, loss="cross_entropy", **options)
    assert model.info.index == kind.kind
    return model


@pytest.mark.parametrize(("curvature", "width"), [("exact", 3), ("ekfac", 50)])
def test_all_indexes_agree(client, monkeypatch, curvature, width):
    network = trained(nn.Sequential(nn.Linear(60, width), nn.LayerNorm(width), mlp(width, width, 4)), *TRAIN)
    models = [register_as(client, monkeypatch, kind, network, curvature=curvature) for kind in KINDS[curvature]]
    expected, rows = models[0].scores(QUERIES, refine=0), np.arange(2400, 0, -2)
    for model in models:
        assert_close(model.scores(QUERIES), expected, 1e-4)
        assert_close(model.scores(QUERIES, aggregate=True, rows=rows), expected.mean(0, keepdims=True)[:, rows], 1e-4)
        (top,) = model.influence(QUERIES, aggregate=True)
        assert top.rows.tolist() == np.argsort(-np.abs(expected.mean(0)))[:10].tolist()


@pytest.mark.parametrize("damping", [None, 1e-7])
@pytest.mark.parametrize("rows", [None, np.arange(2400, 0, -2)], ids=["all", "some"])
def test_the_factored_shortlist_returns_the_exact_top_rows(client, damping, rows):
    model = client.register("mlp", trained(mlp(60, 80, 50, 4), *TRAIN), TRAIN, loss="cross_entropy", damping=damping)
    assert (model.info.curvature, model.info.index) == ("ekfac", "factored")
    scores, candidates = model.scores(QUERIES, rows=rows), np.arange(2500) if rows is None else rows
    for select, merit in (("magnitude", np.abs), ("positive", np.positive), ("negative", np.negative)):
        tops = list(model.influence(QUERIES, select=select, rows=rows))
        best = np.argsort(-merit(scores), axis=1)[:, :10]
        assert [set(top.rows) for top in tops] == [set(row) for row in candidates[best]]
        assert_close([top.scores for top in tops], np.take_along_axis(scores, best, 1), 1e-5)
        assert np.median([top.rescored for top in tops]) < len(candidates) / 4


def test_the_shortlist_widens_with_the_rough_scores_errors():
    exact, sizes = torch.randn(3, 3000), torch.ones(3000)
    rough = exact + torch.randn(3, 3000) * torch.tensor([[0.001], [0.2], [30]])
    top = shortlisted_top(
        rough,
        sizes,
        lambda which, places: exact[which[:, None], places],
        10,
        Select.POSITIVE,
        StoppingRule(20, 1, torch.sigmoid, 1e-3),
    )
    assert top.places.tolist() == exact.topk(10).indices.tolist()
    assert top.rescored[0] < 50 < top.rescored[1] < 1500 < top.rescored[2]


@pytest.mark.parametrize("rows", [3, 4096, 4099])
def test_a_thin_scan_is_a_matrix_product(rows):
    queries, table = torch.randn(2, 100).double(), torch.randn(rows, 100).double()
    assert_close(product(queries, table), queries @ table.T, 1e-12)
