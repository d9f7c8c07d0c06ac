"""Removes versions from the store, the device and the cache."""

import logging
from contextlib import suppress

from leaveout.v1.model_service_pb2 import STATE_READY
from leaveout.wire.errors import NotFound
from leaveout_server.runtime.catalog import Catalog
from leaveout_server.storage.store import Key

log = logging.getLogger(__name__)


class Deleter:
    def __init__(self, catalog: Catalog, keep_versions: int | None) -> None:
        self._catalog, self._store, self.keep_versions = catalog, catalog.store, keep_versions
        self.used: set[Key] = set()  # what this replica has had on its device or in its Redis, which may be its own

    def delete(self, keys: list[Key]) -> None:
        self._store.delete(keys)
        for key in keys:
            self.purge_if_deleted(key)

    def prune(self, name: str) -> None:
        """Deletes all but the newest `keep_versions`. Those still building, or unreadable, neither count nor go."""
        ready = [key for key in self._store.versions(name) if self._catalog.state(key) == STATE_READY]
        for key in ready[: -(self.keep_versions or len(ready))]:
            with suppress(NotFound):  # another replica was quicker
                self.delete([key])
                log.info("pruned", extra={"fields": vars(key)})

    def purge_if_deleted(self, key: Key) -> None:
        """Frees its device memory and cache. If Redis is down, the store keeps a note for `follow_deletions`."""
        if not self._store.has(key):
            self._catalog.loaded.remove(key)
            if self._catalog.cache.drop(key.prefix).result():
                self.used.discard(key)
                self._store.forget(key)

    def follow_deletions(self) -> None:
        """Purges what other replicas have deleted, and what could not be purged earlier."""
        for key in {*self.used.copy(), *self._store.deleted()}:
            self.purge_if_deleted(key)
