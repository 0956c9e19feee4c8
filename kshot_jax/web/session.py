"""Opens a labelling session: the worker, and the background jobs that submit their results to it."""

import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from kshot_jax.backbones.registry import Backbone
from kshot_jax.data.regions import FileItem, get_path, parse_item
from kshot_jax.data.tables.records import DEFAULT_TABLE_OPTIONS, TableOptions
from kshot_jax.errors import InputError
from kshot_jax.io.atomic import is_read_only
from kshot_jax.photos.backbone_identity import load_matching_backbone
from kshot_jax.photos.cascade import PhotoCascade
from kshot_jax.photos.collection import fit_photo_collection
from kshot_jax.photos.collection_backbone import load_collection_backbone
from kshot_jax.photos.collection_features import embed_collection
from kshot_jax.photos.collection_parser import Collection as ParsedCollection
from kshot_jax.photos.collection_parser import is_listing, parse_collection
from kshot_jax.photos.examples import apply_crop, report_unreadable
from kshot_jax.photos.label_noise import check_model
from kshot_jax.photos.model import create_empty_model
from kshot_jax.photos.model_store import embed_missing_views, read_backbone_identity
from kshot_jax.photos.sorting import find_unsorted_images
from kshot_jax.progress import Notify, format_count, format_list, log_message
from kshot_jax.web.label_store import LabelStore
from kshot_jax.web.scanner import Scanner
from kshot_jax.web.snapshot import Analysis, Collection, Snapshot
from kshot_jax.web.worker import Worker

# Seconds between the runs of each background job.
SCAN_INTERVAL = 2.0
RELOAD_INTERVAL = 0.5
ANALYSIS_INTERVAL = 0.25
SAVE_INTERVAL = 1.0
_MAX_RESCAN_TIME_FRACTION = 0.05


class Session(NamedTuple):
    worker: Worker
    scanner: Scanner
    sources: Sequence[Path]  # the collection's directories and files
    output_directory: Path

    @property
    def collection_name(self) -> str:
        return ", ".join(Path(os.path.abspath(source)).name for source in self.sources[:3])

    def format_exit_summary(self) -> str:
        store = self.worker.store
        model = self.worker.snapshot.model
        if len(model.classes) > 1:
            counts = f"{format_count(len(model.examples), 'label')} of {format_count(len(model.classes), 'class')}"
            return f"{store.model_path} holds {counts}."
        if store.pending_path.exists():
            return f"A model needs two classes, so the labels stay in {store.pending_path} until you run this again."
        return "Nothing was labelled."


def analyze_snapshot(snapshot: Snapshot) -> Analysis:
    """Find the suspect labels, the duplicate classes and the groups of unknown photos."""
    issues = check_model(snapshot.model)
    suspects = {(suspect.example.sha256, suspect.example.label): suspect.likelier for suspect in issues.suspects}
    groups = snapshot.posterior.group_unknown_rows() if snapshot.posterior else []
    hash_groups = tuple(tuple(snapshot.collection.hashes[row] for row in rows) for rows in groups)
    return Analysis(snapshot.fit_version, suspects, tuple(issues.twins), hash_groups)


def _add_outside_photos(collection: Collection, snapshot: Snapshot) -> Collection:
    """Add the model's other photos to the graph. The worker would do so too, but labels would wait meanwhile."""
    if collection.graph is None or snapshot.labels.keys() <= collection.row_by_hash.keys():
        return collection
    graph = fit_photo_collection(snapshot.model, collection.graph, collection.hashes).graph
    return dataclasses.replace(collection, graph=graph)


def _memoize_name_embeddings(backbone: Backbone) -> Backbone:
    """Return `backbone` with a text encoder that embeds each prompt once, since every new class re-embeds all."""
    embed_names = backbone.embed_names
    if embed_names is None:
        return backbone
    vectors: dict[str, np.ndarray] = {}

    def embed_new_names(prompts: Sequence[str]) -> np.ndarray:
        if new_prompts := [prompt for prompt in dict.fromkeys(prompts) if prompt not in vectors]:
            vectors.update(zip(new_prompts, embed_names(new_prompts), strict=True))
        return np.stack([vectors[prompt] for prompt in prompts])

    return backbone._replace(embed_names=embed_new_names)


