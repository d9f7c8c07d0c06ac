"""The client for asyncio. Each call is the ordinary client's, on a thread; cancelling it stops the server's work."""

import asyncio
import contextvars
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from leaveout.client import Client
from leaveout.info import ModelInfo
from leaveout.model import Model
from leaveout.results import Influence
from leaveout.transport.connection import Cancellation

P = ParamSpec("P")
T = TypeVar("T")

_MOST_CALLS = 128  # as many as a server admits


class _Twin:
    _blocking: Any
    _threads: ThreadPoolExecutor

    async def _run(self, work: Callable[[], T], cancellation: Cancellation | None = None) -> T:
        cancellation, context = cancellation or Cancellation(), contextvars.copy_context()
        context.run(Cancellation.current.set, cancellation)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, context.run, work)
        except asyncio.CancelledError:
            cancellation.cancel()
            raise


def _awaitable(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: _Twin, /, *arguments: P.args, **options: P.kwargs) -> T:
        return await self._run(lambda: method(self._blocking, *arguments, **options))

    return call


class AsyncModel(_Twin):
    """As `Model`, with `await`; and `async for` over `influence`."""

    def __init__(self, model: Model, threads: ThreadPoolExecutor) -> None:
        self._blocking, self._threads = model, threads

    @property
    def info(self) -> ModelInfo:
        """As last heard, since a property cannot wait. `wait` brings it up to date."""
        return self._blocking._info

    async def wait(self, timeout: float | None = None) -> Self:
        await self._run(lambda: self._blocking.wait(timeout))
        return self

    async def influence(self, queries: Any, **options: Any) -> AsyncIterator[Influence]:
        cancellation = Cancellation()
        try:
            results = await self._run(lambda: self._blocking.influence(queries, **options), cancellation)
            while (result := await self._run(lambda: next(results, None), cancellation)) is not None:
                yield result
        finally:
            cancellation.cancel()

    rows = _awaitable(Model.rows)
    scores = _awaitable(Model.scores)
    score_new = _awaitable(Model.score_new)
    leave_one_out = _awaitable(Model.leave_one_out)
    without = _awaitable(Model.without)
    suspects = _awaitable(Model.suspects)
    smallest_flip = _awaitable(Model.smallest_flip)
    validate = _awaitable(Model.validate)
    report = _awaitable(Model.report)


class AsyncClient(_Twin):
    """Takes the arguments of `Client`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._blocking = Client(*arguments, **options)
        self._threads = ThreadPoolExecutor(_MOST_CALLS, "leaveout-client")

    async def register(self, name: str, model: Any, train: Any, **options: Any) -> AsyncModel:
        found = await self._run(lambda: self._blocking.register(name, model, train, **options))
        return AsyncModel(found, self._threads)

    async def model(self, name: str, version: str | None = None) -> AsyncModel:
        return AsyncModel(await self._run(lambda: self._blocking.model(name, version)), self._threads)

    estimate = _awaitable(Client.estimate)
    models = _awaitable(Client.models)
    delete = _awaitable(Client.delete)

    async def close(self) -> None:
        await self._run(self._blocking.close)
        self._threads.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
