"""Keeps class numbers from being taken for other classes than were meant."""

import re
from collections.abc import Sequence

import numpy as np

from leaveout.wire.errors import InvalidArgument, listing
from leaveout.wire.preparation.base import Place

_TRUTHS = {"false": "0", "true": "1"}
_NUMBER = re.compile(r"(?:^-|(?<![^\W_]))\d+(?:\.\d+)?", re.ASCII)


def renumbered(targets: np.ndarray, theirs: Sequence[str], own: Sequence[str], place: Place) -> np.ndarray:
    """Turns positions among the data's classes into positions among the model's, where their names differ in that."""
    exact, alike = ({key(name): at for at, name in enumerate(own)} for key in (str, str.casefold))
    found = np.array([exact.get(name, alike.get(name.casefold(), -1)) for name in theirs], np.int64)
    if ((found < 0) | (found == np.arange(len(found)))).all():
        return targets
    known = (targets >= 0) & (targets < len(found))
    numbers = np.where(known, found[targets * known], targets)
    if (lacking := np.argwhere(known & (numbers < 0))).size:
        name = theirs[targets[*lacking[0]]]
        raise place.error(lacking[0, 0], f"has the unknown label {name!r}; use one of the classes {listing(own)}")
    return numbers


def named_numbers(classes: Sequence[object]) -> list[float]:
    """The number in each name, as in "1" or "1 star", if one of them is another class's position. Otherwise empty."""
    found = [_NUMBER.findall(_TRUTHS.get(str(name).casefold(), str(name))) for name in classes]
    numbers = [float(own[0]) if len(own) == 1 else np.nan for own in found]
    # One name among words, such as "type 2", is not what a bare number would mean.
    if 2 * np.isnan(numbers).sum() >= len(numbers):
        return []
    return (
        numbers
        if any(number != at and 0 <= number < len(numbers) and number.is_integer() for at, number in enumerate(numbers))
        else []
    )


def ambiguous_numbers(classes: Sequence[object]) -> InvalidArgument:
    return InvalidArgument(
        f"the targets are numbers, which may be the names or the positions of the classes {listing(classes)}; "
        "give the names, as strings"
    )


def check_training_numbers(targets: np.ndarray, classes: Sequence[object]) -> None:
    """Refuses numeric targets, which count as positions, if every one of them could as well be a class's name."""
    if targets.ndim == 1 and np.isin(targets, named_numbers(classes)).all():
        raise ambiguous_numbers(classes)
