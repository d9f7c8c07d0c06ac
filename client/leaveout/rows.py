"""Rows as users hold them, turned into named arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from leaveout.columns import Column, Sparse, part_of, row_bytes
from leaveout.errors import InvalidArgument, first_line
from leaveout.frames import by_name

ONLY_INPUT = "input"
IDS, MASK, TYPES, LABELS, IGNORED = "input_ids", "attention_mask", "token_type_ids", "labels", -100
TEXT, COMPLETION, CHAT, IMAGE = "text", "completion", "chat", "image"


@dataclass(frozen=True)
class Rows:
    """`raw` is the rows as people have them. Until they are prepared, there are no `inputs`."""

    inputs: Mapping[str, Column]
    targets: Column | None
    by_keyword: bool = False
    columns: Sequence[str] = ()
    index: np.ndarray | None = None
    target_columns: Sequence[str] = ()
    raw: Mapping[str, Column] = field(default_factory=dict)
    labelled: Mapping[str, Any] = field(default_factory=dict)  # the pandas objects that they were read from

    def __len__(self) -> int:
        return len(next(iter((self.inputs or self.raw).values()), ()))

    def __getitem__(self, which: slice) -> "Rows":
        inputs, raw = ({name: part_of(x, which) for name, x in named.items()} for named in (self.inputs, self.raw))
        return replace(self, inputs=inputs, raw=raw, targets=None if self.targets is None else self.targets[which])

    @property
    def row_bytes(self) -> int:
        return sum(row_bytes(x) for x in [*self.inputs.values(), *self.raw.values(), self.targets] if x is not None)


def as_array(value: Any, what: str) -> np.ndarray:
    """Numbers in a type that can be sent, or else objects."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    if hasattr(value, "toarray"):
        value = value.toarray()
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O" and not any(isinstance(item, str) for item in array.flat):
            array = np.array(array.tolist())
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{what} is not an array with rows of one shape: {first_line(error)}") from None
    if array.ndim == 0:
        raise InvalidArgument(
            f"{what} must be an array or tensor with one entry for each row, not {type(value).__name__}"
        )
    if array.dtype.kind == "u" and array.itemsize > 1 and array.max(initial=0) < 2**63:
        return array.astype(np.int64)
    if array.dtype.kind in "bif" or array.dtype == np.uint8:
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.kind == "c":
        raise InvalidArgument(f"{what} holds complex numbers; pass their real and imaginary parts")
    return array.astype(object if array.dtype.kind in "OU" else str).astype(object)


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


def _is_ragged(value: Any) -> bool:
    listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind == "O")
    return listed and all(np.ndim(x) == 1 for x in value) and len(set(map(len, value))) > 1


def _lengths(rows: Sequence[Any]) -> list[int]:
    return list(map(len, rows))


def padded(rows: Sequence[Any], filler: int, width: int = 0, left: bool = False) -> np.ndarray:
    """Token lists of different lengths, padded to one."""
    arrays = [as_array(row, "a row") for row in rows]
    dtype = np.result_type(np.int64, *{x.dtype for x in arrays if len(x)})
    table = np.full((len(arrays), max(width, *map(len, arrays))), filler, dtype)
    for line, row in zip(table, arrays, strict=True):
        line[slice(len(line) - len(row), None) if left else slice(len(row))] = row
    return table


def numeric_rows(inputs: Any, targets: Any, columns: Sequence[str], first: int, left: bool) -> tuple[Rows, Any]:
    """The rows without their targets, and those. A frame's columns are put in the given order.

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
