"""torch's and Hugging Face's datasets, loaders and other iterables of rows, as a stream of chunks."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from leaveout.data.chunks import Chunk, Stream, in_chunks, is_chat
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.extras import is_instance


def stream_of(data: Any) -> Stream | None:
    """The data's chunks, which are read on use; or None for rows that are held in arrays, frames or lists."""
    if isinstance(data, Stream):
        return data
    if isinstance(data, list) and data and all(isinstance(item, Mapping) for item in data[:2]):
        return Stream([Chunk([data])] if is_chat(data) else in_chunks(data))
    if is_instance(data, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):
        raise InvalidArgument("a loader's iterator gives batches, not rows; pass the loader itself")
    if is_instance(data, "datasets", "DatasetDict") or is_instance(data, "datasets", "IterableDatasetDict"):
        raise InvalidArgument(f"the data has the splits {', '.join(map(str, data))}; pass one, such as data['train']")
    is_array = hasattr(data, "__array__") or hasattr(data, "tocsr")
    if is_array or isinstance(data, tuple | list | Mapping | str | os.PathLike):
        return None
    dataset = dataset_of(data)
    collate = None if dataset is data else _collate_of(data)
    if not isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
        return None
    chunks = in_chunks(dataset, collate, data.batch_size) if collate else in_chunks(dataset)
    paths = image_paths(dataset)
    return Stream(_with_ids(chunks, list(map(str, paths))) if paths else chunks, _class_names(dataset))


def dataset_of(data: Any) -> Any:
    return data.dataset if is_instance(data, "torch.utils.data", "DataLoader") else data


def image_paths(data: Any) -> list[Path]:
    """The files of an ImageFolder. Any other data has none."""
    return [Path(path) for path, _ in data.samples] if _is_image_folder(data) else []


def _class_names(data: Any) -> list[str]:
    if _is_image_folder(data):
        relabelled = getattr(data, "target_transform", None) is not None
        return [] if relabelled else sorted(data.class_to_idx, key=data.class_to_idx.get)
    features = getattr(data, "features", None)
    label = features.get("labels", features.get("label")) if isinstance(features, Mapping) else None
    return list(getattr(label, "names", ()))


def _is_image_folder(data: Any) -> bool:
    return hasattr(data, "class_to_idx") and hasattr(data, "samples")


def _with_ids(chunks: Iterable[Chunk], ids: Sequence[str]) -> Iterator[Chunk]:
    start = 0
    for chunk in chunks:
        count = len(next(iter(chunk.inputs.values())) if isinstance(chunk.inputs, Mapping) else chunk.inputs)
        yield replace(chunk, ids=ids[start : start + count])
        start += count


def _collate_of(loader: Any) -> Callable[[list[Any]], Any] | None:
    """The loader's `collate_fn`, unless that is the default. A loader that would pass over some rows is refused."""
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
