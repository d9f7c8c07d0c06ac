"""Chunks of rows, and the batching of any sequence or iterable of rows into them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from leaveout.data.frames import is_empty
from leaveout.wire.errors import InvalidArgument, first_line
from leaveout.wire.extras import is_instance

_CHUNK_BYTES = 4 * 2**20
_MOST_CHUNK_ROWS = 4096
_PROBE_ROWS, _PROBES = 32, 4


@dataclass(frozen=True)
class Chunk:
    inputs: Any
    targets: Any = None
    ids: Any = None
    from_dataset: bool = False  # so a mapping may hold columns that the model does not take


@dataclass(frozen=True)
class Stream:
    """Rows that are already read in chunks, as a file's are."""

    chunks: Iterable[Chunk]
    classes: Sequence[str] = ()  # the data's own names for its classes, in its own order


def is_chat(row: Any) -> bool:
    listed = isinstance(row, list | tuple | np.ndarray) and len(row) > 0
    return listed and isinstance(row[0], Mapping) and "role" in row[0]


def _collated(items: Sequence[Any]) -> Any:
    """Columns from rows, as by torch's `default_collate`, except that lengths may differ."""
    first = items[0]
    if is_chat(first):
        return {"messages": list(items)}
    if isinstance(first, Mapping):
        return {key: _stacked([item[key] for item in items]) for key in first}
    if not isinstance(first, tuple | list):
        return _stacked(items)
    return tuple(
        _collated(part) if isinstance(part[0], Mapping) else _stacked(part) for part in zip(*items, strict=True)
    )


def _stacked(items: Sequence[Any]) -> Any:
    if hasattr(items[0], "shape") and len({getattr(item, "shape", None) for item in items}) == 1:
        if is_instance(items[0], "torch", "Tensor"):
            import torch

            return torch.stack(list(items))
        return np.stack(items)
    return list(items)


def _as_chunk(batch: Any) -> Chunk:
    only_inputs = isinstance(batch, list) and (isinstance(batch[0], str) or not hasattr(batch[0], "__len__"))
    if only_inputs or not isinstance(batch, tuple | list):
        return Chunk(batch, from_dataset=True)
    if len(batch) > 2:
        raise InvalidArgument(f"each row must be (input, target) or a dict, not {len(batch)} things")
    return Chunk(batch[0], batch[1] if batch[1:] else None, from_dataset=True)


def in_chunks(data: Any, collate: Callable[[list[Any]], Any] = _collated, size: int | None = None) -> Iterator[Chunk]:
    """Chunks of `size` rows, or else of a few MiB, in the data's order. Rows that change when reread are refused."""
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    indexed = indexed and not is_instance(data, "torch.utils.data", "IterableDataset")
    sliced = collate is _collated and (
        is_instance(data, "datasets", "Dataset") or type(data).__name__ == "TensorDataset"
    )

    def batch_of(items: list[Any], start: int) -> Any:
        try:
            return collate(items)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InvalidArgument(f"the rows from {start} on cannot be batched: {first_line(error)}") from error

    def read(start: int, count: int) -> Any:
        """One batch. Data without an index is read from its first row, whatever `start` is."""
        if sliced:
            return data[start : start + count]
        rows = map(data.__getitem__, range(start, len(data))) if indexed else iter(data)
        items = list(itertools.islice(rows, count))
        return batch_of(items, start) if items else None

    if not isinstance(data, Iterator | list):
        last = max(0, len(data) - _PROBE_ROWS) if indexed else 0
        for start in np.linspace(0, last, _PROBES).astype(int).tolist():
            if not same_values(read(start, _PROBE_ROWS), read(start, _PROBE_ROWS)):
                raise InvalidArgument(
                    f"the rows from {start} on differ when they are read twice, so they have no one gradient; "
                    "pass the data without random augmentation, masking or shuffling, as for evaluation. "
                    "If it can be read only once, pass its generator itself"
                )
    start, count, rest = 0, size or _PROBE_ROWS, None if indexed else iter(data)
    while (start < len(data)) if rest is None else (items := list(itertools.islice(rest, count))):
        batch = read(start, count) if rest is None else batch_of(items, start)
        yield _as_chunk(batch)
        start += count
        count = size or max(1, min(_MOST_CHUNK_ROWS, _CHUNK_BYTES * count // max(1, _bytes_in(batch))))


def _bytes_in(value: Any) -> int:
    """An estimate of a batch's size in memory."""
    if isinstance(value, Mapping | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, list):
        return len(value) * sum(map(_bytes_in, value[:4])) // max(1, len(value[:4]))
    if hasattr(value, "getbands"):
        return 4 * value.width * value.height
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8)


def same_values(first: Any, second: Any) -> bool:
    if (first is None) != (second is None):
        return False
    if isinstance(first, Mapping):
        return all(same_values(first[key], second[key]) for key in first)
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(same_values, first, second))
    if hasattr(first, "__array__") or hasattr(first, "getbands"):
        one, other = (np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x) for x in (first, second))
        if one.dtype.kind == "O":
            return same_values(one.tolist(), other.tolist())
        return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
    return (is_empty(first) and is_empty(second)) or bool(first == second)
