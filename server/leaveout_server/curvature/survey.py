"""The first pass over the training rows: checks every row, and measures how far training got."""

from dataclasses import dataclass

import torch
from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.graph.network import backward
from leaveout_server.graph.rows import Batch, seeded_signs


@dataclass(frozen=True)
class Survey:
    gradient: Tensor  # of the mean loss
    noise: Tensor  # the same sum with a random sign for each row: the size of a gradient that cancels by chance
    mean_loss: float
    confidence: float  # the mean of exp(−loss): for a classifier, of the probability of a row's own label
    spread: float  # the standard deviation of the outputs, or of targets of the same kind if that is larger


def survey(objective: Objective) -> Survey:
    network, loss, rows = objective.network, objective.loss, objective.rows

    def work(batch: Batch) -> list[Tensor]:
        live = objective.theta.detach().requires_grad_()
        outputs = network.at(live).outputs(batch)
        fixed = outputs.detach()
        loss.check(fixed, batch)
        losses = loss.values(outputs, batch)
        batch.refuse(~losses.isfinite(), "the loss is NaN or infinite; check its inputs and the model's weights")
        signs = seeded_signs(batch.numbers, (), losses)
        gradient = backward(losses, [live], batch.weights, retain=True)[0]
        if not gradient.isfinite().all():
            _refuse_bad_gradient(objective, batch)
        noise = backward(losses, [live], batch.weights * signs)[0]
        targets = batch.targets
        comparable = targets is not None and targets.numel() == fixed.numel()
        both = [fixed, targets if targets is not None and comparable else fixed]
        moments = [_moments(x.reshape(len(batch), -1)) for x in both]
        return [gradient, noise, losses.detach() @ batch.weights, (-losses.detach()).exp().sum(), torch.stack(moments)]

    gradient, noise, mean_loss, confidence, moments = rows.sum(work, objective.pass_bytes(), stage="checking rows")
    mean, square = (moments / len(rows)).unbind(1)
    spread = (square - mean.square()).clamp_min(1e-12 * square).max().sqrt()
    return Survey(gradient, noise, float(mean_loss), float(confidence) / len(rows), float(spread))


def _moments(flat: Tensor) -> Tensor:
    variance, mean = (
        x.double() for x in torch.var_mean(flat if flat.is_floating_point() else flat.double(), 1, correction=0)
    )
    return torch.stack([mean.sum(), (variance + mean.square()).sum()])


def _refuse_bad_gradient(objective: Objective, batch: Batch) -> None:
    ones = objective.network.layout.matrices(torch.ones_like(objective.theta)[None])

    def work(part: Batch) -> None:
        sums = objective.row_gradients(part).dot(ones)
        part.refuse(~sums.isfinite(), "the loss has no finite gradient there, as for a square root at 0")

    for _ in objective.rows.map(work, objective.row_bytes(), batch.numbers):
        pass
