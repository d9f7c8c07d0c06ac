"""A file as people save it reads as a clean one does, or is refused with the cause."""

import json
import os

import pandas as pd
import pytest

from leaveout import InvalidArgument
from leaveout.cli.file_rows import FileRows, label_reader
from leaveout.cli.files import read_records
from leaveout.cli.options import Fields
from leaveout.v1.preparation_pb2 import TableColumn, TablePreparation

RECORDS = [["good, very", "glad"], ['say "no";\nnever', "sad"], ["NA", "sad"], ["007", "glad"]]
CLEAN = 'id,text,label\n1,"good, very",glad\n2,"say ""no"";\nnever",sad\n3,NA,sad\n4,007,glad\n'
STRAY_QUOTES = 'text\tlabel\nok\tglad\n"Stale\tsad\nfine\tglad\nbad\tsad\nfits 15"\tglad\n'


def read(tmp_path, content, name="rows.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_records(tmp_path / name, ["text", "label"]))


def separated(separator):
    return pd.DataFrame(RECORDS, columns=["text", "label"]).to_csv(sep=separator)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (CLEAN, [2, 3, 5, 6]),
        (CLEAN.rstrip(), [2, 3, 5, 6]),
        ("\ufeff" + pd.DataFrame(RECORDS, columns=["text", "label"]).to_csv(index=False), [2, 3, 5, 6]),
        *((separated(separator), [2, 3, 5, 6]) for separator in ";\t|"),
        (CLEAN.replace("text,label", " Text ,LABEL"), [2, 3, 5, 6]),
        (CLEAN.replace("\n3", "\n\n,,\n3") + "\n \n", [2, 3, 7, 8]),
        ("Reviews, by label\n\n" + CLEAN, [4, 5, 7, 8]),
        ("sep=;\n" + separated(";"), [3, 4, 6, 7]),
        (CLEAN.replace("glad\n", "glad\r\n").replace("label\n", "label\r\n"), [2, 3, 5, 6]),
        (CLEAN.replace("glad\n", "glad,\n").replace("label\n", "label,,\n"), [2, 3, 5, 6]),
    ],
)
def test_csv_as_people_save_it(tmp_path, content, lines):
    assert read(tmp_path, content) == list(zip(lines, RECORDS, strict=True))


def test_json_lines_and_parquet(tmp_path):
    lines = "\ufeff" + "\n\n".join(json.dumps({"Label": label, "text": text}) for text, label in RECORDS)
    assert read(tmp_path, lines, "rows.JSONL") == list(zip([1, 3, 5, 7], RECORDS, strict=True))
    parquet = pd.DataFrame(RECORDS, columns=["TEXT", "label"]).to_parquet()
    assert read(tmp_path, parquet, "rows.parquet") == list(enumerate(RECORDS))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN.replace("label", "mood"), "a.csv", "no column 'label'; it has 'id', 'text', 'mood'"),
        (CLEAN.replace("id", "text"), "a.csv", "more than one column 'text'"),
        (CLEAN + "5,good, very,glad\n", "a.csv", "line 7 .* 4 fields, but the header has 3"),
        (CLEAN + "Total: 4\n", "a.csv", "line 7 .* 1 fields"),
        (CLEAN + '5,"open,glad\n6,ok,sad\n', "a.csv", "line 7 .* unexpected end"),
        (CLEAN + CLEAN, "a.csv", "line 7 .* repeats the header"),
        (CLEAN.encode("utf-16"), "a.csv", "not UTF-8"),
        ((CLEAN + "5,café,glad").encode("cp1252"), "a.csv", "not UTF-8"),
        ("\n", "a.csv", "is empty"),
        (STRAY_QUOTES, "a.tsv", "line 3 .* joins it with the records up to line 6"),
        (STRAY_QUOTES.replace("\n", "\r\n"), "a.txt", "line 3 .* joins it"),
        *((STRAY_QUOTES.replace("\t", mark), "a.csv", "line 3 .* joins it") for mark in ",;"),
        (STRAY_QUOTES.replace("\t", "|"), "a.csv", "line 3 .* joins it"),
        ('label\ttext\nsad\t"Stale\nglad\tfits 15"\n', "a.tsv", "line 2 .* joins it"),
        ('{"text": "a", "label": 1}\n{"text": "b"}', "a.jsonl", "line 2 .* no column 'label'"),
        ('[{"text": "a", "label": 1}]', "a.json", "line 1 .* not one JSON object"),
        (CLEAN, "a.parquet", "cannot be read as Parquet"),
        (CLEAN, "a.xlsx", "not CSV"),
    ],
)
def test_a_file_that_is_unclear_is_refused_with_the_cause(tmp_path, content, name, message):
    with pytest.raises(InvalidArgument, match=message):
        read(tmp_path, content, name)


def test_a_pipe_is_refused_rather_than_read_twice(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InvalidArgument, match="a pipe; save"):
        next(read_records(tmp_path / "pipe", ["text"]))


@pytest.mark.parametrize(
    ("classes", "right", "refused"),
    [
        (list("12345"), {"1.0": "1", 1.0: "1", 4: "4", "05": "5", " 2": "2"}, ["0", "0.0", "6", "1.5", "nan"]),
        ([1, 2, 3], {"1.0": 1, "3": 3}, ["0"]),
        (["-1", "0", "1"], {"0.0": "0", "-1.0": "-1"}, ["2"]),
        (["1.0", "2.0", "3.0"], {"1": "1.0"}, ["0"]),
        (["01", "1", "2"], {"01": "01", "2.0": "2"}, ["1.0"]),
        (["1 star", "2 stars", "3 stars"], {"1\u00a0Star": "1 star"}, ["1", "2.0"]),
        (["True", "False"], {"1": "True", "0.0": "False", "TRUE": "True"}, ["2"]),
        (["sad", "glad", "type 0"], {"1.0": "glad", "0": "sad"}, ["3", ""]),
    ],
)
def test_a_number_is_a_classes_name_before_it_is_a_position(classes, right, refused):
    reader = label_reader(classes, numbered=True)
    assert {cell: reader(cell) for cell in right} == right
    for cell in refused:
        with pytest.raises(ValueError, match=r"unknown label|is empty"):
            reader(cell)


def test_prose_with_commas_and_line_breaks_is_one_record(tmp_path):
    assert read(tmp_path, 'text,label\nok,sad\n"Hello, Jo\nThanks",glad\n')[1] == (3, ["Hello, Jo\nThanks", "glad"])


def test_a_point_that_may_mark_thousands_is_refused(tmp_path):
    def debts(content):
        (path := tmp_path / "a.csv").write_text(content)
        table = TablePreparation(columns=[TableColumn(name="debt")])
        (chunk,) = FileRows(path, Fields(*[None] * 5), "table", str, table)
        return chunk.inputs["debt"]

    assert debts("a,debt\nx,300\ny,45.000\n") == [300, 45]
    assert debts("a;debt\nx;3.5\ny;45.000\n") == [3.5, 45]
    with pytest.raises(InvalidArgument, match=r"'45.000', in the column 'debt' on line 3 .* thousands"):
        debts("a;debt\nx;300\ny;45.000\n")
