"""Intervals for a collection's accuracy and class counts, from the posterior alone.

The rows' errors are not independent: on a given collection the model may be too confident, or too cautious, about all
of them. Each draw therefore shifts every row's log odds by one random effect, and then draws the rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtri

from kshot_jax.array_ops import TINY, list_chunks, map_in_threads, sigmoid
from kshot_jax.collection import matrices

_COVERAGE = 0.9
_DRAW_COUNT = 1000
_MAX_SIMULATED_ROWS = 1024
_CHUNK_SIZE = 16384


class Interval(NamedTuple):
    """A point estimate with a lower and an upper bound.

    Attributes
    ----------
    estimate : float
    lower : float
    upper : float
    """

    estimate: float
    lower: float
    upper: float


def format_interval(interval: Interval, level: str) -> str:
    """Format an interval of fractions at the confidence `level`, such as "95%"."""
    return f"{interval.estimate:.0%} ({level} interval {interval.lower:.0%} to {interval.upper:.0%})"


def compute_accuracy_interval(confidence: np.ndarray, effect_scale: float, seed: int) -> Interval:
    """Return the expected accuracy of predictions with these `confidence[n]`, and its central 90% interval."""
    if not len(confidence):
        return Interval(1.0, 1.0, 1.0)
    quantile_count = min(len(confidence), _MAX_SIMULATED_ROWS)
    ranks = ((np.arange(quantile_count) + 0.5) * len(confidence) / quantile_count).astype(int)
    log_odds = logit(np.sort(confidence)[ranks]).astype(np.float32)
    effects = effect_scale * ndtri((np.arange(_DRAW_COUNT) + 0.5) / _DRAW_COUNT)
    probabilities = sigmoid(log_odds + effects.astype(np.float32)[:, None])
    uniforms = np.random.default_rng(seed).random(probabilities.shape, np.float32)
    lower, upper = np.quantile(np.mean(uniforms < probabilities, axis=1), [(1 - _COVERAGE) / 2, (1 + _COVERAGE) / 2])
    estimate = float(confidence.mean())
    return Interval(estimate, min(float(lower), estimate), max(float(upper), estimate))


def _simulate_counts(
    probabilities: np.ndarray, group_indices: np.ndarray, factors: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw every row's class from `probabilities[n, classes]` times each row of `factors[draws, classes]`."""
    class_count = probabilities.shape[1]
    counts = np.zeros((len(factors), (group_indices.max() + 1) * class_count), int)
    for chunk in list_chunks(len(probabilities), _CHUNK_SIZE):
        columns = probabilities[chunk].T.astype(np.float32, order="C")
        offsets = class_count * group_indices[chunk]
        for draw_counts, draw_factors in zip(counts, factors[:, :, None], strict=True):
            cumulative = np.cumsum(columns * draw_factors, axis=0)
            thresholds = (1 - rng.random(len(offsets), np.float32)) * cumulative[-1]
            draw_counts += np.bincount(offsets + np.sum(cumulative < thresholds, axis=0), minlength=len(draw_counts))
    return counts.reshape(len(factors), -1, class_count)


def _approximate_counts(
    known: np.ndarray, unknown: np.ndarray, rows: np.ndarray, factors: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw the counts `[draws, classes]` of `rows` from binomials with the mean and variance of `_simulate_counts`."""

    def sum_moments(span: slice) -> np.ndarray:
        moments = np.zeros((2, *factors.shape))
        for chunk in list_chunks(span.stop - span.start, matrices.CHUNK_SIZE):
            indices = rows[span][chunk]
            probabilities = np.column_stack([known[indices], unknown[indices].astype(known.dtype)])
            normalizers = 1 / (factors @ probabilities.T)
            moments += [normalizers @ probabilities, normalizers**2 @ probabilities**2]
        return moments

    sums, squared_sums = sum(map_in_threads(sum_moments, list_chunks(len(rows), _CHUNK_SIZE)), np.zeros((2, 1, 1)))
    means = factors * sums
    # Binomial(N, q) has the mean N q, and its trials' squared probabilities sum to N q^2.
    trial_counts = np.clip(np.round(sums**2 / (squared_sums + TINY)), np.ceil(means.round(3)), len(rows))
    return rng.binomial(trial_counts.astype(int), np.minimum(means / np.maximum(trial_counts, 1), 1))


def sample_counts(
    known: np.ndarray, unknown: np.ndarray, group_indices: np.ndarray, effect_scale: float, draw_count: int, seed: int
) -> np.ndarray:
    """Draw `[draws, groups, C + 1]` counts from the probabilities `known[n, C]` and `unknown[n]`.

    Each class has a random effect on its log odds.
    """
    rng = np.random.default_rng(seed)
    factors = np.exp(effect_scale * rng.standard_normal((draw_count, known.shape[1] + 1))).astype(np.float32)
    if len(known) <= matrices.MAX_DENSE_ROW_COUNT:
        return _simulate_counts(np.column_stack([known, unknown]), group_indices, factors, rng)
    group_ends = np.cumsum(np.bincount(group_indices))
    groups = np.split(np.argsort(group_indices, kind="stable"), group_ends[:-1])
    counts = np.empty((draw_count, len(groups), factors.shape[1]), int)
    for index, rows in enumerate(groups):
        counts[:, index] = _approximate_counts(known, unknown, rows, factors, rng)
    return counts
