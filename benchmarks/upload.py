"""Reads and uploads a gigabyte of rows from a Dataset, and a tenth of that, each in a client process of its own."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import leaveout
from harness import report, served, timed
from tasks import peak_bytes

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


def upload(address: str, path: Path, count: int) -> tuple[float, int]:
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 10))
    with leaveout.Client(address) as client:
        client.register("warm", network, OnDisk(path, 64), loss="cross_entropy")  # loads torch.export
        seconds, _ = timed(client.register, "rows", network, OnDisk(path, count), loss="cross_entropy", wait=False)
        client.delete("rows", all_versions=True)
    return seconds, peak_bytes()


def main() -> None:
    peaks, spawning = [], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, served() as (client, _):
        path, most = Path(folder, "rows"), 10**9 // ROW_BYTES + 1
        with path.open("wb") as file:
            for seed in range(-(-most // 1000)):
                file.write(np.random.default_rng(seed).random((1000, *SHAPE), np.float32))
        for count in (most // 10, most):
            with ProcessPoolExecutor(1, spawning) as process:
                seconds, peak = process.submit(upload, client.address, path, count).result()
            rate = count * ROW_BYTES / 1e6 / seconds
            figure = f"{seconds:.1f} s: {rate:.0f} MB/s, in a client of {peak / 1e6:.0f} MB"
            report(
                f"{count * ROW_BYTES / 1e6:.0f} MB, until stored durably",
                figure,
                "100 MB/s",
                rate >= 100 if count == most else None,
            )
            peaks.append(peak)
    report("The client's growth at 10× the rows", f"{(peaks[1] - peaks[0]) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
