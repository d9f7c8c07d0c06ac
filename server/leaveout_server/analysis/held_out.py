"""Every training row's loss and outputs had it been left out, as exactly as a ranking needs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.leave_one_out import leave_one_out
from leaveout_server.analysis.removal import Method
from leaveout_server.analysis.row_effects import RowEffects
from leaveout_server.curvature.ekfac import KroneckerInverse
from leaveout_server.passes.batches import Batch


def is_accurate(engine: Engine) -> bool:
    """Whether the estimates are close to real refits. A network's are noisy, and keep some of what it memorised."""
    return engine.fit.inverse.exact and (engine.fit.at_optimum or engine.given.is_linear)


def _effects(engine: Engine) -> Iterator[RowEffects]:
    """Leaves out every row, without refits, which would change no row's rank by much."""
    rows = engine.fit.objective.rows
    for found in leave_one_out(engine, None, Method.NEWTON if engine.fit.inverse.exact else Method.AUTO):
        rows.scheduler.pause("leaving rows out", int(found.rows[-1]), len(rows))
        yield found


def hold_out(engine: Engine, losses: Tensor | None, outputs: Tensor | None) -> None:
    """Overwrites the rows' own losses and outputs, where they are given and the estimate is defined."""
    for found in _effects(engine):
        for table, values in ((losses, found.loo_losses), (outputs, found.loo_outputs)):
            if table is not None and values is not None:
                own = table[int(found.rows[0]) : int(found.rows[-1]) + 1]
                estimate = torch.from_numpy(values).to(own).reshape(own.shape)
                own.copy_(torch.where(estimate.isfinite(), estimate, own))


def loss_changes(engine: Engine) -> Tensor:
    """The rise in each row's own loss; to first order where more is not affordable."""
    objective, inverse = engine.fit.objective, engine.fit.inverse
    if objective.plan.hold_out_suspects:
        # Nothing else can speak for or against a row that alone decides a direction of the parameters.
        return torch.cat([torch.from_numpy(x.loo_losses - x.losses) for x in _effects(engine)]).nan_to_num(0, 0, 0)
    assert isinstance(inverse, KroneckerInverse)
    both = dict.fromkeys([objective.loss, objective.loss.plain])

    def work(batch: Batch) -> list[Tensor]:
        trace = objective.network.trace(batch)
        gradients = trace.gradients(torch.stack([loss.gradients(trace.outputs, batch) for loss in both], 1))
        return [inverse.products_with_first(inverse.rotate(gradients))[:, -1] * batch.weights]

    row_bytes = objective.footprint.dot_bytes(len(both), len(inverse.deflation))
    return objective.rows.collect(work, row_bytes, stage="leaving rows out")[0]
