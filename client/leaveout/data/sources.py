"""Whatever holds the rows, read as a stream of chunks in the data's own order."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from leaveout.data.frames import is_empty
from leaveout.v1.preparation_pb2 import ImagePreparation
from leaveout.wire.columns import objects
from leaveout.wire.errors import InvalidArgument, first_line
from leaveout.wire.extras import is_instance
from leaveout.wire.preparation.base import Place
from leaveout.wire.rows import IMAGE

_CHUNK_BYTES = 4 * 2**20
_MOST_CHUNK_ROWS = 4096
_PROBE_ROWS, _PROBES = 32, 4
_PROBE_PICTURES = 8
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
_UNREADABLE_SUFFIXES = {".heic", ".heif", ".avif", ".jxl"}  # pictures all the same, so they must not be passed over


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


def stream_of(data: Any, images: ImagePreparation | None) -> Stream | None:
    """None for rows that are held in arrays, frames or lists. `images` is for a model that takes them."""
    if isinstance(data, Stream):
        return data
    if isinstance(data, str | os.PathLike) and images is not None:
        return image_files(Path(data))
    if isinstance(data, list) and data and all(isinstance(item, Mapping) for item in data[:2]):
        return Stream([Chunk([data])] if is_chat(data) else _in_chunks(data, _collated))
    if is_instance(data, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):
        raise InvalidArgument("a loader's iterator gives batches, not rows; pass the loader itself")
    if is_instance(data, "datasets", "DatasetDict") or is_instance(data, "datasets", "IterableDatasetDict"):
        raise InvalidArgument(f"the data has the splits {', '.join(map(str, data))}; pass one, such as data['train']")
    if (
        isinstance(data, tuple | list | Mapping | str | os.PathLike)
        or hasattr(data, "__array__")
        or hasattr(data, "tocsr")
    ):
        return None
    collate, size = None, None
    if is_instance(data, "torch.utils.data", "DataLoader"):
        data, collate, size = data.dataset, _collate_of(data), data.batch_size
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        return None
    paths = [Path(path) for path, _ in data.samples] if _is_image_folder(data) else None
    if paths and images is not None:
        _check_transform(data, paths, images)
        relabel = getattr(data, "target_transform", None) or int
        labels = [relabel(label) for _, label in data.samples]
        return Stream([Chunk(paths, labels, list(map(str, paths)))], _class_names(data))
    chunks = _in_chunks(data, collate or _collated, size if collate else None)
    return Stream(_with_ids(chunks, list(map(str, paths))) if paths else chunks, _class_names(data))


def is_chat(row: Any) -> bool:
    listed = isinstance(row, list | tuple | np.ndarray) and len(row) > 0
    return listed and isinstance(row[0], Mapping) and "role" in row[0]


def _class_names(data: Any) -> list[str]:
    if _is_image_folder(data):
        relabelled = getattr(data, "target_transform", None) is not None
        return [] if relabelled else sorted(data.class_to_idx, key=data.class_to_idx.get)
    features = getattr(data, "features", None)
    label = features.get("labels", features.get("label")) if isinstance(features, Mapping) else None
    return list(getattr(label, "names", ()))


def _is_image_folder(data: Any) -> bool:
    return hasattr(data, "class_to_idx") and hasattr(data, "samples")


def _check_transform(folder: Any, paths: Sequence[Path], images: ImagePreparation) -> None:
    """A folder's files are read without its transform. Unless that is random, it must be what `images` says."""
    from leaveout.wire.preparation.images import ImagePreparer

    preparer = ImagePreparer(images, IMAGE)
    for row, path in enumerate(paths[:_PROBE_PICTURES]):
        own = folder[row][0]
        if "float" not in str(getattr(own, "dtype", "")) or not _same(own, folder[row][0]):
            return
        (declared,) = preparer.apply({IMAGE: objects([path])}, Place("picture", row))[0][IMAGE][:]
        # Libraries resample a little differently. The bound is in units of full brightness.
        if own.shape == declared.shape and np.abs(np.array(own.tolist()) - declared).mean() * max(images.std) < 0.02:
            return
    raise InvalidArgument(
        "the dataset's transform gives other inputs than the model's `images` do; make the two agree, or pass "
        "the folder's path to use `images` alone"
    )


def _with_ids(chunks: Iterable[Chunk], ids: Sequence[str]) -> Iterator[Chunk]:
    start = 0
    for chunk in chunks:
        count = len(next(iter(chunk.inputs.values())) if isinstance(chunk.inputs, Mapping) else chunk.inputs)
        yield Chunk(chunk.inputs, chunk.targets, ids[start : start + count], chunk.from_dataset)
        start += count


