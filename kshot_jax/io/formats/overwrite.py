"""The rule for outputs: a command replaces a file only if nothing that a person put in it would be lost."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Literal

from kshot_jax.errors import InputError
from kshot_jax.io.archive import load_header
from kshot_jax.io.atomic import clear_partial_files, is_read_only, lock_file, write_text
from kshot_jax.io.formats.container import MODEL_FORMAT, PRIOR_FORMAT
from kshot_jax.io.paths import compute_hash, get_cache_directory, has_content

# A stored format, or a predicate that an existing file has the structure of the command's own output.
type OutputKind = Literal["model", "prior"] | Callable[[Path], bool]

FORCE_ADVICE = "Choose another name, or give --force to replace it."
_FORMATS = {"model": MODEL_FORMAT, "prior": PRIOR_FORMAT}


def _get_checksum_path(path: Path) -> Path:
    return get_cache_directory("outputs") / compute_hash(os.fspath(path.resolve()))


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_replaceable(path: Path, kind: OutputKind) -> bool:
    """Return True if `path` is of `kind` and unedited.

    The checksum that `guard_overwrite` cached detects any edit. Without one, as for a file from another machine, only
    the predicate applies.
    """
    try:
        if not callable(kind):
            return load_header(path).get("format") == _FORMATS[kind]
        with suppress(OSError):
            if _get_checksum_path(path).read_text() != _compute_checksum(path):
                return False
        return kind(path)
    except InputError:
        return False


def check_output(path: Path, kind: OutputKind, force: bool = False) -> None:
    """Raise InputError unless an output of `kind` may be written to `path`."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is {'a directory' if path.is_dir() else 'not a regular file'}; -o needs a file name.")
    if force:
        return
    if is_read_only(path):
        raise InputError(f"{path} is read-only. {FORCE_ADVICE}")
    if has_content(path) and not _is_replaceable(path, kind):
        raise InputError(
            f"{path} exists and is another kind of file, or was edited since it was written. {FORCE_ADVICE}"
        )


@contextmanager
def guard_overwrite(path: Path, kind: OutputKind, force: bool = False) -> Iterator[None]:
    """Check `path`, let the block write it, and record its checksum. A model is locked for the whole block."""
    check_output(path, kind, force)
    with lock_file(path) if kind == "model" else nullcontext():
        clear_partial_files(path.resolve().parent)
        mode = path.stat().st_mode if force and is_read_only(path) else None
        try:
            if mode is not None:
                path.chmod(mode | 0o200)
            yield
        finally:
            if mode is not None:
                path.chmod(mode)
    if callable(kind):
        with suppress(InputError, OSError):  # The cache may be unwritable.
            write_text(_get_checksum_path(path), _compute_checksum(path))
