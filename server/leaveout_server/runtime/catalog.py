"""The registered models: which version a name means, which are being built, and which are on the device."""

import copy
import gc
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict
from typing import TypeGuard

from leaveout.v1.data_pb2 import ModelRef
from leaveout.v1.model_service_pb2 import STATE_BUILDING, STATE_READY, ModelInfo
from leaveout.wire.errors import (
    Aborted,
    Cancelled,
    DataLoss,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unavailable,
    listing,
)
from leaveout_server.distributed.leader import Leader
from leaveout_server.runtime.build import Builder, Served
from leaveout_server.runtime.checkpoints import CacheCheckpoints, prefix_of
from leaveout_server.runtime.contents import Contents
from leaveout_server.runtime.device import Device
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.runtime.scheduler import BUILD_PATIENCE_SECONDS, Job, compute_thread
from leaveout_server.storage.cache import Cache
from leaveout_server.storage.store import Key, Store, Upload

_POLL_SECONDS = 0.1
_REMEMBERED_REFUSALS = 256

Progress = tuple[str, int, int]
log = logging.getLogger(__name__)


def _is_refusal(error: Exception) -> TypeGuard[Error]:
    """Whether the version is at fault. Passing the budget is; memory that just ran out may be there next time."""
    return isinstance(error, InvalidArgument) or (isinstance(error, ResourceExhausted) and "--memory" in str(error))


