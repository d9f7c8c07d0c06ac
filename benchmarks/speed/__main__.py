"""Times every feature beside the peers, and prints Markdown. It needs Linux, and the synthetic cases need no data."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

import leaveout
from cases import pretrained, synthetic
from cases.case import Case
from cases.recipes import RECIPES
from harness import COMMAND, duration, options, print_table, some_of
from speed import tables
from speed.jobs import JOBS
from speed.limits import Machine
from speed.measure import PEERS, measure, usual_peers
from timing import measured

_SIZES = ("base", "rows", "parameters")


def _load(name: str, size: str, data: Path | None, rows: int | None) -> Case:
    if name in synthetic.CASES:
        return synthetic.load(name, size)
    if not data:
        sys.exit(f"{name} needs --data.")
    return pretrained.load(name, data, rows) if name in pretrained.ROWS else RECIPES[name](data).trained()


def main() -> None:
    arguments = options(
        __doc__,
        data={"type": Path, "help": "the folder of data sets"},
        cases=some_of([*synthetic.CASES, *RECIPES, *pretrained.ROWS], synthetic.CASES),
        sizes=some_of(_SIZES, _SIZES) | {"help": "of a synthetic case: 10× the rows, or 10× the parameters"},
        rows={"type": int, "help": "of a pretrained case"},
        jobs=some_of(JOBS, JOBS) | {"help": "beside the first answer"},
        peers=some_of(PEERS, PEERS) | {"help": "each runs on the cases that it supports; name none for leaveout alone"},
        save={"type": Path, "help": "a file for the times and answers, which compare.py reads"},
    )
    machine = Machine.measure()
    print(f"{Path(leaveout.__file__).parents[2]}, on {machine}.")
    if "commands" in arguments.jobs:
        for words in ([sys.executable, "-c", "import leaveout"], [COMMAND, "--help"]):
            figure, _ = measured(partial(subprocess.run, words, check=True, capture_output=True))
            print(f"`{words[-1]}`: {duration(figure.seconds)}")
    runs, counted = {}, {}
    for size in arguments.sizes:
        columns = {}
        for name in (name for name in arguments.cases if name in synthetic.CASES or size == "base"):
            case = _load(name, size, arguments.data, arguments.rows)
            peers = [peer for peer in counted.get(name, usual_peers(case)) if peer in arguments.peers]
            run = measure(case, arguments.jobs, peers, judge=size == "base" and not case.large)
            counted[name], columns[name] = tables.counted(run), tables.column(run, case, machine)
            runs[name, size] = {job: (figure.seconds, run.answers.get(job)) for job, figure in run.ours.items()}
        if columns:
            print_table("Base" if size == "base" else f"10× {size}", columns)
    if arguments.save:
        torch.save(runs, arguments.save)


if __name__ == "__main__":
    main()
