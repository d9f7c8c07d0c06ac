"""Pipelines, frames and sparse matrices give the scores of the numbers that they stand for."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import preprocessing as pre
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import leaveout
from leaveout import InvalidArgument
from oracle import assert_close
from samples import loan_pipeline, loans, log_loss, logistic, mlp, refitted, regression
from servers import asked_in_json, scores_by_stubs
from texts import moods, sentences

FRAME, LABELS = loans()
QUERIES, QUERY_LABELS = loans(12, seed=1)
QUERIES.iloc[:3, 1:3] = [["castle", 1e4], [np.nan, np.nan], ["boat", 0.5]]
pytestmark = pytest.mark.filterwarnings(
    "ignore:Found unknown categories", "ignore::leaveout.NoteWarning", "error::leaveout.NotAtOptimumWarning"
)


def columns(numbers, words, **options):
    return make_column_transformer((numbers, ["income", "age"]), (words, ["home", "job"]), **options)


def lenient(**options):
    return pre.OneHotEncoder(**{"handle_unknown": "ignore", **options})


def filled(*steps):
    return make_pipeline(SimpleImputer(), *steps)


STEPS = {
    "usual": lambda: [loan_pipeline(handle_unknown="ignore")[0]],
    "empty is a category": lambda: [columns(filled(pre.RobustScaler()), lenient())],
    "clipped": lambda: [columns(filled(pre.MinMaxScaler((-1, 2), clip=True)), lenient(drop="first"))],
    "rare pooled": lambda: [
        columns(
            filled(pre.MaxAbsScaler()),
            lenient(handle_unknown="infrequent_if_exist", min_frequency=25, drop="if_binary"),
        )
    ],
    "rare pooled, unknown not": lambda: [
        columns(filled(pre.StandardScaler()), lenient(max_categories=3, drop="first"))
    ],
    "scaled afterwards": lambda: [
        columns(filled(), lenient(), sparse_threshold=1),
        pre.StandardScaler(with_mean=False),
    ],
    "numbers as categories": lambda: [
        make_column_transformer(
            (make_pipeline(SimpleImputer(strategy="constant", fill_value="none"), lenient()), ["home", "age"])
        )
    ],
    "remainder, selector and weights": lambda: [
        ColumnTransformer(
            [("no", "drop", ["name", "income"]), ("words", lenient(), ["home", "job"])],
            remainder="passthrough",
            transformer_weights={"words": 0.5},
        ),
        "passthrough",
    ],
    "nested, with frames between": lambda: [
        ColumnTransformer(
            [("n", SimpleImputer(), make_column_selector(dtype_include="number")), ("w", "passthrough", ["job"])]
        ).set_output(transform="pandas"),
        ColumnTransformer([("w", lenient(), ["w__job"])], remainder=pre.StandardScaler(with_std=False)),
    ],
}


@pytest.mark.parametrize("steps", STEPS)
def test_a_pipeline_scores_as_its_last_step_does_on_transformed_rows(client, steps):
    pipeline = make_pipeline(*STEPS[steps](), logistic()).fit(FRAME, LABELS)
    train, queries = (pipeline[:-1].transform(frame) for frame in (FRAME, QUERIES))
    expected = client.register("last", pipeline[-1], (train, LABELS)).scores((queries, QUERY_LABELS))
    model = client.register("pipeline", pipeline, (FRAME, LABELS))
    assert_close(model.scores((QUERIES[QUERIES.columns[::-1]], QUERY_LABELS)), expected)
    assert_close(model.scores(({"input": queries}, QUERY_LABELS)), expected)
    assert "name" not in model.info.columns


@pytest.fixture(scope="module")
def fitted(client):
    pipeline = loan_pipeline().fit(FRAME, LABELS)
    return pipeline, client.register("loans", pipeline, (FRAME, LABELS))


def test_a_pipeline_matches_refits_of_its_last_step(fitted):
    pipeline, model = fitted
    x, removed = pipeline[:-1].transform(FRAME), [3, 50, 77]
    change = log_loss(refitted(pipeline[-1], x, LABELS, removed), x, LABELS) - log_loss(pipeline[-1], x, LABELS)
    assert_close(model.without(removed, (FRAME, LABELS)).change, change)


def test_stubs_send_named_columns_and_get_them_back(client, fitted):
    pipeline, model = fitted
    frame = pd.DataFrame({"home": [np.nan, "own"], "income": [50, np.nan], "age": [30, 41], "job": "fixed"})
    raw = {
        "home": {"strings": ["", "own"]},
        "income": {"values": [50, "NaN"]},
        "age": {"integers": [30, 41]},
        "job": {"strings": ["fixed", "fixed"]},
    }
    targets, expected = {"strings": ["bad", "good"]}, model.scores((frame, ["bad", "good"]))
    assert_close(scores_by_stubs(client, "loans", {"raw": raw, "targets": targets}), expected)
    numbers = {"input": {"values": pipeline[:-1].transform(frame).ravel().tolist()}}
    assert_close(scores_by_stubs(client, "loans", {"inputs": numbers, "targets": targets}), expected)
    (reply,) = asked_in_json(client.address, "GetRows", {"model": {"name": "loans"}, "ids": {"strings": ["L0-5"]}})
    assert (reply["rows"], reply["data"]["raw"]["job"]["strings"]) == (["5"], [FRAME.job.iloc[5]])


def test_results_carry_the_rows_as_the_frame_has_them(fitted):
    model = fitted[1]
    top = next(model.influence((FRAME[:1], LABELS[:1]), top_k=200, with_rows=True))
    table, expected = top.to_pandas().set_index("id"), FRAME.iloc[top.rows]
    assert list(table.columns) == ["row", "score", "effect", "target", "home", "income", "age", "job"]
    assert table.home.tolist() == expected.home.fillna("").tolist()
    assert np.array_equal(table.income, expected.income, equal_nan=True)
    assert table.target.tolist() == LABELS[top.rows].tolist()
    assert model.rows(ids=["L0-9", "L0-2"]).rows.tolist() == [9, 2]
    assert model.rows([7])["age"] == FRAME.age.iloc[7]
    with pytest.raises(leaveout.NotFound, match="'L9'"):
        model.rows(ids="L9")


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.drop(columns="age"), "lacks the columns 'age'"),
        (FRAME.assign(job=["fixed"] * 17 + ["fired"] * 183), "query 17 has 'fired' in the column 'job'; use one of"),
        (FRAME.assign(age="old"), "query 0 has 'old' in the column 'age', which takes numbers"),
        (FRAME.assign(job=3), "query 0 has 3.0 in the column 'job', which takes strings"),
        (FRAME.assign(age=[1] * 17 + [np.inf] * 183), "query 17 has an infinite value in the column 'age'"),
    ],
)
def test_a_bad_cell_is_named(fitted, frame, message):
    with pytest.raises(InvalidArgument, match=message):
        fitted[1].scores((frame, LABELS))


def test_an_empty_cell_that_nothing_imputes_is_named(client):
    pipeline = make_pipeline(make_column_transformer((pre.StandardScaler(), ["income"])), logistic())
    pipeline.fit(FRAME.fillna({"income": 1}), LABELS)
    row = FRAME.income.isna().argmax()
    with pytest.raises(InvalidArgument, match=f"training row {row} has an empty cell in the column 'income'"):
        client.register("bad", pipeline, (FRAME, LABELS))


@pytest.mark.parametrize("step", [PCA(2), pre.FunctionTransformer(np.tanh), pre.PolynomialFeatures()], ids=repr)
def test_another_step_is_refused_with_lines_that_work(client, step):
    x, y = regression()
    pipeline = make_pipeline(make_column_transformer((step, [0, 1, 2])), Ridge()).fit(x, y)
    with pytest.raises(InvalidArgument, match=type(step).__name__) as caught:
        client.register("bad", pipeline, (x, y))
    lines = [line.strip() for line in str(caught.value).splitlines()[1:]]
    exec("\n".join(lines), {"pipeline": pipeline, "x": x, "y": y, "client": client, "name": "remedy"})
    assert client.model("remedy").info.regime == "optimum"


def test_a_pipeline_that_its_description_cannot_match_is_refused(client):
    frame = FRAME.assign(home=FRAME.home.replace("parents", ""))
    with pytest.raises(InvalidArgument, match=r"training row \d+ comes out of the pipeline unlike"):
        client.register("bad", loan_pipeline().fit(frame, LABELS), (frame, LABELS))


def test_a_pipeline_of_arrays(client):
    x, y = regression(9000, 600)
    x[::7, 1] = -1
    pipeline = make_pipeline(SimpleImputer(missing_values=-1), pre.StandardScaler(), Ridge()).fit(x, y)
    features = pipeline[:-1].transform(x)
    expected = client.register("last", pipeline[-1], (features, y)).scores((features[:8], y[:8]))
    assert_close(client.register("arrays", pipeline, (x, y)).scores((x[:8], y[:8])), expected)


def test_sparse_rows_stay_sparse(tmp_path):
    texts = [f"{text} w{row} w{row * 7 % 900}" for row, text in enumerate(sentences(300))]
    x, y = TfidfVectorizer().fit_transform(texts), moods(texts)
    classifier = logistic().fit(x, y)
    queries = scipy.sparse.vstack([x[[5, 2]], x[:1] * 0]).tocsc()
    with leaveout.local(store=tmp_path) as client:
        model = client.register("sparse", classifier, (x, y))
        assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < x.toarray().nbytes / 10
        expected = client.register("dense", classifier, (x.toarray(), y)).scores(queries.toarray())
        assert_close(model.scores(queries), expected)
        assert_close(model.rows([299, 0])["input"], x[[299, 0]].toarray())
        row = x[5].sorted_indices()
        tensor = {"shape": row.shape, "values": row.data.tolist(), "positions": {"flat": row.indices.tolist()}}
        assert_close(scores_by_stubs(client, "sparse", {"inputs": {"input": tensor}}), expected[:1])
        queries.data[0] = np.nan
        with pytest.raises(InvalidArgument, match="has nan in the input"):
            model.scores(queries)


def test_a_module_takes_sparse_rows(client):
    x, y = scipy.sparse.random_array((40, 30), density=0.1, rng=0), np.arange(40) % 3
    network, options = mlp(30, 5, 3), {"loss": "cross_entropy", "damping": 0.1}
    dense = client.register("dense", network, (x.toarray(), y), **options)
    assert_close(client.register("sparse", network, (x, y), **options).scores((x, y)), dense.scores((x.toarray(), y)))


def test_dates_odd_names_and_odd_indexes(client):
    days = pd.to_datetime(np.arange(40) % 3, unit="D").as_unit("ns")
    frame = pd.DataFrame(
        {"day": days, "label": np.arange(40.0) % 7}, pd.MultiIndex.from_product([range(20), ["a", "b"]])
    )
    steps, y = make_column_transformer((lenient(), ["day"]), remainder="passthrough"), regression()[1]
    pipeline = make_pipeline(steps, Ridge()).fit(frame, y)
    model = client.register("dated", pipeline, (frame, y))
    for queries in (frame.astype({"day": "datetime64[s]"}), frame.to_dict("records")):
        assert_close([top.value for top in model.influence(queries)], pipeline.predict(frame))
    assert_close(model.scores(frame.iloc[4].to_dict()), model.scores(frame[4:5]))
    assert model.rows(ids=frame.index[[3, 1]]).rows.tolist() == [3, 1]
    numbered = frame[["label"]].set_axis([5], axis=1)
    assert client.register(
        "numbered", make_pipeline(pre.StandardScaler(), Ridge()).fit(numbered, y), (numbered, y)
    ).info.columns == ("x0",)
