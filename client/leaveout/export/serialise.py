"""Writes a traced program as a Graph message."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from leaveout.export.tracing import held_tensors, output_position
from leaveout.v1.graph_pb2 import Argument, ArgumentList, Graph, Node
from leaveout.wire import tensors
from leaveout.wire.errors import InvalidArgument

# Blocks under no_grad or autocast: their subgraph's position among the arguments.
_BLOCKS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


class _Later:
    """A node that is written only if the output needs it."""

    def __init__(self, write: Callable[[], Argument]) -> None:
        self.write, self.needs = write, list[_Later]()
        self.argument: Argument | None = None


class _Writer:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.order: list[_Later] = []

    def later(self, write: Callable[[], Argument], uses: Any = ()) -> _Later:
        pending = _Later(write)
        fx.node.map_aggregate(uses, lambda x: pending.needs.append(x) if isinstance(x, _Later) else None)
        self.order.append(pending)
        return pending

    def inline(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = {}
        remaining = iter(inputs)
        for node in module.graph.nodes:
            arguments, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            name = getattr(node.target, "__name__", "")
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "output":
                return arguments[0]
            elif name in _BLOCKS:
                values[node] = self.inline(arguments[_BLOCKS[name]], arguments[_BLOCKS[name] + 1 :])
            elif node.target is operator.getitem and not isinstance(arguments[0], _Later):
                values[node] = arguments[0][arguments[1]]
            else:
                values[node] = self._call(node.target, arguments, keywords)
        raise AssertionError("a graph ends with its output")

    def _call(self, target: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> _Later:
        def write() -> Argument:
            if isinstance(target, torch._ops.HigherOrderOperator):
                raise InvalidArgument(f"torch's {target.__name__} is not supported; use torch.where or a plain loop")
            name = str(target) if isinstance(target, torch._ops.OpOverload) else f"python.{target.__name__}"
            given = {key: _argument(value) for key, value in keywords.items() if key != "pin_memory"}
            self.nodes.append(Node(operator=name, arguments=[_argument(x) for x in arguments], keywords=given))
            return Argument(node=len(self.nodes) - 1)

        return self.later(write, [list(arguments), list(keywords.values())])

    def finish(self, output: _Later) -> Graph:
        needed = {output}
        for pending in reversed(self.order):
            if pending in needed:
                needed.update(pending.needs)
        for pending in self.order:
            if pending in needed:
                pending.argument = pending.write()
        return Graph(nodes=self.nodes, output=output.argument)


def _argument(value: Any) -> Argument:
    match value:
        case None:
            return Argument()
        case _Later(argument=Argument() as written):
            return written
        case bool():
            return Argument(flag=value)
        case int():
            return Argument(integer=value)
        case float():
            return Argument(number=value)
        case str():
            return Argument(text=value)
        case list() | tuple():
            return Argument(list=ArgumentList(items=[_argument(item) for item in value]))
        case torch.dtype():
            return Argument(dtype=tensors.dtype_code(str(value).removeprefix("torch.")))
        case torch.device():
            return Argument(symbol="device")
        case torch.layout():
            return Argument(symbol=str(value).removeprefix("torch."))
        case torch.memory_format():  # it changes no value
            return Argument(symbol="contiguous_format")
    raise InvalidArgument(f"an operator's argument of type {type(value).__name__} is not supported")


def serialise(program: ExportedProgram, names: dict[int, str], prefix: str, weights: dict[str, Any]) -> Graph:
    """Adds the tensors that the graph uses to `weights`: under `names`, by identity, or else numbered."""
    writer, held = _Writer(), held_tensors(program)

    def weight(number: int, tensor: Tensor) -> Argument:
        name = names.get(id(tensor), f"{prefix}/{number}")
        weights.setdefault(name, tensor.detach())
        return Argument(weight=name)

    sources = [writer.later(lambda pair=pair: weight(*pair)) for pair in enumerate(held.values())]  # type: ignore[misc]
    count = len(program.graph_signature.input_specs) - len(held)
    sources += [writer.later(lambda number=number: Argument(input=number)) for number in range(count)]  # type: ignore[misc]
    return writer.finish(writer.inline(program.graph_module, sources)[output_position(program)])
