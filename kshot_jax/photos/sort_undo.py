"""Undoes a sort: moves files back to their collection, and removes copies and links."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kshot_jax.errors import InputError
from kshot_jax.io.atomic import lock_file
from kshot_jax.io.formats.image_folder import METADATA_NAME, remove_sort_metadata
from kshot_jax.io.formats.sort_record import RECORD_NAME, SourceRoot, Transfer, load_sort_record, save_sort_record
from kshot_jax.photos.file_operations import list_directories, move_file, remove_empty_directories
from kshot_jax.photos.sidecars import NameAllocator, get_name_ending
from kshot_jax.photos.sorted_files import PARTIAL_NAME, has_intact_source, locate_files, match_by_content, walk_files
from kshot_jax.progress import format_count, format_list


class UndoResult(NamedTuple):
    """The outcome of `undo_sort`."""

    photo_count: int  # photos that were moved back, or whose copy or link was removed
    collections: list[Path]  # the directories that photos were moved back to
    problems: list[str]


def _replace_roots(transfers: Sequence[Transfer], collection: Path) -> None:
    """Make `collection` the root of the transfers whose root is absent, or of all transfers if none is."""
    roots = {transfer.root for transfer in transfers}
    replaced = {root for root in roots if not root.path.is_dir()} or roots
    inferred_paths = [root.path for root in replaced if not root.is_verified]  # parts of one collection, in version 1
    for transfer in transfers:
        if transfer.root in replaced:
            old_path = transfer.root.path if transfer.root.is_verified else os.path.commonpath(inferred_paths)
            transfer.source = collection / transfer.source.relative_to(old_path)
            transfer.root = SourceRoot(collection)


def _find_redundant(transfers: Sequence[Transfer]) -> set[Transfer]:
    """Return the transfers whose content is in their collection, under its own path or, if renamed, another."""
    redundant = set(filter(has_intact_source, transfers))
    known_paths = {transfer.location for transfer in transfers} | {transfer.source for transfer in redundant}
    searched = defaultdict(list)
    for transfer in transfers:
        is_moved_here = transfer.mode == "move" and transfer.location
        is_needed = transfer.mode == "move" or (transfer.mode == "copy" and transfer.location)
        if is_needed and not (is_moved_here or transfer.is_modified or transfer in redundant):
            searched[transfer.root.path].append(transfer)
    for root, group in searched.items():
        paths = (path for path in walk_files(root) if path not in known_paths and not path.is_symlink())
        matches = match_by_content(group, paths)
        redundant.update(matches)
        known_paths.update(matches.values())
    return redundant


def _resolve_name_conflicts(photos: Sequence[Transfer], returning: set[Transfer]) -> list[Path]:
    """Give a numbered source to each returning file whose path is in use, and return the photos' new paths."""
    allocator = NameAllocator({})
    renamed = []
    for photo in photos:
        if members := [member for member in photo.members if member in returning]:
            endings = [get_name_ending(member.source, photo.source) for member in members]
            paths = allocator.allocate_paths(photo.source.parent, photo.source.stem, endings, None, ())
            if paths[0].name.casefold() != members[0].source.name.casefold():
                renamed.append(paths[0])
                for member, path in zip(members, paths, strict=True):
                    member.source = path
    return renamed


def undo_sort(output_directory: Path, collection: Path | None = None) -> UndoResult:
    """Move the files of a sort back, and remove the copies and links whose originals are intact.

    Files are found by content anywhere in `output_directory`. The record keeps each photo that is not back, so the
    undo can be repeated. `collection` is the collection's directory, if it has moved.
    """
    output_directory = output_directory.resolve()
    record_path = output_directory / RECORD_NAME
    if not record_path.is_file():
        raise InputError(f"{output_directory} holds no sort record ({RECORD_NAME}), so there is nothing to undo.")
    with lock_file(record_path):
        photos = load_sort_record(output_directory)
        if collection and photos:
            _replace_roots([member for photo in photos for member in photo.members], collection.resolve())
        directories = list_directories(photos)
        locate_files(output_directory, photos)
        directories |= list_directories(photos)
        transfers = [member for photo in photos for member in photo.members]
        redundant = _find_redundant(transfers)
        # A deleted collection is created again, but only at an absolute path that it is known to have had.
        lost_roots = {
            root
            for root in {transfer.root for transfer in transfers}
            if not (root.path.is_dir() or collection or (root.is_verified and root.path.parent.is_dir()))
        }
        returning = {
            transfer
            for transfer in transfers
            if transfer.mode == "move" and transfer.location and transfer not in redundant
            if transfer.root not in lost_roots and not transfer.location.is_symlink()
        }
        problems = defaultdict[str, list[Path]](list)
        if renamed := _resolve_name_conflicts(photos, returning):
            problems["Moved back under another name, since the original name is in use"] = renamed
        if renamed or collection:
            save_sort_record(output_directory, photos)

        undone = set()
        remaining = set()
        for transfer in transfers:
            location = transfer.location
            try:
                if location is None:
                    if transfer.mode == "move" and transfer not in redundant:
                        problems[f"Not found in {output_directory} or in the collection"].append(transfer.target)
                        remaining.add(transfer)
                elif transfer.is_modified:
                    problems["Kept, since edited or created after the sort"].append(location)
                elif transfer in redundant or location.is_symlink():
                    location.unlink()
                    undone.add(transfer)
                elif transfer in returning:
                    transfer.source.parent.mkdir(parents=True, exist_ok=True)
                    move_file(location, transfer.source, transfer.source.with_name(PARTIAL_NAME))
                    undone.add(transfer)
                elif transfer.root.path.is_dir():
                    problems["Kept, since the original has changed or is missing"].append(location)
                    remaining.add(transfer)
                else:
                    problems[f"Kept, since {transfer.root.path} is missing (give its path with --to)"].append(location)
                    remaining.add(transfer)
            except OSError as error:
                problems[f"Cannot be undone ({error.strerror or error})"].append(transfer.target)
                remaining.add(transfer)

        remove_empty_directories(output_directory, directories)
        if not remove_sort_metadata(output_directory):
            problems["Kept, since edited or created after the sort"].append(output_directory / METADATA_NAME)
        messages = [f"{cause}: {format_list(paths, 5)}" for cause, paths in problems.items()]
        photo_count = len(undone.intersection(photos))
        if remaining:
            # A duplicate that is back stays listed, or the next undo would take it for the remaining file.
            hashes = {transfer.sha256 for transfer in remaining}
            for photo in photos:
                photo.sidecars = [sidecar for sidecar in photo.sidecars if sidecar.sha256 in hashes]
            save_sort_record(output_directory, (photo for photo in photos if photo.sha256 in hashes or photo.sidecars))
            messages.append(f"{record_path} still lists {format_count(len(remaining), 'file')}, for another undo.")
        else:
            record_path.unlink()
    return UndoResult(photo_count, sorted({transfer.root.path for transfer in returning & undone}), messages)
