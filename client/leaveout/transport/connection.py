"""The channel to a server: its statuses as errors, and trying again where that is safe."""

import contextvars
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import grpc

from leaveout.display.progress import shown
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceStub
from leaveout.v1.model_service_pb2_grpc import ModelServiceStub
from leaveout.wire import errors
from leaveout.wire.limits import RETRY_AFTER

T = TypeVar("T")
File = str | os.PathLike[str] | None

_LONGEST_SECONDS = 1e8  # gRPC takes a much longer timeout for one that has passed
# A server that has never answered is more likely mistyped than restarting.
_FIRST_CONTACT_SECONDS = 1.0
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Reads a stream on the caller's thread, where gRPC would start one for each call.
    ("SingleThreadedUnaryStream", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Finds out about a server that vanished without closing its connection.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.lb_policy_name", "round_robin"),
]


class Cancellation:
    """Ends, from another thread, the calls that are made while it is `current`."""

    current = contextvars.ContextVar["Cancellation | None"]("cancellation", default=None)

    def __init__(self) -> None:
        self.requested = threading.Event()
        self._call: Any = None

    def watch(self, call: Any) -> None:
        self._call = call
        if self.requested.is_set():
            call.cancel()

    def cancel(self) -> None:
        self.requested.set()
        if self._call is not None:
            self._call.cancel()


def credentials(tls: bool, ca_cert: File, cert: File, key: File) -> grpc.ChannelCredentials | None:
    if bool(cert) != bool(key):
        raise errors.InvalidArgument("a client certificate needs both `cert` and `key`")
    if not (tls or ca_cert or cert):
        return None
    return grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in (ca_cert, key, cert)))


class Attempts:
    """One call's time limit, and its pauses between attempts."""

    def __init__(self, connection: "Connection", timeout: float | None) -> None:
        self._connection = connection
        self._deadline = None if timeout is None else time.monotonic() + min(timeout, _LONGEST_SECONDS)
        self.progressed()

    @property
    def timeout(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def progressed(self) -> None:
        self._failing_since: float | None = None
        self._pause = 0.05

    def pause_or_raise(self, error: errors.Error) -> None:
        now, connection = time.monotonic(), self._connection
        self._failing_since = self._failing_since or now
        patience = min(connection.retry_seconds, _LONGEST_SECONDS if connection.answered else _FIRST_CONTACT_SECONDS)
        passing = isinstance(error, errors.Unavailable | errors.Aborted | errors.Overloaded)
        if not passing or now + self._pause > min(self._failing_since + patience, self._deadline or now + patience):
            raise error
        # A generator of its own leaves the caller's seeded one alone.
        seconds, self._pause = self._pause * random.SystemRandom().uniform(0.5, 1), min(2.0, 2 * self._pause)
        if (Cancellation.current.get() or Cancellation()).requested.wait(seconds):
            raise errors.Cancelled("the call was cancelled")


def _progress(reply: Any) -> Any:
    return reply.progress if hasattr(reply, "progress") and reply.HasField("progress") else None


class Connection:
    def __init__(
        self, address: str, token: str | None, secure: grpc.ChannelCredentials | None, retry_seconds: float
    ) -> None:
        if token and not (token.isascii() and token.isprintable()):
            raise errors.InvalidArgument("a token travels in a header, so it must be printable ASCII, on one line")
        self.address, self.retry_seconds = address, retry_seconds
        self.answered = self._closed = False
        self._channel = (
            grpc.secure_channel(address, secure, _OPTIONS) if secure else grpc.insecure_channel(address, _OPTIONS)
        )
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        self.models, self.influence = ModelServiceStub(self._channel), InfluenceServiceStub(self._channel)

    @contextmanager
    def _calling(self, start: Callable[..., Any], request: Any, timeout: float | None) -> Iterator[Any]:
        if self._closed:
            raise errors.FailedPrecondition("the client is closed; ask inside its `with` block, or open another")
        call = start(request, metadata=self._metadata, timeout=timeout)
        try:
            if cancellation := Cancellation.current.get():
                cancellation.watch(call)
            yield call
            self.answered = True
        except grpc.FutureCancelledError:
            raise errors.Cancelled("the call was cancelled") from None
        except grpc.RpcError as error:
            raise self._translated(error) from None
        finally:
            call.cancel()

    def _translated(self, error: Any) -> errors.Error:
        code, message = error.code(), error.details() or ""
        # A server cancels calls when it stops, and one whose reader has stalled when it is full.
        own = self._closed or "Locally cancelled" in message
        cut_off = (code.name == "CANCELLED" and not own) or (code.name == "INTERNAL" and "RST_STREAM" in message)
        if code is grpc.StatusCode.UNAVAILABLE or cut_off:
            return errors.Unavailable(f"the server at {self.address} is unavailable: {message}")
        self.answered |= code is not grpc.StatusCode.DEADLINE_EXCEEDED
        if code is grpc.StatusCode.RESOURCE_EXHAUSTED and RETRY_AFTER in dict(error.trailing_metadata() or ()):
            return errors.Overloaded(message)
        return errors.from_status(code.name, message)

    def call_once(self, method: Any, request: Any) -> Any:
        with self._calling(method.future, request, None) as call:
            return call.result()

    def stream(self, method: Any, request: Any, timeout: float | None = None) -> Iterator[Any]:
        """One attempt. Dropping the iterator cancels the call, and so the server's work."""
        with self._calling(method, request, timeout) as call:
            for reply in call:
                self.answered = True
                yield reply

    def exchange(self, method: Any, requests: Iterable[Any], timeout: float | None = None) -> Iterator[Any]:
        """One attempt that streams its requests. An error in making one of them is raised here."""
        failures, started = list[Exception](), Future[Any]()

        def guarded() -> Iterator[Any]:
            try:
                yield from requests
            except Exception as error:  # gRPC would only log it, on a thread of its own
                failures.append(error)
                started.result().cancel()

        start = getattr(method, "future", method)
        try:
            with self._calling(start, guarded(), timeout) as call:
                started.set_result(call)
                replies = list(call) if start is method else [call.result()]
        except errors.Error as error:
            raise failures[0] if failures else error from None
        return iter(replies)

    def retrying(self, attempt: Callable[[], T], attempts: Attempts | None = None) -> T:
        attempts = attempts or Attempts(self, None)
        while True:
            try:
                return attempt()
            except errors.Error as error:
                attempts.pause_or_raise(error)

    def call(self, method: Any, request: Any) -> Any:
        return self.retrying(lambda: self.call_once(method, request))

    def replies(
        self, method: Any, request: Any, timeout: float | None = None, progress_of: Callable[[Any], Any] = _progress
    ) -> list[Any]:
        """A whole stream, with its progress shown. One that breaks is started again; only the last attempt counts."""
        attempts = Attempts(self, timeout)
        return self.retrying(lambda: shown(self.stream(method, request, attempts.timeout), progress_of), attempts)

    def close(self) -> None:
        self._closed = True
        self._channel.close()
