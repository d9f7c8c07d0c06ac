"""The limits on a graph. docs/graphs.md states them."""

from collections.abc import Iterable

from leaveout.v1.graph_pb2 import Argument, Graph
from leaveout.wire.errors import InvalidArgument

MOST_NODES = 200_000
MOST_ARGUMENTS = 2_000_000  # in a whole graph, with the items of lists
DEEPEST_NESTING = 4
LONGEST_LIST = 65_536  # among the arguments, or of tensors that one operator gives
LONGEST_TEXT = 1_024
MOST_AXES = 24
MOST_KERNEL_CALLS = 2**22  # in one run

DEFAULT_BUDGET = 2**33
LEAST_BUDGET = 2**30  # a smaller one is left to the build, which can say what is needed
TENSORS_IN_BUDGET = 4  # a backward pass holds a few more of the largest


def check_at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise InvalidArgument(f"the graph has too many {what}: {count:,}, where the limit is {most:,}")


def check_size(graph: Graph) -> None:
    """Reads the message without building anything from it."""
    check_at_most(len(graph.nodes), MOST_NODES, "nodes")
    count = 0

    def visit(arguments: Iterable[Argument], length: int, depth: int) -> None:
        nonlocal count
        count += length
        check_at_most(depth, DEEPEST_NESTING, "lists inside each other")
        check_at_most(length, LONGEST_LIST, "items in one list")
        check_at_most(count, MOST_ARGUMENTS, "arguments")
        for argument in arguments:
            if argument.HasField("list"):
                visit(argument.list.items, len(argument.list.items), depth + 1)
            else:
                check_at_most(len(argument.text), LONGEST_TEXT, "characters in one string")

    visit([graph.output], 1, 0)
    for node in graph.nodes:
        visit(node.arguments, len(node.arguments), 0)
        visit(node.keywords.values(), len(node.keywords), 0)
