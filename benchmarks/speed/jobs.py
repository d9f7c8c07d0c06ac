"""The jobs that leaveout is timed on. Those that give an array can be compared between two checkouts."""

import itertools
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import leaveout
from cases import synthetic
from cases.case import GROUP, Case, Rows, forward, part
from harness import COMMAND

JOBS = [
    *("cold load", "influence 1", "influence 10", "influence 100", "scores", "newton", "leave_one_out", "without"),
    *("suspects", "smallest_flip", "score_new", "report", "commands"),
]
ONCE = ("cold load", "newton", "leave_one_out", "suspects")  # a second call would find some of the first one's work
Jobs = dict[str, Callable[[], Any]]


def _texts(tokens: Any) -> list[str]:
    return [" ".join(f"w{n}" for n in row) for row in tokens.tolist()]


def as_given(case: Case, rows: Rows) -> Any:
    """Rows as a user has them: texts, pictures or numbers."""
    x, y = rows
    if case.name == "llama":
        return _texts(x)
    if case.name == "cnn":
        return (x * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy(), y.numpy()
    return (x.double().numpy(), y.double().numpy()) if case.estimator else rows


def first(case: Case, count: int) -> Any:
    return as_given(case, part(case.queries, slice(count)))


def registration(case: Case) -> dict[str, Any]:
    """The arguments of `register`."""
    given = {"model": case.estimator or case.module, "train": as_given(case, case.train), **case.options}
    if case.name == "llama":
        return given | {"tokenizer": synthetic.tokenizer()}
    return given | {"images": leaveout.Images(synthetic.PIXELS)} if case.name == "cnn" else given


def top_ten(model: leaveout.Model, queries: Any) -> np.ndarray:
    return np.array([top.scores for top in model.influence(queries)])


def calls(case: Case, model: leaveout.Model) -> Jobs:
    """Those of the Python client that suit the case."""
    singles = itertools.cycle([as_given(case, part(case.queries, slice(at, at + 1))) for at in range(8)])
    one, ten, hundred = (first(case, count) for count in (1, 10, 100))
    jobs: Jobs = {"cold load": lambda: top_ten(model, one), "influence 1": lambda: top_ten(model, next(singles))}
    if case.large:
        return jobs | {"scores": lambda: model.scores(hundred)}
    x, y = part(case.queries, slice(1))
    loss = case.losses(forward(case.module, x), y).item()
    # A threshold that some rows' removal can take the first query across.
    flip = {"measure": "margin"} if "cross_entropy" in case.loss else {"measure": "loss", "threshold": 1.05 * loss}
    candidates = case.candidates and as_given(case, case.candidates)
    return jobs | {
        "influence 10": lambda: top_ten(model, ten),
        "influence 100": lambda: top_ten(model, hundred),
        "scores": lambda: model.scores(hundred),
        **({"newton": lambda: model.leave_one_out(method="newton").loo_loss} if case.name == "logistic" else {}),
        "leave_one_out": lambda: model.leave_one_out().loo_loss,
        "without": lambda: model.without(range(GROUP), ten).change,
        "suspects": lambda: model.suspects().scores,
        "smallest_flip": lambda: model.smallest_flip(one, **flip).rows,
        **({"score_new": lambda: model.score_new(candidates, ten)} if candidates else {}),
        "report": lambda: model.report(ten, validate=False).html,
    }


def commands(case: Case, address: str, folder: Path) -> Jobs:
    """Whole processes of the command line, which can register only a Hugging Face model."""
    if case.name != "llama":
        return {}
    for each in (case.module, synthetic.tokenizer()):
        each.save_pretrained(folder / "model")
    pd.DataFrame({"text": _texts(case.train[0])}).to_csv(folder / "train.csv", index=False)

    def job(command: str, *words: object) -> Callable[[], None]:
        words = [COMMAND, command, "command", *map(str, words), "--address", address]
        return lambda: subprocess.run(words, check=True, stdout=subprocess.DEVNULL).stdout

    options = "--train", folder / "train.csv", "--l2", case.l2, "--parameters", "*_proj.*"
    return {
        "leaveout register": job("register", folder / "model", *options),
        "leaveout influence": job("influence", "--query", first(case, 1)[0], "--json"),
    }
