"""Users' losses and measures, as graphs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from leaveout.wire.errors import InvalidArgument
from leaveout_server.backends.graph.execution import Execution
from leaveout_server.backends.graph.network import run_rows
from leaveout_server.backends.graph.program import Program
from leaveout_server.model.general_loss import GeneralLoss
from leaveout_server.model.losses import Link, targets_of
from leaveout_server.model.sums import Sums
from leaveout_server.passes.batches import Batch


def link_of(program: Program | None) -> Link:
    return lambda outputs: outputs if program is None else each_line(program, {}, outputs)[:, 0]


def each_line(program: Program, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Runs a graph of one input on each line of `x`."""
    run = torch.vmap(lambda line: program.run(Execution(), weights, [line[None]]))
    return program.guard.run(lambda: run(x), [x], len(x))


class RowFunction:
    """A user's function of one row's outputs and targets."""

    def __init__(self, program: Program, weights: Mapping[str, Tensor], link: Link) -> None:
        self._program, self._link = program, link
        self._weights = {name: weight for name, weight in weights.items() if name in program.used}
        self.needs_targets = -2 in program.used

    def _inputs(self, outputs: Tensor, batch: Batch) -> list[Tensor]:
        return [self._link(outputs), targets_of(batch) if self.needs_targets else batch.weights]

    def results(self, outputs: Tensor, batch: Batch, *more: Tensor) -> Tensor:
        """[rows, elements]. `more` are further inputs, with a line for each row."""
        inputs = [*self._inputs(outputs, batch), *more]
        result = run_rows(self._program, Execution(), self._weights, batch, inputs, checked=False)
        return result.reshape(len(batch), -1).to(outputs.dtype)

    def values(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.results(outputs, batch).sum(1)

    def check(self, outputs: Tensor, batch: Batch) -> None:
        run_rows(self._program, Execution(), self._weights, batch, self._inputs(outputs, batch))


class CustomLoss(RowFunction, GeneralLoss):
    def prediction(self, outputs: Tensor) -> Tensor:
        return self._link(outputs)


_MOST_SUMS, _DEEPEST = 1024, 8


class CustomSums(Sums):
    """A user's loss on a batch of `batch_rows` that is typical of all rows."""

    def __init__(
        self, terms: RowFunction, value: Program, weights: Mapping[str, Tensor], count: int, depth: int, batch_rows: int
    ) -> None:
        if not (0 < count <= _MOST_SUMS and 0 < depth <= _DEEPEST):
            raise InvalidArgument(f"a loss may take 1 to {_MOST_SUMS:,} sums over rows, up to {_DEEPEST} deep")
        self._terms, self._value, self._batch_rows = terms, value, batch_rows
        self._weights = {name: weight for name, weight in weights.items() if name in value.used}
        self.count, self.depth = count, depth

    def terms(self, outputs: Tensor, batch: Batch, sums: Tensor) -> Tensor:
        terms = self._terms.results(outputs, batch, sums)
        if terms.shape[1] != self.count:
            raise InvalidArgument(f"the loss has {self.count} sums, but a row gives {terms.shape[1]} terms")
        return terms * self._batch_rows

    def value(self, sums: Tensor) -> Tensor:
        return each_line(self._value, self._weights, sums).reshape(len(sums), -1).sum(1).to(sums)
