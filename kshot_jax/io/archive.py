"""The container of every stored file: arrays and a JSON header in one `.npz` archive."""

import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.errors import InputError
from kshot_jax.io.atomic import atomic_write
from kshot_jax.io.paths import PathLike

type Header = dict[str, Any]  # a parsed JSON object
type Arrays = dict[str, np.ndarray]

MAX_ARRAY_BYTES = 16 * 2**30
_HEADER_MEMBER = "header.json"


def save_arrays(
    path: PathLike, arrays: Mapping[str, ArrayLike], header: Mapping[str, object] | None = None, compress: bool = False
) -> None:
    """Write an `.npz` archive atomically, with `header` as its member `header.json`."""
    compression = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with atomic_write(path) as file, zipfile.ZipFile(file, "w", compression) as archive:
        if header is not None:
            with archive.open(_HEADER_MEMBER, "w") as member:
                member.write(json.dumps(header, indent=1).encode())
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.asarray(array), allow_pickle=False)


@contextmanager
def wrap_read_errors(path: PathLike) -> Iterator[None]:
    """Raise InputError if `path` is no file, or if the block cannot read it."""
    if not Path(path).is_file():
        raise InputError(f"{path} is a directory, not a file." if Path(path).is_dir() else f"There is no file {path}.")
    try:
        yield
    except (InputError, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # Corruption raises many exception types, from zipfile, zlib, json and NumPy.
        raise InputError(f"{path} is damaged or is not a file of this kind ({error}).") from error


@contextmanager
def open_archive(path: PathLike) -> Iterator[zipfile.ZipFile]:
    """Open an `.npz` archive. Errors in the block become InputError."""
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MAX_ARRAY_BYTES >> 30} GiB.")
        yield archive


def _read_header(archive: zipfile.ZipFile) -> Header:
    return dict(json.loads(archive.read(_HEADER_MEMBER))) if _HEADER_MEMBER in archive.namelist() else {}


def read_array_header(file: IO[bytes], file_size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, the Fortran-order flag and the dtype of an `.npy` stream, and leave it at its data."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    # NumPy would allocate the declared shape before reading any data.
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize != file_size - file.tell():
        raise ValueError(f"the size of {file.name} does not match its shape {list(shape)}")
    return shape, is_fortran, dtype


def check_not_pickled(dtype: np.dtype, name: str) -> None:
    """Raise InputError if the array `name` has an object dtype."""
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which are never loaded. Save it as numbers or text, with "
            ".astype(float) or .astype(str)."
        )


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        check_not_pickled(
            read_array_header(file, member.file_size)[2], f"'{member.filename[:-4]}' in {archive.filename}"
        )
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def load_header(path: PathLike) -> Header:
    """Read the header of an `.npz` archive, which is empty if the archive has none."""
    with open_archive(path) as archive:
        return _read_header(archive)


def load_arrays(path: PathLike) -> tuple[Arrays, Header]:
    """Read the arrays and the header of an `.npz` archive. Checksums are verified, and nothing is unpickled."""
    with open_archive(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        return {member.filename[:-4]: _read_array(archive, member) for member in members}, _read_header(archive)


@contextmanager
def wrap_parse_errors(path: PathLike) -> Iterator[None]:
    """Convert the exceptions that malformed contents of `path` cause to InputError."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}).") from error


def get_finite_array(arrays: Mapping[str, np.ndarray], name: str, *shape: int) -> np.ndarray:
    """Return `arrays[name]`, or raise ValueError unless it is a nonempty, finite float array of that `shape`."""
    array = arrays[name]
    if array.dtype.kind != "f" or array.shape != shape or not array.size or not np.isfinite(array).all():
        raise ValueError(f"'{name}' must be finite floats of shape {list(shape)}, got {array.dtype}{list(array.shape)}")
    return array
