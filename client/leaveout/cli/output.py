"""Results as tables for people, JSON for programs, or CSV."""

import base64
import csv
import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from leaveout.cli.options import NEW_FILE, bundle, option

if TYPE_CHECKING:
    from leaveout.results import Tabular

# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_MOST_LINES = 200


def plain(value: Any) -> Any:
    """What JSON can hold. An undefined number is null."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value) if not f.name.startswith("_")}
    kind = getattr(getattr(value, "dtype", None), "kind", "O")
    if kind in "biuU" or (kind == "f" and math.isfinite(value.sum())):
        return value.tolist()
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _csv_text(value: str) -> str:
    from leaveout.display.tables import printable

    text = "\n".join(map(printable, value.replace("\r\n", "\n").split("\n")))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _csv_cells(values: Any) -> list[Any]:
    text = functools.cache(_csv_text)
    return [text(x) if isinstance(x, str) else json.dumps(x) if isinstance(x, list) else x for x in plain(values)]


def show_notes(notes: Iterable[str]) -> None:
    """Prints the notes on standard error, for an answer that goes to a file."""
    from leaveout.display.tables import note_lines

    for line in note_lines(list(dict.fromkeys(notes))):
        click.echo(line, err=True)


@dataclasses.dataclass(frozen=True)
class Output:
    as_json: bool
    csv_path: Path | None

    def show(self, results: Iterable["Tabular"], per_query: bool = False) -> None:
        if self.as_json and self.csv_path:
            raise click.UsageError("choose either --json or --csv")
        if self.csv_path:
            results = list(results)  # an error must not leave half a file
            lines = list(_csv_lines(results, per_query))
            with click.open_file(str(self.csv_path), "w", encoding="utf-8") as file:
                csv.writer(file, lineterminator="\n").writerows(lines)
            show_notes(note for result in results for note in result._notes())
            return
        for number, result in enumerate(results):
            if self.as_json:
                click.echo(json.dumps({"query": number} | plain(result) if per_query else plain(result)))
            else:
                click.echo("\n" * bool(number) + f"query {number}: " * per_query + result.as_text(_MOST_LINES))


def _csv_lines(results: Iterable["Tabular"], per_query: bool) -> Iterator[list[Any]]:
    for number, result in enumerate(results):
        columns = {name: x for name, x in result._columns().items() if not (len(x) and isinstance(x[0], bytes))}
        if not number:
            yield ["query"] * per_query + _csv_cells(list(columns))
        for line in zip(*map(_csv_cells, columns.values()), strict=True):
            yield [number] * per_query + list(line)


with_output = bundle(
    "output",
    Output,
    as_json=option("--json", "as_json", is_flag=True, help="Print one line of JSON for each result."),
    csv_path=option("--csv", "csv_path", type=NEW_FILE, help="Write CSV to this file, or with - to standard output."),
)
