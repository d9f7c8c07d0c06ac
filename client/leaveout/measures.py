"""Measures that take more than a name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Output:
    """The element of a row's flattened outputs at `position`."""

    position: int


@dataclass(frozen=True)
class Parameter:
    """One element of a parameter, by its position in the flattened parameter."""

    name: str
    flat_index: int = 0


Measure = str | Output | Parameter | None
