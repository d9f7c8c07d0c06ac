"""The interpreter: checks a Graph message once, then runs it on one row at a time."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from leaveout.v1 import graph_pb2
from leaveout.wire.errors import Error, InvalidArgument, first_line
from leaveout.wire.tensors import dtype_name
from leaveout_server.backends.graph import limits
from leaveout_server.backends.graph.arguments import TENSOR, Slot, bind, check_range, declaration, range_of, slots_in
from leaveout_server.backends.graph.composites import COMPOSITES, COMPOSITES_WITH_RUN
from leaveout_server.backends.graph.execution import Execution
from leaveout_server.backends.graph.guard import Guard
from leaveout_server.backends.graph.indexing import INDEXING
from leaveout_server.backends.graph.operators import library_operator
from leaveout_server.backends.graph.recurrent import CELLS, SEQUENCES, check_sequence
from leaveout_server.backends.graph.vectorised import VECTORISED
from leaveout_server.passes.memory import is_out_of_memory

_TAKE_RUN: dict[str, Callable[..., Any]] = {**COMPOSITES_WITH_RUN, **INDEXING, **SEQUENCES, **CELLS}
_OWN_OPERATORS = COMPOSITES | VECTORISED | _TAKE_RUN
_SERVER_ERRORS = (torch.AcceleratorError, OSError, SystemError, ImportError, NameError)
# PyTorch raises RuntimeError both for bad arguments and for a failure of the libraries under it.
_MACHINE_FAULT = re.compile(
    r"\b(CUDA|cuBLAS|cuDNN|cuSOLVER|cuSPARSE|cuFFT|NCCL|NVML|NVRTC|MKL|oneMKL)(_STATUS| driver|( \w+)? (error|fail))"
    r"|\bcuda:\d|unable to find (an engine|a valid cuDNN)|could not (create|execute) an? "
    r"|bad_alloc|Resource temporarily unavailable",
    re.IGNORECASE,
)


@dataclass
class Step:
    operator: str
    function: Callable[..., Any]
    takes_run: bool
    arguments: list[Any]
    keywords: dict[str, Any]
    ranged: list[tuple[str, Any]]  # the arguments whose range can be checked only during a run
    last_uses: list[int | str] = field(default_factory=list)

    def slots(self) -> Iterator[Slot]:
        return slots_in([self.arguments, list(self.keywords.values())])


class Program:
    """A graph bound to a device and to the one float type that it computes in. `budget` is in bytes."""

    def __init__(
        self,
        graph: graph_pb2.Graph,
        input_count: int,
        weights: Collection[str],
        dtype: torch.dtype,
        device: torch.device,
        budget: int = limits.DEFAULT_BUDGET,
    ) -> None:
        limits.check_size(graph)
        self.guard = Guard(budget, dtype, device)
        self.dtype, self.device = dtype, device
        self._input_count, self._weights = input_count, weights
        self.steps: list[Step] = []
        for node in graph.nodes:
            self.steps.append(self._step(node))
        self.output = self._parse(graph.output)
        if not isinstance(self.output, Slot) or self.output.kind != TENSOR:
            raise InvalidArgument("the graph's output must be a tensor")
        last_user = {slot.key: step for step in self.steps for slot in step.slots()}
        self.used = {*last_user, self.output.key}
        for key, step in last_user.items():
            if key != self.output.key:
                step.last_uses.append(key)

    def _step(self, node: graph_pb2.Node) -> Step:
        operator = node.operator
        function = _OWN_OPERATORS.get(operator) or library_operator(operator)
        arguments = [self._parse(argument) for argument in node.arguments]
        keywords = {name: self._parse(argument) for name, argument in node.keywords.items()}
        named = bind(operator, arguments, keywords)
        if operator in SEQUENCES:
            check_sequence(named)
        ranged = [(name, argument) for name, argument in named.items() if range_of(operator, name)]
        for name, argument in ranged:
            check_range(operator, name, argument)
        keywords.pop("pin_memory", None)
        if named.get("device") is None and declaration(operator).is_factory:
            keywords["device"] = self.device
        late = [(name, argument) for name, argument in ranged if any(slots_in(argument))]
        return Step(operator, function, operator in _TAKE_RUN, arguments, keywords, late)

    def _parse(self, argument: graph_pb2.Argument) -> Any:
        match argument.WhichOneof("kind"):
            case None:
                return None
            case "node" if argument.node < len(self.steps):
                return Slot(argument.node, declaration(self.steps[argument.node].operator).result)
            case "input" if argument.input < self._input_count:
                return Slot(-1 - argument.input)
            case "weight" if argument.weight in self._weights:
                return Slot(argument.weight)
            case "integer" | "number" | "flag" | "text" as kind:
                return getattr(argument, kind)
            case "list":
                return [self._parse(item) for item in argument.list.items]
            case "dtype" if isinstance(dtype := getattr(torch, dtype_name(argument.dtype), None), torch.dtype):
                return self.dtype if dtype.is_floating_point else dtype
            case "symbol" if argument.symbol == "device":
                return self.device
            case "symbol" if argument.symbol in ("strided", "contiguous_format", "preserve_format"):
                return getattr(torch, argument.symbol)
        raise InvalidArgument(
            f"node {len(self.steps)} of the graph refers to something that does not exist: "
            + str(argument).strip()[:200]
        )

    def run(self, run: Execution, weights: Mapping[str, Tensor], inputs: Sequence[Tensor | None]) -> Tensor:
        values: dict[int | str, Any] = {-1 - number: x for number, x in enumerate(inputs)}
        values.update(weights.items())
        for number, step in enumerate(self.steps):
            arguments = _fill(step.arguments, values)
            keywords = {name: _fill(argument, values) for name, argument in step.keywords.items()}
            for name, argument in step.ranged:
                check_range(step.operator, name, _fill(argument, values))
            arguments = [run, *arguments] if step.takes_run else arguments
            try:
                result = step.function(*arguments, **keywords)
            except Exception as error:
                if not _is_the_graphs_fault(error, partial(step.function, *arguments, **keywords)):
                    raise
                raise InvalidArgument(
                    f"the graph fails at {step.operator}: {first_line(error)}. "
                    "Check that the rows have the shapes and types that the model takes"
                ) from error
            if isinstance(result, Tensor):
                if result.dtype != self.dtype and result.is_floating_point():
                    result = result.to(self.dtype)
                run.saw(result)
            values[number] = result
            for key in step.last_uses:
                del values[key]
        output = values[self.output.key]
        if not isinstance(output, Tensor):
            raise InvalidArgument("the graph's output must be a tensor")
        return output


def _is_the_graphs_fault(error: Exception, call: Callable[[], Any]) -> bool:
    """True if nothing in the error points at the machine, and the same call fails in the same way again."""
    if isinstance(error, (Error, *_SERVER_ERRORS)) or is_out_of_memory(error):
        return False
    if _MACHINE_FAULT.search(first_line(error)):
        return False
    try:
        call()
    except Exception as again:
        return type(again) is type(error)
    return False


def _fill(argument: Any, values: Mapping[int | str, Any]) -> Any:
    if type(argument) is Slot:
        return values[argument.key]
    if type(argument) is list:
        return [_fill(item, values) for item in argument]
    return argument
