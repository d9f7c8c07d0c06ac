"""What the benchmarks share: options, real servers, calls to the peers, and output."""

import argparse
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

import leaveout
from timing import measured

HERE = Path(__file__).absolute().parent
COMMAND = str(Path(sys.executable).with_name("leaveout"))
_UNINSTALLED = sys.executable, "-c", "from leaveout.cli import main; main()"  # the same command, from PYTHONPATH
PEERS_PYTHON = str(HERE / ".peers/bin/python") if (HERE / ".peers").exists() else sys.executable
# What `leaveout serve` sets for itself: huge pages, and an allocator that keeps freed memory.
_SERVER_SETTINGS = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}


def options(description: str, **more: dict | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    for name, settings in (
        {"data": {"required": True, "type": Path, "help": "the folder of data sets"}} | more
    ).items():
        if settings:
            parser.add_argument(f"--{name}", **settings)
    return parser.parse_args()


def some_of(choices: Iterable[str], default: Iterable[str]) -> dict:
    return {"nargs": "*", "choices": list(choices), "default": list(default)}


class Service:
    """A process that serves at `address` within a `with` block, from when it prints the word `ready`."""

    def __init__(self, address: str, ready: str, *command: object, log: int | None = subprocess.DEVNULL) -> None:
        self.address, self._ready, self._command, self._log = address, ready, list(map(str, command)), log

    def __enter__(self) -> "Service":
        self.process = psutil.Popen(self._command, stdout=subprocess.PIPE, stderr=self._log, text=True)
        if not any(self._ready in line for line in self.process.stdout):
            raise RuntimeError(f"this did not start: {' '.join(self._command)}")
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.terminate()
        self.process.communicate()

    def restart(self, how: signal.Signals = signal.SIGKILL, after: float = 0) -> None:
        self.process.send_signal(how)
        self.process.communicate()
        time.sleep(after)
        self.__enter__()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def redis_server(folder: Path) -> Service:
    port = _free_port()
    command = "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder
    return Service(f"redis://127.0.0.1:{port}", "Ready", *command)


def server(folder: Path, *more: object, launcher: Iterable[str] = (), **how: Any) -> Service:
    """`leaveout serve` on loopback."""
    address = f"127.0.0.1:{_free_port()}"
    command = *_UNINSTALLED, "serve", "--store", folder / "store", "--listen", address, "--metrics", ""
    return Service(address, "serving", *launcher, *command, *more, **how)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def served(*more: object, folder: Path | None = None, **how: Any) -> Iterator[tuple[leaveout.Client, psutil.Process]]:
    """A running server, by default with an empty store and its own cache."""
    with (
        scratch() as empty,
        server(folder or empty, *more, **how) as running,
        leaveout.Client(running.address) as client,
    ):
        yield client, running.process


def peer(name: str, function: str, *arguments: object, timeout: float | None = None) -> Any:
    """Calls a function of peers/NAME.py in the peers' environment, in a process with the server's settings."""
    with scratch() as folder:
        torch.save(arguments, folder / "arguments")
        settings = os.environ | _SERVER_SETTINGS | {"TQDM_DISABLE": "1", "TMPDIR": str(folder)}
        command = PEERS_PYTHON, "-m", "peers", name, function, folder
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=HERE, env=settings, timeout=timeout)
        return torch.load(folder / "result", weights_only=False)


def median_seconds(work: Callable[[Any], object], each: Iterable) -> float:
    """`work` is given each element in turn, so that it asks something new."""
    turns = itertools.cycle(each)
    return measured(lambda: work(next(turns)))[0].seconds


def duration(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 0.9995 else (1e3 * seconds, "ms")
    return f"{value:.{1 if value < 9.95 else 0}f} {unit}"


def factor(value: float) -> str:
    return f"{value:.2g}×" if value < 10 else f"{value:,.0f}×"


def report(what: str, figure: object) -> None:
    print(f"{what:<58}{figure}", flush=True)


def print_table(corner: str, columns: dict[str, dict[str, str]]) -> None:
    """As Markdown. Each column maps the lines' names to its cells, and empty lines are left out."""
    names = dict.fromkeys(name for column in columns.values() for name in column)
    lines = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    print(f"\n| {corner} | " + " | ".join(f"`{name}`" for name in columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    print("\n".join(f"| {' | '.join(line)} |" for line in lines if any(line[1:])), flush=True)
