"""Loading and saving of models. A photo model on disk is its file plus its pending labels.

Writers hold `lock_file(path)`, start from the model with its pending labels, and delete those when they save. So the
pending labels are always newer than the model's file, and the newest edit wins. Readers need no lock.
"""

import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kshot_jax.backbones.identity import BackboneIdentity
from kshot_jax.errors import InputError
from kshot_jax.io.archive import load_header, wrap_parse_errors
from kshot_jax.io.atomic import lock_file
from kshot_jax.io.formats.container import ESTIMATOR_FORMAT, is_same_backbone
from kshot_jax.io.formats.models import (
    Photo,
    PhotoModel,
    Trust,
    read_model_file,
    read_superseded_pending_id,
    write_model_file,
)
from kshot_jax.io.formats.pending_labels import (
    ModelDelta,
    PendingLabels,
    compose_deltas,
    get_pending_path,
    read_pending_labels,
    write_pending_labels,
)
from kshot_jax.io.paths import PathLike, has_content
from kshot_jax.photos.model import Edit, EditResult, LazyBackbone, apply_edits, check_class_count, create_empty_model
from kshot_jax.progress import log_message

if TYPE_CHECKING:
    from kshot_jax.backbones.registry import Backbone
    from kshot_jax.estimator import KShotClassifier


def _load_backbone(identity: BackboneIdentity, location: PathLike | None) -> "Backbone":
    from kshot_jax.photos.backbone_identity import load_matching_backbone

    return load_matching_backbone(identity, "model", location)


def _read_files(path: PathLike) -> tuple[PhotoModel | None, PendingLabels | None]:
    """Read the model's file and the pending labels that it does not supersede."""
    # In this order, a concurrent writer cannot move labels from the file read second to the file read first.
    pending = read_pending_labels(path)
    if not has_content(path):
        return None, pending
    stored = read_model_file(path)
    if stored.has_expired_threshold:
        log_message(f"The acceptance threshold of {path} is ignored: it was audited under other hyperparameters.")
    if pending is None or pending.file_id == stored.superseded_pending_id:
        return stored.model, None
    _check_backbone(get_pending_path(path), pending.backbone, stored.model.backbone)
    return stored.model, pending


def _check_backbone(path: PathLike, actual: BackboneIdentity, expected: BackboneIdentity) -> None:
    if not is_same_backbone(actual, expected):
        raise InputError(
            f"{path} was made with another backbone, {actual['name']}, or with other views than {expected['name']} "
            "has. Move the file away, or use its backbone."
        )


def _apply_pending(model: PhotoModel, pending: PendingLabels, path: PathLike, backbone: LazyBackbone) -> PhotoModel:
    with wrap_parse_errors(get_pending_path(path)):
        return apply_edits(model, pending.delta, backbone).model


def get_revision(path: PathLike) -> list[tuple[int, int, int]]:
    """Return a value that changes whenever the model's file or its pending labels are written."""
    revision = []
    for file_path in (Path(path), get_pending_path(path)):
        with contextlib.suppress(OSError):
            status = file_path.stat()
            revision.append((status.st_ino, status.st_mtime_ns, status.st_size))
    return revision


def read_backbone_identity(path: PathLike) -> BackboneIdentity | None:
    """Return the backbone of the model at `path`, or None if neither its file nor pending labels exist."""
    model, pending = _read_files(path)
    stored = model or pending
    return stored.backbone if stored else None


def open_photo_model(path: PathLike, backbone: "Backbone", use_names: bool = True) -> PhotoModel:
    """Return the model at `path` with any number of classes, or a new one, to which `use_names` applies."""
    model, pending = _read_files(path)
    empty_model = create_empty_model(backbone, use_names)
    if stored := model or pending:
        _check_backbone(path if model else get_pending_path(path), stored.backbone, empty_model.backbone)
    model = model or empty_model
    return _apply_pending(model, pending, path, backbone) if pending else model


def read_photo_model(path: PathLike, backbone_location: PathLike | None = None) -> PhotoModel | None:
    """Return the model at `path` with any number of classes, or None if neither its file nor pending labels exist."""
    model, pending = _read_files(path)
    if pending is None:
        return model
    load_backbone = functools.partial(_load_backbone, (model or pending).backbone, backbone_location)
    if model is None and pending.delta.use_names is None:  # Release 0.2.0 did not store the setting.
        model = create_empty_model(load_backbone())
    elif model is None:
        model = PhotoModel(pending.backbone, (), np.zeros((0, len(pending.backbone["views"]), 0), np.float32))
    return _apply_pending(model, pending, path, load_backbone)


def load_photo_model(path: PathLike, backbone_location: PathLike | None = None) -> PhotoModel:
    """Return the model at `path`, including its pending labels. It has at least two classes."""
    model = read_photo_model(path, backbone_location) or read_model_file(path).model  # The second names the cause.
    check_class_count(model.classes)
    return model


