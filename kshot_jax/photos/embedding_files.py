"""Writes the `.npz` files of `kshot embed`: features and paths, with labels if every photo has a class."""

import contextlib
import dataclasses
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kshot_jax.data.dataset import Dataset
from kshot_jax.data.directories import load_directory
from kshot_jax.data.embeddings import make_embedding_arrays
from kshot_jax.data.regions import get_path
from kshot_jax.errors import InputError
from kshot_jax.io.archive import Arrays
from kshot_jax.io.formats.container import is_same_backbone
from kshot_jax.io.formats.embeddings import (
    DATES_NAME,
    HASHES_NAME,
    EmbeddingFile,
    EmbeddingHeader,
    Shard,
    open_embedding_file,
    save_embedding_file,
)
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.formats.overwrite import guard_overwrite
from kshot_jax.io.paths import PathLike, compute_hash
from kshot_jax.photos.backbone_identity import get_backbone_identity
from kshot_jax.photos.capture_dates import list_capture_dates
from kshot_jax.photos.collection_backbone import get_stored_identity, load_collection_backbone
from kshot_jax.photos.collection_features import EmbeddedCollection, embed_collection
from kshot_jax.photos.collection_parser import Collection
from kshot_jax.photos.shards import select_shard
from kshot_jax.photos.stored_items import get_item_key
from kshot_jax.progress import Notify

_SPLIT_ARRAYS = {f"{split}_{name}" for split in ("train", "test") for name in ("x", "y", "paths")}
_CLASS_ARRAYS = {"class_names", "validation_classes", "test_classes"}
_ARRAY_NAMES = {"features", "paths", HASHES_NAME, DATES_NAME, "header.json", *_CLASS_ARRAYS, *_SPLIT_ARRAYS}


class EmbedResult(NamedTuple):
    """The outcome of `write_embeddings`."""

    photo_count: int
    array_names: list[str]  # empty if nothing was written
    unreadable: dict
    is_skipped: bool = False  # the output was complete already


def load_labels(directory: Path, photo_count: int, file_messages: Sequence[str], notify: Notify) -> Dataset | None:
    """Return the dataset of `directory` if all its photos have a class. Report its messages, or else the others."""
    messages: list[str] = []
    try:
        dataset = load_directory(directory, messages.append)
    except InputError:
        dataset = None
        messages = list(file_messages)
    if dataset and len(dataset.y) < photo_count:
        messages = [
            *file_messages,
            f"Photos without a class: {photo_count - len(dataset.y):,}. So no labels are stored.",
        ]
        dataset = None
    for message in messages:
        notify(message)
    return dataset if dataset and len(dataset.y) == photo_count else None


def _create_arrays(collection: Collection, embedded: EmbeddedCollection, dataset: Dataset | None) -> Arrays:
    """Return the arrays of the file. Hashes and dates follow the training rows and then the test rows."""
    index, features = embedded
    paths = np.array([str(item) for item in index.items], str)
    if dataset is None or not np.isin(paths, dataset.x).all():
        rows = index.rows
        arrays = {"features": features[rows], "paths": paths}
    else:
        row_by_path = dict(zip(paths.tolist(), index.rows, strict=True))
        dataset = dataset.subset(np.isin(dataset.x, paths))
        rows = np.array([row_by_path[path] for path in dataset.x])
        arrays = make_embedding_arrays(dataclasses.replace(dataset, x=features[rows]))
        split_paths = {"train_paths": dataset.x[~dataset.is_test], "test_paths": dataset.x[dataset.is_test]}
        arrays |= {name: array for name, array in split_paths.items() if len(array)}
        rows = np.concatenate([rows[~dataset.is_test], rows[dataset.is_test]])
    dates = np.array(list_capture_dates(index, collection.stored), "S10")
    return arrays | {HASHES_NAME: np.array(index.hashes, "S64")[rows], DATES_NAME: dates[rows]}


