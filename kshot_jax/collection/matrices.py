"""Matrices with a row for each item of a large collection, which are decoded a chunk of rows at a time."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from kshot_jax.array_ops import TINY, list_chunks, map_in_threads
from kshot_jax.data.validation import as_features
from kshot_jax.errors import InputError

# Above this many rows, a collection is stored compactly and its features are never copied whole.
MAX_DENSE_ROW_COUNT = 100_000
CHUNK_SIZE = 1024

type Rows = slice | np.ndarray


class LazyMatrix(abc.ABC):
    """A read-only matrix that supports `len`, `matrix[rows]`, `matrix[rows, columns]` and `matrix @ weights`."""

    shape: tuple[int, int]
    dtype: np.dtype
    ndim = 2

    @abc.abstractmethod
    def read_rows(self, rows: Rows) -> np.ndarray:
        """Return the rows that a slice or a vector of indices selects."""

    def __len__(self) -> int:
        """Return the number of rows."""
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        """Decode the rows that a slice, an integer, a mask or an array of indices selects."""
        if isinstance(index, tuple):
            return self[index[0]][..., index[1]]
        if isinstance(index, slice):
            return self.read_rows(index)
        rows = np.asarray(index)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.intp, copy=False)
        return self.read_rows(rows.ravel()).reshape(*rows.shape, self.shape[1])

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        """Multiply a chunk of rows at a time."""
        return map_rows(lambda rows: rows @ weights, self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Decode the whole matrix."""
        return np.asarray(self[:], dtype)


type Matrix = np.ndarray | LazyMatrix


def map_rows(function: Callable[[np.ndarray], np.ndarray], matrix: Matrix) -> np.ndarray:
    """Apply a row-wise `function` to the chunks of `matrix` on all cores, and concatenate the results."""
    return np.concatenate(map_in_threads(lambda chunk: function(matrix[chunk]), list_chunks(len(matrix), CHUNK_SIZE)))


class QuantizedMatrix(LazyMatrix):
    """Equally wide blocks of columns as 8-bit `values[n, blocks, width]`, with `scales[n, blocks, 1]`.

    A block of 320 columns is rounded by about 1% of its norm.
    """

    def __init__(self, values: np.ndarray, scales: np.ndarray) -> None:
        """Refer to the two arrays."""
        self.values = values
        self.scales = scales
        self.shape = (len(values), values.shape[1] * values.shape[2])
        self.dtype = scales.dtype

    def read_rows(self, rows: Rows) -> np.ndarray:
        """Return the selected rows in float32."""
        decoded = self.values[rows].astype(np.float32)
        decoded *= self.scales[rows]
        return decoded.reshape(len(decoded), self.shape[1])

    def multiply_rows(self, rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Return `self[rows] @ vector` for a matrix of one block, scaling the products instead of the rows."""
        return (self.values[rows, 0].astype(np.float32) @ vector) * self.scales[rows, 0, 0]

    def __setitem__(self, rows: Rows, values: np.ndarray) -> None:
        """Round and store the selected rows."""
        blocks = values.reshape(len(values), *self.values.shape[1:])
        scales = np.abs(blocks).max(axis=2, keepdims=True) / np.iinfo(np.int8).max + TINY
        self.scales[rows] = scales
        self.values[rows] = np.rint(blocks / scales).astype(np.int8)


type Embedding = np.ndarray | QuantizedMatrix


def allocate_embedding(row_count: int, rank: int) -> tuple[Embedding, Embedding, Embedding]:
    """Return an uninitialized matrix `[row_count, 2 * rank]`, and views of its left and right halves."""
    if row_count <= MAX_DENSE_ROW_COUNT:
        dense = np.empty((row_count, 2 * rank), np.float32)
        return dense, dense[:, :rank], dense[:, rank:]
    values = np.empty((row_count, 2, rank), np.int8)
    scales = np.empty((row_count, 2, 1), np.float32)
    left, right = map(QuantizedMatrix, np.hsplit(values, 2), np.hsplit(scales, 2))
    return QuantizedMatrix(values, scales), left, right


def as_collection_rows(values: ArrayLike, name: str) -> np.ndarray:
    """Return `values` as a matrix. A large array of numbers is returned as it is, without checking its values."""
    is_matrix = isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind in "fiub" and values.size
    if is_matrix and np.shape(values)[0] > MAX_DENSE_ROW_COUNT:
        return np.asarray(values)
    return as_features(values, name, ("rows", "features"), keep_double=True)


def get_compute_dtype(rows: np.ndarray) -> np.dtype:
    """Return float32 for narrow floats, and otherwise float64, which features with a large offset need."""
    return np.dtype(np.float32 if rows.dtype.kind == "f" and rows.itemsize <= 4 else np.float64)


class FeatureMatrix(LazyMatrix):
    """The caller's `rows[n, d]` followed by `examples[e, d]`, in which single rows are pulled toward `origin[d]`."""

    def __init__(self, rows: np.ndarray, examples: np.ndarray) -> None:
        """Refer to the two arrays, without pulling in any row yet."""
        self.rows = rows
        self.examples = examples
        self.shape = (len(rows) + len(examples), rows.shape[1])
        self.dtype = get_compute_dtype(rows)
        self.origin = np.zeros(rows.shape[1], self.dtype)
        self.shrinkage = np.ones(len(self))  # the factor on each row's distance from the origin

    def read_rows(self, rows: Rows) -> np.ndarray:
        """Return the selected rows. The result may be a view of the caller's array."""
        indices = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        shrinkage = self.shrinkage[indices]
        indices = indices % len(self)
        is_example = indices >= len(self.rows)
        if is_example.any():
            result = self.rows[np.where(is_example, 0, indices)].astype(self.dtype, copy=False)
            result[is_example] = self.examples[indices[is_example] - len(self.rows)]
        else:
            is_range = isinstance(rows, slice) and rows.step is None and len(indices)
            result = self.rows[slice(indices[0], indices[-1] + 1) if is_range else indices].astype(
                self.dtype, copy=False
            )
        if (is_outlier := shrinkage < 1).any():
            result = result.copy()
            result[is_outlier] = self.origin + (result[is_outlier] - self.origin) * shrinkage[is_outlier, None]
        return result

    def read_finite_rows(self, rows: Rows) -> np.ndarray:
        """Return the selected rows, or raise an InputError if one holds NaN or infinity."""
        values = self[rows]
        if not (is_finite := np.isfinite(values)).all():
            row, column = np.argwhere(~is_finite)[0]
            raise InputError(f"features holds NaN or infinity at [{np.arange(len(self))[rows][row]}, {column}].")
        return values
