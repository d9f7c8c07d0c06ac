"""Reads a blob's bytes, and checks every one of them.

A blob is compared with its SHA-256 once, and that pass notes a checksum of each page for later reads. No file is
mapped or kept open: a mapped file that is cut short, or deleted over NFS, would end the process with SIGBUS.
"""

import errno
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from xxhash import xxh3_64_intdigest

from leaveout.wire.errors import Aborted, DataLoss, Error, Unavailable

PAGE_BYTES = 2**14
_SCAN_BYTES = 64 * PAGE_BYTES
_REMEMBERED_BLOBS = 2**14


def damaged(what: str) -> DataLoss:
    return DataLoss(f"{what} is damaged or missing in the store; register the model again to repair it")


def unreadable(what: str, error: OSError) -> Error:
    if error.errno in (errno.ENOENT, errno.EIO):
        return damaged(what)
    return Unavailable(f"the server cannot read {what} from its store: {error.strerror}")


def _checksums(data: memoryview) -> list[int]:
    return [xxh3_64_intdigest(data[start : start + PAGE_BYTES]) for start in range(0, len(data), PAGE_BYTES)]


@dataclass(frozen=True)
class _File:
    """Equal for as long as the file is not written to or replaced."""

    path: Path = field(compare=False)
    identity: tuple[str, int, int, int]


@functools.lru_cache(_REMEMBERED_BLOBS)
def _verified_checksums(file: _File) -> np.ndarray:
    hasher, checksums = hashlib.sha256(), list[int]()
    with file.path.open("rb") as opened:
        while data := opened.read(_SCAN_BYTES):
            hasher.update(data)
            checksums += _checksums(memoryview(data))
    if hasher.hexdigest() != file.path.name:
        raise damaged(f"the blob {file.path.name}")
    return np.array(checksums, np.uint64)


def is_intact(path: Path) -> bool:
    """Whether the file matches its digest. It is read again, as damage need not change its size or its time."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == path.name
    except OSError:
        return False


class Blob:
    """A file that is named by its digest. `in_use` is asked if the file goes, to tell a loss from a deletion."""

    def __init__(self, path: Path, in_use: Callable[[], bool] = lambda: True) -> None:
        self._path, self._in_use, self.name = path, in_use, f"the blob {path.name}"
        with self._reading():
            status = path.stat()
            self.size = status.st_size
            identity = path.name, status.st_ino, self.size, status.st_mtime_ns
            self._checksums = _verified_checksums(_File(path, identity))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE) and not self._in_use():
                raise Aborted("a version was deleted while this call was reading it; try again") from None
            raise unreadable(self.name, error) from None

    def _pages(self, runs: list[range]) -> np.ndarray:
        """The bytes of these runs of pages, joined."""
        sizes = [min(run.stop * PAGE_BYTES, self.size) - run.start * PAGE_BYTES for run in runs]
        joined = np.empty(sum(sizes), np.uint8)
        with self._reading(), open(self._path, "rb") as file:
            for run, size, end in zip(runs, sizes, itertools.accumulate(sizes), strict=True):
                part = joined.data[end - size : end]
                file.seek(run.start * PAGE_BYTES)
                if file.readinto(part) < size or _checksums(part) != self._checksums[run.start : run.stop].tolist():
                    raise damaged(self.name)
        return joined

    def read(self, start: int, size: int) -> np.ndarray:
        pages = self._pages([range(start // PAGE_BYTES, -(-(start + size) // PAGE_BYTES))])
        return pages[start % PAGE_BYTES :][:size]

    def read_all(self) -> bytes:
        return self.read(0, self.size).tobytes()

    def gather(self, starts: np.ndarray, size: int) -> np.ndarray:
        """`size` bytes from each start, as the rows of a matrix."""
        if not len(starts) * size:
            return np.empty((len(starts), size), np.uint8)
        firsts, lasts = starts // PAGE_BYTES, (starts + size - 1) // PAGE_BYTES
        pages = np.unique(np.minimum(firsts[:, None] + np.arange(size // PAGE_BYTES + 2), lasts[:, None]))
        runs = np.split(pages, np.flatnonzero(np.diff(pages) > 1) + 1)
        joined = self._pages([range(run[0], run[-1] + 1) for run in runs])
        return sliding_window_view(joined, size)[pages.searchsorted(firsts) * PAGE_BYTES + starts % PAGE_BYTES]
