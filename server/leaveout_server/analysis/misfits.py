"""How badly each row's targets fit, for a model that does not choose one class for a row."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout_server.analysis.engine import Engine
from leaveout_server.analysis.held_out import hold_out, is_accurate
from leaveout_server.analysis.neighbours import FLOOR, held_out_evidence
from leaveout_server.model import losses
from leaveout_server.model.tasks import SeveralLabels
from leaveout_server.passes.batches import Batch

_FEW_TARGETS = 64
_WRONG_SHARE = 0.2  # of a bad row's targets


def _is_few(engine: Engine) -> bool:
    """Whether each output has a target of its own, and all of them can be held."""
    first, size = engine.fit.objective.rows.first, engine.fit.objective.footprint.outputs
    return first.targets is not None and first.targets.numel() == size <= _FEW_TARGETS


def is_by_target(engine: Engine) -> bool:
    """Whether the loss is a likelihood of each target, so that one wrong target can stand out among many."""
    objective = engine.fit.objective
    if objective.loss.plain.quadratic:
        return _is_few(engine) and objective.footprint.outputs > 1
    return objective.loss.plain.on_log_scale


def _surprise(deviances: Tensor) -> Tensor:
    """The log of how much likelier a row is if some of its targets are arbitrary. Small deviances count for less."""
    flat = deviances.reshape(len(deviances), -1).double()
    return (F.softplus(flat + math.log(_WRONG_SHARE / (1 - _WRONG_SHARE))) + math.log1p(-_WRONG_SHARE)).sum(1)


def misfits(engine: Engine) -> dict[str, Tensor]:
    objective = engine.fit.objective
    loss, few, by_target = objective.loss.plain, _is_few(engine), is_by_target(engine)

    def work(batch: Batch) -> list[Tensor]:
        outputs = objective.network.outputs(batch)
        if few:
            return [loss.values(outputs, batch), outputs, losses.targets_of(batch)]
        if not by_target:
            return [loss.values(outputs, batch)]
        targets = losses.targets_of(batch)
        labelled = (targets.reshape(len(batch), -1) != losses.IGNORED).any(1)
        return [torch.where(labelled, _surprise(loss.deviances(outputs, targets)), -torch.inf)]

    # Whole rows, as the shape of the outputs may depend on their padding.
    parts = objective.rows.map(work, objective.footprint.pass_bytes(), stage="predicting")
    scores, *rest = map(torch.cat, zip(*parts, strict=True))
    scores = torch.where(scores.isnan(), -torch.inf, scores)  # as for a masked mean, on a row that is all gaps
    trusted = is_accurate(engine)  # or else the plain outputs rank better
    if not few:
        if trusted and not by_target:
            hold_out(engine, scores, None)
        return {"scores": scores}

    outputs, targets = rest
    if isinstance(engine.task, SeveralLabels):
        predicted = outputs = outputs.flatten(1)
        if evidence := held_out_evidence(objective, targets.flatten(1).to(outputs)):
            outputs = sum(evidence, (outputs.sigmoid() + FLOOR).log() - ((-outputs).sigmoid() + FLOOR).log())
            predicted = outputs / 2  # the opinions overlap, so their sum is too sure
    else:
        predicted = outputs if trusted else outputs.clone()
        if objective.plan.hold_out_suspects:
            hold_out(engine, scores if trusted else None, predicted)
    shape = (-1,) if targets[0].numel() == 1 else targets.shape
    return {
        "scores": _surprise(loss.deviances(outputs, targets)) if by_target else scores,
        "targets": targets.reshape(shape),
        "suggested": loss.prediction(predicted).reshape(shape),
    }
