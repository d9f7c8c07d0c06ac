"""The steps that the weights take when rows are removed: first order, Newton, and a refit."""

from collections.abc import Callable
from enum import Enum

import torch
from torch import Tensor

from leaveout_server.analysis.engine import Engine
from leaveout_server.curvature.fit import Fit
from leaveout_server.solvers.lbfgs import Problems, minimise

Precondition = Callable[[Tensor, Tensor], Tensor]  # takes vectors, and which problem each is for

NO_MINIMUM = "the refit did not converge; without these rows the objective may have no minimum, so add a penalty"
NO_SOLUTION = "conjugate gradients did not converge on the Newton step; raise the damping"
REFIT_TOLERANCE = 1e-9
_MOST_NEWTON_PRODUCTS = 500


def newton_by_products(fit: Fit, gradients: Tensor, removed: Tensor) -> tuple[Tensor, Tensor]:
    """The Newton steps where the inverse is only approximate, and which of them were solved for."""
    solution = fit.refine(gradients, _MOST_NEWTON_PRODUCTS, removed)
    return solution.vectors, solution.residuals <= 1e-3


class Method(Enum):
    AUTO = 0
    FIRST_ORDER = 1
    NEWTON = 2
    REFIT = 3
    CAPPED_NEWTON = 4
    REFINED_STEP = 5


class Downdate:
    """The inverse curvature of several problems, each with some rows' Gauss-Newton terms RᵀR taken out.

    By the Woodbury identity it is H⁻¹ + Sᵀ (I − R H⁻¹ Rᵀ)⁻¹ S, with S = R H⁻¹.
    """

    def __init__(self, fit: Fit, roots: Tensor, solved: Tensor) -> None:
        """`roots` is R and `solved` is S, both [problems, terms, parameters]."""
        self._inverse = fit.inverse
        shares, basis = torch.linalg.eigh(roots @ solved.mT)
        self.leverage = shares.sum(1)
        self.directions = basis.mT @ solved
        # Directions that only the removed rows saw.
        self.lost = (1 - shares).abs() <= min(1e-4, max(1e-10, 30 * fit.inverse.precision))
        self._gains = torch.where(self.lost, -1, 1 / (1 - shares))

    @property
    def precision(self) -> float:
        """The relative error to expect of a Newton step."""
        return self._inverse.precision * max(1.0, float(self._gains.abs().max()))

    def correction(self, vectors: Tensor) -> Tensor:
        """What the Newton step adds to H⁻¹ times each problem's vector."""
        return _along(self.directions, self._gains, vectors)

    def precondition(self, vectors: Tensor, which: Tensor) -> Tensor:
        # Removing rows can leave a network's curvature indefinite, but a preconditioner must not be.
        gains = torch.where(self.lost[which], -1, self._gains[which].abs())
        return self._inverse.solve(vectors) + _along(self.directions[which], gains, vectors)


def _along(directions: Tensor, gains: Tensor, vectors: Tensor) -> Tensor:
    return ((torch.linalg.vecdot(directions, vectors[:, None]) * gains)[..., None] * directions).sum(1)


def refit(
    engine: Engine, removed: Tensor, losses: Tensor, gradients: Tensor, precondition: Precondition, tolerance: float
) -> tuple[Tensor, Tensor]:
    """Minimises the objective without each line of `removed`. Returns the steps, and which converged.

    `losses` and `gradients` are the removed rows' own, with w/n.
    """
    fit, known = engine.fit, engine.remembered
    objective, start = fit.objective, fit.objective.theta
    if "slope" not in known:
        known["value"], known["slope"] = objective.value_and_gradient(start[None])

    def evaluate(thetas: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
        # At an optimum the slope and the damping are zero, and this is the objective itself.
        values, slopes = objective.value_and_gradient(thetas, removed[which.cpu()])
        moved = thetas - start
        pull = fit.damping * moved
        return values + torch.linalg.vecdot(pull / 2 - known["slope"], moved), slopes - known["slope"] + pull

    tolerance = max(tolerance, 1e4 * torch.finfo(start.dtype).eps)
    problems = Problems(evaluate, precondition)
    first = known["value"] - losses, -gradients
    if objective.sums:  # then those hold only to first order
        first = evaluate(start.expand_as(gradients), torch.arange(len(gradients), device=start.device))
    minima, reached = minimise(problems, start, *first, tolerance)
    return minima - start, reached
