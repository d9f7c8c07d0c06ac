"""InfluenceService."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from grpc import ServicerContext

from leaveout.errors import InvalidArgument
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceServicer
from leaveout_server.analysis.groups import Group
from leaveout_server.analysis.influence import Influences, influence
from leaveout_server.analysis.leave_one_out import leave_one_out
from leaveout_server.analysis.question import Question
from leaveout_server.rpc import requests
from leaveout_server.rpc.responses import Responses
from leaveout_server.runtime.build import Served
from leaveout_server.runtime.catalog import Catalog
from leaveout_server.runtime.compute import compute_thread
from leaveout_server.runtime.metrics import Metrics

T = TypeVar("T")
Reply = pb.ApproxLeaveOneOutResponse


class InfluenceService(InfluenceServiceServicer):
    def __init__(self, catalog: Catalog, metrics: Metrics) -> None:
        self._catalog, self._compute = catalog, compute_thread()
        self._stages = {name: metrics.stages.labels(name) for name in ("decode", "score", "leave_one_out", "group")}

    def _run(self, stage: str, work: Callable[[], T], context: ServicerContext) -> T:
        with self._stages[stage].time():
            return self._compute.run(work, context.is_active)

    def ScoreInfluence(
        self, request: pb.ScoreInfluenceRequest, context: ServicerContext
    ) -> Iterator[pb.ScoreInfluenceResponse]:
        served = self._catalog.served(request.model, context.is_active)
        with self._stages["decode"].time():
            options, ask = requests.options(request, served), requests.question(request, served)

        def begin() -> tuple[Question, Iterator[Influences], Influences]:
            question = ask().mean() if request.aggregate else ask()
            batches = influence(served.engine, question, options)
            return question, batches, next(batches)

        question, batches, found = self._run("score", begin, context)
        responses, done = Responses(served, request.packed), 0
        while True:
            yield from responses.influences(found, done, question.name)
            done += len(found.values)
            if done == question.count:
                return
            found = self._run("score", batches.__next__, context)

    def ApproxLeaveOneOut(self, request: pb.ApproxLeaveOneOutRequest, context: ServicerContext) -> Iterator[Reply]:
        served = self._catalog.served(request.model, context.is_active)
        answer = self._group if request.HasField("group") else self._each_row
        return answer(request, served, Responses(served, request.packed), context)

    def _batches(self, stage: str, begin: Callable[[], Iterator[T]], context: ServicerContext) -> Iterator[T]:
        """Computes each batch when it is asked for, so that a slow reader holds nobody up."""
        batches = self._run(stage, begin, context)
        return iter(lambda: self._run(stage, lambda: next(batches, None), context), None)

    def _each_row(
        self,
        request: pb.ApproxLeaveOneOutRequest,
        served: Served,
        responses: Responses,
        context: ServicerContext,
    ) -> Iterator[Reply]:
        method = requests.method(request.method)
        numbers = requests.some_rows(request.rows, served) if request.HasField("rows") else None
        provenance, total, defined = responses.provenance("loss"), 0.0, 0
        for found in self._batches("leave_one_out", lambda: leave_one_out(served.engine, numbers, method), context):
            total += float(np.nansum(found.loo_losses, dtype=np.float64))
            defined += len(found.rows) - len(found.undefined)
            yield from (Reply(provenance=provenance, rows=part) for part in responses.row_effects(found))
        summary = pb.LeaveOneOutSummary(mean_loo_loss=total / defined if defined else math.nan)
        yield Reply(provenance=provenance, summary=summary)

    def _group(
        self,
        request: pb.ApproxLeaveOneOutRequest,
        served: Served,
        responses: Responses,
        context: ServicerContext,
    ) -> Iterator[Reply]:
        if not request.HasField("rows"):
            raise InvalidArgument("a group needs its rows")
        method, numbers = requests.method(request.method), requests.row_numbers(request.rows, served)
        asked = request.group.HasField("queries") or request.group.HasField("measure")
        question = self._run("decode", requests.question(request.group, served), context) if asked else None
        group = self._run("group", lambda: Group(served.engine, numbers, method), context)
        provenance, done = responses.provenance(question.name if question else ""), 0
        if question is None:
            yield Reply(provenance=provenance, group=pb.GroupEffect(method=pb.Method.ValueType(group.method.value)))
        else:
            for found in self._batches("group", lambda: group.effects(question), context):
                yield Reply(provenance=provenance, group=responses.group_effect(found, done, group.method.value))
                done += len(found.before)
        if request.group.parameter_change:
            for change in self._batches("group", group.parameter_changes, context):
                yield from (
                    Reply(provenance=provenance, parameter=part) for part in responses.parameter_change(*change)
                )
