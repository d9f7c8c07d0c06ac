"""Leaving out single rows when the curvature is EK-FAC."""

from collections.abc import Iterator

import torch
from torch import Tensor

from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.removal import NO_MINIMUM, NO_SOLUTION, REFIT_TOLERANCE, Method, newton_by_products
from leaveout_server.analysis.row_effects import RowEffects, refit_each, row_effects
from leaveout_server.curvature.ekfac import KroneckerInverse
from leaveout_server.model.autograd import by_row, unit_cotangents
from leaveout_server.passes.batches import Batch

_FEW_OUTPUTS = 32
# EK-FAC's leverages can pass 1, where a Newton step would change sign.
_LEVERAGE_CAP = 0.5


def _effects(engine: Engine, inverse: KroneckerInverse, batch: Batch, method: Method) -> RowEffects:
    objective = engine.fit.objective
    network, softened, loss = objective.network, objective.loss, objective.loss.plain
    trace = network.trace(batch)
    outputs, count = trace.outputs, trace.outputs[0].numel()
    losses, pulls = loss.values(outputs, batch), softened.gradients(outputs, batch)
    weighted = (pulls * by_row(batch.weights, pulls))[:, None]

    # The first-order step's effect on the row's own outputs.
    if count <= _FEW_OUTPUTS:
        gradients = trace.gradients(torch.cat([weighted, unit_cotangents(outputs)], 1))
        moves = inverse.products_with_first(inverse.rotate(gradients))[:, 1:].reshape(outputs.shape)
    else:
        gradients = trace.gradients(weighted)
        step = inverse.solve_rows(gradients, network.layout)[:, 0]
        moves = network.own_outputs_at(network.theta + step, batch) - outputs
    resisted = _row_sums(moves * softened.curvature(outputs, batch)(moves))
    leverages = (resisted / _row_sums(pulls * moves)).nan_to_num(0, 0, 0).clamp_min(0)

    reasons: dict[str, Tensor] = {}
    methods = torch.full_like(batch.numbers, method.value, device=outputs.device)
    if method is Method.FIRST_ORDER:
        slopes = loss.gradients(outputs, batch)
        if count <= _FEW_OUTPUTS:
            scores = _row_sums(slopes * moves)
        else:
            scores = torch.linalg.vecdot(trace.gradients(slopes[:, None]).flat()[:, 0], step)
        return row_effects(batch, losses, losses + scores, outputs + moves, leverages, methods, reasons)
    if method is Method.AUTO:
        after = outputs + moves / by_row(1 - leverages.clamp_max(_LEVERAGE_CAP), moves)
        methods.fill_(Method.CAPPED_NEWTON.value)
    else:
        flat = (trace.gradients(weighted) if count <= _FEW_OUTPUTS else gradients).flat()[:, 0]
        if method is Method.NEWTON:
            step, reached = newton_by_products(engine.fit, flat, batch.numbers[:, None])
        else:
            everyone = torch.arange(len(batch), device=flat.device)
            step, reached = refit_each(
                engine, batch, everyone, outputs, flat, lambda vectors, _: inverse.solve(vectors), REFIT_TOLERANCE
            )
        reasons = {NO_SOLUTION if method is Method.NEWTON else NO_MINIMUM: ~reached}
        after = network.own_outputs_at(network.theta + step, batch)
    return row_effects(batch, losses, loss.values(after, batch), after, leverages, methods, reasons)


def _row_sums(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).sum(1)


def approximate_leave_one_out(
    engine: Engine, inverse: KroneckerInverse, numbers: Tensor | None, method: Method
) -> Iterator[RowEffects]:
    objective = engine.fit.objective
    count = objective.footprint.outputs
    row_bytes = objective.footprint.dot_bytes(1 + count if count <= _FEW_OUTPUTS else 2, len(inverse.deflation))
    if method in (Method.NEWTON, Method.REFIT):
        row_bytes += 10 * objective.theta.nbytes
    elif count > _FEW_OUTPUTS:
        row_bytes += 5 * objective.theta.nbytes
    return objective.rows.map(lambda batch: _effects(engine, inverse, batch, method), row_bytes, numbers)
