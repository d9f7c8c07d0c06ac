"""Pictures to pixels of one size."""

import io
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from leaveout.v1.preparation_pb2 import ImagePreparation
from leaveout.wire.columns import Column, Pixels
from leaveout.wire.errors import InvalidArgument, ResourceExhausted, first_line
from leaveout.wire.extras import needs_extra
from leaveout.wire.preparation.base import Place, Raw, require
from leaveout.wire.rows import IMAGE

with needs_extra("images"):
    from PIL import Image, ImageOps, UnidentifiedImageError

# Pillow reads some other formats by starting programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_MOST_PIXELS = 2**27
_MOST_BYTES = 2**30
_THUMBNAIL = 96


def png(given: Any, longest: int | None = None) -> bytes:
    """A PNG file's bytes, from a file, a Pillow image, or uint8 [height, width] or [height, width, channels]."""
    picture, file = _opened(given).copy(), io.BytesIO()
    if longest:
        picture.thumbnail((longest, longest))
    if picture.mode in ("CMYK", "YCbCr", "HSV", "LAB"):
        picture = picture.convert("RGB")
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()


def thumbnail(given: Any) -> bytes:
    return png(given, _THUMBNAIL)


def _opened(given: Any) -> Image.Image:
    if isinstance(given, Image.Image):
        return given
    if isinstance(given, np.ndarray):
        if given.dtype != np.uint8 or given.ndim < 2 or given.shape[2:] not in ((), (1,), (3,), (4,)):
            raise ValueError(f"it is {given.dtype} {list(given.shape)}, not uint8 [height, width, channels]")
        return Image.fromarray(given[..., 0] if given.shape[2:] == (1,) else given)
    if not isinstance(given, bytes | os.PathLike):  # a caller's string must never become a path on the server
        raise ValueError(f"it is {type(given).__name__}, not a file's bytes or pixels")
    return Image.open(io.BytesIO(given) if isinstance(given, bytes) else given, formats=_FORMATS)


class ImagePreparer:
    def __init__(self, description: ImagePreparation, name: str) -> None:
        self._description, self._name = description, name
        self._size = width, height = description.width, description.height
        if not 0 < width * height <= _MOST_PIXELS or 0 < description.shorter_side < max(self._size):
            raise InvalidArgument("images need a size, and a resize that is no smaller than it")
        if description.resample.upper() not in Image.Resampling.__members__:
            raise InvalidArgument(f"{description.resample!r} is not a way to resample; use 'bilinear' or 'bicubic'")
        mean, std = description.mean, description.std
        if len(mean) not in (1, 3) or len(std) != len(mean) or not math.isfinite(sum([*mean, *std])) or min(std) <= 0:
            raise InvalidArgument("images have 1 or 3 channels, each with a mean and a std above 0")

    def apply(self, raw: Raw, place: Place) -> tuple[dict[str, Column], None]:
        count, description = require(raw, [IMAGE]), self._description
        shape, given = (count, description.height, description.width, len(description.mean)), raw[IMAGE]
        if given.dtype == np.uint8 and description.shorter_side == 0 and shape in (given.shape, (*given.shape, 1)):
            return {self._name: Pixels(given.reshape(shape), description.mean, description.std)}, None
        if math.prod(shape) > _MOST_BYTES:
            raise ResourceExhausted(f"{count} images take over 1 GiB once decoded; send fewer at a time")
        pixels = np.empty(shape, np.uint8)

        def fill(row: int) -> None:
            try:
                pixels[row] = np.asarray(self._fitted(_opened(given[row]))).reshape(shape[1:])
            except Exception as error:  # Pillow's decoders raise many kinds
                path = f" {os.fspath(given[row])!r}" if isinstance(given[row], os.PathLike) else ""
                unknown = isinstance(error, UnidentifiedImageError)
                cause = f"it is none of {', '.join(_FORMATS)}" if unknown else first_line(error)
                raise place.error(row, f"has a broken image{path}: {cause}") from None

        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(pool.map(fill, range(count)))
        return {self._name: Pixels(pixels, description.mean, description.std)}, None

    def _fitted(self, picture: Image.Image) -> Image.Image:
        description = self._description
        resample, side = Image.Resampling[description.resample.upper()], description.shorter_side
        if picture.mode.startswith(("I", "F")):
            raise ValueError("it has more than 8 bits a channel, which would be clipped")
        if picture.width * picture.height > _MOST_PIXELS or side**2 * max(picture.size) > _MOST_PIXELS * min(
            picture.size
        ):
            raise ValueError(f"it is too large, at {picture.width} by {picture.height}")
        picture = ImageOps.exif_transpose(picture) if description.upright else picture
        picture = picture.convert("RGB" if len(description.mean) == 3 else "L")
        if not side:
            return picture.resize(self._size, resample)
        width, height = (side * size // min(picture.size) for size in picture.size)
        rounded = math.floor if description.crop_rounds_down else round
        left, top = rounded((width - description.width) / 2), rounded((height - description.height) / 2)
        box = left, top, left + description.width, top + description.height
        return picture.resize((width, height), resample).crop(box)
