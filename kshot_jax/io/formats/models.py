"""A photo model and its file. Importing this module does not import JAX."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kshot_jax.backbones.identity import BackboneIdentity
from kshot_jax.data.perceptual_hash import decode_perceptual_hash
from kshot_jax.data.regions import Box, FileItem, FrameCrop, split_fragment
from kshot_jax.io.archive import Arrays, Header, get_finite_array, load_header
from kshot_jax.io.formats.backbone_paths import resolve_adjacent_backbone
from kshot_jax.io.formats.container import (
    MODEL_FORMAT,
    get_frame_crop,
    has_other_hyperparameters,
    open_container,
    parse_backbone_identity,
    save_container,
    serialize_backbone_identity,
)
from kshot_jax.io.paths import PathLike, has_content

if TYPE_CHECKING:
    from kshot_jax.discriminant.learned_prior import LearnedPrior


class Example(NamedTuple):
    """A labelled photo of a model.

    Attributes
    ----------
    label : str
        The photo's class.
    sha256 : str
        The content hash of its file, or of its file and box.
    name : str
        The name of its file and of the parent directory. A region's name ends with its box, as in `#xywh=0,0,8,8`.
    sketch : str
        Its encoded perceptual hash, or an empty string.
    """

    label: str
    sha256: str
    name: str
    sketch: str = ""

    @property
    def box(self) -> Box | None:
        """The box, if the example is a region of a photo."""
        return split_fragment(self.name)[1]


class Photo(NamedTuple):
    """What a model stores of a photo besides its label and content hash."""

    name: str
    features: np.ndarray  # [views, d]
    sketch: str = ""
    unviewed_path: FileItem | None = None  # its file or region, while every view is a copy of the first


class ClassName(NamedTuple):
    """The text embedding of a class's name and description."""

    label: str
    vector: np.ndarray  # [d]
    description: str = ""


class AcceptanceThreshold(NamedTuple):
    """The result of an audit: accept a prediction that is not unknown and has at least `min_probability`."""

    min_probability: float
    max_error_rate: float
    sample_size: int


