"""Turns a ModelSpec and its tensors into an objective on a device."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from leaveout.v1 import model_service_pb2 as pb
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.rows import LABELS, MASK
from leaveout_server.backends import backend_for
from leaveout_server.curvature.objective import Objective
from leaveout_server.distributed.world import world_size
from leaveout_server.model import losses
from leaveout_server.model.backend import Model, Placement
from leaveout_server.model.sums import Reweighted
from leaveout_server.passes.rows import Rows
from leaveout_server.plan.planner import IndexMemory, exact_is_affordable, make_plan
from leaveout_server.runtime.device import Device

# Each takes the inputs' positions by name.
_LOSSES: dict[int, Callable[[Mapping[str, int]], losses.Loss]] = {
    pb.LOSS_NAME_MSE: lambda _: losses.SquaredError(),
    pb.LOSS_NAME_CROSS_ENTROPY: lambda _: losses.CrossEntropy(),
    pb.LOSS_NAME_BINARY_CROSS_ENTROPY: lambda _: losses.BinaryCrossEntropy(),
    pb.LOSS_NAME_POISSON: lambda _: losses.Poisson(),
    pb.LOSS_NAME_CAUSAL_LM: lambda at: losses.CausalLanguageModel(at.get("input_ids", 0), at.get(MASK)),
    pb.LOSS_NAME_SEQ2SEQ_LM: lambda at: losses.SequenceToSequence(at.get(LABELS, 0)),
}


def assemble(
    spec: pb.ModelSpec, stored: Mapping[str, Tensor], rows: Rows, on: Placement, mean_weight: float = 1.0
) -> tuple[Model, Objective]:
    """The model on the device, and its objective without a penalty or a plan."""
    model = backend_for(spec).load(spec, stored, on, batch_rows(spec, len(rows)))
    if not model.network.used:
        raise InvalidArgument("the model's output depends on none of the scored parameters; choose others")
    loss = model.loss or _LOSSES[spec.loss.name]({given.name: place for place, given in enumerate(spec.inputs)})
    sums = model.sums
    if not sums and (spec.solver.balanced or spec.solver.averaged):
        sums = Reweighted(loss, spec.class_weights if spec.solver.balanced else (), mean_weight)
    return model, Objective(model.network, loss, rows, model.network.theta.new_zeros(()), sums=sums)


def batch_rows(spec: pb.ModelSpec, count: int) -> int:
    if spec.loss.batch_rows < 0:
        raise InvalidArgument(f"batch_size must be 1 or more, not {spec.loss.batch_rows}")
    return min(count, spec.loss.batch_rows or count)


def loss_scale(spec: pb.ModelSpec, count: int) -> int:
    """How many times the mean of its rows' losses a batch's loss was, when the penalty was added to it."""
    return batch_rows(spec, count) if spec.loss.summed and not spec.loss.HasField("sums") else 1


def in_precision(
    spec: pb.ModelSpec,
    load: Callable[[torch.dtype], tuple[Model, Objective]],
    device: Device,
    earlier: pb.ModelInfo | None,
) -> tuple[Model, Objective]:
    """Loads the model in float64 if its curvature is exact, and otherwise in float32."""
    asked = (earlier or spec).curvature
    if asked != pb.CURVATURE_EXACT:
        single = load(torch.float32)
        if asked == pb.CURVATURE_EKFAC or not exact_is_affordable(single[1], device.budget):
            return single
        del single
    return load(torch.float64)


def planned(spec: pb.ModelSpec, objective: Objective, device: Device, earlier: pb.ModelInfo | None) -> Objective:
    """The objective with its plan. A version keeps what an `earlier` build chose, whatever this server's budget."""
    if earlier and earlier.HasField("plan"):
        plan = copy.copy(earlier.plan)
    else:
        memory = IndexMemory(device.index_bytes, world_size(), spec.index_bytes or None)
        plan = make_plan(objective, backend_for(spec).name, earlier.index if earlier else "", memory)
    plan.batch_bytes = device.working_bytes(objective.network.bytes)
    return replace(objective, plan=plan)
