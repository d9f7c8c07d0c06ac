"""Products with the mean loss's Gauss-Newton matrix and Hessian, each by one pass over the rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from leaveout_server.curvature.objective import Objective
from leaveout_server.curvature.sharing import summed
from leaveout_server.model.autograd import backward, by_row
from leaveout_server.passes.batches import Batch
from leaveout_server.passes.removed import kept


def gauss_newton_product(objective: Objective, directions: Tensor, removed: Tensor | None = None) -> Tensor:
    """The mean loss's Gauss-Newton matrix, without the penalty, times each of [q, parameters]."""
    return _gauss_newton_product(objective, directions, removed)[0]


@summed
def _gauss_newton_product(objective: Objective, directions: Tensor, removed: Tensor | None) -> list[Tensor]:
    def work(batch: Batch) -> list[Tensor]:
        live = objective.theta.detach().requires_grad_()
        outputs = objective.network.at(live).outputs(batch)
        # Backward of backward gives the forward product for every operator, and leaves forward mode,
        # whose state is shared by the whole process, alone.
        probe = torch.zeros_like(outputs, requires_grad=True)
        pulled = backward(outputs, [live], probe, again=True)[0]
        curvature = objective.loss.curvature(outputs, batch)

        def multiply(direction: Tensor, weights: Tensor) -> Tensor:
            change = backward(pulled, [probe], direction, retain=True)[0]
            return backward(outputs, [live], curvature(change) * by_row(weights, outputs), retain=True)[0]

        weights = batch.weights if removed is None else batch.weights * kept(removed, batch.numbers).to(batch.weights)
        return [_for_each(multiply, directions, weights.expand(len(directions), -1))]

    return objective.rows.sum(work, objective.footprint.pass_bytes(2 + len(directions)))


def hessian_product(objective: Objective, directions: Tensor) -> Tensor:
    """The mean loss's Hessian, without the penalty, times each of [q, parameters]."""
    product = _hessian_product(objective, directions)[0]
    return product + objective.coupling.hessian_product(directions) if objective.coupling else product


@summed
def _hessian_product(objective: Objective, directions: Tensor) -> list[Tensor]:
    def work(batch: Batch) -> list[Tensor]:
        live = objective.theta.detach().requires_grad_()
        losses = objective.loss.values(objective.network.at(live).outputs(batch), batch)
        gradient = backward(losses, [live], batch.weights, again=True)[0]
        return [_for_each(lambda direction: backward(gradient, [live], direction, retain=True)[0], directions)]

    return objective.rows.sum(work, objective.footprint.pass_bytes(2 + len(directions)))


def _for_each(function: Callable[..., Tensor], *stacks: Tensor) -> Tensor:
    return function(*(x[0] for x in stacks))[None] if len(stacks[0]) == 1 else torch.vmap(function)(*stacks)
