"""What replacing one model by another would lose."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kshot_jax.array_ops import l2_normalize
from kshot_jax.errors import InputError
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.formats.overwrite import FORCE_ADVICE
from kshot_jax.photos.model_store import read_photo_model
from kshot_jax.progress import format_count, format_list

# Embeddings of one photo differ by less than this cosine distance between batch sizes and precisions.
_SAME_PHOTO_DISTANCE = 1e-3


def _has_same_weights(old: PhotoModel, new: PhotoModel) -> bool:
    return old.backbone["fingerprint"] == new.backbone["fingerprint"]


def _keeps_unlabelled(old: PhotoModel, new: PhotoModel) -> bool:
    """Compare by features, since unlabelled photos have no stored hashes; under another backbone, by count."""
    if old.unlabelled is None:
        return True
    if new.unlabelled is None or len(new.unlabelled) < len(old.unlabelled):
        return False
    if not _has_same_weights(old, new):
        return True
    identical = {row.tobytes() for row in new.unlabelled}
    candidates = l2_normalize(new.unlabelled)
    return all(
        row.tobytes() in identical or 1 - np.max(candidates @ l2_normalize(row)) < _SAME_PHOTO_DISTANCE
        for row in old.unlabelled
    )


def _keeps_prior(old: PhotoModel, new: PhotoModel) -> bool:
    """Compare by the mean of the base examples; under another backbone, any prior is taken for the same."""
    if old.prior is None or new.prior is None:
        return old.prior is None
    if not _has_same_weights(old, new):
        return True
    return bool(np.linalg.norm(old.prior.centre - new.prior.centre) <= 1e-2 * np.linalg.norm(old.prior.centre))


def list_lost_work(old: PhotoModel, new: PhotoModel) -> Iterator[str]:
    """Yield a phrase for each kind of content that `old` has and `new` lacks."""
    new_labels = {example.sha256: example.label for example in new.examples}
    if missing := [example for example in old.examples if example.sha256 not in new_labels]:
        classes = format_list(sorted({example.label for example in missing}))
        names = format_list((example.name for example in missing), 5)
        yield f"{format_count(len(missing), 'labelled photo')} of {classes}: {names}"
    if changed := [
        example for example in old.examples if new_labels.get(example.sha256, example.label) != example.label
    ]:
        labels = (f"{example.name} ('{example.label}', not '{new_labels[example.sha256]}')" for example in changed)
        yield f"the labels of {format_count(len(changed), 'photo')}: {format_list(labels, 5)}"
    if restored := [example.name for example in new.examples if example.sha256 in old.dropped_hashes]:
        yield f"the removal of {format_count(len(restored), 'photo')}: {format_list(restored, 5)}"
    descriptions = new.descriptions
    if named := [name for name in (*old.classes_without_photos, *old.empty_classes) if name not in descriptions]:
        yield f"the classes added by name: {format_list(named)}"
    if described := [name for name, text in old.descriptions.items() if text and descriptions.get(name) != text]:
        yield f"the descriptions of {format_list(described)}"
    if old.crop and not new.crop:
        yield f"its crop, {old.crop}"
    if not _keeps_prior(old, new):
        yield "its prior"
    if old.unlabelled is not None and not _keeps_unlabelled(old, new):
        yield f"its {format_count(len(old.unlabelled), 'unlabelled photo')}"
    if old.acceptance_threshold not in (None, new.acceptance_threshold):
        yield "its acceptance threshold"


def check_no_lost_work(path: Path, models: Sequence[PhotoModel]) -> None:
    """Raise InputError unless one of `models` has all the content of the model at `path`, with its pending labels."""
    try:
        old = read_photo_model(path)
    except InputError as error:
        raise InputError(f"{error} {FORCE_ADVICE}") from error
    losses = min((list(list_lost_work(old, model)) for model in models), key=len) if old else []
    if losses:
        raise InputError(f"Replacing {path} would lose {'; '.join(losses)}. Use `kshot add` to edit it. {FORCE_ADVICE}")
