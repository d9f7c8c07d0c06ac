"""Checks a node's arguments against its operator's declared types, before anything runs.

PyTorch converts freely: a string or a number to a device, a number to a layout, a tensor to a size.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from leaveout.wire.errors import InvalidArgument
from leaveout_server.backends.graph.limits import LONGEST_LIST

TENSOR, TENSORS, NUMBER = "Tensor", "List[Tensor]", "number"


@dataclass(frozen=True, slots=True)
class Slot:
    """A value known only during a run: a weight by its name, a node from 0 up, an input from -1 down."""

    key: int | str
    kind: str = TENSOR


def slots_in(argument: Any) -> Iterator[Slot]:
    if isinstance(argument, Slot):
        yield argument
    elif isinstance(argument, list):
        for item in argument:
            yield from slots_in(item)


class Parameter(NamedTuple):
    name: str
    type: str  # as ATen writes it, such as "Optional[List[int]]"
    positional: bool = True
    required: bool = True


class Declaration(NamedTuple):
    parameters: Sequence[Parameter]
    result: str

    @property
    def is_factory(self) -> bool:
        """Whether it has no tensor to take its device from."""
        return self.parameters[0].type != TENSOR and any(parameter.name == "device" for parameter in self.parameters)


@functools.cache
def declaration(operator: str) -> Declaration:
    """What an allowed operator takes and gives."""
    namespace, packet, *overload = operator.split(".")
    if packet == "getitem":  # on a tensor it would be indexing without a bounds check
        return Declaration([Parameter("items", TENSORS), Parameter("position", "int")], TENSOR)
    if operator == "python.scan":
        return Declaration([Parameter("decay", TENSOR), Parameter("inputs", TENSOR)], TENSOR)
    if namespace == "python":
        others = (Parameter("another number", NUMBER, required=False) for _ in range(7))
        return Declaration([Parameter("a number", NUMBER), *others], NUMBER)
    schema = getattr(getattr(torch.ops.aten, packet), overload[0])._schema
    results = [str(result.type) for result in schema.returns]
    return Declaration(
        [Parameter(x.name, str(x.real_type), not x.kwarg_only, not x.has_default_value()) for x in schema.arguments],
        TENSORS if len(results) > 1 else results[0] if results[0] in (TENSOR, TENSORS) else NUMBER,
    )


_LITERALS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("int", "SymInt", "bool"), int),
    **dict.fromkeys(("float", NUMBER, TENSOR), (int, float)),
    "str": str,
    "ScalarType": torch.dtype,
    "Device": torch.device,
    "Layout": torch.layout,
    "MemoryFormat": torch.memory_format,
}


def _suits(argument: Any, wanted: str) -> bool:
    if wanted.startswith("Optional["):
        return argument is None or _suits(argument, wanted[len("Optional[") : -1])
    if wanted.startswith("List["):
        each = wanted[len("List[") : -1]
        if isinstance(argument, list):
            return all(_suits(item, each) for item in argument)
        if TENSOR in each:
            return isinstance(argument, Slot) and argument.kind == TENSORS
        return _suits(argument, each)  # one number stands for all axes
    if isinstance(argument, Slot):
        return argument.kind == wanted or (argument.kind == NUMBER and _suits(0, wanted))
    return isinstance(argument, _LITERALS.get(wanted, ()))


def bind(operator: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The arguments by their parameters' names."""
    parameters = declaration(operator).parameters
    positional = [parameter for parameter in parameters if parameter.positional]
    if len(arguments) > len(positional):
        raise InvalidArgument(f"{operator} takes {len(positional)} positional arguments at most")
    pairs, named = list(zip(positional, arguments, strict=False)), dict(keywords)
    for parameter in parameters[len(arguments) :]:
        if parameter.name in named:
            pairs.append((parameter, named.pop(parameter.name)))
        elif parameter.required:
            raise InvalidArgument(f"{operator} lacks its argument {parameter.name!r}")
    if named:
        raise InvalidArgument(f"{operator} cannot take the keyword {min(named)[:200]!r}")
    for parameter, argument in pairs:
        if not _suits(argument, parameter.type):
            raise InvalidArgument(f"the argument {parameter.name!r} of {operator} must be of type {parameter.type}")
    return {parameter.name: argument for parameter, argument in pairs}


_WIDEST = 2**24
# Kernels divide by these, loop over them, multiply them without checking for overflow, or take them as a mode.
_RANGES = {
    **dict.fromkeys(("stride", "dilation", "kernel_size", "groups", "num_groups", "hop_length"), (1, _WIDEST)),
    **dict.fromkeys(("upscale_factor", "downscale_factor"), (1, 2**12)),
    **dict.fromkeys(("chunks", "sections"), (1, LONGEST_LIST)),
    **dict.fromkeys(("padding", "pad"), (-_WIDEST, _WIDEST)),
    **dict.fromkeys(("offset", "diagonal", "shifts", "n", "step"), (-(2**40), 2**40)),
    **dict.fromkeys(("interpolation_mode", "padding_mode", "reduction"), (0, 2)),
    "output_padding": (0, _WIDEST),
}
_LOOPS = {("aten.diff", "n"): (0, 64), ("aten.max_pool", "padding"): (0, 2**12)}


@functools.cache
def range_of(operator: str, name: str) -> tuple[int, int] | None:
    own = (span for (start, parameter), span in _LOOPS.items() if parameter == name and operator.startswith(start))
    return next(own, _RANGES.get(name))


def check_range(operator: str, name: str, argument: Any) -> None:
    least, most = range_of(operator, name) or (-math.inf, math.inf)
    for value in argument if isinstance(argument, list) else [argument]:
        if isinstance(value, int | float) and not least <= value <= most:
            raise InvalidArgument(f"the argument {name!r} of {operator} must be {least:,} to {most:,}, not {value}")
