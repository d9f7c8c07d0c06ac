"""Loads a ModelSpec's graphs."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from leaveout.v1.model_service_pb2 import ModelSpec
from leaveout_server.backends.graph import limits
from leaveout_server.backends.graph.functions import CustomLoss, CustomSums, RowFunction, link_of
from leaveout_server.backends.graph.layers import only_multiplied
from leaveout_server.backends.graph.network import GraphNetwork
from leaveout_server.backends.graph.program import Program
from leaveout_server.model.backend import Model, Placement


def _programs(spec: ModelSpec, weights: Collection[str], on: Placement) -> dict[str, Program]:
    graphs = {"model": (spec.graph, len(spec.inputs))} | {f"measure {x}": (spec.measures[x], 2) for x in spec.measures}
    graphs |= {"link": (spec.link, 1)} if spec.HasField("link") else {}
    graphs |= {"loss": (spec.loss.graph, 2)} if spec.loss.HasField("graph") else {}
    if spec.loss.HasField("sums"):
        graphs |= {"terms": (spec.loss.sums.terms, 3), "value": (spec.loss.sums.value, 1)}
    return {name: Program(graph, inputs, weights, *on) for name, (graph, inputs) in graphs.items()}


class GraphBackend:
    name = "graph"

    def check(self, spec: ModelSpec, weights: Collection[str]) -> None:
        _programs(spec, weights, Placement(torch.float32, torch.device("cpu"), limits.DEFAULT_BUDGET))

    def load(self, spec: ModelSpec, stored: Mapping[str, Tensor], on: Placement, batch_rows: int) -> Model:
        programs = _programs(spec, stored.keys(), on)
        halves = {name: x.shape for name, x in stored.items() if x.itemsize == 2 and name not in spec.parameters}
        as_stored = only_multiplied(programs["model"], halves)
        weights = {
            name: x.to(on.device, on.dtype if x.is_floating_point() and name not in as_stored else None)
            for name, x in stored.items()
        }
        link, sums = link_of(programs.get("link")), None
        if "terms" in programs:
            terms, given = RowFunction(programs["terms"], weights, link), spec.loss.sums
            sums = CustomSums(terms, programs["value"], weights, given.count, given.depth, batch_rows)
        measures = {name: RowFunction(programs[f"measure {name}"], weights, link) for name in spec.measures}
        loss = CustomLoss(programs["loss"], weights, link) if "loss" in programs else None
        return Model(GraphNetwork(programs["model"], weights, spec.parameters), link, measures, loss, sums)
