"""The Redis cache. It holds only what can be computed again, so every fault is just a miss.

A value is stored in chunks under its own checksum, and its manifest is written last.
"""

import json
import logging
import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import redis
import xxhash
from redis.backoff import NoBackoff
from redis.retry import Retry

from leaveout.errors import InvalidArgument

# Raise this whenever the meaning or layout of anything cached changes.
FORMAT = 2
_CHUNK_BYTES = 2 * 2**20
_CHUNKS_AT_ONCE = 16
_REST_SECONDS = 5.0

T = TypeVar("T")
log = logging.getLogger(__name__)


def _key(name: str) -> str:
    return f"leaveout:{FORMAT}:{name}"


class Cache:
    def __init__(self, url: str, on_fault: Callable[[str], None]) -> None:
        try:
            self._redis: Any = redis.Redis.from_url(
                url, socket_connect_timeout=1, socket_timeout=10, retry=Retry(NoBackoff(), 1)
            )
        except ValueError:
            raise InvalidArgument("the Redis URL must look like redis://host:6379/0, rediss://… or unix://…") from None
        self._on_fault = on_fault
        self._resting_until = 0.0

    def _attempt(self, action: Callable[[], T]) -> T | None:
        if time.monotonic() < self._resting_until:
            return None
        try:
            return action()
        except (redis.ConnectionError, redis.TimeoutError) as error:
            # Waiting out a timeout for every chunk would stall the build.
            self._resting_until = time.monotonic() + _REST_SECONDS
            self._fault("unreachable", error)
        except redis.RedisError as error:
            self._fault("refused", error)
        return None

    def _fault(self, kind: str, error: Exception) -> None:
        log.warning("Redis is %s (%s); computing without it", kind, type(error).__name__)
        self._on_fault(kind)

    def get(self, name: str) -> bytes | None:
        return self._attempt(lambda: self._get(_key(name)))

    def _get(self, key: str) -> bytes | None:
        manifest = self._redis.get(key)
        if manifest is None:
            return None
        try:
            checksum, count = json.loads(manifest)
            chunks = []
            for start in range(0, count, _CHUNKS_AT_ONCE):
                pipeline = self._redis.pipeline(transaction=False)
                for number in range(start, min(count, start + _CHUNKS_AT_ONCE)):
                    pipeline.get(f"{key}#{checksum}:{number}")
                chunks += pipeline.execute()
                if chunks[-1] is None:
                    break
            data = b"".join(chunks)
            if xxhash.xxh3_128_hexdigest(data) != checksum:
                raise ValueError("checksum")
        except (TypeError, ValueError) as error:
            self._fault("incomplete", error)
            return None
        return data

    def put(self, name: str, data: bytes) -> None:
        self._attempt(lambda: self._put(_key(name), data))

    def _put(self, key: str, data: bytes) -> None:
        checksum, view = xxhash.xxh3_128_hexdigest(data), memoryview(data)
        starts = range(0, len(data), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self._redis.set(f"{key}#{checksum}:{number}", view[start : start + _CHUNK_BYTES])
        self._redis.set(key, json.dumps([checksum, len(starts)]))

    def drop(self, prefix: str, keep: Collection[str] = ()) -> None:
        """Removes every value whose name starts with `prefix`, except those named in `keep`."""

        def sweep() -> None:
            kept = {_key(name).encode() for name in keep}
            for key in self._redis.scan_iter(match=f"leaveout:*:{prefix}*", count=2000):
                if key.partition(b"#")[0] not in kept and key.split(b":", 2)[2].startswith(prefix.encode()):
                    self._redis.unlink(key)

        self._attempt(sweep)

    def close(self) -> None:
        self._redis.close()
