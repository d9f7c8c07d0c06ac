"""The one interceptor: tokens, admission, status codes, request metrics and the log of calls."""

import errno
import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

import grpc
from google.protobuf.message import DecodeError

from leaveout.wire import errors
from leaveout.wire.limits import RETRY_AFTER
from leaveout_server.passes.memory import is_out_of_memory
from leaveout_server.rpc.access import Admissions, AdmittedCall, Tokens
from leaveout_server.runtime.metrics import Metrics

_HEALTH = "grpc.health.v1.Health"
# A status travels in a header, and gRPC's clients may drop a reply whose headers pass 8 KiB.
_LONGEST_MESSAGE = 6000
_UNESCAPED = bytes(range(32, 127)).replace(b"%", b"")
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_KINDS = {
    (False, False): ("unary", "unary_unary"),
    (False, True): ("server_stream", "unary_stream"),
    (True, False): ("client_stream", "stream_unary"),
    (True, True): ("bidi_stream", "stream_stream"),
}

log = logging.getLogger(__name__)


def _typed(error: Exception, context: grpc.ServicerContext, request_id: str) -> errors.Error:
    if not context.is_active() or isinstance(error, grpc.RpcError):
        late = (context.time_remaining() or 0) <= 0.01
        return errors.DeadlineExceeded("the deadline passed") if late else errors.Cancelled("the call was cancelled")
    if isinstance(error, errors.Error):
        return error
    if is_out_of_memory(error):
        return errors.ResourceExhausted("the server ran out of memory; ask for less at once")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return errors.ResourceExhausted("the store's disk is full; delete models or enlarge it")
    if isinstance(error, RuntimeError) and "not implemented" in str(error):
        return errors.Unimplemented(f"PyTorch cannot do this for the model: {errors.first_line(error)}")
    log.error("a call failed", exc_info=error, extra={"fields": {"request_id": request_id}})
    return errors.Internal(f"the server failed with {type(error).__name__}; its log has request {request_id}")


def _details(error: errors.Error) -> str:
    """The message, without its middle if it is too long once percent-encoded. Its end names the way out."""
    encoded, half = quote(str(error), _UNESCAPED, errors="backslashreplace"), _LONGEST_MESSAGE // 2
    if len(encoded) > _LONGEST_MESSAGE:
        encoded = re.sub("%.?$", "", encoded[:half]) + " ... " + re.sub("^[0-9A-F]{0,2}", "", encoded[-half:])
    return unquote(encoded, errors="ignore")


def _received(messages: Iterator[bytes], parse: Callable[[bytes], Any], call: AdmittedCall) -> Iterator[Any]:
    while True:
        call.waiting_since = time.monotonic()
        data = next(messages, None)
        call.waiting_since = None
        if data is None:
            return
        try:
            yield parse(data)
        except DecodeError:
            raise errors.InvalidArgument("the request is not a message of this method's type") from None


class Interceptor(grpc.ServerInterceptor):
    def __init__(self, metrics: Metrics, tokens: Tokens, most_calls: int) -> None:
        self._metrics, self._tokens, self._admissions = metrics, tokens, Admissions(most_calls)
        self._handlers: dict[str, Any] = {}
        metrics.calls.labels("in_progress").set_function(self._admissions.__len__)
        metrics.calls.labels("limit").set(most_calls)

    def intercept_service(self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails) -> Any:
        if details.method not in self._handlers:
            handler = continuation(details)
            _, service, method = details.method.split("/") if handler else ("", _HEALTH, "")
            if service == _HEALTH:
                return handler  # needs no token, and is never turned away
            self._handlers[details.method] = self._wrap(handler, service, method)
        return self._handlers[details.method]

    def _wrap(self, handler: Any, service: str, method: str) -> Any:
        """Every call is taken as a stream of requests, so that none is read before its caller is admitted."""
        kind, attribute = _KINDS[handler.request_streaming, handler.response_streaming]
        behaviour, labels = getattr(handler, attribute), (kind, service, method)
        started, handling = self._metrics.started.labels(*labels), self._metrics.handling.labels(*labels)

        @contextmanager
        def guarded(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[tuple[Any, AdmittedCall]]:
            started.inc()
            # A stream that its reader abandons is closed without an exception.
            code, start, metadata = "CANCELLED", time.perf_counter(), dict[str, Any](context.invocation_metadata())
            offered = metadata.get("x-request-id", "")
            request_id = offered if _REQUEST_ID.fullmatch(offered) else secrets.token_hex(8)
            context.set_trailing_metadata((("x-request-id", request_id),))
            try:
                self._tokens.check(metadata.get("authorization", ""), method)
                with self._admissions.admit(context) as call:
                    requests = _received(messages, handler.request_deserializer, call)
                    request = requests if handler.request_streaming else next(requests, None)
                    if request is None:
                        raise errors.InvalidArgument("the call has no request")
                    yield request, call
                code = "OK"
            except Exception as error:
                failure = _typed(error, context, request_id)
                code = failure.code
                if isinstance(failure, errors.Overloaded):
                    context.set_trailing_metadata((("x-request-id", request_id), (RETRY_AFTER, "100")))
                context.abort(grpc.StatusCode[code], _details(failure))
            finally:
                seconds = time.perf_counter() - start
                handling.observe(seconds)
                self._metrics.handled.labels(*labels, code).inc()
                fields = {"request_id": request_id, "method": method, "code": code, "seconds": round(seconds, 4)}
                log.info("call", extra={"fields": fields})

        def respond(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            with guarded(messages, context) as (request, _):
                return behaviour(request, context)

        def stream(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Any]:
            with guarded(messages, context) as (request, call):
                for reply in behaviour(request, context):
                    call.waiting_since = time.monotonic()
                    yield reply
                    call.waiting_since = None

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(stream, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(respond, None, handler.response_serializer)
