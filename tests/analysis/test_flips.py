"""A set that is said to flip does so in a real refit, and is no larger than the plain ranking needs."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import leaveout
from oracle import assert_close
from samples import WORKED_QUERY, WORKED_ROWS, Constant, classification, logistic, mlp, refitted, regression, trained

X, Y = classification(150)
QUERIES = classification(8, seed=1)[0]


@pytest.fixture(scope="module")
def fitted(client):
    classifier = logistic(class_weight={0: 1, 1: 2}).fit(X, Y)
    return classifier, client.register("flips", classifier, (X, Y))


@pytest.mark.parametrize("query", range(len(QUERIES)))
def test_a_flip_is_real_and_small(fitted, query):
    (classifier, model), x = fitted, QUERIES[[query]]
    flip, predicted = model.smallest_flip(x, max_rows=100), classifier.predict(x)[0]
    assert (flip.flipped, flip.method, flip.target) == (True, "refit", predicted)
    without = refitted(classifier, X, Y, flip.rows)
    assert without.predict(x) != predicted
    assert_close(
        [flip.before, -flip.after], np.abs([classifier.decision_function(x)[0], without.decision_function(x)[0]])
    )
    ranked = np.argsort(model.scores(x)[0])
    assert all(refitted(classifier, X, Y, ranked[:count]).predict(x) == predicted for count in range(1, len(flip.rows)))


def test_the_sign_of_a_coefficient(client):
    x, y = regression(200, 3)
    line = LinearRegression().fit(x, y - 0.45 * x[:, 1])
    flip = client.register("line", line, (x, y - 0.45 * x[:, 1])).smallest_flip(
        None, measure=leaveout.Parameter("coef", 1)
    )
    assert flip.flipped
    assert_close([flip.before, flip.after], [line.coef_[1], refitted(line, x, y - 0.45 * x[:, 1], flip.rows).coef_[1]])
    assert flip.before > 0 > flip.after


@pytest.mark.parametrize("row", range(8))
def test_a_coefficient_that_only_falls_to_zero_has_not_flipped(client, row):
    x = np.column_stack([X, np.arange(len(X)) == row])  # its sign is that row's label, whatever else is removed
    model = client.register("rare", logistic().fit(x, Y), (x, Y))
    flip = model.smallest_flip(None, measure=leaveout.Parameter("coef", 4))
    assert (flip.flipped, flip.rows.tolist(), flip.after) == (False, [row], pytest.approx(0, abs=1e-9))


def test_the_worked_example(client):
    model = client.register("worked", Constant(), WORKED_ROWS, loss="mse")
    flip = model.smallest_flip(WORKED_QUERY, measure=leaveout.Output(0), threshold=1)
    assert (flip.rows.tolist(), flip.before, flip.after, flip.flipped) == ([2], 2, pytest.approx(0.5), True)
    flip = model.smallest_flip(WORKED_QUERY, measure=leaveout.Output(0), threshold=4, max_rows=2)
    assert (flip.rows.tolist(), flip.after, flip.flipped) == ([0, 1], pytest.approx(5), True)
    assert not model.smallest_flip(WORKED_QUERY, measure=leaveout.Output(0), threshold=6, max_rows=9).flipped


def test_it_says_so_when_no_set_does_it(fitted):
    classifier, model = fitted
    sure = QUERIES[[np.abs(classifier.decision_function(QUERIES)).argmax()]]
    flip = model.smallest_flip(sure, max_rows=2)
    assert (flip.flipped, len(flip.rows)) == (False, 2)
    assert "no set of up to 2 rows" in str(flip)
    assert_close(flip.after, abs(refitted(classifier, X, Y, flip.rows).decision_function(sure)[0]))
    with pytest.raises(leaveout.InvalidArgument, match="one query, not 8"):
        model.smallest_flip(QUERIES)


@pytest.mark.parametrize("curvature", ["exact", "ekfac"])
def test_a_networks_flip_is_named_as_an_estimate(client, curvature):
    model = client.register("net", trained(mlp(4, 8, 2), X, Y), (X, Y), loss="cross_entropy", curvature=curvature)
    flip = model.smallest_flip(QUERIES[:1], max_rows=100)
    assert flip.flipped
    assert "estimated" in str(flip)
    assert_close(flip.after, flip.before + model.without(flip.rows, QUERIES[:1]).change[0], 1e-3)
