"""Saved results and progress, from which a build resumes."""

import time
from collections.abc import Callable
from typing import Protocol

import torch
import xxhash
from torch import Tensor

_SAVE_EVERY_SECONDS = 30.0
Tensors = dict[str, Tensor]


class Checkpoints(Protocol):
    """Keeps results that could be computed again. It may forget any of them."""

    def get(self, name: str) -> Tensors | None: ...

    def put(self, name: str, tensors: Tensors) -> None: ...

    def drop(self, name: str) -> None: ...


class Interval:
    """Says when long work should next save its progress."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    def is_over(self) -> bool:
        return time.monotonic() - self._start >= _SAVE_EVERY_SECONDS


def checkpointed(checkpoints: Checkpoints, name: str, compute: Callable[[], Tensors]) -> Tensors:
    tensors = checkpoints.get(name)
    if tensors is None:
        tensors = compute()
        checkpoints.put(name, tensors)
    return tensors


def digest(tensors: Tensors) -> str:
    """A hash of the tensors. Eigenvectors differ from run to run, so what is computed from them is saved under it."""
    hasher = xxhash.xxh3_128()
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(tensors[name].cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
