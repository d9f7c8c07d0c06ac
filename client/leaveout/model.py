"""One version of a registered model, and the questions that it answers."""

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, Self, TypeVar

import numpy as np

from leaveout.arguments import Measure, number, whole_number
from leaveout.info import ModelInfo
from leaveout.report import Report, ReportWriter
from leaveout.results import Flip, GroupEffect, Influence, LeaveOneOut, Records, Suspects, Validation
from leaveout.transport import answers, requests, scoring
from leaveout.transport.connection import Attempts, Connection
from leaveout.transport.selection import Selector
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1 import model_service_pb2 as models_pb
from leaveout.v1.data_pb2 import ModelRef, RowSet
from leaveout.wire.errors import InvalidArgument, NotAtOptimumWarning

Named = TypeVar("Named", Flip, Influence, LeaveOneOut, Records, Suspects)


class Model:
    """Queries are like the training rows. `timeout` is in seconds; the server stops work when it passes."""

    def __init__(self, connection: Connection, info: models_pb.ModelInfo, client: object) -> None:
        self._client = client  # a local server lives as long as its client
        self._connection, self._stub = connection, connection.influence
        self._ref, self._reader = ModelRef(name=info.name, version=info.version), requests.reader_of(info)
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
        watch, request = self._connection.models.WatchModel, models_pb.WatchModelRequest(model=self._ref)
        (last,) = self._connection.replies(watch, request, timeout, lambda x: None if x.HasField("info") else x)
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

    def _settings(self, measure: Measure, aggregate: bool) -> dict[str, Any]:
        """The fields that every request for scores has."""
        return {"model": self._ref, "measure": requests.measure(measure), "aggregate": bool(aggregate), "packed": True}

    def _score(self, queries: Any, rows: Any, ids: Any, refine: int, **settings: Any) -> Iterator[scoring.Scored]:
        settings |= {"candidates": self._selector.row_set(rows, ids), "refine": whole_number(refine, "refine")}
        return scoring.scored(self._connection, requests.pieces(queries, self._reader), **settings)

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
        exhaustive: bool = False,
        timeout: float | None = None,
    ) -> Iterator[Influence]:
        """Streams the training rows that most drove each query's measure, in query order."""
        settings = self._settings(measure, aggregate)
        settings |= {"tokens": bool(tokens), "with_rows": bool(with_rows), "exhaustive": bool(exhaustive)}
        count, side = whole_number(top_k, "top_k"), requests.choose(select, requests.SELECTS, "select")
        found = self._score(queries, rows, ids, refine, timeout=timeout, top_k=count, select=side, **settings)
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
        settings, notes = self._settings(measure, aggregate), list[str]()
        found = self._score(queries, rows, ids, refine, timeout=timeout, all_scores=True, **settings)
        scores = scoring.as_array(found, notes)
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
        new, asked = requests.pieces(candidates, self._reader, "candidate"), requests.pieces(queries, self._reader)
        return scoring.score_new(self._connection, new, asked, timeout, **self._settings(measure, aggregate))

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
        replies = []
        for piece in requests.pieces(queries, self._reader):
            group = pb.Group(queries=piece.message(), measure=requests.measure(measure))
            own = self._leave_out(removed, method, attempts.timeout, group)
            if numbers := [row for reply in own for row in reply.removed.rows]:
                removed = RowSet(rows=numbers)
            replies += [(piece.first, reply) for reply in own if reply.HasField("group")]
        return answers.group_effect(
            replies,
            removed.rows if removed else [],
            lambda: answers.parameter_change(
                self._leave_out(removed, method, timeout, pb.Group(parameter_change=True))
            ),
        )

    def suspects(self, top_k: int = 100, *, with_rows: bool = False, timeout: float | None = None) -> Suspects:
        """Likely wrong labels, worst first; for a regression, outliers that move the fit."""
        count = whole_number(top_k, "top_k")
        request = pb.FindSuspectsRequest(model=self._ref, top_k=count, with_rows=bool(with_rows), packed=True)
        replies = self._connection.replies(self._stub.FindSuspects, request, timeout)
        return self._remembered(answers.suspects(replies, self._info))

    def _question(self, queries: Any, measure: Measure, **counts: int | None) -> dict[str, Any]:
        """The fields of a request that holds all its queries. Counts that are None are left to the server."""
        fields = {"queries": requests.joined(queries, self._reader), "measure": requests.measure(measure)}
        return {"model": self._ref} | fields | {key: whole_number(x, key) for key, x in counts.items() if x is not None}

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
        question = self._question(query, measure, max_rows=max_rows)
        request = pb.FindSmallestFlipRequest(**question, threshold=number(threshold, "threshold"))
        return self._remembered(answers.flip(self._connection.replies(self._stub.FindSmallestFlip, request, timeout)))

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
            **self._question(queries, measure, groups=groups, group_size=group_size, steps=steps)
        )
        return answers.validation(self._connection.replies(self._stub.Validate, request, timeout))

    def report(
        self, queries: Any = None, *, top_k: int = 5, measure: Measure = None, suspects: int = 20, validate: bool = True
    ) -> Report:
        """One page with the rows that help and hurt each query, the suspects, and the validation."""
        page = ReportWriter(self.info)
        if queries is not None:
            ask = functools.partial(self.influence, top_k=top_k, measure=measure, with_rows=True)
            page.add_queries(requests.pieces(queries, self._reader), ask)
        if suspects:
            page.add_suspects(self.suspects(suspects, with_rows=True))
        if validate:
            page.add_validation(self.validate)
        return page.finish()
