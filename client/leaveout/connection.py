"""The channel to a server, and the turning of its statuses into errors."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from leaveout.errors import FailedPrecondition, from_status
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceStub
from leaveout.v1.model_service_pb2_grpc import ModelServiceStub

_LONGEST_SECONDS = 1e8  # gRPC takes a much longer timeout for one that has passed
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Reads a stream on the caller's thread, where gRPC would start one for each call.
    ("SingleThreadedUnaryStream", 1),
    ("grpc.max_reconnect_backoff_ms", 2000),
]


class Connection:
    def __init__(self, address: str, token: str | None, ca_cert: str | os.PathLike[str] | None, tls: bool) -> None:
        self.address, self._closed = address, False
        if ca_cert or tls:
            credentials = grpc.ssl_channel_credentials(Path(ca_cert).read_bytes() if ca_cert else None)
            self._channel = grpc.secure_channel(address, credentials, _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        self.models, self.influence = ModelServiceStub(self._channel), InfluenceServiceStub(self._channel)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        if self._closed:
            raise FailedPrecondition("the client is closed; ask inside its `with` block, or open another")
        try:
            yield
        except grpc.RpcError as error:
            code, message = error.code(), error.details() or ""
            if code is grpc.StatusCode.UNAVAILABLE:
                message = f"the server at {self.address} is unavailable: {message}"
            raise from_status(code.name, message) from None

    def call(self, method: Callable[..., Any], request: Any) -> Any:
        with self._translated():
            return method(request, metadata=self._metadata)

    def stream(self, method: Callable[..., Any], request: Any, timeout: float | None = None) -> Iterator[Any]:
        """Dropping the iterator cancels the call, and so the server's work."""
        with self._translated():
            call = method(request, metadata=self._metadata, timeout=timeout and min(timeout, _LONGEST_SECONDS))
            try:
                yield from call
            finally:
                call.cancel()

    def close(self) -> None:
        self._closed = True
        self._channel.close()
