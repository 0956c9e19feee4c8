"""The edits that a client can request. Each is checked against a snapshot and planned here; the worker commits it."""

import secrets
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kshot_jax.backbones.backbone import Backbone
from kshot_jax.backbones.embedding import embed_files
from kshot_jax.collection.audit import plan_audit
from kshot_jax.data.class_names import is_reserved_name, match_class_name, normalize_class_name
from kshot_jax.data.regions import Region
from kshot_jax.errors import InputError
from kshot_jax.io.formats.audit import StoredAudit
from kshot_jax.io.formats.models import Photo, PhotoModel
from kshot_jax.io.formats.pending_labels import ModelDelta
from kshot_jax.photos.examples import get_photo_name
from kshot_jax.photos.model import Edit
from kshot_jax.progress import format_count
from kshot_jax.web.audit import ERROR_RATES, AuditState, rename_classes
from kshot_jax.web.snapshot import Review, Snapshot, UndoRecord, diff_labels, get_labels

MAX_CLASS_NAME_LENGTH = 200


class ConflictError(InputError):
    """The edit was made against a state that has changed since, or it needs a confirmation."""

    def __init__(self, message: str, merge_target: str | None = None) -> None:
        super().__init__(message)
        self.merge_target = merge_target


class Fields(NamedTuple):
    """A request's JSON object, whose fields are checked as they are read."""

    content: Any

    def get[T](self, name: str, expected_type: type[T]) -> T:
        value = self.content.get(name) if isinstance(self.content, dict) else None
        if type(value) is not expected_type:
            raise InputError(f"{name} must be of type {expected_type.__name__}, got {value!r:.80}.")
        return value

    def get_optional_text(self, name: str) -> str | None:
        return None if self.content.get(name) is None else self.get(name, str)

    def get_ids(self, name: str) -> list[str]:
        return [Fields({name: item}).get(name, str) for item in self.get(name, list)]


class Plan(NamedTuple):
    """The effect of an edit."""

    description: str | None  # completes "Undo ..."; None if the edit cannot be undone
    model_edit: Edit | ModelDelta | None = None
    review: Review | None = None
    audit: AuditState | None = None
    class_name: str | None = None


def _parse_class_name(text: str) -> str:
    name = normalize_class_name(" ".join(text.split()).encode(errors="replace").decode())
    if not 0 < len(name) <= MAX_CLASS_NAME_LENGTH or any(unicodedata.category(letter) == "Cc" for letter in name):
        raise InputError(f"A class name must have 1 to {MAX_CLASS_NAME_LENGTH} printable characters, got {text!r:.80}.")
    if is_reserved_name(name):
        raise InputError(f"“{name}” marks photos that have no class, so it cannot name one. Skip the photo instead.")
    return name


def _resolve_class(snapshot: Snapshot, text: str) -> str:
    """Return the existing class that `text` refers to, or a new class name."""
    classes = snapshot.model.descriptions
    return text if text in classes else match_class_name(_parse_class_name(text), classes)


def _check_class_exists(snapshot: Snapshot, name: str) -> None:
    if name not in snapshot.model.descriptions:
        raise ConflictError(f"Not saved: the class “{name}” was renamed or removed in the meantime.")


def _check_class_unchanged(snapshot: Snapshot, name: str, version: int) -> None:
    if snapshot.class_versions.get(name, 0) > version:
        raise ConflictError(f"Not saved: the labels of “{name}” changed in the meantime. Look at them and try again.")


def _create_photo(snapshot: Snapshot, key: str, exact_features: Mapping[str, np.ndarray]) -> Photo:
    """Describe a photo of the collection, with its first view in place of all views until those are embedded."""
    collection = snapshot.collection
    if key not in collection.row_by_hash:
        raise ConflictError("Not saved: that photo is no longer in the collection.")
    path = collection.path_by_hash[key]
    if key in collection.approximate_hashes and key not in exact_features:
        raise ConflictError(f"Not saved: {path} has changed, or cannot be read.")
    row = exact_features.get(key, collection.features[collection.row_by_hash[key]])
    features = np.tile(row, (len(snapshot.model.backbone["views"]), 1))
    absolute_path = Region(path.path.absolute(), path.box) if isinstance(path, Region) else path.absolute()
    return Photo(get_photo_name(path), features, unviewed_path=absolute_path)


