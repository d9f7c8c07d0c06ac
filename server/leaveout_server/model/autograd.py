"""Small helpers around autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor


def backward(
    result: Tensor, ends: Sequence[Tensor], cotangent: Tensor, retain: bool = False, again: bool = False
) -> Sequence[Tensor]:
    """Autograd, with zeros for ends that the result does not depend on. `again` keeps it differentiable."""
    if not result.requires_grad:
        return [torch.zeros_like(end) for end in ends]
    found = torch.autograd.grad(result, ends, cotangent, retain or again, again, allow_unused=True)
    return [torch.zeros_like(end) if part is None else part for end, part in zip(ends, found, strict=True)]


def unit_cotangents(outputs: Tensor) -> Tensor:
    """One for each of a row's outputs, so that their gradients are its Jacobian."""
    count = outputs.shape[1:].numel()
    axes = torch.eye(count, dtype=outputs.dtype, device=outputs.device).reshape(count, *outputs.shape[1:])
    return axes.expand(len(outputs), *axes.shape)


def by_row(values: Tensor, like: Tensor) -> Tensor:
    """One value for each row, shaped to multiply `like`."""
    return values.reshape(len(values), *[1] * (like.ndim - 1))
