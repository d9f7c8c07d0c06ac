"""A cell that was saved again is its category, or is refused; a new category is named."""

import json
import unicodedata

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from leaveout import InvalidArgument
from leaveout.cli import main
from oracle import assert_close
from servers import asked_in_json

KNOWN = {
    "zip": ["02134", "10001", "007", "7"],
    "day": ["2024-03-04", "2024-03-14", "2024-05-05 10:30:15"],
    "city": ["Zürich", "New York", "L'Aquila", "東京", "A", "C++"],
    "code": ["1.10", "2.5", "2.50", "123456789012", "1234567890123456789", "3-4", "10-14", "SEPT2", "1000", "5%"],
    "rate": [0.1, 0.25, 16777216.0],
}
FRAME = pd.DataFrame({name: np.resize(values, 72) for name, values in KNOWN.items()}).drop(index=[1, 5])
Y = np.random.default_rng(0).normal(size=70)
pytestmark = pytest.mark.filterwarnings("ignore:Found unknown categories")


@pytest.fixture(scope="module", params=["ignore", "infrequent_if_exist"])
def fitted(request, client):
    encoder = OneHotEncoder(handle_unknown=request.param, min_frequency=9)
    pipeline = make_pipeline(encoder, Ridge()).fit(FRAME, Y)
    return pipeline, client.register("saved", pipeline, (FRAME, Y))


def row(column, cell):
    return FRAME[:1].assign(**{column: [cell]})


SAME = [
    *(("zip", cell, "02134") for cell in ("2134", "2134.0", 2134, 2134.0, " 02134")),
    *(("day", cell, "2024-03-14") for cell in ("3/14/2024", "14.03.2024", "2024/3/14", pd.Timestamp("2024-03-14"))),
    *(("day", cell, "2024-03-04") for cell in ("4 Mar 2024", "March 4, 2024", "2024-03-04T00:00")),
    ("day", "5/5/2024 10:30:15 AM", "2024-05-05 10:30:15"),
    *(("city", cell, "Zürich") for cell in (unicodedata.normalize("NFD", "Zürich"), "ZÜRICH", "\ufeffZürich")),
    *(("city", cell, "New York") for cell in ("New\u00a0York", "New  York ")),
    ("rate", np.float32(0.1), 0.1),
]
UNCLEAR = [
    *(("zip", cell, "'007', '7'") for cell in (7, "07")),
    ("zip", "2,134", "02134"),
    *(("day", cell, "2024-03-04") for cell in ("3/4/2024", "04/03/2024", "3/4/24", "4-Mar-24", "45355")),
    ("day", "5/5/2024 10:30", "2024-05-05 10:30:15"),
    *(("city", cell, "Zürich") for cell in ("Zurich", "ZÃ¼rich", "Z?rich", "Z\ufffdrich")),
    ("city", "L’Aquila", "L'Aquila"),
    ("code", "1.1", "1.10"),
    ("code", 2.5, "'2.5', '2.50'"),
    ("code", "1.23457E+11", "123456789012"),
    *(("code", cell, "1234567890123456789") for cell in ("1234567890123450000", 1234567890123456789)),
    *(("code", cell, known) for cell, known in {"4-Mar": "3-4", "Oct-14": "10-14", "2-Sep": "SEPT2"}.items()),
    *(("code", cell, known) for cell, known in {"1,000": "1000", "0.05": "5%", "5.00%": "5%"}.items()),
]
NEW = [
    *(("zip", cell) for cell in ("02135", 2135, "-7")),
    *(("day", cell) for cell in ("2024-04-03", "3/5/2024", "")),
    *(("city", cell) for cell in ("Bern", "大阪", "A-", "C#")),
    *(("code", cell) for cell in ("4-3", "123456789013", "1.11")),
    *(("rate", cell) for cell in (0.11, 16777217.0)),
]


def test_a_cell_that_is_certainly_a_category_is_read_as_it(fitted):
    pipeline, model = fitted
    for column, cell, known in SAME:
        (top,) = model.influence(row(column, cell))
        assert_close([top.value], pipeline.predict(row(column, known)))
        assert column == "rate" or top.notes[0].endswith(f"is read as {known!r}")


def test_a_cell_that_may_be_a_category_is_refused(fitted):
    for column, cell, known in UNCLEAR:
        with pytest.raises(InvalidArgument, match=f"query 0 has .* in the column '{column}', which may be") as caught:
            fitted[1].scores(row(column, cell))
            pytest.fail(f"{cell!r} was answered")
        assert known in str(caught.value)


def test_a_new_category_is_answered_as_the_pipeline_does_and_named(fitted):
    pipeline, model = fitted
    for column, cell in NEW:
        (top,) = model.influence(row(column, cell))
        assert_close([top.value], pipeline.predict(row(column, cell if column == "rate" else str(cell))))
        (note,) = top.notes
        assert str(cell) in note
        assert "not fitted on" in note


def test_files_and_stubs_are_read_as_frames_are(client, fitted, tmp_path):
    saved = FRAME[:1].assign(zip=2134, city=unicodedata.normalize("NFD", "Zürich\u00a0"))
    expected = fitted[0].predict(FRAME[:1])

    def from_file(frame):
        frame.to_csv(tmp_path / "q.csv")
        options = ["--address", client.address, "--queries", str(tmp_path / "q.csv"), "--json"]
        return CliRunner().invoke(main, ["influence", "saved", *options])

    assert_close([json.loads(from_file(saved).stdout)["value"]], expected)
    assert "(line 2 of" in from_file(saved.assign(day="3/4/2024")).stderr
    raw = {name: {"values" if x.dtype.kind in "if" else "strings": x.tolist()} for name, x in saved.items()}
    (reply,) = asked_in_json(client.address, "ScoreInfluence", {"model": {"name": "saved"}, "queries": {"raw": raw}})
    assert_close([reply["results"][0]["value"]], expected)
    assert len(reply["provenance"]["notes"]) == 2


def test_training_rows_that_were_saved_again_are_refused(client, fitted):
    with pytest.raises(InvalidArgument, match=r"training row 0 .*'2134' in the column 'zip', which is read as '02134'"):
        client.register("bad", fitted[0], (FRAME.replace({"zip": {"02134": "2134"}}), Y))
