"""Fits each source of evidence to a task, and computes the sources' scores for queries and left-out examples."""

from typing import NamedTuple

from kshot_jax.array_ops import WEIGHT_EPSILON, Array, Scalar, squared_norms, sum_by_class
from kshot_jax.data.task_data import TaskData
from kshot_jax.discriminant.base_classes import (
    PriorTransform,
    compute_base_profiles,
    compute_base_scores,
    fit_prior_transform,
)
from kshot_jax.discriminant.class_means import ClassMeans, compute_loo_mean_scores, fit_means
from kshot_jax.discriminant.hyperparameters import Hyperparameters
from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.discriminant.neighbors import (
    Distances,
    NeighborIndex,
    build_neighbor_index,
    compute_distances,
    compute_neighbor_scores,
)
from kshot_jax.discriminant.outliers import suppress_outliers
from kshot_jax.discriminant.semi_supervised import Pool, compute_scatter_rows, measure_pool
from kshot_jax.discriminant.support import CentrePrior, Support, fit_support
from kshot_jax.discriminant.task_statistics import (
    NameStatistics,
    PoolStatistics,
    PriorStatistics,
    TaskStatistics,
    ViewStatistics,
)
from kshot_jax.discriminant.text_prior import TextPrior, compute_name_scores, fit_text_prior

NEIGHBORS_INDEX = 1  # The index of the neighbors' score among the sources.


class Sources(NamedTuple):
    """The fitted sources of evidence."""

    hyperparameters: Hyperparameters
    statistics: TaskStatistics
    x: Array  # [n, d]: the raw examples, with their views merged
    support: Support
    means: ClassMeans
    neighbors: NeighborIndex
    text_prior: TextPrior | None
    transform: PriorTransform | None
    profile_sums: Array | None  # [classes, k + 1]

    @property
    def names(self) -> list[str]:
        """The names of the sources that are present, in the order of their scores."""
        parts = {"means": self.means, "neighbours": self.neighbors, "names": self.text_prior, "base": self.transform}
        return [name for name, part in parts.items() if part is not None]


class Scores(NamedTuple):
    """The sources' scores, and the intermediate results that open-set prediction reuses."""

    values: Array  # [sources, queries, classes]
    z: Array  # [queries, d]: in standard coordinates
    distances: Distances
    name_cosines: Array | None  # [queries, classes]


def _merge_views(hyperparameters: Hyperparameters, x: Array, weights: Array) -> tuple[Array, Array | None]:
    """Return one row per example, and its further views' residuals from the first after removing their mean."""
    if x.shape[1] == 1:
        return x[:, 0], None
    residuals = x[:, 1:] - x[:, :1]
    residuals = residuals - (weights[:, None, None] * residuals).sum(axis=0) / (weights.sum() + WEIGHT_EPSILON)
    return x[:, 0] + hyperparameters.view_fraction() * residuals.mean(axis=1), residuals / residuals.shape[1] ** 0.5


def _build_pool(radius: Scalar, unlabelled: Array) -> Pool:
    """Weight the unlabelled examples; a row of zeros is padding."""
    xp = unlabelled.__array_namespace__()
    weights = (unlabelled != 0).any(axis=1).astype(unlabelled.dtype)
    return Pool(*suppress_outliers(radius, unlabelled, xp.zeros(len(weights), xp.int32), weights, 1))


