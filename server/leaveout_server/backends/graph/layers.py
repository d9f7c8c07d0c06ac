"""Finds the layers of a graph: the weights whose gradients stay factored."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from leaveout_server.backends.graph import recurrent
from leaveout_server.backends.graph.program import Program, Slot, Step
from leaveout_server.model.layout import Layer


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


def only_multiplied(program: Program, shapes: Mapping[str, torch.Size]) -> set[str]:
    """The matrices that are used only by linear layers and plain lookups, which widen them as they go."""
    bagged = {x.key for step in program.steps if "embedding_bag" in step.operator for x in step.slots()}
    layers = find_layers(program, shapes)
    return {x.weight for x in layers if x.fast and len(shapes[x.weight]) == 2 and x.weight not in bagged}
