"""Traces a torch function of one row with torch.export."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from leaveout.export.scans import scan, scans_stood_in
from leaveout.wire.errors import InvalidArgument, first_line
from leaveout.wire.locks import TORCH_SETTINGS

_RECURRENT = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "rnn_tanh", torch.rnn_relu: "rnn_relu"}


@torch.library.custom_op("leaveout::recurrent", mutates_args=())
def _recurrent(kind: str, x: Tensor, state: list[Tensor], parameters: list[Tensor], options: list[int]) -> list[Tensor]:
    """Stands in for a recurrent layer, which torch.export would unroll for one length only."""
    raise NotImplementedError("replaced once the trace is done")


@_recurrent.register_fake
def _(kind: str, x: Tensor, state: list[Tensor], parameters: list[Tensor], options: list[int]) -> list[Tensor]:
    return [x.new_empty(*x.shape[:2], state[0].shape[2] * (1 + options[2])), *map(torch.empty_like, state)]


@torch.library.custom_op("leaveout::detach", mutates_args=())
def _detach(x: Tensor) -> Tensor:
    """Stands in for a stopped gradient, which the removal of in-place operators would lose."""
    return x.clone()


_detach.register_fake(torch.empty_like)


def _gaussian_nll_loss(
    mean: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """`F.gaussian_nll_loss` without its branch on the variance's values, which cannot be traced."""
    variance = var if isinstance(var, Tensor) else torch.full_like(mean, var)
    variance = variance[..., None] if variance.ndim < mean.ndim else variance
    variance = variance + (variance.clamp_min(eps) - variance).detach()
    losses = (variance.log() + (mean - target).square() / variance + full * math.log(2 * math.pi)) / 2
    return losses if reduction == "none" else getattr(losses, reduction)()


