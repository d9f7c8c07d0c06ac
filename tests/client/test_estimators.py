"""scikit-learn's conventions for penalties, weights, labels and columns."""

import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, LogisticRegressionCV, PoissonRegressor, Ridge

import leaveout
from oracle import assert_close
from samples import classification, log_loss, logistic, refitted, regression


@pytest.mark.parametrize(
    "options",
    [
        {"C": 0.1},
        {"C": np.inf},
        {"fit_intercept": False},
        {"class_weight": {0: 1, 1: 4}},
        {"class_weight": "balanced"},
        {"solver": "liblinear", "tol": 1e-12, "intercept_scaling": 0.5},
        {"solver": "liblinear", "tol": 1e-12, "class_weight": "balanced"},
    ],
    ids=str,
)
def test_logistic_options_equal_refits(client, options):
    (x, y), weights = classification(80), np.linspace(0.2, 3, 80) ** 2
    estimator = logistic(**options).fit(x, y, weights)
    model = client.register("options", estimator, (x, y), weights=weights)
    assert model.info.distance < 1e-6
    change = log_loss(refitted(estimator, x, y, [70, 71], weights), x, y) - log_loss(estimator, x, y)
    assert_close(model.without([70, 71], (x, y)).change, change, 1e-5)


@pytest.mark.parametrize("loader", ["load_digits", "load_breast_cancer", "load_wine", "load_iris"])
@pytest.mark.parametrize("scaled", [True, False])
def test_default_tolerances_count_as_an_optimum(client, loader, scaled):
    from sklearn import datasets, preprocessing

    x, y = getattr(datasets, loader)(return_X_y=True)
    x = preprocessing.scale(x) if scaled else x
    assert client.register("default", LogisticRegression(max_iter=20000).fit(x, y), (x, y)).info.regime == "optimum"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("estimator", "scale"),
    [
        (LogisticRegression(), 1),
        (LogisticRegression(max_iter=15), [1, 30, 1000, 1]),
        (LogisticRegression(solver="liblinear"), 1),
        (LogisticRegression(solver="saga"), 1),
        (Ridge(), 1),
        (Ridge(solver="lsqr"), 1),
        (PoissonRegressor(), 1),
    ],
    ids=["lbfgs", "stopped early", "liblinear", "saga", "ridge", "lsqr", "poisson"],
)
def test_rows_that_were_not_fitted_are_refused_and_those_that_were_are_not(client, estimator, scale):
    x, y = classification(50_000 if repr(estimator) == "LogisticRegression()" else 2000)
    x, count, random = x * scale, len(y) * 4 // 5, np.random.default_rng(0)
    weights, shuffled = random.uniform(0.5, 2, count), random.permutation(count)
    train = x[:count], y[:count]
    weighted, plain = clone(estimator).fit(*train, weights), clone(estimator).fit(*train)
    assert client.estimate(weighted, train, weights=weights).refusal is None
    assert client.estimate(plain, (x[shuffled], y[shuffled])).refusal is None
    for fit, rows in ((weighted, train), (plain, (x, y)), (plain, (x[count:], y[count:]))):
        with pytest.raises(leaveout.InvalidArgument, match=r"not fitted on these rows.*`weights`"):
            client.register("other", fit, rows)
    assert client.register("other", plain, (x[count:], y[count:]), damping=0.1).info.regime == "proximal"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("options", [{}, {"max_iter": 3}, {"solver": "sag", "class_weight": "balanced"}], ids=str)
def test_a_solver_that_stopped_early_is_answered_at_its_minimum(client, options):
    x, y = load_breast_cancer(return_X_y=True)
    with pytest.warns(leaveout.NotAtOptimumWarning, match="stopped short"):
        client.register("early", LogisticRegression(**options).fit(x, y), (x, y))
    model, tight = client.model("early"), logistic(class_weight=options.get("class_weight")).fit(x, y)
    effect = model.without([40, 135, 297], (x, y))
    assert_close(effect.change, log_loss(refitted(tight, x, y, [40, 135, 297]), x, y) - log_loss(tight, x, y), 1e-5)
    assert "stopped short" in effect.notes[0]


@pytest.mark.parametrize("case", ["two classes", "three classes", "poisson"])
def test_what_fit_recomputes_from_the_rows_is_recomputed(client, case):
    x, y = classification(1500, classes=3)
    y = {"two classes": (y == 0) & (x[:, 1] > 0), "three classes": y, "poisson": y * (x[:, 0] > 0)}[case].astype(int)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    poisson = PoissonRegressor(alpha=0.3, solver="newton-cholesky", tol=1e-12)
    estimator = (poisson if case == "poisson" else logistic(class_weight="balanced", C=0.05)).fit(x, y, weights)
    model, queries = client.register("own-fit", estimator, (x, y), weights=weights), (x[:9], y[:9])

    def loss(fit, x=x[:9], y=y[:9]):
        return fit.predict(x) - y * np.log(fit.predict(x)) if case == "poisson" else log_loss(fit, x, y)

    half = np.flatnonzero(y == 1)[::2]
    assert_close(model.without(half, queries).change, loss(refitted(estimator, x, y, half, weights)) - loss(estimator))
    rows = [half[0], np.flatnonzero(y == 0)[0]]
    for row, score, new in zip(
        rows, model.scores(queries, rows=rows).T, model.score_new((x[rows], y[rows]), queries).T, strict=True
    ):
        less, more = (weights * (1 + step * (np.arange(len(y)) == row)) for step in (-1e-3, 1e-3))
        slope = (loss(refitted(estimator, x, y, [], less)) - loss(refitted(estimator, x, y, [], more))) / 2e-3
        assert_close(score, slope, 1e-4)
        assert_close(new, -slope / weights[row], 1e-4)
    found = model.leave_one_out(range(40))
    refits = [loss(refitted(estimator, x, y, [row], weights), x[[row]], y[[row]])[0] for row in range(40)]
    np.testing.assert_allclose(found.loo_loss - found.loss, refits - found.loss, rtol=0.01)
    if case == "three classes":
        assert "did not converge" in model.without(y == 2, queries).undefined[0]
    if case == "two classes":
        query = np.argsort(np.abs(estimator.decision_function(x)))[[60]]
        flip = model.smallest_flip(x[query])
        assert flip.flipped
        assert refitted(estimator, x, y, flip.rows, weights).predict(x[query]) != estimator.predict(x[query])


