"""One task's inputs, validated and converted to arrays of one library."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from kshot_jax.data.validation import as_features
from kshot_jax.errors import InputError

type _Array = np.ndarray | jax.Array


class TaskData(NamedTuple):
    """The examples of a task, and its optional evidence."""

    x: _Array  # [n, views, d]; queries correspond to the first view
    y: _Array  # [n]
    weights: _Array  # [n]
    class_vectors: _Array | None = None  # [classes, d]
    unlabelled: _Array | None = None  # [m, d]
    class_frequencies: _Array | None = None  # [classes]


def _is_empty(values: Any) -> bool:
    return not values if isinstance(values, list | tuple) else getattr(values, "shape", ())[:1] == (0,)


def _count_axes(values: Any) -> int:
    """Return the number of axes, without converting nested lists, which may be ragged."""
    return 1 + _count_axes(values[0]) if isinstance(values, list | tuple) and values else np.ndim(values)


def _check_array(
    xp: ModuleType, values: ArrayLike, name: str, axes: dict[str, int | None], dtype: DTypeLike | None = None
) -> _Array:
    """Convert `values` to floats with the sizes in `axes`. Only NumPy arrays have their values checked."""
    if xp is np and not _is_empty(values):
        array = as_features(values, name, tuple(axes), keep_double=True)
    else:
        array = xp.asarray(values)
        array = array.astype(xp.promote_types(array.dtype, xp.float32))
    sizes = zip(axes.values(), array.shape, strict=False)
    if array.ndim != len(axes) or any(expected not in (None, actual) for expected, actual in sizes):
        expected_shape = ", ".join(axis if size is None else str(size) for axis, size in axes.items())
        raise InputError(f"{name} must have the shape [{expected_shape}], got {list(array.shape)}.")
    return array if dtype is None or array.dtype == dtype else array.astype(dtype)


def check_weights(xp: ModuleType, values: ArrayLike, name: str, count: int, dtype: DTypeLike) -> _Array:
    """Return `count` non-negative weights that are not all zero."""
    array = _check_array(xp, values, name, {"n": count}, dtype)
    if xp is np and count and (array.min() < 0 or not array.any()):
        raise InputError(f"{name} must not be negative or all zero, got values from {array.min()} to {array.max()}.")
    return array


def check_queries(xp: ModuleType, queries: ArrayLike, feature_count: int, dtype: DTypeLike) -> _Array:
    """Return `queries` as `[queries, feature_count]`."""
    return _check_array(xp, queries, "queries", {"queries": None, "features": feature_count}, dtype)


def build_task_data(
    xp: ModuleType,
    x: ArrayLike,
    y: ArrayLike,
    class_count: int | None,
    class_vectors: ArrayLike | None,
    sample_weight: ArrayLike | None,
    unlabelled: ArrayLike | None,
    class_frequencies: ArrayLike | None,
) -> tuple[TaskData, int]:
    """Validate the arguments of `fit_posterior`, and also return the number of classes.

    A task without examples gets one of weight zero.
    """
    axes = ("examples", "views", "features") if _count_axes(x) == 3 else ("examples", "features")
    features = _check_array(xp, x, "x", dict.fromkeys(axes))
    features = features if features.ndim == 3 else features[:, None]
    count, _, feature_count = features.shape
    dtype = features.dtype
    labels = xp.asarray(y)
    if labels.shape != (count,) or (count and labels.dtype.kind not in "iu"):
        raise InputError(
            f"y must hold {count} integer class indices, got {labels.dtype} of shape {list(labels.shape)}; "
            "KShotClassifier takes any labels."
        )
    vectors = pool = frequencies = None
    if class_vectors is not None:
        vectors = _check_array(xp, class_vectors, "class_vectors", {"classes": class_count, "d": feature_count}, dtype)
        class_count = len(vectors)
    if class_count is None:
        if xp is not np or not count:
            raise InputError("num_classes is required for JAX arrays and for a task without examples, got None.")
        class_count = int(labels.max()) + 1
    if xp is np and count and not 0 <= labels.min() <= labels.max() < class_count:
        raise InputError(
            f"y must hold class indices from 0 to {class_count - 1}, got {labels.min()} to {labels.max()}."
        )
    weights = xp.ones(count, dtype)
    if sample_weight is not None:
        weights = check_weights(xp, sample_weight, "sample_weight", count, dtype)
    if not count:
        features, labels, weights = xp.zeros((1, 1, feature_count), dtype), xp.zeros(1, int), xp.zeros(1, dtype)
    if unlabelled is not None and not _is_empty(unlabelled):
        pool = _check_array(xp, unlabelled, "unlabelled", {"examples": None, "features": feature_count}, dtype)
    if class_frequencies is not None:
        frequencies = check_weights(xp, class_frequencies, "class_frequencies", class_count, dtype)
    return TaskData(features, labels.astype(xp.int32), weights, vectors, pool, frequencies), class_count
