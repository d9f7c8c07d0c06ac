"""Turns the engine's results into messages of about 1 MiB."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from leaveout.v1 import influence_service_pb2 as pb
from leaveout.wire import tensors
from leaveout.wire.notes import RowNote, summary
from leaveout_server.analysis.flips import Flip
from leaveout_server.analysis.groups import GroupEffects
from leaveout_server.analysis.influence import Influences
from leaveout_server.analysis.row_effects import RowEffects
from leaveout_server.analysis.suspects import Suspects
from leaveout_server.runtime.build import Served
from leaveout_server.runtime.records import Records

_MESSAGE_BYTES = 2**20
_REASON_BYTES = 256


def pieces(count: int, item_bytes: int) -> Iterator[slice]:
    size = max(1, _MESSAGE_BYTES // item_bytes)
    return (slice(start, start + size) for start in range(0, count, size))


class Responses:
    def __init__(self, served: Served, packed: bool, with_rows: bool = False, notes: Iterable[RowNote] = ()) -> None:
        self._notes = [*served.info.caveats, *summary(notes)]
        self._served, self._packed, self._with_rows = served, packed, with_rows
        self._records, self._id_bytes = Records(served.contents, packed), served.contents.longest_id

    def provenance(self, measure: str, own: Iterable[RowNote] = ()) -> pb.Provenance:
        info, notes = self._served.info, self._notes + summary(own)
        return pb.Provenance(version=info.version, regime=info.regime, measure=measure, notes=notes)

    def _entry_bytes(self, rows: np.ndarray) -> int:
        """The most that one of these rows takes in a list of them."""
        return 14 + self._id_bytes + (self._records.largest(np.unique(rows)) if self._with_rows else 0)

    def influences(
        self, measure: str, batches: Iterable[Influences], notes: Mapping[int, Sequence[RowNote]] | None = None
    ) -> Iterator[pb.ScoreInfluenceResponse]:
        """A query that has `notes` of its own shares no message with others."""
        done = 0
        for found in batches:
            yield from self._batch(found, done, measure, notes or {})
            done += len(found)

    def _batch(
        self, found: Influences, first_query: int, measure: str, notes: Mapping[int, Sequence[RowNote]]
    ) -> Iterator[pb.ScoreInfluenceResponse]:
        entry_bytes = 8 if found.rows is None else self._entry_bytes(found.rows)
        entry_bytes += 0 if found.token_scores is None else 8 * found.token_scores.shape[2]
        message, size, noted = pb.ScoreInfluenceResponse(), 0, None
        for query, scores in enumerate(found.scores):
            own = notes.get(first_query + query)
            for piece in pieces(len(scores), entry_bytes):
                part_bytes = len(scores[piece]) * entry_bytes + _REASON_BYTES
                if size and (size + part_bytes > _MESSAGE_BYTES or own is not noted):
                    yield message
                    size = 0
                if not size:
                    message, noted = pb.ScoreInfluenceResponse(provenance=self.provenance(measure, own or ())), own
                size += part_bytes
                result = message.results.add(
                    query=first_query + query,
                    value=found.values[query],
                    target=None if found.targets is None else self._records.labels(found.targets[query : query + 1]),
                    undefined=found.undefined.get(query, ""),
                    continues=piece.stop < len(scores),
                    rescored=found.rescored[query],
                    certain=found.certain[query],
                )
                if self._packed:
                    result.packed_scores = scores[piece].tobytes()
                else:
                    result.scores.extend(scores[piece].tolist())
                if found.rows is not None:
                    result.rows.extend(found.rows[query, piece].tolist())
                    if ids := self._records.ids(found.rows[query, piece]):
                        result.ids.CopyFrom(ids)
                    if self._with_rows:
                        result.data.CopyFrom(self._records.examples(found.rows[query, piece]))
                if found.token_scores is not None:
                    result.token_scores.CopyFrom(tensors.encode(found.token_scores[query, piece], self._packed))
                if solves := found.solves:
                    result.solve.residual, result.solve.steps = solves.residuals[query], solves.steps[query]
                    result.solve.converged = solves.converged[query]
        yield message

    def row_effects(self, found: RowEffects) -> Iterator[pb.RowEffects]:
        outputs = found.loo_outputs
        row_bytes = 32 + self._id_bytes + (0 if outputs is None else 8 * math.prod(outputs.shape[1:]))
        for piece in pieces(len(found.rows), row_bytes + _REASON_BYTES * bool(found.undefined)):
            rows = found.rows[piece].tolist()
            yield pb.RowEffects(
                rows=rows,
                ids=self._records.ids(found.rows[piece]),
                loss=found.losses[piece].tolist(),
                loo_loss=found.loo_losses[piece].tolist(),
                loo_output=None if outputs is None else tensors.encode(outputs[piece], self._packed),
                leverage=found.leverages[piece].tolist(),
                method=found.methods[piece].tolist(),
                undefined={row: found.undefined[row] for row in found.undefined.keys() & rows},
            )

    def group_effect(self, found: GroupEffects, first_query: int, method: int) -> pb.GroupEffect:
        return pb.GroupEffect(
            method=pb.Method.ValueType(method),
            before=found.before.tolist(),
            change=found.change.tolist(),
            targets=None if found.targets is None else self._records.labels(found.targets),
            undefined={first_query + query: reason for query, reason in found.undefined.items()},
        )

    def parameter_change(self, name: str, change: np.ndarray, reason: str) -> Iterator[pb.ParameterChange]:
        flat = change.ravel()
        for piece in pieces(flat.size, 8):
            part = tensors.encode(flat[piece], self._packed)
            yield pb.ParameterChange(name=name, shape=change.shape, change=part, undefined=reason)

    def suspects(self, found: Suspects) -> Iterator[pb.Suspects]:
        records, suggested = self._records, found.suggested
        extra = 2 * _REASON_BYTES + (0 if suggested is None else 2 * suggested[0].nbytes)
        for piece in pieces(len(found.rows), self._entry_bytes(found.rows) + extra):
            rows = found.rows[piece]
            yield pb.Suspects(
                rows=rows.tolist(),
                ids=records.ids(rows),
                scores=found.scores[piece].tolist(),
                targets=None if found.targets is None else records.labels(found.targets[piece]),
                suggested=None if suggested is None else records.labels(suggested[piece]),
                data=records.examples(rows) if self._with_rows else None,
            )

    def flip(self, found: Flip) -> Iterator[pb.Flip]:
        for piece in pieces(max(1, len(found.rows)), self._entry_bytes(found.rows)):
            yield pb.Flip(
                rows=found.rows[piece].tolist(),
                ids=self._records.ids(found.rows[piece]),
                before=found.before,
                after=found.after,
                flipped=not found.reason,
                method=pb.Method.ValueType(found.method.value),
                target=None if found.target is None else self._records.labels(found.target),
                reason=found.reason,
            )
