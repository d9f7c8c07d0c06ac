"""What a server does unasked: follows other replicas' deletions, and takes over their unfinished builds."""

import logging
import threading

from leaveout_server.runtime.catalog import Catalog

PERIOD_SECONDS = 2.0

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._stopping = catalog, threading.Event()
        self._unfinished = catalog.unfinished()
        catalog.resume_builds(self._unfinished)
        self._thread = threading.Thread(target=self._run, name="leaveout-upkeep", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopping.wait(PERIOD_SECONDS):
            try:
                self._catalog.follow_deletions()
                self._catalog.measure()
                # The replica that took an upload has had a whole period to take the lease too.
                before, self._unfinished = self._unfinished, self._catalog.unfinished()
                self._catalog.resume_builds(before & self._unfinished)
            except Exception:
                log.exception("upkeep failed, and will be tried again")

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()
