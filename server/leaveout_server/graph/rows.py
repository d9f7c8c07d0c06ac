"""Passes over rows. Each maps over fixed blocks and then sums or merges, pausing between batches."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from leaveout.errors import InvalidArgument, ResourceExhausted

BLOCK_ROWS = 2048
_SAVE_EVERY_SECONDS = 30.0
# Only torch's GPU allocator raises OutOfMemoryError. The host's allocator, the driver and CUDA's libraries say these.
_OUT_OF_MEMORY = (
    "can't allocate memory",
    "std::bad_alloc",
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "cudaErrorMemoryAllocation",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "when calling `cusolverDnCreate",
    "Unable to find a valid cuDNN algorithm",
    "unable to find an engine to execute this computation",
)

Tensors = dict[str, Tensor]
T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """Some rows on the device. `numbers` stays on the host; `weights` is each row's w/n."""

    inputs: Sequence[Tensor]
    targets: Tensor | None
    weights: Tensor
    numbers: Tensor
    noun: str

    def __len__(self) -> int:
        return self.numbers.shape[0]

    def with_targets(self, targets: Tensor | None) -> "Batch":
        return replace(self, targets=targets)

    def refuse(self, bad: Tensor, reason: str) -> None:
        """Raises an error that names the first row for which `bad` holds anywhere."""
        if bad.any():
            place = int(bad.reshape(len(self), -1).any(1).int().argmax())
            raise InvalidArgument(f"{self.noun} {int(self.numbers[place])}: {reason}")


class RowSource(Protocol):
    lengths: Tensor | None  # of each row without its padding, where padding can be cut

    def __len__(self) -> int: ...

    def take(self, numbers: Tensor, cut: bool = False) -> Batch:
        """With `cut`, padding that all these rows have is left off."""


class Chosen:
    """Some of a RowSource's rows, numbered from 0. Their batches keep their own numbers and weights."""

    def __init__(self, source: RowSource, numbers: Tensor) -> None:
        self._source, self._numbers = source, numbers
        self.lengths = None if source.lengths is None else source.lengths[numbers]

    def __len__(self) -> int:
        return len(self._numbers)

    def take(self, numbers: Tensor, cut: bool = False) -> Batch:
        return self._source.take(self._numbers[numbers], cut)


class Pacer(Protocol):
    def pause(self, stage: str = "", done: int = 0, total: int = 0) -> None:
        """Reports progress and lets other work run. Raises if this work is no longer wanted."""


class Shelf(Protocol):
    """Keeps results that could be computed again. It may forget any of them."""

    def get(self, name: str) -> Tensors | None: ...

    def put(self, name: str, tensors: Tensors) -> None: ...

    def drop(self, name: str) -> None: ...


class Interval:
    """Says when long work should next shelve its progress."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    def is_over(self) -> bool:
        return time.monotonic() - self._start >= _SAVE_EVERY_SECONDS


Work = Callable[[Batch], Sequence[Tensor]]


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)


_KEYS = weakref.WeakKeyDictionary[RowSource, Tensor]()


@dataclass(eq=False)
class Rows:
    """Runs passes over a source of rows within `working_bytes` of memory."""

    source: RowSource
    pacer: Pacer
    working_bytes: int
    largest_batch: int = BLOCK_ROWS
    shelf: Shelf | None = None
    share: range | None = None  # where ranks share a pass, the rows that `sum` and `collect` keep to

    def over(self, source: RowSource) -> "Rows":
        return Rows(source, self.pacer, self.working_bytes, self.largest_batch)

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
        """Whether every row takes the same shapes through the graph."""
        return self.largest_batch > 1

    def numbers(self) -> Tensor:
        return torch.arange(len(self), device="cpu")

    @property
    def keys(self) -> Tensor:
        """A hash of each row's content, which seeds every random draw so that the rows' order changes none."""
        if self.source not in _KEYS:
            row_bytes = 3 * sum(column.nbytes for column in _columns(self.first))
            keys = np.concatenate(list(self.map(_hashes, row_bytes)))
            # Copies of a row are numbered, so that they are drawn independently.
            order = keys.argsort(kind="stable")
            keys[order] += np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
            _KEYS[self.source] = _mixed(torch.from_numpy(keys))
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
            self.pacer.pause(stage, done + span * start // count, total)
            try:
                result = work(self.source.take(numbers[start:stop], cut))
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
        """Adds results up. With `saved_as`, a long pass shelves its totals so that it can be resumed."""
        numbers, shelf = self.owned(numbers), self.shelf if saved_as else None
        saved_as += f":{self.share.start}-{self.share.stop}" if self.share is not None else ""
        totals: list[Tensor] = []
        done, interval = 0, Interval()
        if shelf and (state := shelf.get(saved_as)):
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
                if shelf and done < len(numbers) and interval.is_over():
                    state = {str(place): total for place, total in enumerate(totals)}
                    shelf.put(saved_as, {**state, "done": torch.tensor(done, device="cpu")})
                    interval = Interval()
        if shelf:
            shelf.drop(saved_as)
        return totals


def _joined(results: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    return [column[0] if len(column) == 1 else torch.cat(column) for column in zip(*results, strict=True)]


def _columns(batch: Batch) -> list[Tensor]:
    return [*batch.inputs, *([] if batch.targets is None else [batch.targets]), batch.weights]


def _hashes(batch: Batch) -> np.ndarray:
    octets = [column.cpu().contiguous().numpy().reshape(len(batch), -1).view(np.uint8) for column in _columns(batch)]
    return np.fromiter(map(xxhash.xxh3_64_intdigest, np.concatenate(octets, 1)), np.uint64).view(np.int64)


def _mixed(x: Tensor) -> Tensor:
    """A hash of each int64."""
    for multiplier in (0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35, 1):
        x = (x ^ ((x >> 32) & 0xFFFFFFFF)) * multiplier
    return x


def seeded_signs(seeds: Tensor, shape: Sequence[int], like: Tensor) -> Tensor:
    """Random ±1 of `shape` for each seed. They depend on it alone, not on its batch or device."""
    count = torch.Size(shape).numel()
    places = torch.arange(-(-count // 8), device=like.device)  # each byte of a hash gives a sign
    mixed = _mixed((seeds.to(like.device)[:, None] + 1) * 0x2545F4914F6CDD1D + places * 0x5851F42D4C957F2D)
    return ((mixed.view(torch.int8)[:, :count] >> 7) | 1).to(like.dtype).reshape(len(seeds), *shape)


def seeded_normal(*shape: int, like: Tensor) -> Tensor:
    """The same standard normal numbers every time, without touching the process's generator."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device="cpu").to(like)


def shelved(shelf: Shelf, name: str, compute: Callable[[], Tensors]) -> Tensors:
    tensors = shelf.get(name)
    if tensors is None:
        tensors = compute()
        shelf.put(name, tensors)
    return tensors


def digest(tensors: Tensors) -> str:
    """Eigenvectors differ from run to run, so whatever is computed from them is shelved under this."""
    hasher = xxhash.xxh3_128()
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(tensors[name].cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
