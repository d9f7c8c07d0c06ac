"""The shared part of the cache. It holds only what can be computed again, so every fault is just a miss.

A value is stored in chunks under its own checksum, and its manifest is written last.
"""

import json
import logging
import math
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

import redis
import xxhash
from redis.backoff import NoBackoff
from redis.exceptions import ClusterError, RedisClusterException
from redis.retry import Retry

from leaveout.wire.errors import InvalidArgument

# Raise this whenever the meaning or layout of anything cached changes.
FORMAT = 4
LEASE_SECONDS = 10.0
_CHUNK_BYTES = 2 * 2**20
_CHUNKS_AT_ONCE = 16
_BACKOFF_SECONDS = 5.0
# Redis's volatile-* policies evict only keys that expire.
_EXPIRY_SECONDS = 365 * 24 * 3600
# Redis's allocator and buffers take the rest of its memory.
_USABLE_SHARE = 0.7
_UNREACHABLE = (redis.ConnectionError, redis.TimeoutError, RedisClusterException, ClusterError)

T = TypeVar("T")
log = logging.getLogger(__name__)


def _key(name: str) -> str:
    return f"leaveout:{FORMAT}:{name}"


class RedisCache:
    def __init__(self, url: str, on_fault: Callable[[str], None], password: str | None = None) -> None:
        self._url, self._on_fault = url, on_fault
        self._options: dict[str, Any] = {"socket_connect_timeout": 1, "socket_timeout": 5, "password": password}
        try:
            self._node = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 1), **self._options)
            self._node.connection_pool.connection_class(**self._node.connection_pool.connection_kwargs)
        except (TypeError, ValueError, redis.RedisError):
            raise InvalidArgument("the Redis URL must look like redis://host:6379/0, rediss://… or unix://…") from None
        self._connected: Any = None
        self._retry_at, self._lock = 0.0, threading.Lock()
        self.reachable = True  # at the last attempt
        self.capacity = math.inf  # in bytes of values, if Redis has a limit and tells it

    def _redis(self) -> Any:
        """The node itself, or the Cluster that it belongs to."""
        with self._lock:
            if self._connected is None:
                try:
                    self._node.execute_command("CLUSTER SLOTS")
                except redis.ResponseError:
                    client = self._node
                else:
                    cluster: Any = redis.RedisCluster
                    client = cluster.from_url(self._url, retry=Retry(NoBackoff(), 2), **self._options)
                self.capacity = _capacity(client)
                self._connected = client
            return self._connected

    def _attempt(self, action: Callable[[Any], T]) -> T | None:
        if time.monotonic() < self._retry_at:
            return None
        try:
            client = self._redis()
            self.reachable = True
            return action(client)
        except redis.exceptions.MovedError as error:
            self._back_off("refused", error, "this Redis is a Cluster, so its user needs the right to CLUSTER SLOTS")
        except redis.AuthenticationError as error:
            self._back_off("refused", error, "Redis has refused the password")
        except _UNREACHABLE as error:
            self._back_off("unreachable", error, "Redis is away")
        except redis.RedisError as error:
            self._fault("refused", error, "Redis has refused a command")
        return None

    def _back_off(self, kind: str, error: Exception, message: str) -> None:
        """Leaves Redis alone for a while. Waiting out a timeout for every chunk would stall the build."""
        self._retry_at, self.reachable = time.monotonic() + _BACKOFF_SECONDS, False
        self._fault(kind, error, message)

    def _fault(self, kind: str, error: Exception, message: str) -> None:
        log.warning(message, extra={"fields": {"fault": kind, "error": type(error).__name__}})
        self._on_fault(kind)

    def is_up(self) -> bool:
        """Pings Redis, and reads its capacity again, as it may have been resized."""

        def ask(client: Any) -> bool:
            self.capacity = _capacity(client)
            return bool(client.ping())

        return bool(self._attempt(ask))

    def get(self, name: str) -> bytes | None:
        return self._attempt(lambda client: self._get(client, _key(name)))

    def _get(self, client: Any, key: str) -> bytes | None:
        manifest = client.get(key)
        if manifest is None:
            return None
        try:
            checksum, count = json.loads(manifest)
            chunks = []
            for start in range(0, count, _CHUNKS_AT_ONCE):
                pipeline = client.pipeline(transaction=False)
                for number in range(start, min(count, start + _CHUNKS_AT_ONCE)):
                    pipeline.get(f"{key}#{checksum}:{number}")
                chunks += pipeline.execute()
                if chunks[-1] is None:
                    break
            data = b"".join(chunks)
            if xxhash.xxh3_128_hexdigest(data) != checksum:
                raise ValueError("checksum")
        except (TypeError, ValueError) as error:
            self._fault("incomplete", error, "Redis has lost part of a value")
            return None
        return data

    def put(self, name: str, data: bytes) -> bool:
        """Says whether Redis took the value."""
        return bool(self._attempt(lambda client: _put(client, _key(name), data)))

    def drop(self, prefix: str, keep: Collection[str] = ()) -> bool:
        """Removes every value whose name starts with `prefix`, except those named in `keep`. Says whether it could."""

        def sweep(client: Any) -> bool:
            kept = {_key(name).encode() for name in keep}
            for key in client.scan_iter(match=f"leaveout:*:{prefix}*", count=2000):
                if key.partition(b"#")[0] not in kept and key.split(b":", 2)[2].startswith(prefix.encode()):
                    client.unlink(key)
            return True

        return bool(self._attempt(sweep))

    def is_leased(self, name: str) -> bool:
        return bool(self._attempt(lambda client: client.exists(f"leaveout-lease:{name}")))

    def lease(self, name: str) -> Callable[[], None] | None:
        """Takes the right to compute something, and returns a function that releases it; or None if another holds it.

        It lapses if this process dies or hangs. Without Redis nothing can be shared, so everyone has the right.
        """

        def take(client: Any) -> Any:
            lock = client.lock(f"leaveout-lease:{name}", LEASE_SECONDS, thread_local=False)
            return lock.acquire(blocking=False) and lock

        if not (lock := self._attempt(take)):
            return None if lock is False else lambda: None
        returned = threading.Event()

        def hold() -> None:
            # A lease that was flushed or evicted is taken again; at worst two replicas do the same work.
            while not returned.wait(LEASE_SECONDS / 4):
                self._attempt(lambda _: lock.reacquire() if lock.owned() else lock.acquire(blocking=False))
            self._attempt(lambda _: lock.owned() and lock.release())  # unless it has lapsed

        holder = threading.Thread(target=hold, name="leaveout-lease", daemon=True)
        holder.start()

        def release() -> None:
            returned.set()
            holder.join()

        return release

    def close(self) -> None:
        for client in filter(None, (self._connected, self._node)):
            client.close()


