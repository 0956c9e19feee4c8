"""The page's whole state, as one immutable value. Only the worker creates snapshots; any thread may read one."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kshot_jax.collection.audit import DEFAULT_MAX_ERROR_RATE
from kshot_jax.collection.graph import CollectionGraph
from kshot_jax.collection.posterior import CollectionPosterior
from kshot_jax.data.regions import FileItem
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.formats.pending_labels import ModelDelta
from kshot_jax.web.audit import AuditState
from kshot_jax.web.responses import AccuracyPoint


@dataclass(frozen=True, eq=False)
class Collection:
    """The embedded photos, with one row for each distinct content hash, sorted by hash as in the commands."""

    hash_by_path: Mapping[FileItem, str] = field(default_factory=dict)
    features: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))  # [n, d]
    graph: CollectionGraph | None = None  # None without rows
    approximate_hashes: frozenset[str] = frozenset()  # of the rows whose costly features are only estimated so far

    @functools.cached_property
    def hashes(self) -> list[str]:
        return sorted(set(self.hash_by_path.values()))

    @functools.cached_property
    def row_by_hash(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.hashes)}

    @functools.cached_property
    def path_by_hash(self) -> dict[str, FileItem]:
        return {key: path for path, key in reversed(list(self.hash_by_path.items()))}

    def find_rows(self, hashes: Iterable[str]) -> np.ndarray:
        """Return the rows of those `hashes` that are in the collection."""
        return np.array([self.row_by_hash[key] for key in hashes if key in self.row_by_hash], int)


class ScanProgress(NamedTuple):
    file_count: int
    read_count: int = 0
    unreadable: Mapping[FileItem, str] = {}  # with the cause
    is_complete: bool = False  # True if the snapshot's collection holds every readable file


class Analysis(NamedTuple):
    """Results that take too long to compute after every label, so they may lag behind the snapshot."""

    fit_version: int = -1  # of the snapshot that was analyzed
    suspects: Mapping[tuple[str, str], str] = {}  # from (hash, label) to the likelier class
    duplicate_classes: tuple[tuple[str, str], ...] = ()
    unknown_groups: tuple[tuple[str, ...], ...] = ()  # hashes, the most typical first


class Review(NamedTuple):
    """What the page remembers between runs apart from the model. Losing it loses no label."""

    skipped: frozenset[str] = frozenset()  # hashes
    kept: frozenset[tuple[str, str]] = frozenset()  # (hash, label) of suspect labels that the person confirmed
    accuracy_history: tuple[AccuracyPoint, ...] = ()  # by increasing label count
    max_error_rate: float = DEFAULT_MAX_ERROR_RATE


class UndoRecord(NamedTuple):
    """How to revert one edit, and what must still hold for that to be safe."""

    description: str
    model_delta: ModelDelta | None
    labels: Mapping[str, str | None]  # the labels that the edit set
    removed_classes: frozenset[str]
    added_skips: frozenset[str]
    removed_skips: frozenset[str]
    added_kept: frozenset[tuple[str, str]]
    audit_classes: Mapping[tuple[int, int], str]  # from (audit version, class index) to the name before the edit


@dataclass(frozen=True, eq=False)
class Snapshot:
    version: int
    model: PhotoModel  # with any number of classes
    progress: ScanProgress
    collection: Collection = field(default_factory=Collection)
    fit_version: int = 0  # the version at which the labels, the classes or the collection last changed
    posterior: CollectionPosterior | None = None  # None without rows
    accuracy: AccuracyPoint | None = None  # of the whole collection; None without rows or classes
    analysis: Analysis = field(default_factory=Analysis)
    audit: AuditState | None = None
    review: Review = field(default_factory=Review)
    passed: frozenset[str] = frozenset()  # hashes of suggestions that the person replaced with other photos
    class_versions: Mapping[str, int] = field(default_factory=dict)  # when each class's labels last changed
    undo_stacks: Mapping[str, tuple[UndoRecord, ...]] = field(default_factory=dict)  # by client ID
    errors: Mapping[str, str] = field(default_factory=dict)  # of background jobs, by the job's failure message

    @functools.cached_property
    def labels(self) -> dict[str, str]:
        """The label of each of the model's photos, by hash."""
        return get_labels(self.model)


def get_labels(model: PhotoModel) -> dict[str, str]:
    return {example.sha256: example.label for example in model.examples}


def diff_labels(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    """Return the new label, or None, of each photo whose label differs."""
    return {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}
