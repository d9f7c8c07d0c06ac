"""One version of a registered model, and the questions that it answers."""

import itertools
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from leaveout.display.progress import shown
from leaveout.info import ModelInfo, enum_name
from leaveout.measures import Measure
from leaveout.records import Records
from leaveout.results import Flip, GroupEffect, Influence, LeaveOneOut, Suspects, Validation
from leaveout.transport import answers, requests, scoring
from leaveout.transport.connection import Attempts
from leaveout.transport.selection import Selector
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1 import model_service_pb2 as models_pb
from leaveout.v1.data_pb2 import ModelRef, RowSet
from leaveout.wire import tensors
from leaveout.wire.errors import InvalidArgument, NotAtOptimumWarning, UndefinedWarning

if TYPE_CHECKING:
    from leaveout.client import Client
    from leaveout.display.report import Report

Named = TypeVar("Named", Flip, Influence, LeaveOneOut, Records, Suspects)


class Model:
    """Queries are like the training rows. `timeout` is in seconds; the server stops work when it passes."""

    def __init__(self, client: "Client", info: models_pb.ModelInfo) -> None:
        self._client = client  # a local server lives as long as its client
        self._connection, self._stub = client._connection, client._connection.influence
        self._ref, self._form = ModelRef(name=info.name, version=info.version), requests.form_of(info)
        self._info, self._selector = ModelInfo.from_message(info), Selector(info.rows)

    def __repr__(self) -> str:
        return f"Model({self._ref.name!r}, version={self._ref.version!r})"

    @property
    def info(self) -> ModelInfo:
        if self._info.state != "ready":
            request = models_pb.GetModelRequest(model=self._ref)
            self._info = ModelInfo.from_message(self._connection.call(self._connection.models.GetModel, request).info)
        return self._info

    def wait(self, timeout: float | None = None) -> Self:
        """Shows the build's progress until the version is ready, or raises the build's error."""
        (last,) = self._connection.replies(
            self._connection.models.WatchModel,
            models_pb.WatchModelRequest(model=self._ref),
            timeout,
            lambda replies: shown(replies, lambda reply: None if reply.HasField("info") else reply),
        )
        self._info = ModelInfo.from_message(last.info)
        for caveat in self._info.caveats:
            warnings.warn(caveat, NotAtOptimumWarning, stacklevel=3)
        return self

    def _remembered(self, result: Named) -> Named:
        self._selector.remember(result.ids)
        return result

    def rows(self, rows: Any = None, *, ids: Any = None, timeout: float | None = None) -> Records:
        """Training rows as people have them, by number or by id."""
        request = models_pb.GetRowsRequest(model=self._ref, rows=self._selector.row_set(rows, ids), packed=True)
        found = answers.records(self._connection.replies(self._connection.models.GetRows, request, timeout), self._info)
        assert found is not None
        return self._remembered(found)

    def _score(
        self,
        queries: Any,
        measure: Measure,
        aggregate: bool,
        rows: RowSet | None,
        refine: int,
        timeout: float | None,
        **choice: Any,
    ) -> Iterator[scoring.Scored]:
        return scoring.scored(
            self._connection,
            requests.pieces(queries, self._form),
            timeout,
            model=self._ref,
            measure=requests.measure(measure),
            aggregate=bool(aggregate),
            candidates=rows,
            refine=requests.whole_number(refine, "refine"),
            **choice,
        )

    def influence(
        self,
        queries: Any,
        *,
        top_k: int = 10,
        select: str = "magnitude",
        measure: Measure = None,
        aggregate: bool = False,
        rows: Any = None,
        ids: Any = None,
        refine: int = 0,
        tokens: bool = False,
        with_rows: bool = False,
        timeout: float | None = None,
    ) -> Iterator[Influence]:
        """Streams the training rows that most drove each query's measure, in query order."""
        choice = {
            "top_k": requests.whole_number(top_k, "top_k"),
            "select": requests.choose(select, requests.SELECTS, "select"),
            "tokens": bool(tokens),
            "with_rows": bool(with_rows),
        }
        found = self._score(queries, measure, aggregate, self._selector.row_set(rows, ids), refine, timeout, **choice)
        results = (self._remembered(answers.influence(*each, self._info)) for each in found)
        # Reading the first result now makes a bad request fail here, and not in a later loop.
        return itertools.chain([next(results)], results)

    def scores(
        self,
        queries: Any,
        *,
        measure: Measure = None,
        aggregate: bool = False,
        rows: Any = None,
        ids: Any = None,
        refine: int = 0,
        timeout: float | None = None,
    ) -> np.ndarray:
        """Every score, as [queries, rows]."""
        chosen, notes = self._selector.row_set(rows, ids), list[str]()
        scores = scoring.as_array(
            self._score(queries, measure, aggregate, chosen, refine, timeout, all_scores=True), notes
        )
        scoring.warn_of(notes)
        return scores

    def score_new(
        self,
        candidates: Any,
        queries: Any,
        *,
        measure: Measure = None,
        aggregate: bool = False,
        timeout: float | None = None,
    ) -> np.ndarray:
        """The change in each query's measure if a candidate is added to the training rows: [queries, candidates]."""
        scores, notes = self._score_new(candidates, queries, measure, aggregate, timeout)
        scoring.warn_of(notes)
        return scores

    def _score_new(
        self, candidates: Any, queries: Any, measure: Measure, aggregate: bool, timeout: float | None
    ) -> tuple[np.ndarray, list[str]]:
        if candidates is None:
            raise InvalidArgument("candidates are missing; pass rows that were not trained on, with their targets")
        attempts, asked = Attempts(self._connection, timeout), list(requests.pieces(queries, self._form))
        notes = list[str]()
        settings: dict[str, Any] = {
            "model": self._ref,
            "measure": requests.measure(measure),
            "aggregate": bool(aggregate),
        }

        def block(new: requests.Piece, piece: requests.Piece) -> np.ndarray:
            def ask(done: int) -> Iterator[pb.ScoreInfluenceResponse]:
                request = pb.ScoreNewRowsRequest(
                    queries=piece.message(done), candidates=new.message(), packed=True, **settings
                )
                return (
                    reply.response
                    for reply in self._connection.stream(self._stub.ScoreNewRows, request, attempts.timeout)
                )

            return scoring.as_array(scoring.resumed(ask, 1 if aggregate else len(piece), attempts), notes)

        pieces = requests.pieces(candidates, self._form, "candidate")
        scores = np.hstack([np.vstack([block(new, piece) for piece in asked]) for new in pieces])
        return np.average(scores, 0, list(map(len, asked)), keepdims=True) if aggregate else scores, notes

    def _leave_out(
        self, rows: RowSet | None, method: str, timeout: float | None, group: pb.Group | None = None
    ) -> list[pb.ApproxLeaveOneOutResponse]:
        chosen = requests.choose(method, requests.METHODS, "method")
        request = pb.ApproxLeaveOneOutRequest(model=self._ref, rows=rows, method=chosen, group=group, packed=True)
        return self._connection.replies(self._stub.ApproxLeaveOneOut, request, timeout)

    def leave_one_out(
        self, rows: Any = None, *, ids: Any = None, method: str = "auto", timeout: float | None = None
    ) -> LeaveOneOut:
        """Each row's own loss and outputs, had it alone been left out."""
        replies = self._leave_out(self._selector.row_set(rows, ids), method, timeout)
        return self._remembered(answers.leave_one_out(replies))

    def without(
        self,
        rows: Any = None,
        queries: Any = None,
        *,
        ids: Any = None,
        measure: Measure = None,
        method: str = "auto",
        timeout: float | None = None,
    ) -> GroupEffect:
        """What would change if `rows`, or the rows with `ids`, were left out together."""
        if ids is not None and rows is not None:
            raise InvalidArgument("name the rows either by number or by id, as in without(ids=..., queries=...)")
        removed, attempts = self._selector.row_set(rows, ids), Attempts(self._connection, timeout)
        replies, undefined = [], dict[int, str]()
        for piece in requests.pieces(queries, self._form):
            group = pb.Group(queries=piece.message(), measure=requests.measure(measure))
            own = self._leave_out(removed, method, attempts.timeout, group)
            if numbers := [row for reply in own for row in reply.removed.rows]:
                removed = RowSet(rows=numbers)
            for reply in (reply for reply in own if reply.HasField("group")):
                replies.append(reply)
                undefined |= {piece.first + query: reason for query, reason in sorted(reply.group.undefined.items())}
        parts = [reply.group for reply in replies]
        return GroupEffect(
            *answers.origin(*(reply.provenance for reply in replies)),
            rows=np.array(removed.rows if removed else [], dtype=np.int64),
            before=answers.joined((part.before for part in parts), float),
            change=answers.joined((part.change for part in parts), float),
            target=answers.joined_tensors(parts, "targets"),
            method=enum_name(pb.Method, parts[0].method),
            undefined=undefined,
            _fetch=lambda: self._parameter_change(removed, method, timeout),
        )

    def _parameter_change(self, rows: RowSet | None, method: str, timeout: float | None) -> dict[str, np.ndarray]:
        replies = self._leave_out(rows, method, timeout, pb.Group(parameter_change=True))
        pieces = (reply.parameter for reply in replies if reply.HasField("parameter"))
        changes = {}
        for name, group in itertools.groupby(pieces, lambda piece: piece.name):
            parts = list(group)
            flat = np.concatenate([tensors.decode(part.change) for part in parts])
            changes[name] = flat.reshape(tuple(parts[0].shape))
            if parts[0].undefined:
                warnings.warn(f"some changes of {name!r} are NaN: {parts[0].undefined}", UndefinedWarning, stacklevel=5)
        return changes

    def _long_call(self, method: Any, request: Any, timeout: float | None) -> list[Any]:
        def news(reply: Any) -> pb.Progress | None:
            return reply.progress if reply.HasField("progress") else None

        return self._connection.replies(method, request, timeout, lambda replies: shown(replies, news))

    def suspects(self, top_k: int = 100, *, with_rows: bool = False, timeout: float | None = None) -> Suspects:
        """Likely wrong labels, worst first; for a regression, outliers that move the fit."""
        count = requests.whole_number(top_k, "top_k")
        request = pb.FindSuspectsRequest(model=self._ref, top_k=count, with_rows=bool(with_rows), packed=True)
        return self._remembered(
            answers.suspects(self._long_call(self._stub.FindSuspects, request, timeout), self._info)
        )

    def smallest_flip(
        self,
        query: Any,
        *,
        measure: Measure = "margin",
        threshold: float = 0,
        max_rows: int | None = None,
        timeout: float | None = None,
    ) -> Flip:
        """A small set of rows whose removal takes one query's measure across the threshold."""
        request = pb.FindSmallestFlipRequest(
            model=self._ref,
            queries=requests.joined(query, self._form),
            measure=requests.measure(measure),
            threshold=requests.number(threshold, "threshold"),
            max_rows=requests.optional_number(max_rows, "max_rows"),
        )
        return self._remembered(answers.flip(self._long_call(self._stub.FindSmallestFlip, request, timeout)))

    def validate(
        self,
        queries: Any = None,
        *,
        measure: Measure = None,
        groups: int | None = None,
        group_size: int | None = None,
        steps: int | None = None,
        timeout: float | None = None,
    ) -> Validation:
        """How well this model's scores match real refits without random groups of rows."""
        request = pb.ValidateRequest(
            model=self._ref,
            queries=requests.joined(queries, self._form),
            measure=requests.measure(measure),
            groups=requests.optional_number(groups, "groups"),
            group_size=requests.optional_number(group_size, "group_size"),
            steps=requests.optional_number(steps, "steps"),
        )
        return answers.validation(self._long_call(self._stub.Validate, request, timeout))

    def report(
        self, queries: Any = None, *, top_k: int = 5, measure: Measure = None, suspects: int = 20, validate: bool = True
    ) -> "Report":
        """One page with the rows that help and hurt each query, the suspects, and the validation."""
        from leaveout.display.report import make_report

        return make_report(self, queries, top_k, measure, suspects, validate)
