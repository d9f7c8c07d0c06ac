"""What each training row's own prediction would be had it been left out."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from leaveout_server.analysis.approximate import approximate_leave_one_out
from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.influence import to_host
from leaveout_server.analysis.removal import NO_MINIMUM, REFIT_TOLERANCE, Downdate, Method
from leaveout_server.analysis.row_effects import RowEffects, refit_each, row_effects
from leaveout_server.curvature.ekfac import KroneckerInverse
from leaveout_server.model.autograd import unit_cotangents
from leaveout_server.passes.batches import Batch

_LEVERAGE_ONE = "the row has leverage 1: it alone decides a direction of the parameters, so no refit can predict it"
_NO_OWN_LOSS = "the loss is not defined for this row alone"
# On a log scale the Newton step's relative error is at most about half of how far it moves the outputs.
_TRUSTED_MOVE = 0.01
# The step still to go when a refit stops. It is then taken, which leaves a small share of even that.
_AUTO_TOLERANCE = 5e-3


class _Steps:
    """The first-order and Newton steps for leaving out each row of a batch.

    With J a row's Jacobian, both follow from the small matrix J H⁻¹ Jᵀ, in the space of its own outputs.
    """

    def __init__(self, engine: Engine, batch: Batch) -> None:
        fit = self._fit = engine.fit
        self._batch = batch
        network, loss = fit.objective.network, fit.objective.loss
        trace = network.trace(batch)
        self.outputs = trace.outputs
        jacobians = trace.gradients(unit_cotangents(self.outputs))
        self._jacobians, self._solved = jacobians.flat(), fit.inverse.solve_rows(jacobians, network.layout)
        kernel = _products(self._jacobians, self._solved)
        self._pulls = loss.gradients(self.outputs, batch).reshape(len(batch), 1, -1) * batch.weights[:, None, None]
        roots = loss.roots(self.outputs, batch)
        self._roots = roots.reshape(*roots.shape[:2], -1) * batch.weights.sqrt()[:, None, None]
        downdate = Downdate(fit, self._roots, self._roots @ kernel)
        self.leverage, self.undefined = downdate.leverage, downdate.lost.any(1)
        # What each step does to the row's own outputs, to first order.
        self.first_order = (self._pulls @ kernel)[:, 0]
        self.newton = self.first_order + downdate.correction(self._pulls[:, 0])
        coupling = fit.objective.coupling
        self._through_sums = coupling.gradients(batch.numbers) if coupling else None
        self.shares = coupling.shares(batch.numbers) if coupling else torch.zeros_like(self.leverage)
        if coupling:
            self.first_order, self.newton = (
                torch.linalg.vecdot(self._jacobians, self._step(newton)[:, None]) for newton in (False, True)
            )

    def sizes(self) -> tuple[Tensor, Tensor]:
        """How far the Newton step moves each row's own outputs, and its length by the curvature."""
        span = self.newton.amax(1).clamp_min(0) - self.newton.amin(1).clamp_max(0)
        return span, torch.linalg.vecdot(self._pulls[:, 0], self.newton).abs().sqrt()

    def gradients(self) -> Tensor:
        own = (self._pulls @ self._jacobians)[:, 0]
        return own if self._through_sums is None else own + self._through_sums

    def _step(self, newton: bool) -> Tensor:
        step = (self._pulls @ self._solved)[:, 0]
        if self._through_sums is not None:
            step = step + self._fit.inverse.solve(self._through_sums)
        return step + self.downdate().correction(self.gradients()) if newton else step

    def downdate(self) -> Downdate:
        return Downdate(self._fit, self._roots @ self._jacobians, self._roots @ self._solved)

    def outputs_after(self, newton: bool) -> Tensor:
        network = self._fit.objective.network
        if network.is_linear:
            return self.outputs + (self.newton if newton else self.first_order).reshape(self.outputs.shape)
        return network.own_outputs_at(network.theta + self._step(newton), self._batch)


def _products(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right)[..., None] if left.shape[1] == 1 else left @ right.mT


