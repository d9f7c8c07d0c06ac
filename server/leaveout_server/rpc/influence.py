"""InfluenceService."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from grpc import ServicerContext

from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.data_pb2 import RowSet
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceServicer
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.notes import RowNote
from leaveout_server.analysis.groups import Group
from leaveout_server.analysis.influence import Influences, Options, influence
from leaveout_server.analysis.leave_one_out import as_model_outputs, leave_one_out
from leaveout_server.analysis.question import Question, RunningMean, ask
from leaveout_server.rpc import requests
from leaveout_server.rpc.calls import Calls
from leaveout_server.rpc.debugging import DebuggingCalls
from leaveout_server.rpc.responses import Responses, pieces
from leaveout_server.runtime.batching import Batcher
from leaveout_server.runtime.build import Served
from leaveout_server.runtime.catalog import Catalog
from leaveout_server.runtime.metrics import Metrics

Reply = pb.ApproxLeaveOneOutResponse


class InfluenceService(DebuggingCalls, InfluenceServiceServicer):
    def __init__(self, catalog: Catalog, metrics: Metrics) -> None:
        self._catalog, self._calls, self._batcher = catalog, Calls(metrics), Batcher(metrics)

    def ScoreInfluence(
        self, request: pb.ScoreInfluenceRequest, context: ServicerContext
    ) -> Iterator[pb.ScoreInfluenceResponse]:
        served = self._catalog.served(request.model, context.is_active)
        with self._calls.stages["decode"].time():
            options, block = requests.options(request, served), requests.queries(request, served)
        choice, answer = requests.measure_choice(request.measure), None
        if block and not request.aggregate and Batcher.suits(served, block, options):
            with self._calls.stages["score"].time():
                answer = self._batcher.answer(served, block, choice, options, context.is_active)

        def pose() -> Question:
            question = ask(served.engine, choice, served.rows_of(block) if block else None)
            return question.mean() if request.aggregate else question

        measure, results = answer or self._scored(served, pose, options, context)
        if block and not (request.aggregate or request.all_scores):
            own = defaultdict(list)
            for note in block.notes:
                own[note.row - block.first].append(note)
            return _streamed(request, served, measure, results, own=own)
        return _streamed(request, served, measure, results, block.notes if block else ())

    def AggregateInfluence(
        self, messages: Iterator[pb.AggregateInfluenceRequest], context: ServicerContext
    ) -> Iterator[pb.AggregateInfluenceResponse]:
        first = next(messages, pb.AggregateInfluenceRequest()).request
        served = self._catalog.served(first.model, context.is_active)
        options, mean, notes = requests.options(first, served), RunningMean(served.engine), list[RowNote]()
        for request in itertools.chain([first], (message.request for message in messages)):
            request.measure.CopyFrom(first.measure)
            pose, own = requests.question(request, served)
            notes += own
            self._calls.run("score", lambda: mean.add(pose()), context)  # noqa: B023
        for response in _streamed(first, served, *self._scored(served, mean.question, options, context), notes):
            yield pb.AggregateInfluenceResponse(response=response)

    def _scored(
        self, served: Served, pose: Callable[[], Question], options: Options, context: ServicerContext
    ) -> tuple[str, Iterator[Influences]]:
        def begin() -> tuple[Question, Iterator[Influences], Influences]:
            question = pose()
            batches = influence(served.engine, question, options)
            return question, batches, next(batches)

        question, batches, first = self._calls.run("score", begin, context)
        rest = self._calls.batches("score", lambda: batches, context) if len(first) < question.count else ()
        return question.name, itertools.chain([first], rest)

    def ApproxLeaveOneOut(self, request: pb.ApproxLeaveOneOutRequest, context: ServicerContext) -> Iterator[Reply]:
        served = self._catalog.served(request.model, context.is_active)
        answer = self._group if request.HasField("group") else self._each_row
        return answer(request, served, Responses(served, request.packed), context)

    def _each_row(
        self,
        request: pb.ApproxLeaveOneOutRequest,
        served: Served,
        responses: Responses,
        context: ServicerContext,
    ) -> Iterator[Reply]:
        method, engine = requests.method(request.method), served.engine
        numbers = requests.some_rows(request.rows, served.contents) if request.HasField("rows") else None
        provenance, total, defined = responses.provenance("loss"), 0.0, 0
        for found in self._calls.batches(
            "leave_one_out",
            lambda: (as_model_outputs(engine, each) for each in leave_one_out(engine, numbers, method)),
            context,
        ):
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
        method, numbers = requests.method(request.method), requests.row_numbers(request.rows, served.contents)
        asked = request.group.HasField("queries") or request.group.HasField("measure")
        pose, notes = requests.question(request.group, served)
        question = self._calls.run("decode", pose, context) if asked else None
        group = self._calls.run("group", lambda: Group(served.engine, numbers, method), context)
        provenance, done = responses.provenance(question.name if question else "", notes), 0
        if question is None:
            yield Reply(provenance=provenance, group=pb.GroupEffect(method=pb.Method.ValueType(group.method.value)))
        else:
            for found in self._calls.batches("group", lambda: group.effects(question), context):
                yield Reply(provenance=provenance, group=responses.group_effect(found, done, group.method.value))
                done += len(found.before)
        if not request.rows.rows:
            for piece in pieces(len(numbers), 10):
                yield Reply(provenance=provenance, removed=RowSet(rows=numbers[piece].tolist()))
        if request.group.parameter_change:
            for change in self._calls.batches("group", group.parameter_changes, context):
                yield from (
                    Reply(provenance=provenance, parameter=part) for part in responses.parameter_change(*change)
                )


def _streamed(
    request: pb.ScoreInfluenceRequest,
    served: Served,
    measure: str,
    results: Iterable[Influences],
    notes: Sequence[RowNote] = (),
    own: dict[int, list[RowNote]] | None = None,
) -> Iterator[pb.ScoreInfluenceResponse]:
    """Every result carries `notes`, and each query's its `own`."""
    responses, done = Responses(served, request.packed, request.with_rows, notes), 0
    for found in results:
        yield from responses.influences(found, done, measure, own)
        done += len(found)
