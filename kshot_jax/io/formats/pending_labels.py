"""`MODEL.pending`: the labelling page's edits that are not in the model's file yet."""

import secrets
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kshot_jax.backbones.identity import BackboneIdentity
from kshot_jax.data.regions import parse_item, split_fragment
from kshot_jax.io.archive import get_finite_array
from kshot_jax.io.formats.backbone_paths import resolve_adjacent_backbone
from kshot_jax.io.formats.container import (
    PENDING_FORMAT,
    open_container,
    parse_backbone_identity,
    save_container,
    serialize_backbone_identity,
)
from kshot_jax.io.formats.models import ClassName, Photo, deserialize_names, serialize_names
from kshot_jax.io.paths import PathLike


class ModelDelta(NamedTuple):
    """The new values of a model's entries, with None for a removed entry. Applying a delta is idempotent."""

    labels: dict[str, str | None]  # by content hash
    classes: dict[str, str | None]  # the description of each class
    photos: dict[str, Photo]  # by content hash: photos that the model lacks, or that replace the model's
    names: tuple[ClassName, ...] = ()  # text embeddings that the model lacks
    use_names: bool | None = None  # None keeps the model's setting


class PendingLabels(NamedTuple):
    """The contents of a pending-labels file."""

    backbone: BackboneIdentity
    delta: ModelDelta
    file_id: str  # differs between any two writes


def compose_deltas(older: ModelDelta, newer: ModelDelta) -> ModelDelta:
    """Return the delta that has the effect of `older` followed by `newer`."""
    labels = older.labels | newer.labels
    photos = {key: photo for key, photo in (older.photos | newer.photos).items() if labels.get(key, "") is not None}
    names = {name.label: name for name in older.names + newer.names}
    use_names = older.use_names if newer.use_names is None else newer.use_names
    return ModelDelta(labels, older.classes | newer.classes, photos, tuple(names.values()), use_names)


def get_pending_path(model_path: PathLike) -> Path:
    """Return the path of a model's pending-labels file. A symbolic link shares the file of its target."""
    path = Path(model_path)
    # Release 0.2.0 wrote the file beside the link.
    if path.is_symlink() and not Path(f"{path}.pending").exists():
        path = path.resolve()
    return Path(f"{path}.pending")


def write_pending_labels(model_path: PathLike, backbone: BackboneIdentity, delta: ModelDelta) -> None:
    """Replace the model's pending-labels file atomically."""
    arrays, names = serialize_names(delta.names)
    arrays["features"] = np.array([photo.features for photo in delta.photos.values()], np.float32)
    header = {
        "id": secrets.token_hex(8),
        "backbone": serialize_backbone_identity(backbone),
        "labels": delta.labels,
        "classes": delta.classes,
        "photos": [
            [key, photo.name, photo.sketch, photo.unviewed_path and str(photo.unviewed_path)]
            for key, photo in delta.photos.items()
        ],
        "names": names,
        "use_names": delta.use_names,
    }
    has_regions = any(split_fragment(photo.name)[1] for photo in delta.photos.values())
    save_container(get_pending_path(model_path), PENDING_FORMAT, arrays, header, has_regions)


def _parse_entries(stored: dict[str, object]) -> dict[str, str | None]:
    return {key: None if value is None else str(value) for key, value in stored.items()}


def read_pending_labels(model_path: PathLike) -> PendingLabels | None:
    """Read the model's pending-labels file, if there is one."""
    path = get_pending_path(model_path)
    try:
        modification_time = path.stat().st_mtime_ns
        with open_container(path, PENDING_FORMAT) as (arrays, header):
            backbone = parse_backbone_identity(header["backbone"])
            shape = (len(header["photos"]), len(backbone["views"]), arrays["features"].shape[-1])
            features = get_finite_array(arrays, "features", *shape) if header["photos"] else np.zeros(shape)
            photos = {
                str(key): Photo(str(name), views, str(sketch), parse_item(file) if file else None)
                for (key, name, sketch, file), views in zip(header["photos"], features, strict=True)
            }
            name_width = arrays["name_vectors"].shape[-1] if header.get("names") else 0
            delta = ModelDelta(
                labels=_parse_entries(header["labels"]),
                classes=_parse_entries(header["classes"]),
                photos=photos,
                names=deserialize_names(arrays, header.get("names", []), name_width),
                use_names=header.get("use_names"),
            )
            file_id = str(header.get("id", modification_time))  # Release 0.2.0 wrote no id.
            return PendingLabels(resolve_adjacent_backbone(backbone, model_path), delta, file_id)
    except (OSError, ValueError):
        if path.exists():
            raise
        return None  # There is no file, or a writer has just merged it into the model.
