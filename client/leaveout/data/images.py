"""Reads pictures and folders of them, for a model that was registered with `images`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from leaveout.data.chunks import Chunk, Stream, same_values
from leaveout.data.datasets import dataset_of, image_paths
from leaveout.data.reader import Columns, Reader, has_items, one_of
from leaveout.v1.preparation_pb2 import ImagePreparation
from leaveout.wire.columns import objects
from leaveout.wire.errors import InvalidArgument, first_line
from leaveout.wire.preparation.base import Place
from leaveout.wire.rows import IMAGE, ONLY_INPUT, as_array

_PROBE_PICTURES = 8
_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
_UNREADABLE_SUFFIXES = {".heic", ".heif", ".avif", ".jxl"}  # pictures all the same, so they must not be passed over


class ImageReader(Reader):
    rows_at_once, row_axes, reads_items = 64, 3, True

    def stream(self, data: Any) -> Stream:
        if isinstance(data, str | os.PathLike):
            return image_files(Path(data))
        found, folder = super().stream(data), dataset_of(data)
        if not (paths := image_paths(folder)):
            return found
        _check_transform(folder, paths, self.preparation.image)
        relabel = getattr(folder, "target_transform", None) or int
        labels = [relabel(label) for _, label in folder.samples]
        return Stream([Chunk(paths, labels, list(map(str, paths)))], found.classes)

    def pick(self, named: dict[str, Any], targets: Any, from_dataset: bool) -> tuple[Any, Any]:
        if named.keys() & {*(self.keywords or ()), ONLY_INPUT}:
            return super().pick(named, targets, from_dataset)
        return one_of(named, (IMAGE, "img")), targets

    def is_lone(self, given: Any) -> bool:
        if "uint8" not in str(getattr(given, "dtype", "")):
            return super().is_lone(given)
        shape, coloured = tuple(getattr(given, "shape", ())), len(self.preparation.image.mean) == 3
        lone = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4) and (coloured or shape[2] == 1))
        if not lone and coloured and len(shape) == 3 and shape[0] == 3:
            raise InvalidArgument(f"{list(shape)} may be one picture or three grey ones; add the missing axis")
        return lone

    def is_raw(self, inputs: Any) -> bool:
        if not has_items(inputs):
            return False
        first = next(iter(inputs))
        return not isinstance(first, list) and "float" not in str(getattr(first, "dtype", ""))

    def raw(self, inputs: Any, targets: Any, place: Place) -> tuple[Columns, Any]:
        return {IMAGE: _pictures(inputs)}, targets

    def sendable(self, raw: Columns, place: Place) -> Columns:
        if raw[IMAGE].dtype.kind != "O":
            return raw
        return {IMAGE: objects(_file(picture, row, place) for row, picture in enumerate(raw[IMAGE]))}

    def readable(self, raw: Columns) -> Columns:
        from leaveout.wire.preparation.images import thumbnail

        return {IMAGE: objects(map(thumbnail, raw[IMAGE]))}


def _pictures(given: Any) -> np.ndarray:
    """uint8 pixels with channels last; or paths, files' bytes, Pillow images and arrays, one for each row."""

    def channels_last(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, -3, -1) if array.shape[-3] in (1, 3) and array.shape[-1] not in (1, 3, 4) else array

    def one(item: Any) -> Any:
        if isinstance(item, Mapping):  # a Hugging Face image that was not decoded
            item = item.get("bytes") or item.get("path")
        if hasattr(item, "shape"):
            array = as_array(item, "an image")
            return channels_last(array) if array.ndim == 3 else array
        return Path(item) if isinstance(item, str) else item

    if len(getattr(given, "shape", ())) < 3:
        return objects(map(one, given))
    array = as_array(given, "the images")
    if array.dtype != np.uint8:
        raise InvalidArgument(f"the images are {array.dtype}; pass uint8 pixels from 0 to 255")
    return channels_last(array) if array.ndim == 4 else array


def _file(picture: Any, row: int, place: Place) -> bytes:
    if isinstance(picture, bytes):
        return picture
    from leaveout.wire.preparation.images import png

    try:
        return Path(picture).read_bytes() if isinstance(picture, os.PathLike) else png(picture)
    except (OSError, ValueError) as error:
        raise place.error(row, f"has a broken image: {first_line(error)}") from None


def _check_transform(folder: Any, paths: Sequence[Path], images: ImagePreparation) -> None:
    """Refuses a transform that is neither random nor what `images` says, as the files are read without it."""
    from leaveout.wire.preparation.images import ImagePreparer

    preparer = ImagePreparer(images, IMAGE)
    for row, path in enumerate(paths[:_PROBE_PICTURES]):
        own = folder[row][0]
        if "float" not in str(getattr(own, "dtype", "")) or not same_values(own, folder[row][0]):
            return
        (declared,) = preparer.apply({IMAGE: objects([path])}, Place("picture", row))[0][IMAGE][:]
        # Libraries resample a little differently. The bound is in units of full brightness.
        if own.shape == declared.shape and np.abs(np.array(own.tolist()) - declared).mean() * max(images.std) < 0.02:
            return
    raise InvalidArgument(
        "the dataset's transform gives other inputs than the model's `images` do; make the two agree, or pass "
        "the folder's path to use `images` alone"
    )


def image_files(root: Path) -> Stream:
    """One picture, or a folder's. If all are in subfolders, those name their classes, as in an ImageFolder."""
    if not root.exists():
        raise InvalidArgument(f"there is no file or folder {str(root)!r}")
    if root.is_file():
        return Stream([Chunk([root], ids=[str(root)])])
    found = (
        Path(folder, name).relative_to(root) for folder, _, names in os.walk(root, followlinks=True) for name in names
    )
    # Hidden files are the system's own, such as macOS's "._photo.jpg".
    visible = (path for path in found if not any(part.startswith((".", "__MACOSX")) for part in path.parts))
    pictures = (path for path in visible if path.suffix.lower() in _IMAGE_SUFFIXES | _UNREADABLE_SUFFIXES)
    paths = sorted(pictures, key=lambda path: (path.parts[:-1][:1], str(path.parent), path.name))
    loose = [path for path in paths if len(path.parts) == 1]
    if not paths or 0 < len(loose) < len(paths):
        problem = f"{str(loose[0])!r} is outside the class folders of" if paths else "there are no images in"
        raise InvalidArgument(f"{problem} {str(root)!r}")
    labels = None if loose else [path.parts[0] for path in paths]
    files = [root / path for path in paths]
    return Stream([Chunk(files, labels, list(map(str, files)))], sorted(set(labels or ())))
