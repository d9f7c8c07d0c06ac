"""Centres columns whose mean dwarfs their spread, such as timestamps.

Beside an intercept, such a column looks like a second one to within rounding, and would be taken for a
direction that the data never sees. Moving its mean into a free intercept changes no answer.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.sharing import summed
from leaveout_server.model.gradients import Outer
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.checkpoints import Tensors

_OFFSET = 100


def find_centres(objective: Objective, l2: Mapping[str, float]) -> Tensors:
    """By layer, what to subtract from its inputs. Empty if nothing needs it."""
    network, rows = objective.network, objective.rows
    layers, single = network.layout.layers, network.footprint(rows.first).single
    places = [at for at, layer in enumerate(layers) if single[at] and layer.bias and not l2.get(layer.bias)]
    if not (network.is_linear and rows.uniform and places):
        return {}
    centres, origins = {}, _inputs(objective, places, rows.first)
    for at, origin, (mean, square) in zip(places, origins, _moments(objective, places, origins), strict=True):
        spread, mean = (square - mean.square()).clamp_min(0).sqrt(), mean + origin[0]
        if (far := (spread > 0) & (mean.abs() > _OFFSET * spread)).any():
            centres[layers[at].weight] = mean * far
    return centres


def _inputs(objective: Objective, places: Sequence[int], batch: Batch) -> list[Tensor]:
    terms = objective.row_gradients(batch).terms
    return [term.factors()[1] for at in places if isinstance(term := terms[at], Outer)]


@summed
def _moments(objective: Objective, places: Sequence[int], origins: Sequence[Tensor]) -> list[Tensor]:
    def work(batch: Batch) -> list[Tensor]:
        shifted = [x - origin for x, origin in zip(_inputs(objective, places, batch), origins, strict=True)]
        return [torch.stack([x.sum(0), x.square().sum(0)]) / len(objective.rows) for x in shifted]

    return objective.rows.sum(work, objective.footprint.row_bytes())
