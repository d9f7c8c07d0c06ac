"""Losses and measures: functions of one row's outputs and targets."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leaveout.errors import InvalidArgument, first_line, listing
from leaveout.export.exported import Exported
from leaveout.export.serialise import serialise
from leaveout.export.tracing import differ, gradients, plain_torch, runner, trace
from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.graph_pb2 import Graph

_BUILT_IN = {name.removeprefix("LOSS_NAME_").lower(): value for name, value in pb.LossName.items() if value}
_BLOCK_ELEMENTS = 2**22

Function = Callable[..., Any]


class _Applied(nn.Module):
    def __init__(self, function: Function, dtype: torch.dtype) -> None:
        super().__init__()
        self.function = copy.deepcopy(function).to("cpu", dtype) if isinstance(function, nn.Module) else function

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.function(outputs, targets)


def _like(targets: np.ndarray, outputs: Tensor) -> Tensor:
    tensor = torch.from_numpy(targets.copy())
    return tensor.to(outputs.dtype) if tensor.is_floating_point() else tensor


def _export(
    exported: Exported,
    function: Function,
    what: str,
    outputs: Tensor,
    varying: Sequence[int],
    model: Sequence[Tensor],
) -> Graph:
    """`outputs` is the first row's, and `varying` names its axes that follow the row's length."""
    if not callable(function) or isinstance(function, type):
        raise InvalidArgument(
            f"{what} must be a function of (outputs, targets) or a module's instance, not {function!r}"
        )
    known = exported.rows.targets
    applied = _Applied(function, outputs.dtype)
    targets = torch.zeros(1) if known is None else _like(known[:1], outputs)
    live = outputs.detach().requires_grad_()
    try:
        expected = applied(live, targets)
    except Exception as error:
        raise InvalidArgument(
            f"{what} fails on one row's outputs {list(outputs.shape)} and {targets.dtype} targets "
            f"{list(targets.shape)}: {first_line(error)}"
        ) from error
    if not isinstance(expected, Tensor) or not expected.requires_grad:
        raise InvalidArgument(f"{what} must return a tensor that has a gradient in the outputs")
    slope, *direct = gradients(expected, [live, *model])
    if any(part.any() for part in direct):
        raise InvalidArgument(f"{what} uses the model's parameters directly; leave the penalty out, and pass it as l2")

    lengths = {outputs.shape[axis] for axis in varying}
    dynamic = [
        dict.fromkeys(varying, torch.export.Dim.AUTO),
        {axis: torch.export.Dim.AUTO for axis in range(1, targets.ndim) if targets.shape[axis] in lengths},
    ]
    program = trace(applied, [outputs.detach(), targets], dynamic, what)
    found = runner(program)(live, targets)
    if differ(found, expected) or differ(gradients(found, [live])[0], slope):
        raise InvalidArgument(f"{what} changes when it is exported; avoid randomness and custom autograd functions")
    if varying:
        _pin_lengths_unless_free(exported, program, varying)
    return serialise(program, {}, what, exported.weights)


def _pin_lengths_unless_free(exported: Exported, program: torch.export.ExportedProgram, varying: Sequence[int]) -> None:
    """A function that was traced for one length, or that branches on it, holds the model to that length."""
    shape = [node for node in program.graph.nodes if node.op == "placeholder"][-2].meta["val"].shape
    ranges = [
        program.range_constraints.get(getattr(getattr(shape[axis], "node", None), "expr", None)) for axis in varying
    ]
    if any(span is None or span.lower > 3 or span.upper < 2**31 for span in ranges):
        for spec in exported.spec.inputs:
            if spec.HasField("length"):
                spec.length.minimum = spec.length.maximum = exported.rows.inputs[spec.name].shape[1]


def add_measures(
    exported: Exported,
    measures: Mapping[str, Function],
    outputs: Tensor | np.ndarray,
    varying: Sequence[int] = (),
    model: Sequence[Tensor] = (),
) -> None:
    with plain_torch():
        for name, function in sorted(measures.items()):
            graph = _export(exported, function, f"the measure {name!r}", torch.as_tensor(outputs), varying, model)
            exported.spec.measures[name].CopyFrom(graph)


def add_loss(
    exported: Exported,
    loss: str | Function | None,
    outputs: Tensor,
    varying: Sequence[int],
    model: Sequence[Tensor],
) -> None:
    if loss is None or (isinstance(loss, str) and loss not in _BUILT_IN):
        raise InvalidArgument(f"a module needs `loss`: one of {listing(_BUILT_IN)}, or a function; not {loss!r}")
    if exported.rows.targets is None and loss not in ("causal_lm", "seq2seq_lm"):
        raise InvalidArgument("training rows need targets; pass (inputs, targets)")
    targets = exported.rows.targets
    if loss == "cross_entropy" and outputs.ndim == 3 and list(varying) == [1]:
        loss = _token_cross_entropy
    name = loss if isinstance(loss, str) else _built_in_equal(loss, outputs, targets)
    if name:
        exported.spec.loss.name = _BUILT_IN[name]
    elif not isinstance(loss, str):
        exported.spec.loss.graph.CopyFrom(_export(exported, loss, "the loss", outputs, varying, model))
    if name == loss == "cross_entropy" and targets is not None and targets.shape[1:] == outputs.shape[2:] != ():
        loss = _labels_cross_entropy
    if isinstance(loss, str) or targets is None:
        return
    applied = _Applied(loss, outputs.dtype)
    if (by_class := _cancelled_weights(applied, outputs, targets)) is not None:
        exported.row_weights = by_class * (1 if exported.row_weights is None else exported.row_weights)
    elif not name and not _adds_up(applied, outputs.detach(), targets):
        warnings.warn(
            "the loss of a batch is neither the sum nor the mean of its rows' losses, so applying it to one row at "
            "a time describes another objective than training had; for RMSE, pass 'mse', which has the same optimum",
            stacklevel=5,
        )


def _labels_cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(outputs, targets.long())


def _token_cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """For logits whose first axis follows the row's length, and so cannot be the classes."""
    return F.cross_entropy(outputs.mT, targets)


