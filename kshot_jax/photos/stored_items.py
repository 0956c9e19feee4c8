"""The items of embedding files: the present paths of their photos, or the ids of their rows."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kshot_jax.data.regions import FileItem, Region, format_fragment, get_box, get_path, split_fragment
from kshot_jax.data.sources import compute_content_hash
from kshot_jax.errors import InputError
from kshot_jax.io.formats.embeddings import EmbeddingFile
from kshot_jax.photos.collection_index import LazySequence, RowId, concatenate_sequences
from kshot_jax.photos.row_hashes import compute_row_hashes

_SAMPLE_SIZE = 20


def get_item_key(item: FileItem) -> str:
    """Return the name of `item` with an absolute path."""
    return os.path.abspath(get_path(item)) + format_fragment(get_box(item))


def try_content_hash(item: FileItem) -> str:
    """Return the content hash of `item`, or an empty string if it cannot be read."""
    try:
        return compute_content_hash(item)
    except InputError:
        return ""


def _list_relocations(file: EmbeddingFile, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield candidates for a prefix of all `names` and the directory that replaces it, the likeliest first."""
    recorded = os.path.normpath(file.path.parent / file.header.directory) if file.header else ""
    directories = list(dict.fromkeys(["", recorded, str(file.path.parent), os.path.join(file.path.parent, os.pardir)]))
    common = os.path.commonprefix(list(names))
    for prefix in ["", *(common[: index + 1] for index, character in enumerate(common) if character in "/\\")]:
        yield from ((prefix, directory) for directory in directories)


def locate_photos(file: EmbeddingFile) -> Sequence[FileItem]:
    """Return the path of each row's photo. If the photos were moved together, a sample of them is searched for.

    The candidates are the working directory, the one in which `kshot embed` ran, and the file's directory and
    its parent. Absent photos keep their recorded paths.
    """
    names = file.names
    assert names is not None
    rows = np.unique(np.linspace(0, len(names) - 1, min(len(names), _SAMPLE_SIZE)).astype(int))

    def get_item(row: int, prefix: str, directory: str) -> FileItem:
        name, box = split_fragment(str(names[row]))
        path = Path(name)
        if name.startswith(prefix):  # A file that was written on Windows has backslashes.
            path = Path(directory, name[len(prefix) :] if "/" in name else name[len(prefix) :].replace("\\", "/"))
        return Region(path, box) if box else path

    def is_present(row: int, prefix: str, directory: str) -> bool:
        key = try_content_hash(get_item(row, prefix, directory))
        return bool(key) if file.hashes is None else key == file.hashes[row].decode()

    # Without hashes, a file of the same name in another directory could not be told from the photo.
    candidates = [c for c in _list_relocations(file, names[rows].tolist()) if file.hashes is not None or not c[0]]
    best = next((c for c in candidates if any(is_present(row, *c) for row in rows)), ("", ""))
    return LazySequence(len(names), lambda row: get_item(row, *best))


def get_photo_hashes(file: EmbeddingFile, paths: Sequence[FileItem]) -> np.ndarray:
    """Return the content hash of each row's photo. Without stored hashes, an absent photo gets that of its features."""
    if file.hashes is not None:
        return file.hashes
    hashes = np.array([try_content_hash(path) for path in paths], "S64")
    for start, chunk in () if all(hashes) else file.iterate_features():
        block = hashes[start : start + len(chunk)]
        block[block == b""] = compute_row_hashes(chunk[block == b""])
    return hashes


def list_row_ids(files: Sequence[EmbeddingFile]) -> Sequence[RowId]:
    """Return each row's id, or else its number from 0, which follows `FILE#` if there are several `files`."""

    def list_ids(file: EmbeddingFile) -> Sequence[RowId]:
        names = file.names
        prefix = f"{file.path.name}#" if len(files) > 1 else ""
        return LazySequence(file.row_count, lambda row: RowId(f"{prefix}{row}" if names is None else names[row]))

    return concatenate_sequences(list(map(list_ids, files)))


def check_row_ids(files: Sequence[EmbeddingFile]) -> None:
    """Raise InputError unless each row of `files` has its own id."""
    numbered = [file.path.name for file in files if file.names is None]
    if repeated := next((name for name in numbered if numbered.count(name) > 1), None):
        raise InputError(f"Two files without ids are named {repeated}, so their rows would have the same ids.")
    if named := [file.names for file in files if file.names is not None]:
        ids = np.sort(np.concatenate(named))
        is_repeat = ids[1:] == ids[:-1]
        if len(repeats := ids[1:][is_repeat]):
            raise InputError(f"Each row needs its own id, but '{repeats[0]}' occurs twice.")
