"""Turns the server's replies into results."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from leaveout.info import ModelInfo, enum_name
from leaveout.results import Flip, GroupEffect, Influence, LeaveOneOut, Records, Suspects, Validation
from leaveout.transport.selection import Ids
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.data_pb2 import Regime
from leaveout.wire import tensors
from leaveout.wire.columns import objects
from leaveout.wire.errors import UndefinedWarning
from leaveout.wire.rows import CHAT, COMPLETION, TEXT

_METHOD_NAMES = np.array([enum_name(pb.Method, value) for value in pb.Method.values()])


def _joined(messages: Sequence[Any], field: str, dtype: type = float) -> np.ndarray:
    return np.concatenate([np.array(getattr(message, field), dtype) for message in messages])


def _joined_tensors(messages: Sequence[Any], field: str) -> np.ndarray | None:
    if not messages[0].HasField(field):
        return None
    return np.concatenate([tensors.decode(getattr(message, field)) for message in messages])


def _origin(first: pb.Provenance, *others: pb.Provenance) -> tuple[str, str, str, tuple[str, ...]]:
    """The version, regime, measure and notes of an answer, which may have taken several requests."""
    notes = dict.fromkeys(note for provenance in (first, *others) for note in provenance.notes)
    return first.version, enum_name(Regime, first.regime), first.measure, tuple(notes)


def scores(parts: Sequence[pb.QueryInfluence]) -> np.ndarray:
    return np.frombuffer(bytearray().join(part.packed_scores for part in parts), np.float64)


def _target(message: Any) -> Any:
    return tensors.decode(message.target).tolist()[0] if message.HasField("target") else None


def _named_rows(parts: Sequence[Any]) -> dict[str, Any]:
    rows, ids = _joined(parts, "rows", np.int64), _joined_tensors(parts, "ids")
    return {
        "rows": rows,
        "ids": rows if ids is None else ids.astype(np.int64).view(Ids) if ids.dtype.kind in "iu" else ids,
    }


def records(parts: Sequence[Any], info: ModelInfo) -> Records | None:
    if not parts[0].HasField("data"):
        return None
    data = [part.data for part in parts]
    named = [part.raw or part.inputs for part in data]
    # A message's map has no order of its own.
    order = dict.fromkeys(
        [*(name for name in info.columns or (TEXT, COMPLETION) if name in named[0]), *sorted(named[0])]
    )
    columns = {name: np.concatenate([_column(name, own[name]) for own in named]) for name in order}
    return Records(**_named_rows(parts), columns=columns, targets=_joined_tensors(data, "targets"))


def _column(name: str, tensor: Any) -> np.ndarray:
    values = tensors.decode_input(tensor, name)[:]
    return objects(map("".join, values)) if name == CHAT and values.dtype.kind == "O" else values


def influence(provenance: pb.Provenance, parts: Sequence[pb.QueryInfluence], info: ModelInfo) -> Influence:
    first = parts[0]
    solved = first.HasField("solve")
    return Influence(
        *_origin(provenance),
        **_named_rows(parts),
        scores=scores(parts),
        value=first.value,
        target=_target(first),
        residual=first.solve.residual if solved else None,
        steps=first.solve.steps if solved else None,
        converged=first.solve.converged if solved else None,
        rescored=first.rescored,
        certain=first.certain,
        token_scores=_joined_tensors(parts, "token_scores"),
        undefined=first.undefined or None,
        data=records(parts, info),
    )


def leave_one_out(replies: Sequence[pb.ApproxLeaveOneOutResponse]) -> LeaveOneOut:
    parts = [reply.rows for reply in replies[:-1]]
    return LeaveOneOut(
        *_origin(replies[-1].provenance),
        **_named_rows(parts),
        loss=_joined(parts, "loss"),
        loo_loss=_joined(parts, "loo_loss"),
        loo_output=_joined_tensors(parts, "loo_output"),
        leverage=_joined(parts, "leverage"),
        method=_METHOD_NAMES[_joined(parts, "method", np.int64)],
        mean_loo_loss=replies[-1].summary.mean_loo_loss,
        undefined={row: reason for part in parts for row, reason in sorted(part.undefined.items())},
    )


def group_effect(
    replies: Sequence[tuple[int, pb.ApproxLeaveOneOutResponse]], rows: Sequence[int], fetch: Callable[[], Any]
) -> GroupEffect:
    """Each reply comes with the number of its request's first query."""
    parts = [reply.group for _, reply in replies]
    return GroupEffect(
        *_origin(*(reply.provenance for _, reply in replies)),
        rows=np.array(rows, np.int64),
        before=_joined(parts, "before"),
        change=_joined(parts, "change"),
        target=_joined_tensors(parts, "targets"),
        method=enum_name(pb.Method, parts[0].method),
        undefined={first + at: why for first, reply in replies for at, why in sorted(reply.group.undefined.items())},
        _fetch=fetch,
    )


def parameter_change(replies: Sequence[pb.ApproxLeaveOneOutResponse]) -> dict[str, np.ndarray]:
    pieces = (reply.parameter for reply in replies if reply.HasField("parameter"))
    changes = {}
    for name, group in itertools.groupby(pieces, lambda piece: piece.name):
        parts = list(group)
        flat = np.concatenate([tensors.decode(part.change) for part in parts])
        changes[name] = flat.reshape(tuple(parts[0].shape))
        if parts[0].undefined:
            warnings.warn(f"some changes of {name!r} are NaN: {parts[0].undefined}", UndefinedWarning, stacklevel=5)
    return changes


def suspects(replies: Sequence[pb.FindSuspectsResponse], info: ModelInfo) -> Suspects:
    parts = [reply.suspects for reply in replies]
    return Suspects(
        *_origin(replies[0].provenance),
        **_named_rows(parts),
        scores=_joined(parts, "scores"),
        targets=_joined_tensors(parts, "targets"),
        suggested=_joined_tensors(parts, "suggested"),
        data=records(parts, info),
    )


def flip(replies: Sequence[pb.FindSmallestFlipResponse]) -> Flip:
    first = replies[0].flip
    return Flip(
        *_origin(replies[0].provenance),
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
        *_origin(replies[-1].provenance),
        groups=[np.array(group.rows, np.int64) for group in groups],
        predicted=np.array([group.predicted for group in groups]),
        actual=np.array([group.actual for group in groups]),
        **{name: getattr(summary, name) for name in ("method", "correlation", "slope", "error", "mark", "explanation")},
    )
