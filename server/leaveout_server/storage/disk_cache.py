"""The local part of the cache: a folder that only this process uses, and that goes when the process does."""

import fcntl
import itertools
import logging
import os
import shutil
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from leaveout.wire.errors import InvalidArgument
from leaveout_server.storage.embedded import Watchdog

_FOLDER_PREFIX = "leaveout-cache-"

log = logging.getLogger(__name__)


class _File(NamedTuple):
    path: Path
    size: int
    checksum: int


def prefix_in(name: str) -> str:
    """A value's name is MODEL:VERSION:PART, and the values of one version share a prefix."""
    return "".join(f"{word}:" for word in name.split(":", 2)[:-1])


class DiskCache:
    """One thread writes and drops, and any may read. By default it takes up to half of the disk's free space."""

    def __init__(self, parent: Path | None = None, most_bytes: int | None = None) -> None:
        self.parent = _default_parent() if parent is None else _checked(parent)
        self._most_bytes, self.bytes = most_bytes, 0
        self._versions: OrderedDict[str, dict[str, _File]] = OrderedDict()  # least recently used first
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._folder: Path | None = None
        self._held = ExitStack()
        _remove_abandoned(self.parent)

    def prefixes(self) -> list[str]:
        with self._lock:
            return list(self._versions)

    def __contains__(self, name: str) -> bool:
        return name in self._versions.get(prefix_in(name), ())

    def get(self, name: str) -> bytes | None:
        with self._lock:
            if (file := self._versions.get(prefix_in(name), {}).get(name)) is None:
                return None
            self._versions.move_to_end(prefix_in(name))
        with suppress(OSError):
            data = file.path.read_bytes()
            if xxhash.xxh3_128_intdigest(data) == file.checksum:
                return data
        return None

    def put(self, name: str, data: bytes) -> bool:
        """Says whether there was room.

        Only other versions give way: a scan that evicted its own index would lose each chunk just before its turn.
        """
        self.remove(name)
        prefix, path = prefix_in(name), None
        try:
            limit = self._most_bytes or (shutil.disk_usage(self.parent).free + self.bytes) // 2
            if self.bytes + len(data) > limit:
                if sum(file.size for file in self._versions.get(prefix, {}).values()) + len(data) > limit:
                    return False
                while self.bytes + len(data) > limit:
                    self.drop(next(other for other in self.prefixes() if other != prefix))
            path = self._own_folder() / str(next(self._numbers))
            path.write_bytes(data)
        except OSError as error:
            log.warning("the cache's folder cannot be written", extra={"fields": {"error": error.strerror}})
            if path:
                _unlink(path)
            return False
        file = _File(path, len(data), xxhash.xxh3_128_intdigest(data))
        with self._lock:
            self._versions.setdefault(prefix, {})[name] = file
            self._versions.move_to_end(prefix)
            self.bytes += file.size
        return True

    def remove(self, name: str) -> None:
        with self._lock:
            files = self._versions.get(prefix_in(name), {})
            if (file := files.pop(name, None)) is None:
                return
            if not files:
                del self._versions[prefix_in(name)]
            self.bytes -= file.size
        _unlink(file.path)

    def drop(self, prefix: str, keep: Collection[str] = ()) -> None:
        for name in self._versions.get(prefix, {}).keys() - keep:
            self.remove(name)

    def _own_folder(self) -> Path:
        if self._folder is None or not self._folder.exists():
            self._held.close()
            folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=self.parent))
            _lock(folder, self._held, fcntl.LOCK_EX)
            self._held.callback(Watchdog(folder).close)
            self._folder = folder
        return self._folder

    def close(self) -> None:
        self._held.close()


def _default_parent() -> Path:
    """TMPDIR if it is set, or else /var/tmp, as /tmp is often in memory."""
    on_disk = not os.environ.get("TMPDIR") and os.access("/var/tmp", os.W_OK | os.X_OK)
    return Path("/var/tmp" if on_disk else tempfile.gettempdir())


def _checked(parent: Path) -> Path:
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        raise InvalidArgument(f"cannot write in {parent}: {error.strerror}; choose another --cache-dir") from None
    return parent.absolute()


def _lock(folder: Path, stack: ExitStack, mode: int) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    stack.callback(os.close, descriptor)
    fcntl.flock(descriptor, mode)


def _remove_abandoned(parent: Path) -> None:
    """Removes unlocked folders with files, which a killed container leaves. One in use is locked before it has any."""
    for folder in parent.glob(f"{_FOLDER_PREFIX}*"):
        with suppress(OSError), ExitStack() as stack:
            _lock(folder, stack, fcntl.LOCK_EX | fcntl.LOCK_NB)
            names = os.listdir(folder)
            if folder.stat().st_uid == os.geteuid() and names and all(map(str.isdigit, names)):
                shutil.rmtree(folder)


def _unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
