"""The records of a CSV, TSV, JSON Lines or Parquet file."""

import csv
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from leaveout.wire.errors import InvalidArgument, first_line, listing
from leaveout.wire.extras import needs_extra
from leaveout.wire.preparation.categories import folded

_SEPARATORS = ",\t;|"
_OFTEN_UNQUOTED = "\t|"  # files with these separators may have no quoting at all
_MOST_TITLE_LINES = 50
_MOST_SEEN_CELLS, _LONGEST_LABEL = 200, 20

# Where a record starts (a line from 1, or in Parquet a row from 0), and its values in the order asked.
Record = tuple[int, list[Any]]


def place_name(path: Path) -> str:
    return "record" if path.suffix.lower() in (".parquet", ".pq") else "line"


def _reader(path: Path) -> Callable[[Path, Sequence[str]], Iterator[Record]]:
    if place_name(path) == "record":
        return _parquet
    return _json_lines if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _csv


def read_records(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
        raise InvalidArgument(f"{path} is not CSV, TSV, JSON Lines or Parquet; save or unpack it as one of those")
    read = _reader(path)
    if read is not _json_lines and not path.is_file():
        raise InvalidArgument(f"{path} is a folder or a pipe; save the rows in a file")
    try:
        yield from read(path, wanted)
    except UnicodeDecodeError:
        raise InvalidArgument(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _find(names: Sequence[str], wanted: Sequence[str]) -> list[list[int]]:
    """For each wanted name, the columns with it; or else those that differ only in case and spaces."""
    exact, alike = defaultdict(list), defaultdict(list)
    for at, name in enumerate(names):
        exact[name].append(at)
        alike[folded(name)].append(at)
    return [exact[name] or alike[folded(name)] for name in wanted]


def _positions(names: Sequence[str], wanted: Sequence[str], where: str) -> list[int]:
    found = _find(names, wanted)
    if missing := [name for name, own in zip(wanted, found, strict=True) if not own]:
        raise InvalidArgument(f"{where} has no column {listing(missing)}; it has {listing(names)}")
    if twice := [name for name, own in zip(wanted, found, strict=True) if len(own) > 1]:
        raise InvalidArgument(f"{where} has more than one column {listing(twice)}; rename one")
    return [own[0] for own in found]


def _header(path: Path, wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names every wanted column, and the separator with which it does; or else the likeliest."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(itertools.islice(file, _MOST_TITLE_LINES))
    if not "".join(lines).strip():
        raise InvalidArgument(f"{path} is empty")
    if "\0" in lines[0]:
        raise InvalidArgument(f"{path} is not UTF-8 text; save it as UTF-8")
    separators = _SEPARATORS if path.suffix.lower() != ".tsv" else "\t" + _SEPARATORS
    likeliest = (-1, 0, 0), separators[0], list[str]()
    for number, line in enumerate(lines):
        for separator in separators if line.strip() else ():
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if (merit := (sum(map(bool, _find(names, wanted))), -number, len(names))) > likeliest[0]:
                likeliest = merit, separator, names
        if likeliest[0][0] == len(wanted):
            break
    return -likeliest[0][1], likeliest[1], likeliest[2]


def _holds_records(cells: Sequence[str], separator: str, width: int, seen: set[str]) -> bool:
    """Whether stray quotes have joined several records. `seen` has short cells of the records so far."""
    lines = separator.join(cells).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if min(lines[0].count(separator), lines[-1].count(separator)) < width - 1:
        return False
    if separator in _OFTEN_UNQUOTED:
        return True
    # Prose has commas too, so there it also takes a value of another cell, such as a label, inside the quotes.
    quoted = max(cells, key=lambda cell: cell.count("\n") + cell.count("\r"))
    inner = {field for line in quoted.splitlines() for field in line.split(separator)}
    return all(line.count(separator) == len(cells) - 1 for line in lines) and bool(inner & seen)


def separator_of(path: Path, wanted: Sequence[str]) -> str | None:
    return _header(path, wanted)[1] if _reader(path) is _csv else None


def _csv(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    above, separator, names = _header(path, wanted)
    positions, line = _positions(names, wanted, str(path)), above + 2
    named = max(at for at, name in enumerate(names) if name.strip()) + 1
    with path.open(encoding="utf-8-sig", newline="") as file:
        rest = itertools.islice(file, above, None)
        # Only a header that puts a space after each separator shows that such spaces are not part of the text.
        spaced = len(names) > 1 and next(rest).count(separator + " ") >= len(names) - 1
        if len(names) == 1:
            next(rest)
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=spaced, strict=True)
        seen = set[str]()
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    if len(cells) < named or any(map(str.strip, cells[len(names) :])):
                        raise csv.Error(f"it has {len(cells)} fields, but the header has {named}")
                    if len(seen) < _MOST_SEEN_CELLS:
                        seen.update(cell for cell in cells if 0 < len(cell) <= _LONGEST_LABEL)
                    if above + 1 + reader.line_num > line and _holds_records(cells, separator, named, seen):
                        raise csv.Error(f"a quote joins it with the records up to line {above + 1 + reader.line_num}")
                    if cells[:named] == names[:named]:
                        raise csv.Error("it repeats the header")
                    yield line, [cells[at] for at in positions]
                line = above + 2 + reader.line_num
        except csv.Error as error:
            raise InvalidArgument(
                f"line {line} of {path} cannot be read: {error}. Remove lines that are not records; and put text "
                f'with a {separator!r} or a quote in quotes, doubling its own ("")'
            ) from None


def _json_lines(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    names, positions = None, list[int]()
    with path.open(encoding="utf-8-sig") as file:
        for line, text in enumerate(file, 1):
            if not text.strip():
                continue
            try:
                record = json.loads(text)
            except ValueError as error:
                record = error
            if not isinstance(record, dict):
                raise InvalidArgument(
                    f"line {line} of {path} is not one JSON object, as each line of JSON Lines must be"
                )
            if list(record) != names:
                names = list(record)
                positions = _positions(names, wanted, f"line {line} of {path}")
            values = list(record.values())
            yield line, [values[at] for at in positions]


def _parquet(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    with needs_extra("text"):
        import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            names, numbers = [names[at] for at in _positions(names, wanted, str(path))], itertools.count()
            for batch in file.iter_batches(1024, columns=sorted(set(names))):
                for values in zip(*(batch[name].to_pylist() for name in names), strict=True):
                    yield next(numbers), list(values)
    except pyarrow.ArrowException as error:
        raise InvalidArgument(f"{path} cannot be read as Parquet: {first_line(error)}") from None
