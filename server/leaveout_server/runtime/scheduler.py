"""The process's one compute thread, which runs all torch work in short steps, queries before builds.

Each job is a greenlet, so numerical code stays ordinary blocking code and only calls `pause`.
"""

import functools
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

import greenlet

from leaveout.wire.errors import Cancelled
from leaveout_server.passes.precision import float32_products

T = TypeVar("T")

# Queries go first, but a build that has waited this long gets a step, so that load cannot starve it.
BUILD_PATIENCE_SECONDS = 0.5


class Job(Generic[T]):
    def __init__(self, work: Callable[[], T], wanted: Callable[[], bool], patience: float) -> None:
        self.future: Future[T] = Future()
        self.progress = ("waiting", 0, 0)
        self.work, self.wanted, self.patience = work, wanted, patience
        self.coroutine: greenlet.greenlet | None = None

    def watch(self, seconds: float = 0.1) -> Iterator[tuple[str, int, int]]:
        """Yields the progress at that interval, until the job has ended."""
        while not wait([self.future], seconds).done:
            yield self.progress

    def check_wanted(self) -> None:
        if not self.wanted():
            raise Cancelled("the work was cancelled")

    def run(self) -> Callable[[], None]:
        """Does the work, and returns a function that sets the future."""
        try:
            self.check_wanted()
            return functools.partial(self.future.set_result, self.work())
        except Exception as error:
            return functools.partial(self.future.set_exception, error)
        finally:
            del self.work  # it may hold a whole model


class ComputeThread:
    """The Scheduler. A job's turn comes `patience` seconds after it was queued, or sooner if no other is due."""

    def __init__(self) -> None:
        self._queue: list[tuple[float, int, Job[Any]]] = []
        self._arrivals = itertools.count()
        self._changed = threading.Condition(threading.Lock())
        self._current: Job[Any]
        self._thread = threading.Thread(target=self._serve, name="leaveout-compute", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], T], wanted: Callable[[], bool], patience: float = 0.0) -> Job[T]:
        job = Job(work, wanted, patience)
        self.enqueue(job)
        return job

    def run(self, work: Callable[[], T], wanted: Callable[[], bool] = lambda: True) -> T:
        return self.submit(work, wanted).future.result()

    @property
    def patience(self) -> float:
        """The running job's patience, which is 0 for a query."""
        return self._current.patience

    def pause(self, stage: str = "", done: int = 0, total: int = 0) -> None:
        job = self._current
        if stage:
            job.progress = (stage, done, total)
        self.enqueue(job)
        self._loop.switch()
        job.check_wanted()

    def wait(self, future: Future[T]) -> T:
        """Lets other jobs run until another thread has finished something for this one."""
        job = self._current
        future.add_done_callback(lambda _: self.enqueue(job))
        self._loop.switch()
        return future.result()

    def sleep(self, seconds: float, stage: str = "") -> None:
        """Lets other jobs run for that long. Like `pause`, it raises if the job is no longer wanted."""
        rested = Future[None]()
        threading.Timer(seconds, rested.set_result, [None]).start()
        self.wait(rested)
        self.pause(stage)

    def enqueue(self, job: Job[Any]) -> None:
        with self._changed:
            heapq.heappush(self._queue, (time.monotonic() + job.patience, next(self._arrivals), job))
            self._changed.notify()

    def _serve(self) -> None:
        self._loop = greenlet.getcurrent()
        while True:
            with self._changed:
                while not self._queue:
                    self._changed.wait()
                self._current = heapq.heappop(self._queue)[2]
            if self._current.coroutine is None:
                self._current.coroutine = greenlet.greenlet(self._current.run)
            with float32_products():
                publish = self._current.coroutine.switch()
            if publish:  # only now, so that the caller finds torch's settings as it left them
                publish()
            del self._current, publish


_creation = threading.Lock()
_create = functools.cache(ComputeThread)


def compute_thread() -> ComputeThread:
    with _creation:
        return _create()
