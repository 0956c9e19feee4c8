"""Files of embeddings: those of `kshot embed`, in any release, and plain `.npy` and `.npz` arrays."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kshot_jax.backbones.identity import BackboneIdentity
from kshot_jax.data.embeddings import PART_BY_PREFIX, convert_to_text, get_feature_constants
from kshot_jax.errors import InputError
from kshot_jax.io.archive import Arrays, Header, load_header, save_arrays, wrap_parse_errors
from kshot_jax.io.formats.backbone_paths import resolve_adjacent_backbone
from kshot_jax.io.formats.container import parse_backbone_identity, serialize_backbone_identity
from kshot_jax.io.stored_arrays import StoredArray, inspect_archive, inspect_array

EMBEDDING_EXTENSIONS = (".npz", ".npy")
EMBEDDINGS_FORMAT = "kshot-embeddings"
HASHES_NAME = "sha256"
DATES_NAME = "capture_dates"
UNKNOWN_FINGERPRINT = ""  # of a model that was fitted on embeddings from an unknown network
_VERSION = 1
_FEATURE_NAMES = ("features", "embeddings", "x", "X")
_ID_NAMES = ("ids", "id", "sample_ids", "filenames", "filepaths")


class Shard(NamedTuple):
    """One of the `total` parts of a collection, numbered from 1."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


class EmbeddingHeader(NamedTuple):
    """What `kshot embed` records besides the arrays."""

    backbone: BackboneIdentity
    directory: str  # from which relative paths start, itself relative to the file's directory
    unreadable: Mapping[str, str]  # the cause for each item that has no row
    shard: Shard
    collection_hash: str  # of the names of the items of all shards
    status_hash: str  # of the sizes and modification times of this shard's files