def embed_approximate_photos(snapshot: Snapshot, request: Fields, backbone: Backbone) -> dict[str, np.ndarray]:
    """Return the exact features, by hash, of the photos that `request` labels and that have approximate ones.

    This is slow, so it runs on the request's thread, before the edit is submitted to the worker.
    """
    items = map(Fields, request.get("labels", list) if request.get("action", str) == "label" else ())
    hashes = {item.get("id", str) for item in items} & snapshot.collection.approximate_hashes
    if not hashes:
        return {}
    embedded = embed_files([snapshot.collection.path_by_hash[key] for key in sorted(hashes)], backbone)
    return dict(zip(embedded.hashes, embedded.features, strict=True))


def _plan_labels(snapshot: Snapshot, request: Fields, exact_features: Mapping[str, np.ndarray]) -> Plan:
    labels = {}
    for item in map(Fields, request.get("labels", list)):
        key = item.get("id", str)
        label = item.get_optional_text("label")
        seen_label = item.get_optional_text("seen_label")
        label = None if label is None else _resolve_class(snapshot, label)
        current_label = snapshot.labels.get(key)
        if current_label == label:
            continue
        if current_label != (seen_label and _resolve_class(snapshot, seen_label)):
            state = "has no label" if current_label is None else f"is labelled “{current_label}”"
            raise ConflictError(f"Not saved: a photo was changed in another tab or by a command, and now {state}.")
        if label is not None and not request.get("creates_class", bool):
            _check_class_exists(snapshot, label)
        labels[key] = label
    if not labels:
        return Plan(None)
    photos = {key: _create_photo(snapshot, key, exact_features) for key in labels if key not in snapshot.labels}
    review = snapshot.review._replace(skipped=snapshot.review.skipped - labels.keys())
    return Plan(format_count(len(labels), "label"), Edit(labels=labels, photos=photos), review)


def _plan_skip(snapshot: Snapshot, request: Fields) -> Plan:
    hashes = set(request.get_ids("ids")) - snapshot.labels.keys()
    review = snapshot.review._replace(skipped=snapshot.review.skipped | hashes)
    return Plan(format_count(len(hashes), "skip"), review=review)


def _plan_keep(snapshot: Snapshot, request: Fields) -> Plan:
    """Dismiss suspicions. Each is tied to the label, so a photo that is relabelled can be suspected again."""
    hashes = set(request.get_ids("ids"))
    kept = {(key, label) for key, label in snapshot.analysis.suspects if key in hashes}
    review = snapshot.review._replace(kept=snapshot.review.kept | kept)
    return Plan(format_count(len(kept), "kept label"), review=review)


def _plan_new_class(snapshot: Snapshot, request: Fields) -> Plan:
    name = _resolve_class(snapshot, request.get("name", str))
    if name in snapshot.model.descriptions:
        return Plan(None, class_name=name)
    return Plan(f"the new class “{name}”", Edit(classes={name: None}), class_name=name)


def _plan_rename(snapshot: Snapshot, request: Fields) -> Plan:
    name = request.get("name", str)
    _check_class_exists(snapshot, name)
    other_classes = snapshot.model.descriptions.keys() - {name}
    new_name = match_class_name(_parse_class_name(request.get("new_name", str)), other_classes)
    if new_name == name:
        return Plan(None, class_name=name)
    is_merge = new_name in other_classes
    if is_merge and not request.get("allows_merge", bool):
        raise ConflictError(f"The class “{new_name}” exists, so this would merge two classes.", merge_target=new_name)
    if is_merge:
        _check_class_unchanged(snapshot, name, request.get("version", int))
    audit = snapshot.audit
    if audit:
        indices = np.flatnonzero(audit.stored.audit.classes == name).tolist()
        audit = rename_classes(audit, dict.fromkeys(indices, new_name))
    description = f"the {'merging' if is_merge else 'renaming'} of “{name}”"
    return Plan(description, Edit(rename={name: new_name}), audit=audit, class_name=new_name)


def _plan_class_removal(snapshot: Snapshot, request: Fields) -> Plan:
    name = request.get("name", str)
    _check_class_exists(snapshot, name)
    _check_class_unchanged(snapshot, name, request.get("version", int))
    return Plan(f"the removal of “{name}”", Edit(remove_classes=[name]))


