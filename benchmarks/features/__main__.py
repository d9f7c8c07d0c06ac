"""Times every feature through every interface, and prints Markdown. It needs Linux, and no data."""

import argparse
import json
import subprocess
import sys
import timeit
from pathlib import Path

from features import cases, tables
from features.limits import Machine
from features.measure import PEERS, measure
from tasks import CACHE


def _start_up(*command: object) -> float:
    return min(timeit.repeat(lambda: subprocess.run(command, check=True, capture_output=True), number=1, repeat=5))


def main() -> None:
    sizes = [size for size in cases.SIZES if size != "warm-up"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases.CASES, default=list(cases.CASES))
    parser.add_argument("--small", action="store_true", help="leave out the two larger sizes")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    arguments = parser.parse_args()

    machine = Machine.measure()
    single, double = (machine.flops[size] / 1e9 for size in (4, 8))
    print(f"The machine: {single:.0f} GFLOP/s in float32, {double:.0f} in float64, {machine.bandwidth / 1e9:.0f} GB/s.")
    importing = _start_up(sys.executable, "-c", "import leaveout")
    helping = _start_up(Path(sys.executable).with_name("leaveout"), "--help")
    print(f"`import leaveout`: {tables.duration(importing)}. `leaveout --help`: {tables.duration(helping)}.")
    CACHE.mkdir(exist_ok=True)
    for name in arguments.cases:
        runs, peers = {}, () if arguments.alone else PEERS[name]
        for size in sizes[: 1 if arguments.small else None]:
            runs[size] = measure(name, size, machine, peers)
            peers = tables.contenders(runs["base"])
        (CACHE / f"features-{name}.json").write_text(json.dumps(runs, indent=1))
        print("\n" + "\n".join(tables.section(name, runs)), flush=True)


if __name__ == "__main__":
    main()
