"""Turns a call's arguments into the parts of a request."""

import operator
from typing import Any, TypeVar

import numpy as np

from leaveout import tensors
from leaveout.errors import InvalidArgument, listing
from leaveout.info import ModelInfo
from leaveout.limits import LARGEST_REQUEST_BYTES
from leaveout.measures import Measure, Output, Parameter
from leaveout.rows import ONLY_INPUT, as_array, read_rows
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.data_pb2 import Examples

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


def examples(queries: Any, info: ModelInfo) -> Examples | None:
    if queries is None:
        return None
    rows = read_rows(queries, info.inputs[0].columns, info.target_columns)
    if len(rows) * rows.row_bytes > LARGEST_REQUEST_BYTES - 2**20:
        raise InvalidArgument(f"the queries take over {LARGEST_REQUEST_BYTES >> 20} MiB; ask about fewer at a time")
    inputs = rows.inputs
    if not rows.by_keyword and len(info.inputs) == 1:
        inputs = {info.inputs[0].name: inputs[ONLY_INPUT]}
    return Examples(
        inputs={name: tensors.encode(array) for name, array in inputs.items()},
        targets=None if rows.targets is None else tensors.encode(rows.targets),
    )


def row_set(rows: Any, info: ModelInfo) -> pb.RowSet | None:
    """Takes row numbers, or a mask with one flag for each training row."""
    if rows is None:
        return None
    if isinstance(rows, set | frozenset):
        rows = sorted(rows)
    numbers = as_array([rows] if isinstance(rows, int | np.integer) else rows, "rows")
    if numbers.dtype.kind == "b" and numbers.shape == (info.rows,):
        numbers = np.flatnonzero(numbers)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise InvalidArgument(f"rows must be a list of row numbers, or a mask of {info.rows} flags")
    return pb.RowSet(rows=numbers.tolist())
