"""The part of a collection's model that does not depend on labels: its embedding and its neighbor graph.

Principal components come from a sample of rows, and neighbors from a cell of similar rows, so that time and memory
grow linearly.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from kshot_jax.array_ops import list_chunks, map_in_threads, squared_norms
from kshot_jax.collection.cells import create_transition_matrix, find_neighbors, partition_rows, smooth_embedding
from kshot_jax.collection.hyperparameters import GraphHyperparameters, load_collection_hyperparameters
from kshot_jax.collection.matrices import (
    CHUNK_SIZE,
    Embedding,
    FeatureMatrix,
    Matrix,
    allocate_embedding,
    as_collection_rows,
    get_compute_dtype,
)
from kshot_jax.collection.projection import find_blocks, fit_projections, project_rows
from kshot_jax.data.validation import as_features
from kshot_jax.errors import InputError

_SAMPLE_SIZE = 2048
_MAX_CELL_SIZE = 1024
# Smoothing costs the square of the cell size for each row, so a quantized collection has smaller cells.
_MAX_QUANTIZED_CELL_SIZE = 512
_CELLS_PER_BATCH = 4
# A row farther from the median than this many median distances is a corrupt row, and is pulled in to that distance.
_MAX_RELATIVE_DISTANCE = 8.0


class RowBatch(NamedTuple):
    """Rows whose neighbors are all among them, so that they can be processed without the others."""

    rows: np.ndarray  # [b]
    transitions: csr_array  # [b, b]: averages over each row's neighbors


class CollectionGraph(NamedTuple):
    """A collection's rows, followed by any labelled examples from outside it, in the model's coordinates.

    Above 100,000 rows, `features` and `embedding` are lazy matrices, which decode the rows that an index selects, and
    multiply by `@` a chunk at a time. The embedding is then stored in 8 bits.

    Attributes
    ----------
    features : array of shape [n + e, d]
    center : array of shape [d]
    radius : float
        The median distance of a row from the center.
    embedding : array of shape [n + e, 2 r]
        Each row's unit vector averaged over its neighborhood, and then the unit vector itself.
    block_masks : array of shape [2 blocks, 2 r]
        The columns of `embedding` that belong to each block of features, smoothed and then plain.
    neighbors : array of shape [n + e, k]
        The indices of each row's nearest rows, itself included.
    neighbor_weights : array of shape [n + e, k]
        Their weights, which sum to 1 for each row.
    example_count : int
        The number e of rows from outside the collection.
    batches : tuple
        A partition of the rows that separates no row from its neighbors.
    """

    features: Matrix
    center: np.ndarray
    radius: float
    embedding: Matrix
    block_masks: np.ndarray
    neighbors: np.ndarray
    neighbor_weights: np.ndarray
    example_count: int
    batches: tuple[RowBatch, ...]

    @property
    def row_count(self) -> int:
        """The number n of rows of the collection."""
        return len(self.embedding) - self.example_count


def _measure_distances(features: FeatureMatrix, rows: np.ndarray) -> np.ndarray:
    """Return the distances of `rows` from the origin of `features`, in float64 so that they cannot overflow."""
    return np.sqrt(squared_norms(features.read_finite_rows(rows).astype(float) - features.origin))


def _clip_outliers(features: FeatureMatrix, rows: np.ndarray, radius: float) -> None:
    """Pull the corrupt ones among `rows`, which are not yet pulled in, to the distance `radius` from the origin."""
    distances = _measure_distances(features, rows)
    is_outlier = distances > _MAX_RELATIVE_DISTANCE * radius
    features.shrinkage[rows[is_outlier]] = radius / distances[is_outlier]


def _connect_cells(
    smoothed: Embedding, plain: Embedding, hyperparameters: GraphHyperparameters
) -> tuple[np.ndarray, np.ndarray, tuple[RowBatch, ...]]:
    """Fill `smoothed` from `plain`, and return the neighbors, their weights and the batches."""
    row_count = len(plain)
    cell_size = _MAX_CELL_SIZE if isinstance(plain, np.ndarray) else _MAX_QUANTIZED_CELL_SIZE
    neighbor_count = min(1 + int(hyperparameters.neighbor_rate * min(row_count, cell_size) ** 0.5), row_count)
    neighbors = np.empty((row_count, neighbor_count), np.int32)
    weights = np.empty(neighbors.shape, np.float32)

    def connect_cell(cell: np.ndarray) -> np.ndarray:
        embedding = plain[cell]
        nearest, cell_weights = find_neighbors(embedding, neighbor_count, hyperparameters.similarity_exponent)
        smoothed[cell] = smooth_embedding(embedding, nearest, cell_weights, hyperparameters.diffusion_length)
        neighbors[cell] = cell[nearest]
        weights[cell] = cell_weights
        return nearest

    def connect_batch(cells: tuple[np.ndarray, ...]) -> RowBatch:
        offsets = itertools.accumulate(map(len, cells), initial=0)
        nearest = np.concatenate([connect_cell(cell) + offset for cell, offset in zip(cells, offsets, strict=False)])
        rows = np.concatenate(cells)
        return RowBatch(rows, create_transition_matrix(nearest, weights[rows]))

    cells = partition_rows(plain, cell_size)
    batches = map_in_threads(
        connect_batch, [tuple(cells[chunk]) for chunk in list_chunks(len(cells), _CELLS_PER_BATCH)]
    )
    return neighbors, weights, tuple(batches)


def _compute_graph(features: FeatureMatrix, hyperparameters: GraphHyperparameters) -> CollectionGraph:
    """Build the graph in one pass over `features`, which also finds the corrupt rows and any NaN."""
    row_count = len(features)
    sample = np.sort(np.random.default_rng(0).permutation(row_count)[:_SAMPLE_SIZE])
    sample_rows = features.read_finite_rows(sample)
    blocks = find_blocks(sample_rows)
    features.origin = np.median(sample_rows, axis=0)
    distances = _measure_distances(features, sample)
    radius = float(np.median(distances[distances > 0])) if distances.any() else 1.0
    _clip_outliers(features, sample, radius)
    center = features[sample].mean(axis=0, dtype=float).astype(features.dtype)

    def standardize(rows: np.ndarray) -> np.ndarray:
        centered = rows - center
        centered /= radius
        return centered.astype(np.float32, copy=False)

    projections = fit_projections(standardize(features[sample]), blocks, hyperparameters.whitening)
    block_ranks = [projection.axes.shape[1] for projection in projections]
    embedding, smoothed, plain = allocate_embedding(row_count, sum(block_ranks))
    # By the triangle inequality, a row within this distance of the center is not corrupt.
    safe_distance = _MAX_RELATIVE_DISTANCE - np.linalg.norm(standardize(features.origin))

    def project_chunk(chunk: slice) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            centered = standardize(features[chunk])
            is_safe = np.sqrt(squared_norms(centered)) <= safe_distance
        if len(suspects := np.flatnonzero(~is_safe)):
            _clip_outliers(features, chunk.start + suspects, radius)
            centered[suspects] = standardize(features[chunk.start + suspects])
        plain[chunk] = project_rows(centered, projections)

    map_in_threads(project_chunk, list_chunks(row_count, CHUNK_SIZE))
    neighbors, weights, batches = _connect_cells(smoothed, plain, hyperparameters)
    block_masks = np.repeat(np.eye(2 * len(blocks), dtype=np.float32), 2 * block_ranks, axis=1)
    stored = features[:] if isinstance(embedding, np.ndarray) else features
    example_count = len(features.examples)
    return CollectionGraph(stored, center, radius, embedding, block_masks, neighbors, weights, example_count, batches)


def parse_features(features: ArrayLike | CollectionGraph, example_features: ArrayLike | None) -> FeatureMatrix:
    """Join a collection's rows and the examples from outside it, without copying or reading a large collection."""
    if not isinstance(features, CollectionGraph):
        rows = as_collection_rows(features, "features")
    elif isinstance(features.features, FeatureMatrix):
        rows = features.features.rows
    else:
        rows = features.features[: features.row_count]
    examples = rows[:0]
    if example_features is not None and np.size(example_features):
        examples = as_features(example_features, "examples", keep_double=True).astype(get_compute_dtype(rows))
        if examples.shape[1] != rows.shape[1]:
            raise InputError(f"examples must have {rows.shape[1]} features, got {examples.shape[1]}.")
    return FeatureMatrix(rows, examples)


def update_graph(previous: object, features: FeatureMatrix, hyperparameters: GraphHyperparameters) -> CollectionGraph:
    """Return `previous` if it is a graph with the examples of `features`, and otherwise build the graph."""
    if isinstance(previous, CollectionGraph) and np.array_equal(
        previous.features[len(features.rows) :], features.examples
    ):
        return previous
    return _compute_graph(features, hyperparameters)


def build_graph(
    features: ArrayLike | CollectionGraph,
    example_features: ArrayLike | None = None,
    hyperparameters: GraphHyperparameters | None = None,
) -> CollectionGraph:
    """Build the graph of `features[n, d]` and `example_features[e, d]`, or reuse a graph with the same examples."""
    hyperparameters = hyperparameters or load_collection_hyperparameters().graph
    return update_graph(features, parse_features(features, example_features), hyperparameters)
