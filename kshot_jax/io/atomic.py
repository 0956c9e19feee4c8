"""Atomic writes and file locks."""

import errno
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from kshot_jax.errors import InputError
from kshot_jax.io.paths import PathLike

# Network file systems without a lock service report these from flock.
_FLOCK_UNSUPPORTED = {errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}


def _try_flock(file: IO[bytes]) -> None:
    """Lock `file`, or raise OSError if another process has. Windows needs no lock: it cannot delete an open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def clear_partial_files(directory: Path) -> None:
    """Delete the temporary files of `atomic_write` that killed processes left in `directory`."""
    for partial_path in directory.glob("." + "[0-9a-f]" * 16 + ".partial"):
        with suppress(OSError):
            with partial_path.open("rb") as file:
                _try_flock(file)
            partial_path.unlink()


def is_read_only(path: Path) -> bool:
    """Return True if `path` is write-protected. The mode is checked too, because `os.access` always admits root."""
    return path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


@contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` once it is complete and flushed to disk."""
    target = Path(path).resolve()
    partial_path = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if is_read_only(target):
            raise InputError(f"Cannot write {path}: it is read-only.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("wb") as file:
            with suppress(OSError):  # Some network file systems have no locks.
                _try_flock(file)
            with suppress(OSError):  # The target may not exist, and some file systems have no modes.
                partial_path.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # Elsewhere the lock is held until the rename.
                file.close()
            partial_path.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


@contextmanager
def lock_file(path: PathLike) -> Iterator[None]:
    """Hold an exclusive, non-reentrant lock for a read-modify-write of `path`.

    The lock file is in the same directory, so that all users and machines share it.
    """
    from filelock import FileLock, SoftFileLock  # Imports asyncio, which read-only commands do not need.

    target = Path(path).resolve()
    prefix = target.with_name(f".{target.name[:50]}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(f"{prefix}.lock", mode=0o666).acquire()
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED:
                raise
            lock = SoftFileLock(f"{prefix}.softlock", mode=0o666).acquire()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    with lock:
        clear_partial_files(target.parent)
        yield


def write_text(path: PathLike, text: str) -> None:
    """Write `text` atomically as UTF-8."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))
