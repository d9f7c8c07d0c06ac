"""The training loss: which one it is, and how the loss of a batch comes from its rows."""

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from leaveout.export.exported import Exported
from leaveout.export.functions import Applied, Function, export_function, targets_like
from leaveout.export.links import find_link, refuse_second_link
from leaveout.export.probes import Probe, as_labels, equal_built_in, reduction_of, varied_rows
from leaveout.export.serialise import serialise
from leaveout.export.sums import SplitLoss, split_into_sums
from leaveout.export.tracing import trace
from leaveout.v1 import model_service_pb2 as pb
from leaveout.wire.columns import Column
from leaveout.wire.errors import InvalidArgument, listing
from leaveout.wire.tasks import token_task

_NAMES = {name.removeprefix("LOSS_NAME_").lower(): value for name, value in pb.LossName.items() if value}
_BLOCK_ELEMENTS = 2**22


def add_loss(exported: Exported, loss: str | Function | None) -> None:
    if loss is None or isinstance(loss, type) or not (loss in _NAMES if isinstance(loss, str) else callable(loss)):
        raise InvalidArgument(
            f"a module needs `loss`: one of {listing(_NAMES)}, a function, or a loss module's instance; not {loss!r}"
        )
    spec, targets, outputs = exported.spec, exported.rows.targets, exported.outputs
    if targets is None and not token_task(loss).generative:
        raise InvalidArgument("training rows need targets; pass (inputs, targets)")
    if not isinstance(loss, str):
        _add_function(exported, loss)
        return
    refuse_second_link(spec.graph, loss)
    if loss == "cross_entropy" and outputs.ndim == 3 and list(exported.varying) == [1]:
        _add_function(exported, _token_cross_entropy)
        return
    spec.loss.name = _NAMES[loss]
    if loss == "cross_entropy" and targets is not None:
        if (link := find_link(spec.graph)) and link.name == "log_softmax":  # which the loss would only repeat
            spec.link.CopyFrom(link.split_off())
        if targets.shape[1:] == outputs.shape[2:] != ():
            _weigh_rows(exported, _label_weights(lambda z, y: F.cross_entropy(z, y.long()), outputs, targets))


def _token_cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy with the classes last, for logits whose first axis follows the row's length."""
    return F.cross_entropy(outputs.mT, targets)


def _readings(loss: Function, outputs: Tensor, targets: np.ndarray) -> Iterator[Function]:
    """The loss as it is, and then with the targets in the shape and type that a training loop would give them."""
    yield loss
    if Probe.near(outputs, targets[:1]).result(loss) is None:  # squeeze() takes the rows' axis from a batch of one
        yield lambda z, y: loss(z, y) if len(z) > 1 else loss(torch.cat([z, z]), torch.cat([y, y]))
    if targets[0].size == outputs.numel():
        yield lambda z, y: loss(z, y.reshape(z.shape).to(z.dtype))
    elif outputs.ndim > 1 and targets[0].size * outputs.shape[1] == outputs.numel():
        yield lambda z, y: loss(z, as_labels(z, y))


def _add_function(exported: Exported, function: Function) -> None:
    spec, targets, outputs = exported.spec, exported.rows.targets, exported.outputs
    assert targets is not None
    varied = varied_rows(targets, outputs)
    some = targets[varied]
    # Half precision would hide what the probes look for, but the function may hold tensors that insist on it.
    probed = outputs.detach().to(torch.promote_types(outputs.dtype, torch.float32))
    if Probe.near(probed, some)[:1].result(Applied(function, probed.dtype)) is None:
        probed = outputs.detach()
    readings = list(_readings(Applied(function, probed.dtype), probed, some))
    name = _built_in(exported, readings, probed, some)
    if name:
        spec.loss.name = _NAMES[name]
    else:
        spec.loss.graph.CopyFrom(export_function(exported, function, "the loss", outputs))

    probe = Probe.near(probed, some)
    readings = [loss for loss in readings if probe[:1].result(loss) is not None] or readings
    for loss in readings:
        weights = _label_weights(loss, probed, targets)
        if weights is not None and _is_weighted_mean(loss, probe, weights[varied]):
            _weigh_rows(exported, weights)
            if name == "cross_entropy" and outputs.ndim == 2:
                spec.class_weights.extend(_class_weights(weights / weights.mean(), targets, outputs.shape[1]))
            return
        if reduction := reduction_of(loss, probe):
            spec.loss.summed = reduction == "sum"
            return
    for loss in readings:
        if split := split_into_sums(loss, probe):
            if name:  # the name would promise a mean over rows
                spec.loss.graph.CopyFrom(export_function(exported, loss, "the loss", probed))
            spec.loss.summed = not probe.agree(probe.twice().together(loss), probe.together(loss), 1e3)
            _add_sums(exported, probe[:1], *split)
            return
    raise InvalidArgument(
        "the loss of a batch is no function of sums over its rows, so rows interact, as in a contrastive or ranking "
        "loss, and none has a gradient of its own; make each row a whole group, with its negatives or rivals, or "
        "write the loss with sum() and mean() over the rows"
    )


