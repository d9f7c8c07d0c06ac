"""Periodic work: follows other replicas' deletions, takes over their unfinished builds, and updates gauges."""

import logging
import threading

from leaveout_server.runtime.loader import Loader
from leaveout_server.runtime.metrics import Metrics

PERIOD_SECONDS = 2.0

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, loader: Loader, metrics: Metrics) -> None:
        self._loader, self._catalog, self._metrics = loader, loader.catalog, metrics
        self._stopping, self._unfinished = threading.Event(), loader.unfinished()
        self._measure()
        loader.resume(self._unfinished)
        self._thread = threading.Thread(target=self._run, name="leaveout-upkeep", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopping.wait(PERIOD_SECONDS):
            try:
                self._loader.deleter.follow_deletions()
                self._measure()
                # The replica that took an upload has had a whole period to take the lease too.
                before, self._unfinished = self._unfinished, self._loader.unfinished()
                self._loader.resume(before & self._unfinished)
            except Exception:
                log.exception("upkeep failed, and will be tried again")

    def _measure(self) -> None:
        disk = self._catalog.store.disk()
        self._metrics.store_bytes.labels("free").set(disk.free)
        self._metrics.store_bytes.labels("total").set(disk.total)
        self._metrics.redis_up.set(self._catalog.cache.is_up())

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()
