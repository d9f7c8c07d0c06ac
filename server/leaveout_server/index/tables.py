"""An index's rows: built in chunks, held on the device as far as they fit, and scanned."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from leaveout_server.curvature.fit import Fit
from leaveout_server.passes.checkpoints import Checkpoints, Tensors, checkpointed
from leaveout_server.passes.precision import thin_products
from leaveout_server.passes.rows import Work

_SHORT_ROW = 4096


@dataclass(frozen=True)
class IndexStorage:
    """Where an index may live. What fits on neither the device nor the host is read from the cache for each scan."""

    checkpoints: Checkpoints
    device_bytes: int
    host_bytes: int
    first_row: int  # of a rank's share, among all rows


def shares(rows: int, chunk: int, ranks: int) -> list[range]:
    """Whole chunks for each rank. The first always has some."""
    chunks = -(-rows // chunk)
    bounds = [min(rows, chunk * -(-chunks * rank // ranks)) for rank in range(ranks + 1)]
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


class Tables:
    """The results of `work` on every row. `kept_bytes` is their size for one row."""

    def __init__(self, fit: Fit, storage: IndexStorage, kind: str, work: Work, row_bytes: int, kept_bytes: int) -> None:
        self._rows = rows = fit.objective.rows
        self._device = fit.objective.theta.device
        size = fit.objective.plan.chunk_rows
        chunks = rows.numbers().split(size)

        together, ahead = max(1, min(rows.largest_batch, rows.fitting(row_bytes)) // size), dict[int, Tensors]()

        def load(number: int) -> list[Tensor]:
            ready = ahead.pop(number, None)

            def compute() -> Tensors:
                """This chunk. The next few are computed with it, as it may be a small part of a batch."""
                if ready:
                    return ready
                ahead.clear()
                tables = rows.collect(work, row_bytes, torch.cat(chunks[number : number + together]), "index")
                for place, parts in enumerate(zip(*(table.split(size) for table in tables), strict=True), number):
                    ahead[place] = {str(n): part for n, part in enumerate(parts)}
                return ahead.pop(number)

            chunk = checkpointed(
                storage.checkpoints, f"{kind}:{fit.digest}:{size}:{storage.first_row // size + number}", compute
            )
            return [chunk[str(place)] for place in range(len(chunk))]

        self.complete = len(rows) * kept_bytes <= storage.device_bytes
        held = len(rows) if self.complete else storage.device_bytes // kept_bytes // size * size
        self._load, self.bytes = load, 0
        self.held: list[Tensor] = []
        self._elsewhere: dict[int, list[Tensor] | None] = {}
        for number in range(len(chunks)):
            start = number * size
            rows.scheduler.pause("index", start, len(rows))
            parts = load(number)
            self.bytes += sum(part.nbytes for part in parts)
            if start < held:
                self.held = self.held or [part.new_empty(held, *part.shape[1:]) for part in parts]
                for table, part in zip(self.held, parts, strict=True):
                    table[start : start + len(part)] = part
            else:
                on_host = (start + size - held) * kept_bytes <= storage.host_bytes
                self._elsewhere[number] = [part.cpu() for part in parts] if on_host else None

    def _segments(self) -> Iterator[Sequence[Tensor]]:
        if self.held:
            yield self.held
        for number, parts in self._elsewhere.items():
            yield [part.to(self._device) for part in parts] if parts else self._load(number)

    def scan(self, work: Callable[[Sequence[Tensor]], Tensor], candidates: Tensor | None, size: int) -> Tensor:
        """Joins, along its last axis, the result of `work` on `size` rows of the tables at a time."""
        numbers = None if candidates is None else candidates.to(self._device)
        results = []
        for tables in self._segments():
            count = tables[0].shape[0]
            # Slices spare a copy.
            blocks: Sequence[slice | Tensor] = [slice(start, start + size) for start in range(0, count, size)]
            for block in numbers.split(size) if numbers is not None and self.complete else blocks:
                self._rows.scheduler.pause()
                results.append(work(tables if numbers is None and count <= size else [x[block] for x in tables]))
        joined = results[0] if len(results) == 1 else torch.cat(results, -1)
        return joined if numbers is None or self.complete else joined[..., numbers]


def product(queries: Tensor, table: Tensor) -> Tensor:
    """`queries` times the transposed `table`."""
    slabs, count, short = 4 * torch.get_num_threads(), queries.shape[0], table.shape[1] <= _SHORT_ROW
    size, rest = divmod(table.shape[0], slabs)
    if not table.is_cpu or count > (16 if short else 1) or table.numel() < 2**18 or not size:
        return queries @ table.mT
    # BLAS runs a product this thin on one thread, but shares out a stack of them.
    stacked = (table[:-rest] if rest else table).view(slabs, size, -1)
    with thin_products() if count == 1 else nullcontext():
        if count == 1 and short:
            products = torch.bmm(stacked, queries.mT.expand(slabs, -1, -1)).view(1, -1)
        else:
            products = torch.bmm(queries.expand(slabs, -1, -1), stacked.mT).transpose(0, 1).flatten(1)
        return torch.cat([products, queries @ table[-rest:].mT], 1) if rest else products
