"""The dates on which photos were taken."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from PIL import ExifTags

from kshot_jax.data.images import read_exif
from kshot_jax.data.regions import get_path
from kshot_jax.errors import InputError
from kshot_jax.io.formats.embeddings import EmbeddingFile
from kshot_jax.photos.collection_index import CollectionIndex

UNDATED = "undated"


def read_capture_date(path: Path) -> str:
    """Return the EXIF capture date as YYYY-MM-DD, or `UNDATED`. A file's own timestamps change when it is copied."""
    tags = read_exif(path)
    for tag in (ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized, ExifTags.Base.DateTime):
        match = re.match(r"\s*(\d{4})\D(\d\d)\D(\d\d)", str(tags.get(tag)))
        if match and all(map(int, match.groups())):  # A camera whose clock was never set writes zeros.
            return "-".join(match.groups())
    return UNDATED


def list_capture_dates(index: CollectionIndex, stored: Sequence[EmbeddingFile]) -> list[str]:
    """Return the capture date of each row: from the `stored` files that have it, and otherwise from its photo."""
    stored_dates: dict[bytes, bytes] = {}
    for file in stored:
        if file.hashes is not None and file.dates is not None:
            stored_dates.update(zip(file.hashes.tolist(), file.dates.tolist(), strict=True))
    dates = []
    for row, key in enumerate(index.hashes):
        if date := stored_dates.get(key.encode()):
            dates.append(date.decode())
        elif os.path.isfile(path := get_path(index.row_items[row])):
            dates.append(read_capture_date(path))
        else:
            raise InputError(f"The capture date of {path} cannot be read: there is no such file.")
    return dates
