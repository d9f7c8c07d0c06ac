"""Preconditioned L-BFGS on many problems at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

HISTORY = 8
# The curvature along a step has fallen by this much: the loss is flattening out on its way to infinity.
_RUNAWAY = 1e10


@dataclass(frozen=True)
class Problems:
    """Both functions take [r, parameters] and the positions of those r problems among all."""

    evaluate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    precondition: Callable[[Tensor, Tensor], Tensor]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b)


def _direction(gradient: Tensor, solved: Tensor, history: Sequence[Sequence[Tensor]]) -> Tensor:
    """The two-loop recursion. Keeping preconditioned differences spares it a second solve."""
    shares = []
    for moved, change, solved_change, weight in reversed(history):
        shares.append((weight * _dot(moved, gradient))[:, None])
        gradient = gradient.addcmul(shares[-1], change, value=-1)
        solved = solved.addcmul(shares[-1], solved_change, value=-1)
    for (moved, change, _, weight), share in zip(history, reversed(shares), strict=True):
        solved = solved.addcmul(share - (weight * _dot(change, solved))[:, None], moved)
    return -solved


def minimise(
    problems: Problems,
    start: Tensor,
    value: Tensor,
    gradient: Tensor,
    tolerance: float,
    most_steps: int = 200,
) -> tuple[Tensor, Tensor]:
    """Returns the minima and which of them were reached.

    `value` and `gradient` are those at `start`. A problem is solved once the step still to go is
    `tolerance` times its first, both measured by the preconditioner.
    """
    eps = torch.finfo(gradient.dtype).eps
    which = torch.arange(len(gradient), device=gradient.device)
    point = start.expand_as(gradient)
    minima, reached = point.clone(), torch.zeros_like(which, dtype=torch.bool)
    solved = problems.precondition(gradient, which)
    first, length = _dot(gradient, solved), torch.ones_like(value)
    history: list[Sequence[Tensor]] = []
    for step in range(most_steps + 1):
        direction = _direction(gradient, solved, history)
        decrease = -_dot(gradient, direction)
        flattening = (decrease / _dot(gradient, solved)).nan_to_num(1).clamp_min(1)
        arrived = (decrease * flattening <= tolerance**2 * first) | (decrease <= (100 * eps) ** 2 * value.abs())
        arrived |= (direction.abs() <= 10 * eps * point.abs()).all(1)
        stuck = (length < 1e-9) | (step == most_steps)
        # Kinks and rounding stop the last digits from settling.
        near = (decrease * flattening <= 1e-4 * first) | (decrease <= eps * value.abs())
        done = arrived | stuck | (flattening > _RUNAWAY)
        if done.any():
            minima[which[done]] = (point + direction * arrived[:, None])[done]
            reached[which[done]] = ((arrived | near) & (flattening <= _RUNAWAY))[done]
            if done.all():
                break
            going = (~done).nonzero()[:, 0]
            state = (which, point, value, gradient, solved, first, length, direction, decrease)
            which, point, value, gradient, solved, first, length, direction, decrease = (x[going] for x in state)
            history = [[x[going] for x in entry] for entry in history]

        trial = point + length[:, None] * direction
        new_value, new_gradient = problems.evaluate(trial, which)
        # Near the end, values differ by less than their rounding, and only the slope can judge a step.
        level = (new_value <= value + 1e3 * eps * value.abs()) & (_dot(new_gradient, direction) <= 0.9 * decrease)
        accepted = ((new_value <= value - 1e-4 * length * decrease) | level) & new_gradient.sum(1).isfinite()
        trial, new_gradient = (
            torch.where(accepted[:, None], new, old) for new, old in ((trial, point), (new_gradient, gradient))
        )
        new_solved = problems.precondition(new_gradient, which)
        moved, change = trial - point, new_gradient - gradient
        curvature = _dot(moved, change)
        if accepted.any():
            weight = torch.where(curvature > 0, 1 / curvature, 0)
            history = [*history[1 - HISTORY :], (moved, change, new_solved - solved, weight)]
        point, gradient, solved = trial, new_gradient, new_solved
        value = torch.where(accepted, new_value, value)
        # Where the loss curves downwards the step was too timid, and L-BFGS learns nothing from it.
        length = torch.where(accepted, torch.where(curvature < 0, 2 * length, 1), length / 4)
    return minima, reached
