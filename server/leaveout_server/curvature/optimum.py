"""Decides whether the weights are at a minimum, and finds it to the last digit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from leaveout_server.curvature.dense import ParameterSpace
from leaveout_server.curvature.inverse import Inverse
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.products import gauss_newton_product, hessian_product
from leaveout_server.curvature.row_space import RowSpace
from leaveout_server.curvature.sharing import joined
from leaveout_server.curvature.survey import Survey, take_survey
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.seeded import seeded_normal
from leaveout_server.solvers.conjugate_gradients import conjugate_gradients
from leaveout_server.solvers.lbfgs import Problems, minimise

# How far the outputs may move, as a root mean square: in nats for logits and log means, else as a
# share of their spread.
_LOG_SCALE_BOUND = 0.04
_SPREAD_BOUND = 0.02
# Curvature taken this near the minimum, as a share of the bound, is as good as curvature at it.
_CLOSE_ENOUGH = 1e-8
_MOST_HESSIAN_PARAMETERS = 8192
_MOST_DESCENTS, _PROBING_STEPS = 12, 10
NO_LOSS = 1e-6  # a classifier with less has separated its classes

ExactCurvature = ParameterSpace | RowSpace


@dataclass(frozen=True)
class Optimum:
    objective: Objective  # at the minimum
    inverse: Inverse
    distance: float


def gauss_newton_curvature(objective: Objective) -> ExactCurvature:
    if in_row_space(len(objective.rows) * objective.rank, len(objective.theta)):
        return RowSpace(objective)
    return ParameterSpace.gauss_newton(objective)


def in_row_space(roots: int, parameters: int) -> bool:
    # A small matrix is cheap either way, and keeps more digits in parameter space.
    return roots < parameters and parameters > 512


def could_have_optimum(objective: Objective) -> bool:
    """False for a network with more unpenalised parameters than rows × outputs, which has no isolated minimum."""
    return objective.network.is_linear or int((objective.l2 == 0).sum()) <= len(objective.rows) * objective.rank


def _bound(objective: Objective, survey: Survey) -> float:
    return _LOG_SCALE_BOUND if objective.loss.on_log_scale else _SPREAD_BOUND * survey.spread


def _minimised(
    objective: Objective, solver: Callable[[Tensor], Tensor], tolerance: float, most_steps: int = 200
) -> tuple[Objective, bool]:
    problem = Problems(lambda thetas, _: objective.value_and_gradient(thetas), lambda vectors, _: solver(vectors))
    start = objective.value_and_gradient(objective.theta[None])
    (minimum,), (reached,) = minimise(problem, objective.theta, *start, tolerance, most_steps)
    return objective.at(minimum), bool(reached)


def is_stationary(objective: Objective, survey: Survey, space: ExactCurvature) -> bool:
    """Whether Newton's step hardly moves the training outputs."""
    assert survey.gradient is not None
    if (solver := space.rough_solver(objective.l2)) is None:
        return False
    step = solver((survey.gradient + objective.l2 * objective.theta)[None])[0]
    return _movement(objective, objective.theta - step).typical <= _bound(objective, survey)


def descend(objective: Objective, survey: Survey, space: ExactCurvature) -> tuple[Optimum | None, float]:
    """Follows a convex objective to its minimum, however far. Also returns the mean loss where that ended."""
    there = objective
    for _ in range(_MOST_DESCENTS):
        objective.rows.scheduler.pause("looking for the optimum")
        if (solver := space.rough_solver(objective.l2)) is None:
            break
        there = _minimised(there, solver, 1e-4, 25)[0].linearised()
        survey, space = take_survey(there, slopes=True), gauss_newton_curvature(there)
        if optimum := find_optimum(there, survey, space):
            return replace(optimum, distance=_movement(objective, optimum.objective.theta).largest), survey.mean_loss
        if survey.mean_loss < NO_LOSS and objective.loss.has_logits and not objective.l2.any():
            break
    return None, survey.mean_loss


