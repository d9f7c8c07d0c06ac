"""One input's rows, in forms that are smaller than the array that they stand for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from leaveout.wire.errors import InvalidArgument


class Column(Protocol):
    """An array, or something that gives one for a slice or a list of its rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __len__(self) -> int: ...

    def __getitem__(self, which: Any, /) -> np.ndarray: ...


def objects(items: Iterable[Any]) -> np.ndarray:
    """A flat array of the items, whatever they are."""
    return np.fromiter(items, object)


@dataclass(frozen=True)
class Sparse:
    """A matrix of zeros but for `values`, at rising `positions` of its flattened form."""

    positions: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def checked(cls, positions: np.ndarray, values: np.ndarray, shape: Sequence[int], what: str) -> Self:
        sound = len(shape) == 2 and min(shape) >= 0 and max(shape) < 2**31 and values.dtype.kind == "f"
        sound = sound and positions.dtype == np.int64 and positions.shape == values.shape == (values.size,)
        if not sound or (len(positions) and not 0 <= positions.min() <= positions.max() < shape[0] * shape[1]):
            raise InvalidArgument(f"{what} is sparse, so it needs two axes, floats, and a position within it for each")
        if (np.diff(positions) <= 0).any():
            raise InvalidArgument(f"the positions of {what} must rise")
        return cls(positions, values, tuple(shape))

    @classmethod
    def from_dense(cls, array: np.ndarray) -> Self:
        positions = np.flatnonzero(array)
        return cls(positions, array.ravel()[positions], array.shape)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        rows = matrix.tocsr().astype(np.result_type(matrix.dtype, np.float32))
        rows.sum_duplicates()
        starts = np.repeat(np.arange(rows.shape[0]) * rows.shape[1], np.diff(rows.indptr))
        return cls(starts + rows.indices, rows.data, tuple(map(int, rows.shape)))

    @classmethod
    def joined(cls, parts: Sequence["Sparse"]) -> Self:
        starts, width = np.cumsum([0, *map(len, parts)]), parts[0].shape[1]
        positions = [part.positions + start * width for part, start in zip(parts, starts, strict=False)]
        return cls(np.concatenate(positions), np.concatenate([part.values for part in parts]), (int(starts[-1]), width))

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def part(self, which: Any) -> "Sparse":
        rows, width = (
            np.arange(*which.indices(len(self))) if isinstance(which, slice) else np.array(which),
            self.shape[1],
        )
        starts = np.searchsorted(self.positions, rows * width)
        counts = np.searchsorted(self.positions, (rows + 1) * width) - starts
        chosen = np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
        moves = np.repeat((np.arange(len(rows)) - rows) * width, counts)
        return Sparse(self.positions[chosen] + moves, self.values[chosen], (len(rows), width))

    def __getitem__(self, which: Any) -> np.ndarray:
        part = self.part(which)
        dense = np.zeros(part.shape, part.dtype)
        dense.ravel()[part.positions] = part.values
        return dense


@dataclass(frozen=True)
class Pixels:
    """Normalised float32 pictures, channels first, held as uint8 [rows, height, width, channels]."""

    stored: Column
    mean: Sequence[float]
    std: Sequence[float]
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        rows, height, width, channels = self.stored.shape
        return rows, channels, height, width

    def __len__(self) -> int:
        return len(self.stored)

    def part(self, which: Any) -> "Pixels":
        return Pixels(self.stored[which], self.mean, self.std)

    def __getitem__(self, which: Any) -> np.ndarray:
        floats = self.stored[which].transpose(0, 3, 1, 2).astype(np.float32, order="C")
        floats /= 255
        floats -= np.array(self.mean, np.float32)[:, None, None]
        floats /= np.array(self.std, np.float32)[:, None, None]
        return floats


@dataclass(frozen=True)
class Texts:
    """Strings as their joined UTF-8 bytes. `ends` has the strings' shape, and says where each one ends."""

    data: np.ndarray
    ends: np.ndarray
    dtype = np.dtype(object)

    @classmethod
    def from_strings(cls, strings: np.ndarray) -> Self:
        encoded = [text.encode() for text in strings.flat]
        ends = np.fromiter(map(len, encoded), np.int64, len(encoded)).cumsum()
        return cls(np.frombuffer(b"".join(encoded), np.uint8), ends.reshape(strings.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ends.shape

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, which: Any) -> np.ndarray:
        places = np.arange(self.ends.size).reshape(self.shape)[which]
        ends, data = self.ends.ravel(), self.data.data
        spans = zip(
            np.where(places > 0, ends[places - 1], 0).ravel().tolist(), ends[places].ravel().tolist(), strict=True
        )
        return objects(str(data[start:end], "utf-8", "replace") for start, end in spans).reshape(places.shape)


def part_of(column: Column, which: Any) -> Column:
    """Some rows, in memory but still in their small form."""
    return column.part(which) if isinstance(column, Sparse | Pixels) else column[which]


def row_bytes(column: Column) -> int:
    """What an average row takes in its small form."""
    if isinstance(column, Pixels):
        return row_bytes(column.stored)
    if isinstance(column, Sparse):
        return (column.positions.nbytes + column.values.nbytes) // max(1, len(column))
    if column.dtype.kind != "O":
        return column.dtype.itemsize * int(np.prod(column.shape[1:]))
    sample = column[:256]
    return sum(8 + len(item) for item in sample.flat) // max(1, len(sample))
