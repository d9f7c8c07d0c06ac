"""Keeps one version's checkpoints in the cache, as safetensors under that version's prefix."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import TypeVar

import torch
from safetensors.numpy import load, save

from leaveout_server.passes.checkpoints import Tensors
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.runtime.scheduler import compute_thread
from leaveout_server.storage.cache import Cache
from leaveout_server.storage.store import Key

T = TypeVar("T")

_LEASE_POLL_SECONDS, _ROOM_POLL_SECONDS = 0.25, 0.01


class CacheCheckpoints:
    """Reads and serialises on the `io` threads, so that the compute thread serves others meanwhile."""

    def __init__(self, cache: Cache, key: Key, device: torch.device, io: Executor, metrics: Metrics) -> None:
        self._cache, self._prefix, self._device = cache, key.prefix, device
        self._io, self._metrics = io, metrics
        self.in_use: set[str] = set()
        self.computed = self._building = False
        self._release: Callable[[], object] | None = None

    @contextmanager
    def building(self) -> Iterator[None]:
        """In here, whatever is missing is computed under a lease, so that of several replicas only one does it."""
        self._building = True
        try:
            yield
        finally:
            self._building = False
            if self._release:
                self._release()

    def _take_lease(self) -> None:
        while (release := self._offload("cache_write", lambda: self._cache.lease(self._prefix))) is None:
            compute_thread().sleep(_LEASE_POLL_SECONDS, "waiting for another replica's build")
        self._release = release

    def _offload(self, stage: str, action: Callable[[], T]) -> T:
        with self._metrics.stages.labels(stage).time():
            return compute_thread().wait(self._io.submit(action))

    def get(self, name: str) -> Tensors | None:
        tier = self._cache.tier_of(self._prefix + name)
        arrays = self._offload("cache_read", lambda: (data := self._cache.get(self._prefix + name)) and load(data))
        self._metrics.lookups.labels(tier, "hit" if isinstance(arrays, dict) else "miss").inc()
        if not isinstance(arrays, dict):
            if self._release or not self._building:
                return None
            self._take_lease()
            return self.get(name)  # the lease's last holder may have computed it
        self.in_use.add(self._prefix + name)
        return {part: torch.from_numpy(array).to(self._device) for part, array in arrays.items()}

    def put(self, name: str, tensors: Tensors) -> None:
        self.computed = True
        self.in_use.add(self._prefix + name)
        arrays = {part: tensor.cpu().contiguous().numpy() for part, tensor in tensors.items()}
        data = self._offload("cache_write", lambda: save(arrays))
        # When too much is waiting to be written, an answer goes on without keeping its value, and a build slows down.
        while not self._cache.put(self._prefix + name, data) and compute_thread().patience:
            compute_thread().sleep(_ROOM_POLL_SECONDS)

    def drop(self, name: str) -> None:
        self.in_use.discard(self._prefix + name)

    def note(self, computed: bool, in_use: Iterable[str]) -> None:
        """Adds what another rank has computed and used of this version's checkpoints."""
        self.computed |= computed
        self.in_use.update(in_use)

    def tidy(self) -> None:
        """Frees what was dropped, and what belonged to a preconditioner that has since been replaced."""
        self._cache.drop(self._prefix, frozenset(self.in_use))