def find_optimum(objective: Objective, survey: Survey, space: ExactCurvature) -> Optimum | None:
    """The minimum near the given weights and H⁻¹ there, if there is one. `space` is their Gauss-Newton matrix."""
    assert survey.gradient is not None and survey.noise is not None
    theta, l2, loss = objective.theta, objective.l2, objective.loss
    bound = _bound(objective, survey)

    gradient = (survey.gradient + l2 * theta)[None]
    solver = space.rough_solver(l2)
    if solver is None or (first := _movement(objective, theta - solver(gradient)[0])).typical > 2 * bound:
        return None
    try:
        needs_hessian = not _gauss_newton_is_hessian(objective)
    except RuntimeError as error:
        if "not implemented" not in str(error):
            raise
        return None  # an operator without a second derivative
    if needs_hessian:
        if len(theta) > _MOST_HESSIAN_PARAMETERS or _curves_down(objective, space, solver, gradient):
            return None
        space = ParameterSpace.hessian(objective)
        if (solver := space.rough_solver(l2)) is None:
            return None

    there, settles_within = objective, bound / 10
    if first.largest > _CLOSE_ENOUGH * bound:
        there, reached = _minimised(objective, solver, _CLOSE_ENOUGH * bound / first.largest)
        if _movement(objective, there.theta).typical > bound:
            return None
        # Rounding can stop the search short of its tolerance. Newton's step must then show that it was only that.
        settles_within = settles_within if reached else bound / 1e4
        there = there.linearised()
        if not (loss.quadratic and objective.network.is_linear):
            del space, solver
            space = ParameterSpace.hessian(there) if needs_hessian else gauss_newton_curvature(there)
    inverse = space.inverse(l2)
    # A row's gradient outside the curvature's range is a slope that nothing curves back up, as in an L1 loss.
    if inverse is None or (not needs_hessian and inverse.unseen(survey.noise[None])):
        return None
    polished = there.theta - inverse.solve(there.value_and_gradient(there.theta[None])[1][0])
    # With separable classes the gradient vanishes, but Newton's steps never get shorter.
    if _movement(there, polished).largest > settles_within:
        return None
    return Optimum(there.at(polished), inverse, _movement(objective, polished).largest)


def _curves_down(
    objective: Objective, space: ExactCurvature, solver: Callable[[Tensor], Tensor], gradient: Tensor
) -> bool:
    """Whether a few conjugate-gradient steps meet negative curvature, which spares forming the Hessian."""
    added = objective.l2 + 1e-6 * space.diagonal()
    found = conjugate_gradients(
        lambda x, _: hessian_product(objective, x) + added * x, solver, gradient, _PROBING_STEPS
    )
    return bool(found.steps < _PROBING_STEPS and not found.converged)


def _gauss_newton_is_hessian(objective: Objective) -> bool:
    if objective.network.is_linear and (objective.loss.quadratic or objective.loss.on_log_scale):
        return True
    direction = seeded_normal(1, len(objective.theta), like=objective.theta)
    product = hessian_product(objective, direction)
    return bool((product - gauss_newton_product(objective, direction)).norm() <= 1e-11 * product.norm())


class _Movement(NamedTuple):
    typical: float
    largest: float


def _movement(objective: Objective, theta: Tensor) -> _Movement:
    """How far the training outputs move on going to `theta`."""
    squares, largest = _moves(objective, theta)
    return _Movement(float(squares.mean().sqrt()), float(largest.max()))


@joined
def _moves(objective: Objective, theta: Tensor) -> list[Tensor]:
    network, loss = objective.network, objective.loss
    moved = network.at(theta)

    def work(batch: Batch) -> list[Tensor]:
        before, after = network.outputs(batch), moved.outputs(batch)
        change = (after - before).reshape(len(batch), -1)
        squares = change.square().mean(1)
        if loss.on_log_scale and network.is_linear:
            # Solvers leave the logits of sure predictions far off, which changes no probability. So a change
            # counts for no more than the symmetrised KL divergence that it causes.
            turn = (loss.gradients(after, batch) - loss.gradients(before, batch)).reshape(change.shape)
            squares = squares.minimum(torch.linalg.vecdot(change, turn).abs())
        return [torch.where(batch.weights > 0, x.nan_to_num(torch.inf), 0) for x in (squares, change.abs().amax(1))]

    return objective.rows.collect(work, objective.footprint.pass_bytes())
