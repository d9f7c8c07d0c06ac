"""Streams of scores: over as many requests as the queries need, and resumed where one breaks."""

import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from leaveout.data.spool import SpoolFile, Written
from leaveout.display.tables import printable
from leaveout.transport import answers
from leaveout.transport.connection import Attempts, Connection
from leaveout.transport.requests import Piece
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.wire.errors import Error, UndefinedWarning
from leaveout.wire.notes import NoteWarning

# One query's result, in its parts.
Scored = tuple[pb.Provenance, list[pb.QueryInfluence]]


def by_query(replies: Iterable[pb.ScoreInfluenceResponse]) -> Iterator[Scored]:
    parts = []
    for reply in replies:
        for part in reply.results:
            parts.append(part)
            if not part.continues:
                yield reply.provenance, parts
                parts = []


def resumed(
    ask: Callable[[int], Iterable[pb.ScoreInfluenceResponse]], count: int, attempts: Attempts
) -> Iterator[Scored]:
    """Yields `count` results. After a break, `ask` is given how many have arrived whole, and asks for the others."""
    done = 0
    while done < count:
        try:
            for result in by_query(ask(done)):
                done += 1
                attempts.progressed()
                yield result
            return
        except Error as error:
            if done < count:
                attempts.pause_or_raise(error)


class _Recorded:
    """Messages that are made once and kept in a temporary file, so that every attempt sends the same ones."""

    def __init__(self, source: Iterator[pb.AggregateInfluenceRequest]) -> None:
        self._source, self._file, self._written = source, SpoolFile(), list[Written]()
        self._failure: Exception | None = None
        self._lock = threading.Lock()  # gRPC may still be reading for an attempt that has failed

    def __iter__(self) -> Iterator[pb.AggregateInfluenceRequest]:
        numbers = itertools.count()
        return iter(lambda: self._message(next(numbers)), None)

    def _message(self, number: int) -> pb.AggregateInfluenceRequest | None:
        with self._lock:
            if number < len(self._written):
                return pb.AggregateInfluenceRequest.FromString(self._file.read(self._written[number]).tobytes())
            if self._failure:  # a generator that has raised would otherwise seem to have ended
                raise self._failure
            try:
                if (message := next(self._source, None)) is not None:
                    self._written.append(self._file.write(np.frombuffer(message.SerializeToString(), np.uint8)))
            except Exception as error:
                self._failure = error
                raise
            return message


def scored(connection: Connection, pieces: Iterator[Piece], timeout: float | None, **settings: Any) -> Iterator[Scored]:
    attempts, stub = Attempts(connection, timeout), connection.influence

    def request(piece: Piece, skip: int = 0) -> pb.ScoreInfluenceRequest:
        return pb.ScoreInfluenceRequest(queries=piece.message(skip), **settings)

    def results(piece: Piece) -> Iterator[Scored]:
        count = 1 if settings["aggregate"] else len(piece)
        return resumed(
            lambda done: connection.stream(stub.ScoreInfluence, request(piece, done), attempts.timeout), count, attempts
        )

    if not settings["aggregate"]:
        return itertools.chain.from_iterable(map(results, pieces))
    leading = list(itertools.islice(pieces, 2))
    if len(leading) == 1:
        return results(leading[0])
    messages = _Recorded(pb.AggregateInfluenceRequest(request=request(x)) for x in itertools.chain(leading, pieces))

    def together(_: int) -> Iterator[pb.ScoreInfluenceResponse]:
        return (reply.response for reply in connection.exchange(stub.AggregateInfluence, messages, attempts.timeout))

    return resumed(together, 1, attempts)


def score_new(
    connection: Connection,
    candidates: Iterator[Piece],
    queries: Iterator[Piece],
    timeout: float | None,
    **settings: Any,
) -> tuple[np.ndarray, list[str]]:
    """The scores as [queries, candidates], from one request for each pair of pieces; and the answer's notes."""
    attempts, asked, notes = Attempts(connection, timeout), list(queries), list[str]()
    method, aggregate = connection.influence.ScoreNewRows, settings["aggregate"]

    def block(new: Piece, piece: Piece) -> np.ndarray:
        def ask(done: int) -> Iterator[pb.ScoreInfluenceResponse]:
            request = pb.ScoreNewRowsRequest(queries=piece.message(done), candidates=new.message(), **settings)
            return (reply.response for reply in connection.stream(method, request, attempts.timeout))

        return as_array(resumed(ask, 1 if aggregate else len(piece), attempts), notes)

    scores = np.hstack([np.vstack([block(new, piece) for piece in asked]) for new in candidates])
    return np.average(scores, 0, list(map(len, asked)), keepdims=True) if aggregate else scores, notes


def as_array(results: Iterable[Scored], notes: list[str]) -> np.ndarray:
    """A line for each query. Adds the answer's notes to `notes`, and warns of the reason for any NaN."""
    lines, reasons = [], dict[str, int]()
    for query, (provenance, parts) in enumerate(results):
        lines.append(answers.scores(parts))
        notes += [note for note in provenance.notes if note not in notes]
        if parts[0].undefined:
            reasons.setdefault(parts[0].undefined, query)
    for reason, query in reasons.items():
        warnings.warn(f"scores of query {query} are NaN: {reason}", UndefinedWarning, stacklevel=3)
    return np.stack(lines)


def warn_of(notes: list[str]) -> None:
    """Gives the notes as one warning, since a plain array has no room for them."""
    if notes:
        warnings.warn("\n".join(map(printable, notes)), NoteWarning, stacklevel=3)
