"""Each row left out, against real refits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LinearRegression, PoissonRegressor, Ridge
from torch import nn

from oracle import Oracle, assert_close, squared_error
from samples import classification, log_loss, logistic, mlp, refitted, regression


def refit_changes(estimator, x, y, weights=None):
    before = log_loss(estimator, x, y)
    each = [log_loss(refitted(estimator, x, y, [i], weights), x[[i]], y[[i]])[0] for i in range(len(y))]
    return np.array(each) - before


def worst_error(loo, changes):
    return np.abs((loo.loo_loss - loo.loss) / changes - 1).max()


@pytest.mark.parametrize(("columns", "targets"), [(4, 1), (4, 2), (600, 1)], ids=["plain", "two targets", "row space"])
@pytest.mark.parametrize("method", ["auto", "newton", "refit"])
def test_ridge_equals_refits(client, columns, targets, method):
    x, y = regression(30, columns)
    y = y if targets == 1 else np.stack([y, y**2], 1)
    weights = np.linspace(0, 3, 30)
    estimator = Ridge(alpha=2).fit(x, y, weights)
    loo = client.register("ridge", estimator, (x, y), weights=weights).leave_one_out(method=method)
    predictions = np.array([refitted(estimator, x, y, [i], weights).predict(x[[i]])[0] for i in range(30)])
    losses = ((predictions - y) ** 2).reshape(30, -1).mean(1)
    np.testing.assert_allclose(loo.loo_output, predictions, rtol=1e-8)
    np.testing.assert_allclose(loo.loo_loss, losses, rtol=1e-8)
    assert loo.mean_loo_loss == pytest.approx(losses.mean(), rel=1e-8)


@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_methods_get_closer_to_refits_in_turn(client, classes):
    x, y = classification(120, classes=classes)
    estimator = logistic().fit(x, y)
    model, changes = client.register("logistic", estimator, (x, y)), refit_changes(estimator, x, y)
    found = {method: model.leave_one_out(method=method) for method in ("first_order", "newton", "auto", "refit")}
    errors = {method: worst_error(loo, changes) for method, loo in found.items()}
    assert errors["refit"] < 1e-6 < errors["auto"] < 0.01 < errors["newton"] < errors["first_order"]
    assert all((loo.loo_loss >= loo.loss).all() for loo in found.values())
    assert_close(found["first_order"].loo_loss - found["auto"].loss, np.diag(model.scores((x, y))))
    assert set(found["auto"].method) == {"newton", "refit"}

    some = model.leave_one_out([17, 3])
    assert some.rows.tolist() == [17, 3]
    assert_close(some.loo_loss, found["auto"].loo_loss[[17, 3]], 1e-9)


def test_rare_categories_and_class_weights(client):
    random = np.random.default_rng(0)
    category = np.repeat(np.arange(13), [*random.integers(3, 11, 12), 220])
    x = np.c_[np.eye(13)[category], random.normal(size=(len(category), 2))]
    y = (x[:, -1] + random.logistic(size=len(x)) > 2.1).astype(int)
    weights = np.where(np.arange(len(y)) % 60 == 0, 25.0, 1.0)
    estimator = logistic(C=30, class_weight={0: 1, 1: 6}).fit(x, y, weights)
    model = client.register("rare", estimator, (x, y), weights=weights)
    changes = refit_changes(estimator, x, y, weights)
    assert worst_error(model.leave_one_out(method="newton"), changes) > 0.2
    assert worst_error(model.leave_one_out(), changes) < 0.01


def test_heavy_tailed_inputs(client):
    random = np.random.default_rng(1)
    x = random.lognormal(0, 2, (150, 2)) * random.choice([-1, 1], (150, 2))
    y = (x @ [0.1, 0.02] + random.logistic(size=150) > 0).astype(int)
    estimator = logistic(fit_intercept=False).fit(x, y)
    changes = refit_changes(estimator, x, y)
    loo = client.register("tails", estimator, (x, y)).leave_one_out()
    np.testing.assert_allclose(loo.loo_loss - loo.loss, changes, rtol=0.01, atol=1e-12)


def test_poisson_equals_refits(client):
    x, y = regression(40)
    y = np.random.default_rng(0).poisson(np.exp(y / 2)).astype(float)
    weights = np.linspace(0.5, 3, 40)

    def fit(kept):
        return PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-14).fit(x[kept], y[kept], weights[kept])

    model = client.register("poisson", fit(np.arange(40)), (x, y), weights=weights)
    means = np.array([fit(np.delete(np.arange(40), i)).predict(x[[i]])[0] for i in range(40)])
    assert_close(model.leave_one_out(method="refit").loo_output, np.log(means))
    loo = model.leave_one_out()
    assert worst_error(loo, means - y * np.log(means) - loo.loss) < 0.01
    assert_close(
        model.without(range(8)).parameter_change["coef"], fit(np.arange(8, 40)).coef_ - fit(np.arange(40)).coef_
    )


@pytest.mark.parametrize("method", ["auto", "first_order", "newton", "refit"])
def test_a_row_of_leverage_one_is_undefined_and_the_others_are_right(client, method):
    x, y = regression(20)
    x = np.c_[x, np.arange(20) == 7]
    estimator = LinearRegression().fit(x, y)
    loo = client.register("leverage", estimator, (x, y)).leave_one_out(method=method)
    assert list(loo.undefined) == np.flatnonzero(np.isnan(loo.loo_loss)).tolist() == [7]
    assert "leverage 1" in loo.undefined[7]
    assert np.isnan(loo.loo_output[7])
    assert loo.leverage[7] == pytest.approx(1)
    assert np.isfinite(loo.mean_loo_loss)
    if method != "first_order":
        others = np.delete(np.arange(20), 7)
        assert_close(loo.loo_output[others], [refitted(estimator, x, y, [i]).predict(x[[i]])[0] for i in others], 1e-8)


def test_a_row_whose_removal_separates_the_classes_is_undefined(client):
    x, y = np.array([[-2.0], [-1], [-0.5], [0.5], [1], [2], [1.5]]), np.array([0, 0, 0, 1, 1, 1, 0])
    loo = client.register("barely", logistic(C=np.inf).fit(x, y), (x, y)).leave_one_out()
    assert list(loo.undefined) == [6]
    assert "no minimum" in loo.undefined[6]


def test_a_tanh_network_at_its_minimum(client):
    train, rows = regression(30), [0, 5, 11, 23]
    oracle = Oracle(mlp(4, 2, 1), train, squared_error, 0.05)
    model = client.register("tanh", oracle.train_to_minimum(), train, loss="mse", l2=0.05)
    after = [oracle.values(squared_error, train, oracle.refit(oracle.without([row])))[row] for row in rows]
    assert (
        worst_error(model.leave_one_out(rows), after - oracle.values(squared_error, train, oracle.theta)[rows]) < 0.01
    )


def test_a_proximal_refit_minimises_the_proximal_objective(client):
    train, network = classification(25, classes=3), mlp(4, 3, 3)
    model = client.register("proximal", network, train, loss="cross_entropy", damping=1.0)
    oracle = Oracle(network, train, F.cross_entropy)
    slope = oracle.gradients(F.cross_entropy, train).mean(0)
    theta = oracle.refit(oracle.without([4]), lambda t: (t - oracle.theta).square().sum() / 2 - slope @ t)
    assert_close(model.leave_one_out([4], method="refit").loo_loss, oracle.values(F.cross_entropy, train, theta)[[4]])


@pytest.mark.parametrize(
    "make", [lambda w: nn.CrossEntropyLoss(weight=w), lambda w: lambda o, t: F.nll_loss(o.log_softmax(1), t, w.to(o))]
)
def test_class_weights_in_a_mean_become_row_weights(client, make):
    x, y = classification()
    by_class = torch.tensor([1.0, 9.0]).double()
    oracle = Oracle(nn.Linear(4, 2), (x, y), F.cross_entropy, 0.02, by_class[y] / by_class[y].mean())
    module = oracle.train_to_minimum()
    total = make(by_class)(module(torch.as_tensor(x)), torch.as_tensor(y)) + 0.01 * oracle.theta.square().sum()
    assert total.item() == pytest.approx(float(oracle.objective(oracle.theta, oracle.weights)))

    model = client.register("weighted", module, (x, y), loss=make(by_class), l2=0.02)
    assert model.info.regime == "optimum"
    assert_close(model.scores((x, y)), oracle.scores((x, y)))
    after = [oracle.values(F.cross_entropy, (x, y), oracle.refit(oracle.without([row])))[row] for row in (0, 1, 2)]
    assert_close(model.leave_one_out([0, 1, 2], method="refit").loo_loss, after)
