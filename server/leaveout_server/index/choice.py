"""Chooses how to hold the training gradients."""

from collections.abc import Callable

from leaveout_server.curvature.fit import Fit
from leaveout_server.graph.rows import Shelf
from leaveout_server.index.base import Index
from leaveout_server.index.factored import FactoredIndex
from leaveout_server.index.live import NoIndex
from leaveout_server.index.whole import WholeIndex


def _cheapest(fit: Fit, most_bytes: int) -> tuple[Callable[[Fit, Shelf], Index], int]:
    rows = len(fit.objective.rows)
    whole, factored = rows * WholeIndex.row_bytes(fit), rows * FactoredIndex.row_bytes(fit)
    # Whole gradients need no solve for each query, which is worth some memory.
    if whole <= min(most_bytes, max(3 * factored, 2**24)):
        return WholeIndex, whole
    if factored <= most_bytes:
        return FactoredIndex, factored
    return lambda fit, _: NoIndex(fit), 0


def load_or_build_index(fit: Fit, shelf: Shelf, most_bytes: int, make_room: Callable[[int], None]) -> Index:
    build, size = _cheapest(fit, most_bytes)
    make_room(size)
    return build(fit, shelf)
