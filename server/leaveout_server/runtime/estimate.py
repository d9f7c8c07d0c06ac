"""What a build takes, worked out from shapes alone on torch's `meta` device."""

import functools
import time
from contextlib import suppress

import torch
from torch import Tensor

from leaveout.v1 import data_pb2
from leaveout.v1 import model_service_pb2 as pb
from leaveout.wire import tensors
from leaveout.wire.errors import InvalidArgument
from leaveout_server.curvature.objective import Objective
from leaveout_server.index.kinds import INDEXES
from leaveout_server.model.backend import Model, Placement
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.rows import Rows
from leaveout_server.plan.costs import build_bytes, build_products
from leaveout_server.runtime.assembly import assemble, in_precision, planned
from leaveout_server.runtime.contents import check_settings
from leaveout_server.runtime.device import Device, gibibytes
from leaveout_server.runtime.scheduler import compute_thread

_META = torch.device("meta")
# The share of a device's matrix-product rate that builds reach.
_EFFICIENCY = 0.4


def refusal(objective: Objective, device: Device) -> str:
    needed = build_bytes(objective)
    if needed <= device.budget:
        return ""
    work, remedy = objective.footprint.row_bytes(), "use curvature='ekfac', " * objective.exact
    return (
        f"the build needs {gibibytes(needed)} for {len(objective.theta):,} scored parameters, of which weights take "
        f"{gibibytes(objective.network.bytes)} and one row's work {gibibytes(work)}, but the budget "
        f"is {gibibytes(device.budget)}; {remedy}score fewer `parameters`, shorten the rows, or raise --memory"
    )


def _hollow(outline: data_pb2.Tensor, floats: torch.dtype | None = None, rows: int | None = None) -> Tensor:
    dtype = getattr(torch, tensors.dtype_name(outline.dtype), None)
    shape = list(outline.shape) if rows is None else [rows, *outline.shape[1:]]
    with suppress(RuntimeError):
        if isinstance(dtype, torch.dtype):
            return torch.empty(shape, dtype=floats if floats and dtype.is_floating_point else dtype, device=_META)
    raise InvalidArgument(f"there can be no tensor of shape {shape} and that dtype")


class _HollowRows:
    lengths: Tensor | None = None

    def __init__(self, request: pb.EstimateModelRequest, dtype: torch.dtype) -> None:
        self._rows, self._dtype = request.rows, dtype
        self._inputs = [request.rows.inputs[given.name] for given in request.spec.inputs]
        if not self._inputs or min(self._inputs[0].shape[:1], default=0) < 1:
            raise InvalidArgument("the estimate needs the shape of each input, with at least one row")

    def __len__(self) -> int:
        return self._inputs[0].shape[0]

    def take(self, numbers: Tensor, cut: bool = False) -> Batch:
        inputs = [_hollow(outline, self._dtype, len(numbers)) for outline in self._inputs]
        targets = _hollow(self._rows.targets, self._dtype, len(numbers)) if self._rows.HasField("targets") else None
        return Batch(inputs, targets, torch.empty(len(numbers), dtype=self._dtype, device=_META), numbers, "row", True)

    def on_host(self) -> "_HollowRows":
        return self


@functools.cache
def _products_a_second(device: torch.device, dtype: torch.dtype) -> float:
    size = 768 if device.type == "cpu" else 4096
    matrix, times = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(3):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - start)
    return size**3 / min(times)


def estimate(request: pb.EstimateModelRequest, device: Device) -> pb.EstimateModelResponse:
    spec, weights = request.spec, {name: _hollow(outline) for name, outline in request.weights.items()}
    check_settings(spec, {name: weight.shape for name, weight in weights.items()})

    def assembled(dtype: torch.dtype) -> tuple[Model, Objective]:
        rows = Rows(_HollowRows(request, dtype), compute_thread(), device.working_bytes())
        return assemble(spec, weights, rows, Placement(dtype, _META, device.budget))

    objective = planned(spec, in_precision(spec, assembled, device, None)[1], device, None)
    plan, rate = objective.plan, _products_a_second(device.torch, objective.theta.dtype)
    return pb.EstimateModelResponse(
        plan=plan,
        curvature=plan.curvature,
        index=plan.index,
        index_bytes=len(objective.rows) * INDEXES[plan.index].row_bytes(objective),
        device_bytes=build_bytes(objective),
        budget_bytes=device.budget,
        build_seconds=build_products(objective) / rate / _EFFICIENCY,
        refusal=refusal(objective, device),
    )
