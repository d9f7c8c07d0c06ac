"""Large gradients: one bit for each bucket of whitened coordinates, then exact rescoring of a shortlist.

A score is the inner product of two whitened gradients. Each is multiplied by fixed random signs, folded into
buckets and mixed by a rotation, all of which keep inner products on average. The share of buckets whose
signs differ then gives the angle between the two, whatever the gradients' structure. Lengths are kept exactly.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from leaveout_server.curvature.ekfac import KroneckerInverse
from leaveout_server.curvature.fit import Fit
from leaveout_server.curvature.objective import Objective
from leaveout_server.index.base import Index, Select, Top, top_of
from leaveout_server.index.live import scores_along
from leaveout_server.index.shortlist import StoppingRule, shortlisted_top
from leaveout_server.index.tables import IndexStorage, Tables
from leaveout_server.model.gradients import Gradients, Term, total
from leaveout_server.model.layout import as_gradients
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.checkpoints import checkpointed
from leaveout_server.passes.precision import has_bfloat16, rough_products
from leaveout_server.passes.seeded import seeded_signs

_HOST_STEP_BYTES = 2**19  # stays in the processor's cache
_STEP_BYTES = 2**25
# The errors are close to normal. It aims to miss 2% of the top rows at most, as far as its bound allows.
_STOPPING_RULE = StoppingRule(
    first=10, growth=0.5, chance=lambda z: torch.special.ndtr(z / 1.1), misses=0.02, bounded=True
)
_RECALL_TOP = 10
_SHARING = 16  # queries whose shortlists are rescored in one pass; each row is multiplied by all their directions


def sketch_bytes(side: int) -> int:
    """For one row: a bit for each bucket, and its length."""
    return side**3 // 8 + 4


def differing_bits(queries: Tensor, table: Tensor) -> Tensor:
    """The Hamming distances between rows of int64 words: [queries, rows]."""
    if not table.is_cpu:
        return differing_bits_by_product(queries, table)
    counts = np.empty((len(queries), len(table)), np.int64)
    rows, size = table.numpy().view(np.uint64), max(1, _HOST_STEP_BYTES // table[0].nbytes)
    for start in range(0, len(rows), size):
        for query, found in zip(queries.numpy().view(np.uint64), counts, strict=True):
            found[start : start + size] = np.bitwise_count(rows[start : start + size] ^ query).sum(1, np.uint32)
    return torch.from_numpy(counts)


def differing_bits_by_product(queries: Tensor, table: Tensor) -> Tensor:
    """Σ q − Σ (2q − 1) t over the bits, for all queries in one product. bf16 rounds only the second, small, sum."""
    shifts = torch.arange(8, dtype=torch.uint8, device=table.device)
    asked, held = ((x.view(torch.uint8)[..., None] >> shifts).bitwise_and_(1).flatten(1) for x in (queries, table))
    dtype = torch.bfloat16 if has_bfloat16(table.device.type) else torch.float32
    return asked.sum(1, keepdim=True) - ((2 * asked.to(dtype) - 1) @ held.to(dtype).mT).long()


class SketchIndex(Index):
    """The buckets are a cube, which is rotated one axis at a time."""

    kind, runs_model = "sketch", True

    @staticmethod
    def row_bytes(objective: Objective) -> int:
        return sketch_bytes(objective.plan.sketch_side)

    def __init__(self, fit: Fit, storage: IndexStorage) -> None:
        assert isinstance(fit.inverse, KroneckerInverse)
        self._objective, self._inverse = objective, inverse = fit.objective, fit.inverse
        side = objective.plan.sketch_side
        self._bits = side**3
        # The cosine transform is the same on every device, which a random matrix's QR factor is not.
        steps = torch.arange(side, device=objective.theta.device) + 0.5
        self._mixer = (steps[:, None] * steps * (math.pi / side)).cos()
        layers = torch.arange(len(inverse.reciprocals), device="cpu")
        self._whitening = [
            scale.sqrt() * seeded_signs(number, scale.shape, scale)[0]
            for number, scale in zip(layers.split(1), inverse.reciprocals, strict=True)
        ]

        def work(batch: Batch) -> tuple[Tensor, Tensor]:
            terms = objective.row_gradients(batch).terms
            rotated = (term.rotated(*sides) for term, sides in zip(terms, inverse.bases.sides, strict=True))
            with rough_products(objective.theta.device):
                return self._sketch(rotated, len(batch), self._whitening)

        working = objective.footprint.row_bytes(extra=2 * self._bits)
        self.tables = Tables(fit, storage, self.kind, work, working, self.row_bytes(objective))
        self._lengths = self.tables.scan(lambda tables: tables[1], None, len(objective.rows))
        if (bad := ~self._lengths.isfinite()).any():
            first = bad.nonzero()[0]
            objective.rows.source.take(first.cpu()).refuse(bad[first], "the loss has no finite gradient there")
        if not storage.first_row:  # one rank's rows are sample enough
            self.recall = float(
                checkpointed(storage.checkpoints, f"recall:{fit.digest}", self._measure_recall)["recall"]
            )

    @property
    def device_bytes(self) -> int:
        return super().device_bytes + self._objective.theta.nbytes

    def _sketch(self, terms: Iterable[Term], count: int, scales: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        buckets, start, squares = scales[0].new_zeros(count, self._bits), 0, []
        for term, scale in zip(terms, scales, strict=True):
            squares.append(term.fold_into(buckets, scale, start))
            start = (start + scale.numel()) % self._bits
        for _ in range(3):
            buckets = (self._mixer @ buckets.view(count, -1, len(self._mixer)).mT).flatten(1)
        place_values = 2 ** torch.arange(8, dtype=torch.uint8, device=buckets.device)
        octets = ((buckets > 0).unflatten(1, (-1, 8)) * place_values).sum(2, dtype=torch.uint8)
        return octets.view(torch.int64), total(squares).to(scales[0]).clamp_min(0).sqrt()

    def _rough(self, queries: Gradients, candidates: Tensor | None) -> tuple[Tensor, Tensor]:
        """The sketch's scores, and each query's H⁻¹∇F."""
        layout = self._objective.network.layout
        solved = self._inverse.solve_rotated(self._inverse.rotate(queries), layout)[:, 0]
        undoing = [scale.reciprocal().nan_to_num_(0, 0, 0) for scale in self._whitening]
        bits, lengths = self._sketch(as_gradients(layout, solved).terms, len(solved), undoing)
        del undoing

        def work(tables: Sequence[Tensor]) -> Tensor:
            return (differing_bits(bits, tables[0]).to(lengths) * (math.pi / self._bits)).cos() * tables[1]

        size = _STEP_BYTES * 8 // self._bits if bits.is_cpu else self._objective.rows.fitting(4 * self._bits)
        rough = self.tables.scan(work, candidates, max(1, size)) * lengths[:, None]
        return rough, self._inverse.rotate_back(solved)

    def scores(self, queries: Gradients, candidates: Tensor | None) -> Tensor:
        directions = self._inverse.solve_rows(queries, self._objective.network.layout)[:, 0]
        return scores_along(self._objective, directions, candidates)

    def top(self, queries: Gradients, candidates: Tensor | None, count: int, select: Select) -> Top:
        numbers = self._objective.rows.numbers() if candidates is None else candidates
        if len(numbers) <= _STOPPING_RULE.longest(count, len(numbers)):
            return super().top(queries, candidates, count, select)
        rough, directions = self._rough(queries, candidates)

        def rescore(which: Tensor, places: Tensor) -> Tensor:
            parts = []
            for some, own in zip(which.split(_SHARING), places.split(_SHARING), strict=True):
                union, columns = own.unique(return_inverse=True)
                wanted = directions if len(some) == len(directions) else directions[some]
                parts.append(scores_along(self._objective, wanted, numbers[union.cpu()]).gather(1, columns))
            return torch.cat(parts)

        return shortlisted_top(rough, self._lengths[numbers.to(rough.device)], rescore, count, select, _STOPPING_RULE)

    def _measure_recall(self) -> dict[str, Tensor]:
        """The share of the true top rows that the shortlist finds, with a few training rows as the queries."""
        objective = self._objective
        objective.rows.scheduler.pause("measuring recall")
        asking = max(1, min(8, 2**26 // len(objective.theta), objective.rows.largest_batch, len(objective.rows) // 2))
        chosen = objective.rows.sample(asking + min(1024, max(128, len(objective.rows) // 8)), in_order=False)
        pool = chosen[asking:].sort().values
        rough, directions = self._rough(objective.row_gradients(objective.rows.source.take(chosen[:asking])), pool)
        exact, count = scores_along(objective, directions, pool), min(_RECALL_TOP, len(pool))
        lengths = self._lengths[pool.to(exact.device)]
        found = shortlisted_top(
            rough, lengths, lambda q, at: exact[q[:, None], at], count, Select.MAGNITUDE, _STOPPING_RULE
        )
        least = top_of(exact, count, Select.MAGNITUDE).scores[:, -1:].abs()
        return {"recall": (found.scores.abs() >= least).double().mean()}
