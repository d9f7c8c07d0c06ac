"""Compares a model's scores with real refits without random groups of its training rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from leaveout.wire.errors import FailedPrecondition, InvalidArgument
from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.groups import Group
from leaveout_server.analysis.influence import to_host
from leaveout_server.analysis.question import MeasureChoice, ParameterElement, Question, ask
from leaveout_server.analysis.removal import Method
from leaveout_server.model.losses import IGNORED
from leaveout_server.passes.batches import Chosen
from leaveout_server.passes.rows import Rows
from leaveout_server.training.further import Training

_GROUPS, _QUERIES = 16, 32
_MOST_GROUPS, _MOST_QUERIES = 1000, 10_000
# The least correlation, and the largest factor by which the slope may be off, for each mark.
_MARKS = {"good": (0.8, 2.0), "fair": (0.4, 4.0)}


@dataclass(frozen=True)
class ValidationOptions:
    """A caller's settings for a validation. None leaves one to the server."""

    groups: int | None
    group_size: int | None
    steps: int | None


@dataclass(frozen=True)
class Validation:
    measure: str
    groups: Sequence[np.ndarray]
    predicted: np.ndarray  # [groups, queries]
    actual: np.ndarray
    method: str
    correlation: float
    slope: float
    error: float
    mark: str
    explanation: str


def _question(engine: Engine, choice: MeasureChoice, queries: Rows | None) -> tuple[Question, Tensor]:
    """The question to validate, and the rows that may be removed."""
    rows = engine.fit.objective.rows
    order = rows.sample(len(rows), in_order=False)
    if queries is None and not isinstance(choice, ParameterElement):
        count = max(1, min(_QUERIES, len(rows) // 4))
        watched = order[: 4 * count]
        targets = rows.source.take(watched).targets
        if engine.task.classes and targets is not None:
            watched = watched[(targets.reshape(len(watched), -1)[:, 0] != IGNORED).cpu()]
        if not len(watched):
            raise FailedPrecondition("too few training rows have a label to be watched; pass queries")
        queries, order = rows.over(Chosen(rows.source, watched[:count])), order[~torch.isin(order, watched[:count])]
    # A loss hardly moves for the many queries that a model is sure of, and these move alike for all.
    if choice is None and engine.task.classes:
        choice = "margin"
    elif choice is None and engine.given.footprint(rows.first).outputs == 1:
        choice = 0
    return ask(engine, choice, queries), order


def _changes(group: Group, question: Question) -> np.ndarray:
    return np.concatenate([effect.change for effect in group.effects(question)])


def _after_training(
    engine: Engine, question: Question, training: Training, groups: Sequence[Tensor]
) -> Iterator[np.ndarray]:
    def values(theta: Tensor) -> np.ndarray:
        network = engine.given.at(theta)
        return np.concatenate([to_host(part) for part in question.values_under(network)]).astype(np.float64)

    control = values(training.control)
    return (values(theta) - control for theta in training.without(torch.stack(list(groups))))


def validate(engine: Engine, choice: MeasureChoice, queries: Rows | None, options: ValidationOptions) -> Validation:
    fit, rows = engine.fit, engine.fit.objective.rows
    question, removable = _question(engine, choice, queries)
    count, size = (
        options.groups or _GROUPS,
        options.group_size or math.ceil(len(rows) * (0.01 if fit.at_optimum else 0.1)),
    )
    if not 3 <= count <= _MOST_GROUPS or question.count > _MOST_QUERIES:
        raise InvalidArgument(f"validation takes 3 to {_MOST_GROUPS} groups, and up to {_MOST_QUERIES:,} queries")
    if size >= len(removable):
        raise InvalidArgument(f"groups of {size} need more than the {len(removable)} training rows that can be removed")
    random = np.random.default_rng(0)
    groups = [torch.from_numpy(np.sort(random.choice(removable.numpy(), size, replace=False))) for _ in range(count)]

    training = None if fit.at_optimum else Training(fit.objective, options.steps, count)
    trained = _after_training(engine, question, training, groups) if training else None
    lines = []
    for done, group in enumerate(groups):
        rows.scheduler.pause("comparing groups", done, count)
        predicted = _changes(Group(engine, group, Method.FIRST_ORDER), question)
        lines.append([predicted, next(trained) if trained else _changes(Group(engine, group, Method.REFIT), question)])
    both = np.array(lines, np.float64)
    defined = np.isfinite(both).all((1, 2))
    if defined.sum() < 3:
        raise FailedPrecondition(
            "too few refits have a defined answer; use smaller groups, another measure or a penalty"
        )
    predicted, actual = both[defined, 0], both[defined, 1]

    # What all groups do alike to a query comes from having fewer rows, and tells nothing about which rows matter.
    x, y = (values - values.mean(0) for values in (predicted, actual))
    with np.errstate(all="ignore"):
        figures = (x * y).sum() / np.linalg.norm(x) / np.linalg.norm(y), (x * y).sum() / (x * x).sum()
        error = np.linalg.norm(y - x) / np.linalg.norm(y) if y.any() else float(x.any())
    correlation, slope = np.nan_to_num(figures, posinf=0, neginf=0).tolist()
    mark, explanation = _marked(correlation, slope, training)
    kept = [groups[at].numpy() for at in np.flatnonzero(defined)]
    method = "training" if training else "refit"
    return Validation(
        question.name, kept, predicted, actual, method, correlation, slope, float(error), mark, explanation
    )


def _marked(correlation: float, slope: float, training: Training | None) -> tuple[str, str]:
    if training and training.unfitted:
        return "poor", (
            f"a little more training takes {training.gain:.0%} off the training loss, so the weights were not fitted "
            "to these rows with this loss; check the rows, their labels and the loss"
        )
    # Judged as they are printed.
    correlation, off = round(correlation, 2), round(max(slope, 1 / slope), 2) if slope > 0 else math.inf
    mark = next((mark for mark, (least, most) in _MARKS.items() if correlation >= least and off <= most), "poor")
    if mark == "good":
        return mark, "the scores predict real changes in both order and size"
    if correlation < _MARKS["fair"][0]:
        return mark, "the scores say little about real changes; check the rows, the loss and l2, and any damping"
    if off > _MARKS["good"][1]:
        size = f"{off:.2g} times too {'small' if slope > 1 else 'large'}"
        return mark, f"the scores follow real changes, but are about {size}; rely on their order, not their size"
    return mark, "the scores follow real changes, but loosely; confirm a finding by retraining"
