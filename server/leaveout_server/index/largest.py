"""Exact top-k along long lines, where torch's own spends most of its time on entries that cannot qualify."""

import torch
from torch import Tensor


def largest(values: Tensor, count: int) -> Tensor:
    """The positions of each line's `count` largest, in order. They all lie in the groups with the largest maxima."""
    lines, width = values.shape
    size = int((width / count) ** 0.5)
    if size < 4 or not values.is_cpu or values.numel() < 2**15:
        return values.topk(count).indices
    groups = width // size  # each takes evenly spaced entries, so that finding their maxima vectorises
    best = values[:, : size * groups].unflatten(1, (size, groups)).amax(1).topk(count, sorted=False).indices
    members = (best[:, None] + torch.arange(0, size * groups, groups, device="cpu")[:, None]).flatten(1)
    places = torch.cat([members, torch.arange(size * groups, width, device="cpu").expand(lines, -1)], 1)
    return places.gather(1, values.gather(1, places).topk(count).indices)
