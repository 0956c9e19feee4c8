"""A disk cache of vectors, keyed by the hash of an image file's content. An unusable cache costs only time."""

import contextlib
import itertools
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kshot_jax.io.paths import get_cache_directory

_MAX_QUERY_KEYS = 900  # SQLite limits the number of parameters.


class EmbeddingCache:
    def __init__(self, name: str, dtype: type[np.floating] = np.float32) -> None:
        self._path = get_cache_directory("embeddings") / f"{name}.sqlite"
        self._dtype = dtype

    @contextlib.contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(self._path, timeout=30)) as database, database:
                database.execute("PRAGMA synchronous = OFF")  # Each row has its own checksum.
                database.execute("CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, crc INTEGER, value BLOB)")
                yield database
        except sqlite3.DatabaseError as error:
            if not isinstance(error, sqlite3.OperationalError):  # The file is corrupt, not merely full or locked.
                self._path.unlink(missing_ok=True)
            raise

    def read_vectors(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the vectors of those `keys` that have a valid entry."""
        rows: list[tuple[str, int, object]] = []
        with contextlib.suppress(OSError, sqlite3.Error), self._open_database() as database:
            for batch in itertools.batched(keys, _MAX_QUERY_KEYS):  # noqa: B911
                placeholders = ",".join("?" * len(batch))
                rows += database.execute(f"SELECT key, crc, value FROM rows WHERE key IN ({placeholders})", batch)
        return {
            key: np.frombuffer(value, self._dtype)
            for key, crc, value in rows
            if isinstance(value, bytes) and zlib.crc32(value) == crc
        }

    def write_vectors(self, vectors: Mapping[str, np.ndarray]) -> None:
        values = {key: vector.astype(self._dtype).tobytes() for key, vector in vectors.items()}
        rows = [(key, zlib.crc32(value), value) for key, value in values.items()]
        with contextlib.suppress(OSError, sqlite3.Error), self._open_database() as database:
            database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", rows)
