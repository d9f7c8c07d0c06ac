"""Operators that take positions as data. Each checks them before a kernel can see them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout_server.backends.graph.execution import Execution, Weight
from leaveout_server.backends.graph.vectorised import reduce

aten = torch.ops.aten


def _embedding(run: Execution, weight: Tensor, ids: Tensor, padding_id: int = -1, *training: bool) -> Tensor:
    return run.embedding(weight, run.within(ids, len(weight), "an embedding's index, such as a token id,"), padding_id)


def _embedding_bag(
    run: Execution,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    id_weights: Tensor | None = None,
    last_offset_is_end: bool = False,
    padding_id: int | None = None,
) -> tuple[Tensor]:
    vectors = _embedding(run, weight, ids)
    if id_weights is not None:
        vectors = vectors * id_weights[:, None]
    bag = (torch.arange(len(ids), device=ids.device)[:, None] >= offsets).sum(1) - 1
    member = bag == torch.arange(len(offsets) - last_offset_is_end, device=ids.device)[:, None]
    if padding_id is not None:
        member = member & (ids != padding_id)
    counts = member.sum(1, keepdim=True)
    if mode == 2:
        return (torch.where(counts > 0, torch.where(member[..., None], vectors, -math.inf).amax(1), 0),)
    total = member.to(vectors.dtype) @ vectors
    return (total / counts.clamp_min(1) if mode == 1 else total,)


def _one_hot(run: Execution, labels: Tensor, num_classes: int = -1) -> Tensor:
    classes = torch.arange(num_classes, device=labels.device)
    return (run.within(labels, num_classes, "a class number")[..., None] == classes).long()


def _along_axis(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(run: Execution, x: Tensor, dim: int, index: Tensor, *rest: Any, **keywords: Any) -> Tensor:
        return function(x, dim, run.within(index, x.shape[dim], "an index"), *rest, **keywords)

    return call


def _take_along(run: Execution, x: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    size = x.numel() if dim is None else x.shape[dim]
    return torch.take_along_dim(x, run.within(index, size, "an index", wraps=True) % size, dim)


def _by_indices(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(run: Execution, x: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> Tensor:
        axis, safe = 0, []
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                index = run.within(index, x.shape[axis], "an index", wraps=True)
            safe.append(index)
            axis += index.ndim if index is not None and is_mask else 1
        if axis > x.ndim or all(index is None for index in safe):  # vmap crashes on these
            raise IndexError(f"a tensor of {x.ndim} axes needs 1 to {x.ndim} indices")
        return function(x, safe, *rest)

    return call


def _unpool(run: Execution, x: Tensor, places: Tensor, size: Sequence[int], *window: Any) -> Tensor:
    leading, total = x.shape[: -len(size)], math.prod(size)
    places = run.within(places, total, "an index").reshape(*leading, -1)
    return x.new_zeros(*leading, total).scatter(-1, places, x.reshape(*leading, -1)).reshape(*leading, *size)


def _masked_scatter(run: Execution, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) * mask.reshape(-1)).reshape(x.shape)  # from 1, and 0 where x stays
    run.refuse(places > source.numel(), "masked_scatter has more places to fill than values")
    return torch.where(mask, F.pad(source.reshape(-1), (1, 0))[places.clamp(0, source.numel())], x)


def _quantile(run: Execution, x: Tensor, shares: Tensor, *rest: Any, **keywords: Any) -> Tensor:
    safe = shares.nan_to_num().clamp(0, 1)
    run.refuse(safe != shares, "a quantile is outside the range 0 to 1")
    return aten.quantile.default(x, safe, *rest, **keywords)


def _likelihood(
    run: Execution,
    log_chances: Tensor,
    target: Tensor,
    weight: Weight = None,
    reduction: int = 1,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    log_chances = log_chances.movedim(min(1, log_chances.ndim - 1), -1)
    classes = log_chances.shape[-1]
    weight = log_chances.new_ones(classes) if weight is None else weight.reshape(classes)
    uniform = -smoothing * (log_chances * weight).mean(-1) if smoothing else 0
    if target.is_floating_point():
        target = target.movedim(min(1, target.ndim - 1), -1)
        return reduce(uniform - (1 - smoothing) * (log_chances * weight * target).sum(-1), reduction)
    counted = target != ignored
    labels = run.within(target.long() * counted, classes, "a label")
    own_weight = weight[labels] * counted
    own = log_chances.gather(-1, labels[..., None])[..., 0]
    losses = torch.where(counted, uniform - (1 - smoothing) * own_weight * own, 0)
    if reduction != 1:
        return reduce(losses, reduction)
    # A row with nothing to count adds no loss to a batch's mean.
    return losses.sum() / torch.where(own_weight.sum() > 0, own_weight.sum(), 1)


def _cross_entropy(run: Execution, logits: Tensor, *rest: Any) -> Tensor:
    return _likelihood(run, logits.log_softmax(min(1, logits.ndim - 1)), *rest)


def _multi_margin(
    run: Execution,
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Weight = None,
    reduction: int = 1,
) -> Tensor:
    own = _one_hot(run, target, x.shape[-1])
    losses = (F.relu(margin - (x * own).sum(-1, keepdim=True) + x).pow(p) * (1 - own)).mean(-1)
    return reduce(losses if weight is None else losses * (weight * own).sum(-1), reduction)


INDEXING: dict[str, Callable[..., Any]] = {
    "aten.embedding.default": _embedding,
    "aten.embedding_bag.default": _embedding_bag,
    "aten.embedding_bag.padding_idx": _embedding_bag,
    "aten.one_hot.default": _one_hot,
    "aten.take_along_dim.default": _take_along,
    "aten.take.default": _take_along,
    "aten.index.Tensor": _by_indices(aten.index.Tensor),
    "aten.index_put.default": _by_indices(aten.index_put.default),
    "aten.masked_scatter.default": _masked_scatter,
    "aten.quantile.default": _quantile,
    "aten.max_unpool2d.default": _unpool,
    "aten.max_unpool3d.default": _unpool,
    "aten.nll_loss.default": _likelihood,
    "aten.nll_loss_nd.default": _likelihood,
    "aten.cross_entropy_loss.default": _cross_entropy,
    "aten.multi_margin_loss.default": _multi_margin,
    **{
        str(function): _along_axis(function)
        for function in (
            aten.gather.default,
            aten.index_select.default,
            aten.index_add.default,
            aten.index_copy.default,
            aten.index_fill.int_Scalar,
            aten.scatter.src,
            aten.scatter.value,
            aten.scatter_add.default,
            aten.scatter_reduce.two,
        )
    },
}
