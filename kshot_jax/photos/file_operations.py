"""Copies, links or moves photos and their sidecars into subdirectories. No file is overwritten.

The record is written before any file is touched, and every step is idempotent, so a killed run can be repeated or
undone. A file is deleted only after another with the same hash has been read.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kshot_jax.errors import InputError
from kshot_jax.io.atomic import lock_file
from kshot_jax.io.formats.sort_record import (
    RECORD_NAME,
    SourceRoot,
    Transfer,
    TransferMode,
    load_sort_record,
    save_sort_record,
)
from kshot_jax.photos.sidecars import NameAllocator, find_sidecars, get_name_ending
from kshot_jax.photos.sorted_files import (
    PARTIAL_NAME,
    compute_file_hash,
    has_intact_source,
    locate_files,
    match_by_keys,
)
from kshot_jax.progress import create_progress_bar


class TransferRequest(NamedTuple):
    """A photo and the subdirectory that it belongs in."""

    path: Path  # with resolved parents: in the collection, or in the output directory if an earlier run moved it
    sha256: str
    subdirectory: Path
    root: Path  # the directory of its collection


class TransferResult(NamedTuple):
    """The outcome of each request, by its path."""

    targets: dict[Path, Path]
    failures: dict[Path, str]  # with the cause


def _rename_file(source: Path, target: Path) -> None:
    """Rename `source`, unless `target` exists."""
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, f"another file is named {target}")
    source.rename(target)


def _copy_file(source: Path, target: Path, partial: Path, is_durable: bool = False) -> None:
    """Copy `source` to `partial`, which is on the file system of `target`, and rename it once it is complete."""
    partial.unlink(missing_ok=True)
    try:
        shutil.copyfile(source, partial)
        if is_durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # Memory cards and network shares may refuse timestamps and permissions.
            shutil.copystat(source, partial)
        _rename_file(partial, target)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def move_file(source: Path, target: Path, partial: Path) -> None:
    """Rename `source`, or copy and then delete it if `target` is on another file system."""
    try:
        _rename_file(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy_file(source, target, partial, is_durable=True)
        source.unlink()


def _execute_transfer(transfer: Transfer, partial: Path) -> None:
    """Bring one file to its target, in its mode, from whatever state an earlier run left."""
    target = transfer.target
    if transfer.location != target:
        target.parent.mkdir(parents=True, exist_ok=True)
    if transfer.location:
        if transfer.location != target:
            _rename_file(transfer.location, target)
            transfer.location = target
        if target.is_symlink():
            if transfer.mode == "link" and target.readlink() == transfer.source:
                return
        elif transfer.mode == "copy" or transfer.is_modified or not has_intact_source(transfer):
            return
        elif transfer.mode == "move":
            return transfer.source.unlink()
        target.unlink()
        transfer.location = None
    if transfer.mode == "link":
        target.symlink_to(transfer.source)
    elif transfer.mode == "move":
        move_file(transfer.source, target, partial)
    else:
        _copy_file(transfer.source, target, partial)
    transfer.location = target


def list_directories(photos: Iterable[Transfer]) -> set[Path]:
    """Return the directories that hold these files, or are meant to."""
    members = (member for photo in photos for member in photo.members)
    return {path.parent for member in members for path in (member.target, member.location) if path}


def remove_empty_directories(output_directory: Path, directories: Iterable[Path]) -> None:
    """Remove those of `directories`, and of their parents below `output_directory`, that are empty."""
    (output_directory / PARTIAL_NAME).unlink(missing_ok=True)
    for directory in directories:
        with contextlib.suppress(OSError):
            while directory != output_directory:
                (directory / PARTIAL_NAME).unlink(missing_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    directory.rmdir()
                directory = directory.parent


def _match_requests(requests: Sequence[TransferRequest], photos: Sequence[Transfer]) -> dict[Path, Transfer]:
    """Return the recorded transfer of each request's photo: by its source, by its location, or by content alone."""
    by_source = {(photo.source, photo.sha256): photo for photo in photos}
    by_location = {photo.location: photo for photo in photos}
    in_collection = [request for request in requests if request.path not in by_location]
    matches = {r.path: by_source[r.path, r.sha256] for r in in_collection if (r.path, r.sha256) in by_source}
    # The rest may belong to a collection that was renamed, reorganised or copied.
    matched = set(matches.values())
    recorded_keys = {}
    for photo in (photo for photo in photos if photo not in matched):
        keys: list[Hashable] = []
        if not photo.root.path.is_dir():
            keys.append((photo.sha256, photo.source.relative_to(photo.root.path)))
        if not (photo.mode == "move" and photo.location):  # Otherwise an identical file is a second photo.
            keys.append((photo.sha256, photo.source.name))
            if not os.path.lexists(photo.source):
                keys.append(photo.sha256)
        recorded_keys[photo] = keys
    request_keys = {
        path: [(sha256, path.relative_to(root)), (sha256, path.name), sha256]
        for path, sha256, _, root in (in_collection if recorded_keys else ())
        if path not in matches
    }
    matches |= match_by_keys(request_keys, recorded_keys)
    return matches | {request.path: by_location[request.path] for request in requests if request.path in by_location}


