"""Rank 0's side: starts a task on every rank, does its own part, and collects the results."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from leaveout.wire import errors
from leaveout_server.curvature.fit import Fit
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.sharing import PASSES
from leaveout_server.distributed.messages import decode, encode
from leaveout_server.distributed.world import World, forms_of
from leaveout_server.index.base import Index
from leaveout_server.index.sharded import ShardedIndex, scan_part
from leaveout_server.runtime.checkpoints import CacheCheckpoints
from leaveout_server.runtime.scheduler import compute_thread
from leaveout_server.storage.store import Key

_BEAT_SECONDS = 1.0


class Leader:
    def __init__(self, world: World) -> None:
        self.world, self._numbers = world, itertools.count()
        self._released: list[int] = []
        self._stopping = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="leaveout-heart", daemon=True)
        self._heart.start()

    def _beat(self) -> None:
        """A waiting collective times out, so an idle group needs these. They also show a rank that has gone."""
        with suppress(errors.Unavailable):
            while not self._stopping.wait(_BEAT_SECONDS):
                released = [self._released.pop() for _ in range(len(self._released))]
                with self.world.exchange():
                    self.world.broadcast(encode(["beat", released]))
                    if any(self.world.gather(b"") or ()):
                        self.world.stop.set()
            self._tell("stop")

    def _tell(self, *message: Any) -> None:
        data = encode(message)
        with self.world.exchange():
            self.world.broadcast(data)

    def everywhere(self, task: Sequence[Any], own: Callable[[], Any], summed: bool = False) -> list[Any]:
        """Each rank's result, or with `summed` their one sum. Other jobs run while it waits."""
        number, compute, world = next(self._numbers), compute_thread(), self.world
        self._tell("start", number, compute.patience, *task)
        try:
            result, replies = own(), None
            while replies is None:
                with world.exchange():
                    world.broadcast(encode(["poll", number, summed]))
                    replies = world.gather(b"")
                if replies is None:
                    compute.pause()
            outcomes = [decode(reply, world.device) for reply in replies[1:]]
            for code, message in outcomes:
                if code:
                    raise errors.from_status(code, message)
        except Exception:
            with suppress(errors.Unavailable):
                self._tell("cancel", number)
            raise
        if not summed:
            return [result, *(value for _, value in outcomes)]
        forms = forms_of(result) or next((value for _, value in outcomes if value), [])
        with world.exchange():
            world.broadcast(encode(["add", number, forms]))
            return [world.add(result, forms)]

    def sharded(self, key: Key, objective: Objective, exact: bool, shares: Sequence[range]) -> "ShardedVersion":
        sharded = ShardedVersion(self, next(self._numbers), objective.theta, shares[0])
        weakref.finalize(sharded, self._released.append, sharded.number)
        bounds = [(share.start, share.stop) for share in shares]
        settings = key.name, key.version, exact, objective.rows.largest_batch, bounds
        self.everywhere(["open", sharded.number, *settings], lambda: None)
        return sharded

    def close(self) -> None:
        self._stopping.set()
        self._heart.join()


class ShardedVersion:
    """The ranks as they hold one version: a RankGroup. They let the version go when this goes."""

    def __init__(self, leader: Leader, number: int, given: Tensor, share: range) -> None:
        self._leader, self.number, self._given, self._share = leader, number, given, share

    def run(self, name: str, objective: Objective, arguments: Sequence[Any], summed: bool) -> list[list[Tensor]]:
        theta = None if objective.theta is self._given else objective.theta
        temperature = objective.loss.temperature
        task = ["pass", self.number, name, theta, temperature, dict(objective.network.layout.centres), arguments]
        own = replace(objective, rows=objective.rows.owning(self._share))
        return self._leader.everywhere(task, lambda: PASSES[name](own, *arguments), summed)

    def index(self, fit: Fit, kind: str, build_own: Callable[[], Index], checkpoints: CacheCheckpoints) -> Index:
        own, *others = self._leader.everywhere(["index", self.number, fit.state(), kind], build_own)
        for _, computed, names in others:
            checkpoints.note(computed, names)

        def scan(*arguments: Any) -> list[Any]:
            task = ["scan", self.number, *arguments]
            return self._leader.everywhere(task, lambda: scan_part(own, self._share, *arguments))

        return ShardedIndex(own, own.bytes + sum(size for size, _, _ in others), scan)