def _row_bytes(engine: Engine) -> int:
    objective = engine.fit.objective
    terms = objective.footprint.outputs
    needed = objective.footprint.row_bytes(terms, (4 * terms + 4) * len(objective.theta) + 3 * terms**2)
    # On a CPU, smaller batches reuse memory that is already in its cache.
    return 4 * needed if objective.theta.is_cpu else needed


def _typical_move(engine: Engine) -> Tensor:
    """How far a step of unit length moves the outputs of the rows that resist it."""
    if "typical_move" not in engine.remembered:
        rows = engine.fit.objective.rows

        def work(batch: Batch) -> list[Tensor]:
            steps = _Steps(engine, batch)
            span, length = steps.sizes()
            weights = steps.leverage * (length > 1e-8) * ~steps.undefined
            return [(span / length).nan_to_num(0, 0, 0) @ weights, weights.sum()]

        moves, weight = rows.sum(work, _row_bytes(engine), rows.numbers()[:: max(1, len(rows) // 256)])
        engine.remembered["typical_move"] = (moves / weight).nan_to_num(1)
    return engine.remembered["typical_move"]


def _needs_refit(engine: Engine, steps: _Steps, method: Method) -> Tensor:
    fit = engine.fit
    loss, linear = fit.objective.loss, fit.objective.network.is_linear
    automatic = method is Method.AUTO and fit.at_optimum and not (linear and loss.quadratic)
    if automatic and linear and loss.on_log_scale:
        span, length = steps.sizes()
        # The step also leaves out how the sums change the curvature, which is by about the row's share of them.
        error = torch.maximum(span, length * _typical_move(engine)) + 2 * steps.shares
        return ~steps.undefined & (error > _TRUSTED_MOVE)
    return ~steps.undefined & (automatic or method is Method.REFIT)


def _effects(engine: Engine, batch: Batch, method: Method) -> RowEffects:
    objective = engine.fit.objective
    steps, loss = _Steps(engine, batch), objective.loss.plain
    first_order = method is Method.FIRST_ORDER
    refitted = _needs_refit(engine, steps, method)
    outputs, failed = steps.outputs_after(newton=not first_order), torch.zeros_like(refitted)
    if len(chosen := refitted.nonzero()[:, 0]):
        tolerance = _AUTO_TOLERANCE if method is Method.AUTO else REFIT_TOLERANCE
        moved, reached = refit_each(
            engine, batch, chosen, steps.outputs, steps.gradients(), steps.downdate().precondition, tolerance
        )
        own = objective.rows.source.take(batch.numbers[chosen.cpu()])
        outputs[chosen], failed[chosen] = objective.network.own_outputs_at(objective.theta + moved, own), ~reached

    losses = loss.values(steps.outputs, batch)
    if first_order:
        change = torch.linalg.vecdot(loss.gradients(steps.outputs, batch).reshape(len(batch), -1), steps.first_order)
    else:
        change = loss.values(outputs, batch) - losses
    # A change smaller than rounding can come out with either sign.
    change = change * (change.abs() > 16 * torch.finfo(change.dtype).eps * losses.abs())
    reasons = {_NO_OWN_LOSS: ~losses.isfinite(), _LEVERAGE_ONE: steps.undefined, NO_MINIMUM: failed}
    methods = torch.where(refitted, Method.REFIT.value, (Method.FIRST_ORDER if first_order else Method.NEWTON).value)
    return row_effects(batch, losses, losses + change, outputs, steps.leverage, methods, reasons)


def leave_one_out(engine: Engine, numbers: Tensor | None, method: Method) -> Iterator[RowEffects]:
    if isinstance(inverse := engine.fit.inverse, KroneckerInverse):
        return approximate_leave_one_out(engine, inverse, numbers, method)
    return engine.fit.objective.rows.map(lambda batch: _effects(engine, batch, method), _row_bytes(engine), numbers)


def as_model_outputs(engine: Engine, found: RowEffects) -> RowEffects:
    """With probabilities in place of logits, if those are what the model gives."""
    if found.loo_outputs is None:
        return found
    outputs = torch.from_numpy(found.loo_outputs).to(engine.given.theta.device)
    return replace(found, loo_outputs=to_host(engine.link(outputs)))