class _BackgroundJobs:
    """Slow work, each job on its own thread. A job reads a snapshot and submits its result to the worker."""

    def __init__(self, worker: Worker, scanner: Scanner) -> None:
        self._worker = worker
        self._scanner = scanner
        self._stop = threading.Event()
        self._has_saved = False

    def _wait_until_idle(self, seconds: float) -> bool:
        """Return True if no label arrives for `seconds`, so that slow work does not delay the labels' responses."""
        model = self._worker.snapshot.model
        return not self._stop.wait(seconds) and self._worker.snapshot.model is model

    def _scan_collection(self) -> None:
        start_time = time.monotonic()
        has_changes = False
        for progress, collection in self._scanner.scan(lambda: self._worker.snapshot):
            has_changes = True
            self._worker.set_collection(progress, collection and _add_outside_photos(collection, self._worker.snapshot))
            if self._stop.is_set():
                return
        if not has_changes:
            self._stop.wait((time.monotonic() - start_time) / _MAX_RESCAN_TIME_FRACTION)

    def _analyze_labels(self) -> None:
        snapshot = self._worker.snapshot
        if snapshot.analysis.fit_version != snapshot.fit_version and self._wait_until_idle(ANALYSIS_INTERVAL):
            self._worker.set_analysis(analyze_snapshot(self._worker.snapshot))

    def _save_state(self, is_final: bool = False) -> None:
        worker = self._worker
        worker.save_review()
        needs_save = worker.store.pending_path.exists() or (is_final and self._has_saved)
        if needs_save and len(worker.snapshot.model.classes) > 1 and (is_final or self._wait_until_idle(SAVE_INTERVAL)):
            worker.save_model(embed_missing_views(worker.snapshot.model, worker.store.backbone), is_final)
            self._has_saved = True

    def _repeat_job(self, failure: str, job: Callable[[], object], interval: float) -> None:
        while not self._stop.is_set():
            cause = None
            try:
                job()
            except Exception as error:  # No caller would see it, so the page shows it.
                cause = str(error) or type(error).__name__
            if cause != self._worker.snapshot.errors.get(failure):
                self._worker.set_error(failure, cause)
            self._stop.wait(interval)

    @contextmanager
    def run(self) -> Iterator[None]:
        jobs: list[tuple[str, Callable[[], object], float]] = [
            ("The photos cannot be embedded", self._scan_collection, SCAN_INTERVAL),
            ("The model cannot be read", self._worker.reload_model, RELOAD_INTERVAL),
            ("The labels cannot be checked", self._analyze_labels, ANALYSIS_INTERVAL),
            ("The labels are saved, but the model file cannot be updated", self._save_state, SAVE_INTERVAL),
        ]
        embed_names = self._worker.store.backbone.embed_names
        if embed_names and self._worker.snapshot.model.uses_names:
            # Loading the text encoder now spares the first label that delay. Later calls hit the memo.
            jobs.append(("The class names cannot be embedded", functools.partial(embed_names, ["photo"]), 60))
        threads = [threading.Thread(target=self._repeat_job, args=job) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stop.set()
            for thread in threads:
                thread.join()
            self._save_state(is_final=True)


@contextmanager
def start_session(
    store: LabelStore, scanner: Scanner, file_count: int, sources: Sequence[Path], output_directory: Path
) -> Iterator[Session]:
    """Run the worker and the background jobs, and save the model on exit."""
    worker = Worker(store, file_count)
    with worker.executor, _BackgroundJobs(worker, scanner).run():
        yield Session(worker, scanner, sources, output_directory)


def _lock_page(model_path: Path) -> filelock.AcquireReturnProxy:
    target = model_path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(target.with_name(f".{target.name}.page.lock")).acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(f"Another `kshot label` is using {model_path}. Use its page, or stop it first.") from error


def _load_backbone(model_path: Path, collection: ParsedCollection, name: str | None, notify: Notify) -> Backbone:
    """Load the backbone of the model or its pending labels, or else the one for a new model of `collection`."""
    if identity := read_backbone_identity(model_path):
        backbone = load_matching_backbone(identity, "model", name)
        if collection.crop is not None and not backbone.preprocessing.frame_crop:
            raise InputError(f"{model_path} was made without a crop, so --crop needs a new model.")
        return apply_crop(backbone, collection.crop, collection.images, notify)
    return load_collection_backbone(collection, None, name, notify)


def _read_stored_features(listed: ParsedCollection, backbone: Backbone, notify: Notify) -> dict[str, np.ndarray]:
    """Return the rows of the embedding files by content hash. Raise InputError if they are not `backbone`'s."""
    if not listed.stored:
        return {}
    stored = dataclasses.replace(listed, images=[])
    index, features = embed_collection(stored, create_empty_model(backbone), notify=notify)
    return dict(zip(index.hashes, features, strict=True))


@contextmanager
def open_session(
    sources: Sequence[Path],
    model_path: Path,
    output_directory: Path | None = None,
    backbone_name: str | None = None,
    use_names: bool = True,
    notify: Notify = log_message,
    *,
    exact: bool = False,
    crop: object = None,
    table_options: TableOptions = DEFAULT_TABLE_OPTIONS,
) -> Iterator[Session]:
    """Open the collection `sources` for labelling, and continue with the model at `model_path` if it exists.

    Lists, tables and embedding files are read once. Directories, and the photos themselves, are watched.
    """
    listings = dict.fromkeys(filter(is_listing, sources))
    items = [parse_item(source) for source in sources if source not in listings]
    if missing_items := [item for item in items if not get_path(item).exists()]:
        raise InputError(f"No such file or directory: {missing_items[0]}")
    if is_read_only(model_path):
        raise InputError(f"{model_path} is read-only, so no label could be saved. Label a copy of it.")
    listed = parse_collection(listings, notify, crop=crop, table_options=table_options, allows_empty=bool(items))
    listed.check_photos("kshot label")
    report_unreadable(listed.unreadable, notify)
    items += listed.items
    if missing_items := [item for item in items if not get_path(item).exists()]:
        notify(f"Listed photos that are not at their recorded paths: {format_list(missing_items)}")
    sort_directory = output_directory or model_path.with_name(f"{model_path.stem}-sorted")

    def list_files(notify: Notify = lambda _: None) -> list[FileItem]:
        return find_unsorted_images([item for item in items if get_path(item).exists()], sort_directory, notify)

    files = list_files(notify)
    if not files:
        raise InputError(f"No image files in {', '.join(map(str, sources))}.")
    with ExitStack() as stack:
        stack.enter_context(_lock_page(model_path))
        backbone = _load_backbone(model_path, dataclasses.replace(listed, images=list(files)), backbone_name, notify)
        stored_features = _read_stored_features(listed, backbone, notify)
        cascade = PhotoCascade(backbone, len(files) - len(stored_features), exact)
        store = LabelStore(model_path, _memoize_name_embeddings(backbone), use_names)
        scanner = Scanner(list_files, cascade, stored_features)
        session = stack.enter_context(start_session(store, scanner, len(files), sources, sort_directory))
        yield session
    report_unreadable(session.worker.snapshot.progress.unreadable, notify)
