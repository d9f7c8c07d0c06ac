"""Trains on from a model's weights with its true loss, with and without groups of rows.

Every run sees the same batches in the same order, so that runs differ only by the rows that they lack.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.graph.rows import Batch

_BATCH_ROWS, _COSTLY_BATCH_ROWS = 128, 16
_MOST_STEPS, _FEWEST_STEPS = 500, 20
_BUDGET = 2e12  # forward multiplications, over all runs
_RATE = 0.02  # of the weights' root mean square
_WARM_UP = 0.1
_JUDGING_ROWS = 1024


class Training:
    """Makes the control run, which keeps every row. `gain` is the share of the training loss that it takes off."""

    def __init__(self, objective: Objective, steps: int | None, groups: int) -> None:
        self._objective = objective = replace(
            objective, loss=objective.loss.plain, team=None
        )  # a batch is too small to share
        rows, theta = objective.rows, objective.theta
        affordable = _BUDGET / (groups + 1) / (objective.pass_products / len(rows))  # rows for each run
        self._batch = min(len(rows), _BATCH_ROWS if affordable > _BATCH_ROWS * _MOST_STEPS / 4 else _COSTLY_BATCH_ROWS)
        self._steps = steps or max(_FEWEST_STEPS, min(_MOST_STEPS, int(affordable / self._batch)))
        self._rate = _RATE * (float(theta.square().mean().sqrt()) or 1)

        judging = rows.sample(min(_JUDGING_ROWS, self._steps * self._batch))

        # A rate that leaves the model worse than it was is too high for it.
        before, mismatched = self._losses(theta, judging)
        for _ in range(4):
            (self.control,) = self._run(None)
            after = self._losses(self.control, judging)[0]
            if after <= before + 0.1 * abs(before):
                break
            self._rate /= 4
        # Halving a loss that was next to nothing already is no sign of trouble.
        self.gain = (before - after) / (max(abs(before), abs(mismatched) / 5) or 1)

    def _losses(self, theta: Tensor, numbers: Tensor) -> list[float]:
        """The mean loss of those rows; and the same with each row's outputs given to another."""
        objective = self._objective.at(theta)

        def work(batch: Batch) -> list[Tensor]:
            outputs = objective.network.outputs(batch)
            return [
                objective.loss.values(x, batch) @ batch.weights for x in (outputs, outputs.roll(len(batch) // 2, 0))
            ]

        sums = objective.rows.sum(work, objective.pass_bytes(), numbers)
        return [float(total) * len(objective.rows) / len(numbers) for total in sums]

    def _batches(self) -> Iterator[Tensor]:
        count, generator = len(self._objective.rows), torch.Generator().manual_seed(0)
        epochs = (torch.randperm(count, generator=generator, device="cpu") for _ in itertools.count())
        return itertools.chain.from_iterable(order.tensor_split(count // self._batch) for order in epochs)

    def _run(self, removed: Tensor | None) -> Tensor:
        """Adam, with the penalty in its gradient. Its rate rises, and then falls to 0."""
        objective, steps = self._objective, self._steps
        thetas = objective.theta.repeat(1 if removed is None else len(removed), 1)
        mean, square = torch.zeros_like(thetas), torch.zeros_like(thetas)
        for step, numbers in enumerate(itertools.islice(self._batches(), steps), 1):
            objective.rows.pacer.pause(
                "training a control" if removed is None else "training without groups", step, steps
            )
            gradients = objective.loss_and_gradient(thetas, removed, numbers)[1]
            gradients.mul_(len(objective.rows) / len(numbers)).addcmul_(objective.l2, thetas)
            mean.lerp_(gradients, 0.1)
            square.mul_(0.999).addcmul_(gradients, gradients, value=0.001)
            rate = self._rate * min(step / (_WARM_UP * steps), (steps + 1 - step) / ((1 - _WARM_UP) * steps))
            spread = torch.sqrt(square, out=gradients).add_(1e-8)
            thetas.addcdiv_(mean, spread, value=-rate * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step))
        return thetas

    def without(self, groups: Tensor) -> Iterator[Tensor]:
        """The weights without each line of `groups`."""
        together = self._objective.rows.fitting(8 * self._objective.theta.nbytes)
        return itertools.chain.from_iterable(map(self._run, groups.split(together)))
