"""Runs the GPU tests, then times four full-size models beside the peers and plain training. It needs no network."""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec

import numpy as np
import psutil
import torch

import leaveout
from cases import full_size
from cases.case import Case, part
from harness import HERE, PEERS_PYTHON, duration, median_seconds, options, peer, report, served, some_of
from timing import peak_megabytes, timed

# Each part's share of the time. bergson indexes only language models.
SHARES = {
    "tests": {"pytest": 90},
    "resnet18": {"training": 15, "leaveout": 30, "kronfluence": 22},
    "bert-base": {"training": 8, "leaveout": 42, "kronfluence": 26},
    "gpt2": {"training": 8, "leaveout": 42, "kronfluence": 26, "bergson": 20},
    "llama-1b": {"training": 12, "leaveout": 75, "kronfluence": 30, "bergson": 26},
}
PEERS = ("kronfluence", "bergson")
_SERVER_NEEDS = ("greenlet", "grpc_health", "grpc_reflection", "prometheus_client", "redis", "xxhash")


class OutOfTime(BaseException):
    """No Exception, so that no library handles it."""


def _interrupt(*_: object) -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    raise OutOfTime


def attempt(work: Callable[[], None], seconds: float) -> str | None:
    """Gives what went wrong, if anything did."""
    signal.signal(signal.SIGALRM, _interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))
            work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except OutOfTime:
        return f"stopped at its limit of {max(seconds, 0):.0f} s"
    except ModuleNotFoundError as error:
        return f"not run, as this is missing: {error.name}"
    except subprocess.CalledProcessError as error:
        return f"failed with exit status {error.returncode}"
    except Exception as error:
        traceback.print_exc(-4)
        return f"failed with {type(error).__name__}"
    return None


