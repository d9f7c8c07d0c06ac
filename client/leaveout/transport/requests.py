"""Turns a call's arguments into the parts of a request."""

import itertools
import operator
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from leaveout.data.forms import Form, stream
from leaveout.measures import Measure, Output, Parameter
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1 import model_service_pb2 as pb_models
from leaveout.v1.data_pb2 import Examples
from leaveout.wire import tensors
from leaveout.wire.columns import objects
from leaveout.wire.errors import InvalidArgument, first_line, listing
from leaveout.wire.limits import MOST_QUERIES
from leaveout.wire.preparation.base import Place
from leaveout.wire.rows import IMAGE, ONLY_INPUT, Rows

_PIECE_BYTES = 32 * 2**20
T = TypeVar("T")

SELECTS = {"magnitude": pb.SELECT_MAGNITUDE, "positive": pb.SELECT_POSITIVE, "negative": pb.SELECT_NEGATIVE}
METHODS = {
    "auto": pb.METHOD_UNSPECIFIED,
    "first_order": pb.METHOD_FIRST_ORDER,
    "newton": pb.METHOD_NEWTON,
    "refit": pb.METHOD_REFIT,
}


def choose(name: str, choices: dict[str, T], what: str) -> T:
    if name not in choices:
        raise InvalidArgument(f"{name!r} is not a value of `{what}`; use one of {listing(choices)}")
    return choices[name]


def whole_number(value: Any, what: str) -> int:
    try:
        return max(-(2**62), min(2**62, operator.index(value)))
    except TypeError:
        raise InvalidArgument(f"{what} must be a whole number, not {value!r}") from None


def number(value: Any, what: str) -> float:
    if not isinstance(value, Real):
        raise InvalidArgument(f"{what} must be a number, not {value!r}")
    return float(value)


def optional_number(value: Any, what: str) -> int | None:
    return None if value is None else whole_number(value, what)


def measure(choice: Measure) -> pb.Measure | None:
    match choice:
        case None:
            return None
        case str():
            return pb.Measure(name=choice)
        case Output(position):
            return pb.Measure(output=whole_number(position, "an output's position"))
        case Parameter(name, index):
            return pb.Measure(parameter=pb.ParameterElement(name=name, index=whole_number(index, "flat_index")))
    raise InvalidArgument(
        f"{choice!r} is not a measure; use a name, Output or Parameter, and give functions to register() as `measures`"
    )


def form_of(info: pb_models.ModelInfo) -> Form:
    table = [column.name for column in info.preparation.table.columns]
    return Form(
        info.preparation,
        [spec.name for spec in info.inputs],
        table or list(info.inputs[0].columns),
        list(info.target_columns),
        info.loss in ("causal_lm", "seq2seq_lm"),
        list(info.class_names),
    )


@dataclass(frozen=True)
class Piece:
    """As many queries as fit one request. Without rows, it stands for a question that needs none."""

    rows: Rows | None
    form: Form
    first: int = 0

    def __len__(self) -> int:
        return 1 if self.rows is None else len(self.rows)

    def message(self, skip: int = 0) -> Examples | None:
        if self.rows is None:
            return None
        rows, names = self.rows[skip:] if skip else self.rows, self.form.keywords or ()
        inputs: Mapping[str, Any] = rows.inputs
        if inputs and not rows.by_keyword and len(names) == 1:
            inputs = dict.fromkeys(names, inputs[ONLY_INPUT])
        return Examples(
            inputs={name: tensors.encode(array) for name, array in inputs.items()},
            raw={name: tensors.encode(column[:]) for name, column in rows.raw.items()},
            targets=None if rows.targets is None else tensors.encode(rows.targets[:]),
            first=self.first + skip,
        )


class Pieces(list[Piece]):
    """Queries that have been read, to be asked about more than once."""


def pieces(queries: Any, form: Form, noun: str = "query") -> Iterator[Piece]:
    if queries is None or isinstance(queries, Pieces):
        yield from queries or [Piece(None, form)]
        return
    for rows, place, _ in form.read(stream(queries, form), noun):
        if form.kind == "image" and rows.raw and rows.raw[IMAGE].dtype.kind == "O":
            rows = replace(rows, raw={IMAGE: objects(_file(x, at, place) for at, x in enumerate(rows.raw[IMAGE][:]))})
        size = min(MOST_QUERIES, max(1, _PIECE_BYTES // max(1, rows.row_bytes))) if len(rows) > 1 else 1
        for start in range(0, len(rows), size):
            yield Piece(rows if size >= len(rows) else rows[start : start + size], form, place.first + start)


def joined(queries: Any, form: Form) -> Examples | None:
    """For a call that takes all its queries in one request."""
    first, *rest = itertools.islice(pieces(queries, form), 2)
    if rest:
        raise InvalidArgument(f"this call takes only a few queries; pass at most {len(first)}")
    return first.message()


def _file(picture: Any, row: int, place: Place) -> bytes:
    if isinstance(picture, bytes):
        return picture
    from leaveout.wire.preparation.images import png

    try:
        return Path(picture).read_bytes() if isinstance(picture, os.PathLike) else png(picture)
    except (OSError, ValueError) as error:
        raise place.error(row, f"has a broken image: {first_line(error)}") from None
