"""Compares two files of `python -m speed --save`: BEFORE AFTER. It fails if an answer differs by over a thousandth."""

import sys

import numpy as np
import torch

from harness import duration, print_table


def difference(before: object, after: np.ndarray) -> float:
    """The largest, as a share of the largest value."""
    if not isinstance(before, np.ndarray) or np.array_equal(before, after, equal_nan=True):
        return 0.0
    if before.shape != after.shape or (np.isnan(before) != np.isnan(after)).any():
        return np.inf
    return np.nanmax(np.abs(after - before)) / np.nanmax(np.abs(before))


def main() -> None:
    (before, after), columns, worst = (torch.load(path, weights_only=False) for path in sys.argv[1:]), {}, 0.0
    for key, jobs in before.items():
        column = columns[" ".join(key)] = {}
        for job, (was, old) in jobs.items():
            now, new = after[key][job]
            worst = max(worst, change := difference(old, new))
            answer = f"off by {change:.0e}" if change else "equal"
            column[job] = f"{duration(was)} → {duration(now)} ({now / was - 1:+.0%}), {answer}"
    print_table("Before → after", columns)
    sys.exit("The answers differ." if worst > 1e-3 else 0)


if __name__ == "__main__":
    main()
