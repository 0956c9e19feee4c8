"""Decoding of a part of an image: a region's box, or a model's crop."""

import math

from PIL import Image

from kshot_jax.data.color import IntensityRange
from kshot_jax.data.images import FULL_RESOLUTION, Decodable, decode_image, read_frame
from kshot_jax.data.regions import Box, FrameCrop, Size, round_box
from kshot_jax.errors import InputError


def _locate_area(area: Box | FrameCrop, size: Size) -> Box:
    box = area.compute_box(size) if isinstance(area, FrameCrop) else area.clip_to(size)
    if not min(box.size):
        raise InputError(f"the box is outside the image of {size[0]} x {size[1]} pixels")
    return box


def extract_area(image: Image.Image, area: Box | FrameCrop) -> Image.Image:
    """Return `area` of an image from `decode_image`, which may have been decoded at a reduced size."""
    reduction = image.info.get("reduction", 1)
    left, top, right, bottom = image.info.get("margins", (0, 0, 0, 0))
    size = (round((image.width - left - right) * reduction), round((image.height - top - bottom) * reduction))
    corners = zip(_locate_area(area, size), (left, top) * 2, strict=True)
    result = image.crop(round_box(value / reduction + margin for value, margin in corners))
    result.info = {key: value for key, value in image.info.items() if key not in ("reduction", "margins")}
    return result


def decode_area(
    source: Decodable, area: Box | FrameCrop | None, min_side: int, intensity_range: IntensityRange | None = None
) -> Image.Image:
    """Return `area` of `source`, or all of it for None. A reduced decoding leaves no side of it below `min_side`."""
    if area is None:
        return decode_image(source, min_side, intensity_range)
    size = read_frame(source).size
    frame_side = math.ceil(min_side * min(size) / min(_locate_area(area, size).size))
    return extract_area(decode_image(source, min(frame_side, FULL_RESOLUTION), intensity_range), area)
