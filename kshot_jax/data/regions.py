"""Regions of images: the items that a box makes of a file, and the fixed crop of a model. It imports no NumPy."""

import functools
import hashlib
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from kshot_jax.errors import InputError

type Size = tuple[int, int]  # width and height

BOX_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
MIN_BOX_SIDE = 2  # in pixels
_FRAGMENT = re.compile(r"(.+)#xywh=(\d{1,9}),(\d{1,9}),([1-9]\d{0,8}),([1-9]\d{0,8})", re.DOTALL)
_FRAME_KEY_LENGTH = 32
ASPECT_RATIO_TOLERANCE = 0.01


class Box(NamedTuple):
    """A rectangle in pixels of the upright image. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> Size:
        """The width and the height."""
        return self.right - self.left, self.bottom - self.top

    def clip_to(self, size: Size) -> "Box":
        """Return the part inside an image of `size`, which may be empty."""
        return Box(*(min(max(value, 0), limit) for value, limit in zip(self, size * 2, strict=True)))


def round_box(corners: Iterable[float]) -> Box:
    """Return the box with each edge at the nearest pixel boundary."""
    return Box(*(math.floor(value + 0.5) for value in corners))


def has_same_aspect_ratio(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Return True if one size can be a resized version of the other."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= ASPECT_RATIO_TOLERANCE * first[0] * second[1]


def parse_corners(value: object, name: str) -> list[float]:
    """Return left, top, right and bottom from four numbers, or from their text separated by commas."""
    try:
        items = re.split(r"\s*,\s*|\s+", value.strip(" ()[]")) if isinstance(value, str) else list(value)  # type: ignore[call-overload]
        left, top, right, bottom = corners = [float(item) for item in items if isinstance(item, str | Real)]
        if len(items) == 4 and all(map(math.isfinite, corners)) and left < right and top < bottom:
            return corners
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"{name} must be four numbers, left,top,right,bottom, with left < right and top < bottom; got {value!r}."
    )


@functools.total_ordering
@dataclass(frozen=True, init=False, slots=True)
class Region:
    """A box in an image file. Every function that takes a photo takes a region, and treats it as a photo of its own.

    Parameters
    ----------
    path : str or os.PathLike
        The image file.
    box : sequence of four numbers
        Left, top, right and bottom, in pixels of the upright image. They are rounded, and a part outside the image
        is ignored.

    Raises
    ------
    InputError
        If `path` is not a path, or `box` is not four numbers that enclose at least 2 x 2 pixels.
    """

    path: Path
    box: Box

    def __init__(self, path: str | os.PathLike[str], box: Iterable[float]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"path must be the path of an image file, got a {type(path).__name__}.")
        if not isinstance(box, Box):
            rounded = round_box(max(value, 0) for value in parse_corners(box, "box"))
            if min(rounded.size) < MIN_BOX_SIDE:
                raise InputError(f"box must be in pixels, and at least {MIN_BOX_SIDE} wide and high; got {box!r}.")
            box = rounded
        object.__setattr__(self, "path", path if isinstance(path, Path) else Path(path))
        object.__setattr__(self, "box", box)

    def __str__(self) -> str:
        """Return the path with the box as a W3C media fragment, such as `a.jpg#xywh=10,20,100,50`."""
        return f"{self.path}{format_fragment(self.box)}"

    def __lt__(self, other: "FileItem") -> bool:
        """Order by path and then by box. A whole file precedes its regions."""
        return (self.path, self.box) < (get_path(other), get_box(other) or ())


FileItem = Path | Region


def get_path(item: FileItem) -> Path:
    """Return the file of `item`."""
    return item.path if isinstance(item, Region) else item


def get_box(source: object) -> Box | None:
    """Return the box of a region, or None for any other source."""
    return source.box if isinstance(source, Region) else None


def format_fragment(box: Box | None) -> str:
    """Return the suffix that follows a path in the name of a region."""
    return "#xywh={},{},{},{}".format(box.left, box.top, *box.size) if box else ""


def split_fragment(text: str) -> tuple[str, Box | None]:
    """Return `text` without the suffix from `format_fragment`, and that suffix's box."""
    if "#xywh=" not in text or not (match := _FRAGMENT.fullmatch(text)):
        return text, None
    left, top, width, height = map(int, match.groups()[1:])
    return match[1], Box(left, top, left + width, top + height)


def parse_item(text: str | os.PathLike[str]) -> FileItem:
    """Invert `str(item)`. The name of an existing file is never taken for a region."""
    path, box = split_fragment(os.fspath(text))
    return Region(path, box) if box and not os.path.lexists(text) else Path(text)


def compute_region_hash(file_hash: str, box: Box) -> str:
    """Return the content hash of a box in a file. It ends like `file_hash`; see `get_frame_key`."""
    digest = hashlib.sha256(f"{file_hash}{format_fragment(box)}".encode()).hexdigest()
    return digest[:-_FRAME_KEY_LENGTH] + get_frame_key(file_hash)


def get_frame_key(content_hash: str) -> str:
    """Return the part of a content hash that a file shares with all of its regions."""
    return content_hash[-_FRAME_KEY_LENGTH:]


class FrameCrop(NamedTuple):
    """The part of every frame that a model uses, in a reference frame of `frame_width` x `frame_height`.

    A 1 x 1 reference frame makes the corners fractions of any image. A 0 x 0 one makes them pixels of any image.
    """

    left: float
    top: float
    right: float
    bottom: float
    frame_width: int = 0
    frame_height: int = 0

    @property
    def is_relative(self) -> bool:
        """Whether the corners are fractions of the image's size."""
        return self.frame_width == 1

    def compute_box(self, size: Size) -> Box:
        """Return the crop of an image of `size`. An `InputError` states only the cause."""
        frame_size = (self.frame_width or size[0], self.frame_height or size[1])
        if self.is_relative or has_same_aspect_ratio(frame_size, size):
            axes = zip(self[:4], size * 2, frame_size * 2, strict=True)
            box = round_box(value * side / frame_side for value, side, frame_side in axes)
            if box == box.clip_to(size) and min(box.size) > 0:
                return box
        raise InputError(f"its size, {size[0]} x {size[1]} pixels, does not fit the crop {self}")

    def __str__(self) -> str:
        """Return the corners as `--crop` takes them, and their unit."""
        corners = ",".join(f"{value:g}" for value in self[:4])
        if self.is_relative:
            return f"{corners} (fractions of each photo)"
        frame = f" of {self.frame_width} x {self.frame_height}" if self.frame_width else ""
        return f"{corners} (pixels{frame})"


def parse_crop(value: object) -> FrameCrop:
    """Return the crop with these four corners, which are fractions if none exceeds 1, and otherwise pixels."""
    corners = parse_corners(value, "crop")
    if min(corners) < 0:
        raise InputError(f"crop must not have a negative coordinate, got {value!r}.")
    if max(corners) <= 1:
        return FrameCrop(corners[0], corners[1], corners[2], corners[3], 1, 1)
    box = round_box(corners)
    if min(box.size) < MIN_BOX_SIDE or any(0 < corner < 1 for corner in corners):
        raise InputError(f"crop must be all fractions from 0 to 1, or all pixels and not empty; got {value!r}.")
    return FrameCrop(*box)
