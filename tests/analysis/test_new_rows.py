"""The score of a row that was never trained on is the change from adding it."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LinearRegression

import leaveout
from leaveout.transport import requests
from oracle import assert_close
from samples import (
    WORKED_QUERY,
    WORKED_ROWS,
    Constant,
    classification,
    constant_rows,
    log_loss,
    logistic,
    mlp,
    regression,
)


@pytest.mark.parametrize("curvature", ["exact", "ekfac"])
def test_the_worked_example(either_client, curvature):
    model = either_client.register("worked", Constant(), WORKED_ROWS, loss="mse", curvature=curvature)
    assert_close(model.score_new(constant_rows(0, 2, 8), WORKED_QUERY), [[-8 / 3, 0, 8]], 1e-5)


def test_it_matches_refits_with_a_little_of_the_row(client, monkeypatch):
    (x, y), (new_x, new_y), queries = (classification(count, classes=3, seed=count) for count in (80, 5, 4))
    classifier, little = logistic().fit(x, y), 1e-5
    model, expected = client.register("new", classifier, (x, y)), []
    for row in range(5):
        grown = clone(classifier).fit(np.r_[x, new_x[[row]]], np.r_[y, new_y[row]], np.r_[np.ones(80), little])
        expected.append((log_loss(grown, *queries) - log_loss(classifier, *queries)) / little)
    assert_close(model.score_new((new_x, new_y), queries), np.transpose(expected), 1e-4)
    monkeypatch.setattr(requests, "_PIECE_BYTES", 130)
    assert_close(model.score_new((new_x, new_y), queries), np.transpose(expected), 1e-4)
    assert_close(model.score_new((new_x, new_y), queries, aggregate=True), [np.mean(expected, 1)], 1e-4)


def test_adding_a_copy_of_a_networks_row_undoes_removing_it(client):
    train = classification(300, classes=3)
    model = client.register("net", mlp(4, 30, 3), train, loss="cross_entropy", curvature="ekfac")
    assert_close(model.score_new(train, train[0][:3]), -model.scores(train[0][:3]), 1e-4)
    for candidates, message in (
        (train[0], "each candidate needs a target"),
        ((train[0][:2], [0, 3]), "candidate 1: a label"),
    ):
        with pytest.raises(leaveout.InvalidArgument, match=message):
            model.score_new(candidates, train[0][:3])


def test_the_first_row_of_its_kind_is_undefined(client):
    x, y = regression()
    x[:, 3] = 0
    model, candidates = client.register("free", LinearRegression().fit(x, y), (x, y)), np.r_[x[:1], np.ones((1, 4))]
    with pytest.warns(leaveout.UndefinedWarning, match="first row to decide"):
        assert np.isnan(model.score_new((candidates, [0.0, 9.0]), x[:1])).tolist() == [[False, True]]
