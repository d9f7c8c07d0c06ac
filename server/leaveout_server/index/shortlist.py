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
    merits = select.merit(rough).nan_to_num(0, 0, 0)
    which = torch.arange(queries, device=rough.device)
    places = merits.topk(min(pool, count + max(20, count)), dim=1, sorted=False).indices
    scores, found = rescore(which, places), None
    while True:
        merit, order = select.merit(scores).topk(count, dim=1)
        best = Top(places.gather(1, order), scores.gather(1, order), [places.shape[1]] * len(which))
        found = best if found is None else _updated(found, which, best)

        spread = ((scores - rough.gather(1, places)) / sizes[places]).square().mean(1, keepdim=True).sqrt()
        promise = ((merits - merit[:, -1:]) / (sizes * spread)).nan_to_num_(-1e30, 1e30, -1e30)
        promise.scatter_(1, places, -torch.inf)
        # Errors have heavier tails than a normal distribution's. The floor keeps clear of slow, denormal numbers.
        doubtful = (promise.clamp_min(-40).sigmoid_().sum(1) > misses).nonzero()[:, 0]
        if not len(doubtful) or places.shape[1] == pool:
            return found
        which, places, scores, rough, merits = (x[doubtful] for x in (which, places, scores, rough, merits))
        fresh = promise[doubtful].topk(min(places.shape[1], pool - places.shape[1]), dim=1, sorted=False).indices
        places, scores = torch.cat([places, fresh], 1), torch.cat([scores, rescore(which, fresh)], 1)


def _updated(found: Top, which: Tensor, better: Top) -> Top:
    found.places[which], found.scores[which] = better.places, better.scores
    for query, rescored in zip(which.tolist(), better.rescored, strict=True):
        found.rescored[query] = rescored
    return found
