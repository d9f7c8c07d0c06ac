"""Validation agrees with refits made independently, and tells bad news too."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leaveout
from architectures import Custom
from oracle import assert_close, margin
from samples import WORKED_ROWS, Constant, classification, logistic, mlp, refitted

(X, Y), QUERIES = classification(300), classification(10, seed=1)
L2 = 0.01


def test_at_an_optimum_it_reports_real_refits(client):
    classifier = logistic().fit(X, Y)
    model = client.register("checked", classifier, (X, Y))
    found, signs = model.validate(QUERIES), 2 * QUERIES[1] - 1
    before = classifier.decision_function(QUERIES[0])
    actual = np.array(
        [signs * (refitted(classifier, X, Y, rows).decision_function(QUERIES[0]) - before) for rows in found.groups]
    )
    predicted = np.array([model.scores(QUERIES, measure="margin", rows=rows).sum(1) for rows in found.groups])
    assert_close(found.actual, actual)
    assert_close(found.predicted, predicted)
    x, y = (predicted - predicted.mean(0)).ravel(), (actual - actual.mean(0)).ravel()
    expected = [np.corrcoef(x, y)[0, 1], np.polyfit(x, y, 1)[0], np.sqrt(np.mean((x - y) ** 2) / np.mean(y**2))]
    assert_close([found.correlation, found.slope, found.error], expected)
    assert (found.mark, found.method, found.actual.shape) == ("good", "refit", (16, 10))
    assert model.validate(measure=leaveout.Parameter("coef", 0), groups=5).actual.shape == (5, 1)


def fitted(network, kept, steps):
    """Full-batch training in plain torch, holding n."""
    network, x, y = copy.deepcopy(network), torch.tensor(X[kept]).float(), torch.tensor(Y[kept])
    optimiser = torch.optim.SGD(network.parameters(), 0.3, momentum=0.9, weight_decay=L2)
    for _ in range(steps):
        optimiser.zero_grad()
        (F.cross_entropy(network(x), y, reduction="sum") / len(Y)).backward()
        optimiser.step()
    return network


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return fitted(mlp(4, 8, 2), np.arange(300), 600)


def test_for_a_network_it_agrees_with_independent_training(client, network):
    model = client.register("net", network, (X, Y), loss="cross_entropy", l2=L2, curvature="ekfac")
    found = model.validate(QUERIES, groups=8)

    def margins(rows):
        outputs = fitted(network, np.delete(np.arange(300), rows), 300)(torch.tensor(QUERIES[0]).float()).detach()
        return np.array(
            [float(margin(own[None], torch.tensor([label]))) for own, label in zip(outputs, QUERIES[1], strict=True)]
        )

    expected = np.array([margins(rows) for rows in found.groups]) - margins([])
    assert np.corrcoef(found.actual.ravel(), expected.ravel())[0, 1] > 0.9
    assert_close(model.validate(QUERIES, groups=8, steps=2500).actual, expected, 0.15)
    assert (found.method, found.mark) == ("training", "good")


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (1 - Y, {}, "not fitted to these rows"),
        (np.roll(Y, 1), {}, "not fitted to these rows"),
        (Y, {"damping": 30.0}, "times too small"),
    ],
    ids=["labels swapped", "labels out of step", "far too much damping"],
)
def test_a_wrong_set_up_gets_a_poor_mark(client, network, labels, options, message):
    found = client.register("wrong", network, (X, labels), loss="cross_entropy", l2=L2, **options).validate(groups=5)
    assert found.mark == "poor"
    assert message in str(found)


def test_too_few_rows_or_groups_are_refused(client):
    model = client.register("worked", Constant(), WORKED_ROWS, loss="mse")
    for options, message in (({"group_size": 2}, "groups of 2 need more"), ({"groups": 2}, "3 to 1000 groups")):
        with pytest.raises(leaveout.InvalidArgument, match=message):
            model.validate(**options)


def test_a_model_without_any_matrix_product(client):
    towers = Custom(
        lambda m, x: (m.users(x[:, 0]) * m.items(x[:, 1])).sum(1), users=nn.Embedding(9, 2), items=nn.Embedding(7, 2)
    )
    rows = torch.stack([torch.randint(9, (200,)), torch.randint(7, (200,))], 1), torch.randn(200)
    found = client.register("towers", towers, rows, loss="mse").validate(groups=4, steps=30)
    assert (found.method, found.mark) == ("training", "poor")  # its weights are random
