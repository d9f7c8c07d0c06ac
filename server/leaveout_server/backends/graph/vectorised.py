"""Operators that vmap would run one row at a time, written with others that it can batch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def _masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    return torch.where(mask, value.to(x.dtype), x) if isinstance(value, Tensor) else x.masked_fill(mask, value)


def _fill(x: Tensor, value: Tensor | float) -> Tensor:
    return _masked_fill(x, torch.ones((), dtype=torch.bool, device=x.device), value)


def _isin(elements: Tensor, among: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    return (elements[..., None] == among.reshape(-1)).any(-1) != invert


def _adaptive_mean(axes: int, x: Tensor, size: Sequence[int]) -> Tensor:
    """PyTorch's own restrides a global mean in place."""
    if list(size) == [1] * axes:
        return x.mean(list(range(-axes, 0)), keepdim=True)
    return getattr(aten, f"adaptive_avg_pool{axes}d")(x, size)


def _nearest_exact(x: Tensor, size: Sequence[int] | None, factors: Sequence[float] | None) -> Tensor:
    """PyTorch's own kernel says, for one axis at a time, which position each new one copies."""
    for axis, length in enumerate(x.shape[2:]):
        line = torch.arange(length, dtype=torch.float64, device=x.device)[None, None]
        own = (None if given is None else [given[axis]] for given in (size, factors))
        x = x.index_select(2 + axis, aten._upsample_nearest_exact1d.vec(line, *own)[0, 0].long())
    return x


def _affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    identity = torch.eye(len(size) - 2, len(size) - 1, dtype=theta.dtype, device=theta.device)
    places = F.pad(aten.affine_grid_generator(identity[None], [1, *size[1:]], align_corners)[0], (0, 1), value=1)
    return torch.einsum("...j,nij->n...i", places, theta)


def _log_ndtr(x: Tensor) -> Tensor:
    low, high = x.clamp(max=0) / -math.sqrt(2), x.clamp(min=0) / math.sqrt(2)
    return torch.where(x < 0, (torch.special.erfcx(low) / 2).log() - low.square(), (high.erfc() / -2).log1p())


def _renorm(x: Tensor, p: float, dim: int, most: float) -> Tensor:
    norms = torch.linalg.vector_norm(x, p, [axis for axis in range(x.ndim) if axis != dim % x.ndim], keepdim=True)
    return x * torch.where(norms > most, most / (norms + 1e-7), 1)


def reduce(losses: Tensor, reduction: int) -> Tensor:
    """Applies ATen's code for a loss's reduction: none, mean or sum."""
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


def _kl_div(x: Tensor, target: Tensor, reduction: int = 1, log_target: bool = False) -> Tensor:
    return reduce(target.exp() * (target - x) if log_target else target.xlogy(target) - target * x, reduction)


def _margin_ranking(first: Tensor, second: Tensor, target: Tensor, margin: float = 0, reduction: int = 1) -> Tensor:
    return reduce((margin - target * (first - second)).clamp_min(0), reduction)


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, 1)


VECTORISED: dict[str, Callable[..., Any]] = {
    "aten.fill.Scalar": _fill,
    "aten.fill.Tensor": _fill,
    "aten.zero.default": torch.zeros_like,
    "aten.masked_fill.Tensor": _masked_fill,
    "aten.isin.Tensor_Tensor": _isin,
    **{f"aten.adaptive_avg_pool{axes}d.default": partial(_adaptive_mean, axes) for axes in (1, 2, 3)},
    **{f"aten._upsample_nearest_exact{axes}d.vec": _nearest_exact for axes in (1, 2, 3)},
    "aten.affine_grid_generator.default": _affine_grid,
    "aten.special_log_ndtr.default": _log_ndtr,
    "aten.renorm.default": _renorm,
    "aten.mish.default": lambda x: x * F.softplus(x).tanh(),
    "aten.pdist.default": _pdist,
    "aten.kl_div.default": _kl_div,
    "aten.margin_ranking_loss.default": _margin_ranking,
    "aten.soft_margin_loss.default": lambda x, target, reduction=1: reduce(-F.logsigmoid(x * target), reduction),
    "aten.addr.default": lambda x, left, right, beta=1, alpha=1: beta * x + alpha * left[:, None] * right,
}
