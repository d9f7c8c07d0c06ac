"""A model at one set of weights, as every back end presents it: outputs, and each row's gradient in factored form."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from leaveout_server.model.footprint import Footprint
from leaveout_server.model.gradients import Gradients, Lookup, Outer
from leaveout_server.model.layout import Layer, Layout
from leaveout_server.passes.batches import Batch


class Trace(Protocol):
    """A batch that has been run, ready for any number of backward passes."""

    outputs: Tensor

    def gradients(self, cotangents: Tensor) -> Gradients:
        """For cotangents [rows, c, *outputs], the gradient of each one's product with its row's outputs."""

    def gradients_of(self, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Gradients]:
        """Each row's value of a function of the outputs, and its gradient."""

    def linear_inputs(self) -> list[Tensor]:
        """What each scored linear layer was first given, in the model's order: [rows, positions, width]."""

    def uses(self, cotangents: Tensor) -> Iterator[tuple[Layer, Outer | Lookup]]:
        """For one cotangent of each row, the gradient through each use of each fast layer."""


class Network(ABC):
    """`theta` holds the scored parameters as `layout` orders them. Outputs are differentiable in it, twice."""

    def __init__(
        self, layout: Layout, weights: Mapping[str, Tensor], used: Collection[object], is_linear: bool
    ) -> None:
        self.layout, self.is_linear = layout, is_linear  # whether the outputs are affine in `theta`
        self.used = [name for name in layout.shapes if name in used]
        self.theta = layout.flatten(weights)
        self._constants = {name: weights[name] for name in weights if name in used and name not in layout.shapes}
        self.weights = self._weights_at(self.theta)
        self._footprints: dict[tuple[torch.Size, ...], Footprint] = {}

    @abstractmethod
    def outputs(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def outputs_at(self, thetas: Tensor, batch: Batch) -> Tensor:
        """Every row's outputs under each of several weights: [weights, rows, ...]."""

    @abstractmethod
    def own_outputs_at(self, thetas: Tensor, batch: Batch) -> Tensor:
        """Each row's outputs under its own weights."""

    @abstractmethod
    def trace(self, batch: Batch) -> Trace:
        """Runs the batch so that per-row gradients can be taken."""

    @abstractmethod
    def count(self, row: Batch) -> tuple[int, int]:
        """The elements that one row's forward pass forms, and the multiplications in its layers."""

    def _weights_at(self, theta: Tensor) -> dict[str, Tensor]:
        return {**self._constants, **self.layout.unflatten(theta)}

    @property
    def bytes(self) -> int:
        return self.theta.nbytes + sum(constant.nbytes for constant in self._constants.values())

    def at(self, theta: Tensor) -> "Network":
        moved = copy.copy(self)
        moved.theta, moved.weights = theta, self._weights_at(theta)
        return moved

    def centred(self, centres: Mapping[str, Tensor]) -> "Network":
        """The same function, with its biases measured from `centres`."""
        if not centres:
            return self
        moved, theta = copy.copy(self), self.theta.clone()
        moved.layout = Layout(self.layout.layers, self.layout.shapes, centres)
        for layer, matrix in zip(self.layout.layers, self.layout.matrices(theta), strict=True):
            if layer.weight in centres:
                matrix[..., -1] += matrix @ centres[layer.weight]
        return moved.at(theta)

    def footprint(self, row: Batch) -> Footprint:
        """Measures a batch of one row, once for each shape."""
        shapes = tuple(x.shape for x in row.inputs)
        if shapes not in self._footprints:
            counts, trace = self.count(row), self.trace(row)
            gradients = trace.gradients(torch.ones_like(trace.outputs)[:, None])
            self._footprints[shapes] = Footprint(self.layout, row, trace.outputs, gradients, *counts)
        return self._footprints[shapes]
