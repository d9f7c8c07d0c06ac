"""The client: registers, finds and deletes models."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

from leaveout.arguments import Penalty, RegisterOptions
from leaveout.display.progress import progress_bar
from leaveout.export.registration import Registration, prepare
from leaveout.info import Estimate, ModelInfo
from leaveout.model import Model
from leaveout.transport.connection import Connection, credentials
from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.data_pb2 import ModelRef
from leaveout.wire.errors import InvalidArgument, ResourceExhausted

_CHUNK_BYTES = 2**20
# Less than this is sent sooner than it is estimated, and is refused afterwards just the same.
_UNCHECKED_BYTES = 32 * 2**20


class Client:
    """A connection to a leaveout server.

    `ca_cert` is a PEM file, and turns TLS on; `tls` trusts the system's. `cert` and `key` are the client's own.
    A call that finds the server gone or full is tried again for `retry_seconds`.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        ca_cert: str | os.PathLike[str] | None = None,
        tls: bool = False,
        cert: str | os.PathLike[str] | None = None,
        key: str | os.PathLike[str] | None = None,
        retry_seconds: float = 30.0,
    ) -> None:
        self.address = address
        self._connection = Connection(address, token, credentials(tls, ca_cert, cert, key), retry_seconds)

    def register(
        self,
        name: str,
        model: Any,
        train: Any,
        *,
        loss: str | Callable[..., Any] | None = None,
        l2: Penalty = None,
        batch_size: int | None = None,
        weights: Any = None,
        ids: Any = None,
        parameters: str | Iterable[str] | None = None,
        measures: Mapping[str, Callable[..., Any]] | None = None,
        tokenizer: Any = None,
        max_length: int | None = None,
        images: Any = None,
        classes: Iterable[Any] | None = None,
        curvature: str = "auto",
        damping: float | None = None,
        index_bytes: int | None = None,
        wait: bool = True,
    ) -> Model:
        """Stores a torch module, a fitted estimator or a Pipeline with its training rows, and builds it.

        The same content again is the same version. Other content under the name is a new version.
        """
        if not isinstance(name, str):
            raise InvalidArgument(f"the first argument is the model's name, a string, not {type(name).__name__}")
        options = {key: value for key, value in locals().items() if key in RegisterOptions.__annotations__}
        registration = prepare(model, train, **options)
        with suppress(InvalidArgument):  # shapes that depend on the data cannot be estimated; the build will judge
            if registration.size > _UNCHECKED_BYTES and (refusal := self._estimate(registration).refusal):
                raise ResourceExhausted(refusal)
        registration.with_blobs()
        registered = Model(self._connection, self._connection.retrying(lambda: self._upload(name, registration)), self)
        return registered.wait() if wait else registered

    def estimate(self, model: Any, train: Any, **options: Any) -> Estimate:
        """What `register` would take with the same options. Only the graph and shapes are sent."""
        return self._estimate(prepare(model, train, **options))

    def _estimate(self, registration: Registration) -> Estimate:
        reply = self._connection.call(self._connection.models.EstimateModel, registration.outline())
        return Estimate.from_message(reply, registration.size)

    def _upload(self, name: str, registration: Registration) -> pb.ModelInfo:
        connection, blobs = self._connection, registration.blobs
        missing = connection.call_once(
            connection.models.FindMissingBlobs, pb.FindMissingBlobsRequest(digests=blobs)
        ).digests
        size = sum(blobs[digest].size for digest in missing)
        header = pb.RegisterHeader(name=name, spec=registration.spec, upload_bytes=size)
        with progress_bar("uploading", size, unit="B", unit_scale=True) as bar:

            def messages() -> Iterator[pb.RegisterModelRequest]:
                yield pb.RegisterModelRequest(header=header)
                for digest in missing:
                    data = blobs[digest].read()
                    for start in range(0, len(data), _CHUNK_BYTES):
                        piece = data[start : start + _CHUNK_BYTES]
                        yield pb.RegisterModelRequest(chunk=pb.BlobChunk(digest=digest, data=piece))
                        bar.update(len(piece))

            return next(connection.exchange(connection.models.RegisterModel, messages())).info

    def model(self, name: str, version: str | None = None) -> Model:
        """By default, the ready version that was registered last. The result stays on its version."""
        request = pb.GetModelRequest(model=ModelRef(name=name, version=version or ""))
        return Model(self._connection, self._connection.call(self._connection.models.GetModel, request).info, self)

    def models(self) -> list[ModelInfo]:
        """Every version, by name and then oldest first."""
        replies = self._connection.replies(self._connection.models.ListModels, pb.ListModelsRequest())
        return [ModelInfo.from_message(reply.info) for reply in replies]

    def delete(self, name: str, version: str | None = None, *, all_versions: bool = False) -> list[str]:
        """Deletes one version or all of them, and returns those deleted."""
        request = pb.DeleteModelRequest(name=name, version=version or "", all_versions=all_versions)
        # Tried again, it could delete a version that was registered meanwhile.
        return list(self._connection.call_once(self._connection.models.DeleteModel, request).versions)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self.address!r})"
