"""Takes a stored version to an Engine, computing only what the shelf does not hold."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from leaveout import tensors
from leaveout.errors import InvalidArgument, ResourceExhausted
from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.data_pb2 import REGIME_OPTIMUM, REGIME_PROXIMAL
from leaveout_server.analysis.engine import Engine
from leaveout_server.curvature.fit import Settings, load_or_fit
from leaveout_server.curvature.objective import Objective
from leaveout_server.graph import losses
from leaveout_server.graph.checks import largest_batch
from leaveout_server.graph.rows import Pacer, Rows, Shelf
from leaveout_server.index.choice import INDEXES, choose_index
from leaveout_server.index.tables import Space
from leaveout_server.runtime.assembly import Assembly, assemble, with_curvature
from leaveout_server.runtime.contents import Contents
from leaveout_server.runtime.device import Device
from leaveout_server.runtime.estimate import build_bytes, refusal
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.storage.blocks import Block, BlockRows
from leaveout_server.storage.store import Key


@dataclass(frozen=True)
class Served:
    """A version on the device."""

    engine: Engine
    contents: Contents
    info: pb.ModelInfo

    def rows_of(self, *blocks: Block, noun: str = "query") -> Rows:
        objective = self.engine.fit.objective
        return objective.rows.over(BlockRows(blocks, None, noun, objective.theta.dtype, objective.theta.device))


@dataclass(frozen=True)
class Builder:
    device: Device
    pacer: Pacer
    metrics: Metrics
    make_room: Callable[[int], None]

    def build(self, key: Key, contents: Contents, shelf: Shelf, earlier: pb.ModelInfo | None) -> Served:
        """A version keeps the kinds of curvature and index of any `earlier` build, whatever this server's budget."""
        spec, device, stage = contents.spec, self.device, self.metrics.stages.labels

        def assembled(dtype: torch.dtype) -> Assembly:
            padding = contents.signature.padding(per_token_targets=spec.loss.name == pb.LOSS_NAME_CAUSAL_LM)
            source = BlockRows(contents.blocks, contents.row_weights, "training row", dtype, device.torch, padding)
            rows = Rows(source, self.pacer, device.working_bytes())
            return assemble(spec, contents.finite_weights(), rows, dtype, device.torch)

        with stage("load").time():
            (objective, measures), exact = with_curvature((earlier or spec).curvature, assembled, device.budget)
            objective.rows.working_bytes = device.working_bytes(objective.network.bytes)
            objective.rows.largest_batch = largest_batch(objective.network, objective.loss, objective.rows)
        classes, labels = _class_count(objective), contents.signature.classes
        if labels is not None and len(labels) != classes:
            raise InvalidArgument(f"{len(labels)} labels are named as `classes`, but the model chooses among {classes}")
        if reason := refusal(objective, exact, device):
            raise ResourceExhausted(reason)
        self.make_room(build_bytes(objective, exact))
        l2 = dict(spec.penalty.l2) if spec.HasField("penalty") else None
        with stage("curvature").time():
            fit = load_or_fit(objective, Settings(exact, l2, spec.damping if spec.HasField("damping") else None), shelf)
        with stage("index").time():
            kind = INDEXES[earlier.index] if earlier else choose_index(objective, exact, device.index_bytes)
            self.make_room(min(device.index_bytes, len(objective.rows) * kind.row_bytes(objective)))
            index = kind(fit, Space(shelf, device.index_bytes, device.overflow_bytes))
        engine = Engine(objective.network, fit, index, measures, classes)
        return Served(engine, contents, self._describe(key, contents, engine))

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
                index_bytes=engine.index.tables.bytes,
                recall=engine.index.recall,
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
