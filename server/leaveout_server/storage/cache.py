"""The cache: Redis, and a folder on local disk for what Redis cannot take. Every fault is just a miss.

One thread makes all changes, in the order in which they were asked for. So a lease is released only after what was
computed under it has been written, and no write can overtake a deletion.
"""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from leaveout_server.storage.disk_cache import DiskCache, prefix_in
from leaveout_server.storage.redis_cache import RedisCache

_UPKEEP_SECONDS = 1.0
_RETRY_SECONDS = 60.0  # after Redis has refused a value that was on its way back from the disk

_NO_REDIS = "there is no Redis, so the cache is on this server's disk; install redis-server, or give a Redis URL"
_OVERFLOW = "part of the cache is on this server's disk, as Redis had no room for it or was away"
_NO_ROOM = "the disk has no room for part of the cache, which is computed again when needed; raise --cache-size"

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass
class _Version:
    """Where this process has put or found one version's values, by name, with their sizes."""

    shared: dict[str, int] = field(default_factory=dict)
    shared_bytes: int = 0
    local: dict[str, int] = field(default_factory=dict)
    evicted: set[str] = field(default_factory=set)  # Redis has lost these once, so they get a copy on disk too
    notes: set[str] = field(default_factory=set)  # that have been logged

    def forget(self, name: str) -> None:
        self.shared_bytes -= self.shared.pop(name, 0)
        self.local.pop(name, None)

    def place(self, name: str, size: int, shared: bool) -> None:
        self.forget(name)
        (self.shared if shared else self.local)[name] = size
        self.shared_bytes += size * shared


