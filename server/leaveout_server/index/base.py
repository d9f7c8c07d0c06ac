"""What every way of holding the training gradients offers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from leaveout_server.curvature.fit import Fit
from leaveout_server.graph.rows import BLOCK_ROWS, Batch, Shelf, Tensors
from leaveout_server.graph.terms import Gradients

_CHUNK_BYTES = 32 * 2**20


class Select(Enum):
    MAGNITUDE = "magnitude"
    POSITIVE = "positive"
    NEGATIVE = "negative"

    def merit(self, scores: Tensor) -> Tensor:
        return scores.abs() if self is Select.MAGNITUDE else scores if self is Select.POSITIVE else -scores


@dataclass(frozen=True)
class Top:
    """For each query, the best scores and their positions among the candidates."""

    places: Tensor
    scores: Tensor
    rescored: list[int]


def top_of(scores: Tensor, count: int, select: Select) -> Top:
    places = select.merit(scores).topk(count, dim=1).indices
    return Top(places, scores.gather(1, places), [scores.shape[1]] * scores.shape[0])


class Index:
    """Candidates are row numbers on the host; None is all rows."""

    kind: str
    bytes = 0

    def __init__(self, fit: Fit) -> None:
        self.fit = fit

    def scores(self, queries: Gradients, candidates: Tensor | None) -> Tensor:
        """[queries, candidates]"""
        raise NotImplementedError

    def top(self, queries: Gradients, candidates: Tensor | None, count: int, select: Select) -> Top:
        return top_of(self.scores(queries, candidates), count, select)


def build_tables(
    fit: Fit,
    shelf: Shelf,
    kind: str,
    work: Callable[[Batch], Sequence[Tensor]],
    row_bytes: int,
    kept_bytes: int,
) -> list[Tensor]:
    """Runs `work` on every row, shelving the results in chunks so that a build can be resumed.

    A chunk's rows follow from `kept_bytes`, the size of one row's results, and from nothing else.
    """
    rows = fit.objective.rows
    chunk_rows = min(BLOCK_ROWS, 2 ** max(0, (_CHUNK_BYTES // kept_bytes).bit_length() - 1))
    tables: list[Tensor] = []
    for number, numbers in enumerate(rows.numbers().split(chunk_rows)):
        name, start = f"{kind}:{fit.digest}:{number}", number * chunk_rows
        rows.pacer.pause("index", start, len(rows))
        chunk: Tensors | None = shelf.get(name)
        if chunk is None:
            chunk = {str(n): x for n, x in enumerate(rows.collect(work, row_bytes, numbers, "index"))}
            shelf.put(name, chunk)
        parts = [chunk[str(place)] for place in range(len(chunk))]
        tables = tables or [part.new_empty(len(rows), *part.shape[1:]) for part in parts]
        for table, part in zip(tables, parts, strict=True):
            table[start : start + len(part)] = part
    return tables


def blocks_of(count: int, candidates: Tensor | None, size: int, device: torch.device) -> Sequence[slice | Tensor]:
    """Indices that cover the candidates in order. Slices, where they will do, spare a copy."""
    if candidates is None:
        return [slice(start, start + size) for start in range(0, count, size)]
    return candidates.to(device).split(size)


def scan(queries: Tensor, table: Tensor) -> Tensor:
    """`queries` times the transposed `table`."""
    slabs = 4 * torch.get_num_threads()
    size, rest = divmod(table.shape[0], slabs)
    if not table.is_cpu or queries.shape[0] > 16 or table.numel() < 2**18 or not size:
        return queries @ table.mT
    # BLAS runs a product this thin on one thread, but shares out a stack of them.
    stacked = (table[:-rest] if rest else table).view(slabs, size, -1)
    products = torch.bmm(queries.expand(slabs, -1, -1), stacked.mT).transpose(0, 1).flatten(1)
    return torch.cat([products, queries @ table[-rest:].mT], 1) if rest else products


def joined(blocks: Sequence[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(list(blocks), 1)
