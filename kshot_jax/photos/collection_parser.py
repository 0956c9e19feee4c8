"""Parses a COLLECTION: images, directories, lists of paths, tables and embedding files, in any mixture."""

import contextlib
import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from kshot_jax.collection.task import check_collection_size
from kshot_jax.data.directories import find_images
from kshot_jax.data.images import is_image
from kshot_jax.data.label_tables import is_table
from kshot_jax.data.path_lists import LIST_EXTENSIONS, STANDARD_INPUT, read_path_list
from kshot_jax.data.regions import FileItem, get_path, parse_item
from kshot_jax.data.sources import Source, as_source, is_single_source
from kshot_jax.data.table_items import read_table_items
from kshot_jax.data.tables.records import DEFAULT_TABLE_OPTIONS, TableOptions
from kshot_jax.errors import InputError
from kshot_jax.io.archive import MAX_ARRAY_BYTES
from kshot_jax.io.formats.embeddings import EMBEDDING_EXTENSIONS, EmbeddingFile, is_embedding_file, open_embedding_file
from kshot_jax.photos.collection_index import concatenate_sequences
from kshot_jax.photos.shards import order_shards
from kshot_jax.photos.stored_items import check_row_ids, get_item_key, list_row_ids, locate_photos
from kshot_jax.progress import Notify, format_list


@dataclass(frozen=True, eq=False)
class Collection:
    """The items of a collection. No image has been decoded, and no features have been read."""

    name: str  # for messages
    images: list[Source]  # they are embedded, unless `stored` has their content
    stored: list[EmbeddingFile] = field(default_factory=list)
    roots: list[Path] = field(default_factory=list)  # the directories that were given
    unreadable: dict = field(default_factory=dict)  # the cause for each input that is already known to be unusable
    includes_stored_items: bool = True  # if False, `stored` only supplies the features of `images`
    crop: object = None  # the requested part of every photo, as `apply_crop` takes it

    @property
    def is_plain(self) -> bool:
        """Whether the items are embeddings without photos. They cannot be mixed with photos."""
        return any(not file.has_photos for file in self.stored)

    @functools.cached_property
    def stored_items(self) -> list[Sequence]:
        """The photos of each of `stored`, which may be absent."""
        return list(map(locate_photos, self.stored))

    @property
    def items(self) -> Sequence:
        """`images`, and then the item of each stored row."""
        if self.is_plain:
            return list_row_ids(self.stored)
        return concatenate_sequences([self.images, *(self.stored_items if self.includes_stored_items else ())])

    def check_photos(self, purpose: str) -> None:
        """Raise InputError if the items are embeddings without photos, which `purpose` needs."""
        if self.is_plain:
            raise InputError(f"{purpose} needs photos, and {self.name} holds only embeddings.")

    def select_images(self, images: Sequence[Source]) -> "Collection":
        """Return the collection of `images` as they are now. A stored row is used if it has the same content hash."""
        verified = [file for file in self.stored if file.hashes is not None]
        return replace(self, images=list(images), stored=verified, includes_stored_items=False)


def _is_path_list(path: Path, detects_lists: bool) -> bool:
    if path.suffix.lower() in LIST_EXTENSIONS:
        return not os.path.isdir(path)
    if not detects_lists or path.suffix or os.path.isdir(path):
        return False
    return not is_image(path) if os.path.exists(path) else path == STANDARD_INPUT


def is_listing(path: Path, detects_lists: bool = True) -> bool:
    """Return True if `path` is a file that lists items: a list of paths, a table or an embedding file."""
    return is_embedding_file(path) or is_table(path) or _is_path_list(path, detects_lists)


def _read_listing(path: Path, options: TableOptions, notify: Notify, allows_absent: bool) -> Sequence[FileItem]:
    """Return the items of a table, or the images and embedding files of a list. A `.txt` file can be either."""
    if not _is_path_list(path, detects_lists=True):
        return read_table_items(path, notify, options)
    try:
        return read_path_list(path, notify, EMBEDDING_EXTENSIONS, options.images, allows_absent)
    except InputError:
        with contextlib.suppress(InputError):
            if is_table(path):
                return read_table_items(path, notify, options)
        raise


