"""The record that `sort` keeps in its output directory, from which a run is resumed, revised or undone."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kshot_jax.errors import InputError
from kshot_jax.io.archive import wrap_parse_errors
from kshot_jax.io.atomic import write_text

type TransferMode = Literal["copy", "link", "move"]
type _JsonObject = dict[str, Any]

TRANSFER_MODES = ("copy", "link", "move")
RECORD_NAME = ".kshot-sort.json"
_VERSION = 2


class SourceRoot(NamedTuple):
    """The directory of a collection."""

    path: Path
    is_verified: bool = True  # False if `path` is absent, and was only inferred from a relative path


@dataclass(eq=False)
class Transfer:
    """One file's copy, link or move into the output directory. Paths are absolute."""

    source: Path
    target: Path
    sha256: str
    mode: TransferMode
    root: SourceRoot
    size: int | None = None  # in bytes; version 1 has none
    is_pinned: bool = False  # a person moved the file within the output directory
    location: Path | None = None  # where the file is, which differs from `target` while a re-sort is under way
    sidecars: list["Transfer"] = field(default_factory=list)
    link_texts: tuple[str, ...] = ()  # the destinations that a link at `location` or `target` may have
    is_modified: bool = False  # not stored: the copy at `location` has been edited

    @property
    def members(self) -> list["Transfer"]:
        """This photo and its sidecars."""
        return [self, *self.sidecars]


def _join_path(directory: Path, relative_path: str) -> Path:
    """Join the paths and collapse `..`."""
    return Path(os.path.normpath(directory / relative_path))


def _format_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, with forward slashes, or absolute if it is on another drive."""
    text = str(path).removeprefix(f"{directory}{os.sep}")  # The usual case, for which relpath is much slower.
    if os.path.isabs(text) and path.drive == directory.drive:
        text = os.path.relpath(path, directory)
    return text.replace(os.sep, "/")


def _resolve_root(stored: _JsonObject, directory: Path, is_copied: bool) -> SourceRoot:
    """Find a collection by its relative path if it moved with the output directory, and else by its absolute path."""
    neighbor = _join_path(directory, stored["relative"])
    if stored["absolute"] is None:
        return SourceRoot(neighbor, neighbor.is_dir())
    original = Path(stored["absolute"])
    if neighbor.is_dir():
        is_same_inode = neighbor.stat().st_ino == stored["inode"]
        if is_same_inode or (neighbor.name == original.name and (is_copied or not original.is_dir())):
            return SourceRoot(neighbor)
    return SourceRoot(original)


def _migrate_version_1(record: _JsonObject) -> _JsonObject:
    """Add the keys of version 2. A file's collection is taken to be the first named directory of its relative path."""
    indices: dict[str, int] = {}
    for row in record["files"]:
        source = Path(row["from"])
        root = Path(*source.parent.parts[: source.parts.count("..") + 1])
        row["from"] = source.as_posix()
        row["collection"] = indices.setdefault(root.as_posix(), len(indices))
    return record | {"collections": [{"relative": path, "absolute": None} for path in indices]}


def load_sort_record(directory: Path) -> list[Transfer]:
    """Read the photos' transfers from the record in the resolved `directory`. Without a record there are none."""
    path = directory / RECORD_NAME
    if not path.exists():
        return []

    def parse_transfer(row: _JsonObject) -> Transfer:
        if row["how"] not in TRANSFER_MODES:
            raise ValueError(f"'how' must be one of {TRANSFER_MODES}, got {row['how']!r}")
        root = roots[row["collection"]]
        source = root.path / row["from"].removeprefix(record["collections"][row["collection"]]["relative"] + "/")
        return Transfer(
            source=source,
            link_texts=tuple(map(str, row.get("links", [source] if row["how"] == "link" else []))),
            target=_join_path(directory, row["to"]),
            sha256=str(row["sha256"]),
            mode=row["how"],
            root=root,
            size=row.get("size"),
            is_pinned=row.get("pinned", False),
            location=_join_path(directory, row["previous"]) if "previous" in row else None,
            sidecars=list(map(parse_transfer, row.get("sidecars", ()))),
        )

    with wrap_parse_errors(path):
        record = json.loads(path.read_bytes())
        if record["version"] > _VERSION:
            raise InputError(f"{path} has format version {record['version']}, above {_VERSION}; upgrade kshot_jax.")
        if record["version"] == 1:
            record = _migrate_version_1(record)
        original_directory = Path(record.get("directory", directory))
        is_copied = original_directory != directory and os.path.exists(original_directory / RECORD_NAME)
        roots = [_resolve_root(stored, directory, is_copied) for stored in record["collections"]]
        photos = list(map(parse_transfer, record["files"]))
    members = [member for photo in photos for member in photo.members]
    for parent in {file.parent for member in members for file in (member.target, member.location) if file}:
        if not parent.resolve().is_relative_to(directory):
            raise InputError(f"{path} names files in {parent}, which leads outside {directory}.")
    return photos


def save_sort_record(directory: Path, photos: Iterable[Transfer]) -> None:
    """Write the record into the resolved `directory`, atomically."""
    photos = list(photos)
    roots = dict.fromkeys(member.root for photo in photos for member in photo.members)
    indices = {root: index for index, root in enumerate(roots)}
    collections = [
        {
            "relative": _format_path(root.path, directory),
            "absolute": str(root.path) if root.is_verified else None,
            "inode": root.path.stat().st_ino if root.path.is_dir() else None,
        }
        for root in roots
    ]

    def serialize_transfer(transfer: Transfer) -> _JsonObject:
        index = indices[transfer.root]
        row: _JsonObject = {
            "from": f"{collections[index]['relative']}/{_format_path(transfer.source, transfer.root.path)}",
            "to": _format_path(transfer.target, directory),
            "sha256": transfer.sha256,
            "how": transfer.mode,
            "collection": index,
            "size": transfer.size,
        }
        if transfer.is_pinned:
            row["pinned"] = True
        if transfer.location and transfer.location != transfer.target:
            row["previous"] = _format_path(transfer.location, directory)
        if transfer.link_texts or transfer.mode == "link":
            row["links"] = sorted({*transfer.link_texts, str(transfer.source)})
        if transfer.sidecars:
            row["sidecars"] = list(map(serialize_transfer, transfer.sidecars))
        return row

    record = {"format": "kshot-sort", "version": _VERSION, "directory": str(directory), "collections": collections}
    write_text(directory / RECORD_NAME, json.dumps(record | {"files": list(map(serialize_transfer, photos))}))
