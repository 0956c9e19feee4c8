"""Embeds a collection's files in the background, and follows later additions, changes and deletions.

Under the cascade, every photo first gets the cheap features. The costly ones follow: first for the photos on screen,
and then for those whose predictions are most doubtful, until no photo is approximate.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from kshot_jax.collection.graph import build_graph
from kshot_jax.data.regions import FileItem, get_path
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.photos.cascade import PhotoCascade
from kshot_jax.photos.collection_features import hash_images
from kshot_jax.web.snapshot import Collection, ScanProgress, Snapshot

type FileStamp = tuple[int, int, int] | None
type ScanUpdates = Iterator[tuple[ScanProgress, Collection | None]]

_MIN_CHUNK_SIZE = 16
_MAX_CHUNK_SIZE = 512
_CHUNK_SECONDS = 1.0
_REFINEMENT_CHUNK_SIZE = 8
# While embedding, at most this fraction of the time goes to rebuilding the graph and refitting the posterior.
_REBUILD_TIME_FRACTION = 0.1


def _get_file_stamp(item: FileItem) -> FileStamp:
    """Return a value that changes when the file does, or None for a broken link."""
    try:
        status = get_path(item).stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


class Scanner:
    """Only one thread may call `scan`. `stored_features` are those of embedding files, by content hash."""

    def __init__(
        self,
        list_files: Callable[[], list[FileItem]],
        cascade: PhotoCascade,
        stored_features: Mapping[str, np.ndarray],
    ) -> None:
        self.list_files = list_files
        self._cascade = cascade
        self._stored_features = stored_features
        self._stamps: dict[FileItem, FileStamp] = {}  # of the files that were read, when they were read
        self._hash_by_path: dict[FileItem, str] = {}
        self._unreadable: dict[FileItem, str] = {}
        self._is_current = False  # whether the last collection that was yielded holds every file that was read
        self._priority_hashes: Sequence[str] = ()
        self._attempted_hashes: set[str] = set()  # refined since the last rebuild, successfully or not
        self._next_rebuild_time = 0.0

    def prioritize_photos(self, hashes: Sequence[str]) -> None:
        """Refine these photos before any others. Any thread may call this."""
        self._priority_hashes = hashes

    def _list_stamps(self) -> dict[FileItem, FileStamp]:
        return {path: _get_file_stamp(path) for path in self.list_files()}

    def _build_collection(self, files: dict[FileItem, FileStamp], model: PhotoModel) -> Collection:
        hash_by_path = {path: self._hash_by_path[path] for path in files if path in self._hash_by_path}
        if not hash_by_path:
            return Collection()
        hashes = Collection(hash_by_path).hashes
        features = self._cascade.estimate_features(hashes, model)
        approximate_hashes = frozenset(itertools.compress(hashes, ~self._cascade.get_exact_mask(hashes)))
        return Collection(hash_by_path, features, build_graph(features), approximate_hashes)

    def _rebuild_collection(
        self, files: dict[FileItem, FileStamp], model: PhotoModel, is_complete: bool
    ) -> ScanUpdates:
        """Yield a new collection, and schedule the next by the time that building and publishing this one took."""
        start_time = time.monotonic()
        self._attempted_hashes.clear()
        yield self._get_progress(files, is_complete), self._build_collection(files, model)
        self._next_rebuild_time = start_time + (time.monotonic() - start_time) / _REBUILD_TIME_FRACTION

    def _get_progress(self, files: dict[FileItem, FileStamp], is_complete: bool) -> ScanProgress:
        return ScanProgress(len(files), len(self._stamps), dict(self._unreadable), is_complete)

    def _embed_chunk(self, stamps: dict[FileItem, FileStamp]) -> None:
        paths = list(stamps)
        if self._stored_features:
            pairs = zip(paths, hash_images(paths), strict=True)
            stored = {path: key for path, key in pairs if key in self._stored_features}
            hashes = list(stored.values())
            self._cascade.add_features(hashes, np.array([self._stored_features[key] for key in hashes]))
            self._hash_by_path.update(stored)
            paths = [path for path in paths if path not in stored]
        added = self._cascade.add_photos(paths)
        self._hash_by_path.update(zip(added.paths, added.hashes, strict=True))
        self._unreadable.update(added.unreadable)
        self._stamps.update(stamps)

    def _refine_chunk(self, refinable: frozenset[str], ranked_hashes: Iterator[str]) -> bool:
        """Refine some `refinable` photos: prioritized ones, and then `ranked_hashes`. Return False if none is left."""
        hashes = []
        for key in itertools.chain(self._priority_hashes, ranked_hashes):
            if key in refinable and key not in self._attempted_hashes:
                self._attempted_hashes.add(key)
                hashes.append(key)
                if len(hashes) == _REFINEMENT_CHUNK_SIZE:
                    break
        self._cascade.embed_exactly(hashes)
        return bool(hashes)

    def _update_files(self, files: dict[FileItem, FileStamp], get_snapshot: Callable[[], Snapshot]) -> ScanUpdates:
        self._is_current = False
        for path, _ in self._stamps.items() - files.items():
            del self._stamps[path]
            self._hash_by_path.pop(path, None)
            self._unreadable.pop(path, None)
        new_paths = [path for path in files if path not in self._stamps]
        # In a random order, the embedded part is a fair sample of the whole.
        queue = [new_paths[index] for index in np.random.default_rng(0).permutation(len(new_paths))]
        chunk_size = _MIN_CHUNK_SIZE
        while queue:
            if len(queue) < len(new_paths) and time.monotonic() >= self._next_rebuild_time:
                yield from self._rebuild_collection(files, get_snapshot().model, is_complete=False)
            else:
                yield self._get_progress(files, is_complete=False), None
            self._refine_chunk(get_snapshot().collection.approximate_hashes, iter(()))
            start_time = time.monotonic()
            self._embed_chunk({path: files[path] for path in queue[:chunk_size]})
            del queue[:chunk_size]
            is_fast = time.monotonic() - start_time < _CHUNK_SECONDS
            chunk_size = min(2 * chunk_size, _MAX_CHUNK_SIZE) if is_fast else _MIN_CHUNK_SIZE
        yield from self._rebuild_collection(files, get_snapshot().model, is_complete=True)
        self._is_current = True

    def _refine_photos(self, files: dict[FileItem, FileStamp], get_snapshot: Callable[[], Snapshot]) -> ScanUpdates:
        """Refine photos in rounds, each ranked by the latest labels, until none is left or a file has changed."""
        while (snapshot := get_snapshot()).collection.approximate_hashes and snapshot.posterior:
            pending = self._cascade.rank_pending(snapshot.collection.hashes, snapshot.posterior)
            if not pending:
                return
            # A photo that failed to be refined is no longer pending, and must not be retried in every round.
            refinable = frozenset(pending)
            ranked_hashes = iter(pending)
            self._is_current = False
            while self._refine_chunk(refinable, ranked_hashes) and time.monotonic() < self._next_rebuild_time:
                yield snapshot.progress, None
            yield from self._rebuild_collection(files, get_snapshot().model, is_complete=True)
            self._is_current = True
            if self._list_stamps() != files:
                return

    def scan(self, get_snapshot: Callable[[], Snapshot]) -> ScanUpdates:
        """Bring the collection up to date. Yield the progress after each chunk, at times with a new collection.

        The caller publishes each update before it takes the next, so that `get_snapshot` includes it.
        """
        files = self._list_stamps()
        if not self._is_current or files != self._stamps:
            yield from self._update_files(files, get_snapshot)
        yield from self._refine_photos(files, get_snapshot)