def image_files(root: Path) -> Stream:
    """One picture, or a folder's. If all are in subfolders, those name their classes, as in an ImageFolder."""
    if not root.exists():
        raise InvalidArgument(f"there is no file or folder {str(root)!r}")
    if root.is_file():
        return Stream([Chunk([root], ids=[str(root)])])
    found = (
        Path(folder, name).relative_to(root) for folder, _, names in os.walk(root, followlinks=True) for name in names
    )
    # Hidden files are the system's own, such as macOS's "._photo.jpg".
    visible = (path for path in found if not any(part.startswith((".", "__MACOSX")) for part in path.parts))
    pictures = (path for path in visible if path.suffix.lower() in _IMAGE_SUFFIXES | _UNREADABLE_SUFFIXES)
    paths = sorted(pictures, key=lambda path: (path.parts[:-1][:1], str(path.parent), path.name))
    loose = [path for path in paths if len(path.parts) == 1]
    if not paths or 0 < len(loose) < len(paths):
        problem = f"{str(loose[0])!r} is outside the class folders of" if paths else "there are no images in"
        raise InvalidArgument(f"{problem} {str(root)!r}")
    labels = None if loose else [path.parts[0] for path in paths]
    files = [root / path for path in paths]
    return Stream([Chunk(files, labels, list(map(str, files)))], sorted(set(labels or ())))


def _collate_of(loader: Any) -> Callable[[list[Any]], Any] | None:
    """Its own function, if it has one. A loader that would pass over some rows is refused."""
    from torch.utils import data

    if loader.batch_sampler is None:
        raise InvalidArgument(
            "the loader has batch_size=None, so its items are not rows; pass a Dataset of single rows"
        )
    if not isinstance(loader.dataset, data.IterableDataset):
        sampler, count = getattr(loader.batch_sampler, "sampler", None), len(loader.dataset)
        if type(sampler) in (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler):
            whole = not getattr(sampler, "replacement", False) and len(sampler) == count  # type: ignore[arg-type]
        else:
            drawn = getattr(sampler, "indices", sampler)
            drawn = itertools.chain.from_iterable(loader.batch_sampler) if drawn is None else drawn
            whole = sorted(map(int, itertools.islice(drawn, count + 1))) == list(range(count))
        if not whole:
            raise InvalidArgument(
                "the loader's sampler does not take each row once; pass Subset(dataset, indices) for a subset, "
                "or the dataset with `weights` for weighted sampling"
            )
    return None if loader.collate_fn is data.default_collate else loader.collate_fn


def _collated(items: Sequence[Any]) -> Any:
    """Columns from rows. Unlike torch's own, it lets lengths differ."""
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
    if not isinstance(batch, tuple | list) or (isinstance(batch, list) and not hasattr(batch[0], "__len__")):
        return Chunk(batch, from_dataset=True)
    if isinstance(batch, list) and isinstance(batch[0], str):
        return Chunk(batch, from_dataset=True)
    if len(batch) > 2:
        raise InvalidArgument(f"each row must be (input, target) or a dict, not {len(batch)} things")
    return Chunk(batch[0], batch[1] if batch[1:] else None, from_dataset=True)


def _in_chunks(data: Any, collate: Callable[[list[Any]], Any], size: int | None = None) -> Iterator[Chunk]:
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
        """Without an index, only from the start."""
        if sliced:
            return data[start : start + count]
        rows = map(data.__getitem__, range(start, len(data))) if indexed else iter(data)
        items = list(itertools.islice(rows, count))
        return batch_of(items, start) if items else None

    if not isinstance(data, Iterator | list):
        last = max(0, len(data) - _PROBE_ROWS) if indexed else 0
        for start in np.linspace(0, last, _PROBES).astype(int).tolist():
            if not _same(read(start, _PROBE_ROWS), read(start, _PROBE_ROWS)):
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
    """Roughly."""
    if isinstance(value, Mapping | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, list):
        return len(value) * sum(map(_bytes_in, value[:4])) // max(1, len(value[:4]))
    if hasattr(value, "getbands"):
        return 4 * value.width * value.height
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8)


def _same(first: Any, second: Any) -> bool:
    if (first is None) != (second is None):
        return False
    if isinstance(first, Mapping):
        return all(_same(first[key], second[key]) for key in first)
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(_same, first, second))
    if hasattr(first, "__array__") or hasattr(first, "getbands"):
        one, other = (np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x) for x in (first, second))
        if one.dtype.kind == "O":
            return _same(one.tolist(), other.tolist())
        return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
    return (is_empty(first) and is_empty(second)) or bool(first == second)