class Trust(NamedTuple):
    """The fitted probabilities that the class names are informative and that the prior suits the examples."""

    names: float | None = None
    prior: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class PhotoModel:
    """The immutable training data of a photo classifier, from `fit_photos`, `update_model` or `load_model`.

    The classifier is fitted from these fields on first use, so a model can be edited without its photos.

    Attributes
    ----------
    backbone : dict
        The backbone's `name`, the `fingerprint` of its weights, and its `views`.
    examples : tuple of Example
        The labelled photos, sorted.
    features : ndarray of shape (examples, views, d)
        Their embeddings. There may be no examples.
    prior : LearnedPrior or None
        The prior learned from base classes.
    names : tuple of ClassName
        A text embedding for each class, sorted; empty if class names are not used.
    unlabelled : ndarray of shape (m, d) or None
        Embeddings of unlabelled photos.
    acceptance_threshold : AcceptanceThreshold or None
        The threshold that an audit set. Any edit that changes predictions clears it.
    empty_classes : tuple of str
        Classes that have neither a photo nor a text embedding, and so are never predicted.
    embeds_names : bool
        Whether a model that has no class yet will embed class names.
    dropped_hashes : frozenset of str
        The content hashes of photos whose labels an edit removed.
    unviewed_paths : mapping of str to Path or Region
        By content hash, the files of examples of which only the first view is embedded so far. It is not saved.
    """

    backbone: BackboneIdentity
    examples: tuple[Example, ...]
    features: np.ndarray
    prior: "LearnedPrior | None" = None
    names: tuple[ClassName, ...] = ()
    unlabelled: np.ndarray | None = None
    acceptance_threshold: AcceptanceThreshold | None = None
    empty_classes: tuple[str, ...] = ()
    embeds_names: bool = False
    dropped_hashes: frozenset[str] = frozenset()
    unviewed_paths: Mapping[str, FileItem] = field(default_factory=dict)

    @functools.cached_property
    def _classes(self) -> list[str]:
        return sorted({example.label for example in self.examples} | {name.label for name in self.names})

    @property
    def classes(self) -> list[str]:
        """The sorted classes that have a photo or a text embedding."""
        return list(self._classes)

    @property
    def classes_without_photos(self) -> list[str]:
        """The sorted classes that have only a text embedding."""
        return sorted(set(self._classes) - {example.label for example in self.examples})

    @property
    def descriptions(self) -> dict[str, str]:
        """The description, possibly empty, of each of `classes` and `empty_classes`."""
        labels = sorted([*self._classes, *self.empty_classes])
        return dict.fromkeys(labels, "") | {name.label: name.description for name in self.names}

    @property
    def crop(self) -> FrameCrop | None:
        """The part of every whole photo that the model uses, or None."""
        return get_frame_crop(self.backbone)

    @property
    def has_only_regions(self) -> bool:
        """Whether the model has examples, and each is a box in a photo."""
        return bool(self.examples) and all(example.box for example in self.examples)

    @property
    def uses_names(self) -> bool:
        """Whether class names are embedded and used as evidence."""
        return bool(self.names) or self.embeds_names

    @property
    def label_indices(self) -> np.ndarray:
        """The index in `classes` of each example's label, of shape (examples,)."""
        indices = {label: index for index, label in enumerate(self._classes)}
        return np.array([indices[example.label] for example in self.examples], int)

    @property
    def class_vectors(self) -> np.ndarray | None:
        """The text embeddings, of shape (classes, d), with zeros for a class without one; None if none has one."""
        if not self.names:
            return None
        vectors = {name.label: name.vector for name in self.names}
        return np.stack([vectors.get(label, np.zeros_like(self.names[0].vector)) for label in self._classes])

    def __repr__(self) -> str:
        """Summarize the model without its arrays."""
        return f"PhotoModel({len(self.classes)} classes, {len(self.examples)} photos, {self.backbone['name']})"


class ModelFile(NamedTuple):
    """The contents of a model's file."""

    model: PhotoModel
    trust: Trust | None  # None if it was not stored, or was fitted under other hyperparameters
    has_other_hyperparameters: bool
    has_expired_threshold: bool  # an acceptance threshold was stored, under other hyperparameters
    superseded_pending_id: str | None  # the pending-labels file whose edits this one includes or replaces


def serialize_names(names: tuple[ClassName, ...]) -> tuple[Arrays, list[Header]]:
    """Return the array `name_vectors`, if there are names, and the header's `names` list."""
    arrays = {"name_vectors": np.stack([name.vector for name in names])} if names else {}
    return arrays, [{"label": name.label, "description": name.description} for name in names]


def deserialize_names(arrays: Arrays, stored: list[Header], feature_count: int) -> tuple[ClassName, ...]:
    """Invert `serialize_names`."""
    vectors = get_finite_array(arrays, "name_vectors", len(stored), feature_count) if stored else np.zeros((0, 0))
    return tuple(
        ClassName(str(name["label"]), vector, str(name["description"]))
        for name, vector in zip(stored, vectors, strict=True)
    )


def _serialize_example(example: Example) -> Header:
    # Release 0.2.0 reads only the part of a sketch before the colon.
    sketch, _, detail = example.sketch.partition(":")
    stored = {"label": example.label, "sha256": example.sha256, "name": example.name, "sketch": sketch}
    return stored | {"sketch_detail": detail} if detail else stored


def _deserialize_example(stored: Header, version: int) -> Example:
    sketch = (stored["sketch"] or "") if version > 1 else ""
    if sketch:
        decode_perceptual_hash(sketch)
    if "sketch_detail" in stored:
        sketch += ":" + stored["sketch_detail"]
        decode_perceptual_hash(sketch)
    return Example(str(stored["label"]), str(stored["sha256"]), str(stored["name"]), sketch)


