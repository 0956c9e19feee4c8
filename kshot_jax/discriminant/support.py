"""Standardises the labelled examples, and measures their statistics."""

from typing import NamedTuple

from kshot_jax.array_ops import (
    COUNT_EPSILON,
    WEIGHT_EPSILON,
    Array,
    Scalar,
    count_by_class,
    scalar_log,
    scalar_max,
    squared_norms,
    sum_by_class,
)
from kshot_jax.discriminant.duplicates import Subsample, compute_duplicate_radius, discount_duplicates, select_subsample
from kshot_jax.discriminant.hyperparameters import Hyperparameters
from kshot_jax.discriminant.task_statistics import SupportStatistics

# Embeddings have more features than this, and most tables have fewer.
_MAX_TABLE_FEATURE_COUNT = 60
# Bounds a standardised feature, so that a query's squared norm cannot overflow.
_MAX_STANDARDIZED_VALUE = 1e6


class CentrePrior(NamedTuple):
    """A prior mean of the centre of the classes."""

    point: Array  # [d]
    pseudocount: Scalar  # its weight, in classes


class Support(NamedTuple):
    """The examples in standard coordinates, `(x - centre) * scale`, in which their total variance is one."""

    centre: Array  # [d]
    scale: Array  # [d]
    z: Array  # [n, d]
    y: Array  # [n]
    weights: Array  # [n]: after discounting duplicates
    group_weights: Array  # [n]: of an example and its duplicates together
    means: Array  # [classes, d]; zero for a class without examples
    counts: Array  # [classes]
    centre_count: Scalar  # the number of classes, real or prior, that determine the centre
    duplicate_radius: Scalar
    subsample: Subsample

    def standardize(self, x: Array) -> Array:
        """Return `x[queries, d]` in standard coordinates."""
        return ((x - self.centre) * self.scale).clip(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE)


def _measure_dimension(hyperparameters: Hyperparameters, z: Array, weights: Array) -> dict[str, Scalar]:
    """Estimate tr(S)^2 / tr(S^2) without its small-sample bias, and the variation of the norms."""
    xp = z.__array_namespace__()
    gram = z @ z.T
    norms = xp.diagonal(gram)
    total = weights.sum()
    degrees = scalar_max(total - 1, 0) + COUNT_EPSILON
    pair_count = scalar_max((degrees - 1) * (degrees + 2) / 2, 0)
    concentration = (weights @ gram**2 @ weights) / scalar_max(weights @ norms, 1e-6) ** 2
    excess = scalar_max(degrees * (degrees * concentration - 1), 0)
    pseudocount = hyperparameters.dimension_pseudocount()
    reliability = pair_count / (pair_count + pseudocount)
    log_norms = xp.log(norms + 0.01)
    deviations = log_norms - weights @ log_norms / (total + COUNT_EPSILON)
    variance = weights @ deviations**2 / (total + COUNT_EPSILON) + 1e-4
    relative_dimension = (pair_count + pseudocount) / (excess / 2 * hyperparameters.prior_dimension() + pseudocount)
    return {
        "log_dimension": scalar_log(relative_dimension),
        "dimension_reliability": reliability,
        "norm_variation": reliability * (variance / (1 + variance)) ** 0.5,
    }


def _measure_separation(hyperparameters: Hyperparameters, support: Support) -> Scalar:
    """Return the logit of the between-class fraction of the variance, from an analysis of variance."""
    xp = support.z.__array_namespace__()
    present = xp.minimum(support.counts, 1)
    mean_norms = squared_norms(support.means)
    degrees = scalar_max(support.counts.sum() - present.sum(), 0)
    scatter = scalar_max(support.weights @ squared_norms(support.z) - support.counts @ mean_norms, 0)
    within = scatter / (degrees + COUNT_EPSILON)
    between_scatter = present @ (mean_norms - within / xp.maximum(support.counts, 1))
    between = scalar_max(between_scatter, 0) / scalar_max(present.sum() - 1, 1)
    pseudocount = hyperparameters.separation_pseudocount()
    fraction = (degrees * between / (between + within + 1e-9) + pseudocount / 2) / (degrees + pseudocount)
    return scalar_log(fraction / (1 - fraction))


