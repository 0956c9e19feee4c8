"""Validates what a caller passes to `fit_collection`, and encodes it as arrays."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.array_ops import l2_normalize
from kshot_jax.collection.classifier import CollectionTask
from kshot_jax.data.dataset import compute_group_ranks
from kshot_jax.data.validation import as_features, encode_labels
from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.errors import InputError

# The graph takes about 1 kB for each row, and the posterior 4 bytes for each row and class.
MAX_ROW_COUNT = 5_000_000
MAX_PROBABILITY_COUNT = 500_000_000


def check_collection_size(row_count: int, class_count: int = 0) -> None:
    """Raise an InputError if a collection of this size is above the limits."""
    remedy = "Split the collection into parts."
    if row_count > MAX_ROW_COUNT:
        raise InputError(f"A collection must have <= {MAX_ROW_COUNT:,} rows, got {row_count:,}. {remedy}")
    if row_count * class_count > MAX_PROBABILITY_COUNT:
        raise InputError(
            f"rows x classes must be <= {MAX_PROBABILITY_COUNT:,}, got {row_count:,} x {class_count:,}. {remedy}"
        )


def _to_dict(mapping: Any, name: str, contents: str) -> dict[Any, Any]:
    """Accept anything with `items`, such as a pandas Series."""
    if mapping is None:
        return {}
    if not hasattr(mapping, "items"):
        raise InputError(f"{name} must be a mapping from {contents}, got a {type(mapping).__name__}.")
    return dict(mapping.items())


def parse_seed(seed: int) -> int:
    """Return any integer `seed` as one that NumPy accepts."""
    if not isinstance(seed, int | np.integer):
        raise InputError(f"seed must be an integer, got {seed!r}.")
    return int(seed) % 2**64


def parse_labels(labels: Mapping[int, Hashable] | None, row_count: int) -> dict[int, Hashable]:
    """Return `labels` as a dict, or raise an InputError unless it maps row indices to classes."""
    label_by_row = _to_dict(labels, "labels", "row indices to classes")
    for row, label in label_by_row.items():
        if not isinstance(row, int | np.integer) or not 0 <= row < row_count:
            raise InputError(f"The keys of labels must be row indices from 0 to {row_count - 1}, got {row!r}.")
        if label is None:
            raise InputError(f"labels[{row}] must be a class, got None. Leave unlabelled rows out of labels.")
    return label_by_row


def encode_task(
    shape: tuple[int, ...],
    example_count: int,
    labels: Mapping[int, Hashable] | None,
    example_labels: ArrayLike,
    class_vectors: Mapping[Any, ArrayLike] | None,
    prior: LearnedPrior | None,
) -> tuple[np.ndarray, CollectionTask]:
    """Return the sorted classes and the task. `example_labels` belong to the last rows of features of `shape`."""
    vector_by_class = _to_dict(class_vectors, "class_vectors", "classes to vectors")
    row_count = shape[0] - example_count
    feature_count = shape[1]
    label_by_row = parse_labels(labels, row_count)
    example_labels = np.asarray(example_labels)
    if example_labels.shape != (example_count,):
        raise InputError(f"examples must have {example_count} labels, got the shape {list(example_labels.shape)}.")
    if not isinstance(prior, LearnedPrior | None):
        raise InputError(f"prior must come from learn_prior or be None, got a {type(prior).__name__}.")
    if prior is not None and len(prior.metric) != feature_count:
        raise InputError(f"prior was learned on {len(prior.metric)} features, but the collection has {feature_count}.")

    rows = np.array([*label_by_row, *range(row_count, shape[0])], int)
    all_labels: list[Any] = [*label_by_row.values(), *example_labels.tolist(), *vector_by_class]
    classes, indices = encode_labels(all_labels, "labels", (len(all_labels),), 0)
    check_collection_size(row_count, len(classes))

    vectors = np.zeros((len(classes), feature_count), np.float32)
    for index, (label, vector) in zip(indices[len(rows) :], vector_by_class.items(), strict=True):
        if np.shape(vector) != (feature_count,):
            raise InputError(
                f"class_vectors[{label!r}] must have the shape [{feature_count}], got {list(np.shape(vector))}."
            )
        vectors[index] = l2_normalize(as_features(vector, f"class_vectors[{label!r}]", ("features",)).astype(float))

    # Sorting first makes the result independent of the order in which the labels were given.
    by_class = np.lexsort((rows, indices[: len(rows)]))
    ranks = compute_group_ranks(indices[by_class])
    order = by_class[np.argsort(ranks, kind="stable")]
    targets = (indices[order, None] == np.arange(len(classes))).astype(np.float32)
    metric = None if prior is None else np.asarray(prior.metric)
    return classes, CollectionTask(rows[order], targets, vectors if vectors.any() else None, metric)
