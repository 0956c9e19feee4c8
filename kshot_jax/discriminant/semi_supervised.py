"""Unlabelled examples, the pool, add to the covariance and refine the class means."""

from typing import NamedTuple

from kshot_jax.array_ops import (
    COUNT_EPSILON,
    MASKED_LOGIT,
    WEIGHT_EPSILON,
    Array,
    Scalar,
    iterate,
    softmax,
    squared_norms,
)
from kshot_jax.discriminant.class_means import ClassMeans
from kshot_jax.discriminant.duplicates import select_subsample
from kshot_jax.discriminant.hyperparameters import Hyperparameters
from kshot_jax.discriminant.support import Support
from kshot_jax.discriminant.task_statistics import PoolStatistics, TaskStatistics

_EM_STEP_COUNT = 4


class Pool(NamedTuple):
    """Unlabelled examples."""

    x: Array  # [m, d]
    weights: Array  # [m]: zero for padding and outliers

    def compute_mean(self, values: Array) -> Array:
        """Return the weighted mean of `values[m, ...]`."""
        return self.weights @ values / (self.weights.sum() + WEIGHT_EPSILON)


def measure_pool(pool: Pool, x: Array, weights: Array) -> tuple[PoolStatistics, Scalar]:
    """Compare the pool with the examples `x[n, d]`, and also return its total variance."""
    xp = x.__array_namespace__()
    total = weights.sum() + WEIGHT_EPSILON
    pool_mean = pool.compute_mean(pool.x)
    mean = weights @ x / total
    variance = pool.compute_mean(squared_norms(pool.x - pool_mean))
    # In units of the pool's variance, which is also a prior on the examples' variance with one degree of freedom.
    deviation = xp.sqrt(xp.where(variance > 0, variance, 1))
    degrees = xp.maximum(total - 1, 0)
    support_variance = (weights @ squared_norms((x - mean) / deviation) + 1) / (degrees + 1)
    distance = squared_norms((pool_mean - mean) / deviation) / support_variance * xp.minimum(total, 1)
    shift = degrees / (degrees + 1) * xp.log1p(distance * total)
    return PoolStatistics(1.0, shift, xp.tanh(-xp.log(support_variance))), variance


def compute_scatter_rows(
    hyperparameters: Hyperparameters, statistics: TaskStatistics, pool: Pool, support: Support
) -> Array:
    """Return rows whose outer products are the pool's term of the scatter matrix."""
    rows, weights = select_subsample(pool.x - support.centre, pool.weights)
    saturation = 1 + weights.sum() / hyperparameters.pool_saturation_count()
    scales = weights * (hyperparameters.pool_scatter_scale(statistics) / saturation) ** 0.5
    return scales[:, None] * support.standardize(pool.x[rows])


def refine_means(
    hyperparameters: Hyperparameters,
    statistics: TaskStatistics,
    means: ClassMeans,
    support: Support,
    pool: Pool,
    means_weight: Scalar,
    other_logits: Array,
) -> ClassMeans:
    """Refine `means` by leave-one-out EM on the pool. `other_logits[m, classes]` come from the other sources.

    A cluster counts for a class only as far as it matches that class's examples better than any other's. This protects
    a class that the pool lacks, so the pool need not be balanced.
    """
    xp = pool.x.__array_namespace__()
    counts = support.counts
    z = support.standardize(pool.x)
    weighted_z = means.precision(z)
    norms = xp.vecdot(z, weighted_z)[:, None]
    class_mask = xp.where(counts > 0, 0, MASKED_LOGIT).astype(z.dtype)

    def run_m_step(responsibilities: Array) -> tuple[Array, Array, Array]:
        """Return the means, their effective counts, and each pool row's weight in each mean."""
        mass = responsibilities.sum(axis=0) + COUNT_EPSILON
        centroids = responsibilities.T @ z / mass[:, None]
        centroid_norms = xp.vecdot(responsibilities.T @ weighted_z, centroids) / mass
        scores = means.predictive.compute_scores(
            centroid_norms[:, None], centroids @ means.weighted_means.T, means.mean_norms, xp.minimum(counts, 1)
        )
        match = xp.diagonal(softmax(hyperparameters.pool_match_inverse_temperature() * scores + class_mask))
        saturation = mass / (mass + hyperparameters.pool_half_mass())
        added_counts = hyperparameters.pool_max_count(statistics) * xp.where(counts > 0, match, 1) * saturation
        totals = counts + added_counts + 1e-9
        return (
            (counts[:, None] * support.means + added_counts[:, None] * centroids) / totals[:, None],
            counts + hyperparameters.pool_count_scale() * added_counts,
            responsibilities * (added_counts / mass / totals),
        )

    def run_em_step(responsibilities: Array) -> Array:
        centres, effective_counts, leverage = run_m_step(responsibilities)
        products = weighted_z @ centres.T
        loo_norms = means.precision.compute_squared_norms(centres) - leverage * (2 * products - leverage * norms)
        scores = means.predictive.compute_scores(norms, products - leverage * norms, loo_norms, effective_counts)
        logits = means_weight * hyperparameters.pool_inverse_temperature() * scores + other_logits
        return pool.weights[:, None] * softmax(logits)

    centres, effective_counts, _ = run_m_step(iterate(run_em_step, 0 * other_logits, _EM_STEP_COUNT))
    weighted_means = means.precision(centres)
    mean_norms = xp.vecdot(weighted_means, centres)
    return means._replace(weighted_means=weighted_means, mean_norms=mean_norms, counts=effective_counts)
