"""Labelled photos from every supported input: class directories, tables, sequences and mappings."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import cast

from kshot_jax.data.class_names import match_class_names
from kshot_jax.data.directories import find_images, scan_classes
from kshot_jax.data.label_tables import is_table, read_label_table
from kshot_jax.data.regions import Region, get_path, parse_item, split_fragment
from kshot_jax.data.sources import Source, as_source, is_single_source
from kshot_jax.data.table_items import read_table_items
from kshot_jax.data.tables.records import DEFAULT_TABLE_OPTIONS
from kshot_jax.data.tables.records import TableOptions as TableOptions  # noqa: PLC0414
from kshot_jax.errors import InputError
from kshot_jax.photos.model import validate_label
from kshot_jax.progress import Notify, format_count, format_list

# The split of a directory to read, in order of preference.
TRAINING_SPLITS = ("train", "validation", "test")
TEST_SPLITS = ("test", "validation", "train")


def list_items(items: object) -> list[object]:
    """Return an iterable of images, paths or labels as a list, and a single one as a list of one."""
    return [items] if is_single_source(items) else list(cast(Iterable[object], items))


def _iterate_mapping(photos: Mapping[object, object]) -> Iterator[tuple[object, object]]:
    """Yield (image, label) from `{path: label}` or `{label: images}`."""
    for key, value in photos.items():
        is_path_value = isinstance(value, str) and os.path.exists(split_fragment(value)[0])
        is_path_key = isinstance(key, os.PathLike | Region) or os.path.isfile(get_path(parse_item(str(key))))
        if isinstance(value, str | Integral) and (is_path_key or not is_path_value):
            yield key, value
        else:
            yield from ((image, key) for image in list_items(value))


def _iterate_with_labels(photos: object, labels: object) -> Iterable[tuple[object, object]]:
    """Pair images with one label each, or with one label for all."""
    if isinstance(photos, Mapping):
        raise InputError("labels must be None when photos is a mapping, which holds the labels.")
    images = list_items(photos)
    if isinstance(labels, str | Integral):
        return ((image, labels) for image in images)
    label_list = list_items(labels)
    if len(label_list) != len(images):
        raise InputError(
            f"labels must have one entry per image, got {format_count(len(images), 'image')} and "
            f"{format_count(len(label_list), 'label')}."
        )
    return zip(images, label_list, strict=True)


def _iterate_item(
    item: object, notify: Notify, classes: Sequence[str], splits: Sequence[str], options: TableOptions
) -> Iterable[tuple[object, object]]:
    """Return the (image, label) pairs of a pair, a table or a directory."""
    if isinstance(item, tuple | list) and len(item) == 2:
        return [(item[0], item[1])]
    if not isinstance(item, str | os.PathLike):
        raise InputError("Images in memory need their classes: pass a label for each, or (image, label) pairs.")
    if is_table(item):
        return read_label_table(item, notify, classes, options).items()
    if os.path.isfile(item):
        raise InputError(
            f"{item} is a single file and not a label table. Give a directory of class directories or a table; "
            "`kshot add` takes single images with --label."
        )
    scan = scan_classes(item, notify, splits, options)
    return zip(scan.paths, scan.labels, strict=True)


def read_labelled_photos(
    photos: object,
    notify: Notify,
    labels: object = None,
    classes: Sequence[str] = (),
    splits: Sequence[str] = TRAINING_SPLITS,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
) -> dict[Source, str]:
    """Return the class of each photo, spelled as in `classes` where one matches. `notify` receives all omissions.

    `photos` are directories of class directories, tables, (image, label) pairs, `{path: label}` or
    `{label: images}`; or images and tables of them, if `labels` holds one class for all or one for each.
    """
    options.check_values()
    pairs: Iterable[tuple[object, object]]
    if labels is not None:
        pairs = _iterate_with_labels(photos, labels)
    elif isinstance(photos, Mapping):
        pairs = _iterate_mapping(photos)
    else:
        pairs = (pair for item in list_items(photos) for pair in _iterate_item(item, notify, classes, splits, options))
    labelled: list[tuple[Source, str]] = []
    for index, (image, label) in enumerate(pairs):
        source = as_source(image, index)
        sources: Sequence[Source] = [source]
        if isinstance(source, Path):
            is_item_table = labels is not None and is_table(source)
            sources = read_table_items(source, notify, options) if is_item_table else find_images(source, notify)
        labelled += [(photo, validate_label(label)) for photo in sources]
    matches = match_class_names((label for _, label in labelled), classes)
    if respelled := [f"'{label}' as '{name}'" for label, name in matches.items() if label != name]:
        notify(f"Read {format_list(respelled)}.")
    result: dict[Source, str] = {}
    for photo, label in labelled:
        if result.setdefault(photo, matches[label]) != matches[label]:
            raise InputError(f"{photo} is given twice, as '{result[photo]}' and as '{label}'.")
    return result
