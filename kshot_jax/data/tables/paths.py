"""Resolution of a table's path cells to local files. URLs are never fetched.

A cell matches a file only if nothing contradicts it: each directory that both paths name must be the same, and no
different file may match equally well.
"""

import base64
import filecmp
import functools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote, unquote_plus

from kshot_jax.data.images import IMAGE_EXTENSIONS
from kshot_jax.data.splits import parse_split_name
from kshot_jax.data.tables.columns import is_image_path
from kshot_jax.errors import InputError
from kshot_jax.progress import format_list

type _Parts = tuple[str, ...]

_SPECIAL_SYNTAX = re.compile(r'^/|[:%"\\]|upload/')
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]+)://(?P<host>[^/]*)(?P<path>.*)", re.IGNORECASE)
_ABSOLUTE_PATH = re.compile(r"/|[a-z]:/", re.IGNORECASE)
# Label Studio's addresses of uploaded files, of local storage and of proxied cloud storage.
_UPLOAD = re.compile(r"(?:^|/data/|filepath=)upload/(?:\d+/)?([^/]+)$")
_LOCAL_STORAGE = re.compile(r"/data/local-files/?\?d=(.*)")
_PROXIED_STORAGE = re.compile(r"/tasks/\d+/(?:presign|resolve)/?\?fileuri=([\w=%-]+)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class ResolvedPaths(NamedTuple):
    """The result for each distinct cell."""

    found: dict[str, Path]
    problems: dict[str, str]  # the reason why a cell matches no file


class _Reference(NamedTuple):
    kind: Literal["relative", "absolute", "upload"]  # "absolute" includes URLs and other computers' paths
    readings: list[str]  # the path as written, then with escapes decoded; separated by "/"


def _normalize_name(name: str) -> str:
    """Return the key under which Windows and macOS would find `name`."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def _compute_name_keys(name: str) -> set[str]:
    """Return the normalized names by which a cell may refer to the file `name`: with and without its extension."""
    name = _normalize_name(name)
    stem, extension = os.path.splitext(name)
    if extension not in IMAGE_EXTENSIONS:
        return {name}
    return {name, stem, stem.lstrip("0") or "0" if stem.isdecimal() else stem}  # Spreadsheets drop leading zeros.


def _compute_upload_key(name: str) -> str:
    """Label Studio replaces the spaces in an uploaded file's name with underscores, and removes its punctuation."""
    return "upload:" + re.sub(r"[^-\w.]", "", _normalize_name(name).replace(" ", "_"))


def _parse_reference(cell: str) -> _Reference:
    if not _SPECIAL_SYNTAX.search(cell):
        return _Reference("relative", [cell])
    text = cell.strip('"').replace("\\", "/")
    if proxied := _PROXIED_STORAGE.search(text):
        with suppress(ValueError):
            text = base64.urlsafe_b64decode(unquote(proxied[1])).decode()
    if upload := _UPLOAD.search(text):
        name = unquote(upload[1])
        return _Reference("upload", [name, _UPLOAD_PREFIX.sub("", name)])
    is_absolute = _ABSOLUTE_PATH.match(text) is not None
    decoders: list[Callable[[str], str]] = [str, unquote]
    if local := _LOCAL_STORAGE.search(text):
        text = "/" + local[1]
        decoders.append(unquote_plus)
    elif url := _URL.match(text):
        text = url["path"].partition("?")[0] if url["scheme"].lower().startswith("http") else url["path"]
        decoders.append(unquote_plus)
    readings = list(dict.fromkeys(decode(text).replace("\\", "/") for decode in decoders))
    return _Reference("absolute" if is_absolute or len(decoders) > 2 else "relative", readings)


def _split_path(path: str) -> _Parts:
    """Return the normalized components of `path`, without its drive and dots."""
    parts = (_normalize_name(part) for part in path.split("/"))
    return tuple(part for part in parts if part not in ("", ".", "..", "~") and not part.endswith(":"))


def _list_entries(directory: Path) -> dict[str, list[str]]:
    entries = defaultdict(list)
    with suppress(OSError, ValueError):
        for name in os.listdir(directory):
            for key in _compute_name_keys(name):
                entries[key].append(name)
    return entries


def _follow_path(base: Path, path: str, list_entries: Callable[[Path], dict[str, list[str]]]) -> Path | None:
    """Return the file at `base / path`, ignoring case and a missing extension where that is unambiguous."""
    *directories, name = Path(os.path.expanduser(path) if path.startswith("~/") else path).parts or [""]
    for part, exists in [*((directory, os.path.isdir) for directory in directories), (name, os.path.isfile)]:
        if exists(base / part):
            base /= part
            continue
        matches = [entry for entry in list_entries(base).get(_normalize_name(part), []) if exists(base / entry)]
        if len(matches) != 1:
            return None
        base /= matches[0]
    return base


def _follow_references(base: Path, references: dict[str, _Reference]) -> dict[str, Path]:
    """Return the cells that name an existing file, relative to `base` or absolutely."""
    list_entries = functools.cache(_list_entries)
    found = {}
    for cell, reference in references.items():
        if os.path.isfile(literal_path := base / cell):
            found[cell] = literal_path
        elif reference.kind != "upload":
            paths = (_follow_path(base, reading, list_entries) for reading in reference.readings)
            if path := next(filter(None, paths), None):
                found[cell] = path
    return found


def _index_files(root: Path, should_enter: Callable[[_Parts], bool] = lambda parts: True) -> dict[str, list[_Parts]]:
    """Return the visible files below `root`, as paths relative to it, by each key of their names."""
    index = defaultdict(list)
    visited = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        parts = Path(directory).relative_to(root).parts
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith((".", "__MACOSX")) and should_enter((*parts, name))
        )
        for name in names:
            for key in (*_compute_name_keys(name), _compute_upload_key(name)):
                index[key].append((*parts, name))
    return index


