"""Builds with one single-threaded rank and with two; and with --million, serves a million rows of a small MLP."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import redis
import torch

import leaveout
import tasks
from harness import data_folder, median_seconds, peak_megabytes, report, timed
from leaveout_server.storage.embedded import EmbeddedRedis

BUDGET_GIB = 4


@contextmanager
def group(ranks: int) -> Iterator[tuple[leaveout.Client, list[psutil.Process], redis.Redis]]:
    with tempfile.TemporaryDirectory() as folder, closing(EmbeddedRedis(2**33)) as cache:
        command = ["env", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", "torch.distributed.run"]
        command += [
            f"--nproc-per-node={ranks}",
            "--no-python",
            str(Path(sys.executable).with_name("leaveout")),
            "serve",
        ]
        command += [f"--listen=unix:{folder}/api", "--metrics=", f"--store={folder}/store", f"--redis={cache.url}"]
        with subprocess.Popen(
            [*command, f"--memory={BUDGET_GIB}"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as run:
            try:
                run.stdout.readline()
                with leaveout.Client(f"unix:{folder}/api") as client:
                    yield client, psutil.Process(run.pid).children(), redis.Redis.from_url(cache.url)
            finally:
                run.terminate()


def measure(ranks: int, network: torch.nn.Module, train: tasks.Rows, queries: tasks.Rows) -> tuple[float, np.ndarray]:
    with group(ranks) as (client, processes, cache):
        client.register("warm", network, queries, loss="cross_entropy", curvature="ekfac")
        idle = [process.memory_info().rss / 1e6 for process in processes]
        upload, model = timed(client.register, "m", network, train, loss="cross_entropy", l2=1e-3, wait=False)
        build, info = timed(model.wait)[0], model.info
        what = f"{ranks} rank(s), {info.rows:,} rows, {info.parameters:,} parameters"
        report(what, f"upload {upload:.1f} s, build {build:.1f} s")
        query = median_seconds(lambda n: next(model.influence(tuple(part[n : n + 1] for part in queries))), 30)
        report("  A warm query", f"{1e3 * query:.0f} ms")
        report(
            f"  The {info.index} index; Redis",
            f"{info.index_bytes / 1e6:.0f} MB; {cache.info()['used_memory'] / 1e6:.0f} MB",
        )
        grown = ", ".join(f"{x.memory_info().rss / 1e6 - size:.0f}" for x, size in zip(processes, idle, strict=True))
        peaks = [peak_megabytes(process) for process in processes]
        figure = f"{grown} MB; {', '.join(f'{peak:.0f}' for peak in peaks)} MB"
        report("  Each rank's growth; its peak", figure, f"{BUDGET_GIB} GiB", max(peaks) <= BUDGET_GIB * 2**30 / 1e6)
        return build, next(model.influence(queries)).scores


def main() -> None:
    arguments = data_folder(__doc__, million={"action": "store_true"})
    if arguments.million:
        (x, y), queries = tasks.fashion(arguments.data, 0, 20_000, (49,), pool=4)
        network = tasks.Task("small", (x, y), queries, lambda: tasks.dense(49, 64, 32, 10), tasks.adam, 3, 1e-3).fit()
        measure(2, network, (x.repeat(50, 1) + 0.1 * torch.randn(10**6, 49), y.repeat(50)), queries)
        return
    (x, y), queries = tasks.fashion(arguments.data, 0, 20_000, (784,))
    train, network = (
        (torch.cat([x, x.flip(1), -x, -x.flip(1)]), y.repeat(4)),
        tasks.load("mlp", arguments.data).trained(),
    )
    (one, expected), (two, found) = (measure(ranks, network, train, queries) for ranks in (1, 2))
    report("Two ranks' build against one's", f"{one / two:.2f}×", "1.7×", one >= 1.7 * two)
    report("Their top scores differ by", f"{np.abs(found / expected - 1).max():.0e}")


if __name__ == "__main__":
    main()
