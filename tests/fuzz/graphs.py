"""Fuzzes the graph decoder and the interpreter."""

import contextlib
import math

import torch
from google.protobuf.message import DecodeError

from fuzz.choices import Choices
from leaveout import Error
from leaveout.v1.graph_pb2 import Argument, ArgumentList, Graph, Node
from leaveout_server.backends.graph import arguments, operators, program
from leaveout_server.backends.graph.execution import Execution
from leaveout_server.backends.graph.network import GraphNetwork, run_rows
from leaveout_server.passes.batches import Batch

SHAPES = [
    (2, 2),
    (1, 2, 2),
    (1, 2, 2, 2),
    (2,),
    (1, 2, 2, 2, 2),
    (),
    (1, 1, 1, 1),
    (2, 2, 2),
    (2, 2, 2, 2),
    (0,),
    (2, 0),
]
TEXTS = ["none", "trunc", "floor", "constant", "reflect", "replicate", "circular", "same", "sum", "ij,jk", "ij", "L"]
MISTAKES = ["Tensor", "int", "str", "List[int]", "List[List[Tensor]]", "Optional[float]", "Device"]
SYMBOLS = {"Device": "device", "Layout": "strided", "MemoryFormat": "contiguous_format"}


def _allowed():
    names = [f"aten.{name}.{form}" for name in operators.ATEN for form in getattr(torch.ops.aten, name).overloads()]
    for name in [*names, *operators._SIZES]:
        with contextlib.suppress(Error):
            operators.library_operator(name)
            yield name
    yield from program._OWN_OPERATORS


def _weights():
    for shape in SHAPES:
        counting = torch.arange(math.prod(shape)).reshape(shape)
        yield f"floats {shape}", (counting + 1.0).cos()
        yield f"integers {shape}", counting % 2
        yield f"flags {shape}", counting % 3 == 0
        yield f"odd floats {shape}", torch.tensor([math.nan, math.inf, -math.inf, 1e38])[counting % 4]
        yield f"odd integers {shape}", torch.tensor([-(2**63), -1, 2**63 - 1, 0])[counting % 4]
        yield f"negative {shape}", torch.full(shape, -1)


OPERATORS, WEIGHTS = sorted(set(_allowed())), dict(_weights())
_KINDS = ["floats"] * 6 + ["integers", "integers", "flags", "odd floats", "odd integers", "negative"]


def _argument(choose, wanted, usual_shape, earlier):
    outer, _, inner = wanted.removesuffix("]").partition("[")
    if outer == "Optional":
        return Argument() if choose.below(2) else _argument(choose, inner, usual_shape, earlier)
    if outer == "List":
        length = choose.pick([max(1, len(usual_shape) - 2), 2, 1, len(usual_shape), 4, 0, 6])
        return Argument(
            list=ArgumentList(items=[_argument(choose, inner, usual_shape, earlier) for _ in range(length)])
        )
    if earlier and choose.rarely(2 if wanted == "Tensor" else 16):
        return Argument(node=choose.below(earlier))
    if wanted == "Tensor":
        shape = choose.pick(SHAPES) if choose.rarely(3) else usual_shape
        return Argument(input=0) if choose.rarely() else Argument(weight=f"{choose.pick(_KINDS)} {shape}")
    if wanted in SYMBOLS:
        return Argument(symbol=SYMBOLS[wanted])
    makers = {
        "bool": lambda: Argument(flag=bool(choose.below(2))),
        "str": lambda: Argument(text=choose.pick(TEXTS)),
        "ScalarType": lambda: Argument(dtype=choose.below(16)),
    }
    if wanted == "float" or (wanted == "number" and choose.below(2)):
        return Argument(number=choose.number())
    return makers.get(wanted, lambda: Argument(integer=choose.integer()))()


def _node(choose, operator, shape, earlier):
    node, skipped = Node(operator=operator), False
    for parameter in arguments.declaration(operator).parameters:
        wanted = choose.pick(MISTAKES) if choose.rarely(40) else parameter.type
        if not parameter.required and choose.rarely(3):
            skipped = True
        elif parameter.positional and not skipped:
            node.arguments.append(_argument(choose, wanted, shape, earlier))
        else:
            node.keywords[parameter.name].CopyFrom(_argument(choose, wanted, shape, earlier))
    return node


def made_up(choose, names):
    """A graph that calls those operators, with arguments that are mostly of the right types."""
    graph, shape = Graph(), choose.pick(SHAPES)
    for name in names:
        graph.nodes.append(_node(choose, name, shape, len(graph.nodes)))
        if arguments.declaration(name).result == arguments.TENSORS:
            first = [Argument(node=len(graph.nodes) - 1), Argument(integer=0)]
            graph.nodes.append(Node(operator="python.getitem", arguments=first))
    graph.output.node = len(graph.nodes) - 1
    return graph


def run(graph, rows):
    compiled = program.Program(graph, 1, WEIGHTS, torch.float32, torch.device("cpu"), budget=0)
    network = GraphNetwork(compiled, WEIGHTS, ["floats (2, 2)", *sorted(_scored(compiled.used) - {"floats (2, 2)"})])
    batch = Batch([torch.ones(rows, 2, 2)], None, torch.ones(rows), torch.arange(rows), "row")
    theta = network.theta.requires_grad_()
    try:
        outputs = run_rows(compiled, Execution(), network.at(theta).weights, batch, batch.inputs)
    except torch.OutOfMemoryError:  # how the guard asks for a smaller batch
        assert rows > 1
        return
    # PyTorch has no derivative for some operators and arguments, but it must not crash on them.
    with contextlib.suppress(RuntimeError, IndexError):
        outputs.sum().backward()


def _scored(used):
    return {name for name in used if str(name).startswith("floats") and WEIGHTS[name].numel()}


def interpret(data):
    choose = Choices(data)
    if choose.rarely():
        with contextlib.suppress(DecodeError):
            run(Graph.FromString(choose.rest()), 1)
    else:
        names = [choose.pick(OPERATORS) for _ in range(choose.pick([1, 1, 2, 3]))]
        run(made_up(choose, names), 1 + choose.rarely(3))