def write_model_file(
    model: PhotoModel, path: PathLike, trust: Trust | None = None, superseded_pending_id: str | None = None
) -> None:
    """Write `model` atomically. Optional keys are omitted when they are empty."""
    arrays, names = serialize_names(model.names)
    header: Header = {
        "backbone": serialize_backbone_identity(model.backbone),
        "prior": None,
        "examples": [_serialize_example(example) for example in model.examples],
        "names": names,
    }
    if model.prior:
        from kshot_jax.io.formats.priors import serialize_prior

        prior_arrays, header["prior"] = serialize_prior(model.prior)
        arrays |= prior_arrays
    if model.unlabelled is not None:
        arrays["unlabelled"] = model.unlabelled
    if threshold := model.acceptance_threshold:
        header["acceptance_threshold"] = {
            "min_probability": float(threshold.min_probability),
            "max_error_rate": float(threshold.max_error_rate),
            "sample_size": int(threshold.sample_size),
        }
    optional = {
        "empty_classes": model.empty_classes,
        "dropped": sorted(model.dropped_hashes),
        "trust": trust and {"names": trust.names, "prior": trust.prior},
        "superseded_pending_id": superseded_pending_id,
    }
    header |= {key: value for key, value in optional.items() if value}
    save_container(
        path,
        MODEL_FORMAT,
        {"features": model.features, **arrays},
        header,
        any(example.box for example in model.examples),
    )


def _deserialize_threshold(stored: Header) -> AcceptanceThreshold:
    return AcceptanceThreshold(
        float(stored["min_probability"]), float(stored["max_error_rate"]), int(stored["sample_size"])
    )


def _deserialize_trust(stored: Header) -> Trust:
    return Trust(*(None if stored[key] is None else float(stored[key]) for key in ("names", "prior")))


def read_model_file(path: PathLike, with_prior: bool = True) -> ModelFile:
    """Read a model's file of any version, without its pending labels. Reading the prior imports JAX."""
    with open_container(path, MODEL_FORMAT) as (arrays, header):
        version = header["version"]
        backbone = parse_backbone_identity(header["backbone"])
        examples = tuple(_deserialize_example(example, version) for example in header["examples"])
        prior = None
        if header["prior"] and with_prior:
            from kshot_jax.io.formats.priors import deserialize_prior

            prior = deserialize_prior(arrays, header["prior"])
        feature_count = prior.feature_count if prior else arrays["features"].shape[-1]
        shape = (len(examples), len(backbone["views"]), feature_count)
        unlabelled = None
        if "unlabelled" in arrays:
            unlabelled = get_finite_array(arrays, "unlabelled", len(arrays["unlabelled"]), feature_count)
        # An audit and a fitted trust describe the predictions under the hyperparameters of their time.
        is_stale = has_other_hyperparameters(header)
        threshold = None if is_stale else header.get("acceptance_threshold")
        trust = None if is_stale else header.get("trust")
        model = PhotoModel(
            backbone=resolve_adjacent_backbone(backbone, path),
            examples=examples,
            features=get_finite_array(arrays, "features", *shape) if examples else np.zeros(shape, np.float32),
            prior=prior,
            names=deserialize_names(arrays, header["names"] if version > 1 else [], feature_count),
            unlabelled=unlabelled,
            acceptance_threshold=_deserialize_threshold(threshold) if threshold else None,
            empty_classes=tuple(map(str, header.get("empty_classes", ()))),
            dropped_hashes=frozenset(map(str, header.get("dropped", ()))),
        )
        if len(model.classes) < 2:
            raise ValueError(f"expected at least 2 classes, got {len(model.classes)}")
        return ModelFile(
            model=model,
            trust=_deserialize_trust(trust) if trust else None,
            has_other_hyperparameters=is_stale,
            has_expired_threshold=is_stale and "acceptance_threshold" in header,
            superseded_pending_id=header.get("superseded_pending_id"),
        )


def read_superseded_pending_id(path: PathLike) -> str | None:
    """Read `ModelFile.superseded_pending_id` from the header alone."""
    return load_header(path).get("superseded_pending_id") if has_content(path) else None
