"""scikit-learn's refits, started from the full fit where the estimator allows it."""

import copy
import itertools
from functools import partial
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeCV

from cases.case import GROUP, Case
from timing import Figure, measured, timed


def _solvers(case: Case, tolerance: float) -> list[dict[str, Any]]:
    if case.loss == "mse":
        return [{"solver": solver, "tol": tolerance} for solver in ("cholesky", "lsqr")]
    return [{"solver": x, "tol": tolerance, "warm_start": True} for x in ("lbfgs", "newton-cg", "newton-cholesky")]


def _refit(estimator: Any, settings: dict[str, Any], x: np.ndarray, y: np.ndarray) -> Any:
    return copy.deepcopy(estimator).set_params(**settings).fit(x, y)


def speed(warm_up: Case, case: Case, damping: float, jobs: list[str]) -> tuple[dict[str, Figure], None]:
    """A refit for a group. For ridge regression, RidgeCV leaves each row out exactly."""
    x, y = (each.double().numpy() for each in case.train)
    refits = (partial(_refit, case.estimator, settings, x[GROUP:], y[GROUP:]) for settings in _solvers(case, 1e-8))
    figures = {"without": min(measured(refit)[0] for refit in refits)}
    if case.loss == "mse":
        figures["leave_one_out"] = measured(lambda: RidgeCV([case.estimator.alpha], store_cv_results=True).fit(x, y))[0]
    return figures, None


def fastest_refit(case: Case, rows: np.ndarray, changes: np.ndarray, error: float) -> tuple[float, dict[str, Any]]:
    """The mean time of a logistic refit without one row, with the fastest settings that give `changes` in its loss."""
    (x, y), found = (each.double().numpy() for each in case.train), []

    def loss(fit: Any, row: int) -> float:
        return np.logaddexp(0, (1 - 2 * y[row]) * fit.decision_function(x[[row]])[0])

    for settings in itertools.chain(*(_solvers(case, 10.0**-digits) for digits in range(4, 9))):
        runs = [timed(_refit, case.estimator, settings, np.delete(x, row, 0), np.delete(y, row)) for row in rows]
        own = [loss(fit, row) - loss(case.estimator, row) for row, (_, fit) in zip(rows, runs, strict=True)]
        if np.abs(own - changes).sum() <= error * np.abs(changes).sum():
            found.append((np.mean([seconds for seconds, _ in runs]), settings))
    return min(found, key=lambda pair: pair[0])
