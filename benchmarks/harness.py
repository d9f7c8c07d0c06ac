"""What the benchmarks share: a real server in its own process, timing, and the peer's environment."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

import leaveout
from tasks import peak_bytes

HERE = Path(__file__).absolute().parent
PEER_PYTHON = HERE / ".peers" / "bin" / "python"


def data_folder(description: str, **more: dict) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", required=True, type=lambda path: Path(path).absolute(), help="the folder of data sets"
    )
    for name, settings in more.items():
        parser.add_argument(f"--{name}", **settings)
    return parser.parse_args()


@contextmanager
def served(store: Path | None = None, redis: str | None = None) -> Iterator[tuple[leaveout.Client, psutil.Process]]:
    """`leaveout serve` with its defaults, over loopback TCP. By default its store is empty and its Redis embedded."""
    with tempfile.TemporaryDirectory() as empty:
        command = [Path(sys.executable).with_name("leaveout"), "serve", "--store", store or empty]
        options = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", *(["--redis", redis] if redis else [])]
        with subprocess.Popen(
            command + options, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as server:
            try:
                with leaveout.Client(re.findall(r"127\.0\.0\.1:\d+", server.stdout.readline())[0]) as client:
                    yield client, psutil.Process(server.pid)
            finally:
                server.terminate()


def peak_megabytes(process: psutil.Process) -> float:
    return peak_bytes(process.pid) / 1e6


def timed(work: Callable[..., object], *arguments: object, **options: object) -> tuple[float, object]:
    start = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - start, result


def median_seconds(work: Callable[[int], object], repeats: int) -> float:
    """`work` is given each number in turn, so that it can ask something new. The first tenth warms up."""
    return statistics.median([timed(work, number)[0] for number in range(repeats)][-(-repeats // 10) :])


def peer(*arguments: object, timeout: float | None = None) -> dict:
    """Runs a script or module of this folder in the peers' environment, and reads the JSON on its last line."""
    if not PEER_PYTHON.exists():
        sys.exit("The peers' environment is missing; run `make peers`.")
    command, quiet = [PEER_PYTHON, *map(str, arguments)], os.environ | {"TQDM_DISABLE": "1"}
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=HERE, env=quiet, timeout=timeout)
    return json.loads(printed.stdout.splitlines()[-1]) if printed.stdout.strip() else {}


def report(what: str, figure: str, target: str = "", met: bool | None = None) -> None:
    verdict = "" if met is None else f"  [{'met' if met else 'MISSED'}: {target}]"
    print(f"{what:<58}{figure}{verdict}", flush=True)
