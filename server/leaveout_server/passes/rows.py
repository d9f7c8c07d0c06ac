"""Passes over rows. Each maps over fixed blocks and then sums or merges, pausing between batches."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from leaveout.wire.errors import ResourceExhausted
from leaveout_server.passes.batches import Batch, Chosen, RowSource
from leaveout_server.passes.checkpoints import Checkpoints, Interval
from leaveout_server.passes.memory import is_out_of_memory
from leaveout_server.passes.seeded import row_hashes, row_keys

BLOCK_ROWS = 2048

T = TypeVar("T")


class Scheduler(Protocol):
    @property
    def patience(self) -> float:
        """How long the running job lets others go first, in seconds."""

    def pause(self, stage: str = "", done: int = 0, total: int = 0) -> None:
        """Reports progress and lets other work run. Raises if this work is no longer wanted."""


Work = Callable[[Batch], Sequence[Tensor]]


_KEYS = weakref.WeakKeyDictionary[RowSource, Tensor]()


@dataclass(eq=False)
class Rows:
    """Runs passes over a source of rows within `working_bytes` of memory."""

    source: RowSource
    scheduler: Scheduler
    working_bytes: int
    largest_batch: int = BLOCK_ROWS
    checkpoints: Checkpoints | None = None
    share: range | None = None  # where ranks share a pass, the rows that `sum` and `collect` keep to
    surveyed: bool = False

    def over(self, source: RowSource) -> "Rows":
        return Rows(source, self.scheduler, self.working_bytes, self.largest_batch)

    def part(self, rows: range) -> "Rows":
        return (
            self if len(rows) == len(self) else replace(self, source=Chosen(self.source, self.owning(rows).owned(None)))
        )

    def owning(self, share: range) -> "Rows":
        return replace(self, share=share)

    def owned(self, numbers: Tensor | None) -> Tensor:
        """Those in the share, of the given rows or of all."""
        if self.share is None:
            return self.numbers() if numbers is None else numbers
        if numbers is None:
            return torch.arange(self.share.start, self.share.stop, device="cpu")
        return numbers[(numbers >= self.share.start) & (numbers < self.share.stop)]

    def __len__(self) -> int:
        return len(self.source)

    @property
    def uniform(self) -> bool:
        """Whether every row takes the same shapes through the model."""
        return self.largest_batch > 1

    def numbers(self) -> Tensor:
        return torch.arange(len(self), device="cpu")

    @property
    def keys(self) -> Tensor:
        """A hash of each row's content, which seeds every random draw so that the rows' order changes none."""
        if self.source not in _KEYS:
            row_bytes = 3 * sum(column.nbytes for column in self.first.columns())
            hashes = self.over(self.source.on_host()).map(lambda x: row_hashes(x, self.source.lengths), row_bytes)
            _KEYS[self.source] = row_keys(hashes)
        return _KEYS[self.source]

    def sample(self, count: int, in_order: bool = True) -> Tensor:
        """The same random rows every time, wherever they stand."""
        if count >= len(self) and in_order:
            return self.numbers()
        numbers = self.keys.argsort()[:count]
        return numbers.sort().values if in_order else numbers

    @cached_property
    def first(self) -> Batch:
        return self.source.take(torch.zeros(1, dtype=torch.int64, device="cpu"))

    def fitting(self, item_bytes: int) -> int:
        """How many items of that size to work on at once."""
        return max(1, min(BLOCK_ROWS, self.working_bytes // max(1, item_bytes)))

    def map(
        self, work: Callable[[Batch], T], row_bytes: int, numbers: Tensor | None = None, stage: str = ""
    ) -> Iterator[T]:
        """Yields the results of `work` for one batch after another, in the order of `numbers`."""
        if numbers is None and len(self) == 1:
            yield work(self.first)  # the usual query, for which every microsecond shows
            return
        for done, block in self._blocks(numbers):
            yield from self._batches(work, row_bytes, block, False, (stage, done, len(self)))

    def _blocks(self, numbers: Tensor | None) -> Iterator[tuple[int, Tensor]]:
        """Each block, after how far through all rows it starts."""
        blocks = (self.numbers() if numbers is None else numbers).split(BLOCK_ROWS)
        return ((int(block[0]), block) for block in blocks if len(block))

    def _by_length(self, block: Tensor) -> Tensor | None:
        """The order that puts rows of like length in one batch, longest first."""
        lengths = self.source.lengths
        return None if lengths is None else lengths[block].argsort(descending=True, stable=True)

    def _take(self, numbers: Tensor, cut: bool) -> Batch:
        batch = self.source.take(numbers, cut)
        return replace(batch, surveyed=True) if self.surveyed else batch

    def _batches(
        self, work: Callable[[Batch], T], row_bytes: int, numbers: Tensor, cut: bool, progress: tuple[str, int, int]
    ) -> Iterator[T]:
        stage, done, total = progress
        size, start, count = min(self.largest_batch, self.fitting(row_bytes)), 0, numbers.shape[0]
        span = int(numbers.max()) + 1 - done if stage else 0
        short_of_memory = False
        while start < count:
            if short_of_memory:
                torch.cuda.empty_cache()  # CUDA's libraries cannot use the free blocks that torch holds on to
            stop, short_of_memory = min(start + size, count), False
            self.scheduler.pause(stage, done + span * start // count, total)
            try:
                result = work(self._take(numbers[start:stop], cut))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if stop - start == 1:
                    raise ResourceExhausted("the device's free memory cannot hold even one row's work") from None
                size, short_of_memory = (stop - start) // 2, True
                continue
            yield result
            del result
            start = stop

    def collect(self, work: Work, row_bytes: int, numbers: Tensor | None = None, stage: str = "") -> list[Tensor]:
        """Joins results whose first axis counts the rows, and whose others do not depend on their padding."""
        blocks = []
        for done, block in self._blocks(self.owned(numbers)):
            order = self._by_length(block)
            ordered = block if order is None else block[order]
            columns = _joined(self._batches(work, row_bytes, ordered, True, (stage, done, len(self))))
            blocks.append(columns if order is None else [x[order.argsort().to(x.device)] for x in columns])
        return _joined(blocks)

    def sum(
        self,
        work: Work,
        row_bytes: int,
        numbers: Tensor | None = None,
        stage: str = "",
        saved_as: str = "",
    ) -> list[Tensor]:
        """Adds results up. With `saved_as`, a long pass saves its totals so that it can be resumed."""
        numbers, checkpoints = self.owned(numbers), self.checkpoints if saved_as else None
        saved_as += f":{self.share.start}-{self.share.stop}" if self.share is not None else ""
        totals: list[Tensor] = []
        done, interval = 0, Interval()
        if checkpoints and (state := checkpoints.get(saved_as)):
            done = int(state.pop("done"))
            totals = [state[str(place)] for place in range(len(state))]
        for number, (start, block) in enumerate(self._blocks(numbers)):
            order = self._by_length(block)
            left = (block if order is None else block[order])[max(0, done - number * BLOCK_ROWS) :]
            if not len(left):
                continue
            results = self._batches(lambda x: (len(x), work(x)), row_bytes, left, True, (stage, start, len(self)))
            for count, parts in results:
                if totals:
                    torch._foreach_add_(totals, list(parts))
                else:
                    totals = [part.clone(memory_format=torch.contiguous_format) for part in parts]
                del parts
                done += count
                if checkpoints and done < len(numbers) and interval.is_over():
                    state = {str(place): total for place, total in enumerate(totals)}
                    checkpoints.put(saved_as, {**state, "done": torch.tensor(done, device="cpu")})
                    interval = Interval()
        if checkpoints:
            checkpoints.drop(saved_as)
        return totals


def _joined(results: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    return [column[0] if len(column) == 1 else torch.cat(column) for column in zip(*results, strict=True)]
