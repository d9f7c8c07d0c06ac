"""Rows with one position: each layer's input a and output gradient δ. A score is δᵀ V a, so no gradient is formed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from leaveout_server.curvature.fit import Fit
from leaveout_server.graph.rows import Batch, Shelf
from leaveout_server.graph.terms import Gradients, Outer, Term, Whole
from leaveout_server.index.base import Index, blocks_of, build_tables


def _single(fit: Fit) -> Sequence[bool]:
    rows = fit.objective.rows
    single = fit.objective.network.footprint(rows.first).single
    return single if rows.uniform else [False] * len(single)


class FactoredIndex(Index):
    """Layers that are not one outer product, such as norms, are kept whole."""

    kind = "factored"

    @staticmethod
    def row_bytes(fit: Fit) -> int:
        layers = fit.objective.network.layout.layers
        sizes = (x.outputs + x.inputs if single else x.size for x, single in zip(layers, _single(fit), strict=True))
        return fit.objective.theta.itemsize * sum(sizes)

    def __init__(self, fit: Fit, shelf: Shelf) -> None:
        super().__init__(fit)
        objective, single = fit.objective, _single(fit)

        def work(batch: Batch) -> list[Tensor]:
            parts = []
            for term, factored in zip(fit.inverse.rotate(objective.row_gradients(batch)).terms, single, strict=True):
                parts += [term.deltas, term.inputs] if factored and isinstance(term, Outer) else [term.whole()]
            return parts

        kept = self.row_bytes(fit)
        tables = build_tables(fit, shelf, self.kind, work, objective.row_bytes() + 2 * kept, kept)
        self.bytes = sum(table.nbytes for table in tables)
        remaining = iter(tables)
        self._layers = [[next(remaining) for _ in range(1 + factored)] for factored in single]

    def _terms(self, rows: slice | Tensor) -> list[Term]:
        return [
            Outer(tables[0][rows], tables[1][rows]) if len(tables) == 2 else Whole(tables[0][rows])
            for tables in self._layers
        ]

    def scores(self, queries: Gradients, candidates: Tensor | None) -> Tensor:
        objective, inverse = self.fit.objective, self.fit.inverse
        layout, rows = objective.network.layout, objective.rows
        directions = inverse.solve_rotated(inverse.rotate(queries), layout)
        widest = max(layer.outputs for layer in layout.layers)
        size = rows.fitting(8 * len(directions[0]) * widest * objective.theta.itemsize + self.bytes // len(rows))
        parts = []
        for block in blocks_of(len(rows), candidates, size, objective.theta.device):
            rows.pacer.pause()
            parts.append(Gradients(self._terms(block)).dot(directions)[:, 0])
        return torch.cat(parts).mT
