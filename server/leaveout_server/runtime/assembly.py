"""Turns a ModelSpec and its tensors into an objective on a device."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.graph_pb2 import Graph
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.rows import LABELS, MASK
from leaveout_server.backends.graph.functions import CustomLoss, CustomSums, RowFunction, link_of
from leaveout_server.backends.graph.layers import only_multiplied
from leaveout_server.backends.graph.network import Network
from leaveout_server.backends.graph.program import Program
from leaveout_server.curvature.fit import exact_is_affordable
from leaveout_server.curvature.objective import Objective
from leaveout_server.model import losses
from leaveout_server.model.sums import Reweighted, Sums
from leaveout_server.passes.rows import Rows

# Each takes the inputs' positions by name.
_LOSSES: dict[int, Callable[[Mapping[str, int]], losses.Loss]] = {
    pb.LOSS_NAME_MSE: lambda _: losses.SquaredError(),
    pb.LOSS_NAME_CROSS_ENTROPY: lambda _: losses.CrossEntropy(),
    pb.LOSS_NAME_BINARY_CROSS_ENTROPY: lambda _: losses.BinaryCrossEntropy(),
    pb.LOSS_NAME_POISSON: lambda _: losses.Poisson(),
    pb.LOSS_NAME_CAUSAL_LM: lambda at: losses.CausalLanguageModel(at.get("input_ids", 0), at.get(MASK)),
    pb.LOSS_NAME_SEQ2SEQ_LM: lambda at: losses.SequenceToSequence(at.get(LABELS, 0)),
}


class Assembly(NamedTuple):
    objective: Objective  # without its penalty
    measures: Mapping[str, RowFunction]
    link: losses.Link


def assemble(
    spec: pb.ModelSpec,
    stored: Mapping[str, Tensor],
    rows: Rows,
    dtype: torch.dtype,
    device: torch.device,
    budget: int,
    mean_weight: float = 1.0,
) -> Assembly:
    def program(graph: Graph, inputs: int = 2) -> Program:
        return Program(graph, inputs, stored.keys(), dtype, device, budget)

    model = program(spec.graph, len(spec.inputs))
    halves = {name: x.shape for name, x in stored.items() if x.itemsize == 2 and name not in spec.parameters}
    as_stored = only_multiplied(model, halves)
    weights = {
        name: x.to(device, dtype if x.is_floating_point() and name not in as_stored else None)
        for name, x in stored.items()
    }
    network = Network(model, weights, list(spec.parameters))
    if not network.used:
        raise InvalidArgument("the model's output depends on none of the scored parameters; choose others")
    link = link_of(program(spec.link, 1) if spec.HasField("link") else None)
    loss: losses.Loss
    if spec.loss.HasField("graph"):
        loss = CustomLoss(program(spec.loss.graph), weights, link)
    else:
        loss = _LOSSES[spec.loss.name]({given.name: place for place, given in enumerate(spec.inputs)})
    measures = {name: RowFunction(program(graph), weights, link) for name, graph in spec.measures.items()}
    sums: Sums | None = None
    if spec.loss.HasField("sums"):
        given = spec.loss.sums
        terms = RowFunction(program(given.terms, 3), weights, link)
        sums = CustomSums(
            terms, program(given.value, 1), weights, given.count, given.depth, batch_rows(spec, len(rows))
        )
    elif spec.solver.balanced or spec.solver.averaged:
        sums = Reweighted(loss, spec.class_weights if spec.solver.balanced else (), mean_weight)
    return Assembly(Objective(network, loss, rows, network.theta.new_zeros(()), sums=sums), measures, link)


def batch_rows(spec: pb.ModelSpec, count: int) -> int:
    if spec.loss.batch_rows < 0:
        raise InvalidArgument(f"batch_size must be 1 or more, not {spec.loss.batch_rows}")
    return min(count, spec.loss.batch_rows or count)


def loss_scale(spec: pb.ModelSpec, count: int) -> int:
    """How many times the mean of its rows' losses a batch's loss was, when the penalty was added to it."""
    return batch_rows(spec, count) if spec.loss.summed and not spec.loss.HasField("sums") else 1


def with_curvature(asked: int, assembled: Callable[[torch.dtype], Assembly], budget: int) -> tuple[Assembly, bool]:
    """The assembly in the precision that its curvature needs, and whether that is exact."""
    if asked != pb.CURVATURE_EXACT:
        single = assembled(torch.float32)
        if asked == pb.CURVATURE_EKFAC or not exact_is_affordable(single.objective, budget):
            return single, False
        del single
    return assembled(torch.float64), True
