"""The first pass over the training rows: checks every row, and measures how far training got."""

from dataclasses import dataclass

import torch
from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.sharing import summed
from leaveout_server.model.autograd import backward
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.seeded import seeded_signs


@dataclass(frozen=True)
class Survey:
    # Of the mean loss; then the same sum with a random sign for each row, which is the size of a gradient that
    # cancels by chance. Neither is taken for a model too large to have been trained to a standstill.
    gradient: Tensor | None
    noise: Tensor | None
    mean_loss: float
    confidence: float  # the mean of exp(−loss): for a classifier, of the probability of a row's own label
    spread: float  # the standard deviation of the outputs, or of targets of the same kind if that is larger


@summed
def _sums(objective: Objective, slopes: bool) -> list[Tensor]:
    network, loss, rows = objective.network, objective.loss, objective.rows

    def work(batch: Batch) -> list[Tensor]:
        live = objective.theta.detach().requires_grad_(slopes)
        outputs = network.at(live).outputs(batch)
        fixed = outputs.detach()
        loss.check(fixed, batch)
        losses = loss.values(outputs, batch)
        batch.refuse(~losses.isfinite(), "the loss is NaN or infinite; check its inputs and the model's weights")
        targets = batch.targets
        both = [fixed, targets if targets is not None and targets.numel() == fixed.numel() else fixed]
        moments = torch.stack([_moments(x.reshape(len(batch), -1)) for x in both])
        sums = [losses.detach() @ batch.weights, (-losses.detach()).exp().sum(), moments]
        if slopes:
            sums += backward(losses, [live], batch.weights, retain=True)
            if not sums[-1].isfinite().all():
                refuse_bad_gradient(objective, batch.numbers)
            sums += backward(losses, [live], batch.weights * seeded_signs(batch.numbers, (), losses))
        return sums

    return rows.sum(work, objective.footprint.pass_bytes(), stage="checking rows")


def take_survey(objective: Objective, slopes: bool) -> Survey:
    rows = objective.rows
    mean_loss, confidence, moments, *gradients = _sums(objective, slopes)
    rows.surveyed = True
    mean, square = (moments / len(rows)).unbind(1)
    spread = (square - mean.square()).clamp_min(1e-12 * square).max().sqrt()
    gradient, noise = gradients or (None, None)
    return Survey(gradient, noise, float(mean_loss), float(confidence) / len(rows), float(spread))


def _moments(flat: Tensor) -> Tensor:
    variance, mean = (
        x.double() for x in torch.var_mean(flat if flat.is_floating_point() else flat.double(), 1, correction=0)
    )
    return torch.stack([mean.sum(), (variance + mean.square()).sum()])


def refuse_bad_gradient(objective: Objective, numbers: Tensor) -> None:
    ones = objective.network.layout.matrices(torch.ones_like(objective.theta)[None])

    def work(part: Batch) -> None:
        sums = objective.row_gradients(part).dot(ones)
        part.refuse(~sums.isfinite(), "the loss has no finite gradient there, as for a square root at 0")

    for _ in objective.rows.map(work, objective.footprint.row_bytes(), numbers):
        pass
