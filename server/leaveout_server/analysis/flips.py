"""A small set of training rows whose removal takes a measure across a threshold."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from leaveout.wire.errors import InvalidArgument
from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.groups import Group, best_method
from leaveout_server.analysis.influence import to_host
from leaveout_server.analysis.question import Question
from leaveout_server.analysis.removal import Method
from leaveout_server.index.base import Select
from leaveout_server.index.live import scores_along
from leaveout_server.model.autograd import backward

# Scores understate a group's effect, so a round takes only rows for this share of the way that is left.
_STRIDE = 1 / 3
_UNCORRECTED_STRIDE = 1.2
_ROUGHNESS = 0.1  # such an estimate cannot place the crossing any closer than this share of the rows
_MOST_GUESSES = 6
_FIRST_SHORTLIST = 32


@dataclass(frozen=True)
class Flip:
    rows: np.ndarray
    before: float
    after: float
    method: Method
    target: np.ndarray | None
    reason: str  # why no set was found; empty if one was


@dataclass(frozen=True)
class _Attempt:
    rows: Tensor
    group: Group
    value: float
    left: float  # of the way to the threshold: below 0 once it is crossed, and NaN if that is undefined
    undefined: str

    @property
    def crossed(self) -> bool:
        return self.left < 0


class _Search:
    def __init__(self, engine: Engine, question: Question, threshold: float, most: int) -> None:
        self._engine, self._question, self._threshold, self._most = engine, question, threshold, most
        self._objective = engine.fit.objective
        self.queries = next(question.map(lambda queries: queries, 0))
        self._sign = 1 if float(self.queries.values) < threshold else -1
        self._base = float(self.queries.under(self._objective.network))
        # Landing on the threshold, as a coefficient does without any of its rows, is no crossing.
        self._rounding = 1e-6 * abs(threshold - self._base)
        self._tried = 0
        # The other estimates leave the curvature as it is, so the rows already chosen hardly change the others' order.
        self.corrects = best_method(engine.fit) in (Method.NEWTON, Method.REFIT)

    def attempt(self, rows: Tensor) -> _Attempt:
        self._tried += 1
        self._objective.rows.scheduler.pause("trying sets of rows", self._tried)
        group = Group(self._engine, rows, Method.AUTO)
        effect = next(group.effects(self._question))
        value = self._base + float(effect.change[0])
        left = self._sign * (self._threshold - value) + self._rounding
        return _Attempt(rows, group, value, left, effect.undefined.get(0, ""))

    def first_order(self, left: float) -> tuple[Tensor, Tensor]:
        """The rows that push the right way, best first, and by how much. Costly rows come only as needed."""
        index, select = self._engine.index, Select.POSITIVE if self._sign > 0 else Select.NEGATIVE
        count = min(self._most, _FIRST_SHORTLIST) if index.runs_model else self._most
        while True:
            top = index.top(self.queries.gradients, None, count, select)
            gains = self._sign * top.scores[0].cpu()
            if count == self._most or gains[-1] <= 0 or gains.sum() > 2 * left:
                return top.places[0].cpu()[gains > 0], gains[gains > 0]
            count = min(self._most, 4 * count)

    def _rescored(self, reached: _Attempt, pool: Tensor) -> tuple[Tensor, Tensor]:
        """As `first_order`, for the model without the rows that are already chosen."""
        theta = (self._objective.theta + reached.group.step).requires_grad_()
        value = self.queries.under(self._objective.network.at(theta))
        direction = reached.group.solve(backward(value, [theta], torch.ones_like(value))[0])
        gains = self._sign * scores_along(self._objective.at(theta.detach()), direction[None], pool)[0].cpu()
        gains, order = gains.masked_fill(torch.isin(pool, reached.rows), 0).sort(descending=True, stable=True)
        useful = gains > self._rounding / len(pool)
        return pool[order][useful], gains[useful]

    def shortest_start(self, short: _Attempt, crossed: _Attempt, gains: Tensor) -> _Attempt:
        """The shortest start of the rows of `crossed` that still crosses, given a start `short` that does not.

        `gains`, the scores of the rows after `short`, say where that is. If they keep misleading, it bisects.
        """
        first, reach = len(short.rows), np.concatenate([[0], gains.double().cumsum(0).numpy()])
        for tries in itertools.count():
            low, high = len(short.rows) - first, len(crossed.rows) - first
            if high - low <= 1 + (0 if self.corrects else _ROUGHNESS * len(crossed.rows)):
                break
            count = (low + high) // 2
            if tries < _MOST_GUESSES and not short.undefined:
                share = short.left / (short.left - crossed.left)
                count = int(
                    np.clip(reach.searchsorted(reach[low] + share * (reach[high] - reach[low])), low + 1, high - 1)
                )
            middle = self.attempt(crossed.rows[: first + count])
            short, crossed = (short, middle) if middle.crossed else (middle, crossed)
        return crossed

    def greedy(self, reached: _Attempt, rows: Tensor, gains: Tensor) -> tuple[_Attempt, str]:
        """The set, or else the closest attempt and why it went no further."""
        pool, closest = self._objective.rows.numbers() if self._engine.fit.inverse.exact else rows, reached
        stride = _STRIDE if self.corrects else _UNCORRECTED_STRIDE
        while len(rows) and len(reached.rows) < self._most:
            count = max(int((gains.cumsum(0) <= stride * reached.left).sum()), 1 + len(reached.rows) // 16)
            further = self.attempt(torch.cat([reached.rows, rows[: min(count, self._most - len(reached.rows))]]))
            if further.crossed:
                return self.shortest_start(reached, further, gains), ""
            if further.undefined:
                return closest, further.undefined
            if self.corrects:
                rows, gains = self._rescored(further, pool)
            else:
                borne_out = (reached.left - further.left) / float(gains[:count].sum())
                rows, gains = rows[count:], gains[count:] * min(1.0, max(0.1, borne_out))
            reached, closest = further, further if further.left < closest.left - self._rounding else closest
        if len(reached.rows) < self._most:
            return closest, "no other row's removal moves the measure that way"
        return closest, f"no set of up to {self._most} rows was found that does it"


def smallest_flip(engine: Engine, question: Question, threshold: float, most: int | None) -> Flip:
    if question.count != 1:
        raise InvalidArgument(f"a flip is for one query, not {question.count}; ask about each in turn")
    count = len(engine.fit.objective.rows)
    if count < 2:
        raise InvalidArgument("the model has only one training row, so none can be removed")
    most = min(count - 1, most or math.ceil(count / 4))
    search = _Search(engine, question, threshold, most)
    best = start = search.attempt(torch.zeros(0, dtype=torch.int64, device="cpu"))
    reason = start.undefined
    if start.left >= 0:
        ranked, gains = search.first_order(start.left)
        best, reason = search.greedy(start, ranked, gains)
        # Correcting for the rows already chosen nearly always helps, but the plain ranking must never do better.
        if search.corrects and (rival := search.attempt(ranked[: most if reason else len(best.rows) - 1])).crossed:
            best, reason = search.shortest_start(start, rival, gains), ""
    targets, before = search.queries.targets, float(search.queries.values)
    after = before if best.undefined else best.value
    return Flip(
        best.rows.numpy(), before, after, best.group.method, None if targets is None else to_host(targets), reason
    )
