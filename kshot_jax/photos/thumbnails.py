"""Thumbnails of photos of any format, as JPEGs without metadata."""

import base64
import io

from kshot_jax.data.frames import decode_area
from kshot_jax.data.regions import FileItem, FrameCrop, get_box, get_path, parse_item
from kshot_jax.errors import InputError

_MAX_ASPECT_RATIO = 3
_CARD_SIDE = 170


def encode_thumbnail(
    item: FileItem,
    shortest_side: int,
    intensity_range: tuple[float, float] | None = None,
    crop: FrameCrop | None = None,
) -> bytes:
    """Return a JPEG whose shorter side is at most `shortest_side` pixels. `crop` applies to a whole file only."""
    image = decode_area(get_path(item), get_box(item) or crop, shortest_side, intensity_range)
    longest_side = min(shortest_side * max(image.size) // min(image.size), _MAX_ASPECT_RATIO * shortest_side)
    image.thumbnail((longest_side, longest_side))
    image.info.clear()
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def encode_thumbnail_uri(item: str | FileItem, crop: FrameCrop | None = None) -> str | None:
    """Return a thumbnail as a data URI for an HTML card, or None if the file is no longer readable."""
    try:
        jpeg = encode_thumbnail(parse_item(str(item)), _CARD_SIDE, crop=crop)
    except InputError:
        return None
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
