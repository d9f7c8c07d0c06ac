"""Every other rank's side: does what rank 0 asks, on its own share of the rows."""

import gc
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from leaveout.v1.model_service_pb2 import Plan
from leaveout.wire import errors
from leaveout_server.curvature.fit import restored, softened
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.sharing import PASSES
from leaveout_server.distributed.messages import decode, encode
from leaveout_server.distributed.world import World, forms_of
from leaveout_server.index.base import Index
from leaveout_server.index.sharded import scan_part
from leaveout_server.passes.checkpoints import Tensors
from leaveout_server.passes.memory import is_out_of_memory
from leaveout_server.runtime.build import assembled, index_of_share
from leaveout_server.runtime.checkpoints import CacheCheckpoints
from leaveout_server.runtime.contents import Contents
from leaveout_server.runtime.device import Device
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.runtime.scheduler import Job, compute_thread
from leaveout_server.storage.cache import Cache
from leaveout_server.storage.store import Key, Store

# Rank 0's compute thread waits this long at most, before it turns to other jobs.
_POLL_SECONDS = 0.02

log = logging.getLogger(__name__)


@dataclass
class _Held:
    objective: Objective  # at the given weights
    share: range
    checkpoints: CacheCheckpoints
    index: Index | None = None


class Follower:
    def __init__(self, world: World, store: Store, cache: Cache, device: Device, metrics: Metrics) -> None:
        self._world, self._store, self._cache, self._device, self._metrics = world, store, cache, device, metrics
        self._io = ThreadPoolExecutor(4, "leaveout-io")
        self._jobs: dict[int, Job[Any]] = {}
        self._held: dict[int, _Held] = {}
        self._tasks: dict[str, Any] = {"open": self._open, "pass": self._pass, "index": self._index, "scan": self._scan}

    def follow(self) -> None:
        """Serves rank 0 until it says to stop. Tasks run on the compute thread, so that this one always answers."""
        world = self._world
        try:
            while True:
                with world.exchange():
                    match decode(world.broadcast(), world.device):
                        case ["start", number, patience, task, *arguments]:
                            self._start(number, patience, task, arguments)
                        case ["poll", number, summed]:
                            if world.gather(self._outcome(self._jobs[number], summed)) is not None and not summed:
                                del self._jobs[number]
                        case ["add", number, forms]:
                            world.add(self._jobs.pop(number).future.result(), forms)
                        case ["cancel", number]:
                            self._jobs.pop(number, None)
                        case ["beat", released]:
                            world.gather(b"stop" * world.stop.is_set())
                            if [self._held.pop(number, None) for number in released]:
                                gc.collect()
                        case _:
                            return
        finally:
            jobs, self._jobs = self._jobs, {}
            wait([job.future for job in jobs.values()])

    def _start(self, number: int, patience: float, task: str, arguments: Sequence[Any]) -> None:
        job = Job(lambda: self._tasks[task](*arguments), lambda: number in self._jobs, patience)
        self._jobs[number] = job
        compute_thread().enqueue(job)

    def _outcome(self, job: Job[Any], summed: bool) -> bytes | None:
        if not wait([job.future], _POLL_SECONDS).done:
            return None
        error = job.future.exception()
        if error is None:
            return encode(["", forms_of(job.future.result()) if summed else job.future.result()])
        if is_out_of_memory(error):
            error = errors.ResourceExhausted(f"rank {self._world.rank} ran out of memory; ask for less at once")
        elif not isinstance(error, errors.Error):
            log.error("a task failed", exc_info=error)
            error = errors.Internal(f"rank {self._world.rank} failed with {type(error).__name__}; see its log")
        return encode([error.code, str(error)])

    def _open(self, number: int, name: str, version: str, encoded_plan: str, largest_batch: int, bounds: Any) -> None:
        key, plan = Key(name, version), Plan.FromString(bytes.fromhex(encoded_plan))
        checkpoints = CacheCheckpoints(self._cache, key, self._device.torch, self._io, self._metrics)
        contents = compute_thread().wait(self._io.submit(Contents, self._store.spec(key), self._store.blob))
        objective = replace(
            assembled(contents, checkpoints, self._device, getattr(torch, plan.precision))[1], plan=plan
        )
        objective.rows.largest_batch = largest_batch
        self._held[number] = _Held(objective, range(*bounds[self._world.rank]), checkpoints)

    def _pass(
        self, number: int, name: str, theta: Tensor | None, temperature: float, centres: Tensors, arguments: Any
    ) -> list[Tensor]:
        held = self._held[number]
        network = held.objective.network.centred(centres)
        network = network if theta is None else network.at(theta)
        objective = replace(held.objective, network=network, rows=held.objective.rows.owning(held.share))
        return PASSES[name](softened(objective, temperature), *arguments)

    def _index(self, number: int, state: Tensors) -> list[Any]:
        held = self._held[number]
        if held.share:
            held.index = index_of_share(restored(held.objective, state), held.share, self._device)
        log.info(
            "holding a share",
            extra={
                "fields": {
                    "rank": self._world.rank,
                    "rows": len(held.share),
                    "index_bytes": held.index.bytes if held.index else 0,
                }
            },
        )
        return [held.index.bytes if held.index else 0, held.checkpoints.computed, sorted(held.checkpoints.in_use)]

    def _scan(self, number: int, *arguments: Any) -> list[Any]:
        held = self._held[number]
        return scan_part(held.index, held.share, *arguments)
