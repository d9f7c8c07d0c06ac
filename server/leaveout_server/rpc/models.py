"""The handlers of ModelService, which register, describe and delete versions."""

from collections.abc import Iterator

import numpy as np
from grpc import ServicerContext

from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.model_service_pb2_grpc import ModelServiceServicer
from leaveout.wire import tensors
from leaveout.wire.errors import InvalidArgument, ResourceExhausted
from leaveout_server.passes.rows import BLOCK_ROWS
from leaveout_server.rpc.cancellation import was_cancelled
from leaveout_server.rpc.requests import some_rows
from leaveout_server.rpc.responses import pieces
from leaveout_server.runtime.device import gibibytes
from leaveout_server.runtime.estimate import estimate
from leaveout_server.runtime.loader import Loader
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.runtime.records import Records
from leaveout_server.runtime.scheduler import compute_thread
from leaveout_server.storage.store import Key, check_name


class ModelService(ModelServiceServicer):
    def __init__(self, loader: Loader, metrics: Metrics, most_bytes: int) -> None:
        self._loader, self._catalog, self._metrics, self._most_bytes = loader, loader.catalog, metrics, most_bytes

    def EstimateModel(self, request: pb.EstimateModelRequest, context: ServicerContext) -> pb.EstimateModelResponse:
        return compute_thread().run(lambda: estimate(request, self._catalog.builder.device), context.is_active)

    def FindMissingBlobs(
        self, request: pb.FindMissingBlobsRequest, context: ServicerContext
    ) -> pb.FindMissingBlobsResponse:
        return pb.FindMissingBlobsResponse(digests=self._catalog.store.missing(request.digests))

    def RegisterModel(
        self, requests: Iterator[pb.RegisterModelRequest], context: ServicerContext
    ) -> pb.RegisterModelResponse:
        first = next(requests, None)
        if first is None or not first.HasField("header"):
            raise InvalidArgument("an upload must start with its header")
        name, received = check_name(first.header.name), 0
        self._check_size(first.header.upload_bytes)
        if first.header.upload_bytes > (free := self._catalog.store.disk().free):
            raise ResourceExhausted(
                f"the upload is {gibibytes(first.header.upload_bytes)}, but the store's disk is full, with "
                f"{gibibytes(free)} free; delete models or enlarge it"
            )
        with self._metrics.stages.labels("upload").time(), self._catalog.store.upload(first.header.spec) as upload:
            for request in requests:
                data = request.chunk.data
                self._check_size(received := received + len(data))
                upload.write(request.chunk.digest, data)
            upload.finish()
            info = self._loader.register(name, upload, lambda: not was_cancelled(context))
            return pb.RegisterModelResponse(info=info)

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise ResourceExhausted(f"an upload may be {gibibytes(self._most_bytes)} at most; raise --max-upload")

    def WatchModel(self, request: pb.WatchModelRequest, context: ServicerContext) -> Iterator[pb.WatchModelResponse]:
        key = self._catalog.resolve(request.model, ready=False)
        job = self._loader.load(key)
        for stage, done, total in job.watch():
            yield pb.WatchModelResponse(stage=stage, done=done, total=total)
        job.future.result()
        yield pb.WatchModelResponse(stage="ready", info=self._catalog.info(key))

    def GetModel(self, request: pb.GetModelRequest, context: ServicerContext) -> pb.GetModelResponse:
        return pb.GetModelResponse(info=self._catalog.info(self._catalog.resolve(request.model)))

    def ListModels(self, request: pb.ListModelsRequest, context: ServicerContext) -> Iterator[pb.ListModelsResponse]:
        return (pb.ListModelsResponse(info=info) for info in self._catalog.infos())

    def GetRows(self, request: pb.GetRowsRequest, context: ServicerContext) -> Iterator[pb.GetRowsResponse]:
        if request.HasField("rows") == request.HasField("ids"):
            raise InvalidArgument("name the rows either by number or by id")
        contents = self._catalog.contents(self._catalog.resolve(request.model))
        records = Records(contents, request.packed)
        if request.HasField("ids"):
            rows = records.numbers(tensors.decode(request.ids, "the ids"))
        else:
            rows = some_rows(request.rows, contents).numpy()
        for block in np.split(rows, range(BLOCK_ROWS, len(rows), BLOCK_ROWS)):
            for piece in pieces(len(block), 14 + contents.longest_id + records.largest(block)):
                own = block[piece]
                yield pb.GetRowsResponse(rows=own.tolist(), ids=records.ids(own), data=records.examples(own))

    def DeleteModel(self, request: pb.DeleteModelRequest, context: ServicerContext) -> pb.DeleteModelResponse:
        if bool(request.version) == request.all_versions:
            raise InvalidArgument("name either the version to delete, or all_versions")
        keys = self._catalog.versions(request.name) if request.all_versions else [Key(request.name, request.version)]
        self._loader.deleter.delete(keys)
        return pb.DeleteModelResponse(versions=[key.version for key in keys])
