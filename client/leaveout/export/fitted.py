"""Checks that an estimator was fitted on the given rows, with the given weights."""

import warnings
from typing import Any

import numpy as np
from scipy import sparse, special
from sklearn.base import clone

from leaveout.export.exported import Exported
from leaveout.v1 import model_service_pb2 as pb
from leaveout.wire.columns import Column, Sparse
from leaveout.wire.errors import InvalidArgument, first_line

_STOP_ON_THE_GRADIENT = ("lbfgs", "newton-cg", "newton-cholesky")
_REFITS = 3
_SCATTER = 4  # how much farther than refits lie from each other the given fit may lie from the nearest
_WAY_OUT = (
    "register the rows that fit() was given, with its sample_weight as `weights`; or pass `damping` to ask about "
    "small changes near its weights"
)


def check_fitted_rows(estimator: Any, exported: Exported, sample_weights: np.ndarray | None) -> None:
    """Passes if the gradient is as small as the solver's `tol` asks, or else if the solver ends there again."""
    (column,), targets = exported.rows.inputs.values(), exported.rows.targets
    assert targets is not None
    x, y, weights = _matrix(column), targets[:], exported.row_weights
    numbers = (x.data if sparse.issparse(x) else x, y, np.ones(1) if weights is None else weights)
    if not all(part.dtype.kind != "O" and np.isfinite(part).all() for part in numbers):
        return  # the server names the row
    outputs = _outputs(estimator, x)
    mismatched = y.size != outputs.size and exported.spec.loss.name != pb.LOSS_NAME_CROSS_ENTROPY
    if mismatched or numbers[2].min() < 0 or not numbers[2].any() or _is_stationary(estimator, exported, x, y, outputs):
        return
    labels = estimator.classes_[y] if hasattr(estimator, "classes_") else y
    refits = list[np.ndarray]()
    for attempt in range(_REFITS):
        # Rounding, and so the path of a solver that stops early, depends on the rows' order.
        order = np.random.default_rng(attempt).permutation(len(y)) if attempt else slice(None)
        own_weights = None if sample_weights is None else sample_weights[order]
        refits.append(_outputs(_refit(estimator, x[order], labels[order], own_weights, attempt), x))
        gap = min(np.linalg.norm(outputs - other) for other in refits)
        scatter = max(np.linalg.norm(refits[0] - other) for other in refits)
        rounding = 1e-4 * np.linalg.norm(outputs - outputs.mean(0)) + 1e-9 * np.linalg.norm(outputs)
        if gap <= _SCATTER * scatter + rounding:
            return
    raise InvalidArgument(
        f"the {type(estimator).__name__} was not fitted on these rows: fitting it on them moves its outputs by "
        f"{gap / outputs.size**0.5:.2g}, as a root mean square; {_WAY_OUT}"
    )


def _matrix(column: Column) -> Any:
    if isinstance(column, Sparse):
        rows, columns = np.divmod(column.positions, column.shape[1])
        return sparse.csr_matrix((column.values, (rows, columns)), column.shape)
    return column[:]


def _outputs(estimator: Any, x: Any) -> np.ndarray:
    coef = estimator.coef_.toarray() if sparse.issparse(estimator.coef_) else estimator.coef_
    return x @ np.atleast_2d(coef).T.astype(np.float64) + estimator.intercept_


def _is_stationary(estimator: Any, exported: Exported, x: Any, y: np.ndarray, outputs: np.ndarray) -> bool:
    loss, l2 = exported.spec.loss.name, exported.spec.penalty.l2
    if loss == pb.LOSS_NAME_CROSS_ENTROPY:
        slopes = special.softmax(outputs, 1)
        slopes[np.arange(len(y)), y] -= 1
    elif loss == pb.LOSS_NAME_MSE:
        slopes = 2 * (outputs - y.reshape(outputs.shape)) / outputs.shape[1]
    else:
        slopes = (np.exp if loss == pb.LOSS_NAME_POISSON else special.expit)(outputs) - y.reshape(outputs.shape)
    weights = np.ones(len(y)) if exported.row_weights is None else exported.row_weights
    slopes *= weights[:, None] / len(y)
    by_gradient = loss != pb.LOSS_NAME_MSE and estimator.solver in _STOP_ON_THE_GRADIENT
    tolerance = estimator.tol * weights.mean() if by_gradient else 0
    for name, values in exported.weights.items():
        inputs: Any = x if name == "coef" else np.ones((len(y), 1))
        gradient = inputs.T @ slopes + l2.get(name, 0) * values.reshape(outputs.shape[1], -1).T
        # Rows that it was not fitted on leave a gradient of about the size that cancels by chance.
        by_chance = np.sqrt((inputs.power(2) if sparse.issparse(inputs) else inputs**2).T @ slopes**2)
        if (np.abs(gradient) > tolerance + 1e-4 * by_chance).any() or _is_large(gradient, by_chance):
            return False
    return True


def _is_large(gradient: np.ndarray, by_chance: np.ndarray) -> bool:
    """Whether it is over a tenth of its chance size. With many rows, a forgotten weight can leave it below `tol`."""
    return bool(np.linalg.norm(gradient) > 0.1 * np.linalg.norm(by_chance))


def _refit(estimator: Any, x: Any, y: np.ndarray, weights: np.ndarray | None, attempt: int) -> Any:
    fresh = clone(estimator)
    settings = {"verbose": 0, "copy_X": True, **({"random_state": attempt} if attempt else {})}
    fresh.set_params(**{name: value for name, value in settings.items() if name in fresh.get_params()})
    if getattr(fresh, "random_state", 0) is None:
        fresh.random_state = 0  # or it would draw from the caller's generator
    try:
        with warnings.catch_warnings(action="ignore"):
            return fresh.fit(x, y, sample_weight=weights)
    except ValueError as error:
        raise InvalidArgument(
            f"the estimator cannot be fitted on these rows: {first_line(error)}; {_WAY_OUT}"
        ) from None
