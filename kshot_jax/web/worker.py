"""The owner of the page's state: one thread that applies each change and publishes the result as a new snapshot."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Concatenate

import numpy as np

from kshot_jax.errors import InputError
from kshot_jax.io.atomic import lock_file
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.photos.collection import fit_photo_collection
from kshot_jax.photos.model import Edit, EditResult, apply_edits
from kshot_jax.web.audit import AuditState, follow_renamed_classes, update_answers
from kshot_jax.web.edits import ConflictError, Fields, Plan, create_undo_record, is_undo_safe, plan_edit, plan_undo
from kshot_jax.web.label_store import LabelStore, wrap_storage_errors
from kshot_jax.web.responses import AccuracyPoint, EditResponse
from kshot_jax.web.snapshot import Analysis, Collection, ScanProgress, Snapshot, UndoRecord, diff_labels

MAX_UNDO_STEPS = 1000
UNLABELLED_SAMPLE_SIZE = 1000
_FIT_FAILURE = "The predictions cannot be computed"
_AUDIT_FAILURE = "The stored audit cannot be read"


def _run_on_worker[**P, R](method: Callable[Concatenate["Worker", P], R]) -> Callable[Concatenate["Worker", P], R]:
    """Make `method` run on the worker's thread, after the calls before it, while the caller waits."""

    @functools.wraps(method)
    def run(worker: "Worker", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return worker.executor.submit(method, worker, *args, **kwargs).result()

    return run


def _remove_error(snapshot: Snapshot, failure: str) -> dict[str, str]:
    return {key: cause for key, cause in snapshot.errors.items() if key != failure}


def _fit_posterior(snapshot: Snapshot) -> Snapshot:
    """Refit the posterior, and estimate the accuracy of the whole collection, in which labelled rows are correct."""
    collection = snapshot.collection
    if collection.graph is None:
        return snapshot
    posterior = fit_photo_collection(snapshot.model, collection.graph, collection.hashes)
    if posterior.graph is not collection.graph:  # It was rebuilt with the model's photos from outside the collection.
        snapshot = dataclasses.replace(snapshot, collection=dataclasses.replace(collection, graph=posterior.graph))
    if not len(posterior.classes):
        return dataclasses.replace(snapshot, posterior=posterior)
    labelled_fraction = np.mean(posterior.label_indices >= 0)
    estimate, lower, upper = (1 - (1 - labelled_fraction) * (1 - np.array(posterior.estimate_accuracy()))).tolist()
    point = AccuracyPoint(estimate=estimate, lower=lower, upper=upper, label_count=len(snapshot.labels))
    earlier_points = [old for old in snapshot.review.accuracy_history if old["label_count"] < point["label_count"]]
    review = snapshot.review._replace(accuracy_history=(*earlier_points, point))
    return dataclasses.replace(snapshot, posterior=posterior, accuracy=point, review=review)


def _refit(before: Snapshot, after: Snapshot) -> Snapshot:
    """Recompute what depends on the model and the collection."""
    version = before.version + 1
    changed_hashes = diff_labels(before.labels, after.labels)
    changed_classes = {
        labels[key] for labels in (before.labels, after.labels) for key in labels.keys() & changed_hashes
    }
    after = dataclasses.replace(
        after,
        fit_version=version,
        class_versions={**after.class_versions, **dict.fromkeys(changed_classes, version)},
        posterior=None,
        accuracy=None,
        errors=_remove_error(after, _FIT_FAILURE),
    )
    try:
        return _fit_posterior(after)
    except Exception as error:  # The labels are on disk by now, so the snapshot must show them.
        return dataclasses.replace(after, errors={**after.errors, _FIT_FAILURE: str(error)})


def _update_audit(snapshot: Snapshot) -> AuditState | None:
    """Return the audit with the snapshot's answers, or None if it was drawn for another collection."""
    audit = snapshot.audit
    if audit is None:
        return None
    unanswerable = snapshot.review.skipped
    if snapshot.progress.is_complete:
        missing_hashes = set(audit.stored.hashes) - snapshot.collection.row_by_hash.keys()
        if 2 * len(missing_hashes) > len(audit.stored.hashes):
            return None
        unanswerable |= missing_hashes
    return update_answers(audit, snapshot.labels, unanswerable)


class Worker:
    """Any thread may read `snapshot` and call the public methods, which run one at a time on the worker's thread."""

    def __init__(self, store: LabelStore, file_count: int) -> None:
        self.executor = ThreadPoolExecutor(1, thread_name_prefix="kshot-worker")
        self.store = store
        self._last_responses: dict[str, tuple[str, EditResponse]] = {}  # by client ID, with the request ID
        self._unlabelled_sample: np.ndarray | None = None
        self._saved_review = store.load_review()
        # Starting from the clock keeps versions increasing across restarts.
        version = time.time_ns() // 1_000_000
        with lock_file(store.model_path):
            model = store.load_model()
        self.snapshot = Snapshot(version, model, ScanProgress(file_count), review=self._saved_review)
        try:
            if stored := store.load_audit():
                audit = follow_renamed_classes(AuditState(stored, 0), self.snapshot.labels, model.descriptions)
                self._publish(audit=audit)
        except InputError as error:
            self._publish(errors={_AUDIT_FAILURE: f"{error} Start a new audit."})

    def _publish(self, snapshot: Snapshot | None = None, needs_refit: bool = False, **changes: Any) -> None:
        snapshot = dataclasses.replace(snapshot or self.snapshot, **changes)
        if needs_refit:
            snapshot = _refit(self.snapshot, snapshot)
        self.snapshot = dataclasses.replace(snapshot, version=self.snapshot.version + 1, audit=_update_audit(snapshot))

    @contextmanager
    def _lock_model(self) -> Iterator[None]:
        """Hold the model's lock, with a snapshot that includes the changes of other commands."""
        with ExitStack() as stack:
            with wrap_storage_errors():
                stack.enter_context(lock_file(self.store.model_path))
            if self.store.was_deleted and len(self.snapshot.model.classes) > 1:
                self.store.save_model(self.snapshot.model)
            elif self.store.has_changed:
                snapshot = dataclasses.replace(self.snapshot, model=self.store.load_model())
                classes = snapshot.model.descriptions
                audit = snapshot.audit and follow_renamed_classes(snapshot.audit, snapshot.labels, classes)
                self._publish(snapshot, needs_refit=True, audit=audit)
            yield

    def _apply_model_edit(self, plan: Plan) -> EditResult | None:
        if plan.model_edit is None:
            return None
        return apply_edits(self.snapshot.model, plan.model_edit, self.store.backbone)

    def _write_plan(self, plan: Plan, result: EditResult | None) -> Snapshot:
        """Write the edit to disk, and return the snapshot to publish. If a write fails, nothing has changed."""
        before = self.snapshot
        audit = plan.audit or before.audit
        if result:
            self.store.append_edit(result)
        if audit and audit is not before.audit:
            try:
                self.store.save_audit(audit.stored)
            except InputError:
                # A rename is saved by now, and `follow_renamed_classes` repairs the audit when it is next loaded.
                if not result:
                    raise
        model = result.model if result else before.model
        return dataclasses.replace(before, model=model, review=plan.review or before.review, audit=audit)

    def _publish_edit(self, after: Snapshot, client: str, undo_stack: Iterable[UndoRecord]) -> None:
        undo_stacks = {**after.undo_stacks, client: tuple(undo_stack)[-MAX_UNDO_STEPS:]}
        errors = _remove_error(after, _AUDIT_FAILURE) if after.audit else after.errors
        self._publish(after, needs_refit=after.model is not self.snapshot.model, undo_stacks=undo_stacks, errors=errors)

    def _commit_edit(self, request: Fields, client: str, exact_features: Mapping[str, np.ndarray]) -> EditResponse:
        plan = plan_edit(self.snapshot, request, exact_features)
        result = self._apply_model_edit(plan)
        after = self._write_plan(plan, result)
        undo_stack = self.snapshot.undo_stacks.get(client, ())
        if plan.description:
            undo_stack += (create_undo_record(plan.description, result.undo if result else None, self.snapshot, after),)
        self._publish_edit(after, client, undo_stack)
        return EditResponse(class_name=plan.class_name, ids=[])

    def _undo_edit(self, client: str) -> EditResponse:
        if not self.snapshot.undo_stacks.get(client):
            raise InputError("There is nothing to undo in this tab.")
        *undo_stack, record = self.snapshot.undo_stacks[client]
        plan = plan_undo(self.snapshot, record)
        result = self._apply_model_edit(plan)
        if result and not is_undo_safe(self.snapshot, record, result.model):
            self._publish_edit(self.snapshot, client, undo_stack)
            raise ConflictError(f"Cannot undo {record.description}: another tab or a command has changed it since.")
        self._publish_edit(self._write_plan(plan, result), client, undo_stack)
        hashes = [*record.labels, *record.added_skips, *(key for key, _ in record.added_kept)]
        return EditResponse(class_name=plan.class_name, ids=[] if record.removed_classes else hashes)

    @_run_on_worker
    def submit_edit(self, request: Fields, exact_features: Mapping[str, np.ndarray]) -> EditResponse:
        """Apply an edit, and return once it is on disk. A repeated request gets its first response again."""
        client = request.get("client", str)
        request_id = request.get("id", str)
        if client not in self._last_responses or self._last_responses[client][0] != request_id:
            with self._lock_model():
                is_undo = request.get("action", str) == "undo"
                response = self._undo_edit(client) if is_undo else self._commit_edit(request, client, exact_features)
            self._last_responses[client] = request_id, response
        return self._last_responses[client][1]

    @_run_on_worker
    def suggest_photos(self, count: int, passed_hashes: Iterable[str]) -> tuple[Snapshot, list[str]]:
        """Choose the next batch. Photos that were passed over return only when no other photo is left."""
        snapshot = self.snapshot
        collection = snapshot.collection
        if snapshot.posterior is None:
            return snapshot, []
        closed_hashes = snapshot.review.skipped | snapshot.labels.keys()
        passed = snapshot.passed.union(passed_hashes)
        if collection.row_by_hash.keys() <= closed_hashes | passed:
            passed = frozenset()
        rows = snapshot.posterior.suggest_rows(count, skipped=collection.find_rows(snapshot.review.skipped | passed))
        if not len(rows):  # Only near copies of answered photos are left.
            rows = np.setdiff1d(range(len(collection.hashes)), collection.find_rows(closed_hashes | passed))[:count]
        if passed != snapshot.passed:
            self._publish(passed=passed)
        return self.snapshot, [collection.hashes[row] for row in rows]

    @_run_on_worker
    def reload_model(self) -> Snapshot:
        """Read the model's files if another command has changed them."""
        if self.store.has_changed:
            with self._lock_model():
                pass
        return self.snapshot

    @_run_on_worker
    def set_collection(self, progress: ScanProgress, collection: Collection | None) -> None:
        """Publish the scanner's progress, and its new collection if there is one."""
        needs_refit = collection is not None
        self._publish(needs_refit=needs_refit, progress=progress, collection=collection or self.snapshot.collection)

    @_run_on_worker
    def set_analysis(self, analysis: Analysis) -> None:
        self._publish(analysis=analysis)

    @_run_on_worker
    def set_error(self, failure: str, cause: str | None) -> None:
        """Show that a background job fails with `cause`, or with None, that it works again."""
        self._publish(errors=_remove_error(self.snapshot, failure) | ({failure: cause} if cause else {}))

    def _add_unlabelled_sample(self, model: PhotoModel) -> PhotoModel:
        """Give the model a sample of the collection as its unlabelled photos, unless it has its own."""
        snapshot = self.snapshot
        if snapshot.collection.approximate_hashes:  # The exact rows are the doubtful ones, and so no fair sample.
            return model
        is_own_sample = model.unlabelled is not None and model.unlabelled is not self._unlabelled_sample
        rows = np.setdiff1d(range(len(snapshot.collection.hashes)), snapshot.collection.find_rows(snapshot.labels))
        if is_own_sample or not (snapshot.progress.is_complete or len(rows) >= UNLABELLED_SAMPLE_SIZE):
            return model
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:UNLABELLED_SAMPLE_SIZE])
        self._unlabelled_sample = snapshot.collection.features[rows] if len(rows) else None
        return dataclasses.replace(model, unlabelled=self._unlabelled_sample)

    @_run_on_worker
    def save_model(self, views: Edit, is_final: bool = False) -> None:
        """Fold the pending labels and the photos' `views` into the model file, which needs two classes."""
        with self._lock_model():
            model = self.snapshot.model
            if len(model.classes) < 2:
                return
            photos = {key: photo for key, photo in views.photos.items() if key in self.snapshot.labels}
            model = self._add_unlabelled_sample(apply_edits(model, Edit(photos=photos), self.store.backbone).model)
            if model.unviewed_paths and not is_final:
                # More labels have arrived. They stay pending, because the model file cannot record missing views.
                return self._publish(model=model)
            self.store.save_model(model, store_trust=is_final)
            self._publish(model=model)

    @_run_on_worker
    def save_review(self) -> None:
        if self.snapshot.review != self._saved_review:
            self._saved_review = self.snapshot.review
            self.store.save_review(self._saved_review)
