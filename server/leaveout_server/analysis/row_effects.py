"""What the two ways of leaving out single rows share: their result, and refitting row by row."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.influence import marked, to_host
from leaveout_server.analysis.removal import Precondition, refit
from leaveout_server.passes.batches import Batch
from leaveout_server.solvers.lbfgs import HISTORY

MOST_OUTPUTS = 65536


@dataclass(frozen=True)
class RowEffects:
    """The results for a batch of rows, on the host. `methods` holds values of Method."""

    rows: np.ndarray
    losses: np.ndarray
    loo_losses: np.ndarray
    loo_outputs: np.ndarray | None
    leverages: np.ndarray
    methods: np.ndarray
    undefined: dict[int, str]


def row_effects(
    batch: Batch,
    losses: Tensor,
    loo_losses: Tensor,
    outputs: Tensor,
    leverages: Tensor,
    methods: Tensor,
    reasons: dict[str, Tensor],
) -> RowEffects:
    """Moves results to the host, with NaN for the rows that a reason applies to."""
    overflowed = ~(loo_losses + outputs.reshape(len(batch), -1).sum(1)).isfinite()
    rows, reasons = batch.numbers.numpy(), {"the estimate overflows; use the method 'refit'": overflowed, **reasons}
    undefined, (loo_losses, outputs) = marked(reasons, rows, loo_losses, outputs)
    kept_outputs = to_host(outputs) if outputs[0].numel() <= MOST_OUTPUTS else None
    return RowEffects(
        rows,
        to_host(losses),
        to_host(loo_losses),
        kept_outputs,
        to_host(leverages),
        to_host(methods),
        undefined,
    )


def refit_each(
    engine: Engine,
    batch: Batch,
    chosen: Tensor,
    outputs: Tensor,
    gradients: Tensor,
    precondition: Precondition,
    tolerance: float,
) -> tuple[Tensor, Tensor]:
    """Refits without each of a batch's rows at the positions `chosen`. Returns the steps, and which converged."""
    objective = engine.fit.objective
    losses = objective.loss.values(outputs, batch) * batch.weights

    def some(places: Tensor) -> tuple[Tensor, Tensor]:
        removed = batch.numbers[places.cpu(), None]
        return refit(
            engine,
            removed,
            losses[places],
            gradients[places],
            lambda x, which: precondition(x, places[which]),
            tolerance,
        )

    together = min(512, objective.rows.fitting((3 * HISTORY + 12) * objective.theta.nbytes))
    steps, reached = zip(*map(some, chosen.split(together)), strict=True)
    return torch.cat(steps), torch.cat(reached)
