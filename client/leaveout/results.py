"""Answers, as NumPy arrays that print as tables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from leaveout.tables import cell, format_table

if TYPE_CHECKING:
    import pandas

_GOOD_DIRECTION = {"loss": -1, "margin": 1}


@dataclass(frozen=True, repr=False, eq=False)
class _Result:
    version: str
    regime: str
    measure: str

    def _title(self) -> str:
        raise NotImplementedError

    def _columns(self) -> dict[str, Any]:
        raise NotImplementedError

    def _effects(self, changes: np.ndarray) -> dict[str, np.ndarray]:
        """Rows help if the measure is worse without them."""
        if self.measure not in _GOOD_DIRECTION:
            return {}
        gain = changes * _GOOD_DIRECTION[self.measure]
        return {"effect": np.select([gain < 0, gain > 0], ["helps", "hurts"], "")}

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self._columns())

    def __repr__(self) -> str:
        return format_table(f"{self._title()} [{self.regime}, version {self.version}]", self._columns())


def _row_columns(rows: np.ndarray, ids: np.ndarray) -> dict[str, np.ndarray]:
    return {"row": rows} if ids is rows else {"row": rows, "id": ids}


def _reason_column(reasons: dict[int, str], keys: Any) -> dict[str, list[str]]:
    return {"undefined": [reasons.get(key, "") for key in keys]} if reasons else {}


@dataclass(frozen=True, repr=False, eq=False)
class Influence(_Result):
    """The top training rows for one query. Each score is the change in the measure if the row is removed."""

    rows: np.ndarray
    scores: np.ndarray
    ids: np.ndarray
    value: float
    target: Any
    residual: float | None  # these three describe the solve, with `refine`
    steps: int | None
    converged: bool | None
    rescored: int
    token_scores: np.ndarray | None  # [rows, tokens], if asked for
    undefined: str | None  # why the scores are NaN

    @property
    def token_remainder(self) -> np.ndarray | None:
        """The part of each score that belongs to no one token."""
        return None if self.token_scores is None else self.scores - self.token_scores.sum(1)

    def _title(self) -> str:
        target = "" if self.target is None else f" for target {cell(self.target)}"
        solve = "" if self.residual is None else f"; residual {self.residual:.1e} after {self.steps} steps"
        scores = f"undefined, as {self.undefined}" if self.undefined else "its change without each row"
        return f"{self.measure}{target} is {cell(self.value)}; scores are {scores}{solve}"

    def _columns(self) -> dict[str, Any]:
        return {**_row_columns(self.rows, self.ids), "score": self.scores, **self._effects(self.scores)}


@dataclass(frozen=True, repr=False, eq=False)
class LeaveOneOut(_Result):
    """Each row's own prediction, had it been left out."""

    rows: np.ndarray
    ids: np.ndarray
    loss: np.ndarray
    loo_loss: np.ndarray
    loo_output: np.ndarray | None
    leverage: np.ndarray
    method: np.ndarray
    mean_loo_loss: float  # over the rows where it is defined
    undefined: dict[int, str]  # by row number, why its answer is NaN

    def _title(self) -> str:
        left_out = f", leaving aside {len(self.undefined)} undefined" if self.undefined else ""
        return f"mean leave-one-out loss {cell(self.mean_loo_loss)} on {len(self.rows)} rows{left_out}"

    def _columns(self) -> dict[str, Any]:
        numbers = {
            "loss": self.loss,
            "loo_loss": self.loo_loss,
            "leverage": self.leverage,
            "method": self.method,
        }
        return {**_row_columns(self.rows, self.ids), **numbers, **_reason_column(self.undefined, self.rows)}


@dataclass(frozen=True, repr=False, eq=False)
class GroupEffect(_Result):
    """What removing `rows` together does to each query."""

    rows: np.ndarray
    before: np.ndarray
    change: np.ndarray
    target: np.ndarray | None
    method: str
    undefined: dict[int, str]  # by query, why its change is NaN
    _fetch: Callable[[], dict[str, np.ndarray]]

    @cached_property
    def parameter_change(self) -> dict[str, np.ndarray]:
        """The change in each scored parameter. It is fetched on first use, so the client must be open."""
        return self._fetch()

    def _title(self) -> str:
        return f"change in {self.measure or 'parameters'} without {len(self.rows)} rows, by {self.method}"

    def _columns(self) -> dict[str, Any]:
        queries = np.arange(len(self.before))
        return {
            "query": queries,
            **({} if self.target is None else {"target": self.target}),
            "before": self.before,
            "change": self.change,
            "after": self.before + self.change,
            **self._effects(self.change),
            **_reason_column(self.undefined, queries),
        }
