"""Brings versions onto the device: runs one build job for each, and cleans up after those that fail."""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from leaveout.v1.data_pb2 import ModelRef
from leaveout.v1.model_service_pb2 import STATE_BUILDING, ModelInfo
from leaveout.wire.errors import Aborted, Cancelled, DataLoss, InvalidArgument, NotFound, Unavailable
from leaveout_server.passes.errors import OverBudget
from leaveout_server.runtime.build import Served
from leaveout_server.runtime.catalog import Catalog
from leaveout_server.runtime.checkpoints import CacheCheckpoints
from leaveout_server.runtime.contents import Contents
from leaveout_server.runtime.deletion import Deleter
from leaveout_server.runtime.scheduler import BUILD_PATIENCE_SECONDS, Job, compute_thread
from leaveout_server.storage.store import Key
from leaveout_server.storage.upload import Upload

log = logging.getLogger(__name__)


class Loader:
    def __init__(self, catalog: Catalog, keep_versions: int | None) -> None:
        self.catalog, self.deleter, self._builder = catalog, Deleter(catalog, keep_versions), catalog.builder
        self._store, self._loaded, self._metrics = catalog.store, catalog.loaded, catalog.builder.metrics
        self._compute, self._io = compute_thread(), ThreadPoolExecutor(4, "leaveout-io")
        self._lock, self._closed = threading.Lock(), False
        self._jobs: dict[Key, Job[Served]] = {}
        self._failed: set[Key] = set()  # not to be taken up again unasked
        self._hits, self._misses = (self._metrics.lookups.labels("device", result) for result in ("hit", "miss"))

    def register(self, name: str, upload: Upload, wanted: Callable[[], bool]) -> ModelInfo:
        """Checks and stores an upload, and starts its build."""
        key = Key.of(name, upload.spec)
        contents, info = Contents(upload.spec, lambda digest: self._store.blob(digest, upload)), None
        with suppress(DataLoss):  # which the commit repairs
            info = self._store.ready_info(key)
        if info is None:
            contents.check()
            info = contents.describe(key)
        if not wanted():
            raise Cancelled("the upload was cancelled")
        self._store.commit(key, upload)
        self._failed.discard(key)
        self.catalog.note_refusal(key, None)
        self.load(key, uploaded=True)
        return self.catalog.info(key, info)

    def unfinished(self) -> set[Key]:
        """The versions that are not ready, except those whose build has failed here."""
        self._failed -= {key for key in self._failed.copy() if not self._store.has(key)}
        return {key for key in self._store.all_versions() if self.catalog.state(key) == STATE_BUILDING} - self._failed

    def resume(self, keys: Iterable[Key]) -> None:
        """Starts the builds that no live process is running."""
        for key in keys:
            if key not in self._jobs and not self.catalog.cache.is_leased(key.prefix):
                self.load(key)

    def served(self, ref: ModelRef, wanted: Callable[[], bool]) -> Served:
        """The version on the device. Waits for it to be loaded or built."""
        key = self.catalog.resolve(ref)
        if served := self._loaded.get(key):
            if self._store.has(key):
                self._hits.inc()
                return served
            self._loaded.remove(key)  # another replica deleted it
        try:
            job = self.load(key, 0.0 if self._store.ready_info(key) else BUILD_PATIENCE_SECONDS)
            self._misses.inc()
            for _ in job.watch():
                if not wanted():
                    raise Unavailable("the model is still loading")
            return job.future.result()
        except NotFound:
            if self.catalog.resolve(ref) == key:
                raise
        return self.served(ref, wanted)  # a newer version has just replaced it

    def load(self, key: Key, patience: float = BUILD_PATIENCE_SECONDS, uploaded: bool = False) -> Job[Served]:
        """The job that is loading or building the version, which is started if there is none."""
        with self._lock:
            if key not in self._jobs:
                self._jobs[key] = self._compute.submit(lambda: self._run(key, uploaded), lambda: True, patience)
            return self._jobs[key]

    def _run(self, key: Key, uploaded: bool) -> Served:
        """On the compute thread."""
        try:
            with self._lock:
                self._jobs[key].wanted = lambda: self._still_wanted(key)
            first = self._store.ready_info(key) is None
            served = (None if first else self._loaded.get(key)) or self._build(key, first and uploaded)
            if self.deleter.keep_versions and (first or uploaded):
                self._compute.wait(self._io.submit(self.deleter.prune, key.name))
            return served
        except DataLoss:
            self._failed.add(key)  # or upkeep would hash its damaged blob again in every period
            raise
        finally:
            with self._lock:
                del self._jobs[key]

    def _still_wanted(self, key: Key) -> bool:
        if self._closed:
            raise Unavailable("the server is shutting down; the build will be resumed")
        if not self._store.has(key):
            raise self._store.not_found(key)
        return True

    def _build(self, key: Key, new_upload: bool) -> Served:
        contents = self._compute.wait(self._io.submit(self.catalog.contents, key))
        checkpoints = CacheCheckpoints(self.catalog.cache, key, self._builder.device.torch, self._io, self._metrics)
        self.deleter.used.add(key)
        try:
            with checkpoints.building():
                served = self._builder.build(key, contents, checkpoints, self._store.ready_info(key))
                if checkpoints.computed:
                    self._metrics.builds.inc()
                    checkpoints.tidy()
                self._compute.wait(self._io.submit(self._store.mark_ready, key, served.info))
        except Exception as error:
            self._compute.wait(self._io.submit(self._clean_up, key, new_upload, error))
            raise
        self._loaded.add(key, served)
        self.deleter.used.add(key)  # again, as it may have been deleted and purged meanwhile
        log.info("built" if checkpoints.computed else "loaded", extra={"fields": vars(key)})
        return served

    def _clean_up(self, key: Key, new_upload: bool, error: Exception) -> None:
        if not isinstance(error, NotFound | Aborted | Unavailable):
            self._metrics.failed_builds.inc()
            self._failed.add(key)
            log.warning("a build failed", extra={"fields": vars(key) | {"error": type(error).__name__}})
        # A new version that cannot be built is an upload that failed. One taken up after a restart is kept,
        # as the fault may be this server's smaller budget.
        if new_upload and isinstance(error, InvalidArgument | OverBudget):
            self.catalog.note_refusal(key, error)
            with suppress(NotFound):
                self._store.delete([key])
        self.deleter.purge_if_deleted(key)

    def close(self) -> None:
        self._closed = True
        wait([job.future for job in self._jobs.copy().values()])
        self._io.shutdown()
        self._loaded.clear()
