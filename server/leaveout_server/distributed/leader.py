"""Rank 0's side: starts a task on every rank, does its own part, and collects the results."""

import functools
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
from leaveout_server.passes.rows import Scheduler
from leaveout_server.storage.store import Key

_BEAT_SECONDS = 1.0


class Leader:
    def __init__(self, world: World) -> None:
        self.world, self.numbers = world, itertools.count()
        self.released: list[int] = []
        self._stopping = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="leaveout-heart", daemon=True)
        self._heart.start()

    def _beat(self) -> None:
        """Sends heartbeats, which keep an idle group's collectives from timing out, and show a lost rank."""
        with suppress(errors.Unavailable):
            while not self._stopping.wait(_BEAT_SECONDS):
                released = [self.released.pop() for _ in range(len(self.released))]
                with self.world.exchange():
                    self.world.broadcast(encode(["beat", released]))
                    if any(self.world.gather(b"") or ()):
                        self.world.stop.set()
            self._tell("stop")

    def _tell(self, *message: Any) -> None:
        data = encode(message)
        with self.world.exchange():
            self.world.broadcast(data)

    def everywhere(
        self, scheduler: Scheduler, task: Sequence[Any], own: Callable[[], Any], summed: bool = False
    ) -> list[Any]:
        """Each rank's result, or with `summed` their one sum. Other jobs run while it waits."""
        number, world = next(self.numbers), self.world
        self._tell("start", number, scheduler.patience, *task)
        try:
            result, replies = own(), None
            while replies is None:
                with world.exchange():
                    world.broadcast(encode(["poll", number, summed]))
                    replies = world.gather(b"")
                if replies is None:
                    scheduler.pause()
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

    def close(self) -> None:
        self._stopping.set()
        self._heart.join()


class ShardedVersion:
    """One version as the ranks hold it: a RankGroup. They free it when this is collected."""

    def __init__(self, leader: Leader, key: Key, objective: Objective, shares: Sequence[range]) -> None:
        self._everywhere = functools.partial(leader.everywhere, objective.rows.scheduler)
        self.number, self._given, self._share = next(leader.numbers), objective.theta, shares[0]
        weakref.finalize(self, leader.released.append, self.number)
        bounds, plan = [(share.start, share.stop) for share in shares], objective.plan.SerializeToString().hex()
        self._everywhere(["open", self.number, key.name, key.version, plan, objective.rows.largest_batch, bounds], list)

    def run(self, name: str, objective: Objective, arguments: Sequence[Any], summed: bool) -> list[list[Tensor]]:
        theta = None if objective.theta is self._given else objective.theta
        temperature = objective.loss.temperature
        task = ["pass", self.number, name, theta, temperature, dict(objective.network.layout.centres), arguments]
        own = replace(objective, rows=objective.rows.owning(self._share))
        return self._everywhere(task, lambda: PASSES[name](own, *arguments), summed)

    def index(self, fit: Fit, build_own: Callable[[], Index], note: Callable[[bool, list[str]], None]) -> Index:
        """`note` is told whether each other rank computed anything, and which cached values it uses."""
        own, *others = self._everywhere(["index", self.number, fit.state()], build_own)
        for _, computed, names in others:
            note(computed, names)

        def scan(*arguments: Any) -> list[Any]:
            task = ["scan", self.number, *arguments]
            return self._everywhere(task, lambda: scan_part(own, self._share, *arguments))

        return ShardedIndex(own, own.bytes + sum(size for size, _, _ in others), scan)
