"""The default temperature and damping, for weights that are not at a minimum.

The constants were chosen against real retraining; docs/benchmarks.md says on which models.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.sharing import summed
from leaveout_server.curvature.survey import Survey
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.seeded import seeded_normal

# The share of the curvature's trace that the damping may hide. EK-FAC's spectrum is flatter, so it needs less.
EXACT_SHARE = 0.15
KRONECKER_SHARE = 0.05
TRACE = 1e-9  # of damping, where none is needed
_LEADING_EIGENVALUES = 256
_LANCZOS_STEPS = 128
_LONGEST_STEP = 0.25  # as a share of the weights' length

# Takes a vector to the curvature's eigenvalues, and its squared length along the eigenvector of each.
Decompose = Callable[[Tensor], tuple[Tensor, Tensor]]


def _is_held(objective: Objective) -> bool:
    """Whether there are enough rows, or a penalty, to decide the weights."""
    return len(objective.theta) <= len(objective.rows) or bool(objective.l2.any())


def is_settled(objective: Objective, survey: Survey) -> bool:
    if survey.gradient is None or survey.noise is None:
        return False
    slope = survey.gradient + objective.l2 * objective.theta
    return _is_held(objective) and bool(slope.norm() <= 1e-4 * survey.noise.norm())


def _is_convex_fit(objective: Objective) -> bool:
    """A linear model with weights that the rows decide. It memorises nothing, and may be near its minimum."""
    return objective.network.is_linear and _is_held(objective)


def default_temperature(objective: Objective, survey: Survey) -> float:
    """T = 1 + min(1, d/n)·mean(exp(−ℓ)). It restores the gradients of rows that a network has memorised."""
    if not objective.loss.has_logits or is_settled(objective, survey) or _is_convex_fit(objective):
        return 1.0
    return 1 + min(1, len(objective.theta) / len(objective.rows)) * survey.confidence


def default_damping(
    objective: Objective, survey: Survey, eigenvalues: Callable[[], Tensor], decompose: Decompose, share: float
) -> float | None:
    """What to add to the penalty. None where the weights are at or near a minimum, and need only a trace."""
    size, rows, l2 = len(objective.theta), len(objective.rows), float(objective.l2.mean())
    if is_settled(objective, survey):
        return None
    stopping = _stopping_penalty(objective, survey, decompose) if _is_convex_fit(objective) else None
    if stopping == 0:
        return None
    # With many more rows than parameters, the data decide every direction that matters.
    total = _hiding(eigenvalues(), share * min(1, 10 * size / rows))
    if stopping is not None:
        return float((total * stopping) ** 0.5)
    # A parameter outside the penalty, such as a bias, must not be left with no damping at all.
    return max(total - l2, 1e-3 * total * bool((objective.l2 == 0).any()))


def damping_without_curvature(objective: Objective, survey: Survey) -> float:
    """For a loss such as L1: the mean eigenvalue that a squared loss of the same size and slope would have."""
    size, rows = len(objective.theta), len(objective.rows)
    trace = rows * float(_squared_gradients(objective)[0]) / (2 * abs(survey.mean_loss) or 1)
    return max(trace / min(size, rows) - float(objective.l2.mean()), 0.0) if trace else 1.0


@summed
def _squared_gradients(objective: Objective) -> list[Tensor]:
    def work(batch: Batch) -> list[Tensor]:
        ones = torch.ones_like(batch.weights)
        return [torch.stack([term.squares(ones).sum() for term in objective.row_gradients(batch).terms]).sum()]

    return objective.rows.sum(work, objective.footprint.row_bytes())


def _least(is_enough: Callable[[float], bool], low: float, high: float) -> float:
    while high > 1.001 * low:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _hiding(eigenvalues: Tensor, share: float) -> float:
    """Solves Σ Λμ/(Λ+μ) = share · ΣΛ for μ."""
    trace = float(eigenvalues.sum())
    shares = eigenvalues / trace
    return trace * _least(lambda x: bool(x * (shares / (shares + x)).sum() >= share), share / len(shares), 1.0)


def _stopping_penalty(objective: Objective, survey: Survey, decompose: Decompose) -> float | None:
    """The least damping under which Newton's step is short beside the weights. None if those are all 0.

    Stopping early leaves the flat directions unfitted, as a penalty would, and a long step shows that.
    """
    theta = objective.theta
    gradient = objective.loss_and_gradient(theta[None])[1][0] if survey.gradient is None else survey.gradient
    slope, longest = gradient + objective.l2 * theta, _LONGEST_STEP * float(theta.norm())
    if not longest:
        return None
    if not slope.any():
        return 0.0
    values, squares = decompose(slope)
    values = values.double() + objective.l2.mean()

    def is_short(damping: float) -> bool:
        return bool((squares / (values + damping).square()).sum() <= longest**2)

    most = float(slope.norm()) / longest
    return 0.0 if is_short(TRACE * most) else _least(is_short, TRACE * most, most)


def lanczos(multiply: Callable[[Tensor], Tensor], vector: Tensor) -> tuple[Tensor, Tensor]:
    """A Decompose from a matrix's products: the Ritz values of the vector's Krylov space stand for its eigenvalues."""
    basis = (vector / vector.norm())[None]
    images = multiply(basis)
    while len(basis) < min(len(vector), _LANCZOS_STEPS):
        rest = images[-1:]
        for _ in range(2):
            rest = rest - rest @ basis.mT @ basis
        if rest.norm() <= 1e-10 * images[-1].norm():
            break
        basis = torch.cat([basis, rest / rest.norm()])
        images = torch.cat([images, multiply(basis[-1:])])
    values, vectors = torch.linalg.eigh(images @ basis.mT)
    return values.clamp_min(0), (vectors[0] * vector.norm()).square()


def spectrum(square: Tensor, size: int) -> Tensor:
    """The `size` eigenvalues of a matrix with the same nonzero ones as `square`: the leading, then the rest evenly."""
    basis = seeded_normal(min(len(square), _LEADING_EIGENVALUES), len(square), like=square)
    for _ in range(2):
        basis = torch.linalg.qr(square @ basis.mT).Q.mT
    leading = torch.linalg.eigvalsh(basis @ square @ basis.mT).clamp_min(0)
    rest = (square.trace() - leading.sum()).clamp_min(0) / max(1, size - len(leading))
    return torch.cat([leading, rest.expand(size - len(leading))])
