"""Operators that the server writes out itself.

PyTorch's fused kernels for them cannot be vectorised over rows or differentiated twice, or they hide
a weight from the fast gradient route. Each takes the ATen operator's own arguments, after the run if it needs that.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout.wire.errors import InvalidArgument
from leaveout_server.backends.graph.execution import Execution, Weight, Window
from leaveout_server.backends.graph.sizes import per_axis
from leaveout_server.backends.graph.vectorised import reduce

Sizes = Sequence[int]


def _linear(run: Execution, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return run.linear(x, weight, bias)


def _matmul(run: Execution, x: Tensor, other: Tensor) -> Tensor:
    return run.linear(x, other, None, transposed=True) if other.ndim <= 2 else x @ other


def _addmm(run: Execution, bias: Tensor, x: Tensor, weight: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1:
        return run.linear(x, weight, bias, transposed=True)
    return torch.addmm(bias, x, weight, beta=beta, alpha=alpha)


def _convolution(
    run: Execution,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Tensor:
    axes = weight.ndim - 2
    if padding == "same":
        spans = [gap * (size - 1) for gap, size in zip(per_axis(dilation, axes), weight.shape[2:], strict=True)]
        x = F.pad(x, [side for span in reversed(spans) for side in (span // 2, span - span // 2)])
    sides = (0,) if isinstance(padding, str) else padding
    window = Window(per_axis(stride, axes), per_axis(sides, axes), per_axis(dilation, axes), groups)
    if x.ndim < weight.ndim:
        return run.convolution(x[None], weight, bias, window)[0]
    return run.convolution(x, weight, bias, window)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    _refuse_randomness(dropout_p > 0, "attention dropout")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        return scores.softmax(-1) @ value
    # A position that may attend to nothing gives zeros, as in PyTorch, rather than NaN.
    allowed = attn_mask if attn_mask.dtype == torch.bool else attn_mask > -math.inf
    if attn_mask.dtype != torch.bool:
        scores = scores + attn_mask
    scores = torch.where(allowed, scores, torch.finfo(scores.dtype).min)
    return (scores.softmax(-1) @ value) * allowed.any(-1, keepdim=True)


def _refuse_randomness(active: bool, what: str) -> None:
    if active:
        raise InvalidArgument(f"{what} is active in evaluation mode; make it follow `self.training`")


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    _refuse_randomness(train and p > 0, "dropout")
    return x


def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Tensor:
    _refuse_randomness(training, "RReLU")
    return F.leaky_relu(x, (lower + upper) / 2)


def _affine(x: Tensor, weight: Weight, bias: Weight, trailing: int = 0) -> Tensor:
    """A norm's scale and shift. Written apart from the statistics, so that each row's gradient is one product."""
    spread = (..., *[None] * trailing)
    if weight is None:
        return x if bias is None else x + bias[spread]
    return x * weight[spread] if bias is None else torch.addcmul(bias[spread], x, weight[spread])


def _layer_norm(
    x: Tensor, shape: Sizes, weight: Weight = None, bias: Weight = None, eps: float = 1e-5, cudnn: bool = True
) -> Tensor:
    return _affine(F.layer_norm(x, shape, eps=eps), weight, bias)


def _rms_norm(x: Tensor, shape: Sizes, weight: Weight = None, eps: float | None = None) -> Tensor:
    mean_square = x.square().mean(list(range(-len(shape), 0)), keepdim=True)
    return _affine(x * (mean_square + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt(), weight, None)


def _group_norm(
    x: Tensor, groups: int, weight: Weight = None, bias: Weight = None, eps: float = 1e-5, cudnn: bool = True
) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    normal = F.layer_norm(grouped, grouped.shape[-1:], eps=eps).reshape(x.shape)
    return _affine(normal, weight, bias, x.ndim - 2)


def _batch_norm(
    x: Tensor,
    weight: Weight,
    bias: Weight,
    mean: Weight,
    variance: Weight,
    own_statistics: bool,
    momentum: float,
    eps: float,
    cudnn: bool = True,
) -> Tensor:
    if own_statistics or mean is None or variance is None:
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return _affine(x, scale, (0 if bias is None else bias) - mean * scale, x.ndim - 2)


def _instance_norm(x: Tensor, *arguments: Any) -> Tensor:
    weight, bias, _, _, own_statistics, _, eps = arguments[:7]
    if own_statistics:
        return _group_norm(x, x.shape[1], weight, bias, eps)
    return _batch_norm(x, *arguments)


def _weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    return direction * (size / torch.linalg.vector_norm(direction, dim=others, keepdim=dim != -1))


def _distances(x: Tensor, other: Tensor, p: float = 2, mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(x[..., :, None, :] - other[..., None, :, :], p, dim=-1)


def _bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch's own loops over the outputs, even to find their size."""
    return _affine((torch.einsum("...i,oij->...oj", left, weight) * right[..., None, :]).sum(-1), None, bias)


