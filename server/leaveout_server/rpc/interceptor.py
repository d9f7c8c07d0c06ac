"""The one interceptor: tokens, admission, status codes and request metrics."""

import errno
import hmac
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from leaveout import errors
from leaveout_server.graph.rows import is_out_of_memory
from leaveout_server.runtime.metrics import Metrics

_HEALTH = "grpc.health.v1.Health"
_LONGEST_MESSAGE = 2000  # a status travels in a header
_KINDS: dict[tuple[bool, bool], tuple[str, str, Callable[..., Any]]] = {
    (False, False): ("unary", "unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("server_stream", "unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("client_stream", "stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("bidi_stream", "stream_stream", grpc.stream_stream_rpc_method_handler),
}

log = logging.getLogger(__name__)


def _typed(error: Exception, context: grpc.ServicerContext) -> errors.Error:
    if not context.is_active() or isinstance(error, grpc.RpcError):
        late = (context.time_remaining() or 0) <= 0.01
        return errors.DeadlineExceeded("the deadline passed") if late else errors.Cancelled("the call was cancelled")
    if isinstance(error, errors.Error):
        return error
    if is_out_of_memory(error):
        return errors.ResourceExhausted("the server ran out of memory; ask for less at once")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return errors.ResourceExhausted("the store's disk is full; delete models or enlarge it")
    if isinstance(error, RuntimeError) and "not implemented" in str(error):
        return errors.Unimplemented(f"PyTorch cannot do this for the model: {errors.first_line(error)}")
    log.error("a call failed", exc_info=error)
    return errors.Internal(f"the server failed with {type(error).__name__}; its log has the details")


class Interceptor(grpc.ServerInterceptor):
    def __init__(self, metrics: Metrics, token: str | None, most_calls: int) -> None:
        self._metrics = metrics
        self._credential = token and f"Bearer {token}".encode()
        self._admissions = threading.Semaphore(most_calls)
        self._handlers: dict[str, Any] = {}

    def intercept_service(self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails) -> Any:
        if details.method not in self._handlers:
            handler = continuation(details)
            _, service, method = details.method.split("/") if handler else ("", _HEALTH, "")
            if service == _HEALTH:
                return handler  # needs no token, and is never turned away
            self._handlers[details.method] = self._wrap(handler, service, method)
        return self._handlers[details.method]

    def _check_token(self, context: grpc.ServicerContext) -> None:
        if self._credential:
            offered = next((value for name, value in context.invocation_metadata() if name == "authorization"), "")
            if not hmac.compare_digest(str(offered).encode(), self._credential):
                raise errors.Unauthenticated("the token is missing or wrong; send 'authorization: Bearer TOKEN'")

    def _wrap(self, handler: Any, service: str, method: str) -> Any:
        kind, attribute, make_handler = _KINDS[handler.request_streaming, handler.response_streaming]
        behaviour, labels = getattr(handler, attribute), (kind, service, method)
        started, handling = self._metrics.started.labels(*labels), self._metrics.handling.labels(*labels)

        @contextmanager
        def guarded(context: grpc.ServicerContext) -> Iterator[None]:
            started.inc()
            # A stream that its reader abandons is closed without an exception.
            code, start = "CANCELLED", time.perf_counter()
            admitted = self._admissions.acquire(blocking=False)
            try:
                self._check_token(context)
                if not admitted:
                    raise errors.ResourceExhausted("the server has too many calls in progress; try again shortly")
                yield
                code = "OK"
            except Exception as error:
                failure = _typed(error, context)
                code = failure.code
                context.abort(grpc.StatusCode[code], str(failure)[:_LONGEST_MESSAGE])
            finally:
                if admitted:
                    self._admissions.release()
                handling.observe(time.perf_counter() - start)
                self._metrics.handled.labels(*labels, code).inc()

        def respond(request: Any, context: grpc.ServicerContext) -> Any:
            with guarded(context):
                return behaviour(request, context)

        def stream(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            with guarded(context):
                yield from behaviour(request, context)

        wrapped = stream if handler.response_streaming else respond
        return make_handler(wrapped, handler.request_deserializer, handler.response_serializer)
