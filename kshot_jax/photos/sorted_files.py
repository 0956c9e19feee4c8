"""Finds the recorded files of a sort by their content, after a person has moved, renamed or edited them."""

import functools
import hashlib
import itertools
import os
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from kshot_jax.io.formats.sort_record import RECORD_NAME, Transfer
from kshot_jax.photos.sidecars import find_sidecars, get_name_ending

PARTIAL_NAME = ".kshot-sort.partial"  # a copy that is being written


def compute_file_hash(path: Path) -> str | None:
    """Return the SHA-256 of the file's content, or None if it is no readable regular file."""
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def _identify_file(path: Path) -> str | None:
    """Return the destination of a symbolic link, or the hash of any other file."""
    return os.readlink(path) if os.path.islink(path) else compute_file_hash(path)


def has_intact_source(transfer: Transfer) -> bool:
    """Return True if `transfer.source` has the recorded content, and is not merely another path to its location."""
    if compute_file_hash(transfer.source) != transfer.sha256:
        return False
    location = transfer.location
    if location is None or location.is_symlink() or not transfer.source.samefile(location):
        return True
    return location.stat().st_nlink > 1 and transfer.source.resolve() != location


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files below `directory` in sorted order, without following links or entering another sort's output."""
    for parent, directory_names, file_names in directory.walk():
        directory_names[:] = sorted(name for name in directory_names if not os.path.exists(parent / name / RECORD_NAME))
        yield from (parent / name for name in sorted(file_names) if name != PARTIAL_NAME)


def match_by_keys[T, U](
    keys: Mapping[T, Sequence[Hashable]], candidate_keys: Mapping[U, Sequence[Hashable]]
) -> dict[T, U]:
    """Pair each item with a different candidate that shares a key. All first keys are tried before any second key."""
    queues = defaultdict[Hashable, deque[U]](deque)
    for candidate, own_keys in candidate_keys.items():
        for key in own_keys:
            queues[key].append(candidate)
    matches: dict[T, U] = {}
    claimed = set()
    for round_keys in itertools.zip_longest(*keys.values()):
        for item, key in zip(keys, round_keys, strict=True):
            while item not in matches and queues[key]:
                candidate = queues[key].popleft()
                if candidate not in claimed:
                    matches[item] = candidate
                    claimed.add(candidate)
    return matches


def match_by_content(
    transfers: Collection[Transfer], paths: Iterable[Path], identify: Callable[[Path], str | None] = _identify_file
) -> dict[Transfer, Path]:
    """Pair each transfer with one of `paths` that has its content or is its link, preferably under its own name."""
    if not transfers:
        return {}
    sizes = {transfer.size for transfer in transfers}
    candidates = (path for path in paths if None in sizes or path.is_symlink() or path.stat().st_size in sizes)
    contents = {path: identify(path) for path in candidates}
    keys = {t: [(t.sha256, (t.location or t.target).name), t.sha256, *t.link_texts] for t in transfers}
    return match_by_keys(keys, {path: [(content, path.name), content] for path, content in contents.items() if content})


def _match_edited(
    transfers: Sequence[Transfer], unclaimed: Iterable[Path], moved: Collection[Transfer]
) -> dict[Transfer, Path]:
    """Match files whose content changed: by their recorded path or, if its directory is gone, by a unique name."""
    by_name = defaultdict(set)
    for path in unclaimed:
        by_name[path.name].add(path)
    matches = {}
    for is_name_sufficient in (False, True):
        for transfer in transfers:
            namesakes = by_name[transfer.target.name]
            paths = [transfer.target, transfer.location]
            if is_name_sufficient and len(namesakes) == 1 and not transfer.target.parent.exists():
                paths = list(namesakes)
            match = next((path for path in paths if path and path in by_name[path.name]), None)
            if match is None or transfer in matches:
                continue
            # A move that has happened left a regular file. One that has not can only have left an earlier sort's link.
            if transfer.mode != "move" or match.is_symlink() != (transfer in moved):
                matches[transfer] = match
                by_name[match.name].remove(match)
    return matches


def _adopt_sidecars(photos: Sequence[Transfer], known_paths: Collection[Path]) -> None:
    """Add the sidecars that appeared beside sorted photos, so that they follow those photos from now on."""
    located = {photo.location: photo for photo in photos if photo.location}
    for location, paths in find_sidecars(located).items():
        photo = located[location]
        for path in paths:
            if path not in known_paths and not path.is_symlink():
                source = photo.source.with_name(photo.source.stem + get_name_ending(path, location))
                photo.sidecars = [other for other in photo.sidecars if other.location or other.source != source]
                photo.sidecars.append(Transfer(source, path, "", photo.mode, photo.root, location=path))
                _mark_edited(photo.sidecars[-1])


def _mark_edited(transfer: Transfer) -> None:
    """Record that the target differs from the recorded content. A moved file is the original, so it gets a new hash."""
    if transfer.mode == "move":
        transfer.sha256 = compute_file_hash(transfer.target) or transfer.sha256
        transfer.size = transfer.target.stat().st_size
    else:
        transfer.is_modified = True


def locate_files(directory: Path, photos: Sequence[Transfer]) -> None:
    """Set each transfer's `location` in `directory` (None if absent), and pin the files that a person has moved."""
    transfers = [member for photo in photos for member in photo.members]
    sources = {transfer.source for transfer in transfers}
    identify = functools.cache(_identify_file)
    list_files = functools.cache(lambda: [path for path in walk_files(directory) if path not in sources])
    locations: dict[Transfer, Path] = {}
    claimed: set[Path] = set()

    def walk_unclaimed() -> Iterator[Path]:
        yield from (path for path in list_files() if path not in claimed)

    # Among identical files, those that have left their source are matched first, so that none of them counts as lost.
    moved = {t: None for t in transfers if t.mode == "move" and compute_file_hash(t.source) != t.sha256}
    for group in (list(moved), [transfer for transfer in transfers if transfer not in moved]):
        for transfer in group:
            for path in (transfer.target, transfer.location):
                if path and path not in claimed and identify(path) in (transfer.sha256, *transfer.link_texts):
                    locations[transfer] = path
                    claimed.add(path)
                    break
        locations |= match_by_content([t for t in group if t not in locations], walk_unclaimed(), identify)
        claimed.update(locations.values())
    missing = [transfer for transfer in transfers if transfer not in locations]
    edited = _match_edited(missing, walk_unclaimed(), moved) if missing else {}
    locations |= edited

    for photo in photos:
        for member in photo.members:
            location = locations.get(member)
            if location is None or photo not in locations:
                member.is_pinned = False
            elif member is photo or member.location is None:  # An interrupted run may have separated a sidecar.
                member.is_pinned |= location.parent not in (
                    member.target.parent,
                    (member.location or member.target).parent,
                )
            member.location = location
            member.target = location or member.target
            member.link_texts = (os.readlink(location),) if location and location.is_symlink() else ()
            if member in edited and not member.link_texts:
                _mark_edited(member)
    _adopt_sidecars(photos, sources.union(locations.values()))
