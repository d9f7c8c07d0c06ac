"""What a reader must know about an answer: the version's caveats, and remarks on the rows that were sent."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_MOST_ROW_NOTES = 20


class NoteWarning(UserWarning):
    """Gives the notes of an answer that is a plain array."""


class RowNote(NamedTuple):
    """Reads as "query 3 has ..."."""

    noun: str
    row: int
    text: str


def summary(notes: Iterable[RowNote]) -> list[str]:
    """One line for each distinct remark, with the first row that it concerns."""
    rows = defaultdict[tuple[str, str], list[int]](list)
    for noun, row, text in sorted(set(notes)):
        rows[noun, text].append(row)
    lines = [
        f"{noun} {own[0]}{f' (like {len(own) - 1:,} more)' * (len(own) > 1)} {text}"
        for (noun, text), own in rows.items()
    ]
    rest = len(lines) - _MOST_ROW_NOTES
    return lines[:_MOST_ROW_NOTES] + [f"{rest:,} more such notes are left out; send fewer rows to see them"] * (
        rest > 0
    )
