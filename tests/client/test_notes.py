"""What a reader must know reaches every form of every answer."""

import json
import warnings

import numpy as np
import pytest
from click.testing import CliRunner

from leaveout import NotAtOptimumWarning
from leaveout.cli import main
from leaveout.transport import requests
from leaveout.wire.notes import NoteWarning
from leaveout_server.runtime.contents import Contents
from samples import loan_pipeline, loans

FRAME, LABELS = loans()
QUERIES = FRAME[:4].assign(home=["own", "<castle>", "own", "<castle>"]), LABELS[:4]
NEW = "has '<castle>' in the column 'home', a category that the model was not fitted on; it is encoded as unknown"
CAVEAT = "the <solver> stopped early"


@pytest.fixture(scope="module")
def model(client):
    pipeline = loan_pipeline(handle_unknown="ignore").fit(FRAME, LABELS)
    return client.register("noted", pipeline, (FRAME, LABELS))


def test_every_answer_carries_the_versions_caveats(client, monkeypatch):
    def describe(*arguments, plain=Contents.describe):
        info = plain(*arguments)
        info.caveats.append(CAVEAT)
        return info

    monkeypatch.setattr(Contents, "describe", describe)
    with pytest.warns(NotAtOptimumWarning, match=CAVEAT):
        model = client.register("caveat", loan_pipeline().fit(FRAME, LABELS), (FRAME, LABELS))
    one = FRAME[:1], LABELS[:1]
    answers = [*model.influence(one), *model.influence(one, aggregate=True), model.leave_one_out([1])]
    answers += [model.without([1], one), model.without([1]), model.suspects(2), model.smallest_flip(one)]
    for answer in [*answers, model.validate(groups=3)]:
        assert answer.notes == (CAVEAT,)
        assert str(answer).endswith(f"\nnote: {CAVEAT}")
        assert "the &lt;solver&gt; stopped early" in answer._repr_html_()
    assert model.report(one, validate=False).html.count("the &lt;solver&gt; stopped early") == 1
    for ask in (lambda: model.scores(one), lambda: model.score_new(one, one)):
        with pytest.warns(NoteWarning, match=CAVEAT) as caught:
            ask()
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("most", [100, 1], ids=["one request", "several"])
def test_a_new_category_is_named(model, monkeypatch, most):
    monkeypatch.setattr(requests, "MOST_QUERIES", most)
    assert [top.notes for top in model.influence(QUERIES)] == [(), (f"query 1 {NEW}",), (), (f"query 3 {NEW}",)]
    together = (f"query 1 (like 1 more) {NEW}",)
    assert next(model.influence(QUERIES, aggregate=True)).notes == together
    assert model.without([0], QUERIES).notes == (together if most > 1 else (f"query 1 {NEW}", f"query 3 {NEW}"))
    one = QUERIES[0][1:2], LABELS[1:2]
    assert model.smallest_flip(one).notes == model.validate(one, groups=3).notes == (f"query 0 {NEW}",)
    with pytest.warns(NoteWarning, match="query 1 .*'<castle>'"):
        model.scores(QUERIES)
    with pytest.warns(NoteWarning, match="candidate 1 .*'<castle>'"):
        model.score_new(QUERIES, (FRAME[:1], LABELS[:1]))
    with warnings.catch_warnings(action="error"):
        model.scores((FRAME[:4], LABELS[:4]))


def test_many_new_categories_make_few_notes(model):
    queries = FRAME.assign(home=np.arange(200).astype(str))
    notes = next(model.influence((queries, LABELS), aggregate=True)).notes
    assert (len(notes), notes[-1][:8]) == (21, "180 more")


def test_the_command_line_shows_notes(client, model, tmp_path):
    QUERIES[0][1:2].assign(y=LABELS[1:2]).to_csv(path := tmp_path / "q.csv")

    def run(command, *more):
        asked = ["noted", "--address", client.address, "--queries", path, "--label", "y", *more]
        return CliRunner().invoke(main, [command, *map(str, asked)], catch_exceptions=False)

    line = f"note: query 0 {NEW}\n"
    assert run("influence").stdout.endswith(line)
    assert json.loads(run("influence", "--json").stdout)["notes"] == [f"query 0 {NEW}"]
    assert run("influence", "--csv", "-").stderr == line
    assert run("report", "--no-validate", "--out", tmp_path / "page.html").stderr == line
    assert f"note: candidate 0 {NEW}" in run("score-new", "--candidates", path).stdout
