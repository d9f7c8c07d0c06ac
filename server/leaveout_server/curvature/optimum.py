"""Decides whether the weights are at a minimum, and finds it to the last digit."""

from dataclasses import dataclass

import torch
from torch import Tensor

from leaveout_server.curvature.dense import ParameterSpace
from leaveout_server.curvature.inverse import Inverse
from leaveout_server.curvature.minimise import Problems, minimise
from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.row_space import RowSpace
from leaveout_server.curvature.survey import Survey
from leaveout_server.graph.rows import Batch, seeded_normal

# How far the outputs may move, as a root mean square: in nats for logits and log means, else as a
# share of their spread. No single output may move more than _OUTLIER times as far.
_LOG_SCALE_BOUND = 0.2
_SPREAD_BOUND = 0.02
_OUTLIER = 10
_MOST_HESSIAN_PARAMETERS = 8192

Space = ParameterSpace | RowSpace


@dataclass(frozen=True)
class Optimum:
    theta: Tensor
    inverse: Inverse
    distance: float


def gauss_newton_space(objective: Objective) -> Space:
    if in_row_space(len(objective.rows) * objective.rank, len(objective.theta)):
        return RowSpace(objective)
    return ParameterSpace.gauss_newton(objective)


def in_row_space(roots: int, parameters: int) -> bool:
    # A small matrix is cheap either way, and keeps more digits in parameter space.
    return roots < parameters and parameters > 512


def find_optimum(objective: Objective, survey: Survey, space: Space) -> Optimum | None:
    """`space` is the Gauss-Newton matrix at the given weights."""
    theta, l2, loss = objective.theta, objective.l2, objective.loss
    bound = _LOG_SCALE_BOUND if loss.on_log_scale else _SPREAD_BOUND * survey.spread

    def is_near(start: Objective, end: Tensor, slack: float) -> bool:
        typical, most = _movement(start, end)
        return typical <= slack * bound and most <= slack * bound * _OUTLIER

    gradient = (survey.gradient + l2 * theta)[None]
    solver = space.rough_solver(l2)
    if solver is None or not is_near(objective, theta - solver(gradient)[0], 2):
        return None
    try:
        needs_hessian = not _gauss_newton_is_hessian(objective)
    except (NotImplementedError, RuntimeError) as error:
        if "not implemented" not in str(error):
            raise
        return None  # an operator without a second derivative
    if needs_hessian:
        if len(theta) > _MOST_HESSIAN_PARAMETERS:
            return None
        space = ParameterSpace.hessian(objective)
        solver = space.rough_solver(l2)
        if solver is None:
            return None

    problem = Problems(lambda thetas, _: objective.value_and_gradient(thetas), lambda vectors, _: solver(vectors))
    value = (survey.mean_loss + (l2 * theta) @ theta / 2)[None]
    minima, reached = minimise(problem, theta, value, gradient, tolerance=1e-9, most_steps=100)
    if not reached or not is_near(objective, minima[0], 1):
        return None
    there = objective.at(minima[0])
    distance = _movement(objective, minima[0])[1]
    if distance > 1e-10 * bound and not (loss.quadratic and objective.network.is_linear):
        del space, solver
        space = ParameterSpace.hessian(there) if needs_hessian else gauss_newton_space(there)
    inverse = space.inverse(l2)
    # A row's gradient outside the curvature's range means a slope that nothing curves back up.
    if inverse is None or inverse.unseen(survey.noise[None] * (distance < 1e-4 or not needs_hessian)):
        return None
    polished = there.theta - inverse.solve(there.value_and_gradient(minima)[1][0])
    # With separable classes the gradient vanishes, but Newton's steps never get shorter.
    return Optimum(polished, inverse, distance) if is_near(there, polished, 1e-3) else None


def _gauss_newton_is_hessian(objective: Objective) -> bool:
    if objective.network.is_linear and (objective.loss.quadratic or objective.loss.on_log_scale):
        return True
    direction = seeded_normal(1, len(objective.theta), like=objective.theta)
    product = objective.hessian_product(direction)
    return bool((product - objective.gauss_newton_product(direction)).norm() <= 1e-11 * product.norm())


def _movement(objective: Objective, theta: Tensor) -> tuple[float, float]:
    """The root mean square and the largest change in the training outputs on moving to `theta`."""
    moved = objective.network.at(theta)

    def work(batch: Batch) -> list[Tensor]:
        change = (moved.outputs(batch) - objective.network.outputs(batch)).reshape(len(batch), -1)
        change = change.nan_to_num(torch.inf) * (batch.weights > 0)[:, None]
        return [change.square().mean(1), change.abs().amax(1)]

    squares, largest = objective.rows.collect(work, objective.pass_bytes())
    return float(squares.mean().sqrt()), float(largest.max())