def _require(*modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise ModuleNotFoundError(name=", ".join(missing))


@contextmanager
def _device_memory(label: str, device: str) -> Iterator[None]:
    """Reports the most that other processes add to the GPU's memory in use, sampled ten times a second."""
    if device != "cuda":
        yield
        return
    torch.cuda.empty_cache()
    free, done = [torch.cuda.mem_get_info()[0]], threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            free.append(torch.cuda.mem_get_info()[0])

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        report(f"{label}: peak device memory", f"{(free[0] - min(free)) / 1e9:.1f} GB")


def _rate(case: Case, seconds: float) -> str:
    x = case.train[0]
    count, unit = (len(x), "rows") if x.is_floating_point() else (x.numel(), "tokens")
    return f"{duration(seconds)}, {count / seconds:,.0f} {unit} a second"


class Check:
    def __init__(self, small: bool, rows: int | None) -> None:
        self.small, self.rows, self.device = small, rows, "cpu" if small else "cuda"
        self.case: Case | None = None

    def _tests(self) -> None:
        _require("pytest", *_SERVER_NEEDS)
        chosen = "bad_token and cpu" if self.small else "cuda"
        workers = ["--numprocesses=logical", "--maxprocesses=16"] if find_spec("xdist") and not self.small else []
        # Interrupted a little early, pytest still sums up. Its conftest would insist on a Redis.
        early = "timeout", "--foreground", "--signal=INT", f"{0.93 * signal.getitimer(signal.ITIMER_REAL)[0]:f}"
        command = sys.executable, "-m", "pytest", "tests/test_devices.py", "-k", chosen, "--noconftest", *workers
        brief, settings = ("-q", "-rfE", "--tb=short", "--disable-warnings"), os.environ | {"OMP_NUM_THREADS": "1"}
        ended = subprocess.run([*early, *command, *brief], cwd=HERE.parent, env=settings)
        if ended.returncode == 124:
            raise OutOfTime
        ended.check_returncode()

    def _training(self, name: str) -> None:
        self.case = None
        self.warm_up = full_size.untrained(name, True, self.device)
        self.warm_up.module.cpu()
        case = full_size.untrained(name, self.small, self.device, self.rows)
        self.one_pass, self.case = full_size.train(case), case
        rows, *shape = self.case.train[0].shape
        report(f"{name}: rows", f"{rows:,} of {' × '.join(map(str, shape))}")
        report(f"{name}: scored parameters", f"{self.case.parameters:,}")
        report(f"{name} training: one pass", _rate(self.case, self.one_pass))

    def _ours(self, name: str) -> None:
        _require(*_SERVER_NEEDS)
        case, label = self.case, f"{name} leaveout"
        settings = "--device", self.device, "--log-level", "warning", "--drain-seconds", 1
        with _device_memory(label, self.device), served(*settings, log=None) as (client, process):

            def register(each: Case) -> leaveout.Model:
                curvature = "ekfac" if self.small or each is self.warm_up else "auto"  # tiny models would get "exact"
                return client.register(name, each.module, each.train, **each.options, curvature=curvature, wait=False)

            if not self.small:
                register(self.warm_up).wait().influence(part(self.warm_up.queries, slice(1)))
            sent, model = timed(register, case)
            report(f"{label}: export and upload", duration(sent))
            built, model = timed(model.wait)
            report(f"{label}: build", f"{_rate(case, built)}, {built / self.one_pass:.1f} training passes")
            info = model.info
            report(f"{label}: plan", f"{info.curvature}, {info.plan.precision}, {info.index}, on {info.device}")
            report(f"{label}: index", f"{info.index_bytes / info.rows:,.0f} bytes a row")

            def ask(first: int, count: int = 1) -> None:
                tops = model.influence(part(case.queries, slice(first, first + count)))
                if not all(np.isfinite(top.scores).all() and top.scores.any() for top in tops):
                    raise ValueError("a query's scores are zero or not finite")

            report(f"{label}: first answer", duration(sent + built + timed(ask, 0)[0]))
            report(f"{label}: warm query", duration(median_seconds(ask, range(1, 8))))
            report(f"{label}: 32 queries", duration(timed(ask, 8, 32)[0]))
            report(f"{label}: peak host memory", f"{peak_megabytes(process.pid) / 1e3:.1f} GB")

    def _peer(self, tool: str, name: str) -> None:
        if sys.executable == PEERS_PYTHON:
            _require(tool)
        label = f"{name} {tool}"
        with _device_memory(label, self.device):
            figures, _ = peer(tool, "speed", self.warm_up, self.case, None, ["influence 1"])
            if index := figures.get("index"):
                report(f"{label}: build", _rate(self.case, index.seconds))
                report(f"{label}: index", f"{index.stored_bytes / len(self.case.train[1]):,.0f} bytes a row")
            report(f"{label}: first answer", duration(figures["first answer"].seconds))
            report(f"{label}: warm query", duration(figures["influence 1"].seconds))

    def run(self, name: str, tool: str, seconds: float) -> str | None:
        if tool in ("leaveout", *PEERS) and not (self.case and self.case.name == name):
            return "not run, as the model was not trained"
        ours = {"pytest": self._tests, "training": partial(self._training, name), "leaveout": partial(self._ours, name)}
        return attempt(ours.get(tool, partial(self._peer, tool, name)), seconds)


def main() -> None:
    arguments = options(
        __doc__,
        data=None,
        parts=some_of(SHARES, SHARES),
        peers=some_of(PEERS, PEERS),
        rows={"type": int, "help": "of each model"},
        seconds={"type": float, "default": 440, "help": "for all the parts together"},
        small={"action": "store_true", "help": "tiny shapes, on the CPU"},
    )
    end = time.monotonic() + arguments.seconds
    faulthandler.dump_traceback_later(arguments.seconds + 20, exit=True)  # a hang outside Python ignores the alarm
    if not arguments.small and not torch.cuda.is_available():
        sys.exit(f"There is no GPU that torch {torch.__version__} can use. The option --small runs on the CPU.")
    warnings.simplefilter("ignore")
    os.environ["HF_HUB_OFFLINE"] = "1"
    card = "the CPU, with tiny shapes" if arguments.small else torch.cuda.get_device_name()
    print(f"On {card}, with torch {torch.__version__}.", flush=True)

    left_out = set(PEERS) - set(arguments.peers)
    parts = [(name, tool) for name in arguments.parts for tool in SHARES[name] if tool not in left_out]
    shares = [SHARES[name][tool] for name, tool in parts]
    check, failed = Check(arguments.small, arguments.rows), []
    for at, (name, tool) in enumerate(parts):
        own = 1.5 * shares[at]  # more than its share, as most parts leave some over for the later ones
        if problem := check.run(name, tool, (end - time.monotonic()) * own / (own + sum(shares[at + 1 :]))):
            report(f"{name} {tool}", problem)
            if tool not in PEERS:
                failed.append(f"{name} {tool}")
    if failed:
        sys.exit(f"The check failed: {', '.join(failed)}.")
    print("The check passed.")


if __name__ == "__main__":
    main()
