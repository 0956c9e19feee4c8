"""Image decoding: from a file, bytes, a PIL image or an array to upright 8-bit sRGB pixels."""

import functools
import io
import math
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from kshot_jax.data.color import IntensityRange, convert_to_srgb, convert_to_uint8, find_clipped_extreme
from kshot_jax.data.image_metadata import JPEG_SIGNATURE, PNG_SIGNATURE, strip_jpeg_metadata, strip_png_metadata
from kshot_jax.data.views import Preprocessing, extract_view
from kshot_jax.errors import InputError
from kshot_jax.io.paths import PathLike

type Decodable = PathLike | IO[bytes] | bytes | Image.Image | np.ndarray

# Part of every cache key: increment it when the decoded pixels or the perceptual hash change.
DECODER_VERSION = 3
MAX_PIXELS = 450_000_000
FULL_RESOLUTION = MAX_PIXELS  # a `min_side` at which no image is reduced
_EXTENSIONS = ".jpg .jpeg .jpe .jfif .png .apng .webp .avif .heic .heif .hif .bmp .tif .tiff .gif .pbm .pgm .ppm .pnm"
IMAGE_EXTENSIONS = tuple(_EXTENSIONS.split())
# Most RAW files are TIFF containers, from which Pillow would read a small preview or the sensor mosaic.
_RAW_EXTENSIONS = "3fr arw cr2 cr3 dcr dng erf iiq kdc mef mos nef nrw orf pef raw rw2 rwl sr2 srf srw".split()  # noqa: SIM905
# An allowlist, because one of Pillow's other decoders runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM")
_FORMATS_OF_UNKNOWN_QUALITY = ("WEBP", "AVIF", "HEIF", "GIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_JPEG_END_OF_IMAGE = b"\xff\xd9"
# A JPEG is decoded at a reduced size, of at least this multiple of the first view's size.
_DRAFT_MARGIN = 1.4
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SWAPPED_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_pillow_settings_lock = threading.RLock()


@contextmanager
def _suppress_pillow_checks() -> Iterator[None]:
    """Disable Pillow's metadata warnings and its global pixel limit, which rejects 200-megapixel photos."""
    with _pillow_settings_lock, warnings.catch_warnings(action="ignore"):
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _read_signature(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(64)


def _is_heic(signature: bytes) -> bool:
    return signature[4:8] == b"ftyp" and signature[8:12] in _HEIC_BRANDS and b"avif" not in signature


@functools.cache
def _register_heic_decoder() -> None:
    try:
        import pillow_heif
    except ImportError as error:
        # Its wheels are under the GPL, so it is not a default dependency.
        raise InputError("HEIC images require another package: pip install pillow-heif") from error
    pillow_heif.register_heif_opener()


def _open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    is_heic = _is_heic(_read_signature(file))
    if is_heic:
        _register_heic_decoder()
    with _suppress_pillow_checks():
        return Image.open(file, formats=("HEIF",) if is_heic else _FORMATS)


def _is_raw(path: PathLike) -> bool:
    return Path(path).suffix[1:].lower() in _RAW_EXTENSIONS


def is_image(path: Path) -> bool:
    """Return True if `path` has image content, or an image extension, so that a corrupt image is reported later."""
    if path.suffix.lower() in IMAGE_EXTENSIONS:
        return True
    if _is_raw(path) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            signature = _read_signature(file)
            return (
                signature.startswith((PNG_SIGNATURE, JPEG_SIGNATURE)) or _is_heic(signature) or bool(_open_image(file))
            )
    except Exception:  # Each decoder raises its own exception types.
        return False


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{width} x {height} pixels is over the limit of {MAX_PIXELS:,}")
    if not width * height:
        raise InputError(f"it has no pixels: its size is {width} x {height}")


def _load_pixels(image: ImageFile.ImageFile) -> None:
    if image.format == "TIFF":  # Its decoder applies Pillow's pixel limit again.
        with _suppress_pillow_checks():
            image.load()
    image.load()


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Inspect the tiles of an image that is opened and not yet loaded."""
    return any(_get_raw_mode(tile)[:-1] in ("RGB;16", "RGBA;16", "RGBX;16") for tile in image.tile)


def _is_deep_grayscale(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _read_16_bit_color(high_bytes: Image.Image, file: IO[bytes]) -> np.ndarray:
    """Pillow keeps only the high byte of each sample; decoding with the opposite byte order gives the low byte."""
    low_bytes = _open_image(file)
    for index, tile in enumerate(low_bytes.tile):
        mode = _get_raw_mode(tile)[:-1] + _SWAPPED_BYTE_ORDER[_get_raw_mode(tile)[-1]]
        low_bytes.tile[index] = tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
    _load_pixels(low_bytes)
    return np.asarray(high_bytes, np.uint16) << 8 | np.asarray(low_bytes)


def _convert_array(samples: np.ndarray, intensity_range: IntensityRange | None) -> Image.Image:
    if samples.shape[2:] == (1,):
        samples = samples[..., 0]
    if samples.dtype.kind not in "buif" or samples.ndim < 2 or samples.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            "an array must be numeric with the shape [height, width] or [height, width, 3 or 4] in RGB order, "
            f"not {samples.dtype} in {list(samples.shape)}"
        )
    _check_size(*samples.shape[1::-1])
    if samples.shape[2:] == (4,):  # The alpha channel has its own range.
        channels = [convert_to_uint8(samples[..., :3], intensity_range), convert_to_uint8(samples[..., 3])]
        image = Image.fromarray(np.dstack(channels))
    else:
        image = Image.fromarray(convert_to_uint8(samples, intensity_range))
    if (extreme := find_clipped_extreme(np.atleast_3d(samples)[..., :3], intensity_range)) is not None:
        image.info["clipped_extreme"] = extreme
    return image


def _decode_valid_file(file: IO[bytes], min_side: int, intensity_range: IntensityRange | None) -> Image.Image:
    image = _open_image(file)
    _check_size(*image.size)
    if image.format not in _FORMATS_OF_UNKNOWN_QUALITY:
        image.info["encoding"] = (image.format, image.mode, image.size, getattr(image, "quantization", None))
    full_width = image.width
    if draft := image.draft(None, (min_side, min_side)):
        image.info["reduction"] = round(full_width / draft[1][2])
        # A reduced size is rounded up, so the last column and row are partly padding.
        image.info["padding"] = (image.width - draft[1][2], image.height - draft[1][3])
    is_16_bit_color = _is_16_bit_color(image)
    _load_pixels(image)
    if not is_16_bit_color:
        return image
    # The high bytes suffice if the range is the full 16 bits, which any sample of over 14 bits implies by default.
    if intensity_range == (0, 2**16 - 1) or (intensity_range is None and np.asarray(image)[..., :3].max() >= 64):
        return image
    converted = _convert_array(_read_16_bit_color(image, file), intensity_range)
    converted.info |= image.info
    return converted


def _decode_file(file: IO[bytes], min_side: int, intensity_range: IntensityRange | None) -> Image.Image:
    """Decode `file`; if Pillow rejects a PNG or JPEG, retry without its metadata and with a JPEG end marker."""
    try:
        return _decode_valid_file(file, min_side, intensity_range)
    except (InputError, MemoryError):
        raise
    except Exception:
        signature = _read_signature(file)
        if not signature.startswith((PNG_SIGNATURE, JPEG_SIGNATURE)):
            raise

    def decode(content: bytes) -> Image.Image:
        return _decode_valid_file(io.BytesIO(content), min_side, intensity_range)

    file.seek(0)
    if signature.startswith(PNG_SIGNATURE):
        content, info = strip_png_metadata(file.read())
        image = decode(content)
    else:
        content, info = strip_jpeg_metadata(file.read())
        image = decode(content + _JPEG_END_OF_IMAGE)
        # libjpeg pads an incomplete scan silently. Bytes after a complete scan do not change the pixels.
        if image.tobytes() != decode(content + bytes(range(64, 255)) + _JPEG_END_OF_IMAGE).tobytes():
            raise InputError("the file is truncated")
    image.info.update(info)
    return image


def read_exif(source: Path | Image.Image) -> dict[int, object]:
    """Return the tags of the main and the Exif directory, or none if they cannot be read."""
    try:
        if isinstance(source, Path):
            with source.open("rb") as file:
                return read_exif(_open_image(file))
        with _suppress_pillow_checks():
            exif = source.getexif()
            return dict(exif) | exif.get_ifd(ExifTags.IFD.Exif)
    except Exception:  # Each decoder raises its own exception types.
        return {}


def _read_orientation(image: Image.Image) -> Image.Transpose | None:
    """Read only the orientation tag; `ImageOps.exif_transpose` rewrites all tags and fails on a mistyped one."""
    try:
        with _suppress_pillow_checks():
            value = image.getexif()[ExifTags.Base.Orientation]
        return _TRANSPOSE_BY_ORIENTATION[int(value[0] if isinstance(value, tuple | bytes) else value)]
    except Exception:  # The tag is missing or malformed.
        return None


def _compute_margins(padding: tuple[float, float], transpose: Image.Transpose | None) -> tuple[float, ...]:
    """Return the left, top, right and bottom padding after `transpose`."""
    right, bottom = padding
    sides = Image.fromarray(np.array([[0, 0, 0], [0, 0, right], [0, bottom, 0]], np.float32))
    if transpose is not None:
        sides = sides.transpose(transpose)
    return tuple(np.asarray(sides)[[1, 0, 1, 2], [0, 1, 2, 1]].tolist())


def _normalize_image(image: Image.Image, intensity_range: IntensityRange | None) -> Image.Image:
    transpose = _read_orientation(image)
    result = _convert_array(np.asarray(image), intensity_range) if _is_deep_grayscale(image) else image
    info = image.info | result.info
    result = convert_to_srgb(result, image.info.get("icc_profile"))
    result.info.update({key: info[key] for key in ("exif", "encoding", "reduction", "clipped_extreme") if key in info})
    if "padding" in image.info:
        result.info["margins"] = _compute_margins(image.info["padding"], transpose)
    return result if transpose is None else result.transpose(transpose)


def decode_image(source: Decodable, min_side: int, intensity_range: IntensityRange | None = None) -> Image.Image:
    """Return the first frame of `source`, upright, in sRGB and composited on white.

    A large JPEG is decoded at a reduced size, with no side below `min_side`. Samples of more than 8 bits are scaled by
    `intensity_range`, or else by a range inferred from the image. An `InputError` states the cause without the source.
    """
    try:
        if isinstance(source, np.ndarray):
            image = _convert_array(source, intensity_range)
        elif isinstance(source, Image.Image):
            _check_size(*source.size)
            source.load()
            image = source
        elif not isinstance(source, str | os.PathLike):
            image = _decode_file(io.BytesIO(source) if isinstance(source, bytes) else source, min_side, intensity_range)
        elif _is_raw(source):
            raise InputError("camera RAW files are not supported; export it as JPEG or TIFF")
        else:
            with open(source, "rb") as file:
                return decode_image(file, min_side, intensity_range)
        return _normalize_image(image, intensity_range)
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError("not an image in a supported format") from error
    except Exception as error:  # Each decoder raises its own exception types.
        raise InputError(str(getattr(error, "strerror", None) or error or type(error).__name__)) from error


def check_not_clipped(image: Image.Image, intensity_range: IntensityRange | None) -> None:
    """Raise InputError, with only the cause, if `image` from `decode_image` exceeded `intensity_range`."""
    if intensity_range and "clipped_extreme" in image.info:
        raise InputError(
            f"its samples reach {image.info['clipped_extreme']:g}, and would be clipped to the calibrated range of "
            f"{intensity_range[0]:g} to {intensity_range[1]:g}; fit again with such an image among the labelled or "
            "--unlabelled photos"
        )


class Frame(NamedTuple):
    """The geometry of an image."""

    size: tuple[int, int]  # upright
    transpose: Image.Transpose | None  # from the stored orientation to the upright one

    @property
    def is_transposed(self) -> bool:
        """Whether the stored image has its width and height swapped."""
        return self.transpose in [_TRANSPOSE_BY_ORIENTATION[orientation] for orientation in (5, 6, 7, 8)]


def _get_frame(image: Image.Image) -> Frame:
    # Pillow would decode a whole PNG in search of EXIF data after the pixels.
    has_no_orientation = image.format == "PNG" and not {"exif", "xmp", "Raw profile type exif"} & image.info.keys()
    frame = Frame(image.size, None if has_no_orientation else _read_orientation(image))
    is_upright = image.format == "TIFF" or not frame.is_transposed  # Pillow reports a TIFF's upright size.
    return frame if is_upright else frame._replace(size=(image.height, image.width))


def read_frame(source: Decodable) -> Frame:
    """Return the geometry of `source`, from its header if that is valid. An `InputError` states only the cause."""
    if isinstance(source, Image.Image):
        return _get_frame(source)
    if isinstance(source, np.ndarray) and source.ndim > 1:
        return Frame((source.shape[1], source.shape[0]), None)
    if isinstance(source, bytes) or (isinstance(source, str | os.PathLike) and not _is_raw(source)):
        with suppress(Exception), io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            return _get_frame(_open_image(file))
    return Frame(decode_image(source, FULL_RESOLUTION).size, None)


def read_deep_samples(source: PathLike | bytes | Image.Image | np.ndarray) -> np.ndarray | None:
    """Return the unscaled color samples of an image with more than 8 bits per sample, or else None.

    Only the header of an 8-bit file is read. An unreadable image gives None; `decode_image` reports the cause.
    """
    try:
        if isinstance(source, Image.Image):
            return np.asarray(source) if _is_deep_grayscale(source) else None
        if isinstance(source, np.ndarray):
            is_deep = source.dtype.kind in "uif" and source.dtype != np.uint8
            return np.atleast_3d(source)[..., :3] if is_deep else None
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            image = _open_image(file)
            _check_size(*image.size)
            is_16_bit_color = _is_16_bit_color(image)
            if not (is_16_bit_color or _is_deep_grayscale(image)):
                return None
            _load_pixels(image)
            return _read_16_bit_color(image, file)[..., :3] if is_16_bit_color else np.asarray(image)
    except Exception:  # Each decoder raises its own exception types.
        return None


def compute_decode_size(views: Sequence[Preprocessing]) -> int:
    """Return the `min_side` at which one decoded image serves all `views`."""
    return max(math.ceil(_DRAFT_MARGIN * views[0].resize), *(view.resize for view in views))


def read_image(source: Decodable, view: Preprocessing) -> np.ndarray:
    """Decode `source` and return its `view` as pixels `[crop, crop, 3]`."""
    return extract_view(decode_image(source, compute_decode_size([view]), view.intensity_range), view)
