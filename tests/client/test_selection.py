"""Rows are never paired or chosen otherwise than their pandas labels and ids say."""

import asyncio
import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.linear_model import Ridge

import leaveout
from leaveout import InvalidArgument
from leaveout.cli import main
from oracle import assert_close
from servers import asked_in_json
from texts import classifier, moods, sentences, tokenizer

X = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "b"]).sample(frac=1, random_state=0)
Y = X.a + X.b**2
ASKED, MASK = X[:2], X.a > 1
REORDERED = "same pandas labels in another order"


@pytest.fixture
def model(client):
    return client.register("shuffled", Ridge().fit(X, Y), (X, Y))


def refit(ids):
    return Ridge().fit(X.drop(ids), Y.drop(ids)).predict(ASKED) - Ridge().fit(X, Y).predict(ASKED)


IDS = {
    "array": lambda top: top.ids,
    "slice": lambda top: top.ids[:1],
    "filtered": lambda top: top.ids[top.scores == top.scores.max()],
    "one": lambda top: top.ids[0],
    "tolist": lambda top: top.ids.tolist()[:1],
    "list": lambda top: list(top.ids)[:1],
    "set": lambda top: set(top.ids[:1]),
    "generator": lambda top: (key for key in top.ids[:1]),
    "joined": lambda top: np.unique(np.concatenate([top.ids[:1], top.ids[:1]])),
    "column": lambda top: top.to_pandas().id[:1],
    "column's list": lambda top: top.to_pandas().id[:3].tolist(),
    "json": lambda top: json.loads(json.dumps(top.ids.tolist())),
    "index": lambda _: X.index[MASK],
    "series": lambda _: X.index.to_series()[MASK],
}


@pytest.mark.parametrize("form", IDS)
def test_ids_are_refused_as_rows_and_taken_as_ids(model, form):
    top = next(model.influence(ASKED, top_k=5))
    for ask in (model.rows, model.leave_one_out, model.without, lambda rows: model.scores(ASKED, rows=rows)):
        with pytest.raises(InvalidArgument, match=r"ids of other rows.*`ids=`"):
            ask(IDS[form](top))
    effect, given = model.without(ids=IDS[form](top), queries=ASKED), IDS[form](top)
    ids = [given] if form == "one" else list(given)
    assert_close(effect.change, refit(ids))
    assert X.index[effect.rows].tolist() == ids


def test_row_numbers_and_masks_keep_working(model):
    top, every = next(model.influence(ASKED, top_k=5)), model.leave_one_out()
    forms = top.rows, top.rows.tolist(), top.to_pandas().row, np.argsort(-abs(model.scores(ASKED)[0]))[:5]
    for rows in forms:
        assert_close(model.without(rows, ASKED).change, refit(top.ids))
    for rows in (MASK, MASK.to_numpy(), np.flatnonzero(MASK)):
        assert_close(model.without(rows, ASKED).change, refit(X.index[MASK]))
    assert model.rows(range(3)).ids.tolist() == model.rows([0, 1, 2]).ids.tolist() == X.index[:3].tolist()
    assert X.loc[top.ids].equals(X.iloc[top.rows])
    late = pd.Series(True, [*X.index[:48], X.index[49], X.index[48]]).mask(np.arange(50) == 49, False)
    for ambiguous in (MASK.sort_index(), late, every.ids[np.argsort(every.loo_loss)[:3]].tolist()):
        with pytest.raises(InvalidArgument, match="ids of other rows"):
            model.without(ambiguous, ASKED)


def test_ids_of_other_kinds(client):
    named = client.register("named", Ridge().fit(X, Y), (X, Y), ids=[f"r{row // 2}" for row in range(50)])
    assert named.rows(MASK).rows.tolist() == np.flatnonzero(MASK).tolist()
    assert named.without(ids=["r1", "r1"]).rows.tolist() == [2, 3]
    with pytest.raises(InvalidArgument, match="pass ids as `ids=`"):
        named.without(["r1"])
    with pytest.raises(InvalidArgument, match="no one score"):
        named.scores(ASKED, ids=["r1"])
    with pytest.raises(leaveout.NotFound, match="'r99'"):
        named.without(ids=["r1", "r99"])
    with pytest.raises(InvalidArgument, match="list of rows is empty"):
        named.leave_one_out(ids=[])
    with pytest.raises(InvalidArgument, match=r"without\(ids=..., queries=...\)"):
        named.without(ASKED, ids=["r1"])


def test_ids_are_taken_wherever_rows_are(client, model, tmp_path):
    rows = [7, 3]
    ids = X.index[rows].tolist()
    assert_close(model.scores(ASKED, ids=ids), model.scores(ASKED)[:, rows])
    assert set(next(model.influence(ASKED, ids=ids)).rows) == set(rows)
    assert model.leave_one_out(ids=ids).rows.tolist() == rows
    fitted = Ridge().fit(X.drop(ids), Y.drop(ids))
    assert_close(model.without(ids=ids).parameter_change["coef"], fitted.coef_ - Ridge().fit(X, Y).coef_)

    async def awaited():
        async with leaveout.AsyncClient(client.address) as other:
            return await (await other.model("shuffled")).without(ids=ids, queries=ASKED)

    assert_close(asyncio.run(awaited()).change, refit(ids))
    group = {"queries": {"inputs": {"input": {"values": ASKED.to_numpy().ravel().tolist()}}}}
    body = {"model": {"name": "shuffled"}, "rows": {"ids": {"integers": ids}}, "group": group}
    effect, removed = asked_in_json(client.address, "ApproxLeaveOneOut", body)
    assert_close(effect["group"]["change"], refit(ids))
    assert removed["removed"]["rows"] == ["7", "3"]

    ASKED[:1].to_csv(path := tmp_path / "q.csv")
    options = ["shuffled", "--address", client.address, "--json", "--queries", str(path), "--ids", "{},{}".format(*ids)]
    loo, top = (json.loads(CliRunner().invoke(main, [command, *options]).stdout) for command in ("loo", "influence"))
    assert_close(loo["change"], refit(ids)[:1])
    assert sorted(top["ids"]) == sorted(ids)


def test_the_same_labels_in_another_order_are_refused(client, model):
    fitted, other = Ridge().fit(X, Y), Y.sort_index()
    for ask in (
        lambda: client.register("bad", fitted, (X, other)),
        lambda: client.register("bad", fitted, (X.reset_index(drop=True), Y.to_frame())),
        lambda: client.register("bad", fitted, (X, Y), weights=other.abs()),
        lambda: client.register("bad", fitted, (X.to_numpy(), Y), ids=other.astype(str)),
        lambda: model.scores((X, other)),
        lambda: model.scores({"a": X.a, "b": X.b.sort_index()}),
        lambda: model.scores({"a": X.a, "b": X.b, "labels": other}),
        lambda: model.score_new((X, other), ASKED),
        lambda: model.scores((X.set_axis(list("aab") * 16 + list("cd")), Y.set_axis(list("aba") * 16 + list("cd")))),
    ):
        with pytest.raises(InvalidArgument, match=REORDERED):
            ask()
    expected = model.scores((X.to_numpy(), Y.to_numpy()))
    for targets in (other.loc[X.index], Y.set_axis(Y.index + 1), Y.set_axis(Y.index.astype(float))):
        assert_close(model.scores((X, targets)), expected)
    texts = pd.Series(sentences(9))
    with pytest.raises(InvalidArgument, match=REORDERED):
        train = texts, pd.Series(moods(texts))[::-1]
        client.register("bad", classifier(), train, loss="cross_entropy", tokenizer=tokenizer())