class Catalog:
    def __init__(
        self,
        store: Store,
        cache: Cache,
        device: Device,
        metrics: Metrics,
        keep_versions: int | None,
        leader: Leader | None,
    ) -> None:
        self._keep_versions = keep_versions
        self.store, self._cache, self.device, self._metrics = store, cache, device, metrics
        self._compute = compute_thread()
        self._builder = Builder(device, metrics, self._make_room, leader)
        self._helpers = ThreadPoolExecutor(4, "leaveout-io")
        self._lock = threading.Lock()
        self._loaded: OrderedDict[Key, tuple[Served, int]] = OrderedDict()  # least recently used first
        self._loading: dict[Key, Job[Served]] = {}
        self._refused: OrderedDict[Key, Error] = OrderedDict()
        self._cached: set[Key] = set()  # what this replica has used in its Redis, which may be its own
        self._failed: set[Key] = set()  # not to be taken up again unasked
        self._closed = False
        self._hits, self._misses = (metrics.lookups.labels("device", result) for result in ("hit", "miss"))
        metrics.loaded_models.set_function(lambda: len(self._loaded))
        metrics.device_memory.labels("models").set_function(self._held_bytes)
        metrics.device_memory.labels("budget").set(device.budget)
        self.measure()

    def measure(self) -> None:
        disk = self.store.disk()
        self._metrics.store_bytes.labels("free").set(disk.free)
        self._metrics.store_bytes.labels("total").set(disk.total)
        self._metrics.redis_up.set(self._cache.is_up())

    def register(self, name: str, upload: Upload, wanted: Callable[[], bool]) -> ModelInfo:
        key = self.store.key_for(name, upload.spec)
        contents, info = Contents(upload.spec, lambda digest: self.store.blob(digest, upload)), None
        with suppress(DataLoss):  # which the commit repairs
            info = self.store.ready_info(key)
        if info is None:
            contents.check()
            info = contents.describe(key)
        if not wanted():
            raise Cancelled("the upload was cancelled")
        self.store.commit(key, upload)
        self._failed.discard(key)
        with self._lock:
            self._refused.pop(key, None)
        self._load(key, BUILD_PATIENCE_SECONDS, uploaded=True)
        return self._with_cache_notes(key, info)

    def unfinished(self) -> set[Key]:
        return {key for key in self.store.all_versions() if self._state(key) == STATE_BUILDING} - self._failed

    def _state(self, key: Key) -> int | None:
        """None if it cannot be read."""
        with suppress(DataLoss, Unavailable):
            return STATE_READY if self.store.ready_info(key) else STATE_BUILDING
        return None

    def resume_builds(self, keys: Iterable[Key]) -> None:
        """Takes up the builds that no live process is at."""
        for key in keys:
            if key not in self._loading and not self._cache.is_leased(prefix_of(key)):
                self._load(key, BUILD_PATIENCE_SECONDS)

    def resolve(self, ref: ModelRef, ready: bool = True) -> Key:
        if ref.version:
            return Key(ref.name, ref.version)
        versions = self._versions(ref.name)
        key = next((key for key in reversed(versions) if not ready or self.store.ready_info(key)), None)
        if key is None:
            raise FailedPrecondition(f"no version of {ref.name!r} is ready yet; wait for its build")
        return key

    def _versions(self, name: str) -> list[Key]:
        versions = self.store.versions(name)
        if not versions:
            raise NotFound(f"there is no model {name!r}; register it, or use one of: {listing(self.store.names())}")
        return versions

    def _contents(self, key: Key) -> Contents:
        try:
            return Contents(self.store.spec(key), self.store.blob)
        except (NotFound, Aborted):
            if self.store.has(key):
                raise
            raise copy.copy(self._refused.get(key)) or self.store.not_found(key) from None

    def contents(self, key: Key) -> Contents:
        entry = self._loaded.get(key)
        return entry[0].contents if entry and self.store.has(key) else self._contents(key)

    def info(self, key: Key) -> ModelInfo:
        return self._with_cache_notes(key, self.store.ready_info(key) or self._contents(key).describe(key))

    def _with_cache_notes(self, key: Key, info: ModelInfo) -> ModelInfo:
        """They differ between replicas, so they are never stored."""
        info.notes.extend(self._cache.notes(prefix_of(key)))
        return info

    def infos(self) -> Iterator[ModelInfo]:
        for key in self.store.all_versions():
            try:
                yield self.info(key)
            except Error as error:
                if self.store.has(key):
                    log.warning("a version cannot be listed", extra={"fields": asdict(key) | {"code": error.code}})

    def served(self, ref: ModelRef, wanted: Callable[[], bool]) -> Served:
        """The version on the device. Waits for it to be loaded or built."""
        while True:
            key = self.resolve(ref)
            try:
                return self._served(key, wanted)
            except NotFound:
                if ref.version or self.resolve(ref) == key:  # otherwise a newer version has just replaced it
                    raise

    def _served(self, key: Key, wanted: Callable[[], bool]) -> Served:
        with self._lock:
            entry = self._loaded.get(key)
            if entry and self.store.has(key):
                self._loaded.move_to_end(key)
                self._hits.inc()
                return entry[0]
            self._loaded.pop(key, None)  # another replica deleted it
        ready = self.store.ready_info(key)
        self._misses.inc()
        job = self._load(key, 0.0 if ready else BUILD_PATIENCE_SECONDS)
        while not wait([job.future], _POLL_SECONDS).done:
            if not wanted():
                raise Unavailable("the model is still loading")
        return job.future.result()

    def watch(self, key: Key) -> Iterator[Progress]:
        """Yields a build's progress ten times a second, until the version is on the device."""
        job = self._load(key, BUILD_PATIENCE_SECONDS)
        while not wait([job.future], _POLL_SECONDS).done:
            yield job.progress
        job.future.result()

    def _load(self, key: Key, patience: float, uploaded: bool = False) -> Job[Served]:
        with self._lock:
            if key not in self._loading:
                job = self._compute.submit(lambda: self._build(key, uploaded), lambda: True, patience)
                self._loading[key] = job
            return self._loading[key]

    def _build(self, key: Key, uploaded: bool) -> Served:
        """Runs on the compute thread."""
        try:
            with self._lock:
                entry, job = self._loaded.get(key), self._loading[key]
            job.wanted = lambda: self._still_wanted(key)
            first = self.store.ready_info(key) is None
            served = entry[0] if entry and not first else self._build_anew(key, first and uploaded)
            if self._keep_versions and (first or uploaded):
                self._compute.wait(self._helpers.submit(self._prune, key.name))
            return served
        finally:
            with self._lock:
                del self._loading[key]

    def _still_wanted(self, key: Key) -> bool:
        if self._closed:
            raise Unavailable("the server is shutting down; the build will be resumed")
        if not self.store.has(key):
            raise self.store.not_found(key)
        return True

    def _build_anew(self, key: Key, on_trial: bool) -> Served:
        contents = self._compute.wait(self._helpers.submit(self._contents, key))
        checkpoints = CacheCheckpoints(self._cache, key, self.device.torch, self._helpers, self._metrics)
        self._cached.add(key)
        try:
            with checkpoints.building():
                served = self._builder.build(key, contents, checkpoints, self.store.ready_info(key))
                if checkpoints.computed:
                    self._metrics.builds.inc()
                    checkpoints.tidy()
                if served.info != self.store.ready_info(key):
                    self._compute.wait(self._helpers.submit(self._mark_ready, key, served.info))
        except Exception as error:
            self._compute.wait(self._helpers.submit(self._clean_up, key, on_trial, error))
            raise
        size = served.engine.bytes
        self._make_room(size)
        with self._lock:
            self._loaded[key] = served, size
        log.info("built" if checkpoints.computed else "loaded", extra={"fields": asdict(key)})
        return served

    def _mark_ready(self, key: Key, info: ModelInfo) -> None:
        try:
            self.store.mark_ready(key, info)
        except OSError:  # a full disk must not stop a version that was ready from being served
            if self.store.ready_info(key) is None:
                raise

    def _prune(self, name: str) -> None:
        """Versions that are still building, or cannot be read, neither count nor go."""
        ready = [key for key in self.store.versions(name) if self._state(key) == STATE_READY]
        for key in ready[: -(self._keep_versions or len(ready))]:
            with suppress(NotFound):  # another replica was quicker
                self._delete([key])
                log.info("pruned", extra={"fields": asdict(key)})

    def _clean_up(self, key: Key, on_trial: bool, error: Exception) -> None:
        if not isinstance(error, NotFound | Aborted | Unavailable):
            self._metrics.failed_builds.inc()
            self._failed.add(key)
            log.warning("a build failed", extra={"fields": asdict(key) | {"error": type(error).__name__}})
        # A new version that cannot be built is an upload that failed. One taken up after a restart is kept,
        # as the fault may be this server's smaller budget.
        if on_trial and _is_refusal(error):
            with self._lock:
                self._refused[key] = copy.copy(error)  # without its traceback, which holds the model
                while len(self._refused) > _REMEMBERED_REFUSALS:
                    self._refused.popitem(last=False)
            with suppress(NotFound):
                self.store.delete([key])
        if not self.store.has(key):
            self._purge(key)

    def _held_bytes(self) -> int:
        return sum(size for _, size in list(self._loaded.values()))

    def _make_room(self, needed: int) -> None:
        with self._lock:
            while self._loaded and self._held_bytes() + needed + self.device.working_bytes(needed) > self.device.budget:
                self._loaded.popitem(last=False)

    def delete(self, name: str, version: str, all_versions: bool) -> list[Key]:
        if bool(version) == all_versions:
            raise InvalidArgument("name either the version to delete, or all_versions")
        keys = self._versions(name) if all_versions else [Key(name, version)]
        self._delete(keys)
        return keys

    def _delete(self, keys: list[Key]) -> None:
        self.store.delete(keys)
        for key in keys:
            self._purge(key)

    def _purge(self, key: Key) -> None:
        """If Redis is down, the store keeps a note, and `follow_deletions` tries again."""
        with self._lock:
            held = self._loaded.pop(key, None) is not None
        if held:
            gc.collect()  # an index refers to itself
        self._failed.discard(key)
        if self._cache.drop(prefix_of(key)):
            self._cached.discard(key)
            self.store.forget(key)

    def follow_deletions(self) -> None:
        for key in {*self._cached.copy(), *self._loaded.copy(), *self.store.deleted()}:
            if not self.store.has(key):
                self._purge(key)

    def close(self) -> None:
        self._closed = True
        with self._lock:
            jobs = list(self._loading.values())
        wait([job.future for job in jobs])
        self._helpers.shutdown()
        self._loaded.clear()
