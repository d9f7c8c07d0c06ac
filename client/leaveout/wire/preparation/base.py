"""What every kind of preparation offers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from leaveout.wire.columns import Column
from leaveout.wire.errors import InvalidArgument, listing
from leaveout.wire.notes import RowNote

Raw = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Place:
    """Where some rows stand among all, for errors and notes."""

    noun: str
    first: int = 0
    notes: list[RowNote] = field(default_factory=list)

    def note(self, row: int, text: str) -> None:
        self.notes.append(RowNote(self.noun, self.first + row, text))

    def error(self, row: int, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{self.noun} {self.first + row} {problem}")


class Preparer(Protocol):
    def apply(self, raw: Raw, place: Place) -> tuple[dict[str, Column], np.ndarray | None]:
        """The inputs, and the targets if they too come from the raw rows."""


def require(raw: Raw, names: list[str]) -> int:
    """The number of rows in those columns."""
    if missing := [name for name in names if name not in raw]:
        raise InvalidArgument(f"the rows lack the columns {listing(missing)}; they have {listing(raw)}")
    counts = {len(raw[name]) for name in names}
    if len(counts) > 1 or not min(counts):
        raise InvalidArgument(f"each column needs the same number of rows, at least one, not {sorted(counts)}")
    return counts.pop()