def _plan_audit_start(snapshot: Snapshot, request: Fields) -> Plan:
    if snapshot.audit and snapshot.audit.version > request.get("version", int):
        raise ConflictError("An audit was started in another tab in the meantime.")
    if not snapshot.progress.is_complete or snapshot.posterior is None:
        raise ConflictError("An audit can start once every photo is embedded.")
    audit = plan_audit(snapshot.posterior, request.get("sample_size", int), secrets.randbits(31))
    state = AuditState(StoredAudit(audit, snapshot.collection.hashes), snapshot.version + 1)
    # A photo that was skipped earlier is asked about again, since a skip counts as a wrong prediction.
    review = snapshot.review._replace(skipped=snapshot.review.skipped - state.get_sample_predictions().keys())
    return Plan(None, review=review, audit=state)


def _plan_error_rate(snapshot: Snapshot, request: Fields) -> Plan:
    max_error_rate = request.get("max_error_rate", float)
    if max_error_rate not in ERROR_RATES:
        raise InputError(f"max_error_rate must be one of {ERROR_RATES}, got {max_error_rate}.")
    return Plan(None, review=snapshot.review._replace(max_error_rate=max_error_rate))


_PLANNERS: Mapping[str, Callable[[Snapshot, Fields], Plan]] = {
    "skip": _plan_skip,
    "keep": _plan_keep,
    "add-class": _plan_new_class,
    "rename-class": _plan_rename,
    "remove-class": _plan_class_removal,
    "start-audit": _plan_audit_start,
    "set-error-rate": _plan_error_rate,
}


def plan_edit(snapshot: Snapshot, request: Fields, exact_features: Mapping[str, np.ndarray]) -> Plan:
    """Plan any edit but an undo, given the result of `embed_approximate_photos`. Raise ConflictError if it is stale."""
    action = request.get("action", str)
    if action == "label":
        return _plan_labels(snapshot, request, exact_features)
    if action not in _PLANNERS:
        raise InputError(f"action must be 'label', 'undo' or one of {list(_PLANNERS)}, got {action!r:.80}.")
    return _PLANNERS[action](snapshot, request)


def create_undo_record(
    description: str, model_delta: ModelDelta | None, before: Snapshot, after: Snapshot
) -> UndoRecord:
    """Record how to return from `after` to `before`, given the `model_delta` that reverts the model."""
    audit_classes = {}
    if before.audit and after.audit:
        pairs = zip(before.audit.stored.audit.classes.tolist(), after.audit.stored.audit.classes.tolist(), strict=True)
        audit_classes = {(before.audit.version, index): old for index, (old, new) in enumerate(pairs) if old != new}
    return UndoRecord(
        description,
        model_delta,
        labels=diff_labels(before.labels, after.labels),
        removed_classes=frozenset(before.model.descriptions.keys() - after.model.descriptions.keys()),
        added_skips=after.review.skipped - before.review.skipped,
        removed_skips=before.review.skipped - after.review.skipped,
        added_kept=after.review.kept - before.review.kept,
        audit_classes=audit_classes,
    )


def plan_undo(snapshot: Snapshot, record: UndoRecord) -> Plan:
    review = snapshot.review._replace(
        skipped=(snapshot.review.skipped - record.added_skips) | record.removed_skips,
        kept=snapshot.review.kept - record.added_kept,
    )
    audit = snapshot.audit
    if audit:
        names = {index: name for (version, index), name in record.audit_classes.items() if version == audit.version}
        audit = rename_classes(audit, names)
    return Plan(None, record.model_delta, review, audit, class_name=min(record.removed_classes, default=None))


def is_undo_safe(snapshot: Snapshot, record: UndoRecord, reverted: PhotoModel) -> bool:
    """Return True if the model `reverted` discards no later label, and restores no class that was removed later."""
    changed_hashes = diff_labels(snapshot.labels, get_labels(reverted))
    restored_classes = reverted.descriptions.keys() - snapshot.model.descriptions.keys()
    # Undoing a rename would split the class if it has gained labels under its new name.
    classes = record.model_delta.classes if record.model_delta and record.removed_classes else {}
    is_split = any(text is None and name in reverted.descriptions for name, text in classes.items())
    is_unchanged = all(
        key in record.labels and record.labels[key] == snapshot.labels.get(key) for key in changed_hashes
    )
    return is_unchanged and not is_split and restored_classes <= record.removed_classes
