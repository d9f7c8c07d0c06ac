"""Rows as users hold them, turned into named arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from leaveout.errors import InvalidArgument, first_line, listing

ONLY_INPUT = "input"
LABELS, MASK, IGNORED = "labels", "attention_mask", -100


@dataclass(frozen=True)
class Rows:
    inputs: dict[str, np.ndarray]
    targets: np.ndarray | None
    by_keyword: bool = False
    columns: Sequence[str] = ()
    index: np.ndarray | None = None
    target_columns: Sequence[str] = ()

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    def __getitem__(self, which: slice | Sequence[int]) -> "Rows":
        inputs = {name: array[which] for name, array in self.inputs.items()}
        return replace(self, inputs=inputs, targets=None if self.targets is None else self.targets[which])

    @property
    def row_bytes(self) -> int:
        return sum(array[:1].nbytes for array in [*self.inputs.values(), self.targets] if array is not None)


def as_array(value: Any, what: str) -> np.ndarray:
    """Numbers in a type that can be sent, or else objects."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    if hasattr(value, "toarray"):
        raise InvalidArgument(f"{what} is a sparse matrix; pass its .toarray()")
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


def _numbers(value: Any, what: str) -> np.ndarray:
    array = as_array(value, what)
    if array.dtype.kind == "O":
        place = next(at for at, item in np.ndenumerate(array) if not isinstance(item, int | float | np.number))
        raise InvalidArgument(f"{what} must hold numbers, but row {place[0]} has {array[place]!r}; encode it first")
    return array


def _frame(frame: Any, wanted: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        raise InvalidArgument(f"the columns {listing({n for n in names if names.count(n) > 1})} appear twice")
    if missing := [name for name in wanted if name not in names]:
        raise InvalidArgument(f"the frame lacks the columns {listing(missing)}; add them")
    by_name, order = dict(zip(names, frame.columns, strict=True)), list(wanted or names)
    return np.column_stack([_numbers(frame[by_name[name]], f"the column {name!r}") for name in order]), order


def _is_ragged(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(np.ndim(x) == 1 for x in value) and len(set(map(len, value))) > 1


def _padded(value: Any, filler: int) -> Any:
    """Token lists of different lengths, padded on the right."""
    if not _is_ragged(value):
        return value
    rows = [as_array(row, "a row") for row in value]
    padded = np.full(
        (len(rows), max(map(len, rows))), filler, np.result_type(np.int64, *{x.dtype for x in rows if len(x)})
    )
    for line, row in zip(padded, rows, strict=True):
        line[: len(row)] = row
    return padded


def read_rows(data: Any, columns: Sequence[str] = (), target_columns: Sequence[str] = ()) -> Rows:
    """Takes `(inputs, targets)` or bare inputs. Frames' columns are put in the given orders."""
    is_pair = isinstance(data, tuple) or (isinstance(data, list) and len(data) == 2 and _is_input(data[0]))
    if is_pair and len(data) != 2:
        raise InvalidArgument(
            f"rows must be a pair (inputs, targets), not {len(data)} things; use a dict for several inputs"
        )
    inputs, targets = data if is_pair else (data, None)
    if isinstance(inputs, Mapping):
        inputs = dict(inputs)
        labels = inputs.pop(LABELS, None)
        targets = _padded(labels if targets is None else targets, IGNORED)
        if MASK not in inputs and _is_ragged(inputs.get("input_ids")):
            inputs[MASK] = [np.ones(len(row), np.int64) for row in inputs["input_ids"]]
        inputs = {name: _padded(x, 0) for name, x in inputs.items()}
        rows = Rows({name: _numbers(x, f"the input {name!r}") for name, x in inputs.items()}, None, by_keyword=True)
    elif hasattr(inputs, "columns"):
        table, order = _frame(inputs, columns)
        index = np.asarray(inputs.index) if hasattr(inputs, "index") else np.arange(len(table))
        index = np.array([str(key) for key in index]) if index.dtype.kind == "O" else index
        numbered = index.dtype.kind == "i" and (index == np.arange(len(table))).all()
        rows = Rows({ONLY_INPUT: table}, None, columns=order, index=None if numbered else index)
    else:
        rows = Rows({ONLY_INPUT: _numbers(inputs, "the input")}, None, columns=columns)
    if len(getattr(targets, "columns", ())) > 1:
        table, order = _frame(targets, target_columns)
        rows = replace(rows, targets=table, target_columns=order)
    elif targets is not None:
        rows = replace(rows, targets=as_array(targets, "the targets"))
    counts = {f"the input {name!r}": len(array) for name, array in rows.inputs.items()}
    counts |= {} if rows.targets is None else {"the targets": len(rows.targets)}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{count} in {what}" for what, count in counts.items())
        raise InvalidArgument(f"inputs and targets must have the same number of rows, but there are {found}")
    if not rows.inputs or not len(rows):
        raise InvalidArgument("there are no rows; pass at least one")
    return rows


def _is_input(value: Any) -> bool:
    return isinstance(value, Mapping) or len(getattr(value, "shape", ())) > 1
