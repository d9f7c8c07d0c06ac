"""Measures, selection and streaming."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

import leaveout
from oracle import Oracle, assert_close, margin
from samples import classification, logistic, mlp, regression

TRAIN, QUERIES = classification(50, classes=3), classification(7, classes=3, seed=1)


def entropy(outputs, targets):
    return -(outputs.softmax(1) * outputs.log_softmax(1)).sum()


@pytest.fixture(scope="module")
def pair(client):
    torch.manual_seed(0)
    network = mlp(4, 6, 3)
    ids = [f"row {number}" for number in range(50)]
    measures = {"entropy": entropy}
    model = client.register("measures", network, TRAIN, loss="cross_entropy", damping=0.1, measures=measures, ids=ids)
    return model, Oracle(network, TRAIN, F.cross_entropy)


@pytest.mark.parametrize(
    ("measure", "function"),
    [("loss", F.cross_entropy), ("margin", margin), ("entropy", entropy), (leaveout.Output(2), lambda o, t: o[0, 2])],
)
def test_each_measure(pair, measure, function):
    model, oracle = pair
    expected, values = oracle.scores(QUERIES, function, damping=0.1), oracle.values(function, QUERIES, oracle.theta)
    assert_close(model.scores(QUERIES, measure=measure), expected)
    assert_close([top.value for top in model.influence(QUERIES, measure=measure)], values)
    assert_close(model.scores(QUERIES, measure=measure, aggregate=True), expected.mean(0, keepdims=True))
    (top,) = model.influence(QUERIES, measure=measure, aggregate=True)
    assert top.value == pytest.approx(values.mean())


def test_a_parameter_as_the_measure(pair):
    model, oracle = pair
    curvature = oracle.gauss_newton() + 0.1 * torch.eye(len(oracle.theta), dtype=torch.float64)
    steps = torch.linalg.solve(curvature, oracle.gradients(F.cross_entropy, TRAIN).T / 50).T
    for name, index in (("0.weight", 9), ("2.bias", 1)):
        expected = [[oracle.named(step)[name].flatten()[index] for step in steps]]
        assert_close(model.scores(None, measure=leaveout.Parameter(name, index)), expected)


def test_without_targets_it_explains_the_prediction(pair):
    model, oracle = pair
    predicted = oracle.outputs(oracle.theta, torch.as_tensor(QUERIES[0])).argmax(1).numpy()
    assert_close(model.scores((QUERIES[0], None)), oracle.scores((QUERIES[0], predicted), margin, damping=0.1))
    assert [(top.measure, top.target) for top in model.influence(QUERIES[0])] == [("margin", c) for c in predicted]


def test_a_binary_margin_follows_the_target(client):
    x, y = classification()
    labels = np.array(["bad", "good"])[y]
    estimator = logistic().fit(x, labels)
    model = client.register("binary", estimator, (x, labels))
    logit = model.scores(x, measure=leaveout.Output(0))
    assert_close(model.scores((x, labels), measure="margin"), logit * (2 * y - 1)[:, None])
    assert [top.target for top in model.influence(x)] == estimator.predict(x).tolist()
    assert model.info.classes == ["bad", "good"]


@pytest.mark.parametrize(
    ("select", "merit"), [("magnitude", np.abs), ("positive", np.positive), ("negative", np.negative)]
)
@pytest.mark.parametrize("rows", [None, [40, 3, 17, 5, 29, 11]])
def test_top_rows_are_the_top_of_all_scores(pair, select, merit, rows):
    model, _ = pair
    candidates = np.arange(50) if rows is None else np.array(rows)
    assert_close(model.scores(QUERIES, rows=rows), model.scores(QUERIES)[:, candidates])
    results = model.influence(QUERIES, top_k=4, select=select, rows=rows)
    for top, scores in zip(results, model.scores(QUERIES), strict=True):
        assert top.rows.tolist() == candidates[np.argsort(-merit(scores[candidates]))[:4]].tolist()
        assert top.ids.tolist() == [f"row {row}" for row in top.rows]
        assert_close(top.scores, scores[top.rows])


def test_long_answers_arrive_whole_and_in_order(client):
    x, y = regression(150_000, 2)
    estimator = Ridge().fit(x, y)
    model = client.register("long", estimator, (x, y), ids=np.arange(len(y))[::-1])
    design = np.c_[x, np.ones(len(y))]
    inverse = np.linalg.inv(design.T @ design + np.diag([1, 1, 0]))
    expected = design[:2] @ inverse @ design.T * (estimator.predict(x) - y)
    assert_close(model.scores(x[:2]), expected)
    for top, scores in zip(model.influence(x[:2], top_k=10**6), expected, strict=True):
        assert_close(top.scores, scores[top.rows])
        assert (top.ids == len(y) - 1 - top.rows).all()
        assert len(set(top.rows)) == len(y)
    assert_close(model.leave_one_out().leverage, ((design @ inverse) * design).sum(1))
    assert_close([top.value for top in model.influence(x[:3000], rows=[0])], estimator.predict(x[:3000]))
