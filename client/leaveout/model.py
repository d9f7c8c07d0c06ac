"""One version of a registered model, and the questions that it answers."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from leaveout import requests, tensors
from leaveout.errors import NotAtOptimumWarning, UndefinedWarning
from leaveout.info import ModelInfo, enum_name
from leaveout.measures import Measure
from leaveout.progress import progress_bar
from leaveout.results import GroupEffect, Influence, LeaveOneOut
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1 import model_service_pb2 as models_pb
from leaveout.v1.data_pb2 import ModelRef, Regime, Tensor

if TYPE_CHECKING:
    from leaveout.client import Client

_METHOD_NAMES = np.array([enum_name(pb.Method, value) for value in pb.Method.values()])
_NOT_AT_OPTIMUM = (
    "the estimator is not at the minimum of its objective on these rows, so answers describe small changes near "
    "its weights and not refits. Likely causes: other rows than it was fitted on, missing `weights`, no "
    "convergence (scale the columns, or use solver='newton-cholesky'), or separable classes without a penalty"
)


def _joined(parts: Iterable[Sequence[Any]], dtype: type) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(parts), dtype)


def _joined_tensors(messages: Sequence[Any], field: str) -> np.ndarray | None:
    if not messages[0].HasField(field):
        return None
    return np.concatenate([tensors.decode(getattr(message, field)) for message in messages])


def _origin(provenance: pb.Provenance) -> tuple[str, str, str]:
    return provenance.version, enum_name(Regime, provenance.regime), provenance.measure


def _scores(parts: Sequence[pb.QueryInfluence]) -> np.ndarray:
    return np.frombuffer(bytearray().join(part.packed_scores for part in parts), np.float64)


def _single(tensor: Tensor) -> Any:
    return tensors.decode(tensor).tolist()[0]


class Model:
    """Rows and queries are `(inputs, targets)`. `timeout` is in seconds; the server stops work when it passes."""

    def __init__(self, client: "Client", info: models_pb.ModelInfo, expects_optimum: bool = False) -> None:
        self._client = client  # a local server lives as long as its client
        self._connection = client._connection
        self._ref = ModelRef(name=info.name, version=info.version)
        self._info, self._expects_optimum = ModelInfo.from_message(info), expects_optimum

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
        request = models_pb.WatchModelRequest(model=self._ref)
        replies = self._connection.stream(self._connection.models.WatchModel, request, timeout)
        for stage, updates in itertools.groupby(replies, lambda reply: reply.stage):
            with ExitStack() as stack:
                bar = None
                for update in updates:
                    if update.HasField("info"):
                        self._info = ModelInfo.from_message(update.info)
                    else:
                        bar = bar if bar is not None else stack.enter_context(progress_bar(stage, update.total))
                        bar.update(update.done - bar.n)
        if self._expects_optimum and self._info.regime != "optimum":
            warnings.warn(_NOT_AT_OPTIMUM, NotAtOptimumWarning, stacklevel=3)
        return self

    def _score(
        self,
        queries: Any,
        measure: Measure,
        aggregate: bool,
        rows: Any,
        refine: int,
        timeout: float | None,
        **choice: Any,
    ) -> Iterator[tuple[pb.Provenance, list[pb.QueryInfluence]]]:
        """Yields each query's parts."""
        request = pb.ScoreInfluenceRequest(
            model=self._ref,
            queries=requests.examples(queries, self._info),
            measure=requests.measure(measure),
            aggregate=bool(aggregate),
            candidates=requests.row_set(rows, self._info),
            refine=requests.whole_number(refine, "refine"),
            packed=True,
            **choice,
        )
        parts = []
        for reply in self._connection.stream(self._connection.influence.ScoreInfluence, request, timeout):
            for part in reply.results:
                parts.append(part)
                if not part.continues:
                    yield reply.provenance, parts
                    parts = []

    def influence(
        self,
        queries: Any,
        *,
        top_k: int = 10,
        select: str = "magnitude",
        measure: Measure = None,
        aggregate: bool = False,
        rows: Any = None,
        refine: int = 0,
        tokens: bool = False,
        timeout: float | None = None,
    ) -> Iterator[Influence]:
        """Streams the training rows that most drove each query's measure, in query order."""
        choice = {
            "top_k": requests.whole_number(top_k, "top_k"),
            "select": requests.choose(select, requests.SELECTS, "select"),
            "tokens": bool(tokens),
        }
        results = itertools.starmap(
            _influence, self._score(queries, measure, aggregate, rows, refine, timeout, **choice)
        )
        # Reading the first result now makes a bad request fail here, and not in a later loop.
        return itertools.chain([next(results)], results)

    def scores(
        self,
        queries: Any,
        *,
        measure: Measure = None,
        aggregate: bool = False,
        rows: Any = None,
        refine: int = 0,
        timeout: float | None = None,
    ) -> np.ndarray:
        """Every score, as [queries, rows]."""
        lines, reasons = [], dict[str, int]()
        for _, parts in self._score(queries, measure, aggregate, rows, refine, timeout, all_scores=True):
            lines.append(_scores(parts))
            if parts[0].undefined:
                reasons.setdefault(parts[0].undefined, parts[0].query)
        for reason, query in reasons.items():
            warnings.warn(f"the scores of query {query} are NaN: {reason}", UndefinedWarning, stacklevel=2)
        return np.stack(lines)

    def _leave_out(
        self, rows: pb.RowSet | None, method: str, timeout: float | None, group: pb.Group | None = None
    ) -> list[pb.ApproxLeaveOneOutResponse]:
        chosen = requests.choose(method, requests.METHODS, "method")
        request = pb.ApproxLeaveOneOutRequest(model=self._ref, rows=rows, method=chosen, group=group, packed=True)
        return list(self._connection.stream(self._connection.influence.ApproxLeaveOneOut, request, timeout))

    def leave_one_out(self, rows: Any = None, *, method: str = "auto", timeout: float | None = None) -> LeaveOneOut:
        """Each row's own loss and outputs, had it alone been left out."""
        *replies, last = self._leave_out(requests.row_set(rows, self._info), method, timeout)
        parts = [reply.rows for reply in replies]
        numbers, ids = _joined((part.rows for part in parts), np.int64), _joined_tensors(parts, "ids")
        return LeaveOneOut(
            *_origin(last.provenance),
            rows=numbers,
            ids=numbers if ids is None else ids,
            loss=_joined((part.loss for part in parts), float),
            loo_loss=_joined((part.loo_loss for part in parts), float),
            loo_output=_joined_tensors(parts, "loo_output"),
            leverage=_joined((part.leverage for part in parts), float),
            method=_METHOD_NAMES[_joined((part.method for part in parts), np.int64)],
            mean_loo_loss=last.summary.mean_loo_loss,
            undefined={row: reason for part in parts for row, reason in sorted(part.undefined.items())},
        )

    def without(
        self,
        rows: Any,
        queries: Any = None,
        *,
        measure: Measure = None,
        method: str = "auto",
        timeout: float | None = None,
    ) -> GroupEffect:
        """What would change if `rows` were left out together."""
        removed = requests.row_set(rows, self._info)
        group = pb.Group(queries=requests.examples(queries, self._info), measure=requests.measure(measure))
        replies = self._leave_out(removed, method, timeout, group)
        parts = [reply.group for reply in replies]
        return GroupEffect(
            *_origin(replies[0].provenance),
            rows=np.array(removed.rows if removed else [], dtype=np.int64),
            before=_joined((part.before for part in parts), float),
            change=_joined((part.change for part in parts), float),
            target=_joined_tensors(parts, "targets"),
            method=enum_name(pb.Method, parts[0].method),
            undefined={query: reason for part in parts for query, reason in sorted(part.undefined.items())},
            _fetch=lambda: self._parameter_change(removed, method, timeout),
        )

    def _parameter_change(self, rows: pb.RowSet | None, method: str, timeout: float | None) -> dict[str, np.ndarray]:
        replies = self._leave_out(rows, method, timeout, pb.Group(parameter_change=True))
        pieces = (reply.parameter for reply in replies if reply.HasField("parameter"))
        changes = {}
        for name, group in itertools.groupby(pieces, lambda piece: piece.name):
            parts = list(group)
            changes[name] = np.concatenate([tensors.decode(part.change) for part in parts]).reshape(
                tuple(parts[0].shape)
            )
            if parts[0].undefined:
                warnings.warn(f"some changes of {name!r} are NaN: {parts[0].undefined}", UndefinedWarning, stacklevel=5)
        return changes


def _influence(provenance: pb.Provenance, parts: Sequence[pb.QueryInfluence]) -> Influence:
    first = parts[0]
    rows, ids = _joined((part.rows for part in parts), np.int64), _joined_tensors(parts, "ids")
    solved = first.HasField("solve")
    return Influence(
        *_origin(provenance),
        rows=rows,
        scores=_scores(parts),
        ids=rows if ids is None else ids,
        value=first.value,
        target=_single(first.target) if first.HasField("target") else None,
        residual=first.solve.residual if solved else None,
        steps=first.solve.steps if solved else None,
        converged=first.solve.converged if solved else None,
        rescored=first.rescored,
        token_scores=_joined_tensors(parts, "token_scores"),
        undefined=first.undefined or None,
    )
