"""Finds the top rows from rough scores, by rescoring a shortlist exactly and widening it while in doubt."""

from collections.abc import Callable

import torch
from torch import Tensor

from leaveout_server.index.base import Select, Top


def shortlisted_top(
    rough: Tensor,
    sizes: Tensor,
    rescore: Callable[[Tensor, Tensor], Tensor],
    count: int,
    select: Select,
    misses: float,
) -> Top:
    """Stops for a query once it expects fewer than `misses` of its top rows to lie outside its shortlist.

    `rough` is [queries, candidates], and its errors are taken to grow with each candidate's entry in `sizes`.
    `rescore` takes the positions of some queries and, for each, those of some candidates.
    """
    queries, pool = rough.shape
    sizes = sizes.clamp_min(1e-6 * sizes.max() + 1e-30)
    merits = select.merit(rough.nan_to_num(0, 0, 0)).clone()
    which = torch.arange(queries, device=rough.device)
    found = Top(which.new_zeros(queries, count), rough.new_zeros(queries, count), [0] * queries)
    places, scores = found.places[:, :0], found.scores[:, :0]
    promise, width = merits, count + max(10, count // 2)
    while True:
        fresh = promise.topk(min(width, pool - places.shape[1]), dim=1, sorted=False).indices
        merits.scatter_(1, fresh, -torch.inf)
        places, scores = torch.cat([places, fresh], 1), torch.cat([scores, rescore(which, fresh)], 1)
        best = select.merit(scores).topk(count, dim=1)
        found.places[which], found.scores[which] = places.gather(1, best.indices), scores.gather(1, best.indices)

        errors = (scores - rough[which[:, None], places]) / sizes[places]
        spread = errors.square().mean(1, keepdim=True).sqrt().clamp_min(1e-30)
        promise = (
            ((merits - best.values[:, -1:]) / sizes / spread).clamp_min(-1e30).masked_fill_(merits.isinf(), -torch.inf)
        )
        # Errors have heavier tails than a normal distribution's.
        doubtful = (promise.sigmoid().sum(1) > misses) & (places.shape[1] < pool)
        for query in which[~doubtful].tolist():
            found.rescored[query] = places.shape[1]
        if not doubtful.any():
            return found
        which, places, scores, merits, promise = (x[doubtful] for x in (which, places, scores, merits, promise))
        width = places.shape[1]
