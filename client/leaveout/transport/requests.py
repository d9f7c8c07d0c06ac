"""Turns a call's arguments into the parts of a request."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from leaveout.arguments import Measure, Output, Parameter, whole_number
from leaveout.data.reader import Reader
from leaveout.data.readers import reader_for
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1 import model_service_pb2 as pb_models
from leaveout.v1.data_pb2 import Examples
from leaveout.wire import tensors
from leaveout.wire.errors import InvalidArgument, listing
from leaveout.wire.limits import MOST_QUERIES
from leaveout.wire.rows import ONLY_INPUT, Rows
from leaveout.wire.tasks import token_task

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


def reader_of(info: pb_models.ModelInfo) -> Reader:
    return reader_for(
        info.preparation,
        keywords=[spec.name for spec in info.inputs],
        columns=[column.name for column in info.preparation.table.columns] or list(info.inputs[0].columns),
        target_columns=list(info.target_columns),
        task=token_task(info.loss),
        class_names=list(info.class_names),
    )


@dataclass(frozen=True)
class Piece:
    """As many queries as fit one request. Without rows, it stands for a question that needs none."""

    rows: Rows | None
    reader: Reader
    first: int = 0

    def __len__(self) -> int:
        return 1 if self.rows is None else len(self.rows)

    def message(self, skip: int = 0) -> Examples | None:
        if self.rows is None:
            return None
        rows, names = self.rows[skip:] if skip else self.rows, self.reader.keywords or ()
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


def pieces(queries: Any, reader: Reader, noun: str = "query") -> Iterator[Piece]:
    if queries is None or isinstance(queries, Pieces):
        yield from queries or [Piece(None, reader)]
        return
    for rows, place, _ in reader.read(queries, noun):
        rows = replace(rows, raw=reader.sendable(rows.raw, place)) if rows.raw else rows
        size = min(MOST_QUERIES, max(1, _PIECE_BYTES // max(1, rows.row_bytes))) if len(rows) > 1 else 1
        for start in range(0, len(rows), size):
            yield Piece(rows if size >= len(rows) else rows[start : start + size], reader, place.first + start)


def joined(queries: Any, reader: Reader) -> Examples | None:
    """All the queries as one message, for a call that takes them in one request."""
    first, *rest = itertools.islice(pieces(queries, reader), 2)
    if rest:
        raise InvalidArgument(f"this call takes only a few queries; pass at most {len(first)}")
    return first.message()