def test_frames_are_matched_by_column_name_and_lend_their_index(client):
    x, y = regression()
    frame = pd.DataFrame(x, columns=["a", "b", "c", "d"], index=[f"loan {n}" for n in range(len(y))])
    estimator = Ridge().fit(frame, y)
    model = client.register("frame", estimator, (frame[["d", "c", "b", "a"]], pd.Series(y)))
    assert model.info.inputs[0].columns == ("a", "b", "c", "d")
    expected = client.register("array", Ridge().fit(x, y), (x, y)).scores((x, y))
    assert_close(model.scores((frame[["b", "a", "d", "c"]], y)), expected)
    (top,) = model.influence((frame[:1], y[:1]))
    assert top.ids.tolist() == [f"loan {row}" for row in top.rows]
    with pytest.raises(leaveout.InvalidArgument, match="lacks the columns 'c'"):
        model.scores((frame.drop(columns="c"), y))
    with pytest.raises(leaveout.InvalidArgument, match="query 2 has nan in the column 'b'"):
        model.scores(frame.assign(b=frame.b.where(np.arange(len(y)) != 2)))


@pytest.mark.parametrize("labels", [[False, True], [-1, 1], [2.0, 7.0], ["no", "yes"]], ids=str)
def test_labels_are_as_the_user_has_them(client, labels):
    x, y = classification()
    named = np.array(labels)[y]
    model = client.register("labels", logistic().fit(x, named), (x, named))
    assert model.info.classes == labels
    assert [top.target for top in model.influence((x, named))] == named.tolist()
    assert_close(model.scores((x, named)), client.register("numbers", logistic().fit(x, y), (x, y)).scores((x, y)))


def test_a_measure_and_a_subset_of_parameters(client):
    x, y = regression()
    estimator = Ridge().fit(x, y)
    model = client.register("part", estimator, (x, y), parameters="coef", measures={"twice": lambda o, t: 2 * o})
    assert model.info.parameters == 4
    residuals = estimator.predict(x) - y
    assert_close(model.scores(x, measure="twice"), 2 * x @ np.linalg.inv(x.T @ x + np.eye(4)) @ x.T * residuals)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (LogisticRegression(l1_ratio=1, solver="liblinear"), "L1 penalty"),
        (LinearRegression(positive=True), "positive=True"),
        (RandomForestClassifier(2), "RandomForestClassifier is not supported"),
        (LogisticRegressionCV(Cs=2, cv=2), "LogisticRegressionCV is not supported"),
    ],
)
def test_refusals(client, estimator, message):
    x, y = classification()
    with pytest.raises(leaveout.InvalidArgument, match=message):
        client.register("refused", estimator.fit(x, y), (x, y))


def test_the_client_works_without_torch(remote):
    program = f"""
        import sys
        class NoTorch:
            def find_spec(self, name, *rest):
                if name.partition(".")[0] in ("torch", "leaveout_server", "redis"):
                    raise ModuleNotFoundError(name, name=name)
        sys.meta_path.insert(0, NoTorch())
        import leaveout
        from sklearn.linear_model import LinearRegression
        x, y = [[1], [1], [1]], [0, 1, 5]
        with leaveout.Client({remote.address!r}) as client:
            model = client.register("no-torch", LinearRegression(fit_intercept=False).fit(x, y), (x, y))
            print(model.leave_one_out().loo_loss.round(9).tolist())
        try:
            leaveout.local()
        except leaveout.FailedPrecondition as error:
            print(error)
    """
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], text=True)
    assert printed.startswith("[9.0, 2.25, 20.25]\n")
    assert "server extra" in printed


def test_target_frames_are_matched_by_name_and_any_index_gives_ids(client):
    x, y = regression()
    frame = pd.DataFrame(x, index=pd.MultiIndex.from_product([["a", "b"], range(20)]))
    targets = pd.DataFrame({"u": y, "v": y**2})
    model = client.register("targets", Ridge().fit(x, targets), (frame, targets))
    assert_close(model.scores((x, targets[["v", "u"]])), model.scores((x, targets.to_numpy())))
    assert model.leave_one_out([21]).ids.tolist() == ["('b', 1)"]
    hashes = np.arange(40, dtype=np.uint64) + 2**63
    assert client.register("hashes", Ridge().fit(x, y), (x, y), ids=hashes).leave_one_out([1]).ids == [str(2**63 + 1)]