class _Match(NamedTuple):
    unnamed: _Parts  # the leading directories of `parts` that the cell does not name
    parts: _Parts  # relative to the search root


def _match_reference(reference: _Reference, index: dict[str, list[_Parts]], root_name: str) -> list[_Match]:
    """Return the indexed files whose paths end like `reference`."""
    for reading in reference.readings:
        *directories, name = _split_path(reading) or [""]
        matches = []
        for parts in index.get(_compute_upload_key(name) if reference.kind == "upload" else name, []):
            # The root's own name counts only for a file directly in it, since the whole tree may have been renamed.
            local_directories = [_normalize_name(part) for part in parts[:-1]] or [root_name]
            if all(a == b for a, b in zip(reversed(directories), reversed(local_directories), strict=False)):
                matches.append(_Match(parts[: -len(directories) - 1], parts))
        if matches:
            return matches
    return []


def _search_directory(
    root: Path, references: dict[str, _Reference], index: dict[str, list[_Parts]]
) -> dict[str, list[_Match]]:
    root_name = _normalize_name(os.path.basename(os.path.abspath(root)))
    matches = {cell: _match_reference(reference, index, root_name) for cell, reference in references.items()}
    return {cell: candidates for cell, candidates in matches.items() if candidates}


def _search_siblings(parent: Path, references: dict[str, _Reference]) -> dict[str, list[_Match]]:
    """Search beside the table's directory: in directories that cells name, and two levels deep for bare URLs."""
    paths = {cell: _split_path(reference.readings[-1]) for cell, reference in references.items()}
    directory_names = {name for parts in paths.values() for name in parts[:-1]}
    bare_urls = {cell for cell, parts in paths.items() if len(parts) == 1 and references[cell].kind != "relative"}
    free_depth = 2 if bare_urls else 0
    index = _index_files(
        parent, lambda parts: len(parts) <= free_depth or _normalize_name(parts[-1]) in directory_names
    )
    matches = {
        cell: [match for match in candidates if cell in bare_urls or not match.unnamed]
        for cell, candidates in _search_directory(parent, references, index).items()
    }
    # A few equal names in a neighboring directory are more likely a coincidence.
    matches = {cell: candidates for cell, candidates in matches.items() if candidates}
    return matches if 2 * len(matches) > len(references) else {}


def _search_relocated(root: Path, references: dict[str, _Reference]) -> dict[str, list[_Match]]:
    """Search a directory that the user named, which replaces the paths' common directory or, failing that, all."""
    index = _index_files(root)
    paths = [_split_path(reading) for reference in references.values() for reading in reference.readings[-1:]]
    common_length = len(os.path.commonprefix([parts[:-1] for parts in paths]))

    def search_from(start: int) -> dict[str, list[_Match]]:
        shortened = {
            cell: reference._replace(readings=["/".join(_split_path(path)[start:]) for path in reference.readings])
            for cell, reference in references.items()
        }
        return _search_directory(root, shortened, index)

    return max(search_from(0), search_from(common_length), key=len) or search_from(-1)


