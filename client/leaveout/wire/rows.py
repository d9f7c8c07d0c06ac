"""Rows as named columns, and the conversion of one column to an array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from leaveout.wire.columns import Column, part_of, row_bytes
from leaveout.wire.errors import InvalidArgument, first_line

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


def padded(rows: Sequence[Any], filler: int, width: int = 0, left: bool = False) -> np.ndarray:
    """Token lists of different lengths, padded to one."""
    arrays = [as_array(row, "a row") for row in rows]
    dtype = np.result_type(np.int64, *{x.dtype for x in arrays if len(x)})
    table = np.full((len(arrays), max(width, *map(len, arrays))), filler, dtype)
    for line, row in zip(table, arrays, strict=True):
        line[slice(len(line) - len(row), None) if left else slice(len(row))] = row
    return table