class _StandIns(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _RECURRENT and isinstance(arguments[3], bool):
            x, state, parameters, has_biases, layers, _, _, bidirectional, batch_first = arguments
            state = [state] if isinstance(state, Tensor) else list(state)
            options = [int(option) for option in (has_biases, layers, bidirectional, batch_first)]
            return tuple(_recurrent(_RECURRENT[function], x, state, list(parameters), options))
        if function is F.gaussian_nll_loss:
            function = _gaussian_nll_loss
        elif function == Tensor.data.__get__:  # type: ignore[attr-defined]
            function = Tensor.detach
        return function(*arguments, **(keywords or {}))


class _Traced(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        with _StandIns(), scans_stood_in(self.inner):
            return self.inner(*inputs)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Gradients on, on the CPU; autocast, fused paths that hide operators, and checks that read values, off.

    These settings and torch.export's own are shared by the whole process, so threads take turns.
    """
    with TORCH_SETTINGS, ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for change in (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
            patch.object(torch.backends.opt_einsum, "enabled", False),  # its `flags` cannot be undone
            # torch.export calls it, and it fails on, or resets, a precision that was set for one kind of operator.
            patch.object(torch.backends.cudnn, "set_flags", lambda *_: ()),
            patch.object(torch.distributions.Distribution, "_validate_args", False),
            patch.object(
                nn.modules.transformer, "_detect_is_causal_mask", lambda mask, told=None, size=None: bool(told)
            ),
        ):
            stack.enter_context(change)
        yield


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences torch.export. Its warnings are about its own internals, and a failure becomes our error."""
    logger = logging.getLogger("torch")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def trace(module: nn.Module, inputs: Sequence[Tensor], dynamic: Sequence[dict[int, Any]], what: str) -> ExportedProgram:
    """Exports it with no in-place operators. The weights are named "inner." and then as in `module`."""
    try:
        with _quietly():
            shapes = (list(dynamic),) if any(dynamic) else None
            program = torch.export.export(
                _Traced(module), ([x.clone() for x in inputs],), dynamic_shapes=shapes, strict=False
            )
            _stop_gradients(program.graph_module)
            if _mutates(program.graph_module):
                program = program.run_decompositions({})
    except Exception as error:
        raise InvalidArgument(
            f"{what} cannot be exported: {first_line(error)}. torch.export has to trace it, so avoid Python "
            "branches on a tensor's values (use torch.where), .item(), NumPy calls and packed sequences"
        ) from error
    _restore_operators(program.graph_module)
    return program


def _graphs(module: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    return [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]


def _mutates(module: torch.fx.GraphModule) -> bool:
    targets = (node.target for part in _graphs(module) for node in part.graph.nodes)
    return any(isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable for target in targets)


def _stop_gradients(module: torch.fx.GraphModule) -> None:
    """Marks each detached tensor, and each float that leaves a no_grad block."""
    for part in _graphs(module):
        for node in list(part.graph.nodes):
            if node.target in (torch.ops.aten.detach.default, torch.ops.aten.detach_.default):
                node.target = torch.ops.leaveout.detach.default
            elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
                for result in list(node.users):
                    if isinstance(result.meta.get("val"), Tensor) and result.meta["val"].is_floating_point():
                        with part.graph.inserting_after(result):
                            stopped = part.graph.call_function(torch.ops.leaveout.detach.default, (result,))
                        stopped.meta = dict(result.meta)
                        result.replace_all_uses_with(stopped, lambda user, stopped=stopped: user is not stopped)
        part.recompile()


def _restore_operators(module: torch.fx.GraphModule) -> None:
    for part in _graphs(module):
        for node in list(part.graph.nodes):
            if node.target is torch.ops.leaveout.detach.default:
                node.target = torch.ops.aten.detach.default
            elif node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
                node.target = torch.ops.aten.reshape.default  # real strides can differ from those traced
            elif node.target is torch.ops.aten.copy.default:  # it has no derivative
                with part.graph.inserting_before(node):
                    source = part.graph.call_function(torch.ops.aten.type_as.default, (node.args[1], node.args[0]))
                node.target, node.args = torch.ops.aten.expand_as.default, (source, node.args[0])
            elif node.target is torch.ops.leaveout.scan.default:
                node.target = scan
            elif node.target is torch.ops.leaveout.recurrent.default:
                kind, x, state, parameters, (has_biases, layers, bidirectional, batch_first) = node.args
                node.target = getattr(torch.ops.aten, kind).input
                options = (bool(has_biases), layers, 0.0, False, bool(bidirectional), bool(batch_first))
                node.args = (x, state if kind == "lstm" else state[0], parameters, *options)
        part.recompile()


def held_tensors(program: ExportedProgram) -> dict[str, Tensor]:
    """The tensor behind each of the graph's placeholders that is not an input, by the placeholder's name."""
    held = {**program.state_dict, **program.constants}
    return {spec.arg.name: held[spec.target] for spec in program.graph_signature.input_specs if spec.target}


def output_position(program: ExportedProgram) -> int:
    kinds = [spec.kind for spec in program.graph_signature.output_specs]
    return kinds.index(torch.export.graph_signature.OutputKind.USER_OUTPUT)


def runner(program: ExportedProgram) -> Callable[..., Tensor]:
    """The traced graph as a function, without torch's checks of its inputs' sizes."""
    held, position = list(held_tensors(program).values()), output_position(program)
    return lambda *inputs: program.graph_module(*held, *inputs)[position]


def differ(found: Tensor, expected: Tensor, floor: float = 0.0) -> bool:
    """Whether they differ by more than rounding, judged against at least `floor`."""
    if found.shape != expected.shape:
        return True
    slack = 3 * torch.finfo(expected.dtype).eps ** 0.5 if expected.is_floating_point() else 0
    found, expected = (x.detach().to_dense().double().nan_to_num(0, 0, 0) for x in (found, expected))
    return bool((found - expected).norm() > slack * max(floor, float(expected.norm())))


def gradients(result: Tensor, ends: Sequence[Tensor]) -> list[Tensor]:
    """The gradients in `ends` of one fixed weighted sum of `result`'s elements."""
    mixture = torch.arange(1, result.numel() + 1, device=result.device).sin().reshape(result.shape).to(result.dtype)
    if not result.requires_grad:
        return [torch.zeros_like(end) for end in ends]
    return list(torch.autograd.grad(result, ends, mixture, materialize_grads=True))
