"""Runs a handler's work on the compute thread, and times it."""

from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from grpc import ServicerContext

from leaveout.v1.influence_service_pb2 import Progress
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.runtime.scheduler import BUILD_PATIENCE_SECONDS, compute_thread

T = TypeVar("T")
R = TypeVar("R")

_PROGRESS_SECONDS = 0.25
_STAGES = ("decode", "score", "leave_one_out", "group", "suspects", "smallest_flip", "score_new", "validate")


class Calls:
    """The work stops when its call is cancelled or its deadline passes."""

    def __init__(self, metrics: Metrics) -> None:
        self._compute = compute_thread()
        self.stages = {name: metrics.stages.labels(name) for name in _STAGES}

    def run(self, stage: str, work: Callable[[], T], context: ServicerContext) -> T:
        with self.stages[stage].time():
            return self._compute.run(work, context.is_active)

    def batches(self, stage: str, begin: Callable[[], Iterator[T]], context: ServicerContext) -> Iterator[T]:
        """Computes each batch when it is asked for, so that a slow reader holds nobody up."""
        batches = self.run(stage, begin, context)
        return iter(lambda: self.run(stage, lambda: next(batches, None), context), None)

    def long(
        self, stage: str, work: Callable[[], T], context: ServicerContext, reply: Callable[..., R]
    ) -> Generator[R, None, T]:
        """Gives way to queries as a build does, and yields its progress meanwhile."""
        with self.stages[stage].time():
            job = self._compute.submit(work, context.is_active, BUILD_PATIENCE_SECONDS)
            for name, done, total in job.watch(_PROGRESS_SECONDS):
                yield reply(progress=Progress(stage=name, done=done, total=total))
            return job.future.result()