def fit_support(
    hyperparameters: Hyperparameters,
    x: Array,
    y: Array,
    weights: Array,
    class_count: int,
    centre_priors: list[CentrePrior],
    cap_exponent: Scalar,
    fallback_variance: Scalar,
) -> tuple[Support, SupportStatistics]:
    """Standardise `x[n, d]`.

    At `cap_exponent` zero the features keep their relative scales. A positive `fallback_variance` sets the overall
    scale if the examples are constant.
    """
    xp = x.__array_namespace__()
    total = weights.sum() + WEIGHT_EPSILON
    mean = weights @ x / total
    z = x - mean
    variances = weights @ (z * z) / total
    # After centring, a constant feature holds only rounding error, which must not be scaled up.
    rounding = (8 * float(xp.finfo(x.dtype).eps) * mean) ** 2
    is_constant = variances.sum() <= rounding.sum()
    fallback_variance = xp.where(fallback_variance > 0, fallback_variance, mean @ mean + (mean @ mean == 0))
    deviation = xp.sqrt(xp.where(is_constant, fallback_variance, variances.sum()))
    z = z / deviation
    radius = compute_duplicate_radius(hyperparameters, variances / deviation**2)
    weights, group_weights = discount_duplicates(z, y, weights, count_by_class(y, weights, class_count), radius)

    counts = count_by_class(y, weights, class_count)
    total = counts.sum()
    present = xp.minimum(counts, 1)
    present_count = present.sum()
    means = sum_by_class(z, y, weights, class_count) / (counts[:, None] + WEIGHT_EPSILON)
    centre_count = present_count + sum(prior.pseudocount for prior in centre_priors) + WEIGHT_EPSILON
    prior_shift = sum(prior.pseudocount * (prior.point - mean) / deviation for prior in centre_priors)
    shift = (present @ means + prior_shift) / centre_count
    z = z - shift

    # Cap the features whose variance would dominate, as a table's columns in large units do.
    variances = weights @ (z * z) / scalar_max(total - present_count / centre_count, COUNT_EPSILON)
    is_varying = (variances > rounding / deviation**2).astype(x.dtype)
    inverse_shots = (present_count + COUNT_EPSILON) / (total + COUNT_EPSILON)
    deficit = scalar_max(-scalar_log((is_varying.sum() + 1) / _MAX_TABLE_FEATURE_COUNT), 0)
    cap_covariates = {"inverse_count": 1 / (total + 1), "one_shot_feature_deficit": deficit * inverse_shots}
    geometric_mean = xp.exp(is_varying @ xp.log(variances + 1e-18) / (is_varying.sum() + COUNT_EPSILON))
    scale = (1 + variances / (geometric_mean * hyperparameters.variance_cap(**cap_covariates))) ** (-cap_exponent / 2)
    scale = scale / xp.where(is_constant, 1, variances @ scale**2 + WEIGHT_EPSILON) ** 0.5
    z = z * scale

    subsample = select_subsample(z, weights)
    means = (means - shift) * (counts[:, None] > 0) * scale
    centre = mean + shift * deviation
    support = Support(
        centre, scale / deviation, z, y, weights, group_weights, means, counts, centre_count, radius, subsample
    )
    return support, SupportStatistics(
        inverse_shots=inverse_shots,
        log_shots=-scalar_log(inverse_shots),
        log_class_count=scalar_log((present_count + 1) / 10),
        feature_deficit=deficit,
        log_width=-scalar_log(100 * squared_norms(variances * scale**2) + 1e-3),
        separation=_measure_separation(hyperparameters, support),
        **cap_covariates,
        **_measure_dimension(hyperparameters, z[subsample.rows], subsample.weights),
    )
