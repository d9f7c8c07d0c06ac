"""One case's figures as Markdown."""

import math
from collections.abc import Iterator, Mapping, Sequence

_SLACK = 0.1  # of correlation, by which a peer may fall short of leaveout, or of the best peer, and still count
_FIRST = "first answer"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    value, unit = (seconds, "s") if seconds >= 0.9995 else (1e3 * seconds, "ms")
    return f"{value:.{2 if value < 10 else 3}g} {unit}"


def _factor(value: float) -> str:
    return f"{value:.2g}×" if value < 10 else f"{value:,.0f}×"


def _equals(base: Mapping) -> list[str]:
    accuracy = base["accuracy"]
    peers = [value for tool, value in accuracy.items() if tool != "leaveout"]
    least = min(accuracy.get("leaveout", 1), max(peers, default=1)) - _SLACK
    return [peer for peer in base["theirs"] if accuracy.get(peer, 1) >= least]


def _seconds(figures: Mapping, job: str) -> float | None:
    if job != _FIRST:
        return figures.get(job, {}).get("seconds")
    parts = [_seconds(figures, part) for part in ("register", "influence 1")]
    return None if None in parts else sum(parts)


def _fastest(run: Mapping, peers: Sequence[str], job: str) -> tuple[float, str] | None:
    times = [(_seconds(run["theirs"].get(peer, {}), job), peer) for peer in peers]
    return min((pair for pair in times if pair[0]), default=None)


def contenders(base: Mapping) -> list[str]:
    """The peers worth running at larger sizes: as accurate, and within 5× of the fastest at something."""
    peers = _equals(base)

    def contends(peer: str, job: str) -> bool:
        return (_seconds(base["theirs"][peer], job) or math.inf) <= 5 * _fastest(base, peers, job)[0]

    jobs = {peer: [_FIRST if job == "register" else job for job in base["theirs"][peer]] for peer in peers}
    return [peer for peer in peers if any(contends(peer, job) for job in jobs[peer])]


def _pay_off(run: Mapping, peers: Sequence[str]) -> str:
    """After how many single queries leaveout is ahead of every peer, its build included."""
    (build, query), counts = (_seconds(run["ours"]["Python"], job) for job in ("register", "influence 1")), []
    for figures in (run["theirs"].get(peer, {}) for peer in peers):
        if "register" in figures:
            saved = _seconds(figures, "influence 1") - query
            counts.append(max(1, math.ceil((build - _seconds(figures, "register")) / saved)) if saved > 0 else math.inf)
    return "" if not counts else "never" if max(counts) == math.inf else f"from query {max(counts):,}"


def _line(job: str, run: Mapping, base: Mapping, peers: Sequence[str]) -> list[str]:
    """Gains, growth and memory are those of the Python client's run."""
    own, first = (each["ours"]["Python"] for each in (run, base))
    seconds, least = _seconds(own, job), run["least"].get(job)
    fastest = None if job == "register" else _fastest(run, peers, job)  # some peers leave their fit to the query
    growth = "" if run is base else _factor(seconds / _seconds(first, job))
    return [
        *(job, *(duration(_seconds(figures, job)) for figures in run["ours"].values()), growth),
        f"{own[job]['bytes'] / 1e6:,.0f}" if job in own else "",
        *((f"{fastest[1]} {duration(fastest[0])}", _factor(fastest[0] / seconds)) if fastest else ("", "")),
        f"{least / seconds:.0%}" if least else "",
    ]


def section(name: str, runs: Mapping[str, Mapping]) -> Iterator[str]:
    base = runs["base"]
    peers = _equals(base)
    yield f"## {name}"
    if base["accuracy"]:
        yield "\nAccuracy: " + ", ".join(f"{tool} {value:.3f}" for tool, value in base["accuracy"].items()) + "."
    for size, run in runs.items():
        pay_off = _pay_off(run, peers)
        yield f"\n**{size.capitalize()}**: {run['title']}." + f" Ahead of every peer: {pay_off}." * bool(pay_off) + "\n"
        header = ["Job", *run["ours"], "Growth", "Peak MB", "Fastest peer", "Gain", "Of the limit"]
        first, *jobs = run["ours"]["Python"]
        for cells in (header, ["---"] * len(header), *(_line(job, run, base, peers) for job in (first, _FIRST, *jobs))):
            yield f"| {' | '.join(cells)} |"
