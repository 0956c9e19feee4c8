"""The content hashes of embeddings that have no photo. A row is hashed only when its hash is needed."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kshot_jax.cpu import count_usable_cores
from kshot_jax.photos.collection_index import LazySequence

_CHUNK_ROWS = 4096
_PREFIX_LENGTH = 16  # features, which fill one cache line


def compute_row_hashes(features: np.ndarray) -> list[str]:
    """Return the SHA-256 of each row as float32."""
    return [hashlib.sha256(row).hexdigest() for row in np.ascontiguousarray(features, "<f4")]


def _get_prefixes(features: np.ndarray) -> np.ndarray:
    """Return the bytes of each row's first features."""
    prefixes = np.ascontiguousarray(features[:, :_PREFIX_LENGTH], np.float32)
    return prefixes.view(f"S{prefixes[0].nbytes}").ravel()


class RowHashes(LazySequence[str]):
    """The hashes of the rows of `features[n, d]`."""

    def __init__(self, features: np.ndarray) -> None:
        super().__init__(len(features), lambda row: compute_row_hashes(features[row : row + 1])[0])
        self._features = features

    def __iter__(self) -> Iterator[str]:
        chunks = (self._features[start : start + _CHUNK_ROWS] for start in range(0, len(self), _CHUNK_ROWS))
        with ThreadPoolExecutor(count_usable_cores()) as executor:
            for hashes in executor.map(compute_row_hashes, chunks):
                yield from hashes

    def find_candidates(self, queries: np.ndarray) -> list[int]:
        """Return a superset of the rows that equal one of `queries[k, d]`, by their first features alone."""
        if not len(queries):
            return []
        keys = np.sort(_get_prefixes(queries))
        prefixes = _get_prefixes(self._features)
        positions = keys.searchsorted(prefixes).clip(max=len(keys) - 1)
        is_match = keys[positions] == prefixes
        return np.flatnonzero(is_match).tolist()
