"""Makes a version's plan."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from leaveout.v1.model_service_pb2 import CURVATURE_EKFAC, CURVATURE_EXACT, Plan
from leaveout.wire.errors import InvalidArgument
from leaveout_server.curvature.objective import Objective
from leaveout_server.index.factored import FactoredIndex
from leaveout_server.index.kinds import INDEXES
from leaveout_server.index.sketch import SketchIndex, sketch_bytes
from leaveout_server.index.whole import WholeIndex
from leaveout_server.passes.rows import BLOCK_ROWS
from leaveout_server.plan import budgets, costs

_SHARES, _FEWEST_SHARED_ROWS = 16, 256


class IndexMemory(NamedTuple):
    device: int  # on one rank
    ranks: int
    limit: int | None  # the caller's


def exact_is_affordable(objective: Objective, memory: int) -> bool:
    """`objective` is in float32, so it would take twice the memory."""
    size, linear = costs.exact_bytes(objective), objective.network.is_linear
    return (
        size + 2 * (objective.network.bytes + objective.footprint.row_bytes()) <= memory
        and size <= (budgets.LINEAR_EXACT_BYTES if linear else budgets.EXACT_BYTES)
        and costs.exact_products(objective) <= (budgets.LINEAR_EXACT_PRODUCTS if linear else budgets.EXACT_PRODUCTS)
    )


def make_plan(objective: Objective, backend: str, index: str, memory: IndexMemory) -> Plan:
    """The curvature is exact if `objective` is in float64. Unless an `index` is named, one is chosen."""
    rows, size, products = len(objective.rows), len(objective.theta), objective.pass_products
    exact = objective.theta.dtype == torch.float64
    layers = zip(objective.network.layout.layers, objective.footprint.single, strict=True)
    formed = rows * sum(layer.size for layer, single in layers if not single)
    plan = Plan(
        backend=backend,
        curvature=CURVATURE_EXACT if exact else CURVATURE_EKFAC,
        precision=str(objective.theta.dtype).removeprefix("torch."),
        sketch_side=min(budgets.SKETCH_SIDE, 4 * math.ceil(size ** (1 / 3) / 4)),  # so that bits fill whole words
        survey_gradient=exact or products <= budgets.SURVEY_PRODUCTS,
        refine_groups=not exact and products <= budgets.REFINING_PRODUCTS,
        hold_out_suspects=exact or formed <= budgets.HELD_OUT_ELEMENTS,
        validation_rows=int(budgets.VALIDATION_PRODUCTS * rows / max(1, products)),
    )
    if not exact:
        plan.MergeFrom(_kronecker_plan(objective))
    objective = replace(objective, plan=plan)
    if not index:
        plan.sketch_side = min(plan.sketch_side, _widest_side(rows, memory))
    plan.index = index or choose_index(objective, memory)
    if (needed := rows * INDEXES[plan.index].row_bytes(objective)) > (memory.limit or needed):
        remedy = "raise it, or pass curvature='ekfac', which allows a sketch" if exact else "raise it"
        raise InvalidArgument(
            f"the index needs at least {needed:,} bytes, but index_bytes is {memory.limit:,}; {remedy}"
        )
    # It does not depend on the number of ranks, so any number can use the same chunks.
    most = min(
        budgets.CHUNK_BYTES // INDEXES[plan.index].row_bytes(objective), max(_FEWEST_SHARED_ROWS, rows // _SHARES)
    )
    plan.chunk_rows = 2 ** max(0, min(BLOCK_ROWS, most).bit_length() - 1)
    plan.sketch_side *= plan.index == SketchIndex.kind
    return plan


def _kronecker_plan(objective: Objective) -> Plan:
    rows, size, rank, products = len(objective.rows), len(objective.theta), objective.rank, objective.pass_products
    footprint, each, few = objective.footprint, costs.gradient_products(objective), rank <= budgets.FEW_OUTPUTS
    # The exact Fisher matrix takes a backward pass for each output, which is little where all layers stay factored.
    factored = all(footprint.single) and footprint.forward <= 2 * footprint.products
    exact_fisher = rank == 1 or (few and (factored or rank * each <= budgets.FISHER_PRODUCTS))
    samples = min(8, math.ceil((budgets.SAMPLES if few else budgets.WIDE_SAMPLES) / rows))
    affordable_rows = int(rows * budgets.FISHER_PRODUCTS / max(1, products))
    deflated = few and size <= budgets.DEFLATION_PARAMETERS and products <= budgets.DEFLATION_PRODUCTS
    thorough = size <= budgets.THOROUGH_PARAMETERS and rank * each <= budgets.THOROUGH_PRODUCTS
    calibration_rows = int(budgets.CALIBRATION_PRODUCTS // (products // rows + size))
    return Plan(
        fisher_samples=0 if exact_fisher else samples if samples * each <= budgets.FISHER_PRODUCTS else 1,
        factor_rows=min(rows, max(budgets.FACTOR_ROWS, affordable_rows)),
        eigenvalue_rows=min(rows, max(budgets.EIGENVALUE_ROWS, affordable_rows)),
        deflation_blocks=(4 if thorough else 2) if deflated else 0,
        calibration_rows=min(max(32, min(1024, calibration_rows)), math.ceil(rows / 2)),
        calibration_probes=max(1, min(32, budgets.PROBE_ELEMENTS // size)),
    )


def _widest_side(rows: int, memory: IndexMemory) -> int:
    """Of a sketch that fits. Unasked, it narrows only so far, and the rest is scanned from the cache."""
    room = (memory.limit or memory.device * memory.ranks) // rows
    fitting = max(side for side in range(0, budgets.SKETCH_SIDE + 1, 4) if not side or sketch_bytes(side) <= room)
    return max(fitting, budgets.NARROWEST_ASKED_SIDE if memory.limit else budgets.NARROWEST_SIDE)


def choose_index(objective: Objective, memory: IndexMemory) -> str:
    rows, limit = len(objective.rows), memory.limit or math.inf
    device_bytes = min(memory.device, limit)
    whole, factored, sketch = (rows * kind.row_bytes(objective) for kind in (WholeIndex, FactoredIndex, SketchIndex))
    # Whole gradients need no solve for each query, which is worth some memory.
    lossless = WholeIndex if whole <= max(factored, min(device_bytes, max(3 * factored, 2**24))) else FactoredIndex
    size = whole if lossless is WholeIndex else factored
    small = size <= min(device_bytes, budgets.UNSKETCHED_BYTES) or size <= min(2 * sketch, limit)
    return (lossless if objective.exact or small else SketchIndex).kind
