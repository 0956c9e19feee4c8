"""Conversion of a table's boxes to pixels of the upright images."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from kshot_jax.data.images import Frame, read_frame
from kshot_jax.data.regions import MIN_BOX_SIDE, Box, FileItem, Region, has_same_aspect_ratio, round_box
from kshot_jax.data.tables.boxes import IGNORE_ADVICE
from kshot_jax.data.tables.records import LabelRecord, TableBox, TableOptions
from kshot_jax.errors import InputError
from kshot_jax.progress import Notify

type _Corners = tuple[float, float, float, float]

# A table in which no coordinate exceeds this is in fractions; a box of so few pixels would be useless.
_MAX_FRACTION = 2
# A box fits if no edge is outside the image by more than this fraction of its size, as rounding can cause.
_OVERHANG_TOLERANCE = 0.01
# A few boxes may overhang, so a layout is ruled out only if it fits fewer than this fraction of the best one's boxes.
_MIN_FIT_RATIO = 0.8
_LAYOUT_NAMES = {
    "xyxy": "xyxy (left, top, right, bottom)",
    "xywh": "xywh (left, top, width, height)",
    "cxcywh": "cxcywh (center, width, height)",
}


class _FramedBox(NamedTuple):
    box: TableBox
    frame: Frame

    @property
    def is_in_stored_orientation(self) -> bool:
        """Whether the declared size shows that the annotation tool ignored a quarter turn in the EXIF data."""
        size = self.box.frame_size
        return bool(
            size
            and self.frame.is_transposed
            and not has_same_aspect_ratio(size, self.frame.size)
            and has_same_aspect_ratio(size[::-1], self.frame.size)
        )

    def replace_box(self, **fields: Any) -> "_FramedBox":
        return self._replace(box=self.box._replace(**fields))

    def compute_fractions(self) -> _Corners:
        """Return the corners as fractions of the frame in which they were drawn."""
        sizes = {"pixels": self.box.frame_size or self.frame.size, "fractions": (1, 1), "percent": (100, 100)}
        width, height = sizes[self.box.unit or "pixels"]
        left, top, right, bottom = self.box.compute_corners()
        return left / width, top / height, right / width, bottom / height

    def fits_frame(self) -> bool:
        left, top, right, bottom = self.compute_fractions()
        lower = -_OVERHANG_TOLERANCE
        upper = 1 + _OVERHANG_TOLERANCE
        return lower <= left < right <= upper and lower <= top < bottom <= upper


def _infer_unit(boxes: Sequence[_FramedBox]) -> str:
    values = [value for box, _ in boxes for value in box.values]
    largest = max(values, default=0)
    if largest <= _MAX_FRACTION:
        return "fractions"
    are_large = all(min(box.frame_size or frame.size) > 200 for box, frame in boxes)
    if largest <= 100 and are_large and not all(value.is_integer() for value in values):
        raise InputError(
            "no coordinate of a box exceeds 100 although the images are larger, so they may be pixels or percentages. "
            "Give --box-units pixels or --box-units percent."
        )
    return "pixels"


def _infer_layout(boxes: Sequence[_FramedBox], notify: Notify) -> str:
    """Return the layout of boxes whose titles leave it open, or raise if their values do so too."""
    counts = {
        layout: sum(framed.replace_box(layout=layout).fits_frame() for framed in boxes) for layout in _LAYOUT_NAMES
    }
    if boxes[0].box.layout != "xy":
        candidates = [layout for layout, count in counts.items() if count >= _MIN_FIT_RATIO * max(counts.values())]
    elif all(box.values[2:] == frame.size for box, frame in boxes) and not counts["xywh"]:
        raise InputError(f"the width and height beside x and y are the image's, not a box's. {IGNORE_ADVICE}")
    else:  # x and y are the corner by convention, unless the values contradict it.
        candidates = ["xywh", "cxcywh"] if counts["cxcywh"] > counts["xywh"] else ["xywh"]
        if counts["cxcywh"] == counts["xywh"]:
            notify("x and y are read as the top left corner of a box. For its center, give --box-format cxcywh.")
    if len(candidates) > 1:
        names = " or ".join(map(_LAYOUT_NAMES.__getitem__, candidates))
        raise InputError(f"the boxes may be {names}. Choose with --box-format, such as --box-format {candidates[0]}.")
    return candidates[0]


def _rotate_fractions(corners: _Corners, transpose: Image.Transpose | None) -> _Corners:
    """Map fractions of the stored image to fractions of the upright one, for the orientations that swap the axes."""
    top, left, bottom, right = corners
    if transpose in (Image.Transpose.ROTATE_270, Image.Transpose.TRANSVERSE):
        left, right = 1 - right, 1 - left
    if transpose in (Image.Transpose.ROTATE_90, Image.Transpose.TRANSVERSE):
        top, bottom = 1 - bottom, 1 - top
    return left, top, right, bottom


def _convert_box(framed: _FramedBox) -> Box:
    """Return the pixels of the upright image that the box covers. An `InputError` states only the cause."""
    box, frame = framed
    text = ",".join(f"{value:g}" for value in box.values)
    image = "the image of {} x {} pixels".format(*frame.size)
    fractions = framed.compute_fractions()
    if framed.is_in_stored_orientation:
        fractions = _rotate_fractions(fractions, frame.transpose)
    elif box.frame_size and box.unit == "pixels" and not has_same_aspect_ratio(box.frame_size, frame.size):
        width, height = box.frame_size
        raise InputError(f"the box was drawn on {width:g} x {height:g} pixels, not on {image}")
    # The inner rounding makes a coordinate that ends in .5 independent of the unit.
    pixels = round_box(round(value * side, 6) for value, side in zip(fractions, frame.size * 2, strict=True))
    if min(pixels.size) < 0:
        raise InputError(f"the box {text} has a negative width or height as {_LAYOUT_NAMES[str(box.layout)]}")
    if min(pixels.size) < MIN_BOX_SIDE:
        raise InputError(f"the box {text} is under {MIN_BOX_SIDE} pixels wide or high")
    if min((clipped := pixels.clip_to(frame.size)).size) < MIN_BOX_SIDE:
        raise InputError(f"the box {text} is outside {image}")
    return clipped


def _check_orientation(boxes: Sequence[_FramedBox]) -> None:
    """Raise if boxes without a declared size fit rotated photos better as stored than upright."""
    rotated = [framed for framed in boxes if framed.frame.is_transposed and not framed.box.frame_size]
    stored = [framed._replace(frame=Frame(framed.frame.size[::-1], None)) for framed in rotated]
    if sum(map(_FramedBox.fits_frame, stored)) > sum(map(_FramedBox.fits_frame, rotated)):
        raise InputError(
            "the boxes fit the photos only without their EXIF rotation. Add the columns image_width and image_height, "
            "with the size of the image on which they were drawn."
        )


def _complete_boxes(boxes: list[_FramedBox], options: TableOptions, notify: Notify) -> list[_FramedBox]:
    """Return `boxes` with a unit and a layout each. `options` do not override a dialect that fixes both."""
    unit = options.box_units or _infer_unit([framed for framed in boxes if not framed.box.unit])
    is_open = [
        box.layout not in _LAYOUT_NAMES or (options.box_format is not None and box.unit is None) for box, _ in boxes
    ]
    boxes = [framed.replace_box(unit=framed.box.unit or unit) for framed in boxes]
    if any(is_open):
        layout = options.box_format or _infer_layout(list(itertools.compress(boxes, is_open)), notify)
        boxes = [
            framed.replace_box(layout=layout) if flag else framed for framed, flag in zip(boxes, is_open, strict=True)
        ]
    _check_orientation(boxes)
    return boxes


def _read_frames(paths: Sequence[Path]) -> dict[Path, Frame]:
    frames = {}
    for path in dict.fromkeys(paths):
        try:
            frames[path] = read_frame(path)
        except InputError:
            continue
    return frames


def locate_items(
    records: Sequence[LabelRecord], files: Mapping[str, Path], options: TableOptions, notify: Notify
) -> Iterator[FileItem | InputError]:
    """Yield the item of each record, or the error that makes its box unusable. Raise for an ambiguous convention.

    `files` holds the file of each record's path. An unreadable file is yielded whole, to be reported on embedding.
    """
    frames = _read_frames([files[record.path] for record in records if record.box])
    boxes = {
        index: _FramedBox(record.box, frames[files[record.path]])
        for index, record in enumerate(records)
        if record.box and files[record.path] in frames
    }
    boxes = dict(zip(boxes, _complete_boxes(list(boxes.values()), options, notify), strict=True))
    for index, record in enumerate(records):
        try:
            yield Region(files[record.path], _convert_box(boxes[index])) if index in boxes else files[record.path]
        except InputError as error:
            yield error
