"""Tells a stream of requests that its caller ended from one that was cancelled."""

from concurrent.futures import Future
from typing import Any

from grpc import _server
from grpc._cython import cygrpc  # type: ignore[attr-defined]


def was_cancelled(context: Any) -> bool:
    """For a call whose requests have run out, and that has sent nothing yet.

    gRPC shows both as the end of the stream, and `is_active` changes some time later. But a cancelled stream is
    already closed for sending, so this sends the reply's headers and sees whether that works. It does what
    `send_initial_metadata` does, which discards the outcome.
    """
    state, sent = context._state, Future[bool]()

    def completed(event: Any) -> Any:
        sent.set_result(event.success)
        return _server._send_initial_metadata(state)(event)

    with state.condition:
        if not context.is_active():
            return True
        context._rpc_event.call.start_server_batch([cygrpc.SendInitialMetadataOperation((), 0)], completed)
        state.initial_metadata_allowed = False
        state.due.add(_server._SEND_INITIAL_METADATA_TOKEN)
    return not sent.result()
