"""A module's last step, where that turns logits into probabilities or log means into means."""

from dataclasses import dataclass

import torch
from torch import Tensor

from leaveout.v1.graph_pb2 import Argument, Graph, Node
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.tasks import NEXT_TOKEN

_KEEP_SHAPE = {"to", "_to_copy", "clone", "contiguous", "alias", "dropout"}
_RESHAPE = {"squeeze", "unsqueeze", "reshape", "flatten", "select", "slice", "permute", "transpose"}
_ELEMENTWISE = {"sigmoid", "special_expit", "exp"}
_ALONG_AN_AXIS = {"softmax", "log_softmax"}
_PROBABILITIES = {"sigmoid", "special_expit", "hardsigmoid", "softmax"}
# The last steps that a named loss would take a second time, and torch's loss for a module that ends in one.
_TAKEN_TWICE = {
    "binary_cross_entropy": (_PROBABILITIES, "nn.BCELoss()"),
    "cross_entropy": (_PROBABILITIES, "lambda outputs, targets: F.nll_loss(outputs.log(), targets)"),
    NEXT_TOKEN.loss: (_PROBABILITIES, "a function of the probabilities"),
    "poisson": ({"exp", "softplus"}, "nn.PoissonNLLLoss(log_input=False)"),
}


def _name(node: Node) -> str:
    return node.operator.split(".")[1]


def _last_step(graph: Graph, through: set[str]) -> Argument | None:
    """The reference to the last node that is not one of `through`."""
    place = graph.output
    while place.HasField("node"):
        node = graph.nodes[place.node]
        if _name(node) not in through or not node.arguments:
            return place
        place = node.arguments[0]
    return None


def refuse_second_link(graph: Graph, loss: str) -> None:
    place = _last_step(graph, _KEEP_SHAPE | _RESHAPE | {"clamp", "clamp_min", "clamp_max", "clip"})
    steps, remedy = _TAKEN_TWICE.get(loss, ((), ""))
    if place is not None and (step := _name(graph.nodes[place.node])) in steps:
        raise InvalidArgument(
            f"the module ends in {step}, but loss={loss!r} takes what comes before that step, and would apply it "
            f"again; pass the torch loss that training used, such as {remedy}"
        )


@dataclass(frozen=True)
class Link:
    node: Node
    _place: Argument  # where the graph refers to it

    @property
    def name(self) -> str:
        return _name(self.node)

    def __call__(self, logits: Tensor) -> Tensor:
        return getattr(torch.ops.aten, self.name)(logits, *(axis.integer for axis in self.node.arguments[1:2]))

    def split_off(self) -> Graph:
        """Makes the graph give the logits, and returns the graph from those to the outputs."""
        own = Node(operator=self.node.operator, arguments=[Argument(input=0), *self.node.arguments[1:2]])
        self._place.CopyFrom(self.node.arguments[0])
        return Graph(nodes=[own], output=Argument(node=0))


def find_link(graph: Graph) -> Link | None:
    for steps, through in ((_ELEMENTWISE, _KEEP_SHAPE | _RESHAPE), (_ALONG_AN_AXIS, _KEEP_SHAPE)):
        place = _last_step(graph, through)
        if place is not None and _name(node := graph.nodes[place.node]) in steps:
            return Link(node, place)
    return None
