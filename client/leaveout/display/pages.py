"""Pieces of HTML. Every string that is not written here is escaped here."""

import base64
from collections.abc import Iterable, Mapping
from html import escape
from importlib import resources
from typing import Any

import numpy as np

from leaveout.display.tables import cell, printable, shown_lines

_LONGEST_TEXT = 1200
_PLOT, _MARGIN = 300, 52
# A page runs nothing and fetches nothing, even if some text were to get through as markup.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def fragment(body: str) -> str:
    style = resources.files("leaveout.display").joinpath("pages.css").read_text(encoding="utf-8")
    # The classes keep a notebook from reading dollar signs as mathematics.
    return f'<style>{style}</style><div class="leaveout tex2jax_ignore mathjax_ignore">{body}</div>'


def page(title: str, body: str) -> str:
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><body>{fragment(body)}</body></html>\n'
    )


def heading(text: str, level: int) -> str:
    return f"<h{level}>{escape(printable(text))}</h{level}>"


def paragraph(text: str, kind: str = "") -> str:
    return f'<p class="{escape(kind)}">{escape(printable(text))}</p>'


def notes(texts: Iterable[str]) -> str:
    return "".join(paragraph(f"Note: {text}", "fair") for text in texts)


def side_by_side(parts: Iterable[str]) -> str:
    return f'<div class="sides">{"".join(f"<div>{part}</div>" for part in parts)}</div>'


def _picture(value: Any) -> bytes | None:
    """The value as a PNG if it is a thumbnail, or an array shaped like a picture, stretched to its own range."""
    if isinstance(value, bytes):
        return value
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fu":
        return None
    pixels = np.moveaxis(value, 0, -1) if value.ndim == 3 and len(value) in (1, 3) else value
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)) or min(pixels.shape[:2]) < 8:
        return None
    from leaveout.wire.preparation.images import thumbnail

    return thumbnail((255 * ((pixels - pixels.min()) / (np.ptp(pixels) or 1))).astype(np.uint8))


def _image(png: bytes) -> str:
    return f'<img alt="a row\'s image" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def _cell(value: Any) -> str:
    if png := _picture(value):
        return f"<td>{_image(png)}</td>"
    if not isinstance(value, str):
        return f'<td class="number">{escape(cell(value))}</td>'
    text = "\n".join(map(printable, value[:_LONGEST_TEXT].splitlines())) + "…" * (len(value) > _LONGEST_TEXT)
    kind = value if value in ("helps", "hurts") else "prose" if len(text) > 40 else "word"
    return f'<td class="{kind}">{escape(text)}</td>'


def table(columns: Mapping[str, Any], most_lines: int = 1000) -> str:
    kinds = ("word" if len(column) and isinstance(column[0], str) else "number" for column in columns.values())
    head = "".join(
        f'<th class="{kind}">{escape(printable(name))}</th>' for name, kind in zip(columns, kinds, strict=True)
    )
    lines = (
        "".join("<td>…</td>" if at is None else _cell(column[at]) for column in columns.values())
        for at in shown_lines(len(next(iter(columns.values()))), most_lines)
    )
    return f'<div class="scroll"><table><tr>{head}</tr>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def rows(columns: Mapping[str, Any]) -> str:
    """A gallery if the rows are pictures, and otherwise a table."""
    name = next((name for name, column in columns.items() if len(column) and _picture(column[0])), None)
    if name is None:
        return table(columns)
    figures = []
    for at, value in enumerate(columns[name]):
        facts = {
            key: f"{column[at]:.3g}" if key == "score" else cell(column[at])
            for key, column in columns.items()
            if key != name
        }
        caption = "<br>".join(
            f"<span>{escape(key)}</span> {escape(text)}" for key, text in facts.items() if key != "id"
        )
        figures.append(
            f'<figure title="{escape(facts.get("id", ""))}">{_image(_picture(value) or b"")}'
            f"<figcaption>{caption}</figcaption></figure>"
        )
    return f'<div class="gallery">{"".join(figures)}</div>'


def scatter(x: np.ndarray, y: np.ndarray, x_name: str, y_name: str) -> str:
    """An SVG scatter plot. Both axes have one scale, so perfect agreement lies on the diagonal."""
    reach, step = 1.05 * float(np.abs([x, y]).max()) or 1.0, max(1, len(x) // 2000)
    half, left, right = _PLOT / 2, _MARGIN, _MARGIN + _PLOT
    points = "".join(
        f'<circle cx="{left + half * (1 + a / reach):.1f}" cy="{half * (1 - b / reach):.1f}" r="2.2"/>'
        for a, b in zip(x[::step], y[::step], strict=True)
    )
    ticks = "".join(
        f'<text x="{left + half * (1 + share)}" y="{_PLOT + 14}">{share * reach:.2g}</text>'
        f'<text x="{left - 18}" y="{half * (1 - share) + 4}">{share * reach:.2g}</text>'
        for share in (-0.8, 0, 0.8)
    )
    return (
        f'<svg role="img" aria-label="{escape(y_name)} against {escape(x_name)}" '
        f'width="{right + 1}" height="{_PLOT + 36}">'
        f'<rect x="{left}" width="{_PLOT}" height="{_PLOT}"/>'
        f'<path d="M{left} {_PLOT}L{right} 0M{left} {half}H{right}M{left + half} 0V{_PLOT}"/>{points}{ticks}'
        f'<text x="{left + half}" y="{_PLOT + 32}">{escape(x_name)}</text>'
        f'<text transform="translate(10 {half}) rotate(-90)">{escape(y_name)}</text></svg>'
    )
