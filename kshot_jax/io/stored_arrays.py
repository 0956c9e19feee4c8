"""Arrays in `.npy` and `.npz` files, read in chunks or mapped, so that a large one is never in memory twice."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from kshot_jax.io.archive import check_not_pickled, open_archive, read_array_header, wrap_read_errors

_CHUNK_BYTES = 2**23


class StoredArray(NamedTuple):
    """The location and header of an array that has not been read."""

    path: Path
    member: str | None  # the name in an `.npz` archive, without `.npy`
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype
    offset: int  # of the data, in the file or member

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"'{self.member}' in {self.path}"

    @contextmanager
    def _open_data(self) -> Iterator[IO[bytes]]:
        check_not_pickled(self.dtype, str(self))
        if self.member is None:
            with wrap_read_errors(self.path), self.path.open("rb") as file:
                file.seek(self.offset)
                yield file
        else:
            with open_archive(self.path) as archive, archive.open(f"{self.member}.npy") as member:
                member.read(self.offset)  # Seeking would turn off the verification of the checksum.
                yield member

    def read(self) -> np.ndarray:
        """Return the whole array, read-only."""
        with self._open_data() as file:
            return np.frombuffer(file.read(), self.dtype).reshape(self.shape, order="F" if self.is_fortran else "C")

    def map(self) -> np.ndarray:
        """Return a read-only memory map of an `.npy` file."""
        with wrap_read_errors(self.path):
            return np.asarray(np.load(self.path, mmap_mode="r"))

    def iterate_chunks(self) -> Iterator[np.ndarray]:
        """Yield consecutive groups of rows. An array in Fortran order is read whole, since its rows are scattered."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        row_count = max(1, _CHUNK_BYTES // row_bytes)
        starts = range(0, self.shape[0], row_count)
        if self.is_fortran:
            array = self.map() if self.member is None else self.read()
            yield from (array[start : start + row_count] for start in starts)
            return
        with self._open_data() as file:
            for _ in starts:
                yield np.frombuffer(file.read(row_count * row_bytes), self.dtype).reshape(-1, *self.shape[1:])


def inspect_array(path: Path) -> StoredArray:
    """Read the header of an `.npy` file."""
    with wrap_read_errors(path), path.open("rb") as file:
        return StoredArray(path, None, *read_array_header(file, path.stat().st_size), file.tell())


def inspect_archive(path: Path) -> dict[str, StoredArray]:
    """Read the header of each array in an `.npz` file."""
    arrays = {}
    with open_archive(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                name = member.filename.removesuffix(".npy")
                with archive.open(member) as file:
                    arrays[name] = StoredArray(path, name, *read_array_header(file, member.file_size), file.tell())
    return arrays