def _update_source(
    photo: Transfer, request: TransferRequest, sidecar_paths: Sequence[Path], mode: TransferMode
) -> None:
    """Point `photo` and its sidecars at the files in the collection, and add the sidecars that are new there."""
    recorded = {get_name_ending(sidecar.source, photo.source): sidecar for sidecar in photo.sidecars}
    root = SourceRoot(request.root)
    photo.source = request.path
    photo.mode = mode
    photo.root = root
    with contextlib.suppress(OSError):  # The transfer itself reports a missing file.
        photo.size = request.path.stat().st_size
    for ending, sidecar in recorded.items():
        sidecar.source = request.path.with_name(request.path.stem + ending)
        sidecar.root = root
    for path in sidecar_paths:
        if mode == "move" and path.is_symlink():
            continue
        sidecar = recorded.get(get_name_ending(path, request.path)) or Transfer(path, path, "", mode, root)
        sha256 = compute_file_hash(path) or ""
        if sidecar.location and sha256 != sidecar.sha256 and sidecar.mode != "move" and not sidecar.is_modified:
            sidecar.location.unlink()  # An unedited copy of an older version.
            sidecar.location = None
        if sidecar.location is None or (sha256 == sidecar.sha256 and not sidecar.is_modified):
            sidecar.sha256 = sha256
            sidecar.size = path.stat().st_size
            sidecar.mode = mode
        if sidecar not in photo.sidecars:
            photo.sidecars.append(sidecar)


def _assign_targets(directories: dict[Transfer, Path], photos: Sequence[Transfer]) -> None:
    """Give each unpinned photo of `directories` a target in its directory, and each sidecar one beside its photo."""
    origins = {member.location: photo.source.parent for photo in photos for member in photo.members if member.location}
    allocator = NameAllocator(origins)
    target_directories = set(directories.values())
    for photo in photos:  # A source inside the output directory stays free for the undo.
        if photo.source.parent in target_directories:
            allocator.reserve_path(photo.source, photo.source.parent)
    relocated = []
    for photo, directory in directories.items():
        if photo.location is None or not (photo.is_pinned or photo.location.parent == directory):
            relocated.append(photo)
            continue
        for sidecar in photo.sidecars:
            target = photo.target.with_name(photo.target.stem + get_name_ending(sidecar.source, photo.source))
            if sidecar.location is None or not (sidecar.is_pinned or os.path.lexists(target)):
                sidecar.target = target
                allocator.reserve_path(target, photo.source.parent)
    for photo in relocated:
        members = [member for member in photo.members if not member.is_pinned]
        endings = [get_name_ending(member.source, photo.source) for member in members]
        own_paths = [member.location for member in members if member.location]
        paths = allocator.allocate_paths(directories[photo], photo.source.stem, endings, photo.source.parent, own_paths)
        for member, path in zip(members, paths, strict=True):
            member.target = path


def transfer_files(output_directory: Path, requests: Iterable[TransferRequest], mode: TransferMode) -> TransferResult:
    """Put each photo, with its sidecars, into its subdirectory of `output_directory`.

    A photo that an earlier run put elsewhere is relocated, unless a person has moved it since.
    """
    output_directory = output_directory.resolve()
    requests = list({request.path: request for request in requests}.values())
    for subdirectory in {output_directory / request.subdirectory for request in requests}:
        if subdirectory.resolve() != subdirectory:
            raise InputError(f"{subdirectory} is a symbolic link; sort into another directory.")
    with lock_file(output_directory / RECORD_NAME):
        photos = load_sort_record(output_directory)
        old_directories = list_directories(photos)
        locate_files(output_directory, photos)
        old_directories |= list_directories(photos)
        photos = [photo for photo in photos if not photo.is_modified]  # An edited copy now belongs to the person.
        matches = _match_requests(requests, photos)
        sidecar_paths = find_sidecars(request.path for request in requests)
        targets = {}
        directories: dict[Transfer, Path] = {}
        for request in requests:
            path = request.path
            directory = output_directory / request.subdirectory
            if path not in matches and path.parent == directory:
                targets[path] = path
                continue
            if path not in matches:
                matches[path] = Transfer(path, path, request.sha256, mode, SourceRoot(request.root))
                photos.append(matches[path])
            if matches[path].location != path:
                _update_source(matches[path], request, sidecar_paths.get(path, ()), mode)
            directories.setdefault(matches[path], directory)
        _assign_targets(directories, photos)
        save_sort_record(output_directory, photos)

        errors = {}
        with create_progress_bar("Sorting", len(directories), "photo") as progress_bar:
            for photo in directories:
                try:
                    # The photo goes last, so that an interrupted move never leaves sidecars without it.
                    for member in (*(s for s in photo.sidecars if s.location or s.source.exists()), photo):
                        _execute_transfer(member, output_directory / PARTIAL_NAME)
                except OSError as error:
                    cause = error.strerror or str(error)
                    errors[photo] = cause if member is photo else f"{member.source.name}: {cause}"
                progress_bar.update()
        if old_directories:
            save_sort_record(output_directory, photos)
        remove_empty_directories(output_directory, old_directories)
    failures = {path: errors[photo] for path, photo in matches.items() if photo in errors}
    targets |= {path: photo.target for path, photo in matches.items() if path not in failures}
    return TransferResult(targets, failures)