def _capacity(client: Any) -> float:
    try:
        clustered = isinstance(client, redis.RedisCluster)
        nodes = map(client.get_redis_connection, client.get_primaries()) if clustered else [client]
        reports = [node.info("memory") for node in nodes]
    except redis.ResponseError:  # the user may not ask
        return math.inf
    free = ((report.get("maxmemory") or math.inf) - report.get("used_memory_startup", 0) for report in reports)
    return _USABLE_SHARE * len(reports) * min(free)


def _put(client: Any, key: str, data: bytes) -> bool:
    checksum, view = xxhash.xxh3_128_hexdigest(data), memoryview(data)
    starts = range(0, len(data), _CHUNK_BYTES)
    manifest, earlier = json.dumps([checksum, len(starts)]).encode(), client.get(key)
    try:
        for number, start in enumerate(starts):
            client.set(f"{key}#{checksum}:{number}", view[start : start + _CHUNK_BYTES], ex=_EXPIRY_SECONDS)
        client.set(key, manifest, ex=_EXPIRY_SECONDS)
    except redis.exceptions.OutOfMemoryError:
        _unlink_chunks(client, key, manifest)
        raise
    if earlier not in (None, manifest):
        _unlink_chunks(client, key, earlier)
    return True


def _unlink_chunks(client: Any, key: str, manifest: bytes) -> None:
    with suppress(TypeError, ValueError):  # a damaged manifest
        checksum, count = json.loads(manifest)
        for number in range(count):
            client.unlink(f"{key}#{checksum}:{number}")
