"""Class names that read as numbers, and so can be mistaken for class numbers."""

import re
from collections.abc import Sequence

import numpy as np

from leaveout.errors import InvalidArgument, listing

_TRUTHS = {"false": "0", "true": "1"}
_NUMBER = re.compile(r"(?:^-|(?<![^\W_]))\d+(?:\.\d+)?", re.ASCII)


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
    """Numbers are positions, so they are refused if every one of them could as well be a name."""
    if targets.ndim == 1 and np.isin(targets, named_numbers(classes)).all():
        raise ambiguous_numbers(classes)
