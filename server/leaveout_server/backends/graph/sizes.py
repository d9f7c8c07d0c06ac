"""How many elements a kernel will allocate, known before it runs.

The meta device can tell for nearly any kernel, but it runs slow Python and its first use imports torch's compiler.
So the kernels of ordinary models have a formula, which may err upwards.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from leaveout.wire.errors import InvalidArgument
from leaveout_server.backends.graph.limits import LONGEST_LIST, check_at_most

Formula = Callable[..., float]


def extent(shape: Iterable[int]) -> int:
    """The product of a shape's non-zero lengths. Kernels loop over those even in an empty tensor."""
    return abs(math.prod(filter(None, shape)))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _broadcast(*arguments: Any, **keywords: Any) -> int:
    shapes = (reversed(x.shape) for x in tensors_in((*arguments, *keywords.values())))
    return extent(map(max, zip_longest(*shapes, fillvalue=1)))


def _all_inputs(*arguments: Any, **_: Any) -> int:
    return sum(extent(x.shape) for x in tensors_in(arguments))


def _product(*arguments: Any, **_: Any) -> int:
    left, right = tensors_in(arguments)[-2:]
    return extent((*left.shape[:-1], *right.shape[-1:]))


def per_axis(sizes: Sequence[int], axes: int) -> tuple[int, ...]:
    return tuple(sizes) * (axes if len(sizes) == 1 else 1)


def _convolution(x: Tensor, weight: Tensor, bias: Any, *window: Any) -> int:
    """The result or the unfolded patches, which some kernels and the fast gradient route form."""
    *sliding, transposed, extra, groups = window
    settings = (per_axis(sizes, weight.ndim - 2) for sizes in (*sliding, extra))
    axes = list(zip(x.shape[2:], weight.shape[2:], *settings, strict=True))
    if transposed:
        places = extent((n - 1) * step + gap * (k - 1) + more + 1 for n, k, step, _, gap, more in axes)
        return len(x) * groups * max(places * weight.shape[1], extent((*x.shape[2:], *weight.shape[1:])))
    places = extent(max(0, n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap, _ in axes)
    padded = extent((x.shape[1], *(n + 2 * pad for n, _, _, pad, _, _ in axes)))
    return len(x) * max(padded, places * max(len(weight), groups * extent(weight.shape[1:])))


def _pool(x: Tensor, *_: Any) -> int:
    """Padding is half a window at most, so an axis gains one place at most."""
    return extent((*x.shape[:-3], *(n + 1 for n in x.shape[-3:])))


def _max_pool(axes: int, x: Tensor, kernel: Any, stride: Any = (), pad: Any = (0,), gap: Any = (1,), *_: Any) -> int:
    # The backward kernel writes outside its tensor for a window that holds only padding.
    if any(p and d > n for n, p, d in zip(x.shape[-axes:], per_axis(pad, axes), per_axis(gap, axes), strict=True)):
        raise InvalidArgument("a padded max pool's dilation must not exceed the size of its input")
    return _pool(x)


def _resized(x: Tensor, size: Sequence[int], *settings: Any) -> int:
    # Kernels find their sources by the scales, and some trust them to agree with the sizes.
    scales = [scale for scale in settings if not isinstance(scale, bool)]
    for before, after, scale in zip(x.shape[2:], size, scales, strict=False):
        if scale is not None and not 0 <= before * scale - after + 1e-6 < 1 + 2e-6:
            raise InvalidArgument(f"a scale of {scale} does not resize {before} to {after}")
    return extent((*x.shape[:2], *map(max, x.shape[2:], size)))


def _padded(x: Tensor, sides: Sequence[int], *_: Any) -> int:
    added = (max(0, before) + max(0, after) for before, after in zip(sides[::2], sides[1::2], strict=True))
    return extent(map(sum, zip_longest(reversed(x.shape), added, fillvalue=0)))


def _arange(*bounds: float, **_: Any) -> float:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return abs((end - start) / step) + 1


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> int:
    kept, positions, axis = list(x.shape), [], 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        covered = index.ndim if index is not None and is_mask else 1
        if index is not None:
            kept[axis : axis + covered] = [1] * covered
            positions.append(index.new_empty(()).expand(int(index.count_nonzero())) if is_mask else index)
        axis += covered
    return extent(kept) * _broadcast(positions)


def _repeats(counts: Tensor, output_size: int | None = None) -> float:
    # A GPU's kernel would find these faults with an assertion that ends its context.
    total = float(counts.sum(dtype=torch.float64))
    if (counts < 0).any() or output_size not in (None, total):
        raise InvalidArgument("the repeats of repeat_interleave must be 0 or more, and add up to its output_size")
    return total


def _pieces(x: Tensor, size: int = 1, dim: int = 0) -> int:
    check_at_most(-(-x.shape[dim] // max(1, size)), LONGEST_LIST, "pieces of one tensor, or steps of a sequence")
    return 0


_NO_LARGER_THAN_INPUTS = """
    _linalg_check_errors _local_scalar_dense _log_softmax _safe_softmax _softmax _to_copy allclose cat clone copy_
    cumprod cumsum empty_like equal fill fill_ flip full_like gather index_put lift_fresh_copy native_layer_norm
    ones_like roll scalar_tensor scatter scatter_add slice_scatter sort stack topk tril triu zero_ zeros_like
"""
_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(_NO_LARGER_THAN_INPUTS.split(), _all_inputs),
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product),
    **dict.fromkeys(("empty", "zeros", "ones", "full"), lambda size, *_, **__: extent(size)),
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), lambda x, size, *_, **__: extent(size)),
    **dict.fromkeys(("masked_select", "floor_divide", "masked_fill_"), _broadcast),
    **dict.fromkeys(("split", "unsafe_split"), _pieces),
    **dict.fromkeys(("avg_pool2d", "avg_pool3d"), _pool),
    **{f"max_pool{axes}d_with_indices": functools.partial(_max_pool, axes) for axes in (2, 3)},
    "unbind": lambda x, dim=0: _pieces(x, 1, dim),
    "_unsafe_view": lambda *_: 0,
    "arange": _arange,
    "constant_pad_nd": _padded,
    "convolution": _convolution,
    "embedding": lambda table, ids, *_: extent((*ids.shape, *table.shape[1:])),
    "index": _indexed,
    "linalg_householder_product": lambda x, _: extent((*x.shape[:-1], x.shape[-2])),  # in its backward pass
    "nonzero": lambda x: extent(x.shape) * x.ndim,
    "repeat": lambda x, counts: extent((*x.shape, *counts)),
    "repeat_interleave": _repeats,
}


def _on_meta(kernel: OpOverload, *arguments: Any, **keywords: Any) -> int:
    def to_meta(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    arguments, keywords = tree_map_only(Tensor, to_meta, (arguments, keywords))
    if any(parameter.name == "device" for parameter in kernel._schema.arguments):
        keywords["device"] = torch.device("meta")
    return max((extent(x.shape) for x in tensors_in([kernel(*arguments, **keywords)])), default=0)


@functools.cache
def formula(kernel: OpOverload) -> Formula:
    """A function of the kernel's arguments that gives the elements of the largest tensor that it makes."""
    if known := _FORMULAS.get(kernel.overloadpacket.__name__):
        return known
    if "upsample_" in kernel.name():
        return _resized
    if kernel.is_view:
        return lambda *_, **__: 0
    if torch.Tag.pointwise in kernel.tags:
        return _broadcast
    return _all_inputs if torch.Tag.reduction in kernel.tags else functools.partial(_on_meta, kernel)
