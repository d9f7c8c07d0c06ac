"""Takes a stored version to an Engine, computing only what is not cached."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.data_pb2 import REGIME_OPTIMUM, REGIME_PROXIMAL
from leaveout.wire import tensors
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.rows import MASK
from leaveout_server.analysis.engine import Engine
from leaveout_server.curvature.fit import Fit
from leaveout_server.curvature.fitting import Settings, load_or_fit
from leaveout_server.curvature.objective import Objective
from leaveout_server.distributed.leader import Leader, ShardedVersion
from leaveout_server.index.base import Index
from leaveout_server.index.coupled import CoupledIndex
from leaveout_server.index.kinds import INDEXES
from leaveout_server.index.tables import IndexStorage, shares
from leaveout_server.model.backend import Model, Placement
from leaveout_server.model.checks import largest_batch
from leaveout_server.model.tasks import task_of
from leaveout_server.passes.checkpoints import Checkpoints
from leaveout_server.passes.errors import OverBudget
from leaveout_server.passes.rows import Rows
from leaveout_server.plan.costs import build_bytes
from leaveout_server.runtime.assembly import assemble, in_precision, loss_scale, planned
from leaveout_server.runtime.checkpoints import CacheCheckpoints
from leaveout_server.runtime.contents import Contents
from leaveout_server.runtime.device import Device
from leaveout_server.runtime.estimate import refusal
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.runtime.scheduler import compute_thread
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


def assembled(
    contents: Contents, checkpoints: Checkpoints | None, device: Device, dtype: torch.dtype
) -> tuple[Model, Objective]:
    padding = contents.signature.padding(per_token_targets=contents.tokens.labels_align)
    source = BlockRows(contents.blocks, contents.row_weights, "training row", dtype, device.torch, padding)
    rows = Rows(source, compute_thread(), device.working_bytes(), checkpoints=checkpoints)
    mean_weight = 1.0 if contents.row_weights is None else float(contents.row_weights.mean())
    on = Placement(dtype, device.torch, device.budget)
    model, objective = assemble(contents.spec, contents.finite_weights(), rows, on, mean_weight)
    rows.working_bytes = device.working_bytes(model.network.bytes)
    return model, objective


def index_of_share(fit: Fit, share: range, device: Device) -> Index:
    objective, rows = fit.objective, fit.objective.rows
    assert rows.checkpoints
    own = replace(fit, objective=replace(objective, rows=rows.part(share), ranks=None))
    storage = IndexStorage(rows.checkpoints, device.index_bytes, device.overflow_bytes, share.start)
    return INDEXES[objective.plan.index](own, storage)


@dataclass(frozen=True)
class Builder:
    device: Device
    metrics: Metrics
    make_room: Callable[[int], None]
    leader: Leader | None  # of the other ranks, if there are any

    def _loaded(
        self, contents: Contents, checkpoints: Checkpoints | None, earlier: pb.ModelInfo | None
    ) -> tuple[Model, Objective]:
        load = functools.partial(assembled, contents, checkpoints, self.device)
        model, objective = in_precision(contents.spec, load, self.device, earlier)
        objective.rows.largest_batch = largest_batch(objective.network, objective.loss, objective.rows)
        return model, planned(contents.spec, objective, self.device, earlier)

    def with_plan(self, contents: Contents, info: pb.ModelInfo) -> pb.ModelInfo:
        """`info` with a plan, for a version that was stored without one. It keeps its curvature and index."""
        info = copy.copy(info)
        info.plan.CopyFrom(self._loaded(contents, None, info)[1].plan)
        return info

    def build(
        self, key: Key, contents: Contents, checkpoints: CacheCheckpoints, earlier: pb.ModelInfo | None
    ) -> Served:
        spec, device, stage = contents.spec, self.device, self.metrics.stages.labels
        with stage("load").time():
            model, objective = self._loaded(contents, checkpoints, earlier)
        task = task_of(
            objective.loss, objective.footprint.output_shape, objective.rows.first.targets, _padding(contents)
        )
        classes, labels = task.classes, contents.signature.classes
        if labels is not None and len(labels) != classes:
            raise InvalidArgument(f"{len(labels)} labels are named as `classes`, but the model chooses among {classes}")
        if spec.class_weights and not (len(spec.class_weights) == classes and min(spec.class_weights) >= 0):
            raise InvalidArgument(f"class weights must be {classes} numbers of 0 or more")
        if reason := refusal(objective, device):
            raise OverBudget(reason)
        self.make_room(build_bytes(objective))
        # The other ranks would not know the sums that a custom loss gives each row's loss from.
        leader = None if spec.loss.HasField("sums") else self.leader
        parts = shares(contents.count, objective.plan.chunk_rows, leader.world.size if leader else 1)
        sharded = ShardedVersion(leader, key, objective, parts) if leader else None
        with stage("curvature").time():
            fit = load_or_fit(replace(objective, ranks=sharded), _settings(spec, contents.count), checkpoints)
        with stage("index").time():
            self.make_room(min(device.index_bytes, len(parts[0]) * INDEXES[objective.plan.index].row_bytes(objective)))
            build_own = functools.partial(index_of_share, fit, parts[0], device)
            index = sharded.index(fit, build_own, checkpoints.note) if sharded else build_own()
        index = CoupledIndex(index, fit) if fit.objective.coupling else index
        engine = Engine(model.network, fit, index, model.measures, task, model.link, spec.class_weights)
        return Served(engine, contents, self._describe(key, contents, engine))

    def _describe(self, key: Key, contents: Contents, engine: Engine) -> pb.ModelInfo:
        fit, info = engine.fit, contents.describe(key)
        scale, caveats = loss_scale(contents.spec, contents.count), _caveats(contents.spec, fit)
        info.MergeFrom(
            pb.ModelInfo(
                state=pb.STATE_READY,
                regime=REGIME_OPTIMUM if fit.at_optimum else REGIME_PROXIMAL,
                curvature=fit.objective.plan.curvature,
                penalty=pb.Penalty(l2={name: value * scale for name, value in fit.l2.items() if value}),
                damping=fit.damping,
                temperature=fit.temperature,
                distance=fit.distance,
                device=str(self.device.torch),
                index=fit.objective.plan.index,
                plan=fit.objective.plan,
                index_bytes=engine.index.bytes,
                recall=engine.index.recall,
                notes=[*fit.notes(), *caveats],
                caveats=caveats,
            )
        )
        if engine.task.classes and not info.HasField("classes"):
            info.classes.CopyFrom(tensors.encode(np.arange(engine.task.classes), packed=False))
        return info


def _settings(spec: pb.ModelSpec, count: int) -> Settings:
    scale = loss_scale(spec, count)
    return Settings(
        l2={name: value / scale for name, value in spec.penalty.l2.items()} if spec.HasField("penalty") else None,
        damping=spec.damping if spec.HasField("damping") else None,
        solved=spec.HasField("solver"),
        guessed_batch=spec.loss.summed and not spec.loss.batch_rows and any(spec.penalty.l2.values()),
    )


def _caveats(spec: pb.ModelSpec, fit: Fit) -> list[str]:
    """Why an estimator's answers are not simply those of fitting it again, if they are not."""
    if fit.stopped_early:
        return [
            f"the solver stopped short of its minimum, where a training output differs by up to {fit.distance:.2g}; "
            "changes are those of fits that reach it, so scale the columns or raise max_iter to match them"
        ]
    if (
        fit.at_optimum
        or not spec.HasField("solver")
        or spec.HasField("damping")
        or spec.curvature == pb.CURVATURE_EKFAC
    ):
        return []
    cause = (
        "some rows are separable and have no penalty" if fit.inverse.exact else "it is too large for exact curvature"
    )
    return [f"no minimum of the estimator was found, as {cause}; answers are estimates, and not refits"]


def _padding(contents: Contents) -> tuple[int, int] | None:
    names, preparation = contents.signature.names, contents.spec.preparation
    if MASK in names:
        return names.index(MASK), 0
    return (0, preparation.text.pad_id) if preparation.HasField("text") else None