def _remove_repeats(listed: Sequence[FileItem], images: Sequence[Source]) -> list[FileItem]:
    """Return each of the `listed` items once, unless it is among `images`."""

    known = {get_item_key(image) for image in images if isinstance(image, FileItem)}
    return [item for key, item in {get_item_key(item): item for item in listed}.items() if key not in known]


def _check_stored(files: Sequence[EmbeddingFile], has_images: bool) -> None:
    """Raise InputError if `files` cannot form one matrix within the limits."""
    for file in files:
        if file.feature_count != files[0].feature_count:
            raise InputError(
                f"{file.path} has {file.feature_count} features, and {files[0].path} has {files[0].feature_count}."
            )
    row_count = sum(file.row_count for file in files)
    check_collection_size(row_count)
    if 4 * row_count * files[0].feature_count > MAX_ARRAY_BYTES:
        raise InputError(
            f"The features must be at most {MAX_ARRAY_BYTES >> 30} GiB as float32, got {row_count:,} rows of "
            f"{files[0].feature_count:,}. Split the collection into parts, or reduce the dimension."
        )
    if plain := [file for file in files if not file.has_photos]:
        if has_images or len(plain) < len(files):
            raise InputError(f"{plain[0].path} holds embeddings without photos, which cannot be mixed with photos.")
        check_row_ids(files)


def _open_stored(paths: Sequence[Path], has_images: bool, notify: Notify) -> tuple[list[EmbeddingFile], dict]:
    """Return the files at `paths`, and the cause for each of their unreadable photos and missing shards."""
    files, missing = order_shards([open_embedding_file(path) for path in {p.resolve(): p for p in paths}.values()])
    nonempty = [file for file in files if file.row_count]
    if nonempty:
        _check_stored(nonempty, has_images)
    unreadable: dict = {
        parse_item(name): cause for f in files if f.header for name, cause in f.header.unreadable.items()
    }
    if missing and len(files) == 1:
        notify(f"{paths[0]} is one of {missing[0].total} shards, so the results cover only a part of the collection.")
    elif missing:
        unreadable[f"shard {format_list(missing)}"] = "missing from the files, so those photos are left out"
    return nonempty, unreadable


def parse_collection(
    collection: object,
    notify: Notify,
    *,
    crop: object = None,
    table_options: TableOptions = DEFAULT_TABLE_OPTIONS,
    detects_lists: bool = True,
    allows_empty: bool = False,
) -> Collection:
    """Parse one argument or several, or return `collection` if it is parsed already.

    `notify` receives the files that are left out. With `detects_lists`, a file without an extension that is no image,
    and `-` for standard input, are lists of paths. With `allows_empty`, there may be no item, or only missing ones.
    """
    if isinstance(collection, Collection):
        return collection
    is_single = is_single_source(collection)
    arguments = [as_source(item, i) for i, item in enumerate([collection] if is_single else cast(Iterable, collection))]
    images: list[Source] = []
    listed: list[FileItem] = []
    stored_paths: list[Path] = []
    roots = []
    unreadable: dict = {}
    for argument in arguments:
        if not isinstance(argument, Path):
            images.append(argument)
        elif is_embedding_file(argument):
            stored_paths.append(argument)
        elif is_listing(argument, detects_lists):
            try:
                for item in _read_listing(argument, table_options, notify, allows_empty):
                    (stored_paths if is_embedding_file(get_path(item)) else listed).append(item)  # type: ignore[arg-type]
            except InputError as error:
                if len(arguments) == 1:
                    raise
                unreadable[argument] = str(error)  # Such as the notes that `photos/*` includes.
        else:
            images += find_images(argument, notify)
            roots += [argument] if argument.is_dir() else []
    if listed:
        images += _remove_repeats(listed, images) if len(arguments) > 1 else listed
    stored, stored_unreadable = _open_stored(stored_paths, bool(images), notify)
    name = format_list(arguments) or "the collection"
    if not (images or stored or allows_empty):
        raise InputError(f"No image files in {name}. {' '.join(unreadable.values())}".strip())
    return Collection(name, images, stored, roots, unreadable | stored_unreadable, crop=crop)
