"""An `Images` or a Hugging Face image processor as a stored description."""

import operator
from typing import Any

import numpy as np

from leaveout.arguments import Images
from leaveout.v1.preparation_pb2 import ImagePreparation
from leaveout.wire.columns import objects
from leaveout.wire.errors import InvalidArgument, first_line
from leaveout.wire.preparation.base import Place
from leaveout.wire.preparation.images import Image, ImagePreparer
from leaveout.wire.rows import IMAGE

_REMEDY = "declare the steps with leaveout.Images, or pass the tensors that it makes"


def describe_images(images: Any) -> ImagePreparation:
    if not isinstance(images, Images) and not hasattr(images, "do_resize"):
        raise InvalidArgument(f"`images` must be a leaveout.Images or an image processor, not {type(images).__name__}")
    try:
        description = _declared(images if isinstance(images, Images) else _settings_of(images))
    except (TypeError, ValueError) as error:
        raise InvalidArgument(
            f"`images` needs a fixed size, and a mean and std for each channel: {first_line(error)}"
        ) from None
    if not isinstance(images, Images):
        description.crop_rounds_down = description.upright = True
        _check(description, images)
    return description


def _declared(images: Images) -> ImagePreparation:
    height, width = map(operator.index, np.broadcast_to(images.size, 2))
    mean, std = (np.broadcast_to(values, images.channels).tolist() for values in (images.mean, images.std))
    side = images.resize or 0
    return ImagePreparation(height=height, width=width, shorter_side=side, resample=images.resample, mean=mean, std=std)


def _settings_of(processor: Any) -> Images:
    sizes, share = dict(processor.size), getattr(processor, "crop_pct", None)
    size: Any = sizes.get("height"), sizes.get("width")
    resize = sizes.get("shortest_edge")
    if resize and share:  # ConvNeXt's and ResNet's
        size, resize = resize, int(resize / share) if resize < 384 else None
    elif resize and getattr(processor, "do_center_crop", False):
        size = processor.crop_size["height"], processor.crop_size["width"]
    mean, std = (
        np.array(x) for x in ((processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1))
    )
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    channels = 1 if mean.shape == (1,) else 3
    resample = Image.Resampling(int(processor.resample)).name.lower()
    return Images(size, resize, (mean / scale).tolist(), (std / scale).tolist(), channels, resample)


def _check(description: ImagePreparation, processor: Any) -> None:
    random, mode = np.random.default_rng(0), "RGB" if len(description.mean) == 3 else "L"
    for size in ((301, 203), (97, 150)):
        picture = Image.fromarray(random.integers(256, size=(24, 24, 3), dtype=np.uint8)).resize(size).convert(mode)
        found = ImagePreparer(description, IMAGE).apply({IMAGE: objects([picture])}, Place("picture"))[0][IMAGE][:]
        expected = np.asarray(processor([picture])["pixel_values"][0])[None]
        # Its torchvision back end rounds some pixels the other way.
        if found.shape != expected.shape or np.abs(found - expected).mean() > 0.5 / 255 / min(description.std):
            raise InvalidArgument(f"{type(processor).__name__} does more than resize, crop and normalise; {_REMEDY}")
