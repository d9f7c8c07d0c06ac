"""Answers, as NumPy arrays that print as tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from leaveout.display import pages
from leaveout.display.tables import MOST_LINES, cell, counted, format_table, note_lines

if TYPE_CHECKING:
    import pandas

_GOOD_DIRECTION = {"loss": -1, "margin": 1}
_SUSPECTS = {
    "doubt": "likely wrong labels; the score is how much the other rows doubt each, from 0 to 1",
    "surprise": "likely wrong targets; the score is how surprising a row's targets are, in nats",
    "loss": "likely wrong targets; the score is a row's own loss",
    "loss_change": "rows that the model learnt most from; the score is the rise in a row's own loss if it is left out",
}


class Tabular:
    """Shows itself as a table: in a terminal, in a notebook, and as a data frame."""

    def _title(self) -> str:
        raise NotImplementedError

    def _origin(self) -> str:
        return ""

    def _notes(self) -> Sequence[str]:
        return getattr(self, "notes", ())

    def _columns(self) -> dict[str, Any]:
        raise NotImplementedError

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(
            {name: list(x) if np.ndim(x) > 1 else np.asarray(x) for name, x in self._columns().items()}
        )

    def as_text(self, most_lines: int = MOST_LINES) -> str:
        return "\n".join([self._text(most_lines), *note_lines(self._notes())])

    def _text(self, most_lines: int) -> str:
        return format_table(self._title() + self._origin(), self._columns(), most_lines)

    def __repr__(self) -> str:
        return self.as_text()

    def _html(self) -> str:
        return pages.paragraph(self._title() + self._origin(), "note") + pages.table(self._columns(), 100)

    def _repr_html_(self) -> str:
        return pages.fragment(pages.notes(self._notes()) + self._html())


@dataclass(frozen=True, repr=False, eq=False)
class Records(Tabular):
    """`columns` holds a table's columns, "text" and "completion", PNG thumbnails as "image", or else the inputs."""

    rows: np.ndarray
    ids: np.ndarray
    columns: dict[str, np.ndarray]
    targets: np.ndarray | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def beside(self, own: dict[str, Any]) -> dict[str, Any]:
        """A result's own columns, and then these, under other names if theirs are taken."""
        joined = own | ({} if self.targets is None else {"target": self.targets})
        for name, values in self.columns.items():
            while name in joined:
                name += "_"
            joined[name] = values
        return joined

    def _title(self) -> str:
        return f"{len(self)} training rows"

    def _columns(self) -> dict[str, Any]:
        return self.beside(_row_columns(self.rows, self.ids))


@dataclass(frozen=True, repr=False, eq=False)
class _Result(Tabular):
    version: str
    regime: str
    measure: str
    notes: tuple[str, ...]  # what a reader must know: the version's caveats, and remarks on the queries

    def _origin(self) -> str:
        return f" [{self.regime}, version {self.version}]"

    def _effects(self, changes: np.ndarray) -> dict[str, np.ndarray]:
        """A column that says whether rows help or hurt. They help if the measure is worse without them."""
        if self.measure not in _GOOD_DIRECTION:
            return {}
        gain = changes * _GOOD_DIRECTION[self.measure]
        return {"effect": np.select([gain < 0, gain > 0], ["helps", "hurts"], "")}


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
    certain: int  # how many rows, from the first, surely are the true leaders
    token_scores: np.ndarray | None  # [rows, tokens], if asked for
    undefined: str | None  # why the scores are NaN
    data: Records | None  # the rows themselves, if asked for

    @property
    def token_remainder(self) -> np.ndarray | None:
        """The part of each score that belongs to no one token."""
        return None if self.token_scores is None else self.scores - self.token_scores.sum(1)

    def _doubts(self) -> list[str]:
        if self.undefined or self.certain >= len(self.rows):
            return []
        rest = f"rows after the first {self.certain}" if self.certain else "these rows"
        return [
            f"{rest} do not stand out from the sketch's noise, so others may score more; "
            "an exhaustive query finds the exact order"
        ]

    def _notes(self) -> Sequence[str]:
        return [*self.notes, *self._doubts()]

    def _title(self) -> str:
        target = "" if self.target is None else f" for target {cell(self.target)}"
        solve = "" if self.residual is None else f"; residual {self.residual:.1e} after {self.steps} steps"
        scores = f"undefined, as {self.undefined}" if self.undefined else "its change without each row"
        return f"{self.measure}{target} is {cell(self.value)}; scores are {scores}{solve}"

    def _columns(self) -> dict[str, Any]:
        own = {**_row_columns(self.rows, self.ids), "score": self.scores, **self._effects(self.scores)}
        return own if self.data is None else self.data.beside(own)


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
        return f"mean leave-one-out loss {cell(self.mean_loo_loss)} on {counted(len(self.rows), 'row')}{left_out}"

    def _columns(self) -> dict[str, Any]:
        numbers = {"loss": self.loss, "loo_loss": self.loo_loss, "leverage": self.leverage, "method": self.method}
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
        return f"change in {self.measure or 'parameters'} without {counted(len(self.rows), 'row')}, by {self.method}"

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


