"""Builds with one single-threaded rank and with two; and with --million, serves a million rows of a small MLP."""

import sys

import numpy as np
import redis
import torch

from cases import recipes
from cases.case import Rows, part
from harness import median_seconds, options, redis_server, report, scratch, served
from timing import peak_megabytes, timed


def measure(ranks: int, network: torch.nn.Module, train: Rows, queries: Rows) -> tuple[float, np.ndarray]:
    launcher = ["env", "OMP_NUM_THREADS=1", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", "torch.distributed.run"]
    launcher += [f"--nproc-per-node={ranks}", "--no-python"]
    with (
        scratch() as folder,
        redis_server(folder) as cache,
        served("--redis", cache.address, "--memory", 4, launcher=launcher) as (client, run),
    ):
        processes, admin = run.children(), redis.Redis.from_url(cache.address)
        client.register("warm", network, queries, loss="cross_entropy", curvature="ekfac")
        idle = [process.memory_info().rss / 1e6 for process in processes]
        upload, model = timed(client.register, "m", network, train, loss="cross_entropy", l2=1e-3, wait=False)
        build, info = timed(model.wait)[0], model.info
        what = f"{ranks} rank(s), {info.rows:,} rows, {info.parameters:,} parameters"
        report(what, f"upload {upload:.1f} s, build {build:.1f} s")
        query = median_seconds(lambda n: next(model.influence(part(queries, slice(n, n + 1)))), range(30))
        report("  A warm query", f"{1e3 * query:.0f} ms")
        sizes = f"{info.index_bytes / 1e6:.0f} MB; {admin.info()['used_memory'] / 1e6:.0f} MB"
        report(f"  The {info.index} index; Redis", sizes)
        grown = ", ".join(f"{x.memory_info().rss / 1e6 - size:.0f}" for x, size in zip(processes, idle, strict=True))
        peaks = ", ".join(f"{peak_megabytes(process.pid):.0f}" for process in processes)
        report("  Each rank's growth; its peak", f"{grown} MB; {peaks} MB")
        return build, next(model.influence(queries)).scores


def main() -> None:
    arguments = options(__doc__, million={"action": "store_true"}, images={"type": int, "default": 20_000})
    if arguments.million:
        (x, y), test = recipes.fashion(arguments.data, 0, arguments.images, (49,), pool=4)
        small = recipes.Recipe("small", (x, y), test, lambda: recipes.dense(49, 64, 32, 10), recipes.adam, 3, 1e-3)
        measure(2, small.fit(), (x.repeat(50, 1) + 0.1 * torch.randn(50 * len(x), 49), y.repeat(50)), small.queries)
        return
    (x, y), _ = recipes.fashion(arguments.data, 0, arguments.images, (784,))
    case, train = (
        recipes.fashion_mlp(arguments.data).trained(),
        (torch.cat([x, x.flip(1), -x, -x.flip(1)]), y.repeat(4)),
    )
    (one, expected), (two, found) = (measure(ranks, case.module, train, case.queries) for ranks in (1, 2))
    report("Two ranks' build against one's", f"{one / two:.2f}×")
    report("Their top scores differ by", f"{np.abs(found / expected - 1).max():.0e}")


if __name__ == "__main__":
    main()
