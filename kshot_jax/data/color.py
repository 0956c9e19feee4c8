"""Conversion from any bit depth, color space and transparency to the 8-bit sRGB that backbones expect."""

import functools
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

type IntensityRange = tuple[float, float]  # the sample values that map to black and to white

_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
# An image exceeds a range if this fraction of its samples, more than hot pixels, is outside by this fraction of it.
_MAX_CLIPPED_FRACTION = 1e-3
_CLIPPING_MARGIN = 0.1
_SRGB = ImageCms.createProfile("sRGB")


class SampleStatistics(NamedTuple):
    """The properties of an image's samples from which its intensity range is inferred."""

    minimum: float  # at most 0
    maximum: float  # at least 0
    is_float: bool
    is_upscaled: bool  # the samples are 8-bit values multiplied by 256 or 257


def compute_sample_statistics(samples: np.ndarray) -> SampleStatistics:
    """Return the statistics of the finite values in `samples`."""
    is_float = samples.dtype.kind == "f"
    finite = samples[np.isfinite(samples)] if is_float else samples
    maximum = float(finite.max(initial=0))
    is_upscaled = not is_float and any(not (samples % np.uint16(factor)).any() for factor in (256, 257))
    return SampleStatistics(float(finite.min(initial=0)), maximum, is_float, is_upscaled)


def infer_intensity_range(statistics: Sequence[SampleStatistics]) -> IntensityRange:
    """Return one intensity range for a set of images, whose files seldom record the sensor's bit depth."""
    minimum = min(image.minimum for image in statistics)
    maximum = max(image.maximum for image in statistics)
    # Resampling rings slightly below zero. Values far below zero are signed data, such as a CT scan.
    if minimum < -maximum / 4:
        return minimum, maximum or 1
    if all(image.is_float for image in statistics):
        # The conventional ranges end at 1 and 255, unless they would clip the images or leave them almost black.
        return 0, next((white for white in (1, 255) if white / 16 < maximum <= white), maximum or 1)
    if 255 < maximum < 2**16 and all(image.is_upscaled for image in statistics):
        return 0, 2**16 - 1
    return 0, next((2**bits - 1 for bits in _SENSOR_BIT_DEPTHS if maximum < 2**bits), maximum)


def _is_applicable(intensity_range: IntensityRange, samples: np.ndarray) -> bool:
    """Return False for a range of unit floats with integer samples, or an integer range with unit floats."""
    black, white = intensity_range
    if white - black < 255:
        return samples.dtype.kind == "f"
    return samples.dtype.kind != "f" or bool((samples > 1).any())


def find_clipped_extreme(samples: np.ndarray, intensity_range: IntensityRange | None) -> float | None:
    """Return the most extreme sample if `convert_to_uint8` would lose visible content by clipping, or else None."""
    if intensity_range is None or samples.dtype in (np.uint8, bool) or not _is_applicable(intensity_range, samples):
        return None
    black, white = intensity_range
    margin = _CLIPPING_MARGIN * (white - black)
    is_clipped = samples > white + margin
    if black < 0:  # Only the range of signed data is meant to include negative samples.
        is_clipped |= samples < black - margin
    clipped = samples[is_clipped].astype(float)
    clipped = clipped[np.isfinite(clipped)]
    return float(clipped[np.abs(clipped).argmax()]) if len(clipped) > _MAX_CLIPPED_FRACTION * samples.size else None


def convert_to_uint8(samples: np.ndarray, intensity_range: IntensityRange | None = None) -> np.ndarray:
    """Map `intensity_range`, by default inferred from `samples`, to 0..255. NaN maps to 0."""
    if samples.dtype == np.uint8:
        return samples
    if samples.dtype == bool:
        return samples * np.uint8(255)
    if intensity_range is None or not _is_applicable(intensity_range, samples):
        intensity_range = infer_intensity_range([compute_sample_statistics(samples)])
    black, white = intensity_range
    levels = np.nan_to_num(samples.astype(np.float32), copy=False, nan=black).clip(black, white)
    return ((levels - black) * (255 / (white - black)) + 0.5).astype(np.uint8)


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform of an ICC profile, or None if it is corrupt, is for another mode or is already sRGB."""
    try:
        transform = ImageCms.buildTransform(ImageCms.ImageCmsProfile(io.BytesIO(profile)), _SRGB, mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    probe = Image.frombytes(mode, (16, 16), np.random.default_rng(0).bytes(256 * Image.getmodebands(mode)))
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None


def convert_to_srgb(image: Image.Image, profile: object) -> Image.Image:
    """Convert an 8-bit image with an optional ICC `profile` to sRGB, composited on white. `image` is not modified."""
    mode = {"CMYK": "CMYK", "1": "L", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode != mode:
        image = image.convert(mode)
    if isinstance(profile, bytes) and (transform := _build_srgb_transform(profile, mode)):
        image = transform.apply(image)
    elif mode != "RGB":
        image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