@dataclass(frozen=True, eq=False)
class EmbeddingFile:
    """A file whose names and hashes have been read, and whose features have not."""

    path: Path
    parts: list[StoredArray]  # the features `[rows, d]`, in one array or in one for each split
    names: np.ndarray | None = None  # [n]: each row's photo if `has_photos`, or else its id
    has_photos: bool = False
    hashes: np.ndarray | None = None  # [n] bytes: the content hash of each photo
    dates: np.ndarray | None = None  # [n] bytes: the capture date of each photo
    header: EmbeddingHeader | None = None  # None for a file that release 0.2.0 or another program wrote
    scaling: tuple[np.ndarray, np.ndarray] | None = None  # x * scale + offset

    @property
    def row_count(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def feature_count(self) -> int:
        return self.parts[0].shape[1]

    def map_features(self) -> np.ndarray | None:
        """Return the features as a memory map, or None if they need conversion."""
        part = self.parts[0]
        is_usable = part.member is None and part.dtype in (np.float16, np.float32) and not part.is_fortran
        return part.map() if is_usable else None

    def iterate_features(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield consecutive groups of float32 rows, each with the index of its first row."""
        start = 0
        for part in self.parts:
            for chunk in part.iterate_chunks():
                with np.errstate(over="ignore"):
                    rows = np.ascontiguousarray(chunk, np.float32)
                yield start, rows if self.scaling is None else rows * self.scaling[0] + self.scaling[1]
                start += len(chunk)


def is_embedding_file(path: Path) -> bool:
    """Return True if `path` has the extension of a NumPy file and is not a directory."""
    return path.suffix.lower() in EMBEDDING_EXTENSIONS and not os.path.isdir(path)


def save_embedding_file(path: Path, arrays: Arrays, header: EmbeddingHeader) -> None:
    """Write the output of `kshot embed` atomically."""
    stored = {
        "format": EMBEDDINGS_FORMAT,
        "version": _VERSION,
        "backbone": serialize_backbone_identity(header.backbone),
        "directory": header.directory,
        "unreadable": header.unreadable,
        "shard": [header.shard.number, header.shard.total],
        "collection_hash": header.collection_hash,
        "status_hash": header.status_hash,
    }
    save_arrays(path, arrays, stored)


def _parse_header(path: Path, stored: Header) -> EmbeddingHeader | None:
    if "format" not in stored:
        return None
    if stored["format"] != EMBEDDINGS_FORMAT:
        raise InputError(f"{path} has the format {stored['format']!r}; expected embeddings.")
    if stored["version"] > _VERSION:
        raise InputError(f"{path} has format version {stored['version']}, above {_VERSION}; upgrade kshot_jax.")
    return EmbeddingHeader(
        backbone=resolve_adjacent_backbone(parse_backbone_identity(stored["backbone"]), path),
        directory=str(stored["directory"]),
        unreadable={str(name): str(cause) for name, cause in stored["unreadable"].items()},
        shard=Shard(*map(int, stored["shard"])),
        collection_hash=str(stored["collection_hash"]),
        status_hash=str(stored["status_hash"]),
    )


def _check_features(parts: list[StoredArray]) -> list[StoredArray]:
    for part in parts:
        if len(part.shape) != 2 or (part.shape[0] and not part.shape[1]) or part.dtype.kind not in "fiub":
            raise InputError(f"{part} must hold numbers of shape [rows, features], got {part.dtype}{list(part.shape)}.")
        if part.shape[1] != parts[0].shape[1]:
            raise InputError(f"{part} has {part.shape[1]} features, and {parts[0]} has {parts[0].shape[1]}.")
    return parts


def _find_features(path: Path, arrays: Mapping[str, StoredArray]) -> StoredArray:
    """Return the array with a standard name, or else the only matrix."""
    candidates = [name for name in _FEATURE_NAMES if name in arrays][:1]
    candidates = candidates or [name for name, array in arrays.items() if len(array.shape) == 2]
    if len(candidates) != 1:
        raise InputError(f"{path} needs an array named 'features'; it holds {', '.join(arrays) or 'none'}.")
    return arrays[candidates[0]]


def read_row_values(array: StoredArray, row_count: int) -> np.ndarray:
    """Return an array that must have one value for each row."""
    if array.shape not in ((row_count,), (row_count, 1)):
        raise InputError(f"{array} must hold {row_count:,} values, one for each row, got shape {list(array.shape)}.")
    return array.read().ravel()


def _read_names(arrays: Mapping[str, StoredArray], keys: list[str], parts: list[StoredArray]) -> np.ndarray | None:
    """Return the concatenated text of the arrays `keys`, which describe `parts`, or None if one is absent."""
    if not all(key in arrays for key in keys):
        return None
    names = [
        convert_to_text(read_row_values(arrays[key], part.shape[0])) for key, part in zip(keys, parts, strict=True)
    ]
    return names[0] if len(names) == 1 else np.concatenate(names)


def open_embedding_file(path: Path) -> EmbeddingFile:
    """Read everything but the features of an `.npy` or `.npz` file."""
    if path.suffix.lower() == ".npy":
        return EmbeddingFile(path, _check_features([inspect_array(path)]))
    arrays = inspect_archive(path)
    with wrap_parse_errors(path):
        header = _parse_header(path, load_header(path))
        prefixes = [f"{split}_" for split in PART_BY_PREFIX if f"{split}_x" in arrays]
        parts = _check_features([arrays[f"{prefix}x"] for prefix in prefixes] or [_find_features(path, arrays)])
        ids, paths = (
            [_read_names(arrays, [prefix + key for prefix in prefixes or [""]], parts) for key in keys]
            for keys in (_ID_NAMES, ["paths"])
        )
        names = next((values for values in (*ids, *paths) if values is not None), None)
        has_photos = names is not None and names is paths[0]
        hashes = dates = None
        if header:
            row_count = sum(part.shape[0] for part in parts)
            hashes, dates = (read_row_values(arrays[key], row_count) for key in (HASHES_NAME, DATES_NAME))
            if hashes.dtype != "S64" or dates.dtype != "S10" or not has_photos:
                raise ValueError(f"expected paths, '{HASHES_NAME}' of dtype S64 and '{DATES_NAME}' of dtype S10")
        scaling = None
        constants = {key: array.read() for key, array in arrays.items() if key in ("x_scale", "x_offset")}
        if constants:
            scale = get_feature_constants(constants, "x_scale", parts[0].shape[1], 1)
            scaling = scale, get_feature_constants(constants, "x_offset", parts[0].shape[1], 0)
    return EmbeddingFile(path, parts, names, has_photos, hashes, dates, header, scaling)
