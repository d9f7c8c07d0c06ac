"""The tensors of a safetensors blob, as columns that are read from it on demand."""

import json
import math
from collections import UserDict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from leaveout.v1.preparation_pb2 import ImagePreparation
from leaveout.wire import blobs
from leaveout.wire.columns import Sparse, Texts
from leaveout.wire.errors import InvalidArgument, first_line
from leaveout.wire.rows import Rows
from leaveout_server.storage.blob import Blob

_LONGEST_HEADER = 10**8  # the format's own limit
_MOST_AXES = 64
_LONGEST_GAP = 256  # in rows
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class StoredArray:
    """A Column whose rows are read from the blob when they are asked for."""

    blob: Blob
    offset: int
    shape: tuple[int, ...]
    element: torch.dtype

    @cached_property
    def dtype(self) -> np.dtype:
        try:
            return torch.empty(0, dtype=self.element, device="cpu").numpy().dtype
        except TypeError:
            raise InvalidArgument(f"{self.blob.name} holds rows of {self.element}; use float32") from None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def _bytes(self, start: int, count: int) -> np.ndarray:
        """The bytes of `count` elements, aligned for their type."""
        width = self.element.itemsize
        data = self.blob.read(self.offset + start * width, count * width)
        return data.copy() if self.offset % width else data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._bytes(0, self.size).view(self.dtype).reshape(self.shape), dtype)

    def __getitem__(self, which: Any) -> np.ndarray:
        row = math.prod(self.shape[1:])
        if isinstance(which, slice) and which.step is None:
            rows = range(len(self))[which]
            return self._bytes(rows.start * row, len(rows) * row).view(self.dtype).reshape(len(rows), *self.shape[1:])
        numbers, size = _numbers(which, len(self)), row * self.element.itemsize
        data = self.blob.gather(self.offset + numbers.ravel() * size, size)
        return data.view(self.dtype).reshape(numbers.shape + self.shape[1:])

    def tensor(self) -> torch.Tensor:
        if not self.size:
            return torch.empty(self.shape, dtype=self.element, device="cpu")
        return torch.frombuffer(self._bytes(0, self.size), dtype=self.element).reshape(self.shape)


def _numbers(which: Any, count: int) -> np.ndarray:
    return np.arange(*which.indices(count)) if isinstance(which, slice) else np.asarray(which, np.int64)


def _spans(rows: np.ndarray) -> list[tuple[int, int]]:
    """Rising ranges that cover the rows, and skip long gaps so that a few scattered rows do not read a whole block."""
    ordered = np.sort(rows, axis=None)
    groups = np.split(ordered, np.flatnonzero(np.diff(ordered) > _LONGEST_GAP) + 1)
    return [(int(group[0]), int(group[-1]) + 1) for group in groups] if rows.size else [(0, 0)]


class _StoredSparse(Sparse):
    @cached_property
    def _starts(self) -> np.ndarray:
        return self.positions[:].searchsorted(np.arange(len(self) + 1) * self.shape[1])

    def part(self, which: Any) -> Sparse:
        held = [slice(self._starts[low], self._starts[high]) for low, high in _spans(_numbers(which, len(self)))]
        positions, values = (np.concatenate([array[span] for span in held]) for array in (self.positions, self.values))
        return Sparse(positions, values, self.shape).part(which)


class _StoredTexts(Texts):
    def __getitem__(self, which: Any) -> np.ndarray:
        rows = _numbers(which, len(self))
        texts = np.empty(rows.shape + self.shape[1:], object)
        for low, high in _spans(rows):
            start, ends = self.ends[max(0, low - 1) : low].max(initial=0), self.ends[low:high]
            inside = (low <= rows) & (rows < high)
            texts[inside] = Texts(self.data[start : ends.max(initial=0)], ends - start)[rows[inside] - low]
        return texts


def arrays_in(blob: Blob) -> dict[str, StoredArray]:
    """The blob's arrays, from its checked header alone. The safetensors library would map or read the whole file."""
    try:
        length = int.from_bytes(blob.read(0, min(8, blob.size)).tobytes(), "little")
        if length > min(blob.size - 8, _LONGEST_HEADER):
            raise ValueError("it has no header")
        entries = json.loads(blob.read(8, length).tobytes()).items()
        return {name: _array(blob, 8 + length, **entry) for name, entry in entries if name != "__metadata__"}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{blob.name} is not a usable safetensors file: {first_line(error)}") from None


def _array(blob: Blob, base: int, dtype: str, shape: list[int], data_offsets: list[int]) -> StoredArray:
    element, (start, stop) = getattr(torch, _DTYPES[dtype]), data_offsets
    if len(shape) > _MOST_AXES or not all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, stop)):
        raise ValueError("a shape or an offset is out of range")
    end = start + math.prod(shape) * element.itemsize
    if math.prod(filter(None, shape)) >= 2**59 or not end == stop <= blob.size - base:
        raise ValueError("a tensor's shape does not match its bytes")
    return StoredArray(blob, base + start, tuple(shape), element)


def rows_in(blob: Blob, image: ImagePreparation) -> Rows:
    stored: dict[str, Any] = arrays_in(blob)
    # Positions are checked whole, and then let go.
    checked = {key: np.asarray(x) for key, x in stored.items() if key.startswith(("positions/", "shape/"))}
    rows = blobs.unpack(stored | checked, image)
    inputs, raw = dict(rows.inputs), dict(rows.raw)
    for name, column in inputs.items():
        if isinstance(column, Sparse):
            inputs[name] = _StoredSparse(stored[f"positions/{name}"], column.values, column.shape)
    for name, column in raw.items():
        if isinstance(column, Texts):
            raw[name] = _StoredTexts(column.data, replace(stored[f"ends/{name}"], shape=column.shape))
    return replace(rows, inputs=inputs, raw=raw)


class StoredTensors(UserDict[str, Any]):
    """Holds StoredArrays and reads a tensor each time it is asked for, so that not all are on the host at once."""

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.data[name].tensor()
