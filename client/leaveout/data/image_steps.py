"""Declares how pictures become a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Images:
    """As torchvision's `Resize`, `CenterCrop`, `ToTensor` and `Normalize`.

    With `resize`, the shorter side is resized to it and the centre is cropped to `size`. Without it, the whole
    picture is stretched to `size`, which is one side or (height, width).
    """

    size: int | tuple[int, int]
    resize: int | None = None
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    channels: int = 3
    resample: str = "bilinear"
