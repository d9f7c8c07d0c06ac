"""Named columns to one vector for each row."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from leaveout.v1 import preparation_pb2 as pb
from leaveout.wire import tensors
from leaveout.wire.columns import Column, Sparse, objects
from leaveout.wire.errors import InvalidArgument, ResourceExhausted, listing
from leaveout.wire.preparation.base import Place, Raw, require
from leaveout.wire.preparation.categories import Categories
from leaveout.wire.rows import ONLY_INPUT

_DENSE_ELEMENTS, _MOST_ELEMENTS = 2**22, 2**28
_MOST_COLUMNS = 2**22


def as_text(value: Any) -> str:
    """How a cell reads in a column that has come to hold both strings and numbers."""
    if isinstance(value, str):
        return value
    return "" if value is None or value != value else repr(float(value))


def _is_empty(values: np.ndarray) -> np.ndarray:
    return values == "" if values.dtype.kind == "O" else np.isnan(values)


def _one_value(tensor: Any) -> Any:
    values = tensors.decode(tensor, "a step's value").ravel().tolist()
    if len(values) != 1 or isinstance(values[0], bytes):
        raise InvalidArgument("a step of the table's preparation needs one number or string")
    return values[0]


@dataclass(frozen=True)
class _Origin:
    """What is known of a column before any row is seen."""

    name: str  # of the raw column that it comes from
    text: bool


_Step = Callable[[np.ndarray, Place], Sequence[np.ndarray]]


class TablePreparer:
    def __init__(self, description: pb.TablePreparation, name: str = ONLY_INPUT) -> None:
        self._columns, self._outputs, self._name = description.columns, list(description.outputs), name
        origins = [_Origin(column.name, column.text) for column in description.columns]
        self._steps: list[tuple[int, _Step]] = []
        for step in description.steps:
            if step.source >= len(origins) or len(origins) > _MOST_COLUMNS:
                raise InvalidArgument("a step of the table's preparation uses a column that is not there")
            run, made = _compiled(step, origins[step.source])
            self._steps.append((step.source, run))
            origins += made
        if not self._outputs or max(self._outputs) >= len(origins) or any(origins[at].text for at in self._outputs):
            raise InvalidArgument("the table's preparation must end in numeric columns; one-hot encode the text")
        self._origins = origins
        known = defaultdict[str, list[str]](list)
        for step in description.steps:
            known[origins[step.source].name] += [*step.one_hot.categories.strings, *step.missing.strings]
        self.categories = {column.name: Categories(known[column.name]) for column in self._columns if column.text}
        categories = sum(len(step.one_hot.slots) for step in description.steps)
        self._sparse = categories > 8 * (len(self._outputs) - categories + len(self._columns))
        self.rows_at_once = max(1, _DENSE_ELEMENTS // max(len(origins), len(self._outputs)))

    def apply(self, raw: Raw, place: Place) -> tuple[dict[str, Column], None]:
        count = require(raw, [column.name for column in self._columns])
        if count * len(self._outputs) > _MOST_ELEMENTS * (32 if self._sparse else 1):
            raise ResourceExhausted(f"{count} rows of {len(self._outputs)} features are too many at once; send fewer")
        given = [
            _checked(raw[column.name], column.name, self.categories.get(column.name), place) for column in self._columns
        ]
        parts: list[Any] = []
        for start in range(0, count, self.rows_at_once):
            some = [values[start : start + self.rows_at_once] for values in given]
            dense = self._dense(some, replace(place, first=place.first + start))
            parts.append(Sparse.from_dense(dense) if self._sparse else dense)
        return {self._name: Sparse.joined(parts) if self._sparse else np.concatenate(parts)}, None

    def _dense(self, columns: list[np.ndarray], place: Place) -> np.ndarray:
        with np.errstate(all="ignore"):
            for source, step in self._steps:
                columns += step(columns[source], place)
        dense = np.ascontiguousarray(np.array([columns[at] for at in self._outputs], np.float64).T)
        if not np.isfinite(dense).all():
            row, at = np.argwhere(~np.isfinite(dense))[0].tolist()
            problem = "an empty cell" if np.isnan(dense[row, at]) else "an infinite value"
            name = self._origins[self._outputs[at]].name
            raise place.error(row, f"has {problem} in the column {name!r}, which nothing imputes; fill it in")
        return dense


def _checked(values: np.ndarray, name: str, categories: Categories | None, place: Place) -> np.ndarray:
    """The column as strings if it has `categories`, and else as float64. Cells of the other type are refused."""
    if values.ndim != 1 or isinstance(values[0], bytes):
        raise InvalidArgument(f"the column {name!r} must have one number or string for each row")
    if categories and (values.dtype.kind == "O" or categories.has_numbers):
        return _respelled(values, name, categories, place)
    if not categories and values.dtype.kind != "O":
        return values.astype(np.float64)
    filled = np.flatnonzero(~_is_empty(values))
    if len(filled):
        found, wanted = values[filled].tolist()[0], "strings" if categories else "numbers"
        raise place.error(int(filled[0]), f"has {found!r} in the column {name!r}, which takes {wanted}")
    return np.full(len(values), "", object) if categories else np.full(len(values), np.nan)


def _respelled(values: np.ndarray, name: str, categories: Categories, place: Place) -> np.ndarray:
    """Strings, with each known category spelled as the model has it."""
    cells, match = [value if value == value else "" for value in values.tolist()], functools.cache(categories.match)
    for row, cell in enumerate(cells):
        if cell in categories.known:
            continue
        (alike, certain), has = match(cell), f"has {cell!r:.80} in the column {name!r}"
        if alike and not certain:
            raise place.error(
                row,
                f"{has}, which may be {listing(alike)} spelled otherwise; write it as the model has it, or if it is "
                "a new category, under a name unlike the known ones",
            )
        cells[row] = alike[0] if alike else str(cell)
        if alike:
            place.note(row, f"{has}, which is read as {repr(alike[0]) if alike[0] else 'an empty cell'}")
    return objects(cells)


def _compiled(step: pb.TableStep, origin: _Origin) -> tuple[_Step, list[_Origin]]:
    number, kind = _Origin(origin.name, False), step.WhichOneof("kind")
    marker = _one_value(step.missing) if step.HasField("missing") else None

    def missing(values: np.ndarray) -> np.ndarray:
        return _is_empty(values) if marker is None else values == marker

    if kind == "flag":
        return lambda values, _: [missing(values).astype(np.float64)], [number]
    if kind == "fill":
        filler = _one_value(step.fill)
        if origin.text or isinstance(filler, str):
            text = _Origin(origin.name, True)
            return lambda values, _: [np.where(missing(values), as_text(filler), objects(map(as_text, values)))], [text]
        return lambda values, _: [np.where(missing(values), filler, values)], [number]
    if kind == "rescale" and not origin.text:
        rescale = step.rescale
        least = rescale.least if rescale.HasField("least") else -math.inf
        greatest = rescale.greatest if rescale.HasField("greatest") else math.inf
        return lambda values, _: [((values - rescale.shift) / rescale.scale).clip(least, greatest)], [number]
    if kind == "one_hot":
        return _one_hot(step.one_hot, origin)
    raise InvalidArgument(f"the table's preparation has a step that does not suit the column {origin.name!r}")


def _rounded(value: Any) -> Any:
    """Rounds a fraction to float32, so that it is one category in either type and as a spreadsheet prints it."""
    return np.float32(value) if isinstance(value, float) and abs(value) < 2**16 and value % 1 else value


def _one_hot(step: pb.OneHot, origin: _Origin) -> tuple[_Step, list[_Origin]]:
    categories = tensors.decode(step.categories, "the categories").ravel().tolist()
    width = max(step.slots, default=-1) + 1
    if len(categories) != len(step.slots) or width > len(categories):
        raise InvalidArgument(f"each category of the column {origin.name!r} needs one slot")
    slots = {value if value == value else "": slot for value, slot in zip(categories, step.slots, strict=True)}
    unknown = step.unknown if step.HasField("unknown") else None
    keys = Counter(map(_rounded, slots))
    rounded = {_rounded(value): value for value in slots if keys[_rounded(value)] == 1}

    def run(values: np.ndarray, place: Place) -> Sequence[np.ndarray]:
        cells = [value if value == value else "" for value in values.tolist()]
        if not origin.text:
            cells = [cell if cell in slots else rounded.get(_rounded(cell), cell) for cell in cells]
        found = [slots.get(cell, unknown) for cell in cells]
        for row in (row for row, cell in enumerate(cells) if cell not in slots):
            shown = "an empty cell" if cells[row] == "" else f"{cells[row]!r:.80}"
            has = f"has {shown} in the column {origin.name!r}"
            if unknown is None:
                raise place.error(row, f"{has}; use one of {listing(categories)}")
            place.note(row, f"{has}, a category that the model was not fitted on; it is encoded as unknown")
        return list((np.arange(width)[:, None] == np.array(found)).astype(np.float32))

    return run, [_Origin(origin.name, False)] * width
