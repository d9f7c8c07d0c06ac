"""Two replicas under constant queries and a fault every few seconds. Every answer is checked.

The first replica is never restarted, so that its memory can be followed.
"""

import itertools
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import redis
import torch

import leaveout
import tasks
from harness import data_folder, report

CALLERS, ROWS, FAULT_SECONDS = 8, 2000, 6


class Service:
    """A process on a loopback port of its own."""

    def __init__(self, *command: str) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.command = [word.replace("PORT", str(self.port)) for word in command]
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for _ in range(600):
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.1)
        raise TimeoutError(f"{self.command[0]} did not start")

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.process.send_signal(how)
        self.process.wait()

    def restart(self, how: signal.Signals = signal.SIGKILL, after: float = 0) -> None:
        self.stop(how)
        time.sleep(after)
        self.start()


def main() -> None:
    arguments = data_folder(__doc__, minutes={"type": float, "default": 10})
    task, done = tasks.load("mlp", arguments.data), threading.Event()
    network, train = task.trained(), tuple(part[:ROWS] for part in task.train)
    options, (x, y) = {"loss": task.loss, "l2": task.l2}, task.queries
    torch.set_num_threads(1)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        cache = Service("redis-server", "--bind", "127.0.0.1", "--port", "PORT", "--save", "", "--dir", folder)
        serve = [
            str(Path(sys.executable).with_name("leaveout")),
            "serve",
            "--listen",
            "127.0.0.1:PORT",
            "--metrics",
            "",
        ]
        serve += ["--store", f"{folder}/store", "--redis", f"redis://127.0.0.1:{cache.port}", "--keep-versions", "2"]
        steady, shaky = (Service("env", "OMP_NUM_THREADS=1", *serve) for _ in range(2))
        for service in (cache, steady, shaky):
            stack.callback(service.stop)
        clients = [
            stack.enter_context(leaveout.Client(f"127.0.0.1:{x.port}", retry_seconds=90)) for x in (steady, shaky)
        ]
        expected = clients[0].register("mlp", network, train, **options).scores(task.queries)
        admin, sizes = redis.Redis(port=cache.port, host="127.0.0.1"), itertools.count(300)

        def call(caller: int) -> Counter:
            model, random, outcomes = clients[caller % 2].model("mlp"), np.random.default_rng(caller), Counter()
            while not done.is_set():
                rows = random.integers(len(y), size=random.choice([1, 1, 1, 30]))
                try:
                    for own, top in zip(expected[rows], model.influence((x[rows], y[rows])), strict=True):
                        slack = 1e-3 * np.abs(own).max()
                        best = np.abs(np.abs(top.scores) - np.sort(np.abs(own))[:-11:-1]).max() <= slack
                        outcomes[
                            "right" if best and np.abs(top.scores - own[top.rows]).max() <= slack else "wrong"
                        ] += 1
                except leaveout.Error as error:
                    outcomes[type(error).__name__] += 1
            return outcomes

        def damage(share: int, how: str) -> None:
            for key in admin.keys("leaveout:*")[::share]:
                admin.delete(key) if how == "evict" else admin.setrange(key, 9, b"damage")
            shaky.restart(signal.SIGTERM)  # so that someone reads what is left

        def retrain() -> None:
            count = next(sizes)
            clients[0].register("retrained", network, tuple(part[:count] for part in train), **options)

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
            memory.append(psutil.Process(steady.process.pid).memory_info().rss / 1e6)
        done.set()
        outcomes = sum((caller.result() for caller in callers), Counter())

    right, wrong = outcomes.pop("right", 0), outcomes.pop("wrong", 0)
    report(
        f"Answers in {time.monotonic() - start:.0f} s, through {len(memory)} faults",
        f"{right} right, {wrong} wrong",
        "none wrong",
        not wrong,
    )
    report("Calls that failed in spite of retries", str(dict(outcomes) or 0))
    quarters = [np.median(part) for part in np.array_split(memory, 4)]
    figure = ", ".join(f"{size:.0f}" for size in quarters) + " MB"
    report(
        "The steady replica's memory, by quarter",
        figure,
        "within 5% after the first",
        quarters[3] <= 1.05 * quarters[1],
    )


if __name__ == "__main__":
    main()
