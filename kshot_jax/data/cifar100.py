"""CIFAR-100 (Krizhevsky 2009) from its official binary archive."""

import os
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pooch

from kshot_jax.data.cifar100_classes import CLASS_NAMES
from kshot_jax.data.dataset import Dataset
from kshot_jax.errors import InputError
from kshot_jax.io.paths import get_cache_directory

ARCHIVE = "cifar-100-binary.tar.gz"
URL = f"https://www.cs.toronto.edu/~kriz/{ARCHIVE}"
SHA256 = "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
_RECORD_BYTES = 2 + 3 * 32 * 32
_IMAGES_PER_CLASS = {"train.bin": 500, "test.bin": 100}


def get_data_directory() -> Path:
    """Return `KSHOT_DATA_DIR`, or the default directory for downloads."""
    return Path(os.environ.get("KSHOT_DATA_DIR") or get_cache_directory("data")).expanduser()


def fetch_archive(url: str = URL, sha256: str = SHA256) -> Path:
    """Return the archive's path in the data directory, downloading it if it is missing."""
    path = get_data_directory() / ARCHIVE
    if not path.exists():
        try:
            pooch.retrieve(url, f"sha256:{sha256}", ARCHIVE, path.parent, progressbar=True)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if "hash" in str(error) else type(error).__name__
            raise InputError(
                f"Could not download CIFAR-100 ({cause}). Get {url} (169 MB) and put it at {path}, "
                "or set KSHOT_DATA_DIR to the directory that holds it."
            ) from error
    return path


def read_archive(path: Path) -> Dataset:
    """Read the archive. Its structure is validated instead of its checksum, so a repacked copy is accepted."""
    records = {}
    try:
        with tarfile.open(path, "r:*") as archive:
            for member in archive:
                name = Path(member.name).name
                if name in _IMAGES_PER_CLASS and (file := archive.extractfile(member)):
                    if member.size != len(CLASS_NAMES) * _IMAGES_PER_CLASS[name] * _RECORD_BYTES:
                        raise ValueError(f"{name} has the wrong size")
                    records[name] = np.frombuffer(file.read(), np.uint8).reshape(-1, _RECORD_BYTES)
            # gzip verifies its checksum only at the very end of the stream.
            while archive.fileobj.read(2**20):
                pass
        for name, per_class in _IMAGES_PER_CLASS.items():
            if name not in records:
                raise ValueError(f"it holds no {name}; the 'binary version' is needed, not the Python one")
            if not np.array_equal(np.bincount(records[name][:, 1]), np.full(len(CLASS_NAMES), per_class)):
                raise ValueError(f"{name} does not hold {per_class} images of each class")
    except (tarfile.TarError, OSError, EOFError, ValueError, zlib.error) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} is not the CIFAR-100 binary archive ({cause}). Replace it with {URL}.") from error
    rows = np.concatenate([records["train.bin"], records["test.bin"]])
    pixels = np.ascontiguousarray(rows[:, 2:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    is_test = np.arange(len(rows)) >= len(records["train.bin"])
    return Dataset(pixels, rows[:, 1].astype(np.int64), is_test, CLASS_NAMES, "CIFAR-100")


def load_cifar100() -> Dataset:
    """Return all 60,000 images, downloading them if necessary."""
    return read_archive(fetch_archive())
