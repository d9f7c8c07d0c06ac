"""Random draws that are the same on every run and device."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from leaveout_server.passes.batches import Batch


def row_hashes(batch: Batch, lengths: Tensor | None) -> np.ndarray:
    """A hash of each row's inputs and targets, without the padding beyond its entry in `lengths`."""
    columns = [column.contiguous().numpy() for column in batch.columns()]
    rows: Iterable[Any] = np.concatenate([x.reshape(len(batch), -1).view(np.uint8) for x in columns], 1)
    if lengths is not None:
        width = columns[0].shape[1:2]
        rows = (
            b"".join((x[row, :length] if x.shape[1:2] == width else x[row]).tobytes() for x in columns)
            for row, length in enumerate(lengths[batch.numbers].tolist())
        )
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64).view(np.int64)


def row_keys(hashes: Iterable[np.ndarray]) -> Tensor:
    """A seed for each row from its hash. Copies of a row are numbered, so that they are drawn independently."""
    keys = np.concatenate(list(hashes))
    order = keys.argsort(kind="stable")
    keys[order] += np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return _mixed(torch.from_numpy(keys))


def _mixed(x: Tensor) -> Tensor:
    """A hash of each int64."""
    for multiplier in (0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35, 1):
        x = (x ^ ((x >> 32) & 0xFFFFFFFF)) * multiplier
    return x


def seeded_signs(seeds: Tensor, shape: Sequence[int], like: Tensor) -> Tensor:
    """Random ±1 of `shape` for each seed. They depend on it alone, not on its batch or device."""
    count = torch.Size(shape).numel()
    places = torch.arange(-(-count // 8), device=like.device)  # each byte of a hash gives a sign
    seeds = seeds.to(like.device, non_blocking=True)
    mixed = _mixed((seeds[:, None] + 1) * 0x2545F4914F6CDD1D + places * 0x5851F42D4C957F2D)
    return ((mixed.view(torch.int8)[:, :count] >> 7) | 1).to(like.dtype).reshape(len(seeds), *shape)


def seeded_normal(*shape: int, like: Tensor) -> Tensor:
    """The same standard normal numbers every time, without touching the process's generator."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device="cpu").to(like)
