"""Measures one case: leaveout, and then the peers."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import leaveout
from cases import synthetic
from cases.case import ACCURACY_QUERIES, Case
from harness import peer, redis_server, scratch, served
from speed.jobs import ONCE, calls, commands, first, registration, top_ten
from timing import Figure, measured

PEERS = ("kronfluence", "bergson", "captum", "pydvl", "dattri", "sklearn", "randalo")
_PEER_SECONDS = 240  # for a model that is not large


@dataclass
class Run:
    info: leaveout.ModelInfo
    ours: dict[str, Figure]
    answers: dict[str, np.ndarray]
    tops: list[leaveout.Influence] = field(default_factory=list)
    theirs: dict[str, dict[str, Figure]] = field(default_factory=dict)
    accuracy: dict[str, float] = field(default_factory=dict)


def usual_peers(case: Case) -> Sequence[str]:
    """Those that can score all of its layers."""
    if case.estimator:
        return PEERS[2:]
    if case.name == "llama":
        return PEERS[:2]
    if case.large or not case.train[0].is_floating_point():
        return PEERS[:1]
    return ("kronfluence", "captum") + ("pydvl", "dattri") * (case.train[0].ndim == 2)


def _warm_up(case: Case) -> Case:
    """A small model that makes a tool load what it imports on first use."""
    if case.name in synthetic.CASES:
        return synthetic.load(case.name, "warm-up")
    return synthetic.load("mlp" if not case.large and case.train[0].ndim == 2 else "cnn", "warm-up")


@contextmanager
def _replicas(folder: Path, count: int) -> Iterator[list]:
    """They share a store and a Redis. The first builds and the last is asked, so its first query is a cold load."""
    with ExitStack() as stack:
        url = stack.enter_context(redis_server(folder)).address
        yield [stack.enter_context(served("--redis", url, folder=folder)) for _ in range(count)]


def _ours(case: Case, servers: Sequence, jobs: Sequence[str]) -> Run:
    (builder, building), (asked, answering) = servers[0], servers[-1]
    arguments, query = registration(case), first(case, 1)
    figure, answer = measured(lambda: top_ten(builder.register("bench", **arguments), query), building.pid, once=True)
    model = asked.model("bench")
    run = Run(model.info, {"first answer": figure}, {"first answer": answer})
    for job, work in calls(case, model).items():
        if job in jobs:
            run.ours[job], run.answers[job] = measured(work, answering.pid, job in ONCE)
    if "scores" in jobs:
        run.tops = list(model.influence(first(case, ACCURACY_QUERIES)))
    builder.delete("bench", all_versions=True)
    with suppress(leaveout.NotFound):
        model.leave_one_out([0])  # makes the other replica let go of it too
    return run


def _agreement(scores: np.ndarray, truth: np.ndarray) -> float:
    return float(np.mean([abs(np.corrcoef(*pair)[0, 1]) for pair in zip(scores, truth, strict=True)]))


def measure(case: Case, jobs: Sequence[str], peers: Sequence[str], judge: bool) -> Run:
    small, truth = _warm_up(case), None
    with scratch() as folder, _replicas(folder, 1 + ("cold load" in jobs)) as servers:
        client, process = servers[0]
        _ours(small, servers, jobs)
        client.estimate(**registration(small))  # which a large registration starts with
        run = _ours(case, servers, jobs)
        for job, work in (commands(case, client.address, folder) if "commands" in jobs else {}).items():
            run.ours[job], _ = measured(work, process.pid, once="register" in job)
        # Every tool is judged on one system of equations, which conjugate gradients solve to the end.
        if judge and peers:
            twin = client.register("twin", **registration(case), damping=run.info.damping or None)
            truth = twin.scores(first(case, ACCURACY_QUERIES), refine=200)
            run.accuracy["leaveout"] = _agreement(twin.scores(first(case, ACCURACY_QUERIES)), truth)

    damping, timeout = (case.l2 or 0) + run.info.damping, None if case.large else _PEER_SECONDS
    for name in peers:
        try:
            run.theirs[name], scores = peer(name, "speed", small, case, damping, list(jobs), timeout=timeout)
        except subprocess.SubprocessError as error:
            print(f"{name} gave no figures for {case.name}: {type(error).__name__}", flush=True)
            continue
        if truth is not None and scores is not None:
            run.accuracy[name] = _agreement(scores, truth)
    return run
