"""What would change if some training rows were left out together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from leaveout.wire.errors import InvalidArgument
from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.influence import NO_GRADIENT, marked, to_host
from leaveout_server.analysis.question import UNSEEN, QueryBatch, Question
from leaveout_server.analysis.removal import (
    NO_MINIMUM,
    NO_SOLUTION,
    REFIT_TOLERANCE,
    Downdate,
    Method,
    newton_by_products,
    refit,
)
from leaveout_server.curvature.fit import Fit
from leaveout_server.model.autograd import by_row

LOST = "only the removed rows decide a direction of the parameters that this depends on; add a penalty"
_REFINING_STEPS = 4


@dataclass(frozen=True)
class GroupEffects:
    """The results for a batch of queries, on the host."""

    before: np.ndarray
    change: np.ndarray
    targets: np.ndarray | None
    undefined: dict[int, str]


def best_method(fit: Fit) -> Method:
    """What "auto" means for a group. Away from an optimum, these matched real retraining best."""
    if fit.at_optimum:
        return Method.REFIT
    if fit.inverse.exact or fit.settled:
        return Method.NEWTON
    return Method.REFINED_STEP if fit.objective.plan.refine_groups else Method.FIRST_ORDER


class Group:
    """The weights' step on removing the rows `numbers`."""

    def __init__(self, engine: Engine, numbers: Tensor, method: Method) -> None:
        self._engine = engine
        fit = engine.fit
        objective = fit.objective
        if len(numbers) == len(objective.rows):
            raise InvalidArgument("leaving out every training row leaves nothing to fit; keep at least one")
        if method is Method.AUTO:
            method = best_method(fit)
        self.method, self._failure = method, ""
        self._without: Downdate | None = None
        self.step = torch.zeros_like(objective.theta)
        self._lost = self.step.new_zeros(0, len(self.step))  # of unit length by the curvature
        if not len(numbers):
            return
        loss, gradient = objective.loss_and_gradient(objective.theta[None], numbers=numbers)
        if objective.coupling:
            gradient = (
                gradient + objective.coupling.features[numbers.to(gradient.device)].sum(0) @ objective.coupling.pulls
            )
        self.step = fit.inverse.solve(gradient)[0]
        if method is Method.FIRST_ORDER:
            return
        if method is Method.REFINED_STEP:
            self.step = fit.refine(gradient, _REFINING_STEPS).vectors[0]
            return
        removed = numbers.sort().values[None]
        downdate = self._without = self._downdate(numbers) if fit.inverse.exact else None
        if downdate:
            self._lost = downdate.directions[downdate.lost]
        # For least squares the Newton step is the refit, unless rounding spoils it.
        least_squares = fit.at_optimum and objective.network.is_linear and objective.loss.quadratic
        if method is Method.REFIT and not (least_squares and downdate and downdate.precision <= REFIT_TOLERANCE):
            precondition = downdate.precondition if downdate else lambda vectors, _: fit.inverse.solve(vectors)
            (self.step,), reached = refit(engine, removed, loss, gradient, precondition, REFIT_TOLERANCE)
            self._failure = "" if reached else NO_MINIMUM
        elif downdate:
            self.step = self.step + downdate.correction(gradient)[0]
        else:
            (self.step,), reached = newton_by_products(fit, gradient, removed)
            self._failure = "" if reached else NO_SOLUTION

    def _downdate(self, numbers: Tensor) -> Downdate:
        fit = self._engine.fit
        objective, size = fit.objective, len(self.step)
        roots = self.step.new_zeros(0, size)
        for part in objective.rows.map(
            lambda batch: objective.weighted_roots(batch).flat().flatten(0, 1),
            objective.footprint.row_bytes(objective.rank, 3 * objective.rank * size),
            numbers,
        ):
            roots = torch.cat([roots, part])
            if len(roots) > size:
                roots = torch.linalg.qr(roots, mode="r").R  # the same RᵀR from fewer rows
        return Downdate(fit, roots[None], fit.inverse.solve(roots)[None])

    def solve(self, vector: Tensor) -> Tensor:
        """H⁻¹ times a vector, with the group's curvature taken out of H where that is known."""
        solved = self._engine.fit.inverse.solve(vector[None])
        return (solved + self._without.correction(vector[None]) if self._without else solved)[0]

    def effects(self, question: Question) -> Iterator[GroupEffects]:
        fit = self._engine.fit
        network = fit.objective.network
        moved = network.at(network.theta + self.step)

        def work(queries: QueryBatch) -> GroupEffects:
            if self.method is Method.FIRST_ORDER:
                change = queries.gradients.dot(network.layout.matrices(self.step[None]))[:, 0, 0]
            else:
                change = queries.under(moved) - queries.under(network)
            reasons = {
                NO_GRADIENT: ~change.isfinite(),
                self._failure: torch.full_like(change, bool(self._failure)) > 0,
            }
            if fit.inverse.singular or len(self._lost):
                flat = queries.gradients.flat()[:, 0]
                length = torch.linalg.vecdot(flat, fit.inverse.solve(flat)).abs().sqrt()
                reasons |= {
                    LOST: (flat @ self._lost.mT).norm(dim=1) > 1e-5 * length,
                    UNSEEN: fit.inverse.unseen(flat),
                }
            undefined, (change,) = marked(reasons, np.arange(len(change)), change)
            targets = None if queries.targets is None else to_host(queries.targets)
            return GroupEffects(to_host(queries.values), to_host(change), targets, undefined)

        return question.map(work, 2 * self.step.nbytes if fit.inverse.exact else 0)

    def parameter_changes(self) -> Iterator[tuple[str, np.ndarray, str]]:
        """Each parameter's name and change, and why any of it is NaN."""
        layout = self._engine.fit.objective.network.layout
        free = {name: part.abs() for name, part in layout.unflatten(self._lost).items()}
        floor = 1e-6 * self._lost.abs().amax(1)
        for name, change in layout.unflatten(self.step).items():
            lost = (free[name] > by_row(floor, free[name])).any(0) | bool(self._failure)
            yield name, to_host(change.masked_fill(lost, torch.nan)), (self._failure or LOST) if lost.any() else ""
