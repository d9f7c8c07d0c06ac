"""What every way of holding the training gradients offers."""

import math
from dataclasses import dataclass
from enum import Enum

from torch import Tensor

from leaveout_server.curvature.fit import Fit
from leaveout_server.curvature.objective import Objective
from leaveout_server.index.largest import largest
from leaveout_server.index.tables import IndexStorage, Tables
from leaveout_server.model.gradients import Gradients


class Select(Enum):
    MAGNITUDE = "magnitude"
    POSITIVE = "positive"
    NEGATIVE = "negative"

    def merit(self, scores: Tensor) -> Tensor:
        return scores.abs() if self is Select.MAGNITUDE else scores if self is Select.POSITIVE else -scores


@dataclass(frozen=True)
class Top:
    """For each query, the best scores and their positions among the candidates."""

    places: Tensor
    scores: Tensor
    rescored: list[int]
    ceilings: Tensor  # the most merit that any row which was not rescored can be taken to have

    def certain(self, select: Select) -> list[int]:
        """How many leading rows no other row can pass."""
        return (select.merit(self.scores) >= self.ceilings[:, None]).sum(1).tolist()


def top_of(scores: Tensor, count: int, select: Select) -> Top:
    places = largest(select.merit(scores), count)
    return Top(
        places,
        scores.gather(1, places),
        [scores.shape[1]] * scores.shape[0],
        scores.new_full(scores.shape[:1], -math.inf),
    )


class Index:
    """Scores training rows against queries' gradients. Candidates are row numbers on the host; None is all rows."""

    kind: str
    tables: Tables
    runs_model = False  # for each row that it scores exactly, so that a call costs more the more rows it asks for
    recall: float | None = None  # the share of top rows found on sample queries, where it can be below 1

    @staticmethod
    def row_bytes(objective: Objective) -> int:
        raise NotImplementedError

    def __init__(self, fit: Fit, storage: IndexStorage) -> None:
        raise NotImplementedError

    @property
    def bytes(self) -> int:
        return self.tables.bytes

    @property
    def device_bytes(self) -> int:
        return sum(table.nbytes for table in self.tables.held)

    def scores(self, queries: Gradients, candidates: Tensor | None) -> Tensor:
        """The exact scores: [queries, candidates]."""
        raise NotImplementedError

    def top(self, queries: Gradients, candidates: Tensor | None, count: int, select: Select) -> Top:
        return top_of(self.scores(queries, candidates), count, select)