def _divide(x: Tensor, other: Tensor | float, rounding_mode: str | None) -> Tensor:
    """PyTorch's own ends the process when it truncates the least integer over -1."""
    if rounding_mode == "trunc" and not torch.result_type(x, other).is_floating_point:
        x, rounding_mode = x - torch.fmod(x, other), "floor"
    return torch.div(x, other, rounding_mode=rounding_mode)


def _slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """Under vmap, PyTorch's own takes neither open nor negative ends."""
    return x.slice_scatter(source, dim, *slice(start, end, step).indices(x.shape[dim]))


def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    """Under vmap, PyTorch's own counts the source's gradient several times."""
    index %= x.shape[dim]
    return x.slice_scatter(source.unsqueeze(dim), dim, index, index + 1)


def _scan(run: Execution, decay: Tensor, inputs: Tensor) -> Tensor:
    """Along the first axis, every state[t] = decay[t] state[t - 1] + inputs[t], from a state of 0."""
    states = [torch.zeros_like(inputs[0])]
    for factor, added in zip(decay.expand_as(inputs), inputs, strict=True):
        states.append(torch.addcmul(added, factor, states[-1]))
    run.saw(result := torch.stack(states[1:]))  # backward keeps the states too
    return result


def _binary_cross_entropy(
    run: Execution, chance: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    run.refuse((chance < 0) | (chance > 1), "a probability is outside the range 0 to 1")
    floor = math.exp(-100)  # PyTorch's own floor
    losses = -target * chance.clamp_min(floor).log() - (1 - target) * (1 - chance).clamp_min(floor).log()
    return reduce(losses if weight is None else losses * weight, reduction)


COMPOSITES_WITH_RUN: dict[str, Callable[..., Any]] = {
    "aten.linear.default": _linear,
    "aten.matmul.default": _matmul,
    "aten.mm.default": _matmul,
    "aten.addmm.default": _addmm,
    **{f"aten.conv{axes}d.{form}": _convolution for axes in (1, 2, 3) for form in ("default", "padding")},
    "python.scan": _scan,
    "aten.binary_cross_entropy.default": _binary_cross_entropy,
}
COMPOSITES: dict[str, Callable[..., Any]] = {
    "aten.scaled_dot_product_attention.default": _attention,
    **{f"aten.{kind}dropout.default": _dropout for kind in ("", "feature_", "alpha_", "feature_alpha_")},
    "aten.rrelu.default": _rrelu,
    "aten.rrelu_with_noise_functional.default": lambda x, noise, *rest: (_rrelu(x, *rest),),
    "aten.hardsigmoid.default": lambda x: F.relu6(x + 3) / 6,
    "aten.layer_norm.default": _layer_norm,
    "aten.rms_norm.default": _rms_norm,
    "aten.group_norm.default": _group_norm,
    "aten.batch_norm.default": _batch_norm,
    "aten._native_batch_norm_legit_no_training.default": lambda *given: (
        _batch_norm(*given[:5], False, *given[5:]),  # type: ignore[call-arg]
    ),
    "aten.instance_norm.default": _instance_norm,
    "aten._weight_norm.default": _weight_norm,
    "aten.select_scatter.default": _select_scatter,
    "aten.slice_scatter.default": _slice_scatter,
    "aten.bilinear.default": _bilinear,
    **{f"aten.{name}.{other}_mode": _divide for name in ("div", "divide") for other in ("Tensor", "Scalar")},
    "aten.cdist.default": _distances,
    # Strides under vmap are not those that the graph was traced with.
    "aten.view.default": torch.reshape,
    "aten._unsafe_view.default": torch.reshape,
    "aten.view_as.default": torch.Tensor.reshape_as,
    # Uninitialised memory could hold another model's rows.
    "aten.empty.memory_format": lambda size, memory_format=None, **kw: torch.zeros(size, **kw),
    "aten.empty_like.default": torch.zeros_like,
    "aten.new_empty.default": torch.Tensor.new_zeros,
}
