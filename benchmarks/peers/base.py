"""What the peers that score influence share, and the jobs on which they are timed."""

import gc
from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cases.case import ACCURACY_QUERIES, Case, Rows, part
from timing import Figure, fastest, measured


class Batches(Dataset):
    """Gathers a batch in one step, so that a loader's work on each row is not charged to the peer."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows[1])

    def __getitems__(self, numbers: list[int]) -> Rows:
        return part(self._rows, torch.tensor(numbers))


class Scorer(ABC):
    """Each has the fastest set-up that we found, with the training gradients in memory wherever it can keep them."""

    def __init__(self, case: Case, damping: float | None) -> None:
        self.case, self.damping = case, damping
        pictures = any(isinstance(layer, torch.nn.Conv2d) for layer in case.layers.values())
        network = 32 if case.large else 64 if case.loss == "causal_lm" else 128 if pictures else 512
        self.batch = case.batch or (10_000 if case.estimator else network)
        self.figures: dict[str, Figure] = {}  # of the steps of `fit`

    def loader(self, rows: Rows) -> DataLoader:
        return DataLoader(Batches(rows), self.batch, collate_fn=list)

    @abstractmethod
    def fit(self) -> None: ...

    @abstractmethod
    def scores(self, queries: Rows, rows: Rows | None = None) -> Tensor:
        """[queries, rows], up to scale. The default is the training rows."""

    @classmethod
    def speed(
        cls, warm_up: Case, case: Case, damping: float | None, jobs: list[str]
    ) -> tuple[dict[str, Figure], object]:
        """The figures of those jobs that it can do, and the first queries' scores."""
        small = cls(warm_up, damping)
        small.fit()
        small.scores(part(warm_up.queries, slice(1)))
        tool, first = cls(case, damping), lambda count: part(case.queries, slice(count))
        gc.freeze()

        def top_ten(count: int) -> object:
            return tool.scores(first(count)).abs().topk(10)

        figures = {"first answer": measured(lambda: (tool.fit(), top_ten(1)), once=True)[0]}
        work = {f"influence {count}": partial(top_ten, count) for count in (1, 10, 100)}
        work["scores"] = partial(tool.scores, first(100))
        work["score_new"] = partial(tool.scores, first(10), case.candidates)
        figures |= {job: fastest(work[job]) for job in jobs if job in work}
        return figures | tool.figures, None if case.large else tool.scores(first(ACCURACY_QUERIES)).detach().numpy()
