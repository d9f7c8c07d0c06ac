"""Damps and inverts the curvature of weights that are not at a minimum."""

from leaveout.errors import InvalidArgument
from leaveout_server.curvature import defaults
from leaveout_server.curvature.calibration import calibrate
from leaveout_server.curvature.ekfac import KroneckerInverse, eigendecompose
from leaveout_server.curvature.inverse import Inverse
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.optimum import Space
from leaveout_server.curvature.survey import Survey
from leaveout_server.graph.rows import Shelf


def damped_exact(objective: Objective, survey: Survey, space: Space, damping: float | None) -> tuple[Inverse, float]:
    """The inverse, and its damping: the given one, or else the default."""
    diagonal = space.diagonal()
    if damping is None and diagonal.any() and defaults.needs_no_help(objective, survey):
        damping = defaults.TRACE * float(diagonal[diagonal > 0].min())
    elif damping is None:
        eigenvalues = defaults.spectrum(space.multiply, diagonal)
        damping = defaults.default_damping(objective, survey, eigenvalues, defaults.EXACT_SHARE)
    if (inverse := space.inverse(objective.l2 + damping)) is None:
        raise InvalidArgument(f"the curvature cannot be inverted with damping={damping:g}; raise it")
    return inverse, damping


def damped_kronecker(objective: Objective, survey: Survey, shelf: Shelf, given: float | None) -> tuple[Inverse, float]:
    """As `damped_exact`, for EK-FAC."""
    bases, values = eigendecompose(objective, shelf)
    damping = defaults.default_damping(objective, survey, values, defaults.KRONECKER_SHARE) if given is None else given
    added = objective.l2 + damping
    inverse = KroneckerInverse.damped(objective.network.layout, bases, values, added)
    return calibrate(objective, inverse, added) if given is None else inverse, damping