def append_pending(path: PathLike, result: EditResult) -> None:
    """Durably add an applied edit to the pending labels of the model at `path`. The caller holds the lock."""
    pending = read_pending_labels(path)
    delta = result.applied
    if pending and pending.file_id != read_superseded_pending_id(path):
        delta = compose_deltas(pending.delta, delta)
    write_pending_labels(path, result.model.backbone, delta)


def embed_missing_views(model: PhotoModel, backbone: LazyBackbone) -> Edit:
    """Return the edit that embeds all views of `model.unviewed_paths`. A missing or changed file keeps its first."""
    if not model.unviewed_paths:
        return Edit()
    from kshot_jax.photos.examples import embed_photos

    embedded = embed_photos(list(model.unviewed_paths.values()), backbone() if callable(backbone) else backbone)
    photos = {
        example.sha256: embedded.photos.get(example.sha256) or Photo(example.name, features, example.sketch)
        for example, features in zip(model.examples, model.features, strict=True)
        if example.sha256 in model.unviewed_paths
    }
    return Edit(photos=photos)


def compute_trust(model: PhotoModel) -> Trust:
    """Fit the classifier, if the model has names with photos or a prior, and return its trust in them."""
    has_name_trust = bool(model.names and model.examples)
    if len(model.classes) < 2 or not (has_name_trust or model.prior):
        return Trust()
    from kshot_jax.photos.prediction import get_classifier

    classifier = get_classifier(model)
    return Trust(
        float(classifier.name_trust or 0) if has_name_trust else None,
        float(classifier.prior_trust or 0) if model.prior else None,
    )


def write_photo_model(model: PhotoModel, path: PathLike, store_trust: bool = True) -> None:
    """Replace the model at `path`, including its pending labels. The caller holds the lock.

    `store_trust` fits the classifier now, so that `kshot info` does not have to.
    """
    check_class_count(model.classes)
    try:
        pending = read_pending_labels(path)
    except InputError:
        pending = None
    # If the process dies before the deletion, the id keeps the pending labels from overriding this newer model.
    write_model_file(model, path, compute_trust(model) if store_trust else None, pending.file_id if pending else None)
    get_pending_path(path).unlink(missing_ok=True)


def _merge_new_pending_photos(model: PhotoModel, path: PathLike) -> PhotoModel:
    """Add the pending labels of photos that `model` has never held. For any other photo, `model` is the newer edit."""
    pending = read_pending_labels(path)
    if pending is None or pending.file_id == read_superseded_pending_id(path):
        return model
    _check_backbone(get_pending_path(path), pending.backbone, model.backbone)
    known = model.dropped_hashes.union(example.sha256 for example in model.examples)
    labels = {key: label for key, label in pending.delta.labels.items() if key not in known}
    photos = {key: photo for key, photo in pending.delta.photos.items() if key in labels}
    delta = ModelDelta(labels, {}, photos, pending.delta.names)
    return apply_edits(model, delta, functools.partial(_load_backbone, model.backbone, None)).model


def save_model(model: "PhotoModel | KShotClassifier", path: PathLike) -> None:
    """Write a photo model or a fitted classifier atomically, as arrays and JSON.

    Parameters
    ----------
    model : PhotoModel or KShotClassifier
        The model to save.
    path : str or PathLike
        The file to write. An existing model is replaced, but the labelling page's pending labels of other photos
        than `model` has held are merged in.

    Raises
    ------
    InputError
        If `model` is of another type, is not fitted or has a custom prior, or if `path` cannot be written.
    """
    if isinstance(model, PhotoModel):
        # The lock file is created only where the labelling page may be writing.
        with lock_file(path) if get_pending_path(path).exists() else contextlib.nullcontext():
            write_photo_model(_merge_new_pending_photos(model, path), path)
        return
    from kshot_jax.io.formats import estimators  # Imports scikit-learn, which photo models do not need.

    if not isinstance(model, estimators.KShotClassifier):
        raise InputError(
            f"model must be a PhotoModel or a KShotClassifier, got a {type(model).__name__}. "
            "Use save_prior for a prior."
        )
    estimators.save_estimator(model, path)


def load_model(path: PathLike) -> "PhotoModel | KShotClassifier":
    """Read a model that `save_model`, `kshot fit` or the labelling page wrote, in any release.

    Parameters
    ----------
    path : str or PathLike
        The model's file.

    Returns
    -------
    PhotoModel or KShotClassifier
        A photo model, including the labelling page's pending labels, or a fitted classifier.

    Raises
    ------
    InputError
        If the file is missing, damaged, of another format or of a newer version.
    """
    if Path(path).is_file() and load_header(path).get("format") == ESTIMATOR_FORMAT:
        from kshot_jax.io.formats.estimators import load_estimator

        return load_estimator(path)
    return load_photo_model(path)
