"""The training loss: a built-in one where it is, and the row weights that its mean over a batch implies."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leaveout.columns import Column
from leaveout.errors import InvalidArgument, listing
from leaveout.export.exported import Exported
from leaveout.export.functions import Applied, Function, export_function, targets_like
from leaveout.export.tracing import differ
from leaveout.v1 import model_service_pb2 as pb

_BUILT_IN = {name.removeprefix("LOSS_NAME_").lower(): value for name, value in pb.LossName.items() if value}
_BLOCK_ELEMENTS = 2**22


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
        exported.spec.loss.graph.CopyFrom(export_function(exported, loss, "the loss", outputs, varying, model))
    if name == loss == "cross_entropy" and targets is not None and targets.shape[1:] == outputs.shape[2:] != ():
        loss = _labels_cross_entropy
    if isinstance(loss, str) or targets is None:
        return
    applied = Applied(loss, outputs.dtype)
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


def _together_and_alone(loss: Applied, outputs: Tensor, targets: np.ndarray) -> tuple[Tensor, Tensor]:
    """The loss of a batch of two unlike rows, and of each on its own."""
    pair, labels = torch.cat([outputs, outputs / 2]), targets_like(targets, outputs)
    return loss(pair, labels).sum(), torch.stack([loss(pair[row, None], labels[row, None]).sum() for row in (0, 1)])


def _adds_up(loss: Applied, outputs: Tensor, targets: Column) -> bool:
    other = int((targets[:1000] != targets[:1]).reshape(len(targets[:1000]), -1).any(1).argmax())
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


def _cancelled_weights(loss: Applied, outputs: Tensor, targets: Any) -> np.ndarray | None:
    """Class weights and label counts cancel in the mean over one row, so they become row weights with mean 1."""
    parts, size = [], max(1, _BLOCK_ELEMENTS // outputs.numel())
    outputs = outputs.detach()
    for start in range(0, len(targets), size):
        block = targets_like(targets[start : start + size], outputs)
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
