"""Groups the scored parameters into layers, and lays them out in one flat vector.

A layer is a stack of matrices [groups, outputs, inputs], with its bias as the last column.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from leaveout_server.model.gradients import Gradients, Whole


@dataclass(frozen=True)
class Layer:
    weight: str
    bias: str | None
    groups: int
    outputs: int
    inputs: int
    fast: bool  # its per-row gradient is a sum of input times output gradient
    transposed: bool = False  # the weight is stored as [inputs, outputs]
    looked_up: bool = False  # the weight is an embedding table, whose entries are the outputs

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.groups, self.outputs, self.inputs

    @property
    def size(self) -> int:
        return self.groups * self.outputs * self.inputs


class Layout:
    """Maps parameters to one flat vector and back. A layer in `centres` has its bias for inputs less that vector."""

    def __init__(
        self, layers: Sequence[Layer], shapes: Mapping[str, torch.Size], centres: Mapping[str, Tensor] | None = None
    ) -> None:
        self.layers, self.shapes, self.centres = layers, shapes, centres or {}
        self._sizes = [layer.size for layer in layers]
        self.size = sum(self._sizes)

    def matrices(self, flat: Tensor) -> list[Tensor]:
        """Views of [..., size] as each layer's [..., groups, outputs, inputs]."""
        pieces = flat.split(self._sizes, -1)
        return [piece.unflatten(-1, layer.shape) for piece, layer in zip(pieces, self.layers, strict=True)]

    def join(self, matrices: Sequence[Tensor]) -> Tensor:
        pieces = [matrix.flatten(-3) for matrix in matrices]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter in its own shape, after any leading axes of `flat`."""
        leading, named = flat.shape[:-1], {}
        for layer, matrix in zip(self.layers, self.matrices(flat), strict=True):
            if layer.bias:
                matrix, bias = matrix.split([layer.inputs - 1, 1], -1)
                if layer.weight in self.centres:
                    bias = bias - matrix @ self.centres[layer.weight][:-1, None]
                named[layer.bias] = bias.reshape(leading + self.shapes[layer.bias])
            weight = matrix.mT if layer.transposed else matrix
            named[layer.weight] = weight.reshape(leading + self.shapes[layer.weight])
        return {name: named[name] for name in self.shapes}

    def flatten(self, named: Mapping[str, Tensor]) -> Tensor:
        matrices = []
        for layer in self.layers:
            weight = named[layer.weight].mT if layer.transposed else named[layer.weight]
            columns = [weight, *([named[layer.bias]] if layer.bias else [])]
            matrices.append(torch.cat([part.reshape(layer.groups, layer.outputs, -1) for part in columns], -1))
        return self.join(matrices)

    def spread(self, values: Mapping[str, float], like: Tensor) -> Tensor:
        """A flat vector that holds each named parameter's value in all its elements, and 0 elsewhere."""
        return self.flatten(
            {name: like.new_full((), values.get(name, 0.0)).expand(shape) for name, shape in self.shapes.items()}
        )


def as_gradients(layout: Layout, flat: Tensor) -> Gradients:
    """Wraps [rows, parameters]."""
    return Gradients([Whole(matrix[:, None]) for matrix in layout.matrices(flat)])
