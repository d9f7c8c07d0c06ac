"""Tells whether a graph's output is an affine function of the scored parameters."""

from collections.abc import Collection
from typing import Any

from leaveout_server.backends.graph.program import Program, slots_in

_ADDITIVE = frozenset(
    """add sub rsub neg sum mean cat stack view _unsafe_view reshape flatten unflatten squeeze unsqueeze expand
    expand_as repeat permute transpose t numpy_T mT select slice clone contiguous dropout getitem""".split()  # noqa: SIM905
)
# The positions of the two arguments that are multiplied; any others are added.
_PRODUCTS = {
    **dict.fromkeys(("linear", "matmul", "mm", "mv", "bmm", "mul", "conv1d", "conv2d", "conv3d"), (0, 1)),
    "addmm": (1, 2),
}
_NONLINEAR = 2


def is_linear(program: Program, parameters: Collection[str]) -> bool:
    """Errs towards False, which only costs time."""
    degrees: dict[int | str, int] = dict.fromkeys(parameters, 1)

    def degree(argument: Any) -> int:
        return max((degrees.get(slot.key, 0) for slot in slots_in(argument)), default=0)

    for number, step in enumerate(program.steps):
        packet = step.operator.split(".")[1]
        highest = degree(list(step.slots()))
        if packet in _PRODUCTS:
            highest = max(highest, sum(degree(step.arguments[at : at + 1]) for at in _PRODUCTS[packet]))
        elif highest and packet not in _ADDITIVE:
            highest = _NONLINEAR
        degrees[number] = highest
    return degree(program.output) < _NONLINEAR
