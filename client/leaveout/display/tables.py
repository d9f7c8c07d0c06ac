"""Columns as tables for people."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas

_MOST_LINES = 24
_WIDEST_CELL = 72


def printable(text: str) -> str:
    """Keeps users' text from moving the cursor or breaking a line."""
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
    """None stands for those left out."""
    return list(range(count)) if count <= most else [*range(most // 2), None, *range(count - most // 2, count)]


def format_table(title: str, columns: Mapping[str, Any], most_lines: int = _MOST_LINES) -> str:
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


class Tabular:
    """Shows itself as a table: in a terminal, in a notebook, and as a data frame."""

    def _title(self) -> str:
        raise NotImplementedError

    def _origin(self) -> str:
        return ""

    def _notes(self) -> Sequence[str]:
        return ()

    def _columns(self) -> dict[str, Any]:
        raise NotImplementedError

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(
            {name: list(x) if np.ndim(x) > 1 else np.asarray(x) for name, x in self._columns().items()}
        )

    def as_text(self, most_lines: int = _MOST_LINES) -> str:
        return "\n".join([self._text(most_lines), *note_lines(self._notes())])

    def _text(self, most_lines: int) -> str:
        return format_table(self._title() + self._origin(), self._columns(), most_lines)

    def __repr__(self) -> str:
        return self.as_text()

    def _html(self) -> str:
        from leaveout.display import pages

        return pages.paragraph(self._title() + self._origin(), "note") + pages.table(self._columns(), 100)

    def _repr_html_(self) -> str:
        from leaveout.display import pages

        return pages.fragment(pages.notes(self._notes()) + self._html())
