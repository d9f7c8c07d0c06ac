"""Damps and inverts the curvature of weights that are not at a minimum."""

from functools import partial

from torch import Tensor

from leaveout.wire.errors import InvalidArgument
from leaveout_server.curvature import defaults
from leaveout_server.curvature.calibration import calibrate
from leaveout_server.curvature.ekfac import Bases, KroneckerInverse, eigendecompose
from leaveout_server.curvature.inverse import Inverse
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.optimum import ExactCurvature
from leaveout_server.curvature.survey import Survey
from leaveout_server.model.layout import as_gradients
from leaveout_server.passes.checkpoints import Checkpoints


def damped_exact(
    objective: Objective, survey: Survey, space: ExactCurvature, damping: float | None
) -> tuple[Inverse, float]:
    """The inverse, and its damping: the given one, or else the default."""
    diagonal = space.diagonal()
    if damping is None and not diagonal.any():
        damping = defaults.damping_without_curvature(objective, survey)
    if damping is None:
        decompose = partial(defaults.lanczos, space.multiply)
        damping = defaults.default_damping(
            objective, survey, lambda: defaults.spectrum(space.square(), len(diagonal)), decompose, defaults.EXACT_SHARE
        )
    if damping is None:
        damping = defaults.TRACE * float(diagonal[diagonal > 0].min())
    if (inverse := space.inverse(objective.l2 + damping)) is None:
        raise InvalidArgument(f"the curvature cannot be inverted with damping={damping:g}; raise it")
    return inverse, damping


def damped_kronecker(
    objective: Objective, survey: Survey, checkpoints: Checkpoints, damping: float | None
) -> tuple[Inverse, float]:
    """As `damped_exact`, for EK-FAC."""
    layout = objective.network.layout
    bases, values = eigendecompose(objective, checkpoints)

    def decompose(vector: Tensor) -> tuple[Tensor, Tensor]:
        return values, Bases.from_state(bases, layout).rotate(as_gradients(layout, vector[None])).flat()[0, 0].square()

    if damping is None and not values.any():
        damping = defaults.damping_without_curvature(objective, survey)
    if damping is None:
        damping = defaults.default_damping(objective, survey, lambda: values, decompose, defaults.KRONECKER_SHARE)
    if damping is None:
        damping = defaults.TRACE * float(values.mean())
    added = objective.l2 + damping
    return calibrate(objective, KroneckerInverse.damped(layout, bases, values, added), added), damping
