"""Small gradients, kept whole and preconditioned: a query is one matrix product."""

from torch import Tensor

from leaveout_server.curvature.fit import Fit
from leaveout_server.graph.rows import Batch, Shelf
from leaveout_server.graph.terms import Gradients
from leaveout_server.index.base import Index, blocks_of, build_tables, joined, scan

_STEP_ELEMENTS = 2**25


class WholeIndex(Index):
    kind = "whole"

    @staticmethod
    def row_bytes(fit: Fit) -> int:
        return fit.objective.theta.nbytes

    def __init__(self, fit: Fit, shelf: Shelf) -> None:
        super().__init__(fit)
        objective = fit.objective

        def work(batch: Batch) -> list[Tensor]:
            return [fit.inverse.solve_rows(objective.row_gradients(batch), objective.network.layout)[:, 0]]

        working = objective.row_bytes(extra=5 * len(objective.theta))
        (self._table,) = build_tables(fit, shelf, self.kind, work, working, self.row_bytes(fit))
        self.bytes = self._table.nbytes

    def scores(self, queries: Gradients, candidates: Tensor | None) -> Tensor:
        flat, (count, size) = queries.flat()[:, 0], self._table.shape
        parts = []
        for block in blocks_of(count, candidates, max(1, _STEP_ELEMENTS // size), flat.device):
            self.fit.objective.rows.pacer.pause()
            parts.append(scan(flat, self._table[block]))
        return joined(parts)
