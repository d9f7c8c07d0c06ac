"""Takes a stored version to an Engine, computing only what the shelf does not hold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from leaveout import tensors
from leaveout.errors import InvalidArgument, ResourceExhausted
from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.data_pb2 import REGIME_OPTIMUM, REGIME_PROXIMAL
from leaveout.v1.graph_pb2 import Graph
from leaveout_server.analysis.engine import Engine
from leaveout_server.curvature.fit import Settings, exact_bytes, exact_is_affordable, load_or_fit
from leaveout_server.curvature.objective import Objective
from leaveout_server.graph import losses
from leaveout_server.graph.checks import largest_batch
from leaveout_server.graph.network import Network
from leaveout_server.graph.program import Program
from leaveout_server.graph.rows import Pacer, Rows, Shelf
from leaveout_server.index.choice import load_or_build_index
from leaveout_server.runtime.contents import Contents
from leaveout_server.runtime.device import Device, gibibytes
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.storage.blocks import Block, BlockRows
from leaveout_server.storage.store import Key

_LOSSES: dict[int, Callable[[], losses.Loss]] = {
    pb.LOSS_NAME_MSE: losses.SquaredError,
    pb.LOSS_NAME_CROSS_ENTROPY: losses.CrossEntropy,
    pb.LOSS_NAME_BINARY_CROSS_ENTROPY: losses.BinaryCrossEntropy,
    pb.LOSS_NAME_POISSON: losses.Poisson,
}


@dataclass(frozen=True)
class Served:
    """A version on the device."""

    engine: Engine
    contents: Contents
    info: pb.ModelInfo

    def query_rows(self, block: Block) -> Rows:
        objective = self.engine.fit.objective
        return objective.rows.over(BlockRows([block], None, "query", objective.theta.dtype, objective.theta.device))


@dataclass(frozen=True)
class Builder:
    device: Device
    pacer: Pacer
    metrics: Metrics
    make_room: Callable[[int], None]

    def build(self, key: Key, contents: Contents, shelf: Shelf) -> Served:
        spec, stage = contents.spec, self.metrics.stages.labels
        with stage("load").time():
            exact = spec.curvature == pb.CURVATURE_EXACT
            objective, measures = self._assemble(contents, torch.float64 if exact else torch.float32)
            if spec.curvature == pb.CURVATURE_UNSPECIFIED and exact_is_affordable(objective):
                exact = True
                objective, measures = self._assemble(contents, torch.float64)
        given = objective.network
        needed = exact_bytes(objective) if exact else 8 * objective.theta.nbytes
        if needed > self.device.budget:
            remedy = "use curvature='ekfac', " * exact
            raise ResourceExhausted(
                f"the curvature of {len(objective.theta):,} parameters needs {gibibytes(needed)}, and the budget is "
                f"{gibibytes(self.device.budget)}; {remedy}score fewer `parameters`, or raise the server's --memory"
            )
        self.make_room(given.bytes + needed)
        l2 = dict(spec.penalty.l2) if spec.HasField("penalty") else None
        with stage("curvature").time():
            fit = load_or_fit(objective, Settings(exact, l2, spec.damping if spec.HasField("damping") else None), shelf)
        with stage("index").time():
            index = load_or_build_index(fit, shelf, self.device.budget // 2, self.make_room)
        engine = Engine(given, fit, index, measures, _class_count(objective))
        return Served(engine, contents, self._describe(key, contents, engine))

    def _assemble(self, contents: Contents, dtype: torch.dtype) -> tuple[Objective, Mapping[str, losses.RowFunction]]:
        spec, device = contents.spec, self.device.torch
        weights: dict[str, Tensor] = {}
        for name, weight in contents.weights():
            if name in spec.parameters and not (weight.is_floating_point() and weight.isfinite().all()):
                raise InvalidArgument(f"the parameter {name!r} must hold finite floats; training may have diverged")
            weights[name] = weight.to(device, dtype if weight.is_floating_point() else None)

        def program(graph: Graph, inputs: int = 2) -> Program:
            return Program(graph, inputs, weights.keys(), dtype, device)

        network = Network(program(spec.graph, len(spec.inputs)), weights, list(spec.parameters))
        if not network.used:
            raise InvalidArgument("the model's output depends on none of the scored parameters; choose others")
        names = contents.signature.names
        loss: losses.Loss
        if spec.loss.HasField("graph"):
            loss = losses.CustomLoss(program(spec.loss.graph), weights)
        elif spec.loss.name == pb.LOSS_NAME_CAUSAL_LM:
            places = {name: place for place, name in enumerate(names)}
            loss = losses.CausalLanguageModel(places.get("input_ids", 0), places.get("attention_mask"))
        else:
            loss = _LOSSES[spec.loss.name]()
        source = BlockRows(contents.blocks, contents.row_weights, "training row", dtype, device)
        rows = Rows(source, self.pacer, self.device.working_bytes)
        rows.largest_batch = largest_batch(network, loss, rows)
        measures = {name: losses.RowFunction(program(graph), weights) for name, graph in spec.measures.items()}
        return Objective(network, loss, rows, network.theta.new_zeros(())), measures

    def _describe(self, key: Key, contents: Contents, engine: Engine) -> pb.ModelInfo:
        fit, info = engine.fit, contents.describe(key)
        info.MergeFrom(
            pb.ModelInfo(
                state=pb.STATE_READY,
                regime=REGIME_OPTIMUM if fit.at_optimum else REGIME_PROXIMAL,
                curvature=pb.CURVATURE_EXACT if fit.inverse.exact else pb.CURVATURE_EKFAC,
                penalty=pb.Penalty(l2={name: value for name, value in fit.l2.items() if value}),
                damping=fit.damping,
                temperature=fit.temperature,
                distance=fit.distance,
                device=str(self.device.torch),
                index=engine.index.kind,
                index_bytes=engine.index.bytes,
                notes=fit.notes(),
            )
        )
        if engine.classes and not info.HasField("classes"):
            info.classes.CopyFrom(tensors.encode(np.arange(engine.classes), packed=False))
        return info


def _class_count(objective: Objective) -> int:
    """How many classes a row's one label is among, or 0 if the model is not that kind of classifier."""
    loss, row = objective.loss, objective.rows.first
    shape = objective.network.footprint(row).output_shape
    if isinstance(loss, losses.BinaryCrossEntropy):
        return 2 * (shape.numel() == 1)
    labelled = row.targets is not None and row.targets.numel() == 1 and not row.targets.is_floating_point()
    classifies = isinstance(loss, losses.CrossEntropy) or (isinstance(loss, losses.CustomLoss) and labelled)
    return shape[0] if classifies and shape and 1 < shape[0] == shape.numel() else 0
