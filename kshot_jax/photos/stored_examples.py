"""A model's examples from stored embeddings: the rows that a table labels, or a file that holds its own labels."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kshot_jax.backbones.identity import BackboneIdentity
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.data.embeddings import convert_to_text, load_embeddings
from kshot_jax.data.label_tables import is_table, read_labelled_records
from kshot_jax.data.regions import format_fragment
from kshot_jax.data.table_items import report_problems
from kshot_jax.data.tables.records import TableOptions
from kshot_jax.data.validation import as_features
from kshot_jax.data.views import Preprocessing
from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.errors import InputError
from kshot_jax.io.formats.embeddings import UNKNOWN_FINGERPRINT, EmbeddingFile, is_embedding_file, read_row_values
from kshot_jax.io.formats.models import Photo, PhotoModel
from kshot_jax.io.paths import PathLike
from kshot_jax.io.stored_arrays import inspect_archive
from kshot_jax.photos.backbone_identity import get_backbone_identity, load_matching_backbone
from kshot_jax.photos.collection_backbone import check_stored_features, get_stored_identity
from kshot_jax.photos.collection_features import check_readable, embed_collection
from kshot_jax.photos.collection_index import CollectionIndex, RowId
from kshot_jax.photos.collection_parser import Collection, parse_collection
from kshot_jax.photos.examples import MAX_UNLABELLED, get_photo_name
from kshot_jax.photos.label_sources import list_items
from kshot_jax.photos.model import check_photo_count, match_labels
from kshot_jax.photos.stored_items import get_item_key
from kshot_jax.progress import Notify, format_list

_LABEL_NAMES = ("labels", "y")


class StoredExamples(NamedTuple):
    """Labels and features by content hash."""

    labels: dict[str, str]
    photos: dict[str, Photo]


def _is_embedding_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and is_embedding_file(Path(item))


def find_example_embeddings(
    photos: object, embeddings: object, options: TableOptions, notify: Notify
) -> Collection | None:
    """Return the stored embeddings of the labelled `photos`, or None if they are to be computed from images."""
    if embeddings is None and _is_embedding_path(options.images):
        embeddings = options.images
    if embeddings is None and isinstance(photos, str | os.PathLike | list | tuple):
        items = list_items(photos)
        embeddings = items if items and all(map(_is_embedding_path, items)) else None
    if embeddings is None:
        return None
    collection = parse_collection(embeddings, notify)
    if collection.images:
        raise InputError(f"embeddings must be .npy or .npz files, got {collection.name}.")
    return collection


def create_stored_model(
    collection: Collection, prior: LearnedPrior | None, backbone: PathLike | None, use_names: bool
) -> PhotoModel:
    """Return a model without classes, for the backbone of the prior or of the files, or else for `backbone`."""
    feature_count = collection.stored[0].feature_count
    if prior and prior.feature_count != feature_count:
        raise InputError(f"The prior has {prior.feature_count} features, but {collection.name} has {feature_count}.")
    check_stored_features(collection, None, backbone, lambda _: None)
    identity = (prior and prior.backbone) or get_stored_identity(collection)
    if identity is None and backbone is not None:
        loaded = load_backbone(backbone)
        side = loaded.preprocessing.crop
        if (width := loaded.features(np.zeros((1, side, side, 3), np.uint8)).shape[1]) != feature_count:
            raise InputError(f"{loaded.name} has {width} features, but {collection.name} has {feature_count}.")
        identity = get_backbone_identity(loaded)
    if identity is None:
        identity = BackboneIdentity(name="unknown", fingerprint=UNKNOWN_FINGERPRINT, views=[list(Preprocessing(0, 0))])
        use_names = False
    use_names = use_names and load_matching_backbone(identity, "embedding file", backbone).embed_names is not None
    features = np.zeros((0, len(identity["views"]), feature_count), np.float32)
    return PhotoModel(identity, (), features, prior, embeds_names=use_names)


def _find_positions(index: CollectionIndex, keys: set[str]) -> dict[str, int]:
    """Return the position in `index.items` of each of `keys` that is an item's id or absolute path."""
    names = (item if isinstance(item, RowId) else get_item_key(item) for item in index.items)
    return {name: position for position, name in enumerate(names) if name in keys}


