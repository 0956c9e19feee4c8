"""Resizing and cropping of a decoded image to a backbone's input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from kshot_jax.data.regions import FrameCrop


class Preprocessing(NamedTuple):
    """A view: the shorter side is scaled to `resize`, and the central `crop` x `crop` square is kept.

    Model files store a view as the list of these fields, so a new field goes last and has a default.
    """

    resize: int
    crop: int
    whole: bool = False  # the longer side is scaled to `resize` too, which changes the aspect ratio
    bilinear: bool = False  # otherwise bicubic
    mirror: bool = False
    black_level: float = 0  # the intensity range of images with more than 8 bits per sample
    white_level: float = 0  # 0 infers a range from each image
    frame_crop: FrameCrop | None = None  # the part of a whole photo that is used

    @property
    def intensity_range(self) -> tuple[float, float] | None:
        """The black and white levels, or None if they are not set."""
        return (self.black_level, self.white_level) if self.white_level > self.black_level else None


def parse_view(fields: Sequence[Any]) -> Preprocessing:
    """Return the view whose `fields` a file stored."""
    view = Preprocessing(*fields)
    return view._replace(frame_crop=FrameCrop(*view.frame_crop)) if view.frame_crop else view


def _compute_crop_bounds(size: int, resized: int, crop: int) -> tuple[float, float]:
    """Return the source coordinates, along one axis, of a central crop taken after resizing."""
    start = (resized - crop) // 2
    return start * size / resized, min((start + crop) * size / resized, size)


def extract_view(image: Image.Image, view: Preprocessing) -> np.ndarray:
    """Return pixels `[crop, crop, 3]`. Only the crop is resampled, so the cost is independent of the aspect ratio."""
    width, height = (view.resize if view.whole else view.resize * side // min(image.size) for side in image.size)
    left, right = _compute_crop_bounds(image.width, width, view.crop)
    top, bottom = _compute_crop_bounds(image.height, height, view.crop)
    kernel = Image.Resampling.BILINEAR if view.bilinear else Image.Resampling.BICUBIC
    pixels = np.asarray(image.resize((view.crop, view.crop), kernel, (left, top, right, bottom)))
    return pixels[:, ::-1] if view.mirror else pixels


def extract_region_view(image: Image.Image, view: Preprocessing) -> np.ndarray:
    """Return pixels `[crop, crop, 3]` that hold all of `image`. A view that would zoom in zooms out as much instead."""
    side = view.crop**2 // view.resize
    pixels = extract_view(image, view._replace(resize=side, crop=side, whole=True))
    margins = ((view.crop - side) // 2, (view.crop - side + 1) // 2)
    return np.pad(pixels, (margins, margins, (0, 0)), "edge")
