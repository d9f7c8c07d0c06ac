"""Rows with one position: each layer's input a and output gradient δ. A score is δᵀ V a, so no gradient is formed."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout_server.curvature.ekfac import KroneckerInverse
from leaveout_server.curvature.fit import Fit
from leaveout_server.curvature.objective import Objective
from leaveout_server.index.base import Index, Select, Top
from leaveout_server.index.shortlist import StoppingRule, shortlisted_top
from leaveout_server.index.tables import IndexStorage, Tables, product
from leaveout_server.model.gradients import Gradients, Outer, Term, Whole, total
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.seeded import seeded_normal

_RANK = 6
_BLOCK_ELEMENTS = 2**20
# Rescoring is cheap here, and the errors have heavy tails.
_STOPPING_RULE = StoppingRule(first=20, growth=1, chance=torch.sigmoid, misses=1e-5)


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


def _single(objective: Objective) -> Sequence[bool]:
    single = objective.footprint.single
    return single if objective.rows.uniform else [False] * len(single)


class FactoredIndex(Index):
    """Layers that are not one outer product, such as norms, are kept whole."""

    kind = "factored"

    @staticmethod
    def row_bytes(objective: Objective) -> int:
        pairs = zip(objective.network.layout.layers, _single(objective), strict=True)
        return objective.theta.itemsize * sum(x.outputs + x.inputs if single else x.size for x, single in pairs)

    def __init__(self, fit: Fit, storage: IndexStorage) -> None:
        objective, inverse = self._objective, self._inverse = fit.objective, fit.inverse
        self._single, kept = _single(objective), self.row_bytes(objective)
        worthwhile = objective.theta.nbytes > 2 * _RANK * kept
        self._kronecker = inverse if isinstance(inverse, KroneckerInverse) and worthwhile else None

        def work(batch: Batch) -> list[Tensor]:
            rotated, parts = inverse.rotate(objective.row_gradients(batch)), []
            for term, single in zip(rotated.terms, self._single, strict=True):
                kept_parts = term.factors() if single and isinstance(term, Outer) else [term.whole()]
                parts += [part.flatten(1) for part in kept_parts]
            if self._kronecker:
                sizes = self._kronecker.products_with_first(rotated).clamp_min(0).sqrt()
                parts += [self._kronecker.deflated_parts(rotated)[:, 0], sizes[:, 0]]
            return parts

        self.tables = Tables(fit, storage, self.kind, work, objective.footprint.dot_bytes(1, 8) + 2 * kept, kept)
        if self._kronecker and self.tables.complete:
            self._sizes = self.tables.held[-1]
            layers = zip(self._kronecker.reciprocals, self._kronecker.eigenvalues, self._single, strict=True)
            self._low_ranks = [_low_rank(scale[0], values[0]) if one else None for scale, values, one in layers]

    def _gradients(self, tables: Sequence[Tensor]) -> Gradients:
        remaining, terms = iter(tables), list[Term]()
        for layer, single in zip(self._objective.network.layout.layers, self._single, strict=True):
            if single:
                terms.append(Outer(next(remaining)[:, None, None, None], next(remaining)[:, None, None, None]))
            else:
                terms.append(Whole(next(remaining).view(-1, 1, *layer.shape)))
        return Gradients(terms)

    def scores(self, queries: Gradients, candidates: Tensor | None) -> Tensor:
        objective = self._objective
        layout = objective.network.layout
        solved = self._inverse.solve_rotated(self._inverse.rotate(queries), layout)[:, 0]
        directions = [direction.contiguous() for direction in layout.matrices(solved)]
        widest = max(layer.outputs for layer in layout.layers)
        size = objective.rows.fitting(8 * len(directions[0]) * widest * objective.theta.itemsize)
        return self.tables.scan(lambda tables: self._gradients(tables).dot(directions)[:, 0].mT, candidates, size)

    def top(self, queries: Gradients, candidates: Tensor | None, count: int, select: Select) -> Top:
        """Shortlists with a low-rank 1/(Λ+λ), which takes only products of thin matrices, and rescores exactly."""
        inverse, held = self._kronecker, self.tables.held
        pool = len(self._objective.rows) if candidates is None else len(candidates)
        alike = tuple(isinstance(term, Outer) and term.single for term in queries.terms) == self._single
        if inverse is None or not (self.tables.complete and alike) or pool < 20 * (count + 10):
            return super().top(queries, candidates, count, select)
        rotated = inverse.rotate(queries)
        numbers = None if candidates is None else candidates.to(self._sizes.device)

        # Deflation and the layers that are kept whole are exact in both scores. Each part knows its table's place.
        linear, products, place = {-2: -inverse.deflated_parts(rotated)[:, 0]}, [], 0
        for term, scale, thin in zip(rotated.terms, inverse.reciprocals, self._low_ranks, strict=True):
            if thin and isinstance(term, Outer):
                products.append(_Product(term, place, scale[0], thin))
            else:
                linear[place] = (term.whole() * scale).flatten(1)
            place += 2 if thin else 1

        def work(tables: Sequence[Tensor]) -> Tensor:
            shared = total([own @ tables[at].mT for at, own in linear.items()])
            return torch.stack([shared, total([shared, *(part.rough(tables) for part in products)])])

        size = max(64, _BLOCK_ELEMENTS // (queries.counts[0] * _RANK))
        shared, rough = self.tables.scan(work, candidates, size)

        def rescore(which: Tensor, places: Tensor) -> Tensor:
            rows = places if numbers is None else numbers[places]
            return total([shared[which[:, None], places], *(part.exact(held, which, rows) for part in products)])

        sizes = self._sizes if numbers is None else self._sizes[numbers]
        return shortlisted_top(rough, sizes, rescore, count, select, _STOPPING_RULE)


class _Product:
    """One factored layer's part in the scores of some queries. Each pair is output gradients, then inputs."""

    def __init__(self, queries: Outer, place: int, scale: Tensor, thin: Sequence[Tensor]) -> None:
        self._queries = queries.deltas.flatten(1), queries.inputs.flatten(1)
        self._places, self._scale = slice(place, place + 2), scale
        self._thin = [(factor[:, None] * own).flatten(0, 1) for factor, own in zip(thin, self._queries, strict=True)]

    def rough(self, tables: Sequence[Tensor]) -> Tensor:
        deltas, inputs = map(product, self._thin, tables[self._places])
        return deltas.mul_(inputs).unflatten(0, (-1, self._queries[0].shape[0])).sum(0)

    def exact(self, tables: Sequence[Tensor], which: Tensor, rows: Tensor) -> Tensor:
        size = max(1, _BLOCK_ELEMENTS // (rows.shape[1] * sum(self._scale.shape)))
        if which.shape[0] > size:
            parts = zip(which.split(size), rows.split(size), strict=True)
            return torch.cat([self.exact(tables, *part) for part in parts])
        deltas, inputs = (
            torch.embedding(table, rows).mul_(torch.embedding(own, which[:, None]))
            for own, table in zip(self._queries, tables[self._places], strict=True)
        )
        return F.linear(inputs, self._scale).mul_(deltas).sum(2)
