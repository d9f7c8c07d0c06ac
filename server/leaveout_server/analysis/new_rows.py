"""What adding rows that were never trained on would change."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.influence import NO_GRADIENT, Influences, marked, to_host
from leaveout_server.analysis.question import UNSEEN, QueryBatch, Question
from leaveout_server.curvature.coupling import row_features
from leaveout_server.index.live import scores_along
from leaveout_server.model.losses import targets_of
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.rows import Rows

_FIRST_OF_ITS_KIND = (
    "a candidate would be the first row to decide a direction of the parameters, as with a new category; add a penalty"
)


def score_new(engine: Engine, question: Question, candidates: Rows) -> Iterator[Influences]:
    """−(w/n) ∇Fᵀ H⁻¹ ∇ℓ for each query's measure F and each candidate's loss ℓ."""
    fit = engine.fit
    objective, inverse = replace(fit.objective, rows=candidates, ranks=None), fit.inverse
    network = objective.network

    def check(batch: Batch) -> list[Tensor]:
        outputs = network.outputs(batch)
        objective.loss.plain.check(outputs, batch)
        batch.refuse(~objective.loss.values(outputs, batch).isfinite(), "its loss is NaN or infinite")
        weights = torch.ones_like(batch.weights)
        if engine.class_weights:
            weights = weights.new_tensor(engine.class_weights)[targets_of(batch).reshape(-1).long().clamp_min(0)]
        if inverse.singular:
            return [weights, inverse.unseen(objective.row_gradients(batch).flat()[:, 0])]
        return [weights, torch.zeros(len(batch), dtype=torch.bool, device=outputs.device)]

    weights, novel = candidates.collect(
        check, objective.footprint.row_bytes(extra=3 * len(network.theta) * inverse.singular)
    )

    if coupling := objective.coupling:
        coupling = replace(coupling, features=row_features(objective, coupling.point, coupling.used))

    def work(queries: QueryBatch) -> Influences:
        directions = inverse.solve_rows(queries.gradients, network.layout)[:, 0]
        scores = scores_along(objective, directions, None)
        if coupling:
            scores = scores + coupling.scores(directions, None)
        # Each candidate's gradient comes weighted by one over their number.
        scores = scores * weights * (-len(candidates) / len(fit.objective.rows))
        reasons = {NO_GRADIENT: ~scores.isfinite().all(1)}
        reasons |= {UNSEEN: inverse.unseen(queries.gradients.flat()[:, 0])} if inverse.singular else {}
        undefined, (scores,) = marked(reasons, np.arange(len(queries)), scores)
        if novel.any():
            undefined = dict.fromkeys(range(len(queries)), _FIRST_OF_ITS_KIND) | undefined
        found = to_host(scores.masked_fill(novel, torch.nan)).astype(np.float64)
        targets = None if queries.targets is None else to_host(queries.targets)
        rescored, certain = [len(candidates)] * len(queries), [0] * len(queries)
        return Influences(queries.values.tolist(), targets, None, found, rescored, certain, None, None, undefined)

    return question.map(work, network.theta.itemsize * (3 * len(network.theta) + 4 * len(candidates)))
