"""Splits a collection into cells of similar rows, and finds and smooths over the neighbors within a cell."""

import functools

import numpy as np
from scipy.sparse import csr_array

from kshot_jax.array_ops import invert_positive_definite, l2_normalize, list_chunks, map_in_threads, squared_norms
from kshot_jax.collection.matrices import CHUNK_SIZE, Embedding

_BISECTION_SAMPLE_SIZE = 1024
_BISECTION_STEPS = 5
_MIN_CELL_FRACTION = 0.1
_MIN_WEIGHT = 1e-12


def _multiply_rows(embedding: Embedding, rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return `embedding[rows] @ vector`."""
    return embedding[rows] @ vector if isinstance(embedding, np.ndarray) else embedding.multiply_rows(rows, vector)


def _bisect_rows(embedding: Embedding, max_cell_size: int, rows: np.ndarray) -> list[np.ndarray]:
    """Split `rows` in two by 2-means on a sample of them, unless they fit in one cell."""
    if len(rows) <= max_cell_size:
        return [rows]
    sample = embedding[rows[:: -(-len(rows) // _BISECTION_SAMPLE_SIZE)]]
    sample -= np.ones(len(sample), np.float32) @ sample / len(sample)
    direction = sample[squared_norms(sample).argmax()]
    threshold = 0.0
    for _ in range(_BISECTION_STEPS):
        is_upper = sample @ direction > threshold
        upper_count = int(np.count_nonzero(is_upper))
        upper_sum = is_upper.astype(np.float32) @ sample  # The sample is centered, so the lower sum is its negative.
        upper = upper_sum / max(upper_count, 1)
        lower = -upper_sum / max(len(sample) - upper_count, 1)
        direction = upper - lower
        threshold = direction @ (upper + lower) / 2
    if len(sample) == len(rows):
        scores = sample @ direction
    else:
        chunks = list_chunks(len(rows), CHUNK_SIZE)
        scores = np.concatenate([_multiply_rows(embedding, rows[chunk], direction) for chunk in chunks])
    split = int(len(rows) * min(max(1 - upper_count / len(sample), _MIN_CELL_FRACTION), 1 - _MIN_CELL_FRACTION))
    is_lower = np.zeros(len(rows), bool)
    is_lower[np.argpartition(scores, split)[:split]] = True
    return [rows[is_lower], rows[~is_lower]]


def partition_rows(embedding: Embedding, max_cell_size: int) -> list[np.ndarray]:
    """Return the ascending row indices of each cell, found by bisecting 2-means."""
    cells = [np.arange(len(embedding))]
    while max(map(len, cells)) > max_cell_size:
        splits = map_in_threads(functools.partial(_bisect_rows, embedding, max_cell_size), cells)
        cells = [cell for split in splits for cell in split]
    return cells


def find_neighbors(embedding: np.ndarray, count: int, exponent: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's `count` nearest rows and their weights, which keep a class of fewer rows apart."""
    similarities = embedding @ embedding.T
    # A row weighs as much as its nearest neighbor, not as much as a duplicate.
    np.fill_diagonal(similarities, -1)
    np.fill_diagonal(similarities, np.nextafter(similarities.max(axis=1), np.float32(2)))
    # A threshold from `partition` is three times as fast as `argpartition`, but cannot break ties.
    is_neighbor = similarities >= np.partition(similarities, -count, axis=1)[:, -count, None]
    neighbors: np.ndarray = np.flatnonzero(is_neighbor) % len(embedding)
    if len(neighbors) > count * len(embedding):
        neighbors = np.argpartition(similarities, -count, axis=1)[:, -count:]
    neighbors = neighbors.reshape(-1, count)
    weights = np.maximum(np.take_along_axis(similarities, neighbors, axis=1), 0) ** exponent + _MIN_WEIGHT
    return neighbors, weights / weights.sum(axis=1, keepdims=True)


def create_transition_matrix(neighbors: np.ndarray, weights: np.ndarray) -> csr_array:
    """Return the sparse matrix `[n, n]` that averages over each row's `neighbors[n, k]` with `weights[n, k]`."""
    row_count, count = neighbors.shape
    offsets = np.arange(0, neighbors.size + 1, count, dtype=np.int32)
    return csr_array((weights.ravel(), neighbors.astype(np.int32).ravel(), offsets), (row_count, row_count))


def smooth_embedding(
    embedding: np.ndarray, neighbors: np.ndarray, weights: np.ndarray, diffusion_length: float
) -> np.ndarray:
    """Average each row over a random walk whose first step goes to one of its own `neighbors[n, k]`.

    Later steps follow the symmetrized graph W. With the continuation probability c, they give (1 - c) (I - c W)^-1 Z.
    """
    row_count = len(embedding)
    steps = (diffusion_length / (1 + diffusion_length) * weights).astype(np.float32, copy=False)
    degrees = (weights.sum(axis=1) + np.bincount(neighbors.ravel(), weights.ravel(), row_count)).astype(np.float32)
    laplacian = np.diag(degrees)
    rows = np.arange(row_count)[:, None]
    laplacian[rows, neighbors] -= steps
    laplacian[neighbors, rows] -= steps
    diffused = invert_positive_definite(laplacian) @ (degrees[:, None] * embedding)
    return l2_normalize(embedding + create_transition_matrix(neighbors, steps) @ diffused)