def _together_and_alone(loss: _Applied, outputs: Tensor, targets: np.ndarray) -> tuple[Tensor, Tensor]:
    """The loss of a batch of two unlike rows, and of each on its own."""
    pair, labels = torch.cat([outputs, outputs / 2]), _like(targets, outputs)
    return loss(pair, labels).sum(), torch.stack([loss(pair[row, None], labels[row, None]).sum() for row in (0, 1)])


def _adds_up(loss: _Applied, outputs: Tensor, targets: np.ndarray) -> bool:
    other = int((targets[:1000] != targets[0]).reshape(len(targets[:1000]), -1).any(1).argmax())
    try:
        together, alone = _together_and_alone(loss, outputs, targets[[0, other]])
    except Exception:
        return True  # written for one row only
    return not all(differ(together, expected) for expected in (alone.mean(), alone.sum(), alone[0]))


def _built_in_equal(loss: Any, outputs: Tensor, targets: Any) -> str | None:
    """The server knows more about a built-in loss, and is quicker with it."""
    mean = getattr(loss, "reduction", "mean") == "mean"
    plain = getattr(loss, "weight", None) is None and getattr(loss, "pos_weight", None) is None
    if type(loss) is nn.CrossEntropyLoss or loss is F.cross_entropy:
        standard = getattr(loss, "ignore_index", -100) == -100 and not getattr(loss, "label_smoothing", 0)
        one_label = outputs.ndim == 2 and targets.dtype.kind == "i"
        return "cross_entropy" if standard and ((plain and mean) or (one_label and (plain or mean))) else None
    if type(loss) is nn.MSELoss or loss is F.mse_loss:
        return "mse" if mean else None
    if type(loss) is nn.BCEWithLogitsLoss or loss is F.binary_cross_entropy_with_logits:
        return "binary_cross_entropy" if mean and plain else None
    return None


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


def _cancelled_weights(loss: _Applied, outputs: Tensor, targets: Any) -> np.ndarray | None:
    """Class weights and label counts cancel in the mean over one row, so they become row weights with mean 1."""
    parts, size = [], max(1, _BLOCK_ELEMENTS // outputs.numel())
    outputs = outputs.detach()
    for start in range(0, len(targets), size):
        block = _like(targets[start : start + size], outputs)
        with _ClassWeights() as watcher:
            loss(outputs, block[:1])
            if watcher.found is None:
                return None
            loss(outputs.expand(len(block), *outputs.shape[1:]).contiguous(), block)
        if watcher.found.numel() % len(block):
            return None  # written for one row only
        parts.append(watcher.found.reshape(len(block), -1).sum(1).double().numpy())
    weights = np.concatenate(parts)
    if weights.min() == weights.max():
        return None

    unlike = [int(weights.argmax()), int(np.where(weights > 0, weights, np.inf).argmin())]
    with _ClassWeights():
        together, alone = _together_and_alone(loss, outputs, targets[unlike])
    if differ(together, alone @ torch.from_numpy(weights[unlike] / weights[unlike].sum()).to(alone)):
        raise InvalidArgument(
            "the loss mixes class-weighted and other terms, so it is no weighted mean over rows; "
            "use reduction='none' and apply the weights yourself"
        )
    return weights / weights.mean()
