"""Validation of the arrays that users pass in."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.errors import InputError


def stack_vector_column(values: Any) -> Any:
    """Convert a data frame's column of vectors to a matrix, and return anything else unchanged."""
    shape = getattr(values, "shape", None)
    if not shape or shape[1:] not in ((), (1,)):
        return values
    cells = np.asarray(values).ravel()
    if not len(cells) or not isinstance(cells[0], np.ndarray | list):
        return values
    for row, cell in enumerate(cells):
        if np.shape(cell) != np.shape(cells[0]):
            raise InputError(f"The vector in row {row} is missing or does not have the shape {np.shape(cells[0])}.")
    return np.stack(list(cells))


def check_label_types(labels: object, name: str) -> None:
    """Reject a list that mixes strings with other values, since NumPy would turn a NaN into the class 'nan'."""
    if isinstance(labels, list | tuple) and len({isinstance(label, str) for label in labels}) > 1:
        raise InputError(f"{name} has missing labels, or labels of mixed types.")


def as_features(
    values: ArrayLike, name: str, axes: tuple[str, ...] = ("examples", "features"), keep_double: bool = False
) -> np.ndarray:
    """Return `values` as a finite, non-empty float32 array with the named `axes`.

    With `keep_double`, anything wider than float32 becomes float64, which features with a large offset need.
    """
    if hasattr(values, "toarray"):
        raise InputError(f"{name} must be dense, got a sparse matrix; pass {name}.toarray().")
    values = stack_vector_column(values)
    try:
        array = np.asarray(values)
        if array.dtype.kind == "c":
            raise TypeError("they are complex")
        is_double = keep_double and array.dtype not in (np.float16, np.float32)
        with np.errstate(over="ignore"):
            array = array.astype(np.float64 if is_double else np.float32, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers ({error}).") from error
    if array.ndim != len(axes):
        raise InputError(f"{name} must have the shape [{', '.join(axes)}], got {list(array.shape)}.")
    if not array.size:
        raise InputError(f"{name} has no {axes[array.shape.index(0)]}.")
    flat = array.ravel(order="K")
    # One dot product is several times faster than `isfinite`, and any NaN or infinity propagates to it.
    with np.errstate(over="ignore", invalid="ignore"):
        is_finite = np.isfinite(flat @ flat) or np.isfinite(flat).all()
    if not is_finite:
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise InputError(f"{name} holds NaN or infinity (or a number beyond float32), first at {index}.")
    return array


def encode_labels(
    labels: ArrayLike, name: str, shape: tuple[int, ...], min_class_count: int = 2
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct `labels`, and each label's index among them as an array of `shape`."""
    check_label_types(labels, name)
    array = np.asarray(labels)
    array = array[..., 0] if array.shape == (*shape, 1) else array
    if array.shape != shape:
        raise InputError(f"{name} must have the shape {list(shape)}, one label per example, got {list(array.shape)}.")
    try:
        classes, indices = np.unique(array, return_inverse=True)
    except TypeError as error:
        raise InputError(f"{name} has missing labels, or labels of mixed types.") from error
    if np.any(classes != classes):
        raise InputError(f"{name} holds NaN.")
    if len(classes) < min_class_count:
        raise InputError(f"{name} holds only one class; at least two are needed.")
    return classes, indices.reshape(shape).astype(np.int32)