class Cache:
    def __init__(
        self, redis: RedisCache | None, disk: DiskCache, exists: Callable[[str], bool], ranks: int, queue_bytes: int
    ) -> None:
        """`exists` says whether a prefix's version is still stored, and `ranks` how many processes cache each."""
        self._redis, self._disk, self._exists, self._ranks = redis, disk, exists, ranks
        self._lock = threading.RLock()
        self._versions: defaultdict[str, _Version] = defaultdict(_Version)
        self._pending: dict[str, bytes] = {}
        self._pending_bytes, self._most_pending_bytes = 0, queue_bytes
        self._changes: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._retry_at = 0.0
        self.is_up()  # learns Redis's capacity
        self._writer = threading.Thread(target=self._make_changes, name="leaveout-cache", daemon=True)
        self._writer.start()

    def is_up(self) -> bool:
        return bool(self._redis and self._redis.is_up())

    def tier_of(self, name: str) -> str:
        return "redis" if self._redis and name not in self._disk else "disk"

    def notes(self, prefix: str) -> list[str]:
        """What a user should know about where a version is cached."""
        version = self._versions.get(prefix) or _Version()
        on_disk = version.local or prefix in self._disk.prefixes()
        where = [_NO_REDIS] if not self._redis else [_OVERFLOW] if on_disk else []
        return where + [_NO_ROOM] * (_NO_ROOM in version.notes)

    def get(self, name: str) -> bytes | None:
        data = self._pending.get(name)
        if data is None:
            data = self._disk.get(name)
        if data is not None or not self._redis:
            return data
        data = self._redis.get(name)
        with self._lock:
            if data is not None:
                self._versions[prefix_in(name)].place(name, len(data), shared=True)
            elif self._redis.reachable and (version := self._versions.get(prefix_in(name))) and name in version.shared:
                version.evicted.add(name)
        return data

    def put(self, name: str, data: bytes) -> bool:
        """Queues the value, which can be read at once. Never waits: returns False if too much is queued."""
        with self._lock:
            if self._pending and self._pending_bytes + len(data) > self._most_pending_bytes:
                return False
            self._cancel(name)
            self._pending[name] = data
            self._pending_bytes += len(data)
            version = self._versions[prefix_in(name)]
            version.forget(name)  # so that an earlier value does not count against the new one
            version.place(name, len(data), self._fits_redis(version, len(data)))
        self._later(lambda: self._write(name))
        return True

    def drop(self, prefix: str, keep: Collection[str] = ()) -> Future[bool]:
        """Removes a version's values but for `keep`, without waiting. The result says whether Redis's have gone too."""
        self._forget(prefix, keep)
        return self._later(lambda: self._remove(prefix, keep))

    def is_leased(self, name: str) -> bool:
        return bool(self._redis and self._redis.is_leased(name))

    def lease(self, name: str) -> Callable[[], object] | None:
        """As `RedisCache.lease`. Releasing it does not wait, and takes effect after the writes before it."""
        release = self._redis.lease(name) if self._redis else lambda: None
        return None if release is None else lambda: self._later(release)

    def close(self) -> None:
        """Finishes the writes to Redis first."""
        with self._lock:
            for name in [name for version in self._versions.values() for name in version.local]:
                self._cancel(name)
        self._changes.put(None)
        self._writer.join()
        self._disk.close()
        if self._redis:
            self._redis.close()

    def _fits_redis(self, version: _Version, size: int) -> bool:
        """Whether the version still fits. A Redis that evicts takes more, but would drop an index's first chunks."""
        redis = self._redis
        return bool(redis and redis.reachable and version.shared_bytes + size <= redis.capacity / self._ranks)

    def _cancel(self, name: str) -> None:
        self._pending_bytes -= len(self._pending.pop(name, b""))

    def _forget(self, prefix: str, keep: Collection[str]) -> None:
        with self._lock:
            version = self._versions[prefix]
            for name in {*version.shared, *version.local}.difference(keep):
                self._cancel(name)
                version.forget(name)
            if not keep:
                del self._versions[prefix]

    def _later(self, change: Callable[[], T]) -> Future[T]:
        done = Future[T]()
        self._changes.put((change, done))
        return done

    # The rest runs on the writer's thread.

    def _make_changes(self) -> None:
        upkeep_at = time.monotonic() + _UPKEEP_SECONDS
        while True:
            try:
                queued = self._changes.get(timeout=max(0, upkeep_at - time.monotonic()))
            except queue.Empty:
                queued, upkeep_at = (self._upkeep, Future()), time.monotonic() + _UPKEEP_SECONDS
            if queued is None:
                return
            change, done = queued
            try:
                done.set_result(change())
            except Exception as error:
                log.exception("a change to the cache failed")
                done.set_exception(error)

    def _write(self, name: str) -> None:
        prefix = prefix_in(name)
        with self._lock:
            if (data := self._pending.get(name)) is None:
                return
            version = self._versions[prefix]
            for_redis, shared = name in version.shared, False
        try:
            shared = bool(for_redis and self._redis and self._redis.put(name, data))
            if shared and name not in version.evicted:
                self._disk.remove(name)
            elif not self._disk.put(name, data):
                self._log_once(prefix, version, _NO_ROOM)
            elif self._redis:
                self._log_once(prefix, version, _OVERFLOW)
        finally:
            with self._lock:
                if self._pending.get(name) is data:
                    version.place(name, len(data), shared)
                    self._cancel(name)
        self._follow_deletion(prefix)

    def _log_once(self, prefix: str, version: _Version, note: str) -> None:
        if note not in version.notes:
            version.notes.add(note)
            log.warning(note, extra={"fields": dict(zip(("name", "version"), prefix.split(":"), strict=False))})

    def _remove(self, prefix: str, keep: Collection[str]) -> bool:
        self._disk.drop(prefix, keep)
        return not self._redis or self._redis.drop(prefix, keep)

    def _follow_deletion(self, prefix: str) -> None:
        """Drops a deleted version's values. A deleter clears the store before Redis, so no late write is missed."""
        if not self._exists(prefix):
            self._forget(prefix, ())
            self._remove(prefix, ())

    def _upkeep(self) -> None:
        for prefix in self._disk.prefixes():
            self._follow_deletion(prefix)
        with self._lock:
            overflowing = {prefix: version for prefix, version in self._versions.items() if version.local}
        if overflowing and time.monotonic() >= self._retry_at and self.is_up():
            for prefix, version in overflowing.items():
                self._move_to_redis(version)
                self._follow_deletion(prefix)

    def _move_to_redis(self, version: _Version) -> None:
        """Shares what the disk took while Redis was away or full, as long as nothing else waits."""
        for name, size in version.local.copy().items():
            if not (self._redis and self._changes.empty() and self._fits_redis(version, size)):
                return
            data = self._disk.get(name)
            if data is not None and not self._redis.put(name, data):
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                return
            with self._lock:
                if name in version.local and name not in self._pending:
                    version.forget(name) if data is None else version.place(name, size, shared=True)
            self._disk.remove(name)
