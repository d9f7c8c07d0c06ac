"""Chooses how to hold the training gradients."""

from leaveout_server.curvature.objective import Objective
from leaveout_server.index.base import Index
from leaveout_server.index.factored import FactoredIndex
from leaveout_server.index.sketch import SketchIndex
from leaveout_server.index.whole import WholeIndex

INDEXES: dict[str, type[Index]] = {index.kind: index for index in (WholeIndex, FactoredIndex, SketchIndex)}
# Beyond this, large gradients take longer to build, cache and scan than a shortlist takes to rescore.
_MOST_UNSKETCHED_BYTES = 2**31


def choose_index(objective: Objective, exact: bool, device_bytes: int) -> type[Index]:
    rows = len(objective.rows)
    whole, factored, sketch = (rows * kind.row_bytes(objective) for kind in (WholeIndex, FactoredIndex, SketchIndex))
    # Whole gradients need no solve for each query, which is worth some memory.
    lossless = WholeIndex if whole <= max(factored, min(device_bytes, max(3 * factored, 2**24))) else FactoredIndex
    size = whole if lossless is WholeIndex else factored
    small = size <= min(device_bytes, _MOST_UNSKETCHED_BYTES) or size <= 2 * sketch
    return lossless if exact or small else SketchIndex
