"""The processes that torchrun started, and the few collectives between them."""

import datetime
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from leaveout.wire.errors import Unavailable

# A rank that hangs, or whose node vanishes, is given up after this long. One that ends is noticed at once.
SILENCE_SECONDS = 30
_MEETING = datetime.timedelta(minutes=10)


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def place_on_node() -> tuple[int, int]:
    """This process's number among its node's ranks, and how many those are."""
    return (int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])) if world_size() > 1 else (0, 1)


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """torchrun's store outlives a restart, with the addresses of the processes that died in it."""
    own = secrets.token_hex(8)
    if rank:
        store.set(f"leaveout/hello/{rank}", own)
        prefix = store.get(f"leaveout/welcome/{own}").decode()
        store.add(f"leaveout/{prefix}", 1)
        return prefix
    deadline = time.monotonic() + _MEETING.total_seconds()
    while store.add(f"leaveout/{own}", 0) < size - 1 and time.monotonic() < deadline:
        for other in range(1, size):
            store.set(f"leaveout/welcome/{store.get(f'leaveout/hello/{other}').decode()}", own)
        time.sleep(0.05)
    return own


class World:
    """Bytes go by gloo, and sums on a GPU by NCCL. So a rank that waits for work keeps no kernel spinning."""

    def __init__(self, device: torch.device, stop: threading.Event) -> None:
        """`stop` is this process's wish to end. Any rank's makes rank 0 drain, and then stop them all."""
        self.stop = stop
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=_MEETING))
        self.device, self.lost, self._turn = device, threading.Event(), threading.RLock()
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=dist.PrefixStore(_fresh_prefix(store, self.rank, self.size), store),
            rank=self.rank,
            world_size=self.size,
            timeout=datetime.timedelta(seconds=SILENCE_SECONDS),
        )

    @contextmanager
    def exchange(self) -> Iterator[None]:
        """All ranks must make the collectives inside in one order, so any failure in here ends the group."""
        with self._turn:
            try:
                if self.lost.is_set():
                    raise ConnectionError
                yield
            except Exception as error:
                self.lost.set()
                raise Unavailable("a rank was lost, and the group is restarting") from error

    def broadcast(self, data: bytes = b"") -> bytes:
        """Rank 0's bytes."""
        size = torch.tensor([len(data)], device="cpu")
        dist.broadcast(size, 0)
        buffer = _buffer(data, int(size))
        dist.broadcast(buffer, 0)
        return buffer.numpy().tobytes() if self.rank else data

    def gather(self, data: bytes | None) -> list[bytes] | None:
        """None if any rank has nothing yet. Otherwise every rank's bytes on rank 0, and [] on the others."""
        sizes = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        sizes[self.rank] = -1 if data is None else len(data)
        dist.all_reduce(sizes)
        if data is None or sizes.min() < 0:
            return None
        own = _buffer(data, max(1, int(sizes.max())))
        buffers = [] if self.rank else [torch.empty_like(own) for _ in range(self.size)]
        dist.gather(own, buffers or None, 0)
        return [buffer[:size].numpy().tobytes() for buffer, size in zip(buffers, sizes.tolist(), strict=False)]

    def add(self, own: Sequence[Tensor], forms: Sequence[tuple[str, Sequence[int]]]) -> list[Tensor]:
        """The sums over the ranks, of tensors of those dtypes and shapes. `own` may be empty."""
        zeros = (torch.zeros(tuple(shape), dtype=getattr(torch, dtype), device=self.device) for dtype, shape in forms)
        sums = [tensor.contiguous() for tensor in own or zeros]
        for tensor in sums:
            dist.all_reduce(tensor)
        return sums

    def close(self) -> None:
        if not self.lost.is_set():
            dist.destroy_process_group()


def _buffer(data: bytes, size: int) -> Tensor:
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
    buffer.numpy().data[: len(data)] = data
    return buffer


def forms_of(tensors: Sequence[Tensor]) -> list[tuple[str, list[int]]]:
    return [(str(tensor.dtype).removeprefix("torch."), list(tensor.shape)) for tensor in tensors]
