"""Two replicas under constant queries and a fault every few seconds. Every answer is checked.

The first replica is never restarted, so that its memory can be followed.
"""

import itertools
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import redis
import torch

import leaveout
from cases.case import part
from cases.recipes import fashion_mlp
from harness import options, redis_server, report, scratch, server

CALLERS, ROWS, FAULT_SECONDS = 8, 2000, 6


def main() -> None:
    arguments = options(__doc__, minutes={"type": float, "default": 10})
    case, done = fashion_mlp(arguments.data).trained(), threading.Event()
    x, y = case.queries
    torch.set_num_threads(1)
    with ExitStack() as stack:
        folder = stack.enter_context(scratch())
        cache = stack.enter_context(redis_server(folder))
        settings, launcher = ("--redis", cache.address, "--keep-versions", 2), ("env", "OMP_NUM_THREADS=1")
        steady, shaky = (stack.enter_context(server(folder, *settings, launcher=launcher)) for _ in range(2))
        clients = [stack.enter_context(leaveout.Client(each.address, retry_seconds=90)) for each in (steady, shaky)]
        admin, sizes = redis.Redis.from_url(cache.address), itertools.count(300)

        def register(name: str, rows: int) -> leaveout.Model:
            return clients[0].register(name, case.module, part(case.train, slice(rows)), **case.options)

        expected = register("mlp", ROWS).scores(case.queries)
        models = [client.model("mlp") for client in clients]

        def call(caller: int) -> Counter:
            model, random, outcomes = models[caller % 2], np.random.default_rng(caller), Counter()
            while not done.is_set():
                rows = random.integers(len(y), size=random.choice([1, 1, 1, 30]))
                try:
                    for own, top in zip(expected[rows], model.influence((x[rows], y[rows])), strict=True):
                        slack = 1e-3 * np.abs(own).max()
                        best = np.abs(np.abs(top.scores) - np.sort(np.abs(own))[:-11:-1]).max() <= slack
                        right = best and np.abs(top.scores - own[top.rows]).max() <= slack
                        outcomes["right" if right else "wrong"] += 1
                except leaveout.Error as error:
                    outcomes[type(error).__name__] += 1
            return outcomes

        def damage(share: int, how: str) -> None:
            for key in admin.keys("leaveout:*")[::share]:
                admin.delete(key) if how == "evict" else admin.setrange(key, 9, b"damage")
            shaky.restart(signal.SIGTERM)  # so that someone reads what is left

        def retrain() -> None:
            register("retrained", next(sizes))

        faults = {
            "kill a replica": shaky.restart,
            "flush Redis": admin.flushall,
            "retrain": retrain,
            "kill a replica again": shaky.restart,
            "corrupt chunks": lambda: damage(2, "corrupt"),
            "fill Redis": lambda: (admin.config_set("maxmemory", 2**21), retrain(), admin.config_set("maxmemory", 0)),
            "evict chunks": lambda: damage(3, "evict"),
            "kill Redis": lambda: cache.restart(after=3),
        }
        pool = stack.enter_context(ThreadPoolExecutor(CALLERS))
        stack.callback(done.set)
        callers, start, memory = [pool.submit(call, caller) for caller in range(CALLERS)], time.monotonic(), []
        for fault in itertools.cycle(faults.values()):
            if time.monotonic() - start > 60 * arguments.minutes:
                break
            fault()
            time.sleep(FAULT_SECONDS)
            memory.append(steady.process.memory_info().rss / 1e6)
        done.set()
        outcomes = sum((caller.result() for caller in callers), Counter())

    report(f"Answers and failed calls, through {len(memory)} faults", dict(outcomes))
    quarters = ", ".join(f"{np.median(quarter):.0f}" for quarter in np.array_split(memory, 4))
    report("The steady replica's memory, by quarter", f"{quarters} MB")


if __name__ == "__main__":
    main()
