"""Trains on from a model's weights with its true loss, with and without groups of rows.

Every run sees the same batches in the same order, so that runs differ only by the rows that they lack.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.passes.batches import Batch

_BATCH_ROWS, _COSTLY_BATCH_ROWS = 128, 16
_MOST_STEPS, _FEWEST_STEPS = 500, 20
_RATE = 0.02  # of the weights' root mean square
_WARM_UP = 0.1
_JUDGING_ROWS = 1024
_SMALL_GAIN, _LARGE_GAIN = 0.05, 0.5


class Training:
    """Makes the control run, which keeps every row. `gain` is the share of the training loss that it takes off.

    The weights were not fitted to these rows if that is large; or if it is more than small, and they suit the rows'
    targets no better than other rows' outputs do.
    """

    def __init__(self, objective: Objective, steps: int | None, groups: int) -> None:
        # A batch is too small for ranks to share.
        loss = objective.loss if objective.loss.temperature == 1 else objective.loss.plain
        self._objective = objective = replace(objective, loss=loss, ranks=None)
        rows, theta = objective.rows, objective.theta
        affordable = objective.plan.validation_rows / (groups + 1)  # rows for each run
        self._batch = min(len(rows), _BATCH_ROWS if affordable > _BATCH_ROWS * _MOST_STEPS / 4 else _COSTLY_BATCH_ROWS)
        self._steps = steps or max(_FEWEST_STEPS, min(_MOST_STEPS, int(affordable / self._batch)))
        self._rate = _RATE * (float(theta.square().mean().sqrt()) or 1)

        judging = rows.sample(min(_JUDGING_ROWS, self._steps * self._batch), in_order=False)
        own, swapped = self._losses(theta, judging)
        before = float(own.mean())
        for _ in range(4):
            (self.control,) = self._run(None)
            after = float(self._losses(self.control, judging)[0].mean())
            if after <= before + 0.1 * abs(before):
                break
            self._rate /= 4  # it left the model worse than it was
        # Halving a loss that was next to nothing already is no sign of trouble.
        self.gain = (before - after) / (max(abs(before), abs(float(swapped.mean())) / 5) or 1)
        edge = swapped - own
        by_chance = bool(edge.mean() < 2 * edge.std(correction=0) / len(edge) ** 0.5)
        self.unfitted = self.gain > (_SMALL_GAIN if by_chance else _LARGE_GAIN)

    def _losses(self, theta: Tensor, numbers: Tensor) -> list[Tensor]:
        """Each row's weighted loss; and the same with another row's outputs."""
        objective = self._objective.at(theta)

        def work(batch: Batch) -> list[Tensor]:
            outputs, weights = objective.network.outputs(batch), batch.weights * len(objective.rows)
            return [objective.loss.values(x, batch) * weights for x in (outputs, outputs.roll(1, 0))]

        return objective.rows.collect(work, objective.footprint.pass_bytes(), numbers)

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
            objective.rows.scheduler.pause(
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
