"""The state of one run of a graph, and the layers whose weights have a fast gradient route."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout.wire.errors import InvalidArgument

Weight = Tensor | None  # one that a layer or a loss may lack, such as a bias
_CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


@dataclass(frozen=True)
class Window:
    """How a convolution slides: one entry for each spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class _HalfWeights(torch.autograd.Function):
    """A product by a frozen matrix that is widened only while it is in use, not from forward until backward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, matrix: Tensor) -> Tensor:
        return x @ matrix.to(x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _HalfWeights.apply(gradients[0], ctx.saved_tensors[0].mT), None


class Execution:
    """Subclasses watch or replace the layers; this one simply runs them."""

    def __init__(self) -> None:
        self.faults: list[Tensor] = []
        self.fault_reasons: list[str] = []

    def refuse(self, condition: Tensor, reason: str) -> None:
        """Marks the row as bad without reading `condition`, which vmap forbids."""
        self.faults.append(condition.any())
        self.fault_reasons.append(reason)

    def within(self, positions: Tensor, size: int, what: str, wraps: bool = False) -> Tensor:
        """Clamps the positions, and refuses a row with one outside. On a GPU that would end every model's context."""
        if size < 1 and positions.numel():
            raise InvalidArgument(f"{what} points into an empty axis")
        safe = positions.clamp(-size if wraps else 0, size - 1)
        self.refuse(safe != positions, f"{what} is outside the range 0 to {size - 1}")
        return safe

    def saw(self, result: Tensor) -> None:
        """Called with each node's result."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
        if weight.ndim != 2:
            product = x @ weight
        elif weight.dtype != x.dtype and weight.is_floating_point():
            product = _HalfWeights.apply(x, weight if transposed else weight.mT)
        else:
            return F.linear(x, weight.mT if transposed else weight, bias)
        return product if bias is None else product + bias

    def convolution(self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        convolve = _CONVOLUTIONS[weight.ndim - 2]
        return convolve(x, weight, bias, window.stride, window.padding, window.dilation, window.groups)

    def embedding(self, weight: Tensor, ids: Tensor, padding_id: int) -> Tensor:
        return torch.embedding(weight, ids, padding_id)
