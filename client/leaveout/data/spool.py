"""Rows that arrive in pieces, kept in a temporary file so that memory does not grow with them."""

import bisect
import itertools
import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from leaveout.display.progress import progress_bar
from leaveout.wire.columns import Column, Pixels, Sparse, Texts
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.rows import CHAT, IGNORED, MASK, Rows


@dataclass(frozen=True)
class Written:
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class SpoolFile:
    """A temporary file of arrays. It has no name, so nothing is left behind and nobody else can read it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, array: np.ndarray) -> Written:
        written = Written(self._file.tell(), array.shape, array.dtype)
        self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self._file.flush()
        return written

    def read(self, written: Written, start: int = 0, stop: int | None = None) -> np.ndarray:
        row_bytes = written.dtype.itemsize * math.prod(written.shape[1:])
        count = (written.shape[0] if stop is None else stop) - start
        data = os.pread(self._file.fileno(), count * row_bytes, written.offset + start * row_bytes)
        return np.frombuffer(data, written.dtype).reshape(count, *written.shape[1:])


def _stored(column: Column) -> Column:
    return column.stored if isinstance(column, Pixels) else column


class Spool:
    """A Column made of pieces. With a `filler`, they may differ in their second axis, and are then padded."""

    def __init__(self, file: SpoolFile, first: Column, filler: Any, what: str) -> None:
        self._file, self._first, self._filler, self._what = file, first, filler, what
        self._starts, self._pieces, self._sparse = [0], list[list[Written]](), list[Sparse]()
        self.shape: tuple[int, ...] = (0, *_stored(first).shape[1:])
        self.dtype: np.dtype = _stored(first).dtype

    def whole(self, pad_left: bool = False) -> Column:
        """All the pieces as one column, in the form of the first. Sparse ones stay in memory."""
        self._pad_left = pad_left
        if self._sparse:
            return Sparse.joined(self._sparse)
        return replace(self._first, stored=self) if isinstance(self._first, Pixels) else self

    def __len__(self) -> int:
        return self.shape[0]

    def append(self, column: Column) -> None:
        if isinstance(column, Sparse):
            self._sparse.append(column)
            return
        array, fixed = _stored(column)[:], 1 if self._filler is None else 2
        alike = array.ndim == len(self.shape) and (array.dtype.kind == "O") == (self.dtype.kind == "O")
        if not alike or array.shape[fixed:] != self.shape[fixed:]:
            raise InvalidArgument(
                f"{self._what} is {array.dtype} {list(array.shape[1:])} from training row {len(self)} on, but "
                f"{self.dtype} {list(self.shape[1:])} before; give all rows one shape, or an 'attention_mask'"
            )
        self.shape = (len(self) + len(array), *map(max, self.shape[1:], array.shape[1:]))
        self.dtype = np.result_type(self.dtype, array.dtype)
        texts = Texts.from_strings(array) if array.dtype.kind == "O" else None
        self._pieces.append(list(map(self._file.write, [array] if texts is None else [texts.data, texts.ends])))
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
                place = place[:, place.shape[1] - own.shape[1] :] if self._pad_left else place[:, : own.shape[1]]
            place[...] = own
        return rows


def concatenate(
    pieces: Iterable[Rows], fillers: Mapping[str, int] | None = None, pad_left: bool = False, two_sided: bool = False
) -> Rows:
    """Joins chunks. Labels and ids stay in memory; everything larger goes to a temporary file.

    Narrow chunks are padded on the left with `pad_left`, or if any mask shows padding there. The labels of a
    `two_sided` model never are.
    """
    rest = iter(pieces)
    first, second = next(rest), next(rest, None)
    if second is None:
        return first
    file, masked = SpoolFile(), MASK in first.inputs
    fillers = {**dict.fromkeys(first.inputs if masked else (), 0), **(fillers or {})}
    inputs = {name: Spool(file, x, fillers.get(name), f"the input {name!r}") for name, x in first.inputs.items()}
    raw = {name: Spool(file, x, "" if name == CHAT else None, repr(name)) for name, x in first.raw.items()}
    targets = None if first.targets is None else Spool(file, first.targets, IGNORED if fillers else None, "the target")
    fields, indexes, count = (inputs.keys(), raw.keys(), targets is None), list[Any](), 0
    with progress_bar("reading", 0, unit=" rows") as bar:
        for rows in itertools.chain([first, second], rest):
            if (rows.inputs.keys(), rows.raw.keys(), rows.targets is None) != fields:
                raise InvalidArgument(f"training row {count} has other fields than the rows before it")
            for spools, columns in ((inputs, rows.inputs), (raw, rows.raw)):
                for name, column in columns.items():
                    spools[name].append(column)
            if targets is not None and rows.targets is not None:
                targets.append(rows.targets)
            if masked and len(rows.inputs[MASK].shape) == 2:
                ends = rows.inputs[MASK][:][:, [0, -1]] != 0
                pad_left = pad_left or bool((ends[:, 1] & ~ends[:, 0]).any())
            indexes.append(rows.index)
            count += len(rows)
            bar.update(len(rows))
    labels = None if targets is None else targets.whole(pad_left and not two_sided)
    return replace(
        first,
        inputs={name: spool.whole(pad_left and not name.startswith("decoder_")) for name, spool in inputs.items()},
        raw={name: spool.whole() for name, spool in raw.items()},
        targets=labels[:] if labels is not None and len(labels.shape) == 1 else labels,
        index=None if first.index is None else np.concatenate(indexes),
    )
