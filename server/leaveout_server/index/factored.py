"""Rows with one position: each layer's input a and output gradient δ. A score is δᵀ V a, so no gradient is formed."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout_server.curvature.ekfac import KroneckerInverse
from leaveout_server.curvature.fit import Fit
from leaveout_server.graph.rows import Batch, Shelf, seeded_normal
from leaveout_server.graph.terms import Gradients, Outer, Term, Whole, total
from leaveout_server.index.base import Index, Select, Top, blocks_of, build_tables, joined, scan
from leaveout_server.index.shortlist import shortlisted_top

_RANK = 6
_BLOCK_ELEMENTS = 2**20
# The chance, for each query, that the shortlist may leave out a top row.
_MISSES = 1e-4


def _low_rank(reciprocals: Tensor, eigenvalues: Tensor) -> tuple[Tensor, Tensor]:
    """[r, o] and [r, i] whose product is closest to `reciprocals` where gradients are largest."""
    left, right = (eigenvalues.mean(axis, keepdim=True).double() for axis in (1, 0))
    left, right = (x + 1e-6 * x.max() + 1e-30 for x in (left, right))
    weighted = reciprocals * left * right
    basis = seeded_normal(weighted.shape[1], 4 * _RANK, like=weighted)
    for _ in range(2):
        basis = torch.linalg.qr(weighted.mT @ torch.linalg.qr(weighted @ basis).Q).Q
    u, s, vh = torch.linalg.svd(weighted @ basis, full_matrices=False)
    thin = ((u * s / left).mT[:_RANK], (vh @ basis.mT / right)[:_RANK])
    return thin[0].to(reciprocals).contiguous(), thin[1].to(reciprocals).contiguous()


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
        objective, inverse, single = fit.objective, fit.inverse, _single(fit)
        layers = objective.network.layout.layers
        saving = sum(layer.size for layer in layers) / (_RANK * self.row_bytes(fit) / objective.theta.itemsize)
        self._kronecker = inverse if isinstance(inverse, KroneckerInverse) and saving > 2 else None

        def work(batch: Batch) -> list[Tensor]:
            rotated, parts = inverse.rotate(objective.row_gradients(batch)), []
            for term, factored in zip(rotated.terms, single, strict=True):
                parts += [term.deltas, term.inputs] if factored and isinstance(term, Outer) else [term.whole()]
            if self._kronecker:
                sizes = self._kronecker.products_with_first(rotated).clamp_min(0).sqrt()
                parts += [sizes[:, 0], self._kronecker.deflated_parts(rotated)[:, 0]]
            return parts

        kept = self.row_bytes(fit)
        tables = build_tables(fit, shelf, self.kind, work, objective.dot_bytes(1, 8) + 2 * kept, kept)
        self.bytes = sum(table.nbytes for table in tables)
        remaining = iter(tables)
        self._layers = [[next(remaining) for _ in range(1 + factored)] for factored in single]
        if self._kronecker:
            self._sizes, self._deflated = remaining
            self._sizes.clamp_min_(1e-6 * self._sizes.max() + 1e-30)
            pairs = zip(self._kronecker.reciprocals, self._kronecker.eigenvalues, single, strict=True)
            self._low_ranks = [_low_rank(scale[0], values[0]) if one else None for scale, values, one in pairs]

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

    def top(self, queries: Gradients, candidates: Tensor | None, count: int, select: Select) -> Top:
        """Replacing each layer's 1/(Λ+λ) by a low-rank matrix turns the scan into products of thin matrices."""
        inverse, rows = self._kronecker, self.fit.objective.rows
        pool = len(rows) if candidates is None else len(candidates)
        factored = [isinstance(term, Outer) and term.single for term in queries.terms]
        if inverse is None or pool < 20 * (count + 10) or factored != [len(t) == 2 for t in self._layers]:
            return super().top(queries, candidates, count, select)
        rotated = inverse.rotate(queries)
        numbers = None if candidates is None else candidates.to(self._sizes.device)

        # Deflation and the layers that are kept whole are exact in both scores.
        linear = [(-inverse.deflated_parts(rotated)[:, 0], self._deflated)]
        products = []
        for term, tables, scale, thin in zip(
            rotated.terms, self._layers, inverse.reciprocals, self._low_ranks, strict=True
        ):
            if thin and isinstance(term, Outer):
                own = [x.flatten(1) for x in (term.deltas, term.inputs)]
                products.append(_Product(own, [table.flatten(1) for table in tables], scale[0], thin))
            else:
                linear.append(((term.whole() * scale).flatten(1), tables[0].flatten(1)))

        shared, rough = [], []
        size = max(64, _BLOCK_ELEMENTS // (len(linear[0][0]) * _RANK))
        for block in blocks_of(len(rows), numbers, size, self._sizes.device):
            rows.pacer.pause()
            shared.append(total([own @ table[block].mT for own, table in linear]))
            rough.append(total([shared[-1], *(product.rough(block) for product in products)]))
        exact_part = joined(shared)

        def rescore(which: Tensor, places: Tensor) -> Tensor:
            chosen = places if numbers is None else numbers[places]
            return total([exact_part[which[:, None], places], *(product.exact(which, chosen) for product in products)])

        sizes = self._sizes if numbers is None else self._sizes[numbers]
        return shortlisted_top(joined(rough), sizes, rescore, count, select, _MISSES)


class _Product:
    """One factored layer's part in the scores of some queries. Each pair is output gradients, then inputs."""

    def __init__(
        self, queries: Sequence[Tensor], tables: Sequence[Tensor], scale: Tensor, thin: Sequence[Tensor]
    ) -> None:
        self._queries, self._tables, self._scale = queries, tables, scale
        self._thin = [(factor[:, None] * own).flatten(0, 1) for factor, own in zip(thin, queries, strict=True)]

    def rough(self, block: slice | Tensor) -> Tensor:
        deltas, inputs = (scan(thin, table[block]) for thin, table in zip(self._thin, self._tables, strict=True))
        return deltas.mul_(inputs).unflatten(0, (-1, len(self._queries[0]))).sum(0)

    def exact(self, which: Tensor, rows: Tensor) -> Tensor:
        size = max(1, _BLOCK_ELEMENTS // (rows.shape[1] * sum(self._scale.shape)))
        if which.shape[0] > size:
            return torch.cat([self.exact(*part) for part in zip(which.split(size), rows.split(size), strict=True)])
        deltas, inputs = (
            torch.embedding(table, rows).mul_(torch.embedding(own, which[:, None]))
            for own, table in zip(self._queries, self._tables, strict=True)
        )
        return F.linear(inputs, self._scale).mul_(deltas).sum(2)
