"""An index of which each rank holds and scans the part for its own rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leaveout_server.index.base import Index, Select, Top, top_of
from leaveout_server.model.gradients import Gradients


def scan_part(
    index: Index | None,
    share: range,
    queries: Gradients,
    candidates: Tensor | None,
    count: int | None,
    select: str,
) -> list[Any]:
    """One rank's top rows, or without a `count` all its scores: their positions among the candidates come first."""
    places = torch.arange(share.start, share.stop, device="cpu")
    if candidates is not None:
        places = ((candidates >= share.start) & (candidates < share.stop)).nonzero()[:, 0]
        candidates = candidates[places] - share.start
    if index is None or not len(places):
        return []
    if count is None:
        return [places, index.scores(queries, candidates)]
    top = index.top(queries, candidates, min(count, len(places)), Select(select))
    return [places[top.places.cpu()], top.scores, top.rescored, top.ceilings]


class ShardedIndex(Index):
    """Merges the ranks' results. `scan` runs `scan_part` on every rank."""

    def __init__(self, own: Index, total_bytes: int, scan: Callable[..., Sequence[list[Any]]]) -> None:
        self.runs_model, self.recall, self.tables = own.runs_model, own.recall, own.tables
        self._own, self._total_bytes, self._scan = own, total_bytes, scan

    @property
    def bytes(self) -> int:
        return self._total_bytes

    @property
    def device_bytes(self) -> int:
        return self._own.device_bytes

    def scores(self, queries: Gradients, candidates: Tensor | None) -> Tensor:
        places, scores = zip(*filter(None, self._scan(queries, candidates, None, "")), strict=True)
        return torch.cat(scores, 1)[:, torch.cat(places).argsort().to(scores[0].device)]

    def top(self, queries: Gradients, candidates: Tensor | None, count: int, select: Select) -> Top:
        parts = filter(None, self._scan(queries, candidates, count, select.value))
        places, scores, rescored, ceilings = zip(*parts, strict=True)
        best = top_of(torch.cat(scores, 1), count, select)
        chosen = torch.cat(places, 1).to(best.places.device).gather(1, best.places)
        return Top(chosen, best.scores, list(map(sum, zip(*rescored, strict=True))), torch.stack(ceilings).amax(0))
