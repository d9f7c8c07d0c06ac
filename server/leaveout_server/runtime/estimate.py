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
from leaveout_server.curvature import ekfac
from leaveout_server.curvature.fit import exact_bytes, exact_products
from leaveout_server.curvature.objective import Objective
from leaveout_server.index.kinds import choose_index
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.rows import Rows
from leaveout_server.runtime.assembly import Assembly, assemble, with_curvature
from leaveout_server.runtime.contents import check_settings
from leaveout_server.runtime.device import Device, gibibytes
from leaveout_server.runtime.scheduler import compute_thread

_META = torch.device("meta")
# The share of a device's matrix-product rate that builds reach.
_EFFICIENCY = 0.4


def build_bytes(objective: Objective, exact: bool) -> int:
    """The device memory that a build needs at least, apart from its index."""
    curvature = exact_bytes(objective) if exact else ekfac.build_bytes(objective)
    return objective.network.bytes + curvature + objective.row_bytes()


def refusal(objective: Objective, exact: bool, device: Device) -> str:
    needed = build_bytes(objective, exact)
    if needed <= device.budget:
        return ""
    remedy = "use curvature='ekfac', " * exact
    return (
        f"the build needs {gibibytes(needed)} for {len(objective.theta):,} scored parameters, of which weights take "
        f"{gibibytes(objective.network.bytes)} and one row's work {gibibytes(objective.row_bytes())}, but the budget "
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
        return Batch(inputs, targets, torch.empty(len(numbers), dtype=self._dtype, device=_META), numbers, "row")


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

    def assembled(dtype: torch.dtype) -> Assembly:
        rows = Rows(_HollowRows(request, dtype), compute_thread(), device.working_bytes())
        return assemble(spec, weights, rows, dtype, _META, device.budget)

    (objective, *_), exact = with_curvature(spec.curvature, assembled, device.budget)
    index = choose_index(objective, exact, device.index_bytes)
    products = exact_products(objective) if exact else ekfac.build_products(objective)
    return pb.EstimateModelResponse(
        curvature=pb.CURVATURE_EXACT if exact else pb.CURVATURE_EKFAC,
        index=index.kind,
        index_bytes=len(objective.rows) * index.row_bytes(objective),
        device_bytes=build_bytes(objective, exact),
        budget_bytes=device.budget,
        build_seconds=products / _products_a_second(device.torch, objective.theta.dtype) / _EFFICIENCY,
        refusal=refusal(objective, exact, device),
    )
