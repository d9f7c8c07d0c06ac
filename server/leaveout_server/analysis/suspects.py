"""Training rows whose labels the other rows do not bear out."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from leaveout.wire.errors import FailedPrecondition
from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.held_out import hold_out, is_accurate, loss_changes
from leaveout_server.analysis.influence import to_host
from leaveout_server.analysis.misfits import is_by_target, misfits
from leaveout_server.analysis.neighbours import FLOOR, held_out_guesses
from leaveout_server.model.losses import targets_of
from leaveout_server.passes.batches import Batch

_MODEL_WEIGHTS = (1, 2, 4, 8, 100)
_WRONG_LABELS = 0.01  # a floor under the likelihood, so that the wrong labels do not choose the weight


@dataclass(frozen=True)
class Suspects:
    measure: str
    rows: np.ndarray
    scores: np.ndarray
    targets: np.ndarray | None
    suggested: np.ndarray | None


def find_suspects(engine: Engine, count: int) -> Suspects:
    known, measure = engine.remembered, engine.task.suspicion
    rank = {"doubt": _doubts, "loss": misfits, "loss_change": lambda _: {"scores": loss_changes(engine)}}[measure]
    measure = "surprise" if measure == "loss" and is_by_target(engine) else measure
    if "suspects/scores" not in known:
        known |= {f"suspects/{name}": values.cpu() for name, values in rank(engine).items()}
    rows = known["suspects/scores"].argsort(descending=True, stable=True)[:count]
    rows = rows[known["suspects/scores"][rows] > -torch.inf]  # a row without a label cannot have a wrong one
    scores, targets, suggested = (known.get(f"suspects/{name}") for name in ("scores", "targets", "suggested"))
    assert scores is not None
    labels = (None if values is None else to_host(values[rows]) for values in (targets, suggested))
    return Suspects(measure, to_host(rows), to_host(scores[rows]), *labels)


def _log_chances(outputs: Tensor) -> Tensor:
    logits = outputs.flatten(1) if outputs.ndim > 1 else outputs[:, None]
    return (torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits).log_softmax(1)


def _doubts(engine: Engine) -> dict[str, Tensor]:
    objective, classes = engine.fit.objective, engine.task.classes

    def work(batch: Batch) -> list[Tensor]:
        targets = targets_of(batch).reshape(len(batch), -1)
        labels = targets.argmax(1) if targets.shape[1] > 1 else targets[:, 0].round().long()
        return [labels, objective.network.outputs(batch)]

    labels, outputs = objective.rows.collect(work, objective.footprint.pass_bytes(), stage="predicting")
    if objective.plan.hold_out_suspects:
        hold_out(engine, None, outputs)
    own = _log_chances(outputs)
    if not (labels >= 0).any():
        raise FailedPrecondition("no training row has a label, so none can be wrong")
    labelled, given = labels >= 0, labels.clamp(0, classes - 1)[:, None]
    guesses = torch.stack([own.exp().float(), *held_out_guesses(objective, given[:, 0], labelled, classes)])
    logs = (guesses.double() + FLOOR * min(1, 10 / classes)).log()
    # Their geometric mean. A model whose opinion is really held out gets the weight that predicts the labels best.
    weights = _MODEL_WEIGHTS if is_accurate(engine) else (1,)
    means = (((weight * logs[0] + logs[1:].sum(0)) / (weight + len(logs) - 1)).softmax(1) for weight in weights)
    chances = max(means, key=lambda mean: float((mean.gather(1, given)[labelled] + _WRONG_LABELS).log().sum()))
    doubts = torch.where(labelled, 1 - chances.gather(1, given)[:, 0], -torch.inf)
    return {"scores": doubts, "targets": given[:, 0], "suggested": chances.scatter(1, given, -1).argmax(1)}
