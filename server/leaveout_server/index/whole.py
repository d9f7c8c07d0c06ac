"""Small gradients, kept whole and preconditioned: a query is one matrix product."""

from torch import Tensor

from leaveout_server.curvature.fit import Fit
from leaveout_server.curvature.objective import Objective
from leaveout_server.index.base import Index
from leaveout_server.index.tables import IndexStorage, Tables, product
from leaveout_server.model.gradients import Gradients
from leaveout_server.passes.batches import Batch

_STEP_ELEMENTS, _FEWEST_STEP_ROWS = 2**25, 512


class WholeIndex(Index):
    kind = "whole"

    @staticmethod
    def row_bytes(objective: Objective) -> int:
        return objective.theta.nbytes

    def __init__(self, fit: Fit, storage: IndexStorage) -> None:
        objective, inverse = fit.objective, fit.inverse
        self._rotate = inverse.rotate

        def work(batch: Batch) -> list[Tensor]:
            return [
                inverse.solve_rotated(inverse.rotate(objective.row_gradients(batch)), objective.network.layout)[:, 0]
            ]

        working = objective.footprint.row_bytes(extra=3 * len(objective.theta))
        self.tables = Tables(fit, storage, self.kind, work, working, self.row_bytes(objective))

    def scores(self, queries: Gradients, candidates: Tensor | None) -> Tensor:
        flat = self._rotate(queries).flat()[:, 0]
        # Each step reads the queries again, so it needs many rows. But those of candidates are copied.
        size = max(_FEWEST_STEP_ROWS if candidates is None else 1, _STEP_ELEMENTS // flat.shape[1])
        return self.tables.scan(lambda tables: product(flat, tables[0]), candidates, size)
