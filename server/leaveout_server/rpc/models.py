"""ModelService."""

from collections.abc import Iterator

from grpc import ServicerContext

from leaveout.errors import InvalidArgument
from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.model_service_pb2_grpc import ModelServiceServicer
from leaveout_server.runtime.catalog import Catalog
from leaveout_server.runtime.compute import compute_thread
from leaveout_server.runtime.estimate import estimate
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.storage.store import check_name


class ModelService(ModelServiceServicer):
    def __init__(self, catalog: Catalog, metrics: Metrics) -> None:
        self._catalog, self._metrics = catalog, metrics

    def EstimateModel(self, request: pb.EstimateModelRequest, context: ServicerContext) -> pb.EstimateModelResponse:
        return compute_thread().run(lambda: estimate(request, self._catalog.device), context.is_active)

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
        name = check_name(first.header.name)
        with (
            self._metrics.stages.labels("upload").time(),
            self._catalog.store.upload(first.header.spec) as upload,
        ):
            for request in requests:
                upload.write(request.chunk.digest, request.chunk.data)
            upload.finish()
            return pb.RegisterModelResponse(info=self._catalog.register(name, upload))

    def WatchModel(self, request: pb.WatchModelRequest, context: ServicerContext) -> Iterator[pb.WatchModelResponse]:
        key = self._catalog.resolve(request.model, ready=False)
        for stage, done, total in self._catalog.watch(key):
            yield pb.WatchModelResponse(stage=stage, done=done, total=total)
        yield pb.WatchModelResponse(stage="ready", info=self._catalog.info(key))

    def GetModel(self, request: pb.GetModelRequest, context: ServicerContext) -> pb.GetModelResponse:
        return pb.GetModelResponse(info=self._catalog.info(self._catalog.resolve(request.model)))

    def ListModels(self, request: pb.ListModelsRequest, context: ServicerContext) -> Iterator[pb.ListModelsResponse]:
        return (pb.ListModelsResponse(info=info) for info in self._catalog.infos())

    def DeleteModel(self, request: pb.DeleteModelRequest, context: ServicerContext) -> pb.DeleteModelResponse:
        keys = self._catalog.delete(request.name, request.version, request.all_versions)
        return pb.DeleteModelResponse(versions=[key.version for key in keys])
