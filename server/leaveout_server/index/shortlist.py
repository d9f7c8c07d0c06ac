"""Finds the top rows from rough scores, by rescoring a shortlist exactly and widening it while in doubt."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from leaveout_server.index.base import Select, Top
from leaveout_server.index.largest import largest

_RISK, _MARGIN = 0.01, 1.25


@dataclass(frozen=True)
class StoppingRule:
    """How a shortlist starts, grows and stops."""

    first: int  # its least length beyond the rows asked for
    growth: float
    chance: Callable[[Tensor], Tensor]  # that an error is at least −z times the typical one
    misses: float  # the share of the top rows that it may expect to leave out
    bounded: bool = False  # whether it stops at a length that does not depend on the number of rows

    def longest(self, count: int, pool: int) -> int:
        return min(pool, count + max(3 * self.first, 2 * count)) if self.bounded else pool


def shortlisted_top(
    rough: Tensor,
    sizes: Tensor,
    rescore: Callable[[Tensor, Tensor], Tensor],
    count: int,
    select: Select,
    rule: StoppingRule,
) -> Top:
    """The top rows, with exact scores.

    `rough` is [queries, candidates], and its errors are taken to grow with each candidate's entry in `sizes`.
    `rescore` takes the positions of some queries and, for each, those of some candidates.
    """
    queries, pool = rough.shape
    merits, sizes = select.merit(rough).nan_to_num(0, 0, 0), sizes.clamp_min(1e-6 * sizes.max() + 1e-30)
    longest = rule.longest(count, pool)
    # No normal error among so many rows reaches this many deviations, with a margin for tails and for the estimate.
    reach = _MARGIN * math.sqrt(2 * math.log(pool / _RISK))
    which = torch.arange(queries, device=rough.device)
    places = largest(merits, min(pool, count + max(rule.first, count // 2)))
    scores, found = rescore(which, places), None
    while True:
        merit, order = select.merit(scores).topk(count, dim=1)
        spread = ((scores - rough.gather(1, places)) / sizes[places]).square().mean(1, keepdim=True).sqrt()
        ceilings = torch.full_like(spread[:, 0], -math.inf)
        if rule.bounded:
            ceilings = merits.addcmul(spread * reach, sizes).scatter_(1, places, -math.inf).amax(1)
        best = Top(places.gather(1, order), scores.gather(1, order), [places.shape[1]] * len(which), ceilings)
        found = best if found is None else _updated(found, which, best)

        promise = ((merits - merit[:, -1:]) / (sizes * spread)).nan_to_num_(-1e30, 1e30, -1e30)
        promise.scatter_(1, places, -torch.inf)
        # The floor keeps clear of slow, denormal numbers.
        doubtful = (rule.chance(promise.clamp_min(-40)).sum(1) > rule.misses * count).nonzero()[:, 0]
        if not len(doubtful) or places.shape[1] >= longest:
            return found
        which, places, scores, rough, merits = (x[doubtful] for x in (which, places, scores, rough, merits))
        more = min(math.ceil(rule.growth * places.shape[1]), longest - places.shape[1])
        fresh = largest(promise[doubtful], more)
        places, scores = torch.cat([places, fresh], 1), torch.cat([scores, rescore(which, fresh)], 1)


def _updated(found: Top, which: Tensor, better: Top) -> Top:
    found.places[which], found.scores[which], found.ceilings[which] = better.places, better.scores, better.ceilings
    for query, rescored in zip(which.tolist(), better.rescored, strict=True):
        found.rescored[query] = rescored
    return found
