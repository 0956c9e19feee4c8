"""Locations of packaged assets and cache entries."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import platformdirs

PathLike = str | os.PathLike[str]

ASSETS_DIRECTORY = Path(__file__).parents[1] / "assets"


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of `KSHOT_CACHE_DIR`, or of the user's cache directory.

    `KSHOT_EMBEDDINGS_CACHE_DIR` relocates the cached embeddings alone, so that the tasks of a job still share weights.
    """
    if name == "embeddings" and (directory := os.environ.get("KSHOT_EMBEDDINGS_CACHE_DIR")):
        return Path(directory)
    return Path(os.environ.get("KSHOT_CACHE_DIR") or platformdirs.user_cache_dir("kshot_jax")) / name


def has_content(path: PathLike) -> bool:
    """Return True if `path` is a nonempty file."""
    return os.path.isfile(path) and os.path.getsize(path) > 0


def compute_hash(*parts: object) -> str:
    """Return 24 hexadecimal digits of the SHA-256 of NumPy arrays and JSON values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(json.dumps(part, sort_keys=True).encode())
    return digest.hexdigest()[:24]
