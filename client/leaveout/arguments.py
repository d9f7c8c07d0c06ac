"""The values that calls take as arguments, and the checks of plain ones."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from leaveout.wire.errors import InvalidArgument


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
Penalty = float | Mapping[str, float] | None


@dataclass(frozen=True)
class Images:
    """How pictures become inputs: as torchvision's `Resize`, `CenterCrop`, `ToTensor` and `Normalize`.

    With `resize`, the shorter side is resized to it and the centre is cropped to `size`. Without it, the whole
    picture is stretched to `size`, which is one side or (height, width).
    """

    size: int | tuple[int, int]
    resize: int | None = None
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    channels: int = 3
    resample: str = "bilinear"


@dataclass(frozen=True)
class RegisterOptions:
    """The options of `Client.register` that decide what is stored."""

    loss: str | Callable[..., Any] | None = None
    l2: Penalty = None
    batch_size: int | None = None
    weights: Any = None
    ids: Any = None
    parameters: str | Iterable[str] | None = None
    measures: Mapping[str, Callable[..., Any]] | None = None
    tokenizer: Any = None
    max_length: int | None = None
    images: Any = None
    classes: Iterable[Any] | None = None
    curvature: str = "auto"
    damping: float | None = None
    index_bytes: int | None = None


def whole_number(value: Any, what: str) -> int:
    try:
        return max(-(2**62), min(2**62, operator.index(value)))
    except TypeError:
        raise InvalidArgument(f"{what} must be a whole number, not {value!r}") from None


def number(value: Any, what: str) -> float:
    if not isinstance(value, Real):
        raise InvalidArgument(f"{what} must be a number, not {value!r}")
    return float(value)
