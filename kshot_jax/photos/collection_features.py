"""The features of a collection: read from its embedding files, and computed for its other images."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from kshot_jax.backbones.backbone import Backbone
from kshot_jax.backbones.embedding import embed_files
from kshot_jax.data.sources import InMemoryImage, Source
from kshot_jax.errors import InputError
from kshot_jax.io.formats.embeddings import EmbeddingFile
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.collection_backbone import check_stored_features, load_collection_backbone
from kshot_jax.photos.collection_index import (
    CollectionIndex,
    concatenate_sequences,
    create_unreadable_error,
    select_elements,
)
from kshot_jax.photos.collection_parser import Collection
from kshot_jax.photos.row_hashes import RowHashes
from kshot_jax.photos.stored_items import get_item_key, get_photo_hashes, try_content_hash
from kshot_jax.progress import Notify, log_message


class EmbeddedCollection(NamedTuple):
    """The result of `embed_collection`."""

    index: CollectionIndex  # type: ignore[assignment]
    features: np.ndarray  # [m, d], for the rows of `index`; possibly a read-only memory map, of float16 too


def _check_finite(file: EmbeddingFile, start: int, rows: np.ndarray) -> None:
    if not np.isfinite(rows).all():
        row = start + np.isfinite(rows).all(axis=1).argmin()
        raise InputError(f"Row {row} of {file.path} holds NaN or infinity, or a number beyond float32.")


def _copy_rows(file: EmbeddingFile, targets: np.ndarray, features: np.ndarray) -> None:
    """Copy each row of `file` to the row of `features` that `targets` gives, unless that is -1."""
    for start, chunk in file.iterate_features() if (targets >= 0).any() else ():
        _check_finite(file, start, chunk)
        rows = targets[start : start + len(chunk)]
        features[rows[rows >= 0]] = chunk if rows.min() >= 0 else chunk[rows >= 0]


def _read_plain_features(files: Sequence[EmbeddingFile]) -> np.ndarray:
    """Return the concatenated rows of `files`, as a memory map if possible."""
    if len(files) == 1 and (mapped := files[0].map_features()) is not None:
        return mapped
    starts = np.cumsum([0, *(file.row_count for file in files)])
    features = np.empty((starts[-1], files[0].feature_count), np.float32)
    for file, start in zip(files, starts, strict=False):
        _copy_rows(file, np.arange(start, start + file.row_count), features)
    return features


def hash_images(images: Sequence[Source]) -> list[str]:
    """Return the content hash of each file, and an empty string for an unreadable file or an image in memory."""
    with ThreadPoolExecutor() as executor:
        return list(
            executor.map(lambda item: "" if isinstance(item, InMemoryImage) else try_content_hash(item), images)
        )


def list_stored_hashes(collection: Collection) -> list[np.ndarray]:
    """Return the content hashes of the photos of each stored file."""
    if not collection.includes_stored_items:
        return [get_photo_hashes(file, ()) for file in collection.stored]
    return list(map(get_photo_hashes, collection.stored, collection.stored_items))


def index_photos(
    collection: Collection, image_hashes: Sequence[str], stored_hashes: Sequence[np.ndarray], unreadable: dict
) -> CollectionIndex:
    """Index the readable images, and then the stored photos whose content and path none of the images has."""
    readable = [index for index, image in enumerate(collection.images) if image not in unreadable]
    # An image in memory has no hash, and gets a row of its own.
    keys = np.array([image_hashes[index] or f"image {index}" for index in readable], "S64")
    items: Sequence = [collection.images[index] for index in readable]
    if stored_hashes and collection.includes_stored_items:
        stored_keys = np.concatenate(stored_hashes)
        stored_items = concatenate_sequences(collection.stored_items)
        indices = np.flatnonzero(~np.isin(stored_keys, keys))
        if paths := {get_item_key(image) for image in collection.images if not isinstance(image, InMemoryImage)}:
            kept = [index for index in indices.tolist() if get_item_key(stored_items[index]) not in paths]
            indices = np.array(kept, int)
        items = concatenate_sequences([items, select_elements(stored_items, indices)])
        keys = np.concatenate([keys, stored_keys[indices]])
    hashes, rows = np.unique(keys, return_inverse=True)
    return CollectionIndex(items, rows, [key.decode() for key in hashes.tolist()], collection.unreadable | unreadable)


def _create_row_finder(hashes: Sequence[str]) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that finds keys in the sorted `hashes`, and gives -1 for an absent one."""
    keys = np.array(hashes, "S64")

    def find_rows(queries: np.ndarray) -> np.ndarray:
        rows = keys.searchsorted(queries).clip(max=len(keys) - 1)
        return np.where(keys[rows] == queries, rows, -1)

    return find_rows


def embed_collection(
    collection: Collection,
    model: PhotoModel | None = None,
    backbone: PathLike | Backbone | None = None,
    notify: Notify = log_message,
) -> EmbeddedCollection:
    """Return the exact features of each distinct item, for `model` or else for the backbone that is named.

    With a model, `backbone` is its location if it has moved. A network is loaded only if an image has no stored row.
    """
    check_stored_features(collection, model, backbone, notify)
    if collection.is_plain:
        features = _read_plain_features(collection.stored)
        index = CollectionIndex(collection.items, np.arange(len(features)), RowHashes(features), collection.unreadable)
        return EmbeddedCollection(index, features)
    images = collection.images
    stored_hashes = list_stored_hashes(collection)
    image_hashes = [""] * len(images)
    pending = list(range(len(images)))
    if images and stored_hashes:
        image_hashes = hash_images(images)
        is_stored = np.isin(np.array(image_hashes, "S64"), np.concatenate(stored_hashes))
        pending = np.flatnonzero(~is_stored).tolist()
    computed = np.zeros((0, collection.stored[0].feature_count if collection.stored else 0), np.float32)
    unreadable = {}
    if pending and stored_hashes:  # A missing file is no reason to load a network.
        absent = [images[i] for i in pending if not (image_hashes[i] or isinstance(images[i], InMemoryImage))]
        unreadable = dict.fromkeys(absent, "there is no such file, or it is unreadable")
        pending = [index for index in pending if images[index] not in unreadable]
    if pending:
        if stored_hashes:
            notify(f"Photos that are new or have changed since they were embedded: {len(pending):,}")
        loaded = load_collection_backbone(collection, model, backbone, notify)
        embedded = embed_files([images[index] for index in pending], loaded)
        unreadable |= embedded.unreadable
        pending = [index for index in pending if images[index] not in unreadable]
        for position, key in zip(pending, embedded.hashes, strict=True):
            image_hashes[position] = key
        if pending and collection.stored and embedded.features.shape[1] != computed.shape[1]:
            raise InputError(
                f"{collection.stored[0].path} has {computed.shape[1]} features, and the backbone computes "
                f"{embedded.features.shape[1]}; give its backbone with --backbone."
            )
        computed = embedded.features if pending else computed
    index = index_photos(collection, image_hashes, stored_hashes, unreadable)
    features = np.empty((len(index.hashes), computed.shape[1]), np.float32)
    if len(features):
        find_rows = _create_row_finder(index.hashes)
        features[find_rows(np.array([image_hashes[i] or f"image {i}" for i in pending], "S64"))] = computed
        for file, hashes in zip(collection.stored, stored_hashes, strict=True):
            _copy_rows(file, find_rows(hashes), features)
    return EmbeddedCollection(index, features)


def check_readable(index: CollectionIndex) -> None:
    """Raise InputError if `index` has no row."""
    if not len(index.rows):
        raise create_unreadable_error(index.unreadable)