def _read_table(
    table: Path,
    collection: Collection,
    index: CollectionIndex,
    options: TableOptions,
    classes: Sequence[str],
    notify: Notify,
) -> Iterator[tuple[int, str]]:
    """Yield the position in `index.items` and the label of each labelled row of `table`."""
    records = read_labelled_records(table, notify, classes, options)
    candidates = []
    for record in records:
        if collection.is_plain:  # With other files beside it, a row's id began with its file's name.
            candidates.append([record.path, record.path.removeprefix(f"{collection.stored[0].path.name}#")])
        else:
            name = record.path.replace("\\", "/") + format_fragment(record.get_pixel_box())
            candidates.append([os.path.abspath(table.parent / name), os.path.abspath(name)])
    positions = _find_positions(index, {key for keys in candidates for key in keys})
    problems = []
    for record, keys in zip(records, candidates, strict=True):
        if matches := [positions[key] for key in keys if key in positions]:
            yield matches[0], record.label
        else:
            problems.append(f"{table}, {record.location}: {collection.name} has no row '{record.path}'")
    report_problems(problems, len(problems) < len(records), notify)


def _read_own_labels(file: EmbeddingFile) -> dict[int, str]:
    """Return the labels that `file` holds, by row, except those of its test part."""
    arrays = {} if file.parts[0].member is None else inspect_archive(file.path)
    if "train_y" in arrays:
        data = load_embeddings(file.path)
        return {row: data.class_names[data.y[row]] for row in np.flatnonzero(~data.is_test).tolist()}
    for name in filter(arrays.__contains__, _LABEL_NAMES):
        labels = convert_to_text(read_row_values(arrays[name], file.row_count)).tolist()
        return {row: label for row, label in enumerate(labels) if label.strip() not in ("", "nan", "-1")}
    raise InputError(
        f"{file.path} holds no labels. Give a table of ids and labels, such as `kshot suggest` writes, and pass the "
        "file with --embeddings."
    )


def _list_labels(
    photos: object,
    collection: Collection,
    index: CollectionIndex,
    options: TableOptions,
    classes: Sequence[str],
    notify: Notify,
) -> list[tuple[int, str]]:
    """Return positions in `index.items` with their labels, from the tables among `photos` or else from the files."""
    items = list_items(photos)
    pairs: list[tuple[int, str]] = []
    if all(map(_is_embedding_path, items)):
        start = 0
        for file in collection.stored:
            pairs += [(start + row, label) for row, label in _read_own_labels(file).items()]
            start += file.row_count
        return pairs
    for item in items:
        if not (isinstance(item, str | os.PathLike) and is_table(item)):
            raise InputError(f"With stored embeddings, the labels must be in tables, got {item}.")
        pairs += _read_table(Path(item), collection, index, options, classes, notify)
    return pairs


def read_stored_examples(
    photos: object,
    collection: Collection,
    model: PhotoModel,
    options: TableOptions,
    classes: Sequence[str],
    notify: Notify,
) -> StoredExamples:
    """Return the labelled rows of `collection` as examples of `model`. Each view gets the one stored embedding."""
    index, features = embed_collection(collection, model, notify=notify)
    pairs = _list_labels(photos, collection, index, options, classes, notify)
    check_photo_count(len(pairs))
    spellings = match_labels((label for _, label in pairs), classes)
    groups = defaultdict[str, dict[str, int]](dict)
    for position, label in pairs:
        groups[index.hashes[index.rows[position]]].setdefault(spellings[label], position)
    examples = StoredExamples({}, {})
    for key, positions in groups.items():
        (label, position), *others = positions.items()
        item = index.items[position]
        row = int(index.rows[position])
        vector = np.asarray(features[row], np.float32)
        if others:
            notify(f"One embedding under the classes {format_list(positions)}, left out: {item}")
        elif not np.isfinite(vector).all():
            raise InputError(f"The row {item} of {collection.name} holds NaN or infinity.")
        else:
            examples.labels[key] = label
            examples.photos[key] = Photo(get_photo_name(item), np.tile(vector, (model.features.shape[1], 1)))
    if not examples.labels:
        raise InputError(f"No row of {collection.name} has a usable label.")
    return examples


def read_stored_unlabelled(
    collection: Collection, model: PhotoModel, backbone: PathLike | None, notify: Notify
) -> np.ndarray:
    """Return the features `[m, d]` of a collection with stored rows, or of `MAX_UNLABELLED` evenly spaced ones."""
    index, features = embed_collection(collection, model, backbone, notify)
    check_readable(index)
    if len(features) > MAX_UNLABELLED:
        notify(f"Of {len(features):,} unlabelled rows, {MAX_UNLABELLED:,} evenly spaced ones are used.")
    rows = np.linspace(0, len(features) - 1, min(len(features), MAX_UNLABELLED)).round().astype(int)
    return as_features(features[rows], collection.name)
