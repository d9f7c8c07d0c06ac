"""A file's records as the rows that a model takes."""

import array
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from leaveout.cli.files import place_name, read_records, separator_of
from leaveout.cli.options import Fields
from leaveout.data.chunks import Chunk, Stream
from leaveout.data.frames import is_empty
from leaveout.data.images import image_files
from leaveout.v1.preparation_pb2 import TablePreparation
from leaveout.wire.errors import InvalidArgument, listing
from leaveout.wire.labels import named_numbers
from leaveout.wire.preparation.categories import Categories, folded
from leaveout.wire.preparation.table import TablePreparer

_CHUNK_RECORDS = 1024
# As pandas reads them, since that is how most models' rows were read.
_EMPTY = {"", "na", "n/a", "nan", "null", "none", "#n/a", "<na>"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*")
_TRUTHS = {"true": 1.0, "false": 0.0}

Convert = Callable[[Any], Any]


def _number(value: Any) -> float:
    text = "" if value is None else str(value).strip().casefold()
    if text in _EMPTY or text in _TRUTHS:
        return _TRUTHS.get(text, math.nan)
    if not _NUMBER.fullmatch(text):
        raise ValueError("is not a plain number; write it as in 1234.5, without units or separators")
    return float(text)


def _among(known: Sequence[Any]) -> Convert:
    """Finds a value as it is, or else whatever its case and spaces, if only one is like it. Or gives None."""
    exact, alike = {str(value): value for value in known}, dict[str, Any]()
    for text, value in exact.items():
        key = folded(text)
        alike[key] = None if key in alike else value
    return lambda value: exact[str(value)] if str(value) in exact else alike.get(folded(str(value)))


def label_reader(classes: Sequence[Any] | None, numbered: bool = False) -> Convert:
    """With `numbered`, a label may also be its class's position, unless the classes' names read as other numbers."""
    find, by_number = _among(classes or ()), defaultdict[float, list[Any]](list)
    for label in classes or ():
        with suppress(ValueError):
            if not math.isnan(number := _number(label)):
                by_number[number].append(label)
    if numbered and not named_numbers(classes or ()):
        by_number |= {at: [label] for at, label in enumerate(classes or ()) if at not in by_number}

    def read(value: Any) -> Any:
        if (label := find(value)) is not None:
            return label
        if classes is None and not math.isnan(number := _number(value)):
            return number
        with suppress(ValueError):
            (label,) = by_number.get(_number(value), [])
            return label
        if value is None or not str(value).strip():
            raise ValueError("is empty; fill it in or drop the row")
        raise ValueError(f"is an unknown label; use one of {listing(classes or ())}")

    return read


def _text(value: Any) -> str:
    if isinstance(value, list | dict | bytes) or is_empty(value) or not str(value).strip():
        raise ValueError("is empty or no text; fill it in or drop the row")
    return str(value)


def _chat(value: Any) -> Any:
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if not (isinstance(value, list) and value and all(isinstance(message, dict) for message in value)):
        raise ValueError("is not a list of messages, each with a role and a content")
    return value


def _category_reader(categories: Categories) -> Convert:
    def read(value: Any) -> str:
        text = "" if value is None else str(value)
        return "" if folded(text) in _EMPTY and not categories.match(text)[0] else text

    return read


@dataclass
class FileRows:
    """Reads a file or folder as chunks for a model that `takes` "text", "image" or "table"."""

    path: Path
    fields: Fields
    takes: str | None
    read_label: Convert
    table: TablePreparation = field(default_factory=TablePreparation)
    target_columns: Sequence[str] = ()  # of a model with several
    _places: "array.array[int]" = field(default_factory=lambda: array.array("q"))
    _files: Sequence[str] = ()

    def stream(self) -> Stream:
        if self.takes != "image":
            return Stream(self)
        (chunk,) = image_files(self.path).chunks
        self._files, labels = chunk.ids, None
        if chunk.targets:
            labels = [self._read(self.read_label, name, f"the folder's name in {self.path}") for name in chunk.targets]
        return Stream([Chunk(chunk.inputs, labels, chunk.ids)])

    def _inputs(self) -> list[tuple[str, Convert]]:
        fields = self.fields
        if self.takes == "table":
            known = TablePreparer(self.table).categories if self.table.outputs else {}
            return [(x.name, _category_reader(known[x.name]) if x.text else _number) for x in self.table.columns]
        if self.takes != "text":
            raise InvalidArgument("the model takes arrays, not text, images or named columns; ask it from Python")
        if fields.messages and (fields.text or fields.completion or fields.label):
            raise InvalidArgument("--messages holds the whole chat, so leave out --text, --completion and --label")
        if fields.label and fields.completion:
            raise InvalidArgument("choose either --label or --completion")
        return [(fields.messages, _chat)] if fields.messages else [(fields.text or "text", _text)]

    @staticmethod
    def _read(convert: Convert, value: Any, where: str) -> Any:
        try:
            return convert(value)
        except ValueError as error:
            raise InvalidArgument(f"{value!r:.80}, {where}, {error}") from None

    def _column(self, name: str, convert: Convert, cells: Sequence[Any], places: Sequence[int]) -> list[Any]:
        with suppress(ValueError):  # the second reading finds which cell is at fault
            return list(map(convert, cells))
        where = f"in the column {name!r} on {place_name(self.path)}"
        return [
            self._read(convert, cell, f"{where} {at} of {self.path}") for cell, at in zip(cells, places, strict=True)
        ]

    def _check_points(self, name: str, cells: Sequence[str], places: Sequence[int]) -> None:
        """Refuses numbers such as 1.000. Files with semicolons mostly come from places that write a thousand so."""
        dotted = [(cell, at) for cell, at in zip(cells, places, strict=True) if "." in cell]
        if dotted and all(_THOUSANDS.fullmatch(cell) for cell, _ in dotted):
            raise InvalidArgument(
                f"{dotted[0][0]!r}, in the column {name!r} on line {dotted[0][1]} of {self.path}, may have a point "
                "for thousands or for decimals; write it without the point, or with a fourth decimal"
            )

    def _targets(self) -> list[tuple[str, Convert]]:
        fields, several = self.fields, self.target_columns
        if fields.completion or not fields.label:
            return [(fields.completion, _text)] if fields.completion else []
        names = [name.strip() for name in fields.label.split(",")] if several else [fields.label]
        if several and sorted(names) != sorted(several):
            raise InvalidArgument(f"the model has several targets; name them all, as --label {','.join(several)}")
        return [(name, self.read_label) for name in several or names]

    def __iter__(self) -> Iterator[Chunk]:
        inputs, targets = self._inputs(), self._targets()
        columns: list[tuple[str, Convert]] = [*inputs, *targets, *([(self.fields.id, str)] if self.fields.id else [])]
        noun = place_name(self.path)
        records = read_records(self.path, [name for name, _ in columns])
        del self._places[:]
        while some := list(itertools.islice(records, _CHUNK_RECORDS)):
            places = [place for place, _ in some]
            self._places.extend(places)
            cells = list(zip(*(own for _, own in some), strict=True))
            if places[0] == self._places[0] and separator_of(self.path, [name for name, _ in columns]) == ";":
                for (name, convert), own in zip(columns, cells, strict=True):
                    if convert is _number or convert is self.read_label:
                        self._check_points(name, own, places)
            values = [self._column(*column, own, places) for column, own in zip(columns, cells, strict=True)]
            named, labels = dict(zip(dict(inputs), values, strict=False)), values[len(inputs) :][: len(targets)]
            ids = values[-1] if self.fields.id else [f"{noun} {place}" for place in places]
            lines = list(zip(*labels, strict=True)) if labels[1:] else next(iter(labels), None)
            yield Chunk(named if self.takes == "table" else values[0], lines, ids)

    @contextmanager
    def located(self, noun: str) -> Iterator[None]:
        """Adds to an error about a row where the file has it."""

        def where(match: re.Match[str]) -> str:
            row = int(match[1])
            if row < len(self._files):
                return f"{match[0]} ({self._files[row]})"
            if row < len(self._places):
                return f"{match[0]} ({place_name(self.path)} {self._places[row]} of {self.path})"
            return match[0]

        try:
            yield
        except InvalidArgument as error:
            raise InvalidArgument(re.sub(rf"^{noun} (\d+)", where, str(error))) from None
