"""Finds out what a loss function computes, by trying it on many varied rows."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout.export.functions import Function, targets_like
from leaveout.wire.columns import Column

_MOST_ROWS, _FEWEST_ROWS, _SPREAD_ROWS = 320, 4, 24
_ELEMENTS = 2**22  # of the outputs or targets that are looked at together

# The built-in losses of a batch, as the server computes them.
_BUILT_IN: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": lambda z, y: F.mse_loss(z, y.reshape(z.shape).to(z)),
    "binary_cross_entropy": lambda z, y: F.binary_cross_entropy_with_logits(z, y.reshape(z.shape).to(z)),
    "cross_entropy": lambda z, y: F.cross_entropy(z, y.to(z) if y.shape == z.shape else as_labels(z, y)),
    "poisson": lambda z, y: F.poisson_nll_loss(z, y.reshape(z.shape).to(z)),
}


def as_labels(logits: Tensor, targets: Tensor) -> Tensor:
    return targets.reshape(len(logits), *logits.shape[2:]).long()


def varied_rows(targets: Column, outputs: Tensor) -> list[int]:
    """Rows whose targets are unlike each other, the most unlike first. A gap in one row of many is among them."""
    size, marks = max(1, _ELEMENTS // max(1, math.prod(targets.shape[1:]))), []
    for start in range(0, len(targets), size):
        block = targets[start : start + size].astype(np.float64)
        flat = block.reshape(len(block), -1)
        low, high = flat.min(1, keepdims=True), flat.max(1, keepdims=True)
        counts = [test.sum(1) for test in (flat == 0, flat < 0, flat == low, flat == high)]
        marks.append(np.column_stack([*counts, low, high, flat.sum(1), flat[:, 0], flat[:, -1]]))
    table = np.concatenate(marks)
    extremes = np.stack([table.argmin(0), table.argmax(0)], 1).ravel()
    spread = np.linspace(0, len(table) - 1, _SPREAD_ROWS).astype(int)
    classes = np.unique(table[:, -1], return_index=True)[1] if targets.dtype.kind != "f" else spread
    rows = list(dict.fromkeys([*extremes.tolist(), *spread.tolist(), *classes.tolist()]))
    count = max(_FEWEST_ROWS, min(_MOST_ROWS, _ELEMENTS // outputs.numel()))
    return (rows * _FEWEST_ROWS)[: max(_FEWEST_ROWS, min(count, len(rows)))]


@dataclass(frozen=True)
class Probe:
    """Made-up outputs for some real targets."""

    outputs: Tensor
    targets: Tensor

    @classmethod
    def near(cls, outputs: Tensor, targets: np.ndarray) -> "Probe":
        """Random outputs between a real row's and 0, and so within any range that the loss needs."""
        made = outputs.detach() * (0.2 + 0.8 * _uniform(len(targets), outputs)).to(outputs)
        return cls(made, targets_like(targets, made))

    @classmethod
    def wide(cls, outputs: Tensor, targets: np.ndarray, reach: float) -> "Probe":
        made = (reach * (2 * _uniform(len(targets), outputs) - 1)).to(outputs)
        return cls(made, targets_like(targets, made))

    def __len__(self) -> int:
        return len(self.outputs)

    def __getitem__(self, rows: slice | list[int]) -> "Probe":
        return Probe(self.outputs[rows], self.targets[rows])

    def twice(self) -> "Probe":
        return self[[*range(len(self))] * 2]

    def result(self, loss: Function) -> Tensor | None:
        """The loss of these rows as one batch, or None if it fails on them."""
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return loss(self.outputs.clone(), self.targets.clone()).double()
        return None

    def together(self, loss: Function) -> float:
        result = self.result(loss)
        return math.nan if result is None else float(result.detach().sum())

    def alone(self, loss: Function) -> np.ndarray:
        return np.array([self[row : row + 1].together(loss) for row in range(len(self))])

    def batches(self) -> Iterator[list[int]]:
        """All rows, and pairs, in which one odd row shows most."""
        yield list(range(len(self)))
        yield from ([row, row + 1] for row in range(min(len(self) - 1, 2 * _SPREAD_ROWS)))

    def agree(self, found: float | np.ndarray, expected: float | np.ndarray, size: float = 0) -> bool:
        """Whether they are equal, up to the rounding of terms of that `size`."""
        slack = 30 * max(torch.finfo(self.outputs.dtype).eps, torch.finfo(torch.float32).eps)
        return np.allclose(found, expected, slack, slack * size, equal_nan=True)


def _uniform(count: int, outputs: Tensor) -> Tensor:
    return torch.rand(count, *outputs.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")


def equal_built_in(loss: Function, outputs: Tensor, targets: np.ndarray) -> str | None:
    """The built-in loss that has the same value on every row alone, however the function spells it."""
    for name, reference in _BUILT_IN.items():
        # A loss such as Huber's is the squared error until the errors are large.
        reaches = (1, 1e3 * (1 + float(np.abs(targets.astype(np.float64)).max()))) if name == "mse" else (4,)
        if all(_same_alone(Probe.wide(outputs, targets, reach), loss, reference) for reach in reaches):
            return name
    return None


def _same_alone(probe: Probe, loss: Function, reference: Function) -> bool:
    first = probe[:1].result(loss)
    if first is not None and first.requires_grad:  # it uses parameters too
        return False
    if not probe.agree(probe[:1].alone(loss), probe[:1].alone(reference), 1):
        return False
    expected = probe.alone(reference)
    return bool(np.isfinite(expected).any()) and probe.agree(probe.alone(loss), expected, 1)


def reduction_of(loss: Function, probe: Probe) -> str | None:
    """How a batch's loss comes from those of its rows alone: by their "mean" or "sum", or by neither."""
    alone = probe.alone(loss)
    batches = [(rows, probe[rows].result(loss)) for rows in probe.batches()]
    tried = [(alone[rows], result) for rows, result in batches if result is not None]
    size = float(np.abs(alone[np.isfinite(alone)]).mean()) if np.isfinite(alone).any() else 0
    # A function may also be written for one row only, and then fail on a batch or look at its first row.
    for name, reduce in (("mean", np.mean), ("mean", lambda own: own[0]), ("sum", np.sum)):
        if all(probe.agree(float(result.detach().sum()), reduce(own), size) for own, result in tried):
            # One value for each row leaves the reduction to the training loop, where it is usually a mean.
            return "mean" if any(result.numel() > 1 for _, result in tried) else name
    return None
