"""Columns as tables for people."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

MOST_LINES = 24
_WIDEST_CELL = 72


def printable(text: str) -> str:
    """Escapes control characters, so that users' text cannot move the cursor or break a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def cell(value: Any) -> str:
    if isinstance(value, bytes):
        return "[image]"
    if isinstance(value, np.ndarray):
        return np.array2string(value.ravel(), 10**6, 3, threshold=8, separator=" ")
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e5 <= abs(float(value)) < 1e15 else f"{value:.5g}"
    return printable(str(value))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def note_lines(notes: Sequence[str]) -> list[str]:
    return [f"note: {printable(note)}" for note in notes]


def shown_lines(count: int, most: int) -> list[int | None]:
    """The numbers of the first and last lines, with None in place of those between."""
    return list(range(count)) if count <= most else [*range(most // 2), None, *range(count - most // 2, count)]


def format_table(title: str, columns: Mapping[str, Any], most_lines: int = MOST_LINES) -> str:
    shown, padded = shown_lines(len(next(iter(columns.values()))), most_lines), []
    for name, column in columns.items():
        cells = [printable(name), *("…" if at is None else cell(column[at]) for at in shown)]
        cells = [
            text if len(text) <= _WIDEST_CELL or name == "id" else text[: _WIDEST_CELL - 1] + "…" for text in cells
        ]
        width, prose = max(map(len, cells)), len(column) and isinstance(column[0], str)
        padded.append([text.ljust(width) if prose else text.rjust(width) for text in cells])
    lines = ("  ".join(line).rstrip() for line in zip(*padded, strict=True))
    return "\n".join([*filter(None, [printable(title)]), *lines])
