"""Training rows whose labels the other rows do not bear out."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from leaveout.errors import FailedPrecondition
from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.influence import to_host
from leaveout_server.analysis.leave_one_out import leave_one_out
from leaveout_server.analysis.neighbours import held_out_guesses
from leaveout_server.analysis.removal import Method
from leaveout_server.graph.rows import Batch

_MOST_SUGGESTED_OUTPUTS = 64
_FLOOR = 0.003


@dataclass(frozen=True)
class Suspects:
    measure: str
    rows: np.ndarray
    scores: np.ndarray
    targets: np.ndarray | None
    suggested: np.ndarray | None


def find_suspects(engine: Engine, count: int) -> Suspects:
    known = engine.remembered
    if "suspects/scores" not in known:
        found = _doubts(engine) if engine.classes else _outliers(engine)
        known |= {f"suspects/{name}": values.cpu() for name, values in found.items()}
    rows = known["suspects/scores"].argsort(descending=True, stable=True)[:count]
    rows = rows[known["suspects/scores"][rows] > -torch.inf]  # a row without a label cannot have a wrong one
    scores, targets, suggested = (known.get(f"suspects/{name}") for name in ("scores", "targets", "suggested"))
    assert scores is not None
    labels = (None if values is None else to_host(values[rows]) for values in (targets, suggested))
    return Suspects("doubt" if engine.classes else "loss_change", to_host(rows), to_host(scores[rows]), *labels)


def _left_out(engine: Engine, keep_outputs: bool) -> tuple[Tensor, Tensor | None]:
    """Each row's rise in loss, and its outputs, had it been left out. Refits would change no row's rank by much."""
    rows, rises, outputs = engine.fit.objective.rows, [], []
    for found in leave_one_out(engine, None, Method.NEWTON if engine.fit.inverse.exact else Method.AUTO):
        rows.pacer.pause("leaving rows out", int(found.rows[-1]), len(rows))
        rises.append(torch.from_numpy(found.loo_losses - found.losses))
        if keep_outputs and found.loo_outputs is not None:
            outputs.append(torch.from_numpy(found.loo_outputs))
    return torch.cat(rises), torch.cat(outputs) if outputs else None


def _outliers(engine: Engine) -> dict[str, Tensor]:
    objective = engine.fit.objective
    rows, first = objective.rows, objective.rows.first
    size = objective.network.footprint(first).output_shape.numel()
    comparable = first.targets is not None and first.targets.numel() == size <= _MOST_SUGGESTED_OUTPUTS
    if engine.index.kind == "sketch" and not comparable:
        return {"scores": engine.index.self_influence() * len(rows)}
    rises, outputs = _left_out(engine, comparable)
    # Nothing else can speak for or against a row that alone decides a direction of the parameters.
    found = {"scores": rises.nan_to_num(0, 0, 0)}
    if outputs is not None:
        (targets,) = rows.collect(lambda batch: [_targets(batch)], objective.pass_bytes())
        predicted = objective.loss.plain.prediction(outputs.reshape(targets.shape))
        shape = (-1,) if size == 1 else targets.shape
        found |= {
            "targets": targets.reshape(shape),
            "suggested": torch.where(predicted.isfinite(), predicted, targets.cpu()).reshape(shape),
        }
    return found


def _targets(batch: Batch) -> Tensor:
    assert batch.targets is not None
    return batch.targets


def _log_chances(outputs: Tensor) -> Tensor:
    logits = outputs.flatten(1) if outputs.ndim > 1 else outputs[:, None]
    return (torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits).log_softmax(1)


def _doubts(engine: Engine) -> dict[str, Tensor]:
    objective, classes = engine.fit.objective, engine.classes

    def work(batch: Batch) -> list[Tensor]:
        targets = _targets(batch).reshape(len(batch), -1)
        labels = targets.argmax(1) if targets.shape[1] > 1 else targets[:, 0].round().long()
        return [labels, _log_chances(objective.network.outputs(batch))]

    labels, own = objective.rows.collect(work, objective.pass_bytes(), stage="predicting")
    # For a model that needs a sketch, leaving each row out would take longer than its build did.
    outputs = None if engine.index.kind == "sketch" else _left_out(engine, True)[1]
    if outputs is not None:
        left_out = _log_chances(outputs.to(own))
        own = torch.where(left_out.isfinite().all(1, keepdim=True), left_out, own)
    if not (labels >= 0).any():
        raise FailedPrecondition("no training row has a label, so none can be wrong")
    labelled, given = labels >= 0, labels.clamp(0, classes - 1)[:, None]
    guesses = torch.stack([own.exp().float(), *held_out_guesses(objective, given[:, 0], labelled, classes)])
    # Their geometric mean. The floor keeps any one of them from ruling a class out alone.
    chances = (guesses.double() + _FLOOR * min(1, 10 / classes)).log().mean(0).softmax(1)
    doubts = torch.where(labelled, 1 - chances.gather(1, given)[:, 0], -torch.inf)
    return {"scores": doubts, "targets": given[:, 0], "suggested": chances.scatter(1, given, -1).argmax(1)}
