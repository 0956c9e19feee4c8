"""Image arguments: paths, directories, regions, PIL images, bytes, file objects and arrays."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from kshot_jax.data.directories import find_images
from kshot_jax.data.regions import Region, compute_region_hash, parse_item
from kshot_jax.errors import InputError
from kshot_jax.progress import Notify


@dataclass(frozen=True, eq=False)
class InMemoryImage:
    """An image without a file. Results computed from it are not cached on disk."""

    name: str
    content: bytes | Image.Image | np.ndarray

    def __str__(self) -> str:
        return self.name


Source = Path | Region | InMemoryImage


def _get_array_rank(item: object) -> int:
    """Return the number of dimensions of an array from any library, or 0 for other objects."""
    return getattr(item, "ndim", 0) if hasattr(item, "__array__") else 0


def is_single_source(item: object) -> bool:
    """Return True if `item` is one image or path, and False if it is a collection of them."""
    if (rank := _get_array_rank(item)) > 1:  # A 1-D array, such as a data frame's column, is a sequence of images.
        return rank < 4
    single_types = str | os.PathLike | bytes | bytearray | memoryview | Image.Image | InMemoryImage
    return isinstance(item, single_types) or hasattr(item, "read") or not isinstance(item, Iterable)


def as_source(item: object, index: int) -> Source:
    """Convert one image argument to a `Source`. An in-memory image is named by `index`."""
    name = f"image {index}"
    if isinstance(item, InMemoryImage | Region):
        return item
    if isinstance(item, str | os.PathLike):
        return parse_item(item)
    if hasattr(item, "read"):
        try:
            if hasattr(item, "seek") and hasattr(item, "seekable") and item.seekable():
                item.seek(0)  # As in Pillow: a buffer that was just written is positioned at its end.
            item = item.read()
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {name}; a file object must be open in binary mode ({error}).") from error
    if isinstance(item, bytes | bytearray | memoryview):
        return InMemoryImage(name, bytes(item))
    if isinstance(item, Image.Image):
        return InMemoryImage(name, item)
    if _get_array_rank(item) > 1:
        return InMemoryImage(name, np.asarray(item))
    raise InputError(
        f"An image must be a path, a PIL image, bytes, a binary file object or an array of pixels; {name} is a "
        f"{type(item).__name__}."
    )


def collect_sources(images: object, notify: Notify) -> list[Source]:
    """Return one or many images as sources, in order. Directories are expanded, and skipped files are reported."""
    items = images if isinstance(images, Iterable) and not is_single_source(images) else [images]
    sources: list[Source] = []
    for index, item in enumerate(items):
        source = as_source(item, index)
        sources += find_images(source, notify) if isinstance(source, Path) else [source]
    return sources


def compute_content_hash(source: Source) -> str:
    """Return the SHA-256 of a file's bytes or an image's pixels. An `InputError` states only the cause."""
    if isinstance(source, Region):
        return compute_region_hash(compute_content_hash(source.path), source.box)
    try:
        if isinstance(source, Path):
            if not source.is_file():
                raise InputError("there is no such file")
            with source.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        content = source.content
        if isinstance(content, bytes):
            return hashlib.sha256(content).hexdigest()
        if isinstance(content, Image.Image) and content.mode in ("P", "PA"):
            content = content.convert("RGBA")
        pixels = np.asarray(content)
        return hashlib.sha256(f"{pixels.dtype}{pixels.shape}".encode() + pixels.tobytes()).hexdigest()
    except (OSError, ValueError) as error:
        raise InputError(str(getattr(error, "strerror", None) or error)) from error
