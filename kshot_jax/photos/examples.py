"""Conversion of image sources to the examples and unlabelled features of a model."""

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kshot_jax.backbones.embedding import embed_files
from kshot_jax.backbones.registry import Backbone
from kshot_jax.data.class_names import normalize_class_name
from kshot_jax.data.images import read_frame
from kshot_jax.data.intensity_calibration import calibrate_views
from kshot_jax.data.perceptual_hash import encode_perceptual_hash
from kshot_jax.data.regions import Region, format_fragment, parse_crop
from kshot_jax.data.sources import InMemoryImage, Source, collect_sources
from kshot_jax.errors import InputError
from kshot_jax.io.formats.models import Photo, PhotoModel
from kshot_jax.progress import Notify, format_list

MAX_UNLABELLED = 10_000
_SIZE_SAMPLE_COUNT = 1000


class EmbeddedPhotos(NamedTuple):
    """Distinct photos by content hash."""

    photos: dict[str, Photo]
    sources: dict[str, list[Source]]  # the copies of each photo
    unreadable: Mapping[Source, str]


def report_unreadable[S](unreadable: Mapping[S, str], notify: Notify) -> None:
    """Pass each unreadable source and its cause to `notify`."""
    for source, cause in unreadable.items():
        notify(f"Cannot read {source}: {cause}")


def report_whole_photos(model: PhotoModel, sources: Iterable[object], notify: Notify) -> None:
    """Warn if all of the model's examples are regions, and `sources` are all whole files."""
    if model.has_only_regions and not model.crop and all(isinstance(source, Path) for source in sources):
        notify(
            "The model learned from boxes, and these are whole photos, in which it may miss a small object. Give a "
            "table of boxes or a MegaDetector file."
        )


def get_photo_name(source: Source) -> str:
    """Return `directory/file`. A home directory is omitted, because models are shared and it identifies its owner."""
    if isinstance(source, Region):
        return get_photo_name(source.path) + format_fragment(source.box)
    if not isinstance(source, Path):
        return str(source)
    is_private = os.path.abspath(source.parent) == os.path.expanduser("~") or source.parent.name in ("", "..")
    return normalize_class_name(source.name if is_private else f"{source.parent.name}/{source.name}")


def calibrate_backbone(backbone: Backbone, sources: Iterable[Source]) -> Backbone:
    """Set one intensity range for all images of more than 8 bits, unless `backbone` has one."""
    return backbone.with_views(calibrate_views(backbone.views, sources))


def _find_frame_size(sources: Iterable[Source], notify: Notify) -> tuple[int, int]:
    """Return the size of most whole photos among a sample of `sources`, or (0, 0) if there is none."""
    photos = sorted((source for source in sources if not isinstance(source, Region)), key=str)
    counts: Counter[tuple[int, int]] = Counter()
    for photo in photos[:: math.ceil(len(photos) / _SIZE_SAMPLE_COUNT) or 1]:
        with contextlib.suppress(InputError):  # An unreadable photo is reported when it is embedded.
            counts[read_frame(photo.content if isinstance(photo, InMemoryImage) else photo).size] += 1
    size, count = next(iter(counts.most_common(1)), ((0, 0), 0))
    if len(counts) > 1:
        sizes = format_list((f"{width} x {height}" for (width, height), _ in counts.most_common()), 5)
        if 2 * count <= counts.total():
            raise InputError(
                f"A crop in pixels needs photos of one size, got {sizes}. Give it in fractions from 0 to 1 instead."
            )
        notify(f"The photos have the sizes {sizes}. The crop is in pixels of the first, and is scaled for the others.")
    return size


def apply_crop(backbone: Backbone, crop: object, sources: Iterable[Source], notify: Notify) -> Backbone:
    """Return `backbone` with `crop`, four corners or their text, in its views. Pixels are those of most `sources`.

    None changes nothing. Raise InputError if `backbone` has another crop already.
    """
    if crop is None:
        return backbone
    frame_crop = parse_crop(crop)
    if existing := backbone.preprocessing.frame_crop:
        if existing[:4] != frame_crop[:4]:
            raise InputError(f"crop must equal the stored crop, {existing}, got {frame_crop}. Fit a new model.")
        return backbone
    if not frame_crop.is_relative:
        width, height = _find_frame_size(sources, notify)
        if width and (frame_crop.right > width or frame_crop.bottom > height):
            raise InputError(f"crop must be inside the photos of {width} x {height} pixels, got {frame_crop}.")
        frame_crop = frame_crop._replace(frame_width=width, frame_height=height)
    return backbone.with_views(view._replace(frame_crop=frame_crop) for view in backbone.views)


def embed_photos(sources: Sequence[Source], backbone: Backbone, all_views: bool = True) -> EmbeddedPhotos:
    """Embed `sources`, and group identical files."""
    embedded = embed_files(sources, backbone, all_views, with_perceptual_hashes=True)
    photos = {}
    copies = defaultdict(list)
    for row, (source, key) in enumerate(zip(embedded.paths, embedded.hashes, strict=True)):
        copies[key].append(source)
        if key not in photos:
            sketch = encode_perceptual_hash(embedded.perceptual_hashes[row])
            photos[key] = Photo(get_photo_name(source), embedded.features[row], sketch)
    return EmbeddedPhotos(photos, copies, embedded.unreadable)


def embed_labelled_photos(
    labels: Mapping[Source, str], backbone: Backbone, notify: Notify, all_views: bool = True
) -> tuple[dict[str, str], dict[str, Photo]]:
    """Return labels and photos by content hash. Unreadable photos and conflicting copies are reported and omitted."""
    embedded = embed_photos(list(labels), backbone, all_views)
    report_unreadable(embedded.unreadable, notify)
    labels_by_hash = {}
    for key, sources in embedded.sources.items():
        if len({labels[source] for source in sources}) > 1:
            notify(f"Copies of one photo under several classes, left out: {format_list(sources)}")
            continue
        if len(sources) > 1:
            notify(f"Copies of one photo, counted once: {format_list(sources)}")
        labels_by_hash[key] = labels[sources[0]]
    if empty_classes := sorted(set(labels.values()) - set(labels_by_hash.values())):
        notify(f"Classes with no usable photo, left out: {format_list(empty_classes, 100)}")
    return labels_by_hash, {key: embedded.photos[key] for key in labels_by_hash}


def sample_unlabelled_sources(photos: object, notify: Notify) -> list[Source]:
    """Return the images of `photos`, or `MAX_UNLABELLED` evenly spaced ones."""
    sources = collect_sources(photos, notify)
    if len(sources) <= MAX_UNLABELLED:
        return sources
    notify(f"Of {len(sources):,} unlabelled photos, {MAX_UNLABELLED:,} evenly spaced ones are used.")
    return [sources[index] for index in np.linspace(0, len(sources) - 1, MAX_UNLABELLED).astype(int)]


def embed_unlabelled_photos(sources: Sequence[Source], backbone: Backbone, notify: Notify) -> np.ndarray:
    """Return the features `[m, d]` of the distinct photos among `sources`, ordered by content hash."""
    embedded = embed_files(sources, backbone, with_perceptual_hashes=True)
    report_unreadable(embedded.unreadable, notify)
    if not embedded.paths:
        raise InputError("There is no usable image among the unlabelled photos.")
    return embedded.features[np.unique(embedded.hashes, return_index=True)[1]]
