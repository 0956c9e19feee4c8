"""Selects the rows whose labels are worth most, by uncertainty-weighted coverage.

A row costs `uncertainty * (1 - k)`, where k is its largest kernel value with a labelled row. Each selected row lowers
the total cost most. With equal uncertainties that covers the collection; as the posterior sharpens, the selection
moves to its errors. A selected row covers its neighbors, so a batch never holds many similar rows.
"""

import heapq

import numpy as np

from kshot_jax.array_ops import squared_norms
from kshot_jax.collection.matrices import Matrix

# Each round compares only a sample of this size with itself, so time and memory grow linearly with the collection.
_SAMPLE_SIZE = 2048
_ROWS_PER_ROUND = 128
_CHUNK_SIZE = 4096
_DUPLICATE_SQUARED_DISTANCE = 2e-5  # Unit vectors this close differ only by rounding.


def _sample_by_priority(weights: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw rows in proportion to `weights`, with the total weight that each represents (priority sampling)."""
    rows = np.flatnonzero(weights)
    if len(rows) <= _SAMPLE_SIZE:
        return rows, weights[rows]
    priorities = weights[rows] / (1 - rng.random(len(rows)))
    order = np.argpartition(-priorities, _SAMPLE_SIZE)
    rows = rows[order[:_SAMPLE_SIZE]]
    return rows, np.maximum(weights[rows], priorities[order[_SAMPLE_SIZE]])


def _compute_kernel(first: np.ndarray, second: np.ndarray, sharpness: float) -> np.ndarray:
    """Return (1 + t) exp(-t), where t is `sharpness` times the cosine distance. It is exactly 1 for duplicates.

    It is flat at t = 0, so that the noise within a large, covered cluster does not outweigh a small, uncovered one.
    """

    def compute_squared_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return squared_norms(left)[:, None] + squared_norms(right) - 2 * (left @ right.T)

    smoothed, plain = map(compute_squared_distances, np.hsplit(first, 2), np.hsplit(second, 2))
    scaled = sharpness / 4 * (smoothed + plain)
    return np.where(plain < _DUPLICATE_SQUARED_DISTANCE, 1, (1 + scaled) * np.exp(-scaled))


def _select_greedily(
    kernel: np.ndarray, coverage: np.ndarray, weights: np.ndarray, represented: np.ndarray, count: int
) -> list[int]:
    """Maximize the weighted coverage lazily: gains only shrink, so one is recomputed only when its old value leads."""

    def compute_gains(rows: int | slice) -> np.ndarray:
        # A row covers itself fully, but not the other rows that it represents.
        excess = (represented[rows] - weights[rows]) * (1 - coverage[rows])
        return np.maximum(kernel[rows] - coverage, 0) @ represented - excess

    queue = [(-gain, row) for row, gain in enumerate(compute_gains(slice(None)).tolist())]
    heapq.heapify(queue)
    selected: list[int] = []
    while queue and len(selected) < count:
        _, row = heapq.heappop(queue)
        if coverage[row] >= 1:
            continue
        gain = float(compute_gains(row))
        if queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, row))
        else:
            selected.append(row)
            coverage = np.maximum(coverage, kernel[row])
    return selected


def select_rows(
    embedding: Matrix, uncertainty: np.ndarray, covered: np.ndarray, count: int, kernel_sharpness: float, seed: int
) -> np.ndarray:
    """Return at most `count` rows of `embedding[n, r]`, the most useful first.

    The rows with the indices `covered` count as labelled. Neither they, their duplicates, duplicates of another
    selected row nor rows of zero `uncertainty[n]` are selected.
    """
    rng = np.random.default_rng(seed)
    uncertainty = uncertainty.astype(np.float32)
    uncertainty[covered] = 0
    selected = np.zeros(0, int)
    while len(selected) < count and uncertainty.any():
        rows, represented = _sample_by_priority(uncertainty, rng)
        sample = embedding[rows]
        anchors = np.append(covered, selected)
        coverage = np.zeros(len(rows), np.float32)
        for start in range(0, len(anchors), _CHUNK_SIZE):
            kernel = _compute_kernel(embedding[anchors[start : start + _CHUNK_SIZE]], sample, kernel_sharpness)
            coverage = np.maximum(coverage, kernel.max(axis=0))
        kernel = _compute_kernel(sample, sample, kernel_sharpness)
        round_count = min(count - len(selected), _ROWS_PER_ROUND)
        indices = _select_greedily(kernel, coverage, uncertainty[rows], represented.astype(np.float32), round_count)
        selected = np.append(selected, rows[indices])
        uncertainty[rows[indices]] = 0
        uncertainty[rows[coverage >= 1]] = 0
    return selected
