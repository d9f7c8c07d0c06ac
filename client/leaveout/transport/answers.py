"""Turns the server's replies into results."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from leaveout.info import ModelInfo, enum_name
from leaveout.records import Records
from leaveout.results import Flip, Influence, LeaveOneOut, Suspects, Validation
from leaveout.transport.selection import Ids
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.data_pb2 import Regime
from leaveout.wire import tensors
from leaveout.wire.rows import COMPLETION, TEXT

_METHOD_NAMES = np.array([enum_name(pb.Method, value) for value in pb.Method.values()])


def joined(parts: Iterable[Sequence[Any]], dtype: type) -> np.ndarray:
    return np.concatenate([np.array(part, dtype) for part in parts])


def joined_tensors(messages: Sequence[Any], field: str) -> np.ndarray | None:
    if not messages[0].HasField(field):
        return None
    return np.concatenate([tensors.decode(getattr(message, field)) for message in messages])


def origin(first: pb.Provenance, *others: pb.Provenance) -> tuple[str, str, str, tuple[str, ...]]:
    """The version, regime, measure and notes of an answer, which may have taken several requests."""
    notes = dict.fromkeys(note for provenance in (first, *others) for note in provenance.notes)
    return first.version, enum_name(Regime, first.regime), first.measure, tuple(notes)


def scores(parts: Sequence[pb.QueryInfluence]) -> np.ndarray:
    return np.frombuffer(bytearray().join(part.packed_scores for part in parts), np.float64)


def _target(message: Any) -> Any:
    return tensors.decode(message.target).tolist()[0] if message.HasField("target") else None


def _named_rows(parts: Sequence[Any]) -> dict[str, Any]:
    rows, ids = joined((part.rows for part in parts), np.int64), joined_tensors(parts, "ids")
    return {
        "rows": rows,
        "ids": rows if ids is None else ids.astype(np.int64).view(Ids) if ids.dtype.kind in "iu" else ids,
    }


def records(parts: Sequence[Any], info: ModelInfo) -> Records | None:
    if not parts[0].HasField("data"):
        return None
    found = Records.from_messages(parts=[part.data for part in parts], **_named_rows(parts))
    return found.ordered(info.columns or (TEXT, COMPLETION))


def influence(provenance: pb.Provenance, parts: Sequence[pb.QueryInfluence], info: ModelInfo) -> Influence:
    first = parts[0]
    solved = first.HasField("solve")
    return Influence(
        *origin(provenance),
        **_named_rows(parts),
        scores=scores(parts),
        value=first.value,
        target=_target(first),
        residual=first.solve.residual if solved else None,
        steps=first.solve.steps if solved else None,
        converged=first.solve.converged if solved else None,
        rescored=first.rescored,
        token_scores=joined_tensors(parts, "token_scores"),
        undefined=first.undefined or None,
        data=records(parts, info),
    )


def leave_one_out(replies: Sequence[pb.ApproxLeaveOneOutResponse]) -> LeaveOneOut:
    parts = [reply.rows for reply in replies[:-1]]
    return LeaveOneOut(
        *origin(replies[-1].provenance),
        **_named_rows(parts),
        loss=joined((part.loss for part in parts), float),
        loo_loss=joined((part.loo_loss for part in parts), float),
        loo_output=joined_tensors(parts, "loo_output"),
        leverage=joined((part.leverage for part in parts), float),
        method=_METHOD_NAMES[joined((part.method for part in parts), np.int64)],
        mean_loo_loss=replies[-1].summary.mean_loo_loss,
        undefined={row: reason for part in parts for row, reason in sorted(part.undefined.items())},
    )


def suspects(replies: Sequence[pb.FindSuspectsResponse], info: ModelInfo) -> Suspects:
    parts = [reply.suspects for reply in replies]
    return Suspects(
        *origin(replies[0].provenance),
        **_named_rows(parts),
        scores=joined((part.scores for part in parts), float),
        targets=joined_tensors(parts, "targets"),
        suggested=joined_tensors(parts, "suggested"),
        data=records(parts, info),
    )


def flip(replies: Sequence[pb.FindSmallestFlipResponse]) -> Flip:
    first = replies[0].flip
    return Flip(
        *origin(replies[0].provenance),
        **_named_rows([reply.flip for reply in replies]),
        before=first.before,
        after=first.after,
        flipped=first.flipped,
        method=enum_name(pb.Method, first.method),
        target=_target(first),
        reason=first.reason or None,
    )


def validation(replies: Sequence[pb.ValidateResponse]) -> Validation:
    groups, summary = [reply.group for reply in replies[:-1]], replies[-1].validation
    return Validation(
        *origin(replies[-1].provenance),
        groups=[np.array(group.rows, np.int64) for group in groups],
        predicted=np.array([group.predicted for group in groups]),
        actual=np.array([group.actual for group in groups]),
        **{name: getattr(summary, name) for name in ("method", "correlation", "slope", "error", "mark", "explanation")},
    )
