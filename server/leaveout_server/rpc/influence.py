"""The handlers of InfluenceService: each checks a request, runs an analysis and streams its result."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from grpc import ServicerContext

from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.data_pb2 import RowSet
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceServicer
from leaveout.wire.errors import InvalidArgument
from leaveout.wire.notes import RowNote
from leaveout_server.analysis.flips import smallest_flip
from leaveout_server.analysis.groups import Group
from leaveout_server.analysis.influence import Influences, Options, influence
from leaveout_server.analysis.leave_one_out import as_model_outputs, leave_one_out
from leaveout_server.analysis.new_rows import score_new
from leaveout_server.analysis.question import Question, RunningMean
from leaveout_server.analysis.suspects import find_suspects
from leaveout_server.analysis.validation import Validation, ValidationOptions, validate
from leaveout_server.rpc import requests
from leaveout_server.rpc.calls import Calls
from leaveout_server.rpc.responses import Responses, pieces
from leaveout_server.runtime.batching import Batcher
from leaveout_server.runtime.build import Served
from leaveout_server.runtime.loader import Loader
from leaveout_server.runtime.metrics import Metrics

_DEFAULT_SUSPECTS = 100
Request = pb.ApproxLeaveOneOutRequest
Reply = pb.ApproxLeaveOneOutResponse


class InfluenceService(InfluenceServiceServicer):
    def __init__(self, loader: Loader, metrics: Metrics) -> None:
        self._loader, self._calls, self._batcher = loader, Calls(metrics), Batcher(metrics)

    def ScoreInfluence(
        self, request: pb.ScoreInfluenceRequest, context: ServicerContext
    ) -> Iterator[pb.ScoreInfluenceResponse]:
        served = self._loader.served(request.model, context.is_active)
        with self._calls.stages["decode"].time():
            options, block = requests.options(request, served), requests.queries(request, served)
        choice, answer = requests.measure_choice(request.measure), None
        if block and not request.aggregate and Batcher.suits(served, block, options):
            with self._calls.stages["score"].time():
                answer = self._batcher.answer(served, block, choice, options, context.is_active)
        make_question = partial(requests.ask_about, served, choice, block, request.aggregate)
        measure, results = answer or self._scored(served, make_question, options, context)
        own, notes = defaultdict(list), block.notes if block else ()
        if block and not (request.aggregate or request.all_scores):
            for note in notes:
                own[note.row - block.first].append(note)
            notes = ()
        return Responses(served, request.packed, request.with_rows, notes).influences(measure, results, own)

    def AggregateInfluence(
        self, messages: Iterator[pb.AggregateInfluenceRequest], context: ServicerContext
    ) -> Iterator[pb.AggregateInfluenceResponse]:
        first = next(messages, pb.AggregateInfluenceRequest()).request
        served = self._loader.served(first.model, context.is_active)
        options, mean, notes = requests.options(first, served), RunningMean(served.engine), list[RowNote]()
        for request in itertools.chain([first], (message.request for message in messages)):
            request.measure.CopyFrom(first.measure)
            make_question, own = requests.question(request, served)
            notes += own
            self._calls.run("score", lambda: mean.add(make_question()), context)  # noqa: B023
        responses = Responses(served, first.packed, first.with_rows, notes)
        for response in responses.influences(*self._scored(served, mean.question, options, context)):
            yield pb.AggregateInfluenceResponse(response=response)

    def _scored(
        self, served: Served, make_question: Callable[[], Question], options: Options, context: ServicerContext
    ) -> tuple[str, Iterator[Influences]]:
        def begin() -> tuple[Question, Iterator[Influences], Influences]:
            question = make_question()
            batches = influence(served.engine, question, options)
            return question, batches, next(batches)

        question, batches, first = self._calls.run("score", begin, context)
        rest = self._calls.batches("score", lambda: batches, context) if len(first) < question.count else ()
        return question.name, itertools.chain([first], rest)

    def ApproxLeaveOneOut(self, request: Request, context: ServicerContext) -> Iterator[Reply]:
        answer = self._group if request.HasField("group") else self._each_row
        return answer(request, self._loader.served(request.model, context.is_active), context)

    def _each_row(self, request: Request, served: Served, context: ServicerContext) -> Iterator[Reply]:
        method, engine, responses = requests.method(request.method), served.engine, Responses(served, request.packed)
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

    def _group(self, request: Request, served: Served, context: ServicerContext) -> Iterator[Reply]:
        if not request.HasField("rows"):
            raise InvalidArgument("a group needs its rows")
        method, numbers = requests.method(request.method), requests.row_numbers(request.rows, served.contents)
        asked = request.group.HasField("queries") or request.group.HasField("measure")
        make_question, notes = requests.question(request.group, served)
        question = self._calls.run("decode", make_question, context) if asked else None
        group = self._calls.run("group", lambda: Group(served.engine, numbers, method), context)
        responses, done = Responses(served, request.packed, notes=notes), 0
        provenance = responses.provenance(question.name if question else "")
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

    def FindSuspects(
        self, request: pb.FindSuspectsRequest, context: ServicerContext
    ) -> Iterator[pb.FindSuspectsResponse]:
        count, reply = requests.positive(request, "top_k") or _DEFAULT_SUSPECTS, pb.FindSuspectsResponse
        served = self._loader.served(request.model, context.is_active)
        found = yield from self._calls.long("suspects", lambda: find_suspects(served.engine, count), context, reply)
        responses = Responses(served, request.packed, request.with_rows)
        for part in responses.suspects(found):
            yield reply(provenance=responses.provenance(found.measure), suspects=part)

    def FindSmallestFlip(
        self, request: pb.FindSmallestFlipRequest, context: ServicerContext
    ) -> Iterator[pb.FindSmallestFlipResponse]:
        if not math.isfinite(request.threshold):
            raise InvalidArgument(f"the threshold must be a finite number, not {request.threshold}")
        most, reply = requests.positive(request, "max_rows"), pb.FindSmallestFlipResponse
        served = self._loader.served(request.model, context.is_active)
        make_question, notes = requests.question(request, served, "margin")
        question = self._calls.run("decode", make_question, context)
        found = yield from self._calls.long(
            "smallest_flip", lambda: smallest_flip(served.engine, question, request.threshold, most), context, reply
        )
        responses = Responses(served, packed=False, notes=notes)
        for part in responses.flip(found):
            yield reply(provenance=responses.provenance(question.name), flip=part)

    def ScoreNewRows(
        self, request: pb.ScoreNewRowsRequest, context: ServicerContext
    ) -> Iterator[pb.ScoreNewRowsResponse]:
        if not request.HasField("candidates"):
            raise InvalidArgument("candidates are missing; send rows that were not trained on, with their targets")
        served = self._loader.served(request.model, context.is_active)
        block = requests.examples(request.candidates, served, "candidate")
        make_question, notes = requests.question(request, served, mean=request.aggregate)
        question = self._calls.run("score_new", make_question, context)
        results = self._calls.batches(
            "score_new", lambda: score_new(served.engine, question, served.rows_of(block, noun="candidate")), context
        )
        responses = Responses(served, request.packed, notes=[*notes, *block.notes])
        for response in responses.influences(question.name, results):
            yield pb.ScoreNewRowsResponse(response=response)

    def Validate(self, request: pb.ValidateRequest, context: ServicerContext) -> Iterator[pb.ValidateResponse]:
        options = ValidationOptions(*(requests.positive(request, field) for field in ("groups", "group_size", "steps")))
        served = self._loader.served(request.model, context.is_active)
        choice, block = requests.measure_choice(request.measure), requests.queries(request, served)

        def work() -> Validation:
            return validate(served.engine, choice, served.rows_of(block) if block else None, options)

        found = yield from self._calls.long("validate", work, context, pb.ValidateResponse)
        provenance = Responses(served, packed=False, notes=block.notes if block else ()).provenance(found.measure)
        for rows, predicted, actual in zip(found.groups, found.predicted, found.actual, strict=True):
            group = pb.ValidatedGroup(rows=rows.tolist(), predicted=predicted.tolist(), actual=actual.tolist())
            yield pb.ValidateResponse(provenance=provenance, group=group)
        fields = (field.name for field in pb.Validation.DESCRIPTOR.fields)
        summary = pb.Validation(**{name: getattr(found, name) for name in fields})
        yield pb.ValidateResponse(provenance=provenance, validation=summary)
