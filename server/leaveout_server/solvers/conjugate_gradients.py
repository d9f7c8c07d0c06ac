"""Preconditioned conjugate gradients on many right-hand sides at once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Solution:
    vectors: Tensor
    residuals: Tensor  # relative, in the preconditioner's norm
    steps: Tensor
    converged: Tensor


def conjugate_gradients(
    multiply: Callable[[Tensor, Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor],
    targets: Tensor,
    most_steps: int,
) -> Solution:
    """Solves A x = b for each target b, from 0. Each step lowers the error in A's norm, so stopping early is safe.

    `multiply` also takes the positions of its vectors among the targets.
    """
    tolerance = 1e-10 if targets.dtype == torch.float64 else 1e-5
    # Gradients of confident predictions are so small that their squares underflow.
    sizes = targets.abs().amax(1, keepdim=True).clamp_min(torch.finfo(targets.dtype).tiny)
    remainder = targets / sizes
    vectors = torch.zeros_like(remainder)
    direction = precondition(remainder)
    first = torch.linalg.vecdot(remainder, direction)
    energy, going = first.clone(), first > 0
    steps = torch.zeros_like(first, dtype=torch.int64)
    for _ in range(most_steps):
        active = going.nonzero()[:, 0]
        if not len(active):
            break
        along = direction[active]
        image = multiply(along, active)
        curvature = torch.linalg.vecdot(along, image)
        sound = (curvature > 0) & curvature.isfinite()
        length = torch.where(sound, energy[active] / curvature, 0)[:, None]
        vectors[active] += length * along
        remainder[active] -= length * image.nan_to_num_(0, 0, 0)
        solved = precondition(remainder[active])
        new_energy = torch.linalg.vecdot(remainder[active], solved).clamp_min(0)
        direction[active] = solved + (new_energy / energy[active])[:, None] * along
        energy[active] = new_energy
        steps[active] += sound
        going[active] = sound & (new_energy > tolerance**2 * first[active])
    residuals = torch.where(first > 0, energy / first, 0).sqrt()
    return Solution(vectors * sizes, residuals, steps, residuals <= tolerance)
