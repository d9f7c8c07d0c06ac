"""One parameter t, the loss (t − y)², and y = 0, 1, 5: every number can be worked out by hand."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LinearRegression
from torch import nn

import leaveout
from leaveout_server.passes import rows
from oracle import assert_close
from samples import WORKED_QUERY, WORKED_ROWS, WORKED_SCORES, Constant, constant_rows


@pytest.fixture
def model(either_client):
    return either_client.register("worked", Constant(), WORKED_ROWS, loss="mse")


def test_scores_have_the_sign_and_size_of_a_removal(model):
    assert (model.info.regime, model.info.l2, model.info.damping) == ("optimum", 0, 0)
    assert_close(model.scores(WORKED_QUERY), WORKED_SCORES, 1e-12)


@pytest.mark.parametrize(
    ("select", "order"), [("magnitude", [2, 0, 1]), ("positive", [0, 1, 2]), ("negative", [2, 1, 0])]
)
def test_top_rows(model, select, order):
    (top,) = model.influence(WORKED_QUERY, select=select)
    assert top.rows.tolist() == top.ids.tolist() == order
    assert (top.value, top.target, top.measure, top.regime) == (4, 0, "loss", "optimum")
    assert_close(top.scores, np.array(WORKED_SCORES[0])[order])
    assert top.to_pandas().set_index("row")["effect"].to_dict() == {0: "helps", 1: "helps", 2: "hurts"}


@pytest.mark.parametrize("curvature", ["auto", "exact", "ekfac"])
@pytest.mark.parametrize("damping", [None, 0])
@pytest.mark.parametrize("refine", [0, 5])
def test_every_curvature(client, curvature, damping, refine):
    model = client.register("worked", Constant(), WORKED_ROWS, loss="mse", curvature=curvature, damping=damping)
    assert_close(model.scores(WORKED_QUERY, refine=refine), WORKED_SCORES)
    assert_close(model.without([2], WORKED_QUERY, method="first_order").change, [-4])
    assert_close(model.leave_one_out(method="first_order").loo_loss, [20 / 3, 5 / 3, 15])
    for method in ("newton", "refit"):
        assert_close(model.without([2], WORKED_QUERY, method=method).change, [-3.75], 1e-5)
        assert_close(model.leave_one_out(method=method).loo_loss, [9, 2.25, 20.25], 1e-5)


def test_as_an_estimator(client):
    x, y = np.ones((3, 1)), np.array([0, 1, 5])
    model = client.register("worked", LinearRegression(fit_intercept=False).fit(x, y), (x, y))
    assert_close(model.scores((x[:1], y[:1])), WORKED_SCORES)


@pytest.mark.parametrize("method", ["auto", "newton", "refit"])
def test_leave_one_out(model, method):
    loo = model.leave_one_out(method=method)
    assert_close(loo.loss, [4, 1, 9], 1e-12)
    assert_close(loo.loo_loss, [9, 2.25, 20.25], 1e-12)
    assert_close(loo.loo_output, [3, 2.5, 0.5], 1e-12)
    assert_close(loo.leverage, [1 / 3] * 3, 1e-12)
    assert loo.mean_loo_loss == pytest.approx(10.5)
    assert set(loo.method) == {"refit" if method == "refit" else "newton"}
    assert_close([model.without([row], WORKED_QUERY, method=method).change[0] for row in range(3)], [5, 2.25, -3.75])


def test_a_group_and_its_parameter_change(model):
    effect = model.without([0, 1], WORKED_QUERY)
    assert (effect.method, effect.before.tolist()) == ("refit", [4])
    assert_close(effect.change, [21])
    assert_close(effect.parameter_change["t"], 3)


def test_other_measures(model):
    expected = [[2 / 3, 1 / 3, -1]]
    assert_close(model.scores(WORKED_QUERY, measure=leaveout.Output(0)), expected)
    assert_close(model.scores(None, measure=leaveout.Parameter("t", 0)), expected)
    assert_close(model.scores((WORKED_QUERY[0], None)), expected)


def test_every_row_twice_halves_each_score(client):
    model = client.register("worked", Constant(), constant_rows(0, 1, 5, 0, 1, 5), loss="mse")
    assert_close(model.scores(WORKED_QUERY), [[4 / 3, 2 / 3, -2] * 2])


@pytest.mark.parametrize("batch", [1, 2, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reductions_and_batch_sizes_change_nothing(monkeypatch, batch, reduction):
    monkeypatch.setattr(rows.Rows, "fitting", lambda *_: batch)
    with leaveout.local() as client:
        for loss in (nn.MSELoss(reduction=reduction), lambda o, t: F.mse_loss(o, t, reduction=reduction)):
            assert_close(
                client.register("worked", Constant(), WORKED_ROWS, loss=loss).scores(WORKED_QUERY), WORKED_SCORES
            )


def test_the_hessian_is_summed_over_batches_before_it_is_inverted(monkeypatch):
    monkeypatch.setattr(rows.Rows, "fitting", lambda *_: 1)
    line = nn.Linear(1, 1, bias=False)
    nn.init.ones_(line.weight)
    train = torch.tensor([[1.0], [3.0]]), torch.tensor([4.0, 2.0])
    with leaveout.local() as client:
        scores = client.register("line", line, train, loss="mse").scores(None, measure=leaveout.Parameter("weight"))
    assert_close(scores, np.array([[-6, 6]]) / 2 / 10)  # the rows' gradients, over n, times 1/10