def _compute_collection_hash(items: Sequence) -> str:
    """Hash the items' names from their common directory on, which does not depend on where a node keeps that."""
    names = list(map(get_item_key, items))
    prefix_length = len(os.path.dirname(os.path.dirname(os.path.commonprefix(names))))
    return compute_hash("\0".join(name[prefix_length:].lstrip(os.sep) for name in names))


def _compute_status_hash(items: Sequence) -> str:
    """Hash each item's name, and its file's size and modification time."""
    statuses = []
    for item in items:
        with contextlib.suppress(OSError):
            status = get_path(item).stat()
            statuses.append(f"{item}\0{status.st_size}\0{status.st_mtime_ns}")
    return compute_hash(statuses)


def _open_previous_output(output: Path, header: EmbeddingHeader) -> EmbeddingFile | None:
    """Return the file at `output` if it is intact, and has the backbone and the views of `header`."""
    with contextlib.suppress(InputError):
        file = open_embedding_file(output)
        if file.header and file.row_count and is_same_backbone(file.header.backbone, header.backbone):
            for _ in file.iterate_features():  # Verifies the checksum.
                pass
            return file
    return None


def _get_relative_directory(output: Path) -> str:
    """Return the working directory relative to that of `output`."""
    try:
        return Path(os.path.relpath(Path.cwd(), output.parent.resolve())).as_posix()
    except ValueError:  # There is no relative path between two Windows drives.
        return Path.cwd().as_posix()


def write_embeddings(
    collection: Collection,
    output: Path,
    shard: Shard,
    model: PhotoModel | None,
    backbone: PathLike | None,
    notify: Notify,
    *,
    dataset: Dataset | None = None,
    force: bool = False,
) -> EmbedResult:
    """Embed one shard of `collection` into `output`, and reuse the rows that `output` has, unless `force` is set.

    The intensity range and the crop are calibrated on the whole collection, so that every shard has the same ones.
    """
    collection.check_photos("kshot embed")
    items = collection.items
    identity = get_stored_identity(collection)
    loaded = None
    # Merging complete files needs neither a network nor the photos.
    if collection.images or shard.total > 1 or identity is None or not all(file.header for file in collection.stored):
        loaded = load_collection_backbone(collection.select_images(items), model, backbone, notify)
        identity = get_backbone_identity(loaded)
        collection = collection.select_images(select_shard(items, shard))
    header = EmbeddingHeader(
        backbone=identity,
        directory=_get_relative_directory(output),
        unreadable={},
        shard=shard,
        collection_hash=_compute_collection_hash(items),
        status_hash=_compute_status_hash(collection.images),
    )
    if loaded and not force and (previous := _open_previous_output(output, header)):
        # Labels can change while the photos do not.
        is_unlabelled = dataset is None and previous.parts[0].member == "features"
        if is_unlabelled and previous.header and previous.header._replace(backbone=identity) == header:
            return EmbedResult(previous.row_count, [], collection.unreadable, is_skipped=True)
        collection = dataclasses.replace(collection, stored=[*collection.stored, previous])
    embedded = embed_collection(collection, model, loaded or backbone, notify)
    unreadable = embedded.index.unreadable
    if not len(embedded.features) and shard.total == 1:
        return EmbedResult(0, [], unreadable)
    arrays = _create_arrays(collection, embedded, dataset)
    header = header._replace(unreadable={str(item): cause for item, cause in unreadable.items()})
    with guard_overwrite(output, is_unedited_embedding_file, force):
        save_embedding_file(output, arrays, header)
    return EmbedResult(len(embedded.index.rows), list(arrays), unreadable)


def is_unedited_embedding_file(path: Path) -> bool:
    """Return True if `path` has photo paths, and only arrays that `write_embeddings` writes."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = {name.removesuffix(".npy") for name in archive.namelist()}
        return names <= _ARRAY_NAMES and any(name.endswith("paths") for name in names)
    return False
