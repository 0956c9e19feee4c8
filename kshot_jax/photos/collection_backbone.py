"""Chooses the backbone for a collection, and checks that its stored features fit a model and each other."""

import os

import numpy as np

from kshot_jax.backbones.backbone import Backbone
from kshot_jax.backbones.identity import BackboneIdentity
from kshot_jax.backbones.registry import DEFAULT_BACKBONE, load_backbone
from kshot_jax.collection.task import check_collection_size
from kshot_jax.data.regions import parse_crop
from kshot_jax.data.views import Preprocessing, parse_view
from kshot_jax.errors import InputError
from kshot_jax.io.formats.container import get_frame_crop
from kshot_jax.io.formats.embeddings import UNKNOWN_FINGERPRINT, EmbeddingFile
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.backbone_identity import load_matching_backbone
from kshot_jax.photos.collection_parser import Collection
from kshot_jax.photos.examples import apply_crop, calibrate_backbone
from kshot_jax.photos.model_cache import get_backbone
from kshot_jax.progress import Notify, format_list, log_message


def _format_setting(view: Preprocessing) -> str:
    levels = "the intensity range {:g} to {:g}".format(*view.intensity_range) if view.intensity_range else ""
    crop = f"the crop {view.frame_crop}" if view.frame_crop else "no crop"
    return " and ".join(filter(None, [f"an input size of {view.crop}", crop, levels]))


def _check_crop(collection: Collection, identity: BackboneIdentity, owner: str) -> None:
    """Raise InputError if `collection` asks for another crop than `identity` has."""
    stored = get_frame_crop(identity)
    if collection.crop is not None and (stored is None or stored[:4] != parse_crop(collection.crop)[:4]):
        raise InputError(f"crop must equal that of {owner}, which is {stored or 'none'}; got {collection.crop}.")


def _check_identity(file: EmbeddingFile, expected: BackboneIdentity, owner: str) -> None:
    """Raise InputError unless embedding the photos of `file` with `expected` would give the stored features."""
    assert file.header is not None
    actual = file.header.backbone
    if actual["fingerprint"] != expected["fingerprint"]:
        raise InputError(
            f"{file.path} was embedded with the backbone {actual['name']} (fingerprint {actual['fingerprint']}), and "
            f"{owner} with {expected['name']} (fingerprint {expected['fingerprint']}). Embed with the same backbone."
        )
    view, expected_view = (parse_view(identity["views"][0]) for identity in (actual, expected))
    if view.frame_crop != expected_view.frame_crop and (np.strings.find(np.asarray(file.names), "#xywh=") >= 0).all():
        view = view._replace(frame_crop=expected_view.frame_crop)  # A box overrides the crop.
    if view.intensity_range is None:  # All its photos have 8 bits per sample, to which no range applies.
        view = view._replace(black_level=expected_view.black_level, white_level=expected_view.white_level)
    if view != expected_view:
        raise InputError(
            f"{file.path} was embedded with {_format_setting(view)}, and {owner} with "
            f"{_format_setting(expected_view)}. Run `kshot embed` again, with --model to use a model's settings."
        )


def _find_reference_file(collection: Collection) -> EmbeddingFile | None:
    """Return a stored file that records its backbone, preferably one with an intensity range."""
    views = {file: file.header.backbone["views"][0] for file in collection.stored if file.header}
    return max(views, key=lambda file: parse_view(views[file]).white_level, default=None)


def get_stored_identity(collection: Collection) -> BackboneIdentity | None:
    """Return the backbone that the collection's embedding files record, if any does."""
    file = _find_reference_file(collection)
    return file.header.backbone if file and file.header else None


def check_stored_features(
    collection: Collection, model: PhotoModel | None, backbone: PathLike | Backbone | None, notify: Notify
) -> None:
    """Raise InputError unless the stored features come from the backbone of `model`, or else from `backbone`."""
    if not collection.stored:
        return
    first = collection.stored[0]
    if model and collection.includes_stored_items:
        check_collection_size(sum(file.row_count for file in collection.stored), len(model.classes))
    expected = get_stored_identity(collection)
    reference = _find_reference_file(collection)
    owner = str(reference.path) if reference else ""
    if model and model.backbone["fingerprint"] != UNKNOWN_FINGERPRINT:
        expected = model.backbone
        owner = "the model"
    elif expected and isinstance(backbone, str | os.PathLike) and os.fspath(backbone) != expected["name"]:
        load_matching_backbone(expected, f"file {owner}", backbone)
    if expected:
        _check_crop(collection, expected, owner)
    elif collection.crop is not None:
        raise InputError(f"crop needs photos or the files of this release's `kshot embed`, got {first.path}.")
    for file in collection.stored:
        if expected and file.header:
            _check_identity(file, expected, owner)
    if model and model.features.shape[-1] not in (0, first.feature_count):
        raise InputError(f"{first.path} has {first.feature_count} features, and the model {model.features.shape[-1]}.")
    if expected and (unverified := [file.path for file in collection.stored if not file.header]):
        notify(f"Files that record no backbone, assumed to be from {expected['name']}: {format_list(unverified)}")


def load_collection_backbone(
    collection: Collection, model: PhotoModel | None, backbone: PathLike | Backbone | None, notify: Notify = log_message
) -> Backbone:
    """Load the backbone of `model`, or else of the stored files, or else `backbone` calibrated on the images."""
    if isinstance(backbone, Backbone):
        return backbone
    if model:
        _check_crop(collection, model.backbone, "the model")
        return get_backbone(model, backbone)
    if identity := get_stored_identity(collection):
        _check_crop(collection, identity, "the embedding files")
        loaded = load_matching_backbone(identity, "embedding file", backbone)
    else:
        loaded = apply_crop(load_backbone(backbone or DEFAULT_BACKBONE), collection.crop, collection.images, notify)
    return calibrate_backbone(loaded, collection.images)
