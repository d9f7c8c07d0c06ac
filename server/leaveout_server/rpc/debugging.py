"""The debugging calls of InfluenceService."""

import math
from collections.abc import Iterator

from grpc import ServicerContext

from leaveout.v1 import influence_service_pb2 as pb
from leaveout.wire.errors import InvalidArgument
from leaveout_server.analysis.flips import smallest_flip
from leaveout_server.analysis.influence import Influences
from leaveout_server.analysis.new_rows import score_new
from leaveout_server.analysis.suspects import find_suspects
from leaveout_server.analysis.validation import Plan, Validation, validate
from leaveout_server.rpc import requests
from leaveout_server.rpc.calls import Calls
from leaveout_server.rpc.responses import Responses
from leaveout_server.runtime.catalog import Catalog

_DEFAULT_SUSPECTS = 100


class DebuggingCalls:
    _catalog: Catalog
    _calls: Calls

    def FindSuspects(
        self, request: pb.FindSuspectsRequest, context: ServicerContext
    ) -> Iterator[pb.FindSuspectsResponse]:
        count, reply = requests.positive(request, "top_k") or _DEFAULT_SUSPECTS, pb.FindSuspectsResponse
        served = self._catalog.served(request.model, context.is_active)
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
        served = self._catalog.served(request.model, context.is_active)
        pose, notes = requests.question(request, served, "margin")
        question = self._calls.run("decode", pose, context)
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
        served = self._catalog.served(request.model, context.is_active)
        block = requests.examples(request.candidates, served, "candidate")
        ask, notes = requests.question(request, served)
        question = self._calls.run("score_new", lambda: ask().mean() if request.aggregate else ask(), context)

        def begin() -> Iterator[Influences]:
            return score_new(served.engine, question, served.rows_of(block, noun="candidate"))

        responses, done = Responses(served, request.packed, notes=[*notes, *block.notes]), 0
        for found in self._calls.batches("score_new", begin, context):
            for response in responses.influences(found, done, question.name):
                yield pb.ScoreNewRowsResponse(response=response)
            done += len(found)

    def Validate(self, request: pb.ValidateRequest, context: ServicerContext) -> Iterator[pb.ValidateResponse]:
        plan = Plan(*(requests.positive(request, field) for field in ("groups", "group_size", "steps")))
        served = self._catalog.served(request.model, context.is_active)
        choice, block = requests.measure_choice(request.measure), requests.queries(request, served)

        def work() -> Validation:
            return validate(served.engine, choice, served.rows_of(block) if block else None, plan)

        found = yield from self._calls.long("validate", work, context, pb.ValidateResponse)
        provenance = Responses(served, packed=False, notes=block.notes if block else ()).provenance(found.measure)
        for rows, predicted, actual in zip(found.groups, found.predicted, found.actual, strict=True):
            group = pb.ValidatedGroup(rows=rows.tolist(), predicted=predicted.tolist(), actual=actual.tolist())
            yield pb.ValidateResponse(provenance=provenance, group=group)
        fields = (field.name for field in pb.Validation.DESCRIPTOR.fields)
        summary = pb.Validation(**{name: getattr(found, name) for name in fields})
        yield pb.ValidateResponse(provenance=provenance, validation=summary)
