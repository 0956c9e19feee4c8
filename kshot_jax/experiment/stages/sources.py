"""Loads `data.source` as features, pixels or image paths, and splits its classes."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from kshot_jax.backbones.registry import Backbone, load_backbone
from kshot_jax.data import cifar100
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.directories import load_directory
from kshot_jax.data.embeddings import PACKAGED_FEATURES, load_embeddings
from kshot_jax.data.splits import ClassSplit, split_classes
from kshot_jax.data.tfds import load_tfds
from kshot_jax.data.views import Preprocessing
from kshot_jax.errors import InputError
from kshot_jax.experiment.config.defaults import PACKAGED_SOURCE
from kshot_jax.experiment.config.settings import needs_class_vectors
from kshot_jax.progress import log_message


def load_configured_backbone(config: ConfigDict) -> Backbone | None:
    """Load `data.backbone` at `data.backbone_size`, or return None if the config names no backbone."""
    if not config.data.backbone:
        return None
    backbone = load_backbone(config.data.backbone)
    size = config.data.backbone_size
    try:
        return backbone.with_views([Preprocessing(size, size)]) if size else backbone
    except ValueError as error:
        raise InputError(f"{config.data.backbone} does not support data.backbone_size={size} ({error}).") from error


def _read_source(source: str, preprocessing: Preprocessing) -> Dataset:
    path = Path(source).expanduser()
    if source == PACKAGED_SOURCE:
        return load_embeddings(PACKAGED_FEATURES)
    if source == "cifar100":
        directory = cifar100.get_data_directory()
        if not (directory / cifar100.ARCHIVE).exists():
            log_message(f"CIFAR-100 (169 MB) will be downloaded to {directory}.")
        return cifar100.load_cifar100()
    if source.startswith("tfds:"):
        return load_tfds(source.removeprefix("tfds:"), preprocessing)
    if source and path.exists():
        return load_directory(path) if path.is_dir() else load_embeddings(path)
    raise InputError(f"data.source must be {PACKAGED_SOURCE}, cifar100, tfds:NAME or an existing path, got '{source}'.")


class SourceLoader:
    """Reads each source once, however many variants use it."""

    def __init__(self) -> None:
        self._read_source = functools.cache(_read_source)

    def load(self, config: ConfigDict) -> tuple[Dataset, ClassSplit]:
        """Return the examples that the config's `data` section selects, and their class split."""
        settings = config.data
        backbone = load_configured_backbone(config)
        preprocessing = backbone.preprocessing if backbone else Preprocessing(settings.image_size, settings.image_size)
        data = self._read_source(settings.source, preprocessing)
        if data.is_features and backbone:
            raise InputError(
                f"{settings.source} holds features already, so data.backbone cannot apply. "
                "Use a source of images, such as --config.data.source=cifar100."
            )
        if needs_class_vectors(config) and data.class_vectors is None and not (backbone and backbone.embed_names):
            raise InputError(
                "Methods with names need class_vectors in the embeddings file, or a data.backbone with a text encoder."
            )
        if settings.only_test:
            if not data.is_test.any():
                raise InputError(f"data.only_test needs test examples, and {settings.source} has none.")
            test = data.subset(data.is_test)
            data = dataclasses.replace(test, is_test=~test.is_test, description=f"the test part of {data.description}")
        if settings.per_class:
            data = data.subset(data.compute_class_ranks() < settings.per_class)
        trained_classes = backbone.trained_classes if backbone else data.trained_classes
        split = split_classes(
            settings.split,
            data.class_names,
            settings.split_seed,
            tuple(name for name in trained_classes if name in data.class_names),
            validation_classes=data.validation_classes,
            test_classes=data.test_classes,
        )
        empty_classes = np.setdiff1d(split.base, data.y[~data.is_test])
        if len(empty_classes):
            raise InputError(f"The base class '{data.class_names[empty_classes[0]]}' has no training examples.")
        return data, split