@dataclass(frozen=True, repr=False, eq=False)
class Suspects(_Result):
    """Likely wrong labels, worst first."""

    rows: np.ndarray
    ids: np.ndarray
    scores: np.ndarray
    targets: np.ndarray | None
    suggested: np.ndarray | None
    data: Records | None

    def _title(self) -> str:
        return _SUSPECTS[self.measure]

    def _columns(self) -> dict[str, Any]:
        labels = {"target": self.targets, "suggested": self.suggested}
        own = {**_row_columns(self.rows, self.ids), "score": self.scores}
        own |= {name: values for name, values in labels.items() if values is not None and values.ndim == 1}
        return own if self.data is None else self.data.beside(own)


@dataclass(frozen=True, repr=False, eq=False)
class Flip(_Result):
    """A small set of rows whose removal takes the measure across a threshold; or else the closest attempt."""

    rows: np.ndarray
    ids: np.ndarray
    before: float
    after: float
    flipped: bool
    method: str  # anything but "refit" makes `after` an estimate
    target: Any
    reason: str | None  # why no set was found

    def _title(self) -> str:
        target = "" if self.target is None else f" for target {cell(self.target)}"
        sure = "confirmed by a refit" if self.method == "refit" else f"estimated by {self.method}"
        change = f"{self.measure}{target} goes from {cell(self.before)} to {cell(self.after)}"
        attempt = (
            f"; without {counted(len(self.rows), 'row')}, {change} ({sure})" if len(self.rows) or self.flipped else ""
        )
        return ("flipped" if self.flipped else f"not flipped, as {self.reason}") + attempt

    def _columns(self) -> dict[str, Any]:
        return _row_columns(self.rows, self.ids)


@dataclass(frozen=True, repr=False, eq=False)
class Validation(_Result):
    """Scores against real refits without `groups` of rows. `predicted` and `actual` are [groups, queries]."""

    groups: list[np.ndarray]
    predicted: np.ndarray
    actual: np.ndarray
    method: str  # "refit" or "training"
    correlation: float  # of the predicted and actual changes
    slope: float  # the actual change for each unit predicted
    error: float  # rms(actual − predicted) / rms(actual)
    mark: str  # "good", "fair" or "poor"
    explanation: str

    def _title(self) -> str:
        return f"{self.mark}: {self.explanation}"

    def _columns(self) -> dict[str, Any]:
        group, query = np.indices(self.actual.shape).reshape(2, -1)
        return {"group": group, "query": query, "predicted": self.predicted.ravel(), "actual": self.actual.ravel()}

    def _figures(self) -> str:
        return (
            f"correlation {self.correlation:.2f}, slope {self.slope:.2f}, error {self.error:.0%}, in the "
            f"{self.measure} of {self.actual.shape[1]} queries without {len(self.groups)} groups of "
            f"{counted(len(self.groups[0]), 'row')}, by {self.method}"
        )

    def _text(self, most_lines: int) -> str:
        return f"{self._title()}\n{self._figures()}{self._origin()}"

    def _html(self) -> str:
        plot = pages.scatter(self.predicted.ravel(), self.actual.ravel(), "predicted change", "actual change")
        return pages.paragraph(self._title(), self.mark) + pages.paragraph(self._figures(), "note") + plot


@dataclass(frozen=True, repr=False, eq=False)
class NewRows(Tabular):
    """One line of `score_new` with the candidates' ids, lowest score first."""

    candidates: np.ndarray
    ids: np.ndarray
    scores: np.ndarray
    notes: tuple[str, ...]

    def _title(self) -> str:
        return "the change in the queries' mean measure if a candidate is added; for the loss, negative is better"

    def _columns(self) -> dict[str, Any]:
        return {"candidate": self.candidates, "id": self.ids, "score": self.scores}
