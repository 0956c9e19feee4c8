"""Text files with a path on each line, as `find`, `dir /s /b` and PowerShell write them."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from kshot_jax.data.directories import find_images
from kshot_jax.data.directories import is_system_file as is_system_file
from kshot_jax.data.images import is_image
from kshot_jax.data.regions import FileItem, Region, split_fragment
from kshot_jax.data.tables.paths import resolve_paths
from kshot_jax.errors import InputError
from kshot_jax.io.paths import PathLike
from kshot_jax.progress import Notify, format_list

STANDARD_INPUT = Path("-")
LIST_EXTENSIONS = (".txt", ".lst", ".list")
MAX_BYTES = 2**30
_SAMPLE_SIZE = 1000
_UNDECODABLE = re.compile("[\udc80-\udcff]")
_QUOTED = re.compile(r"""(["'])(.*)\1,?""")


def _read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 or UTF-32. Other bytes are kept as a POSIX file name holds them."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"A list of paths must be at most {MAX_BYTES >> 30} GiB; {path} is larger.")
        text = content.decode(json.detect_encoding(content), "surrogateescape").replace("\ufeff", "")
        return os.fsdecode(text.encode(errors="surrogateescape"))  # File names are UTF-8 even under another locale.
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _clean_line(line: str) -> str:
    """Remove padding and quotes."""
    line = line.strip()
    return quoted[2] if (quoted := _QUOTED.fullmatch(line)) else line


def _choose_directory(lines: Sequence[str], path: Path) -> Path:
    """Return the directory from which more relative paths exist: that of the list `path`, or the working one."""
    sample = [line.replace("\\", "/") for line in lines[:: len(lines) // _SAMPLE_SIZE + 1]]
    beside, here = ([line for line in sample if os.path.exists(base / line)] for base in (path.parent, Path()))
    if beside == here and (line := next((x for x in here if not os.path.samefile(path.parent / x, x)), None)):
        raise InputError(
            f"{path} lists {line}, which is one file in {path.parent} and another in the working directory. Use "
            "absolute paths, or run the command in the directory of the list."
        )
    return Path() if len(here) > len(beside) else path.parent


def _resolve_lines(lines: Sequence[str], path: Path, images: Path | None) -> tuple[dict[str, Path], set[str]]:
    """Return the path of each of `lines`, and the lines whose path does not exist."""
    directory = images or _choose_directory(lines, path)
    paths = {line: directory / line for line in lines}
    missing = {line for line, file in paths.items() if not os.path.exists(file)}
    for line in list(missing):
        if os.path.exists(file := directory / os.path.expanduser(line.replace("\\", "/"))):
            paths[line] = file
            missing.remove(line)
    if missing:  # URLs and other computers' paths. An existing relative path shows that the others are not elsewhere.
        anchor = next((line for line in lines if line not in missing and not os.path.isabs(line)), "")
        found = resolve_paths([*missing, anchor], directory / path.name, images).found
        paths |= {line: found[line] for line in missing if line in found}
        missing -= found.keys()
    return paths, missing


def read_path_list(
    path: Path,
    notify: Notify,
    other_extensions: Sequence[str] = (),
    images: PathLike | None = None,
    allows_absent: bool = False,
) -> list[FileItem]:
    """Return each listed image or region once, even if it is missing, and each file with one of `other_extensions`.

    A directory stands for its images, unless something in it is listed too. `images` is the directory of the
    photos. Raise InputError if no line names an existing file or, with `allows_absent`, an image.
    """
    lines = [line for line in dict.fromkeys(map(_clean_line, re.split("[\r\n\0]", _read_text(path)))) if line]
    lines = [line for line in lines if not line.startswith("#") or os.path.exists(path.parent / line)]
    if not lines:
        raise InputError(f"{path} lists no path.")
    entries = list(map(split_fragment, lines))
    paths, missing = _resolve_lines([name for name, _ in entries], path, None if images is None else Path(images))
    if undecodable := [name for name in paths if name in missing and _UNDECODABLE.search(name)]:
        raise InputError(
            f"{path} is not UTF-8 or UTF-16, so {undecodable[0]} cannot be found. Save it as UTF-8; in cmd.exe, run "
            "`chcp 65001` before `dir`."
        )
    if len(missing) == len(paths) and not (allows_absent and all(map(is_image, paths.values()))):
        raise InputError(
            f"No line of {path} is the path of an existing file; the first is '{lines[0][:200]}'. Paths are absolute, "
            "or relative to the list or to the working directory."
        )
    parents = {Path(os.path.abspath(parent)) for parent in {file.parent for file in paths.values()}}
    ancestors = parents.union(*(parent.parents for parent in parents))
    files: list[FileItem] = []
    skipped = []
    distinct = {(os.path.abspath(paths[name]), box): paths[name] for name, box in entries}
    for (absolute_path, box), file in distinct.items():
        if box:
            files.append(Region(file, box))
        elif os.path.isdir(file):
            files += [] if Path(absolute_path) in ancestors else find_images(file, notify)
        elif is_system_file(file):
            continue
        elif file.suffix.lower() in other_extensions or is_image(file):
            files.append(file)
        elif absolute_path != os.path.abspath(path):  # The shell creates the list before `find` runs.
            skipped.append(file)
    if skipped:
        notify(f"Lines of {path} that are not images, left out: {format_list(skipped)}")
    return files
