"""Projects each block of a collection's features on its partially whitened principal components."""

import itertools
from typing import NamedTuple

import numpy as np

from kshot_jax.array_ops import l2_normalize, squared_norms

_MAX_BLOCK_RANK = 160
# The spread of the squared norm at a block's end, relative to that inside it. Rounding to float16 stays below this.
_BOUNDARY_TOLERANCE = 0.02
_MIN_BLOCK_WIDTH = 16
_RANK_TOLERANCE = 1e-6


class BlockProjection(NamedTuple):
    """The map from one block of centered features to its part of the embedding."""

    columns: slice
    axes: np.ndarray  # [width, rank]
    norm: float  # of the block's part; the squares sum to 1 over the blocks


def find_blocks(rows: np.ndarray) -> list[slice]:
    """Split the columns of `rows[n, d]` where the norm so far is constant, as it is after each normalized embedding."""
    width = rows.shape[1]
    cumulative = np.cumsum(np.square(rows, dtype=float), axis=1)
    deviations = np.median(np.abs(cumulative - np.median(cumulative, axis=0)), axis=0)
    boundaries = [0]
    for column in range(_MIN_BLOCK_WIDTH, width - _MIN_BLOCK_WIDTH + 1 if len(rows) > _MIN_BLOCK_WIDTH else 0):
        block = deviations[boundaries[-1] : column]
        is_minimum = len(block) >= _MIN_BLOCK_WIDTH and block[-1] <= deviations[column]
        if is_minimum and block[-1] < _BOUNDARY_TOLERANCE * block.max():
            boundaries.append(column)
    return [slice(start, stop) for start, stop in itertools.pairwise([*boundaries, width])]


def _fit_axes(centered: np.ndarray, whitening: float) -> tuple[np.ndarray, float]:
    """Return one block's partially whitened principal axes `[width, rank]`, and its unnormalized prior variance."""
    is_wide = len(centered) < centered.shape[1]
    values, vectors = np.linalg.eigh(centered @ centered.T if is_wide else centered.T @ centered)
    kept = np.flatnonzero(values > _RANK_TOLERANCE * values[-1])[-_MAX_BLOCK_RANK:]
    if not len(kept):
        return np.zeros((centered.shape[1], 1), np.float32), 0.0
    axes = l2_normalize(vectors[:, kept].T @ centered).T if is_wide else vectors[:, kept]
    fractions = values[kept] / values.sum()
    # The geometric mean of the block's variance and its effective rank: three colors must not outweigh an embedding.
    variance = np.sqrt(values.sum() / np.sum(fractions**2))
    return axes / np.sqrt(1 + whitening * fractions), float(variance)


def fit_projections(centered: np.ndarray, blocks: list[slice], whitening: float) -> list[BlockProjection]:
    """Fit the projection of each of `blocks` to the sample `centered[m, d]`."""
    fits = [_fit_axes(centered[:, block], whitening) for block in blocks]
    total_variance = sum(variance for _, variance in fits) or 1.0
    pairs = zip(blocks, fits, strict=True)
    return [BlockProjection(block, axes, (variance / total_variance) ** 0.5) for block, (axes, variance) in pairs]


def project_rows(centered: np.ndarray, projections: list[BlockProjection]) -> np.ndarray:
    """Return the unit vector `[n, rank]` of each of the rows `centered[n, d]`."""
    parts = []
    for columns, axes, norm in projections:
        part = centered[:, columns] @ axes
        squared = squared_norms(part)[:, None]
        part *= norm / np.sqrt(squared + (squared == 0))
        parts.append(part)
    return np.concatenate(parts, axis=1)
