"""Which version a name means, and that version's contents and info."""

import copy
import logging
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from leaveout.v1.data_pb2 import ModelRef
from leaveout.v1.model_service_pb2 import STATE_BUILDING, STATE_READY, ModelInfo, Plan
from leaveout.wire.errors import Aborted, DataLoss, Error, FailedPrecondition, NotFound, Unavailable, listing
from leaveout_server.runtime.build import Builder
from leaveout_server.runtime.contents import Contents
from leaveout_server.runtime.loaded import LoadedVersions
from leaveout_server.runtime.scheduler import BUILD_PATIENCE_SECONDS, compute_thread
from leaveout_server.storage.cache import Cache
from leaveout_server.storage.store import Key, Store

_REMEMBERED_REFUSALS = 256

log = logging.getLogger(__name__)


class Catalog:
    def __init__(self, store: Store, cache: Cache, loaded: LoadedVersions, builder: Builder) -> None:
        self.store, self.cache, self.loaded, self.builder = store, cache, loaded, builder
        self._plans, self._planning = dict[Key, Plan | None](), threading.Lock()
        self._refusals, self._lock = OrderedDict[Key, Error](), threading.Lock()

    def resolve(self, ref: ModelRef, ready: bool = True) -> Key:
        """The version that is named, or else the one registered last; with `ready`, among those that are."""
        if ref.version:
            return Key(ref.name, ref.version)
        for key in reversed(self.versions(ref.name)):
            if not ready or self.store.ready_info(key):
                return key
        raise FailedPrecondition(f"no version of {ref.name!r} is ready yet; wait for its build")

    def versions(self, name: str) -> list[Key]:
        if versions := self.store.versions(name):
            return versions
        raise NotFound(f"there is no model {name!r}; register it, or use one of: {listing(self.store.names())}")

    def state(self, key: Key) -> int | None:
        """None if it cannot be read."""
        with suppress(DataLoss, Unavailable):
            return STATE_READY if self.store.ready_info(key) else STATE_BUILDING
        return None

    def contents(self, key: Key) -> Contents:
        if (served := self.loaded.get(key)) and self.store.has(key):
            return served.contents
        try:
            return Contents(self.store.spec(key), self.store.blob)
        except (NotFound, Aborted):
            if self.store.has(key):
                raise
            raise copy.copy(self._refusals.get(key)) or self.store.not_found(key) from None

    def note_refusal(self, key: Key, error: Error | None) -> None:
        """Sets what callers are told, in place of NotFound, about a version that is not in the store."""
        with self._lock:
            self._refusals.pop(key, None)
            if error:
                self._refusals[key] = copy.copy(error)  # without its traceback, which holds the model
            if len(self._refusals) > _REMEMBERED_REFUSALS:
                self._refusals.popitem(last=False)

    def info(self, key: Key, known: ModelInfo | None = None) -> ModelInfo:
        info = known or self.store.ready_info(key) or self.contents(key).describe(key)
        if not known and info.state == STATE_READY and not info.HasField("plan") and (plan := self._migrate(key, info)):
            info.plan.CopyFrom(plan)
        info.notes.extend(self.cache.notes(key.prefix))  # they differ between replicas, so they are never stored
        return info

    def _migrate(self, key: Key, info: ModelInfo) -> Plan | None:
        """Makes and stores the plan of a version stored without one. It loads the weights, so it is tried only once."""
        with self._planning:
            if key not in self._plans:
                self._plans[key] = None
                try:
                    work = partial(self.builder.with_plan, self.contents(key), info)
                    plan = compute_thread().submit(work, lambda: True, BUILD_PATIENCE_SECONDS).future.result().plan
                    self._plans[key] = plan
                    self.store.add_plan(key, plan)
                except Exception:
                    log.warning("a version's plan cannot be made or stored", exc_info=True, extra={"fields": vars(key)})
            return self._plans[key]

    def infos(self) -> Iterator[ModelInfo]:
        for key in self.store.all_versions():
            try:
                yield self.info(key)
            except Error as error:
                if self.store.has(key):
                    log.warning("a version cannot be listed", extra={"fields": vars(key) | {"code": error.code}})
