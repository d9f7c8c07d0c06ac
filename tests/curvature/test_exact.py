"""Exact curvature against dense float64 matrices and real refits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LinearRegression, Ridge
from torch import nn

import leaveout
from leaveout_server.curvature import fitting
from oracle import Oracle, assert_close, margin, squared_error
from samples import classification, log_loss, logistic, mlp, refitted, regression, trained


def counts(rows=40, seed=0):
    x, y = regression(rows, seed=seed)
    return x, np.random.default_rng(seed).poisson(np.exp(y / 3)).astype(float)


def binary(rows=60, seed=0):
    x, y = classification(rows, seed=seed)
    return x, y.astype(float)


def three_classes(rows=60, seed=0):
    return classification(rows, classes=3, seed=seed)


def soft_labels(rows=40, seed=0):
    x = regression(rows, seed=seed)[0]
    return x, torch.as_tensor(np.sin(5 * x[:, :3])).softmax(1).numpy()


def two_targets(rows=40, seed=0):
    x, y = regression(rows, seed=seed)
    return x, np.stack([y, np.sin(y)], 1)


def log_cosh(outputs, targets):
    return (outputs[:, 0] - targets).cosh().log().mean()


LOSSES = {
    "mse": ("mse", squared_error, regression, 1),
    "mse of two outputs": ("mse", squared_error, two_targets, 2),
    "cross_entropy": ("cross_entropy", F.cross_entropy, three_classes, 3),
    "soft labels": ("cross_entropy", F.cross_entropy, soft_labels, 3),
    "binary": ("binary_cross_entropy", lambda o, t: F.binary_cross_entropy_with_logits(o[:, 0], t), binary, 1),
    "poisson": ("poisson", lambda o, t: F.poisson_nll_loss(o[:, 0], t), counts, 1),
    "a function": (log_cosh, log_cosh, regression, 1),
    "a module": (*[nn.CrossEntropyLoss(label_smoothing=0.1)] * 2, three_classes, 3),
}


@pytest.mark.parametrize("case", LOSSES)
def test_scores_equal_the_oracle_in_both_regimes(client, case):
    loss, plain_loss, make_rows, outputs = LOSSES[case]
    train, queries = make_rows(), make_rows(5, seed=1)
    weights = np.linspace(0, 2, len(train[1]))
    oracle = Oracle(nn.Linear(4, outputs), train, plain_loss, 0.01, weights)
    model = client.register("linear", oracle.train_to_minimum(), train, loss=loss, l2=0.01, weights=weights)
    assert (model.info.regime, model.info.curvature) == ("optimum", "exact")
    assert_close(model.scores(queries), oracle.scores(queries))

    network = mlp(4, 5, outputs)
    model = client.register("network", network, train, loss=loss, l2=0.01, weights=weights, damping=0.05)
    assert (model.info.regime, model.info.damping) == ("proximal", 0.05)
    assert_close(model.scores(queries), Oracle(network, train, plain_loss, 0.01, weights).scores(queries, damping=0.05))


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 1), lambda: mlp(4, 2, 1)], ids=["linear", "tanh"])
def test_scores_are_derivatives_of_real_refits(client, make):
    train, queries = regression(30), regression(3, seed=1)
    oracle = Oracle(make(), train, squared_error, 0.02)
    model = client.register("minimum", oracle.train_to_minimum(), train, loss="mse", l2=0.02)
    assert model.info.regime == "optimum"
    assert torch.linalg.eigvalsh(oracle.hessian(oracle.theta, oracle.weights))[0] > 1e-3

    def slope(row, epsilon=1e-4):
        nudge = epsilon * torch.eye(30).double()[row]
        less, more = (oracle.values(squared_error, queries, oracle.refit(1 + sign * nudge)) for sign in (-1, 1))
        return (less - more) / (2 * epsilon)

    rows = [0, 7, 29]
    assert_close(model.scores(queries, rows=rows), np.stack([slope(row) for row in rows], 1))
    assert_close(model.scores(queries, refine=3), oracle.scores(queries))


@pytest.mark.parametrize("classes", [2, 3])
def test_row_space_with_free_intercepts_equals_refits(client, classes):
    x, y = classification(30, 600, classes)
    queries = classification(4, 600, classes, seed=1)
    estimator = logistic(C=0.05, solver="newton-cg").fit(x, y)
    model = client.register("wide", estimator, (x, y))
    assert model.info.regime == "optimum"
    assert "row space" in model.info.notes[0]

    def losses(weight):
        return log_loss(refitted(estimator, x, y, [], np.r_[weight, np.ones(29)]), *queries)

    assert_close(model.scores(queries)[:, 0], (losses(0.999) - losses(1.001)) / 0.002, 1e-5)
    change = log_loss(refitted(estimator, x, y, [1, 2]), *queries) - log_loss(estimator, *queries)
    assert_close(model.without([1, 2], queries).change, change)


def test_least_squares_with_more_columns_than_rows_equals_the_smallest_refit(client):
    x, y = regression(30, 9000)
    x, y = np.r_[x, x[:2]] * np.geomspace(0.1, 10, 9000), np.r_[y, y[:2] + 1]
    estimator = LinearRegression(fit_intercept=False).fit(x, y)
    model = client.register("wider", estimator, (x, y))
    assert model.info.regime == "optimum"
    assert_close(model.without([0]).parameter_change["coef"], refitted(estimator, x, y, [0]).coef_ - estimator.coef_)
    known, new = model.influence(np.r_[x[:1], x[:1] ** 2], top_k=2)
    assert (sorted(known.rows), known.undefined) == ([0, 30], None)
    assert "leave free" in new.undefined


def test_few_rows_of_a_large_network_need_no_larger_basis_than_there_are_rows(client, monkeypatch):
    shapes, qr = [], torch.linalg.qr
    monkeypatch.setattr(torch.linalg, "qr", lambda x: shapes.append(x.shape) or qr(x))
    train = regression(12)
    model = client.register("few", mlp(4, 300, 300, 1), train, loss="mse")
    assert "row space" in model.info.notes[0]
    assert set(shapes) == {(12, 12)}


def test_row_space_for_a_network(client):
    train, queries, network = classification(12, 4, 3), classification(3, 4, 3, seed=1), mlp(4, 80, 3)
    model = client.register("wide", network, train, loss="cross_entropy", damping=0.01)
    assert "row space" in model.info.notes[0]
    assert_close(model.scores(queries), Oracle(network, train, F.cross_entropy).scores(queries, damping=0.01))


@pytest.mark.parametrize("l2", [0.03, {"weight": 0.03}, 0.0], ids=["all", "no bias", "none"])
def test_l2_is_inferred(client, l2):
    train, queries = three_classes(), three_classes(4, seed=1)
    oracle = Oracle(nn.Linear(4, 3), train, F.cross_entropy, l2)
    model = client.register("inferred", oracle.train_to_minimum().float(), train, loss="cross_entropy")
    assert model.info.regime == "optimum"
    assert model.info.l2 == pytest.approx(0.03 if l2 else 0, rel=1e-4)
    assert model.info.penalised == (("weight",) if isinstance(l2, dict) else ("bias", "weight") if l2 else ())
    assert_close(model.scores(queries, measure="margin"), oracle.scores(queries, margin), 1e-4)


def test_l2_by_glob(client):
    train, l2 = regression(), {"weight": 0.5, "bias": 0.1}
    oracle = Oracle(nn.Linear(4, 1), train, squared_error, l2)
    model = client.register("globs", oracle.train_to_minimum(), train, loss="mse", l2={"*": 0.5, "b*": 0.1})
    assert model.info.l2 == l2
    assert_close(model.scores(train), oracle.scores(train))


def test_weights_away_from_a_minimum_are_proximal(client):
    train = three_classes()
    for module in (trained(mlp(4, 8, 3), *train), nn.Linear(4, 3)):
        model = client.register("early", module, train, loss="cross_entropy")
        assert (model.info.regime, model.info.l2, model.info.distance) == ("proximal", 0, None)
        assert model.info.damping > 0
        assert np.isfinite(model.scores(train)).all()


def test_a_saddle_is_not_an_optimum(client):
    network, (x, y) = nn.Sequential(nn.Linear(4, 2, bias=False), nn.Linear(2, 1, bias=False)), regression()
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    assert client.register("saddle", network, (x, y), loss="mse", l2=0.01).info.regime == "proximal"


def test_a_loss_without_curvature_gets_finite_scores_of_the_right_sign(client):
    x, y = regression()
    model = client.register("absolute", nn.Linear(4, 1), (x, y[:, None]), loss=nn.L1Loss())
    assert model.info.regime == "proximal"
    own = np.diag(model.scores((x, y)))
    assert (own > 0).all()
    assert own.max() < 10 * np.abs(y).mean()


def test_changes_are_taken_at_the_minimum_but_values_at_the_given_weights(client):
    x, y = classification(200)
    loose, tight = logistic(solver="lbfgs", tol=3e-3).fit(x, y), logistic().fit(x, y)
    model = client.register("loose", loose, (x, y))
    distance = np.abs(loose.decision_function(x) - tight.decision_function(x)).max()
    assert model.info.distance == pytest.approx(distance, rel=1e-6)
    assert distance > 1e-3
    assert_close([top.value for top in model.influence((x, y))], log_loss(loose, x, y), 1e-12)
    assert_close(model.scores((x, y)), client.register("tight", tight, (x, y)).scores((x, y)))


def test_equal_columns_give_the_scores_of_one(client):
    x, y = regression()
    twice = np.c_[x, x[:, 0], np.zeros(len(x))]
    estimator = LinearRegression().fit(twice, y)
    model = client.register("twice", estimator, (twice, y))
    assert model.info.regime == "optimum"
    assert_close(model.scores((twice, y)), client.register("once", LinearRegression().fit(x, y), (x, y)).scores((x, y)))
    change = refitted(estimator, twice, y, [3, 4]).coef_ - estimator.coef_
    assert_close(model.without([3, 4]).parameter_change["coef"], change)

    unlike_any_row = np.array([[1.0, 0, 0, 0, -1, 0], [0, 0, 0, 0, 0, 1]])
    first, second, known = model.influence((np.r_[unlike_any_row, twice[:1]], None))
    assert np.isnan([first.scores, second.scores]).all()
    assert "leave free" in first.undefined
    assert known.undefined is None
    with pytest.warns(leaveout.UndefinedWarning, match="leave free"):
        assert np.isnan(model.scores(None, measure=leaveout.Parameter("coef", 0))).all()
    assert np.isfinite(model.scores(None, measure=leaveout.Parameter("coef", 1))).all()


def test_a_multinomial_logit_is_undefined_but_its_loss_is_not(client):
    x, y = three_classes()
    model = client.register("shift", logistic().fit(x, y), (x, y))
    assert next(model.influence((x[:1], None), measure=leaveout.Output(0))).undefined
    sure = 60 * x[:20], logistic().fit(x, y).predict(60 * x[:20])
    assert np.isfinite(model.scores(sure)).all()


@pytest.mark.parametrize("factor", [1e6, 1e-6])
def test_a_badly_scaled_column_changes_nothing(client, factor):
    x, y = regression()
    scaled = x * [factor, 1, 1, 1]
    plain = LinearRegression().fit(x, y)
    stretched = LinearRegression().fit(x, y)
    stretched.coef_[0] /= factor
    expected, model = client.register("plain", plain, (x, y)), client.register("scaled", stretched, (scaled, y))
    assert_close(model.scores((scaled, y)), expected.scores((x, y)), 1e-9)
    assert_close(model.leave_one_out().loo_loss, expected.leave_one_out().loo_loss, 1e-9)


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_the_regime_does_not_depend_on_the_targets_unit(client, factor):
    x, y = regression()
    estimator = Ridge().fit(x, y * factor)
    assert client.register("unit", estimator, (x, y * factor)).info.regime == "optimum"
    with pytest.raises(leaveout.InvalidArgument, match="not fitted on these rows"):
        client.register("unit", estimator, (x[:12], y[:12] * factor))


def test_separable_classes_have_no_optimum(client):
    x, _ = classification()
    y = (x[:, 0] > 0).astype(int)
    estimator = logistic(C=np.inf, solver="lbfgs", tol=1e-10).fit(x, y)
    with pytest.raises(leaveout.InvalidArgument, match=r"no minimum.*penalty"):
        client.register("separable", estimator, (x, y))
    assert np.isfinite(client.register("separable", estimator, (x, y), damping=1e-3).scores((x, y))).all()


def test_a_separable_category_leaves_the_other_rows_answers(client):
    x, y = classification(300)
    x, y[:3] = np.c_[x, np.arange(300) < 3], 1
    estimator, queries = logistic(C=np.inf, tol=1e-8).fit(x, y), (x[3:], y[3:])
    with pytest.warns(leaveout.NotAtOptimumWarning, match="separable"):
        model = client.register("category", estimator, (x, y))
    change = log_loss(refitted(estimator, x, y, [7, 8]), *queries) - log_loss(estimator, *queries)
    assert_close(model.without([7, 8], queries).change, change, 0.05)


def test_no_optimum_is_sought_where_the_rows_cannot_decide_one(client, monkeypatch):
    monkeypatch.setattr(fitting, "find_optimum", lambda *_: pytest.fail("it takes minutes, and cannot succeed"))
    x, y = regression(60, 20)
    assert client.register("wide", mlp(20, 64, 1, activation=nn.ReLU), (x, y), loss="mse").info.regime == "proximal"


@pytest.mark.parametrize("span", [60, 1800])
def test_a_timestamp_column_gives_the_answers_of_a_centred_one(tmp_path, cache, span):
    x, y = regression()
    x[:, 0] *= span / 4
    dated = x + np.array([1.7e9, 0, 0, 0])
    estimator = Ridge().fit(dated, y)
    with leaveout.local(tmp_path, cache.url) as client:
        expected = client.register("centred", Ridge().fit(x, y), (x, y)).scores((x, y))
        assert_close(client.register("dated", estimator, (dated, y)).scores((dated, y)), expected)
    with leaveout.local(tmp_path, cache.url) as client:
        model, after = client.model("dated"), refitted(estimator, dated, y, [3])
        assert_close(model.leave_one_out([3], method="refit").loo_output, after.predict(dated[[3]]), 1e-5)
        change = after.intercept_ - estimator.intercept_
        assert_close(model.without([3]).parameter_change["intercept"], change, 1e-5)
        assert_close(model.without([3], measure=leaveout.Parameter("intercept")).change, [change], 1e-5)


def test_an_unconverged_module_on_unscaled_columns_is_not_damped_away(client):
    x, y = classification(300)
    x = x * [1, 1, 100, 3000]
    estimator, early = logistic(C=np.inf).fit(x, y), nn.Linear(4, 1).double()
    expected = client.register("converged", estimator, (x, y)).scores((x[:20], y[:20]))
    early.load_state_dict({"weight": torch.tensor(0.85 * estimator.coef_), "bias": torch.tensor(estimator.intercept_)})
    model = client.register("unconverged", early, (x, y), loss="binary_cross_entropy")
    assert model.info.regime == "proximal"
    assert np.linalg.norm(model.scores((x[:20], y[:20])) - expected) < 0.25 * np.linalg.norm(expected)
