"""Discounts duplicates and near-duplicates, so that together they have the weight of one example."""

from typing import NamedTuple

import numpy as np

from kshot_jax.array_ops import WEIGHT_EPSILON, Array, Scalar, apply_in_chunks, scalar_exp, squared_norms
from kshot_jax.discriminant.hyperparameters import Hyperparameters

# Above this many examples, statistics are measured on a subsample and duplicates are searched in sorted blocks.
_MAX_EXACT_COUNT = 256
_BLOCK_SIZE = 48
_CHUNK_SIZE = 1024
# The squared distance between exact duplicates after rounding, relative to the typical one.
_ROUNDING_TOLERANCE = 1e-5


class Subsample(NamedTuple):
    """Rows that represent a larger set, and their weights."""

    rows: Array
    weights: Array


def compute_duplicate_radius(hyperparameters: Hyperparameters, variances: Array) -> Scalar:
    """Return the relative squared distance of near-duplicates, which shrinks if few features hold the variance."""
    fractions = variances / (variances.sum() + WEIGHT_EPSILON)
    decay = scalar_exp(-hyperparameters.duplicate_radius_decay() * (fractions @ fractions))
    return hyperparameters.duplicate_radius() * decay + _ROUNDING_TOLERANCE


def select_subsample(z: Array, weights: Array) -> Subsample:
    """Return all rows of a small `z`, or else a systematic sample by norm, which does not depend on row order."""
    xp = z.__array_namespace__()
    if len(z) <= _MAX_EXACT_COUNT:
        return Subsample(xp.arange(len(z)), weights)
    size = min(max(_MAX_EXACT_COUNT, len(z) // 8), 4 * _MAX_EXACT_COUNT)
    order = xp.argsort(squared_norms(z))
    totals = xp.cumsum(weights[order])
    indices = xp.searchsorted(totals, (xp.arange(size) + 0.499) / size * totals[-1])
    return Subsample(order[indices], xp.minimum(totals[-1] / size, 1) * xp.ones(size, z.dtype))


def _compute_similarities(a: Array, b: Array, radius: Scalar) -> Array:
    """Return a kernel between the rows of `a` and `b`: one for duplicates, and near zero beyond `radius`."""
    xp = a.__array_namespace__()
    distances = (squared_norms(a)[..., None] / 2 - a @ b.mT) + squared_norms(b)[..., None, :] / 2
    return xp.exp(-(xp.minimum(distances / radius, 8) ** 2))


def _sum_duplicates_in_blocks(z: Array, y: Array, weights: Array, radius: Scalar) -> Array:
    """Sort by class and norm, and sum the weights of each row's duplicates in its own and the adjacent blocks."""
    xp = z.__array_namespace__()
    order = xp.lexsort((squared_norms(z), y))
    padding = (0, -len(y) % _BLOCK_SIZE)
    blocks = xp.pad(order, padding).reshape(-1, _BLOCK_SIZE)
    weights = xp.pad(weights[order], padding).reshape(-1, _BLOCK_SIZE, 1)
    z = z[blocks]
    y = y[blocks]
    within = _compute_similarities(z, z, radius) * (y[..., None] == y[:, None])
    across = _compute_similarities(z[:-1], z[1:], radius) * (y[:-1, :, None] == y[1:, None])
    from_next = xp.concatenate([across @ weights[1:], 0 * weights[:1]])
    from_previous = xp.concatenate([0 * weights[:1], across.mT @ weights[:-1]])
    return (within @ weights + from_next + from_previous).reshape(-1)[xp.argsort(order)]


def _sum_duplicates_by_landmarks(z: Array, y: Array, weights: Array, radius: Scalar, landmarks: Array) -> Array:
    """Sum the weights of each landmark row's duplicates, and give each row the mean sum of the landmarks it matches.

    A group that is too large for the blocks contains a landmark.
    """
    xp = z.__array_namespace__()
    landmark_z = z[landmarks]

    def match_landmarks(rows: Array) -> Array:
        return _compute_similarities(z[rows], landmark_z, radius) * (y[rows, None] == y[landmarks])

    matches = apply_in_chunks(match_landmarks, xp.arange(len(z)), _CHUNK_SIZE)
    return matches @ (weights @ matches) / xp.maximum(matches.sum(axis=1), 1)


def discount_duplicates(z: Array, y: Array, weights: Array, counts: Array, radius: Scalar) -> tuple[Array, Array]:
    """Return each example's discounted weight, and that of its group of duplicates. `z` has total variance one.

    If examples of different classes coincide too, as categorical rows do, repeats are frequencies and all count.
    """
    xp = z.__array_namespace__()
    rows, sample_weights = select_subsample(z, weights)
    sample = z[rows]
    similarities = _compute_similarities(sample, sample, radius)
    is_other_class = (y[rows, None] != y[rows]).astype(z.dtype)
    collisions = sample_weights @ (similarities * is_other_class) @ sample_weights
    collision_rate = collisions / (sample_weights @ is_other_class @ sample_weights + _ROUNDING_TOLERANCE)
    if len(y) <= _MAX_EXACT_COUNT:
        totals = (similarities * (1 - is_other_class)) @ weights
    else:
        totals = _sum_duplicates_in_blocks(z, y, weights, radius)
        # A group that extends beyond the blocks fills much of one.
        if xp is not np or totals.max() > _BLOCK_SIZE / 2 * weights.max():
            totals = xp.maximum(totals, _sum_duplicates_by_landmarks(z, y, weights, radius, rows))
    discount = xp.maximum(totals, 1) ** (1 / (1 + collision_rate * counts[y]) ** 2)
    return weights / discount, xp.minimum(totals / discount, 1)
