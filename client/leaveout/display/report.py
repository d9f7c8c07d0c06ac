"""One self-contained page about a model and some queries."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from leaveout.display import pages
from leaveout.display.tables import cell, counted
from leaveout.measures import Measure
from leaveout.results import Influence
from leaveout.transport import requests
from leaveout.wire.columns import objects
from leaveout.wire.errors import FailedPrecondition, InvalidArgument
from leaveout.wire.rows import CHAT, IMAGE

if TYPE_CHECKING:
    from leaveout.model import Model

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


def make_report(model: "Model", queries: Any, top_k: int, measure: Measure, suspects: int, validate: bool) -> Report:
    info, parts, notes = model.info, list[str](), list[str]()
    if queries is not None:
        parts += _about_queries(model, queries, top_k, measure, notes)
    if suspects:
        found = model.suspects(suspects, with_rows=True)
        parts += [pages.heading("Suspects", 2), pages.paragraph(found._title(), "note"), pages.rows(found._columns())]
        notes += found.notes
    if validate:
        parts.append(pages.heading("Can these scores be trusted?", 2))
        try:
            checked = model.validate()
            parts.append(checked._html())
            notes += checked.notes
        except (InvalidArgument, FailedPrecondition) as error:
            parts.append(pages.paragraph(f"That cannot be checked: {error}", "fair"))
    facts = f"{counted(info.rows, 'training row')}, {counted(info.parameters, 'parameter')}"
    facts += f" [{info.regime}, version {info.version}]"
    distinct = tuple(dict.fromkeys(notes))
    head = pages.heading(info.name, 1) + pages.paragraph(facts, "note") + pages.notes(distinct)
    return Report(f"leaveout: {info.name}", distinct, head + "".join(parts))


def _about_queries(model: "Model", queries: Any, top_k: int, measure: Measure, notes: list[str]) -> Iterator[str]:
    """Adds the answers' notes to `notes`."""
    asked = requests.Pieces()
    for piece in requests.pieces(queries, model._form):
        asked.append(piece)
        if piece.first + len(piece) > _MOST_QUERIES:
            raise InvalidArgument(f"a report shows at most {_MOST_QUERIES} queries; choose some")
    sides = {
        select: list(model.influence(asked, top_k=top_k, select=select, measure=measure, with_rows=True))
        for select in ("positive", "negative")
    }
    notes += [note for top in sides["positive"] for note in top.notes]
    yield pages.paragraph("A row's score is the change in the query's measure if that row is removed.", "note")
    for number, query in enumerate(_each_query(asked)):
        top = sides["positive"][number]
        target = "" if top.target is None else f" for {cell(top.target)}"
        yield pages.heading(f"Query {number}: {top.measure}{target} is {cell(top.value)}", 2) + pages.rows(query)
        if top.undefined:
            yield pages.paragraph(f"Its scores are undefined: {top.undefined}", "poor")
            continue
        headings = _HEADINGS.get(top.measure, _NEUTRAL).items()
        yield pages.side_by_side(*(pages.heading(text, 3) + _side(sides[key][number], key) for key, text in headings))


def _side(top: Influence, select: str) -> str:
    kept = top.scores > 0 if select == "positive" else top.scores < 0
    columns = {name: np.asarray(values)[kept] for name, values in top._columns().items() if name != "effect"}
    return pages.rows(columns) if kept.any() else pages.paragraph("None.", "note")


def _each_query(asked: requests.Pieces) -> Iterator[dict[str, Any]]:
    """As a table of one line."""
    for piece in asked:
        form = piece.form
        assert piece.rows is not None
        for at in range(len(piece)):
            columns = {name: x[at : at + 1] for name, x in (piece.rows.raw or piece.rows.inputs).items()}
            if form.kind == "image" and piece.rows.raw:
                from leaveout.wire.preparation.images import thumbnail

                columns = {IMAGE: objects([thumbnail(columns[IMAGE][0])])}
            elif form.kind == "text" and CHAT in columns:
                columns = {CHAT: objects(["".join(columns[CHAT][0])])}
            elif piece.rows.columns:
                columns = dict(zip(piece.rows.columns, next(iter(columns.values())).T, strict=True))
            yield columns
