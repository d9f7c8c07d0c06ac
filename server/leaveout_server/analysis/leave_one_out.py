"""What each training row's own prediction would be had it been left out."""

from collections.abc import Iterator

import torch
from torch import Tensor

from leaveout_server.analysis.approximate import approximate_leave_one_out
from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.removal import NO_MINIMUM, REFIT_TOLERANCE, Downdate, Method
from leaveout_server.analysis.row_effects import RowEffects, refit_each, row_effects
from leaveout_server.curvature.ekfac import KroneckerInverse
from leaveout_server.curvature.objective import by_row
from leaveout_server.graph.rows import Batch

_LEVERAGE_ONE = "the row has leverage 1: it alone decides a direction of the parameters, so no refit can predict it"
# On a log scale the Newton step's relative error is at most about half of how far it moves the outputs.
_TRUSTED_MOVE = 0.01
_AUTO_TOLERANCE = 3e-4


class _Steps:
    """The first-order and Newton steps for leaving out each row of a batch."""

    def __init__(self, engine: Engine, batch: Batch) -> None:
        fit = engine.fit
        network, loss = fit.objective.network, fit.objective.loss
        self.trace = trace = network.trace(batch)
        self.outputs = trace.outputs
        slopes = loss.gradients(self.outputs, batch)[:, None]
        roots = loss.roots(self.outputs, batch)
        both = trace.gradients(
            torch.cat([slopes * by_row(batch.weights, slopes), roots * by_row(batch.weights.sqrt(), roots)], 1)
        )
        flat, solved = both.flat(), fit.inverse.solve_rows(both, network.layout)
        self.gradients, self.first_order = flat[:, 0], solved[:, 0]
        self.downdate = Downdate(fit, flat[:, 1:], solved[:, 1:])
        self.newton = self.first_order + self.downdate.correction(self.gradients)
        self.undefined = self.downdate.lost.any(1)

    def moves(self, engine: Engine, batch: Batch) -> tuple[Tensor, Tensor]:
        """How far the Newton step moves each row's own outputs, and its length by the curvature."""
        network = engine.fit.objective.network
        change = (network.own_outputs_at(network.theta + self.newton, batch) - self.outputs).reshape(len(batch), -1)
        span = change.amax(1).clamp_min(0) - change.amin(1).clamp_max(0)
        return span, torch.linalg.vecdot(self.gradients, self.newton).abs().sqrt()


def _row_bytes(engine: Engine) -> int:
    objective = engine.fit.objective
    terms = objective.rank + 1
    needed = objective.row_bytes(terms, (4 * terms + 4) * len(objective.theta) + 3 * terms**2)
    # On a CPU, smaller batches reuse memory that is already in its cache.
    return 4 * needed if objective.theta.is_cpu else needed


def _typical_move(engine: Engine) -> Tensor:
    """How far a step of unit length moves the outputs of the rows that resist it."""
    if "typical_move" not in engine.remembered:
        rows = engine.fit.objective.rows

        def work(batch: Batch) -> list[Tensor]:
            steps = _Steps(engine, batch)
            span, length = steps.moves(engine, batch)
            weights = steps.downdate.leverage * (length > 1e-8) * ~steps.undefined
            return [(span / length).nan_to_num(0, 0, 0) @ weights, weights.sum()]

        moves, weight = rows.sum(work, _row_bytes(engine), rows.numbers()[:: max(1, len(rows) // 256)])
        engine.remembered["typical_move"] = (moves / weight).nan_to_num(1)
    return engine.remembered["typical_move"]


def _needs_refit(engine: Engine, batch: Batch, steps: _Steps, method: Method) -> Tensor:
    fit = engine.fit
    loss, linear = fit.objective.loss, fit.objective.network.is_linear
    automatic = method is Method.AUTO and fit.at_optimum and not (linear and loss.quadratic)
    if automatic and linear and loss.on_log_scale:
        span, length = steps.moves(engine, batch)
        return ~steps.undefined & (torch.maximum(span, length * _typical_move(engine)) > _TRUSTED_MOVE)
    return ~steps.undefined & (automatic or method is Method.REFIT)


def _effects(engine: Engine, batch: Batch, method: Method) -> RowEffects:
    objective = engine.fit.objective
    steps, loss = _Steps(engine, batch), objective.loss.plain
    first_order = method is Method.FIRST_ORDER
    refitted = _needs_refit(engine, batch, steps, method)
    step, failed = (steps.first_order if first_order else steps.newton).clone(), torch.zeros_like(refitted)
    if len(chosen := refitted.nonzero()[:, 0]):
        tolerance = _AUTO_TOLERANCE if method is Method.AUTO else REFIT_TOLERANCE
        step[chosen], reached = refit_each(
            engine, batch, chosen, steps.outputs, steps.gradients, steps.downdate.precondition, tolerance
        )
        failed[chosen] = ~reached

    losses = loss.values(steps.outputs, batch)
    outputs = objective.network.own_outputs_at(objective.theta + step, batch)
    if first_order:
        own = steps.trace.gradients_of(lambda live: loss.values(live, batch))[1]
        change = torch.linalg.vecdot(own.flat()[:, 0], step)
    else:
        change = loss.values(outputs, batch) - losses
    # A change smaller than rounding can come out with either sign.
    change = change * (change.abs() > 16 * torch.finfo(change.dtype).eps * losses.abs())
    reasons = {_LEVERAGE_ONE: steps.undefined, NO_MINIMUM: failed}
    methods = torch.where(refitted, Method.REFIT.value, (Method.FIRST_ORDER if first_order else Method.NEWTON).value)
    return row_effects(batch, losses, losses + change, outputs, steps.downdate.leverage, methods, reasons)


def leave_one_out(engine: Engine, numbers: Tensor | None, method: Method) -> Iterator[RowEffects]:
    if isinstance(inverse := engine.fit.inverse, KroneckerInverse):
        return approximate_leave_one_out(engine, inverse, numbers, method)
    return engine.fit.objective.rows.map(lambda batch: _effects(engine, batch, method), _row_bytes(engine), numbers)
