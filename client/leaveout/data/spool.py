"""Rows that arrive in pieces, kept in a temporary file so that memory does not grow with them."""

import bisect
import math
import os
import tempfile
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from leaveout.wire.columns import Texts
from leaveout.wire.errors import InvalidArgument


class SpoolFile:
    """It has no name, so nothing is left behind and nobody else can read it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, array: np.ndarray) -> "_Written":
        written = _Written(self._file.tell(), array.shape, array.dtype)
        self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self._file.flush()
        return written

    def read(self, written: "_Written", start: int = 0, stop: int | None = None) -> np.ndarray:
        row_bytes = written.dtype.itemsize * math.prod(written.shape[1:])
        count = (written.shape[0] if stop is None else stop) - start
        data = os.pread(self._file.fileno(), count * row_bytes, written.offset + start * row_bytes)
        return np.frombuffer(data, written.dtype).reshape(count, *written.shape[1:])


@dataclass(frozen=True)
class _Written:
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Spool:
    """A Column. With a `filler`, pieces may differ in their second axis, and are padded to the longest."""

    pad_left = False

    def __init__(self, file: SpoolFile, first: np.ndarray, filler: Any, what: str) -> None:
        self._file, self._filler, self._what = file, filler, what
        self._starts, self._pieces = [0], list[list[_Written]]()
        self.shape: tuple[int, ...] = (0, *first.shape[1:])
        self.dtype: np.dtype = first.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def append(self, array: np.ndarray) -> None:
        fixed = 1 if self._filler is None else 2
        alike = array.ndim == len(self.shape) and (array.dtype.kind == "O") == (self.dtype.kind == "O")
        if not alike or array.shape[fixed:] != self.shape[fixed:]:
            raise InvalidArgument(
                f"{self._what} is {array.dtype} {list(array.shape[1:])} from training row {len(self)} on, but "
                f"{self.dtype} {list(self.shape[1:])} before; give all rows one shape, or an 'attention_mask'"
            )
        self.shape = (len(self) + len(array), *map(max, self.shape[1:], array.shape[1:]))
        self.dtype = np.result_type(self.dtype, array.dtype)
        texts = Texts.from_strings(array) if array.dtype.kind == "O" else None
        self._pieces.append(
            [self._file.write(part) for part in ([array] if texts is None else [texts.data, texts.ends])]
        )
        self._starts.append(len(self))

    def __getitem__(self, which: Any) -> np.ndarray:
        if not isinstance(which, slice):
            return np.concatenate([self[row : row + 1] for row in which])
        start, stop, _ = which.indices(len(self))
        rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for number in range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)):
            first, piece = self._starts[number], self._pieces[number]
            low, high = max(start, first) - first, min(stop, self._starts[number + 1]) - first
            own = Texts(*map(self._file.read, piece))[low:high] if piece[1:] else self._file.read(piece[0], low, high)
            place = rows[first + low - start : first + high - start]
            if own.shape != place.shape:
                place[...] = self._filler
                place = place[:, place.shape[1] - own.shape[1] :] if self.pad_left else place[:, : own.shape[1]]
            place[...] = own
        return rows
