"""The header fields that models, priors and estimators share: format, version, backbone and hyperparameters."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from numpy.typing import ArrayLike

from kshot_jax.backbones.identity import BackboneIdentity
from kshot_jax.data.regions import FrameCrop
from kshot_jax.errors import InputError
from kshot_jax.io.archive import Arrays, Header, load_arrays, save_arrays, wrap_parse_errors
from kshot_jax.io.formats.backbone_paths import redact_backbone_path
from kshot_jax.io.paths import ASSETS_DIRECTORY, PathLike, compute_hash

MODEL_FORMAT = "kshot-model"
PRIOR_FORMAT = "kshot-prior"
ESTIMATOR_FORMAT = "kshot-estimator"
PENDING_FORMAT = "kshot-pending"
_FORMAT_TITLES = {
    MODEL_FORMAT: "a photo model",
    PRIOR_FORMAT: "a prior",
    ESTIMATOR_FORMAT: "a KShotClassifier",
    PENDING_FORMAT: "a pending-labels file",
}
# Version 3 adds regions, and intensity levels and a crop to the views. Other files are version 2, which 0.2.0 reads.
_LATEST_VERSION = 3
_VIEW_DEFAULTS = [0, 0, False, False, False, 0, 0, None]  # The fields of `Preprocessing`.
_VERSION_2_VIEW_LENGTH = 5


def compute_hyperparameter_fingerprint() -> str:
    """Return a hash of the default model's packaged hyperparameters, without importing JAX."""
    return compute_hash(json.loads((ASSETS_DIRECTORY / "classifier-settings.json").read_bytes()))


def has_other_hyperparameters(header: Header) -> bool:
    """Return True if the file was written under other hyperparameters. Files before 0.3.0 record none."""
    return header.get("hyperparameters") != compute_hyperparameter_fingerprint()


def _parse_crop(stored: Sequence[float]) -> FrameCrop:
    left, top, right, bottom, frame_width, frame_height = stored
    crop = FrameCrop(float(left), float(top), float(right), float(bottom), int(frame_width), int(frame_height))
    if not (0 <= crop.left < crop.right < math.inf and 0 <= crop.top < crop.bottom < math.inf and min(crop) >= 0):
        raise ValueError(f"expected a crop of left < right and top < bottom, got {stored}")
    return crop


def _pad_view(view: Sequence[Any]) -> list[Any]:
    padded: list[Any] = [*view, *_VIEW_DEFAULTS[len(view) :]]
    resize, crop, *rest, frame_crop = padded
    return [int(resize), int(crop), *rest, _parse_crop(frame_crop) if frame_crop else None]


def _pad_views(views: list[list[Any]]) -> list[list[Any]]:
    return list(map(_pad_view, views))


def _needs_version_3(views: list[list[Any]]) -> bool:
    return any(any(view[_VERSION_2_VIEW_LENGTH:]) for view in views)


def get_frame_crop(identity: BackboneIdentity) -> FrameCrop | None:
    """Return the crop that the features of whole photos were computed with."""
    crop: FrameCrop | None = _pad_view(identity["views"][0])[-1]
    return crop


def is_same_backbone(first: BackboneIdentity, second: BackboneIdentity) -> bool:
    """Return True if both identities give the same features."""
    return first["fingerprint"] == second["fingerprint"] and _pad_views(first["views"]) == _pad_views(second["views"])


def parse_backbone_identity(stored: Header) -> BackboneIdentity:
    """Validate a header's `backbone` object."""
    identity = BackboneIdentity(
        name=str(stored["name"]), fingerprint=str(stored["fingerprint"]), views=_pad_views(stored["views"])
    )
    if "commit" in stored:
        identity["commit"] = str(stored["commit"])
    return identity


def serialize_backbone_identity(identity: BackboneIdentity) -> BackboneIdentity:
    """Return a header's `backbone` object."""
    length = None if _needs_version_3(identity["views"]) else _VERSION_2_VIEW_LENGTH
    return {**redact_backbone_path(identity), "views": [view[:length] for view in identity["views"]]}


def save_container(
    path: PathLike, file_format: str, arrays: Mapping[str, ArrayLike], header: Header, has_regions: bool = False
) -> None:
    """Write a file of `file_format` in the lowest version that can represent it."""
    backbone = header.get("backbone") or (header.get("prior") or {}).get("backbone")
    version = 3 if has_regions or (backbone and _needs_version_3(backbone["views"])) else 2
    common = {"format": file_format, "version": version, "hyperparameters": compute_hyperparameter_fingerprint()}
    save_arrays(path, arrays, common | header)


@contextmanager
def open_container(path: PathLike, file_format: str) -> Iterator[tuple[Arrays, Header]]:
    """Yield the contents of a file of `file_format`. Parse errors in the block become InputError."""
    arrays, header = load_arrays(path)
    with wrap_parse_errors(path):
        if header.get("format") != file_format:
            title = _FORMAT_TITLES.get(header.get("format", ""), "not a kshot file")
            raise InputError(f"{path} is {title}; expected {_FORMAT_TITLES[file_format]}.")
        if header["version"] > _LATEST_VERSION:
            raise InputError(
                f"{path} has format version {header['version']}, newer than {_LATEST_VERSION}; upgrade kshot_jax."
            )
        yield arrays, header
