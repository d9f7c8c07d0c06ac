"""One self-contained page about a model and some queries."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from leaveout.display import pages
from leaveout.display.tables import cell, counted
from leaveout.info import ModelInfo
from leaveout.results import Influence, Suspects, Validation
from leaveout.transport.requests import Piece, Pieces
from leaveout.wire.errors import FailedPrecondition, InvalidArgument

_MOST_QUERIES = 100
_HEADINGS = {
    "loss": {"negative": "Rows that hurt", "positive": "Rows that help"},
    "margin": {"positive": "Rows that speak against it", "negative": "Rows that speak for it"},
}
_NEUTRAL = {"positive": "Rows that lower it", "negative": "Rows that raise it"}


@dataclass(frozen=True, repr=False)
class Report:
    title: str
    notes: tuple[str, ...]
    _body: str

    @property
    def html(self) -> str:
        return pages.page(self.title, self._body)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        return pages.fragment(self._body)

    def __repr__(self) -> str:
        return f"Report({self.title!r}); call save(path), and open that in a browser"


class ReportWriter:
    """Collects a report's sections, and the notes of the answers in them."""

    def __init__(self, info: ModelInfo) -> None:
        self._info, self._body, self._notes = info, "", list[str]()

    def add_queries(self, pieces: Iterable[Piece], influence: Callable[..., Iterable[Influence]]) -> None:
        asked = Pieces()
        for piece in pieces:
            asked.append(piece)
            if piece.first + len(piece) > _MOST_QUERIES:
                raise InvalidArgument(f"a report shows at most {_MOST_QUERIES} queries; choose some")
        sides = {select: list(influence(asked, select=select)) for select in ("positive", "negative")}
        self._body += pages.paragraph(
            "A row's score is the change in the query's measure if that row is removed.", "note"
        )
        for at, query in enumerate(_each_query(asked)):
            top = sides["positive"][at]
            self._notes += top.notes
            target = "" if top.target is None else f" for {cell(top.target)}"
            self._body += pages.heading(f"Query {at}: {top.measure}{target} is {cell(top.value)}", 2) + pages.rows(
                query
            )
            if top.undefined:
                self._body += pages.paragraph(f"Its scores are undefined: {top.undefined}", "poor")
                continue
            headings = _HEADINGS.get(top.measure, _NEUTRAL).items()
            self._body += pages.side_by_side(pages.heading(x, 3) + _side(sides[key][at], key) for key, x in headings)

    def add_suspects(self, found: Suspects) -> None:
        self._body += pages.heading("Suspects", 2) + pages.paragraph(found._title(), "note")
        self._body += pages.rows(found._columns())
        self._notes += found.notes

    def add_validation(self, validate: Callable[[], Validation]) -> None:
        self._body += pages.heading("Can these scores be trusted?", 2)
        try:
            checked = validate()
            self._body += checked._html()
            self._notes += checked.notes
        except (InvalidArgument, FailedPrecondition) as error:
            self._body += pages.paragraph(f"That cannot be checked: {error}", "fair")

    def finish(self) -> Report:
        info, notes = self._info, tuple(dict.fromkeys(self._notes))
        facts = f"{counted(info.rows, 'training row')}, {counted(info.parameters, 'parameter')}"
        facts += f" [{info.regime}, version {info.version}]"
        head = pages.heading(info.name, 1) + pages.paragraph(facts, "note") + pages.notes(notes)
        return Report(f"leaveout: {info.name}", notes, head + self._body)


def _side(top: Influence, select: str) -> str:
    kept = top.scores > 0 if select == "positive" else top.scores < 0
    columns = {name: np.asarray(values)[kept] for name, values in top._columns().items() if name != "effect"}
    return pages.rows(columns) + pages.notes(top._doubts()) if kept.any() else pages.paragraph("None.", "note")


def _each_query(asked: Pieces) -> Iterator[Mapping[str, Any]]:
    """Each query as a table of one line."""
    for piece in asked:
        assert piece.rows is not None
        for at in range(len(piece)):
            columns = {name: x[at : at + 1] for name, x in (piece.rows.raw or piece.rows.inputs).items()}
            if piece.rows.columns:
                columns = dict(zip(piece.rows.columns, next(iter(columns.values())).T, strict=True))
            yield piece.reader.readable(columns) if piece.rows.raw else columns