def fit_sources(
    hyperparameters: Hyperparameters, prior: LearnedPrior | None, data: TaskData, class_count: int
) -> tuple[Sources, Pool | None]:
    """Fit every source for which `data` and `prior` hold evidence, and also return the pool of raw features."""
    xp = data.x.__array_namespace__()
    y = data.y
    radius = hyperparameters.outlier_radius()
    # While all weights are below one, only their ratios matter.
    weights = data.weights / xp.minimum(data.weights.max() + WEIGHT_EPSILON, 1)
    x, weights = suppress_outliers(radius, data.x.reshape(len(y), -1), y, weights, class_count)
    x, view_residuals = _merge_views(hyperparameters, x.reshape(data.x.shape), weights)

    origin = xp.zeros(x.shape[1], x.dtype)
    centre_priors = []
    transform, prior_statistics, transformed = None, PriorStatistics(), x
    if prior:
        transform, prior_statistics, transformed = fit_prior_transform(
            hyperparameters, prior, x, y, weights, class_count
        )
        pseudocount = hyperparameters.centre_pseudocount(log_base_class_count=prior_statistics.log_class_count)
        centre_priors.append(CentrePrior(origin, transform.trust * pseudocount))
    if data.class_vectors is not None:  # Class vectors are directions, so the raw origin is meaningful.
        point = transform(origin) if transform else origin
        centre_priors.append(CentrePrior(point, hyperparameters.origin_pseudocount()))

    pool = None if data.unlabelled is None else _build_pool(radius, data.unlabelled)
    transformed_pool = pool._replace(x=transform(pool.x)) if pool and transform else pool
    pool_statistics, pool_variance = (
        measure_pool(transformed_pool, transformed, weights) if transformed_pool else (PoolStatistics(), 0.0)
    )
    support, support_statistics = fit_support(
        hyperparameters, transformed, y, weights, class_count, centre_priors, 1 - prior_statistics.trust, pool_variance
    )

    view_statistics = ViewStatistics()
    if view_residuals is not None:
        view_residuals = support.scale * (transform(view_residuals + transform.centre) if transform else view_residuals)
        view_variance = support.weights @ squared_norms(view_residuals).sum(axis=1) / (support.weights.sum() + 1e-3)
        view_statistics = ViewStatistics(1.0, xp.tanh(view_variance))
    text_prior, name_statistics = (
        (None, NameStatistics())
        if data.class_vectors is None
        else fit_text_prior(hyperparameters, data.class_vectors, x, support, pool)
    )

    statistics = TaskStatistics(support_statistics, prior_statistics, name_statistics, view_statistics, pool_statistics)
    pool_rows = (
        compute_scatter_rows(hyperparameters, statistics, transformed_pool, support) if transformed_pool else None
    )
    means = fit_means(hyperparameters, statistics, support, view_residuals, pool_rows)
    profile_sums = None
    if transform:
        profiles = compute_base_profiles(hyperparameters, transform, transformed)
        profile_sums = sum_by_class(profiles, y, support.weights, class_count)
    neighbors = build_neighbor_index(hyperparameters, support)
    return Sources(hyperparameters, statistics, x, support, means, neighbors, text_prior, transform, profile_sums), pool


def _stack_scores(
    sources: Sources,
    x: Array,
    transformed: Array,
    z: Array,
    mean_scores: Array,
    counts: Array,
    labels: Array | None = None,
    left_out_weights: Array | None = None,
    with_neighbors: bool = True,
) -> Scores:
    """Add the other sources' scores to `mean_scores`. `labels` and `left_out_weights` describe left-out examples."""
    hyperparameters = sources.hyperparameters
    distances = compute_distances(sources.neighbors, z)
    neighbor_scores = (
        compute_neighbor_scores(hyperparameters, sources.support, sources.neighbors, distances, counts, labels)
        if with_neighbors
        else z.__array_namespace__().zeros_like(mean_scores)
    )
    values = [mean_scores, neighbor_scores]
    cosines = None
    if sources.text_prior:
        cosines = sources.text_prior.scaler.compute_cosines(x)
        values.append(
            compute_name_scores(hyperparameters, sources.text_prior, cosines, mean_scores, counts, left_out_weights)
        )
    if sources.transform and sources.profile_sums is not None:
        profiles = compute_base_profiles(hyperparameters, sources.transform, transformed)
        base_scores = compute_base_scores(hyperparameters, profiles, sources.profile_sums, counts, left_out_weights)
        values.append(sources.transform.trust * base_scores)
    return Scores(z.__array_namespace__().stack(values), z, distances, cosines)


def compute_query_scores(sources: Sources, means: ClassMeans, x: Array, with_neighbors: bool = True) -> Scores:
    """Score the raw queries `x[queries, d]`. `means` are `sources.means`, or their refinement by the pool.

    Without `with_neighbors`, the neighbors' score, which costs most, is zero.
    """
    transformed = sources.transform(x) if sources.transform else x
    z = sources.support.standardize(transformed)
    return _stack_scores(
        sources, x, transformed, z, means.compute_scores(z), sources.support.counts, with_neighbors=with_neighbors
    )


def compute_loo_scores(sources: Sources, rows: Array) -> tuple[Scores, Array]:
    """Score the examples at `rows`, each without itself and its duplicates, and also return their one-hot labels."""
    xp = sources.x.__array_namespace__()
    support = sources.support
    x = sources.x[rows]
    z = support.z[rows]
    labels = support.y[rows]
    one_hot = (labels[:, None] == xp.arange(len(support.counts))).astype(x.dtype)
    left_out_weights = one_hot * support.group_weights[rows, None]
    counts = support.counts - left_out_weights
    counts = counts * (counts > 0.5 * one_hot)
    mean_scores = compute_loo_mean_scores(sources.means, support, rows, one_hot, counts)
    transformed = z / support.scale + support.centre if sources.transform else x
    return _stack_scores(sources, x, transformed, z, mean_scores, counts, labels, left_out_weights), one_hot
