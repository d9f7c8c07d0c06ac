"""One case's figures, as a column of a table."""

import math

import numpy as np

from cases import synthetic
from cases.case import Case
from harness import duration, factor
from speed.jobs import JOBS
from speed.limits import Machine
from speed.measure import Run

_SLACK = 0.1  # of correlation, by which a peer may fall short of leaveout, or of the best peer, and still count
_FIRST, _QUERY = "first answer", "influence 1"


def counted(run: Run) -> list[str]:
    """The peers that are accurate enough to be compared."""
    best = max((value for tool, value in run.accuracy.items() if tool != "leaveout"), default=1)
    least = min(run.accuracy.get("leaveout", 1), best) - _SLACK
    return [peer for peer in run.theirs if run.accuracy.get(peer, 1) >= least]


def _beside_fastest(run: Run, job: str) -> str:
    ours, theirs = (
        run.ours[job].seconds,
        [(run.theirs[x][job].seconds, x) for x in counted(run) if job in run.theirs[x]],
    )
    return duration(ours) + (f" ({factor(min(theirs)[0] / ours)} {min(theirs)[1]})" if theirs else "")


def _pay_off(run: Run, scorers: list[str]) -> str:
    """From which single query on leaveout is ahead of every peer, both builds included."""
    counts = []
    for peer in scorers:
        lost, saved = (run.theirs[peer][job].seconds - run.ours[job].seconds for job in (_FIRST, _QUERY))
        counts.append(1 + max(0, math.ceil(-lost / saved)) if saved > 0 else math.inf)
    return "never" if max(counts) == math.inf else f"from query {max(counts):,}"


def _shortlist(run: Run) -> dict[str, str]:
    """How the top 10 compare with those of a full pass."""
    pairs = list(zip(run.answers["scores"], run.tops, strict=False))
    recall = np.mean([np.isin(np.argsort(-np.abs(own))[:10], top.rows) for own, top in pairs])
    error = max(np.abs(top.scores / own[top.rows] - 1).max() for own, top in pairs)
    rescored = np.median([top.rescored for top in run.tops])
    return {"Top 10: recall, error, rows rescored": f"{recall:.0%}, {error:.0e}, {rescored:.0f}"}


def column(run: Run, case: Case, machine: Machine) -> dict[str, str]:
    info, scorers = run.info, [peer for peer in counted(run) if _FIRST in run.theirs[peer]]
    cells = {"Rows, parameters": f"{info.rows:,}, {info.parameters:,}"}
    cells["Index, for a row"] = f"{info.index}, {info.index_bytes / info.rows / 1e3:.1f} KB"
    cells["Accuracy"] = ", ".join(f"{tool} {value:.2f}" for tool, value in run.accuracy.items())
    cells |= dict.fromkeys([_FIRST, *JOBS], "")
    cells |= {job: _beside_fastest(run, job) for job in run.ours} | (_shortlist(run) if run.tops else {})
    if scorers and _QUERY in run.ours:
        cells["Ahead of every peer"] = _pay_off(run, scorers)
    if case.name in synthetic.CASES:
        least = {job: seconds for job, seconds in machine.least_seconds(case, info).items() if job in run.ours}
        cells[f"Of the limit: {', '.join(least)}"] = ", ".join(f"{least[x] / run.ours[x].seconds:.0%}" for x in least)
    peaks = {"leaveout": run.ours} | {peer: run.theirs[peer] for peer in scorers}
    cells["Peak MB"] = ", ".join(f"{x} {max(y.peak_megabytes for y in peaks[x].values()):,.0f}" for x in peaks)
    return cells
