"""The default damping, for weights that are not at a minimum."""

import torch
from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.survey import Survey


def is_stationary(objective: Objective, survey: Survey) -> bool:
    slope = survey.gradient + objective.l2 * objective.theta
    return bool(slope.norm() <= 1e-4 * survey.noise.norm())


def default_damping(objective: Objective, survey: Survey, diagonal: Tensor) -> float:
    """`diagonal` is the mean loss's curvature along the axes of any orthonormal basis."""
    mean = float(diagonal.mean())
    if is_stationary(objective, survey):
        return 1e-9 * mean
    return max(mean - float(objective.l2.mean()), 0.0) + torch.finfo(diagonal.dtype).tiny
