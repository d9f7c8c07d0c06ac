"""Rows left out together, against real refits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LinearRegression

import leaveout
from oracle import Oracle, assert_close
from samples import classification, log_loss, logistic, mlp, refitted, regression


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("size", [3, 50])
def test_the_default_equals_a_refit(client, classes, size):
    (x, y), queries = classification(150, classes=classes), classification(6, classes=classes, seed=1)
    estimator = logistic().fit(x, y)
    model, rows = client.register("group", estimator, (x, y)), np.argsort(x[:, 0])[:size]
    after = refitted(estimator, x, y, rows)
    change = log_loss(after, *queries) - log_loss(estimator, *queries)

    effect = model.without(rows, queries)
    assert (effect.method, effect.target.tolist()) == ("refit", queries[1].tolist())
    assert_close(effect.before, log_loss(estimator, *queries), 1e-12)
    assert_close(effect.change, change)
    assert_close(effect.parameter_change["coef"], after.coef_ - estimator.coef_)
    assert_close(effect.parameter_change["intercept"], after.intercept_ - estimator.intercept_)
    assert_close(
        model.without(rows, measure=leaveout.Parameter("coef", 1)).change, [(after.coef_ - estimator.coef_)[0, 1]]
    )

    first_order, newton = (model.without(rows, queries, method=method).change for method in ("first_order", "newton"))
    assert_close(first_order, model.scores(queries)[:, rows].sum(1))
    assert np.linalg.norm(newton - change) < np.linalg.norm(first_order - change)


def test_newton_takes_the_rows_out_of_the_gauss_newton_matrix(client):
    train, network, rows = classification(25, classes=3), mlp(4, 3, 3), [1, 5, 6]
    oracle = Oracle(network, train, F.cross_entropy)
    curvature = oracle.gauss_newton(oracle.without(rows)) + 0.1 * torch.eye(len(oracle.theta), dtype=torch.float64)
    step = torch.linalg.solve(curvature, oracle.gradients(F.cross_entropy, train)[rows].sum(0) / 25)
    effect = client.register("newton", network, train, loss="cross_entropy", damping=0.1).without(rows, method="newton")
    for name, change in oracle.named(step).items():
        assert_close(effect.parameter_change[name], change)


def test_removing_a_whole_category_leaves_only_its_own_queries_undefined(client):
    x, y = regression(30)
    x = np.c_[x, np.arange(30) < 3]
    estimator = LinearRegression().fit(x, y)
    effect = client.register("category", estimator, (x, y)).without([0, 1, 2, 9], (x[2:6], None))
    assert list(effect.undefined) == np.flatnonzero(np.isnan(effect.change)).tolist() == [0]
    assert_close(effect.change[1:], refitted(estimator, x, y, [0, 1, 2, 9]).predict(x[3:6]) - estimator.predict(x[3:6]))
    with pytest.warns(leaveout.UndefinedWarning):
        assert np.isnan(effect.parameter_change["coef"]).tolist() == [False] * 4 + [True]


def test_no_rows_change_nothing_and_all_rows_are_refused(client):
    x, y = regression()
    model = client.register("edges", LinearRegression().fit(x, y), (x, y))
    assert model.without([], (x, y)).change.tolist() == [0] * len(y)
    assert_close(model.without(y > 2, (x, y)).change, model.without(np.flatnonzero(y > 2), (x, y)).change)
    with pytest.raises(leaveout.InvalidArgument, match="keep at least one"):
        model.without(range(len(y)))
