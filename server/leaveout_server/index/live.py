"""Scores from a pass over the rows with the model, for what no index holds."""

from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.graph.terms import Gradients
from leaveout_server.index.base import Index


def scores_along(objective: Objective, directions: Tensor, candidates: Tensor | None) -> Tensor:
    """The product of each row's gradient with each of [q, parameters]: [q, candidates]."""
    matrices = objective.network.layout.matrices(directions)
    row_bytes = objective.dot_bytes(1, len(directions))
    (scores,) = objective.rows.collect(
        lambda batch: [objective.row_gradients(batch).dot(matrices)[:, 0]], row_bytes, candidates
    )
    return scores.mT


class NoIndex(Index):
    kind = "none"

    def scores(self, queries: Gradients, candidates: Tensor | None) -> Tensor:
        objective = self.fit.objective
        directions = self.fit.inverse.solve_rows(queries, objective.network.layout)[:, 0]
        return scores_along(objective, directions, candidates)