def _built_in(exported: Exported, readings: Sequence[Function], outputs: Tensor, targets: np.ndarray) -> str | None:
    """Names the equal built-in loss. The module's last sigmoid or softmax becomes a part of the loss, if it can."""

    def name_after(step: Function) -> str | None:
        names = (equal_built_in(lambda z, y, loss=loss: loss(step(z), y), outputs, targets) for loss in readings)
        return next(filter(None, names), None)

    link = find_link(exported.spec.graph)
    linked = name_after(link) if link else None
    name = linked or name_after(lambda z: z)
    if link and (linked or not name):
        exported.spec.link.CopyFrom(link.split_off())
    return name


def _add_sums(exported: Exported, row: Probe, split: SplitLoss, sums: Tensor, depth: int) -> None:
    value = Applied(lambda given: split(row.outputs, row.targets, given)[1], sums.dtype)
    exported.spec.loss.sums.CopyFrom(
        pb.Sums(
            terms=export_function(exported, lambda *given: split(*given)[0], "the loss's sums", row.outputs, sums),
            value=serialise(trace(value, [sums], [], "the loss"), {}, "the loss's value", exported.weights),
            count=sums.shape[1],
            depth=depth,
        )
    )


class _ClassWeights(TorchFunctionMode):
    """Notes what a mean-reduced loss divides by: the class weights of the labels that are not ignored."""

    found: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in (F.cross_entropy, F.nll_loss):
            call = inspect.signature(function).bind(*arguments, **keywords)
            call.apply_defaults()
            weight, labels = call.arguments["weight"], call.arguments["target"]
            if call.arguments["reduction"] == "mean" and not labels.is_floating_point():
                logits = call.arguments["input"]
                weight = logits.new_ones(logits.shape[min(1, logits.ndim - 1)]) if weight is None else weight
                known = (labels >= 0) & (labels < len(weight)) & (labels != call.arguments["ignore_index"])
                self.found = weight.detach()[labels * known] * known
                # The server names the row of a label that is out of range.
                call.arguments["target"] = torch.where(known, labels, call.arguments["ignore_index"])
                return function(*call.args, **call.kwargs)
        return function(*arguments, **keywords)


def _label_weights(loss: Function, outputs: Tensor, targets: Column) -> np.ndarray | None:
    """What each row adds to the divisor of a mean cross-entropy: class weights and label counts. None if all alike."""
    parts, size = [], max(1, _BLOCK_ELEMENTS // outputs.numel())
    for start in range(0, len(targets), size):
        block = targets_like(targets[start : start + size], outputs)
        with _ClassWeights() as watcher:
            Probe(outputs.detach(), block[:1]).result(loss)
            if watcher.found is None:
                return None
            Probe(outputs.detach().expand(len(block), *outputs.shape[1:]).contiguous(), block).result(loss)
        if watcher.found.numel() % len(block):
            return None  # written for one row only
        parts.append(watcher.found.reshape(len(block), -1).sum(1).double().numpy())
    weights = np.concatenate(parts)
    return None if weights.min() == weights.max() else weights


def _is_weighted_mean(loss: Function, probe: Probe, weights: np.ndarray) -> bool:
    with _ClassWeights():
        alone = np.where(weights > 0, probe.alone(loss), 0)
        batches = [rows for rows in probe.batches() if weights[rows].any()]
        means = [np.average(alone[rows], weights=weights[rows]) for rows in batches]
        return probe.agree(np.array([probe[rows].together(loss) for rows in batches]), np.array(means), 1)


def _weigh_rows(exported: Exported, weights: np.ndarray | None) -> None:
    """Turns label weights into row weights with mean 1, as they cancel in the mean over one row."""
    if weights is not None:
        exported.row_weights = weights / weights.mean() * (1 if exported.row_weights is None else exported.row_weights)


def _class_weights(weights: np.ndarray, targets: Column, classes: int) -> list[float]:
    by_label = dict(zip(targets[:].ravel().tolist(), weights.tolist(), strict=False))
    return [by_label.get(label, 1.0) for label in range(classes)] if math.prod(targets.shape[1:]) == 1 else []
