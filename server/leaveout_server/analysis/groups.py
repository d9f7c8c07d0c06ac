"""What would change if some training rows were left out together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from leaveout.errors import InvalidArgument
from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.influence import NO_GRADIENT, to_host
from leaveout_server.analysis.question import UNSEEN, Posed, Question
from leaveout_server.analysis.removal import NO_MINIMUM, Downdate, Method, refit

LOST = "only the removed rows decide a direction of the parameters that this depends on; add a penalty"
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class GroupEffects:
    """The results for a batch of queries, on the host."""

    before: np.ndarray
    change: np.ndarray
    targets: np.ndarray | None
    undefined: dict[int, str]


class Group:
    """The weights' step on removing the rows `numbers`."""

    def __init__(self, engine: Engine, numbers: Tensor, method: Method) -> None:
        self._engine = engine
        fit = engine.fit
        objective = fit.objective
        if len(numbers) == len(objective.rows):
            raise InvalidArgument("leaving out every training row leaves nothing to fit; keep at least one")
        if method is Method.AUTO:
            method = Method.REFIT if fit.at_optimum else Method.NEWTON
        self.method, self.converged = method, True
        self.step = torch.zeros_like(objective.theta)
        self._lost = self.step.new_zeros(0, len(self.step))  # of unit length by the curvature
        if not len(numbers):
            return
        loss, gradient = objective.loss_and_gradient(objective.theta[None], numbers=numbers)
        self.step = fit.inverse.solve(gradient)[0]
        if method is Method.FIRST_ORDER:
            return
        downdate = self._downdate(numbers)
        self._lost = downdate.directions[downdate.lost]
        if method is Method.NEWTON:
            self.step = self.step + downdate.correction(gradient)[0]
            return
        kept = torch.ones(len(objective.rows), dtype=torch.bool, device="cpu").index_fill_(0, numbers, False)
        steps, reached = refit(
            engine, lambda _, rows: kept[rows][None], loss, gradient, downdate.precondition, _TOLERANCE
        )
        self.step, self.converged = steps[0], bool(reached)

    def _downdate(self, numbers: Tensor) -> Downdate:
        fit = self._engine.fit
        objective, size = fit.objective, len(self.step)
        roots = self.step.new_zeros(0, size)
        for part in objective.rows.map(
            lambda batch: objective.weighted_roots(batch).flat().flatten(0, 1),
            objective.row_bytes(objective.rank, 3 * objective.rank * size),
            numbers,
        ):
            roots = torch.cat([roots, part])
            if len(roots) > size:
                roots = torch.linalg.qr(roots, mode="r").R  # the same RᵀR from fewer rows
        return Downdate(fit, roots[None], fit.inverse.solve(roots)[None])

    def effects(self, question: Question) -> Iterator[GroupEffects]:
        fit = self._engine.fit
        network = fit.objective.network
        moved = network.at(network.theta + self.step)

        def work(posed: Posed) -> GroupEffects:
            if self.method is Method.FIRST_ORDER:
                change = posed.gradients.dot(network.layout.matrices(self.step[None]))[:, 0, 0]
            else:
                change = posed.under(moved) - posed.under(network)
            reasons = {
                NO_GRADIENT: ~change.isfinite(),
                NO_MINIMUM: torch.full_like(change, not self.converged) > 0,
            }
            if fit.inverse.singular or len(self._lost):
                flat = posed.gradients.flat()[:, 0]
                length = torch.linalg.vecdot(flat, fit.inverse.solve(flat)).abs().sqrt()
                reasons |= {
                    LOST: (flat @ self._lost.mT).norm(dim=1) > 1e-5 * length,
                    UNSEEN: fit.inverse.unseen(flat),
                }
            undefined: dict[int, str] = {}
            for reason, applies in reasons.items():
                undefined |= dict.fromkeys(applies.nonzero()[:, 0].tolist(), reason)
                change = change.masked_fill(applies, torch.nan)
            targets = None if posed.targets is None else to_host(posed.targets)
            return GroupEffects(to_host(posed.values), to_host(change), targets, undefined)

        return question.map(work, 2 * self.step.nbytes if fit.inverse.exact else 0)

    def parameter_changes(self) -> Iterator[tuple[str, np.ndarray, str]]:
        """Each parameter's name and change, and why any of it is NaN."""
        sizes = self._lost.abs()
        lost = (sizes > 1e-6 * sizes.amax(1, keepdim=True)).any(0)
        step = self.step.masked_fill(lost | (not self.converged), torch.nan)
        for name, change in self._engine.given.layout.unflatten(step).items():
            reason = (LOST if self.converged else NO_MINIMUM) if change.isnan().any() else ""
            yield name, to_host(change), reason
