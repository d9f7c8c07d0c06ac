"""The default temperature and damping, for weights that are not at a minimum.

The constants were chosen against real retraining; docs/benchmarks.md says on which models.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.survey import Survey, take_survey
from leaveout_server.graph.rows import seeded_normal

# The share of the curvature's trace that the damping may hide. Kronecker factors already flatten it.
EXACT_SHARE = 0.15
KRONECKER_SHARE = 0.05
TRACE = 1e-9  # of damping, where none is needed
_LEADING_EIGENVALUES = 256


def _is_held(objective: Objective) -> bool:
    """Whether there are enough rows, or a penalty, to decide the weights."""
    return len(objective.theta) <= len(objective.rows) or bool(objective.l2.any())


def is_settled(objective: Objective, survey: Survey) -> bool:
    if survey.gradient is None or survey.noise is None:
        return False
    slope = survey.gradient + objective.l2 * objective.theta
    return _is_held(objective) and bool(slope.norm() <= 1e-4 * survey.noise.norm())


def needs_no_help(objective: Objective, survey: Survey) -> bool:
    """The plain formula serves at a standstill, and for a linear model, whose curvature holds far from its weights."""
    return is_settled(objective, survey) or (objective.network.is_linear and _is_held(objective))


def default_temperature(objective: Objective, survey: Survey) -> float:
    """A network that has memorised its rows has almost no gradient left on them, though they shaped it."""
    if not objective.loss.has_logits or needs_no_help(objective, survey):
        return 1.0
    return 1 + min(1, len(objective.theta) / len(objective.rows)) * survey.confidence


def default_damping(objective: Objective, survey: Survey, eigenvalues: Tensor, share: float) -> float:
    """Solves Σ Λμ/(Λ+μ) = share · ΣΛ for the total μ, of which the penalty may supply some or all."""
    size, rows = len(objective.theta), len(objective.rows)
    trace, l2 = float(eigenvalues.sum()), float(objective.l2.mean())
    if trace <= 0:
        # A loss without curvature, such as L1. A squared loss of this size and slope would have this trace.
        noise = take_survey(objective, slopes=True).noise if survey.noise is None else survey.noise
        assert noise is not None
        trace = rows * float(noise.square().sum()) / (2 * abs(survey.mean_loss) or 1)
        return max(trace / min(size, rows) - l2, 0.0) if trace else 1.0
    if needs_no_help(objective, survey):
        return TRACE * trace / size
    # With many more rows than parameters, the data decide every direction that matters.
    hidden, shares = share * min(1, 10 * size / rows), eigenvalues / trace
    low, high = hidden / size, 1.0
    while high > 1.001 * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if middle * (shares / (shares + middle)).sum() < hidden else (low, middle)
    # A parameter outside the penalty, such as a bias, must not be left with no damping at all.
    return max(high * trace - l2, 1e-3 * high * trace * bool((objective.l2 == 0).any()))


def spectrum(multiply: Callable[[Tensor], Tensor], diagonal: Tensor) -> Tensor:
    """A matrix's leading eigenvalues, then the rest of its trace spread evenly."""
    size = len(diagonal)
    basis = seeded_normal(min(size, _LEADING_EIGENVALUES), size, like=diagonal)
    for _ in range(2):
        basis = torch.linalg.qr(multiply(basis).mT).Q.mT
    leading = torch.linalg.eigvalsh(multiply(basis) @ basis.mT).clamp_min(0)
    rest = (diagonal.sum() - leading.sum()).clamp_min(0) / max(1, size - len(leading))
    return torch.cat([leading, rest.expand(size - len(leading))])
