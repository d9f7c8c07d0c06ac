"""Losses and measures: functions of one row's outputs and targets."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leaveout.export.exported import Exported
from leaveout.export.serialise import serialise
from leaveout.export.tracing import differ, gradients, plain_torch, runner, trace
from leaveout.v1.graph_pb2 import Graph
from leaveout.wire.errors import InvalidArgument, first_line

Function = Callable[..., Any]


class Applied(nn.Module):
    def __init__(self, function: Function, dtype: torch.dtype) -> None:
        super().__init__()
        self.function = copy.deepcopy(function).to("cpu", dtype) if isinstance(function, nn.Module) else function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def targets_like(targets: np.ndarray, outputs: Tensor) -> Tensor:
    tensor = torch.from_numpy(targets.copy())
    return tensor.to(outputs.dtype) if tensor.is_floating_point() else tensor


def export_function(exported: Exported, function: Function, what: str, outputs: Tensor, *more: Tensor) -> Graph:
    """Traces `function(outputs, targets, *more)` on one row, and checks the trace's value and gradient."""
    if not callable(function) or isinstance(function, type):
        raise InvalidArgument(
            f"{what} must be a function of (outputs, targets) or a module's instance, not {function!r}"
        )
    known, varying = exported.rows.targets, exported.varying
    applied = Applied(function, outputs.dtype)
    targets = torch.zeros(1) if known is None else targets_like(known[:1], outputs)
    live = outputs.detach().requires_grad_()
    try:
        expected = applied(live, targets, *more)
    except Exception as error:
        raise InvalidArgument(
            f"{what} fails on one row's outputs {list(outputs.shape)} and {targets.dtype} targets "
            f"{list(targets.shape)}: {first_line(error)}"
        ) from error
    if not isinstance(expected, Tensor) or not expected.requires_grad:
        raise InvalidArgument(f"{what} must return a tensor that has a gradient in the outputs")
    slope, *direct = gradients(expected, [live, *exported.originals])
    if any(part.any() for part in direct):
        raise InvalidArgument(f"{what} uses the model's parameters directly; leave the penalty out, and pass it as l2")

    lengths = {outputs.shape[axis] for axis in varying}
    dynamic = [
        dict.fromkeys(varying, torch.export.Dim.AUTO),
        {axis: torch.export.Dim.AUTO for axis in range(1, targets.ndim) if targets.shape[axis] in lengths},
        *({} for _ in more),
    ]
    program = trace(applied, [outputs.detach(), targets, *more], dynamic, what)
    found = runner(program)(live, targets, *more)
    if differ(found, expected) or differ(gradients(found, [live])[0], slope):
        raise InvalidArgument(f"{what} changes when it is exported; avoid randomness and custom autograd functions")
    if varying:
        _pin_lengths_unless_free(exported, program, 2 + len(more))
    return serialise(program, {}, what, exported.weights)


def _pin_lengths_unless_free(exported: Exported, program: torch.export.ExportedProgram, inputs: int) -> None:
    """Holds the model to one length, if the function was traced for that length only or branches on it."""
    shape = [node for node in program.graph.nodes if node.op == "placeholder"][-inputs].meta["val"].shape
    symbols = [getattr(getattr(shape[axis], "node", None), "expr", None) for axis in exported.varying]
    if any(
        span is None or span.lower > 3 or span.upper < 2**31 for span in map(program.range_constraints.get, symbols)
    ):
        for spec in exported.spec.inputs:
            if spec.HasField("length"):
                spec.length.minimum = spec.length.maximum = exported.rows.inputs[spec.name].shape[1]


def add_measures(exported: Exported, measures: Mapping[str, Function]) -> None:
    with plain_torch():
        for name, function in sorted(measures.items()):
            graph = export_function(exported, function, f"the measure {name!r}", torch.as_tensor(exported.outputs))
            exported.spec.measures[name].CopyFrom(graph)
