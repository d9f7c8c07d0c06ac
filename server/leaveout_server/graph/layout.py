"""Groups the scored parameters into layers, and lays them out in one flat vector.

A layer is a stack of matrices [groups, outputs, inputs], with its bias as the last column.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leaveout_server.graph import recurrent
from leaveout_server.graph.program import Program, Slot, Step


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


class _Use(NamedTuple):
    weight: Any
    bias: Any = None
    kind: str = "linear"
    groups: int = 1


def _uses(step: Step) -> Iterator[_Use]:
    """The products by a weight that a step hands to its Execution."""
    given: list[Any] = [*step.arguments, *[None] * 9]
    packet = step.operator.split(".")[1]
    if step.keywords:
        return
    if packet == "linear":
        yield _Use(given[1], given[2])
    elif packet in ("matmul", "mm"):
        yield _Use(given[1], None, "transposed")
    elif packet == "addmm":
        yield _Use(given[2], given[0], "transposed")
    elif packet in ("conv1d", "conv2d", "conv3d") and isinstance(given[6], int | None):
        yield _Use(given[1], given[2], "convolution", given[6] or 1)
    elif packet in ("embedding", "embedding_bag"):
        yield _Use(given[0], None, "lookup")
    elif step.operator in recurrent.CELLS:
        yield from (_Use(given[2], given[4]), _Use(given[3], given[5]))
    elif step.operator in recurrent.SEQUENCES:
        for products in recurrent.products(given[2], given[3], given[4] * (1 + given[7])):
            yield from (_Use(*product) for product in products)


def _fast_layer(name: str, shape: torch.Size, uses: list[_Use]) -> Layer | None:
    kinds = {use.kind for use in uses}
    if kinds == {"convolution"} and len({use.groups for use in uses}) == 1 and len(shape) > 2:
        groups = uses[0].groups
        return Layer(name, None, groups, shape[0] // groups, math.prod(shape[1:]), True)
    if len(shape) == 1 and kinds <= {"linear", "transposed"}:
        return Layer(name, None, 1, 1, shape[0], True)
    if len(shape) == 2 and kinds == {"transposed"}:
        return Layer(name, None, 1, shape[1], shape[0], True, transposed=True)
    if len(shape) == 2 and kinds <= {"linear", "lookup"}:
        return Layer(name, None, 1, shape[0], shape[1], True, looked_up="lookup" in kinds)
    return None


def find_layers(program: Program, shapes: Mapping[str, torch.Size]) -> list[Layer]:
    """Covers every parameter in `shapes`: by a fast layer if all its uses allow, else on its own."""
    mentions = Counter(slot.key for step in program.steps for slot in step.slots())
    mentions[program.output.key] += 1
    uses: dict[int | str, list[_Use]] = defaultdict(list)
    for step in program.steps:
        for use in _uses(step):
            if isinstance(use.weight, Slot):
                uses[use.weight.key].append(use)
    layers = []
    for name, shape in shapes.items():
        own = uses[name]
        layer = _fast_layer(name, shape, own) if own and len(own) == mentions[name] else None
        if layer is None:
            continue
        bias = own[0].bias.key if isinstance(own[0].bias, Slot) else None
        if (
            isinstance(bias, str)
            and bias in shapes
            and all(use.bias == own[0].bias for use in own)
            and mentions[bias] == len(own)
            and len(shapes[bias]) <= 1
            and shapes[bias].numel() == layer.groups * layer.outputs
        ):
            layer = replace(layer, bias=bias, inputs=layer.inputs + 1)
        layers.append(layer)
    covered = {name for layer in layers for name in (layer.weight, layer.bias)}
    for name, shape in shapes.items():
        if name not in covered:
            outputs = next((size for size in shape if size > 1), 1)
            layers.append(Layer(name, None, 1, outputs, shape.numel() // outputs, False))
    return layers


class Layout:
    """A layer in `centres` has the bias that it would have if that vector were subtracted from its inputs."""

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


def only_multiplied(program: Program, shapes: Mapping[str, torch.Size]) -> set[str]:
    """The matrices that are used only by linear layers and plain lookups, which widen them as they go."""
    bagged = {x.key for step in program.steps if "embedding_bag" in step.operator for x in step.slots()}
    layers = find_layers(program, shapes)
    return {x.weight for x in layers if x.fast and len(shapes[x.weight]) == 2 and x.weight not in bagged}
