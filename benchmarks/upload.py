"""Reads and uploads a gigabyte of rows from a Dataset, and a tenth of that, each in a client process of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import leaveout
from harness import options, report, scratch, served
from timing import peak_megabytes, timed

SHAPE = (3, 32, 32)
ROW_BYTES = 4 * int(np.prod(SHAPE))


class OnDisk(torch.utils.data.Dataset):
    """Reads one row at a time from a file, as most datasets do."""

    def __init__(self, path: Path, count: int) -> None:
        self.file, self.count = path.open("rb"), count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        self.file.seek(row * ROW_BYTES)
        return np.frombuffer(self.file.read(ROW_BYTES), np.float32).reshape(SHAPE), row % 10


def upload(address: str, path: Path, count: int) -> tuple[float, float]:
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 10))
    with leaveout.Client(address) as client:
        client.register("warm", network, OnDisk(path, 64), loss="cross_entropy")  # loads torch.export
        seconds, _ = timed(client.register, "rows", network, OnDisk(path, count), loss="cross_entropy", wait=False)
        client.delete("rows", all_versions=True)
    return seconds, peak_megabytes()


def main() -> None:
    megabytes = options(__doc__, data={"help": "unused"}, megabytes={"type": int, "default": 1000}).megabytes
    with scratch() as folder, served() as (client, _):
        path, most = folder / "rows", megabytes * 10**6 // ROW_BYTES + 1
        with path.open("wb") as file:
            for seed in range(-(-most // 1000)):
                file.write(np.random.default_rng(seed).random((1000, *SHAPE), np.float32))
        for count in (most // 10, most):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak = process.submit(upload, client.address, path, count).result()
            size = count * ROW_BYTES / 1e6
            figure = f"{seconds:.1f} s: {size / seconds:.0f} MB/s, in a client of {peak:.0f} MB"
            report(f"{size:.0f} MB, until stored durably", figure)


if __name__ == "__main__":
    main()
