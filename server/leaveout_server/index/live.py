"""Exact scores from running the model on training rows, for what no index holds."""

import torch
from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.sharing import joined
from leaveout_server.passes.batches import Batch


def scores_along(objective: Objective, directions: Tensor, candidates: Tensor | None) -> Tensor:
    """The product of each row's gradient with each of [q, parameters]: [q, candidates]."""
    places, scores = _own_scores(objective, directions, candidates)
    return (scores if objective.ranks is None else scores[places.argsort().to(scores.device)]).mT


@joined
def _own_scores(objective: Objective, directions: Tensor, candidates: Tensor | None) -> list[Tensor]:
    """The positions of this rank's rows among the candidates, and their scores."""
    rows, matrices = objective.rows, objective.network.layout.matrices(directions)
    scores = rows.collect(
        lambda batch: [objective.row_gradients(batch).dot(matrices)[:, 0]],
        objective.footprint.dot_bytes(1, len(directions)),
        candidates,
    )
    places = rows.owned(None) if candidates is None else torch.isin(candidates, rows.owned(candidates)).nonzero()[:, 0]
    return [places, *scores] if scores else []


def token_scores(objective: Objective, direction: Tensor, numbers: Tensor) -> Tensor:
    """The part of each row's score that arises at each position of its first input: [rows, positions].

    Layers that do not see the positions one by one, such as a head after pooling, have no share in it.
    """
    network, length = objective.network, objective.rows.first.inputs[0].shape[1]
    matrices = dict(zip(network.layout.layers, network.layout.matrices(direction), strict=True))

    def work(batch: Batch) -> Tensor:
        trace = network.trace(batch)
        slopes = objective.loss.gradients(trace.outputs, batch)
        scores = direction.new_zeros(len(batch), length)
        for layer, term in trace.uses(slopes):
            if term.deltas.shape[3] == length:
                scores += term.by_position(matrices[layer])
        return scores * batch.weights[:, None]

    return torch.cat(list(objective.rows.map(work, objective.footprint.dot_bytes(1, 1), numbers)))
