"""Measures one case at one size: leaveout through each interface, and then the peers."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

import leaveout
from features import cases
from features.cases import ACCURACY_QUERIES, Case, head
from features.interfaces import INTERFACES, NAME, Python, as_given, registration
from features.limits import Machine
from features.timing import measured
from harness import peer, served
from leaveout_server.storage.embedded import EmbeddedRedis

PEERS = {
    "ridge": ("Captum", "pyDVL", "dattri", "scikit-learn", "RandALO"),
    "logistic": ("Captum", "pyDVL", "dattri", "scikit-learn", "RandALO"),
    "mlp": ("kronfluence", "Captum", "pyDVL", "dattri"),
    "cnn": ("kronfluence", "Captum"),
    "llama": ("kronfluence", "bergson"),
}
_ONCE = ("cold load", "suspects", "validate")  # a second call would find the first one's work
_PEER_SECONDS = 120
_MOST_REPEATED_SECONDS = 5  # a longer job is the same through every interface


@contextmanager
def _replicas() -> Iterator[tuple[Path, list]]:
    """One server builds. The other shares its store and Redis, and is asked, so its first query is a cold load."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(closing(EmbeddedRedis(8 * 2**30)))
        yield folder, [stack.enter_context(served(folder / "store", redis.url)) for _ in range(2)]


def _through(kind: type[Python], case: Case, servers: Sequence, folder: Path, skipped: Sequence[str]) -> tuple:
    (builder, building), (asked, answering) = servers
    own = Path(tempfile.mkdtemp(dir=folder))
    interface, figures = kind(case, builder, asked, own), {}
    if register := interface.register():
        figures["register"] = measured(register, building.pid, once=True)
    else:
        Python(case, builder, asked, own).register()()
    jobs = interface.jobs()
    for job, work in {"cold load": jobs["influence 1"], **jobs}.items():
        if job not in skipped:
            figures[job] = measured(work, answering.pid, job in _ONCE)
    model = asked.model(NAME)
    builder.delete(NAME, all_versions=True)
    with suppress(leaveout.NotFound):
        model.leave_one_out([0])  # makes the other replica let go of it too
    return figures, model.info


def _agreement(scores: np.ndarray, truth: np.ndarray) -> float:
    return float(np.mean([abs(np.corrcoef(*pair)[0, 1]) for pair in zip(scores, truth, strict=True)]))


def measure(name: str, size: str, machine: Machine, peers: Sequence[str]) -> dict:
    case = cases.load(name, size)
    skipped = ["leave_one_out newton"] * (name != "logistic") + ["validate"] * (
        case.estimator is None or size != "base"
    )
    with _replicas() as (folder, servers):
        small = cases.load(name, "warm-up")
        _through(Python, small, servers, folder, ["leave_one_out newton", "validate"])
        model, train, options = registration(small)
        servers[0][0].estimate(model, train, **options)  # which a large registration starts with
        ours = {}
        for each, kind in INTERFACES.items():
            ours[each], info = _through(kind, case, servers, folder, skipped)
            slow = {job for job, figure in ours[each].items() if figure["seconds"] > _MOST_REPEATED_SECONDS}
            skipped += slow - {"cold load"}  # or the next job would include it

        # Every tool is judged on one system of equations, which conjugate gradients solve to the end.
        accuracy, truth = {}, None
        if size == "base" and peers:
            model, train, options = registration(case)
            twin = servers[0][0].register(NAME, model, train, **options, damping=info.damping or None)
            queries = as_given(case, head(case.queries, ACCURACY_QUERIES))
            truth = twin.scores(queries, refine=200)
            accuracy["leaveout"] = _agreement(twin.scores(queries), truth)

    theirs = {}
    for each in peers:
        with tempfile.TemporaryDirectory() as folder:
            arguments = each, name, size, case.l2 + info.damping, folder
            try:
                theirs[each] = peer("-m", "features.peers", *arguments, timeout=_PEER_SECONDS)
            except subprocess.SubprocessError as error:
                print(f"{each} gave no figures for {name}, {size}: {type(error).__name__}", flush=True)
                continue
            if truth is not None and (path := Path(folder, "scores.pt")).exists():
                accuracy[each] = _agreement(torch.load(path).numpy(), truth)
    jobs = {job for figures in ours.values() for job in figures}
    return {
        "title": f"{info.rows:,} rows, {info.parameters:,} parameters, {info.curvature} curvature, {info.index} index",
        "ours": ours,
        "theirs": theirs,
        "accuracy": accuracy,
        "least": {job: machine.least_seconds(job, case, info) for job in jobs},
    }
