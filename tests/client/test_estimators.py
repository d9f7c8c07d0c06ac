"""scikit-learn's conventions for penalties, weights, labels and columns."""

import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, LogisticRegressionCV, Ridge
from sklearn.utils.class_weight import compute_class_weight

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
    if estimator.class_weight == "balanced":  # class weights are held, not balanced again
        held = compute_class_weight("balanced", classes=estimator.classes_, y=y, sample_weight=weights)
        estimator.class_weight = dict(enumerate(held))
    change = log_loss(refitted(estimator, x, y, [70, 71], weights), x, y) - log_loss(estimator, x, y)
    assert_close(model.without([70, 71], (x, y)).change, change, 1e-5)


@pytest.mark.parametrize("loader", ["load_digits", "load_breast_cancer", "load_wine", "load_iris"])
@pytest.mark.parametrize("scaled", [True, False])
def test_default_tolerances_count_as_an_optimum(client, loader, scaled):
    from sklearn import datasets, preprocessing

    x, y = getattr(datasets, loader)(return_X_y=True)
    x = preprocessing.scale(x) if scaled else x
    assert client.register("default", LogisticRegression(max_iter=20000).fit(x, y), (x, y)).info.regime == "optimum"


def test_missing_weights_raise_the_warning(client):
    x, y = classification(200)
    estimator = logistic().fit(x, y, np.where(y == 1, 5, 1))
    with pytest.warns(leaveout.NotAtOptimumWarning, match="missing `weights`"):
        client.register("unweighted", estimator, (x, y))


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
