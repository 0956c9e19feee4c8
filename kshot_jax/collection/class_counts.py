"""Intervals for the class counts of a finite population, from a simple random sample and a model's probabilities."""

from typing import NamedTuple

import numpy as np

from kshot_jax.collection.accuracy_estimate import Interval
from kshot_jax.collection.matrices import Matrix, map_rows

CONFIDENCE_LEVEL = 0.95
TAIL_PROBABILITY = (1 - CONFIDENCE_LEVEL) / 2
_DRAW_COUNT = 2000
_EMBEDDING_RANK = 64
_PROJECTION_SAMPLE_SIZE = 2048
_RELATIVE_PENALTIES = np.logspace(-2, 3, 11)


class CountCorrection(NamedTuple):
    """A ridge regression of the answered rows' residuals, which lets the counts use classes that the model lacks."""

    weights: np.ndarray  # [r + 1, C], the intercepts last
    loo_probabilities: np.ndarray  # [answers, C]: each answered row's corrected probabilities, without its own answer

    def correct_probabilities(self, probabilities: np.ndarray, embedding: np.ndarray) -> np.ndarray:
        """Correct `probabilities[n, C]` of rows without an answer, which have `embedding[n, r]`."""
        return (probabilities + embedding.astype(np.float32) @ self.weights[:-1] + self.weights[-1]).clip(0, 1)


def compress_embedding(embedding: Matrix, row_count: int) -> np.ndarray:
    """Project the first `row_count` rows on their leading directions, found by a randomized range finder."""
    sample = embedding[: row_count : -(-row_count // _PROJECTION_SAMPLE_SIZE)]
    basis = np.random.default_rng(0).standard_normal((sample.shape[1], _EMBEDDING_RANK), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(sample.T @ (sample @ basis)).Q
    return map_rows(lambda rows: (rows @ basis).astype(np.float16), embedding)[:row_count]


def fit_count_correction(
    probabilities: np.ndarray, embedding: np.ndarray, answer_indices: np.ndarray
) -> CountCorrection:
    """Regress the residuals of the answered rows' `probabilities[m, C]` on their `embedding[m, r]`.

    An answered row gets its leave-one-out prediction, so that its residual remains a fair sample of the other rows'
    residuals. The same predictions select the penalty.
    """
    design = np.column_stack([embedding, np.ones(len(embedding))])
    if not len(design):
        return CountCorrection(np.zeros((design.shape[1], probabilities.shape[1]), np.float32), probabilities)
    residuals = (answer_indices[:, None] == np.arange(probabilities.shape[1])) - probabilities.astype(float)
    left, singular_values, right = np.linalg.svd(design, full_matrices=False)
    eigenvalues = singular_values**2
    projected = left.T @ residuals

    def compute_loo_errors(penalty: float) -> np.ndarray:
        shrinkage = eigenvalues / (eigenvalues + penalty)
        return (residuals - (left * shrinkage) @ projected) / (1 - left**2 @ shrinkage)[:, None]

    penalties = _RELATIVE_PENALTIES * eigenvalues.sum() / len(design)
    penalty = min(penalties, key=lambda penalty: np.sum(compute_loo_errors(penalty) ** 2))
    weights = (right.T * singular_values / (eigenvalues + penalty)) @ projected
    loo_probabilities = probabilities + residuals - compute_loo_errors(penalty)
    return CountCorrection(weights.astype(np.float32), loo_probabilities.clip(0, 1))


def sum_strata(probabilities: np.ndarray) -> np.ndarray:
    """Return `[2, 2, C]`: the number and total probability of the rows not predicted, and predicted, as each class."""
    is_predicted = probabilities > 0.5
    predicted = np.stack([is_predicted.sum(axis=0), (probabilities * is_predicted).sum(axis=0, dtype=float)])
    totals = np.stack([np.full(probabilities.shape[1], len(probabilities)), probabilities.sum(axis=0, dtype=float)])
    return np.stack([totals - predicted, predicted])


def estimate_unchecked_counts(
    sample_probabilities: np.ndarray, answer_indices: np.ndarray, unchecked_strata: np.ndarray
) -> np.ndarray:
    """Return the estimate, lower and upper bound `[3, C]` of the class counts of the unchecked rows.

    This is the difference estimator, or prediction-powered inference, post-stratified for each class into the rows
    predicted as that class and the rest. `unchecked_strata` comes from `sum_strata`. A stratum's count is its sum of
    probabilities, plus its size times the mean residual (indicator of the answer minus `sample_probabilities[n, C]`)
    under a Bayesian bootstrap. The bootstrap holds one more row, which is of the class in half of the draws and stands
    for errors that the sample missed. With constant probabilities this approximates the mid-p hypergeometric interval.
    An answer index of -1 is unanswered: it is of no class in a lower bound, and of every class in an upper bound.
    """
    is_unanswered = answer_indices[:, None] < 0
    residuals = (answer_indices[:, None] == np.arange(sample_probabilities.shape[1])) - sample_probabilities
    rng = np.random.default_rng(0)
    weights = rng.standard_exponential((_DRAW_COUNT, len(residuals)))
    estimates = np.zeros(residuals.shape[1])
    draws = np.zeros((2, _DRAW_COUNT, residuals.shape[1]))
    for is_predicted, (sizes, predicted_counts) in zip((False, True), unchecked_strata, strict=True):
        in_sample = (sample_probabilities > 0.5) == is_predicted
        in_answered = in_sample & ~is_unanswered
        mean_residuals = residuals.sum(axis=0, where=in_answered) / np.maximum(in_answered.sum(axis=0), 1)
        estimates += np.clip(predicted_counts + sizes * mean_residuals, 0, sizes)

        extra_weights = rng.standard_exponential((_DRAW_COUNT, 1))
        extra_residuals = rng.permutation(_DRAW_COUNT)[:, None] % 2 - predicted_counts / np.maximum(sizes, 1)
        values = np.stack([residuals, residuals + is_unanswered]) * in_sample
        means = (weights @ values + extra_weights * extra_residuals) / (weights @ in_sample + extra_weights)
        urn_sizes = in_sample.sum(axis=0) + 1
        centers = (values.sum(axis=1, keepdims=True) + extra_residuals) / urn_sizes
        # The mean of m further draws from a Polya urn varies more than its limit, by this factor.
        means = centers + (means - centers) * np.sqrt(1 + urn_sizes / np.maximum(sizes, 1))
        draws += np.clip(predicted_counts + sizes * means, 0, sizes)
    if not is_unanswered.all() and estimates.any():
        estimates *= unchecked_strata[:, 0, 0].sum() / estimates.sum()
    lower = np.quantile(draws[0], TAIL_PROBABILITY, axis=0)
    upper = np.quantile(draws[1], 1 - TAIL_PROBABILITY, axis=0)
    return np.stack([estimates, lower.round(), upper.round()])


def summarize_count_draws(draws: np.ndarray) -> list[Interval]:
    """Return the mean and the central interval of each column of the posterior `draws[draw_count, C]`."""
    lower = np.quantile(draws, TAIL_PROBABILITY, axis=0, method="lower")
    upper = np.quantile(draws, 1 - TAIL_PROBABILITY, axis=0, method="higher")
    return create_intervals(np.stack([draws.mean(axis=0), lower, upper]))


def create_intervals(bounds: np.ndarray) -> list[Interval]:
    """Convert the estimates, lower and upper bounds `[3, C]` to intervals, each widened to contain its estimate."""
    return [Interval(mean, min(lower, mean), max(upper, mean)) for mean, lower, upper in bounds.T.tolist()]
