"""Runs a module as the server does: in one float type, whatever its weights are stored in."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map


class Widened(TorchDispatchMode):
    """Every kernel computes in float32, or in float64 if the module has such a weight.

    Rounding to half precision would hide real differences between a module and its trace, and make false ones.
    A weight is widened only for the kernel that reads it, so a large model takes no more memory.
    """

    supports_higher_order_operators = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.dtype = torch.float64 if any(p.dtype == torch.float64 for p in module.parameters()) else torch.float32

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return self.dtype
        return value.to(self.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    def __torch_dispatch__(self, kernel: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if not isinstance(kernel, torch._ops.OpOverload) or kernel.is_view or kernel._schema.is_mutable:
            return kernel(*arguments, **(keywords or {}))
        arguments, keywords = tree_map(self._widen, (arguments, keywords or {}))
        return tree_map(self._widen, kernel(*arguments, **keywords))
