"""Reads rows that are numbers already: arrays, tensors, numeric frames and sparse matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from leaveout.data.frames import by_name
from leaveout.wire.columns import Column, Sparse
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.rows import IDS, IGNORED, MASK, ONLY_INPUT, Rows, as_array, padded


def _numbers(value: Any, what: str, first: int) -> np.ndarray:
    array = as_array(value, what)
    if array.dtype.kind == "O":
        at, item = next(pair for pair in np.ndenumerate(array) if not isinstance(pair[1], int | float | np.number))
        raise InvalidArgument(
            f"{what} must hold numbers, but row {first + at[0]} has {item!r:.80}; encode it first, "
            "or register the model with its Pipeline, `tokenizer` or `images`"
        )
    return array


def _frame(frame: Any, wanted: Sequence[str], first: int = 0) -> tuple[np.ndarray, list[str]]:
    named = by_name(frame, wanted)
    return np.column_stack([_numbers(x, f"the column {name!r}", first) for name, x in named.items()]), list(named)


def _lengths(rows: Sequence[Any]) -> list[int]:
    return list(map(len, rows))


def _is_ragged(value: Any) -> bool:
    listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind == "O")
    return listed and all(np.ndim(x) == 1 for x in value) and len(set(map(len, value))) > 1


def numeric_rows(inputs: Any, targets: Any, columns: Sequence[str], first: int, left: bool) -> tuple[Rows, Any]:
    """`Rows` of the inputs alone, and the targets. A frame's columns are put in the given order.

    Token lists are padded on the `left` or the right, and so are targets that have one entry for each token.
    """
    if isinstance(inputs, Mapping):
        inputs = dict(inputs)
        tokens = _lengths(inputs[IDS]) if _is_ragged(inputs.get(IDS)) else None
        if MASK not in inputs and tokens:
            inputs[MASK] = [np.ones(length, np.int64) for length in tokens]
        named = {
            name: _input(
                padded(x, 0, left=left and _lengths(x) == tokens) if _is_ragged(x) else x, f"the input {name!r}", first
            )
            for name, x in inputs.items()
        }
        if _is_ragged(targets):
            targets = padded(targets, IGNORED, left=left and _lengths(targets) == tokens)
        return Rows(named, None, by_keyword=True), targets
    if hasattr(inputs, "columns"):
        table, order = _frame(inputs, columns, first)
        return Rows({ONLY_INPUT: table}, None, columns=order), targets
    return Rows({ONLY_INPUT: _input(inputs, "the input", first)}, None, columns=columns), targets


def _input(value: Any, what: str, first: int) -> Column:
    return Sparse.from_scipy(value) if hasattr(value, "tocsr") and value.ndim == 2 else _numbers(value, what, first)


def with_targets(rows: Rows, targets: Any, target_columns: Sequence[str]) -> Rows:
    if len(getattr(targets, "columns", ())) > 1:
        table, order = _frame(targets, target_columns)
        rows = replace(rows, targets=table, target_columns=order)
    elif targets is not None:
        rows = replace(rows, targets=as_array(targets, "the targets"))
    counts = {f"the input {name!r}": len(array) for name, array in (rows.inputs or rows.raw).items()}
    counts |= {} if rows.targets is None else {"the targets": len(rows.targets)}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{count} in {what}" for what, count in counts.items())
        raise InvalidArgument(
            f"inputs and targets must have the same number of rows, but there are {found}. "
            "The first axis counts the rows, even for one, as in x[:1] or frame.iloc[[0]]"
        )
    if not len(rows):
        raise InvalidArgument("there are no rows; pass at least one")
    return rows
