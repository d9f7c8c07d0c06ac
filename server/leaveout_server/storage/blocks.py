"""Rows held as blocks of arrays: read from the store's blobs, or sent with a query."""

import bisect
import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from leaveout.wire.columns import Column
from leaveout.wire.notes import RowNote
from leaveout_server.passes.batches import Batch


@dataclass(frozen=True)
class Block:
    inputs: Sequence[Column]
    targets: Column | None
    raw: Mapping[str, Column] = field(default_factory=dict)  # training rows as people have them
    first: int = 0  # the number that errors give to the first query
    notes: Sequence[RowNote] = ()  # on how queries were prepared

    def __len__(self) -> int:
        return len(self.inputs[0])

    def columns(self) -> list[Column]:
        return [*self.inputs, *([] if self.targets is None else [self.targets])]


@dataclass(frozen=True)
class Padding:
    """Trailing zeros of the input at `mask` are padding, in the `columns` (inputs, then targets) at those places."""

    mask: int
    columns: Sequence[int]
    shortest: int

    def lengths(self, block: Block) -> np.ndarray:
        real = block.inputs[self.mask][:] != 0
        return np.maximum(real.shape[1] - real[:, ::-1].argmax(1), self.shortest)


class Joined:
    """The same columns of several blocks, read by row number."""

    def __init__(self, columns: Sequence[Sequence[Column]]) -> None:
        self._columns = columns
        self._starts = [0, *itertools.accumulate(len(own[0]) for own in columns)]

    def __len__(self) -> int:
        return self._starts[-1]

    def gather(self, numbers: np.ndarray) -> list[np.ndarray]:
        low, count = int(numbers[0]), len(numbers)
        owner = bisect.bisect_right(self._starts, low) - 1
        first, start = self._columns[owner], low - self._starts[owner]
        if count == 1 or (start + count <= len(first[0]) and (np.diff(numbers) == 1).all()):
            return [column[start : start + count] for column in first]
        owners = np.searchsorted(self._starts, numbers, "right") - 1
        places = numbers - np.take(self._starts, owners)
        gathered = [np.empty((len(numbers), *column.shape[1:]), column.dtype) for column in first]
        for owner in np.unique(owners):
            own = owners == owner
            for result, column in zip(gathered, self._columns[owner], strict=True):
                result[own] = column[places[own]]
        return gathered


class BlockRows:
    """A RowSource. Floats take the type `dtype` as they are read."""

    def __init__(
        self,
        blocks: Sequence[Block],
        weights: np.ndarray | None,
        noun: str,
        dtype: torch.dtype,
        device: torch.device,
        padding: Padding | None = None,
    ) -> None:
        self._padding = padding
        self.lengths = torch.from_numpy(np.concatenate([*map(padding.lengths, blocks)])) if padding else None
        self._joined = Joined([block.columns() for block in blocks])
        self._has_targets, self._first = blocks[0].targets is not None, blocks[0].first
        self._weights = (np.ones(len(self)) if weights is None else weights) / len(self)
        self._noun, self._dtype, self._device = noun, dtype, device

    def __len__(self) -> int:
        return len(self._joined)

    def on_host(self) -> "BlockRows":
        same = copy.copy(self)
        same._device = torch.device("cpu")
        return same

    def _on_device(self, array: np.ndarray) -> Tensor:
        dtype = self._dtype if array.dtype.kind == "f" else None
        return torch.from_numpy(array).to(self._device, dtype, non_blocking=True)

    def take(self, numbers: Tensor, cut: bool = False) -> Batch:
        wanted = numbers.numpy()
        arrays = self._joined.gather(wanted)
        if cut and self._padding and self.lengths is not None:
            longest = int(self.lengths[numbers].max())
            arrays = [x[:, :longest] if at in self._padding.columns else x for at, x in enumerate(arrays)]
        columns = [self._on_device(array) for array in arrays]
        targets = columns.pop() if self._has_targets else None
        named = numbers + self._first if self._first else numbers
        return Batch(columns, targets, self._on_device(self._weights[wanted]), named, self._noun)
