"""The ways to run a model. Each fulfils the protocols of `model`."""

from leaveout.v1.model_service_pb2 import ModelSpec
from leaveout_server.backends.graph.backend import GraphBackend
from leaveout_server.model.backend import Backend


def backend_for(spec: ModelSpec) -> Backend:
    return GraphBackend()
