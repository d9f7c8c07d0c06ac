"""Mamba's loop over positions as one operator, so that its trace holds for every length."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LOOP = "mamba_selective_scan"  # its name in each of transformers' models that has one


def scan(decay: Tensor, inputs: Tensor) -> Tensor:
    """Along the first axis, every state[t] = decay[t] state[t - 1] + inputs[t], from a state of 0."""
    states = [torch.zeros_like(inputs[0])]
    for factor, added in zip(decay, inputs, strict=True):
        states.append(factor * states[-1] + added)
    return torch.stack(states[1:])


_scan = torch.library.custom_op("leaveout::scan", scan, mutates_args=())
_scan.register_fake(lambda decay, inputs: inputs.new_empty(inputs.shape))


def _selective_scan(
    x: Tensor, steps: Tensor, A: Tensor, B: Tensor, C: Tensor, *, D: Tensor, z: Tensor, delta_bias: Tensor, **_: Any
) -> Tensor:
    """x, steps and z are [rows, channels, length]; A is [channels, states]; B and C are [rows, states, length]."""
    steps = F.softplus(steps.movedim(2, 0) + (0 if delta_bias is None else delta_bias))[..., None]
    into, out_of = (matrix.movedim(2, 0)[:, :, None] for matrix in (B, C))
    states = _scan((steps * A).exp(), steps * x.movedim(2, 0)[..., None] * into)
    return (((states * out_of).sum(3).movedim(0, 2) + x * D[:, None]) * F.silu(z)).to(x.dtype)


@contextmanager
def scans_stood_in(module: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for source in {sys.modules.get(type(part).__module__) for part in module.modules()}:
            if hasattr(source, _LOOP):
                stack.enter_context(patch.object(source, _LOOP, _selective_scan))
        yield
