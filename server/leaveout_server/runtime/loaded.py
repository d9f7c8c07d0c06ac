"""The versions on the device. The least recently used are evicted to keep within its budget."""

import gc
import threading
from collections import OrderedDict

from leaveout_server.runtime.build import Served
from leaveout_server.runtime.device import Device
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.storage.store import Key


class LoadedVersions:
    def __init__(self, device: Device, metrics: Metrics) -> None:
        self._device, self._lock = device, threading.RLock()
        self._entries: OrderedDict[Key, tuple[Served, int]] = OrderedDict()  # with their bytes
        metrics.loaded_models.set_function(lambda: len(self._entries))
        metrics.device_memory.labels("models").set_function(self._bytes)
        metrics.device_memory.labels("budget").set(device.budget)

    def _bytes(self) -> int:
        with self._lock:
            return sum(size for _, size in self._entries.values())

    def get(self, key: Key) -> Served | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def add(self, key: Key, served: Served) -> None:
        with self._lock:
            self.make_room(size := served.engine.bytes)
            self._entries[key] = served, size

    def make_room(self, needed: int) -> None:
        with self._lock:
            while self._entries and self._bytes() + needed + self._device.working_bytes(needed) > self._device.budget:
                self._entries.popitem(last=False)

    def remove(self, key: Key) -> None:
        with self._lock:
            held = self._entries.pop(key, None) is not None
        if held:
            gc.collect()  # an index refers to itself

    def clear(self) -> None:
        self._entries.clear()