def _remove_identical_copies(root: Path, matches: list[_Match]) -> list[_Match]:
    """Return the best match alone if all `matches` have the same content, as the copies from `kshot sort` do."""
    best, *others = sorted(matches, key=lambda match: (len(match.unnamed), match.parts))
    with suppress(OSError):
        if all(filecmp.cmp(root.joinpath(*best.parts), root.joinpath(*other.parts), shallow=False) for other in others):
            return [best]
    return matches


def _choose_directories(matches: dict[str, list[_Match]], table: Path) -> set[_Parts]:
    """Return the directories that the table describes, given that different files share names; empty if unknown."""
    counts = Counter(unnamed for candidates in matches.values() for unnamed in {match.unnamed for match in candidates})
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", table.stem).lower())
    table_split = next(filter(None, map(parse_split_name, words)), None)
    # As on Kaggle, `test.csv` describes `test/`, and any other table of ids without an extension describes `train/`.
    if table_split is None and not any(map(is_image_path, matches)):
        table_split = "train"
    named = {unnamed for unnamed in counts if table_split and table_split in map(parse_split_name, unnamed)}
    complete = {unnamed for unnamed, count in counts.items() if count == len(matches)}
    return named or (complete if len(complete) == 1 else set())


def _choose_files(root: Path, matches: dict[str, list[_Match]], table: Path) -> ResolvedPaths:
    distinct = {cell: _remove_identical_copies(root, candidates) for cell, candidates in matches.items()}
    if any(len(candidates) > 1 for candidates in distinct.values()) and (chosen := _choose_directories(matches, table)):
        distinct = {cell: [m for m in candidates if m.unnamed in chosen] for cell, candidates in matches.items()}
    resolved = ResolvedPaths({}, {})
    for cell, candidates in distinct.items():
        paths = [root.joinpath(*match.parts) for match in candidates]
        if len(paths) == 1:
            resolved.found[cell] = paths[0]
        elif paths:
            resolved.problems[cell] = f"{cell} matches {len(paths)} different files: {format_list(paths, 3)}"
    return resolved


def resolve_paths(cells: Iterable[str], table: Path, images: Path | None = None) -> ResolvedPaths:
    """Return the file that each of `cells` refers to, or the reason why there is none.

    Relative paths start from `images` if it is given, and otherwise from the table's directory or the working
    directory. If none exists there, they are searched for like URLs and other computers' paths: below that directory,
    and then beside it.
    """
    if images is not None and not images.is_dir():
        raise InputError(f"--images must be a directory, got {images}.")
    references = {cell: _parse_reference(cell) for cell in dict.fromkeys(cells) if cell}
    relative = {cell: reference for cell, reference in references.items() if reference.kind == "relative"}
    root = images or table.parent
    found = _follow_references(root, references)
    if images is None and found.keys().isdisjoint(relative):
        found |= _follow_references(Path(), relative)
    # A path is not searched for if it is known where it should be: its file was deleted or moved.
    has_relative_base = not found.keys().isdisjoint(relative)
    missing = {
        cell: reference
        for cell, reference in references.items()
        if cell not in found
        and not (reference.kind == "relative" and has_relative_base)
        and not (images is None and os.path.isabs(cell) and os.path.isdir(os.path.dirname(cell)))
    }
    search_root = root
    matches = {}
    if missing and images is not None and not found:
        matches = _search_relocated(root, missing)
    elif missing:
        matches = _search_directory(root, missing, _index_files(root))
        if not (found or matches):
            search_root = Path(os.path.abspath(root)).parent
            matches = _search_siblings(search_root, missing)
    searched = _choose_files(search_root, matches, table)
    found |= searched.found
    problems = {"": "it has a label but no path"}
    for cell in references.keys() - found.keys():
        default = (
            f"there is no file {root / cell}" if cell in relative else f"there is no file {cell} here or in {root}"
        )
        problems[cell] = searched.problems.get(cell, default)
    return ResolvedPaths(found, problems)
