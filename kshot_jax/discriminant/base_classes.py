"""A learned prior's part in a task: a metric, a centre and the base classes' score, each weighted by its trust."""

from typing import NamedTuple

from kshot_jax.array_ops import (
    COUNT_EPSILON,
    WEIGHT_EPSILON,
    Array,
    Scalar,
    count_by_class,
    l2_normalize,
    log_sum_exp,
    scalar_log,
    squared_norms,
    sum_by_class,
)
from kshot_jax.discriminant.hyperparameters import Hyperparameters, load_hyperparameters
from kshot_jax.discriminant.learned_prior import LearnedPrior, compute_shift_statistics
from kshot_jax.discriminant.task_statistics import PriorStatistics

_REFERENCE_CLASS_COUNT = 32


class PriorTransform(NamedTuple):
    """The map of the features that a learned prior defines."""

    centre: Array  # [d]
    metric: Array  # [d, d]
    gain: Scalar  # preserves a typical example's norm under the metric
    base_means: Array  # [k, d]
    trust: Scalar

    def __call__(self, x: Array) -> Array:
        """Centre `x[..., d]`, and interpolate by `trust` between it and its image under the metric."""
        centred = x - self.centre
        return self.interpolate(centred, centred.astype(self.metric.dtype) @ self.metric)

    def interpolate(self, centred: Array, under_metric: Array) -> Array:
        """Return the transform from both of its terms."""
        return (1 - self.trust) * centred + self.trust * self.gain * under_metric.astype(centred.dtype)


def _compute_log_fisher_ratio(z: Array, y: Array, weights: Array, counts: Array) -> Array:
    """Return the log ratio of the between-class scatter to the within-class scatter."""
    xp = z.__array_namespace__()
    z = z - weights @ z / (counts.sum() + WEIGHT_EPSILON)
    scatter = weights @ squared_norms(z)
    sums = sum_by_class(z, y, weights, len(counts)) / xp.sqrt(scatter + (scatter == 0))
    between = (squared_norms(sums) / (counts + 1e-6)).sum()
    return xp.log((between + 1e-2) / (xp.maximum(1 - between, 0) + 1e-2))


def fit_prior_transform(
    hyperparameters: Hyperparameters, prior: LearnedPrior, x: Array, y: Array, weights: Array, class_count: int
) -> tuple[PriorTransform, PriorStatistics, Array]:
    """Infer the trust in `prior` from the examples' domain shift, and also return the transformed `x[n, d]`."""
    xp = x.__array_namespace__()
    domain = prior.domain
    centre = prior.centre.astype(x.dtype)
    centred = x - centre
    single = centred.astype(prior.metric.dtype)
    under_metric = single @ prior.metric
    counts = count_by_class(y, weights, class_count)
    present = xp.minimum(counts, 1)
    balanced = weights * (present / (counts + WEIGHT_EPSILON))[y] / (present.sum() + WEIGHT_EPSILON)
    shift = balanced @ (compute_shift_statistics(single, under_metric, domain.whitening) - domain.mean)
    variance = domain.deviation**2 * (1 / xp.maximum(present.sum(), 1) + 1 / domain.class_count)
    surprise = xp.log1p(shift**2 / (variance + hyperparameters.shift_variance_floor())).astype(x.dtype)
    ratio_before = _compute_log_fisher_ratio(x, y, weights, counts)
    ratio_after = _compute_log_fisher_ratio(under_metric.astype(x.dtype), y, weights, counts)
    degrees = xp.maximum(counts - 1, 0).sum() + WEIGHT_EPSILON
    trust = hyperparameters.prior_trust(
        distance_shift=surprise[0],
        direction_shift=surprise[1] * (shift[1] > 0),
        variance_shift=surprise[2] * (shift[2] < 0),
        separation_loss=xp.maximum(ratio_before - ratio_after, 0) * xp.sqrt(degrees),
    )
    statistics = PriorStatistics(
        trust=trust,
        log_class_count=scalar_log(domain.class_count / _REFERENCE_CLASS_COUNT),
        unvalidated=trust * domain.unvalidated,
        # A network's features are shorter, and less reliable, for classes that it was not trained on.
        norm_deficit=trust * domain.unvalidated * xp.tanh(xp.maximum(-shift[0], 0)).astype(x.dtype),
    )
    gain = xp.exp(-domain.mean[2] / 2).astype(x.dtype)
    transform = PriorTransform(centre, prior.metric, gain, prior.base_means, trust)
    return transform, statistics, transform.interpolate(centred, under_metric)


def compute_base_profiles(hyperparameters: Hyperparameters, transform: PriorTransform, transformed: Array) -> Array:
    """Return `[n, k + 1]`: each base class's responsibility, then the log density of base classes (the hubness)."""
    xp = transformed.__array_namespace__()
    cosines = l2_normalize(transformed) @ transform.base_means.T.astype(transformed.dtype)
    logits = hyperparameters.base_inverse_temperature() * cosines
    log_total = log_sum_exp(logits)
    return xp.concatenate([xp.exp(logits - log_total), log_total - scalar_log(logits.shape[1])], axis=1)


def compute_base_scores(
    hyperparameters: Hyperparameters, profiles: Array, class_sums: Array, counts: Array, left_out_weights: Array | None
) -> Array:
    """Return `[queries, classes]`, as under a mixture prior on a class's mean with a component at each base class.

    `class_sums` are the examples' summed profiles. If the queries are examples, `left_out_weights[queries, classes]` of
    each is first removed from its class.
    """
    xp = profiles.__array_namespace__()
    removed = 0 if left_out_weights is None else left_out_weights
    responsibilities = profiles[:, :-1]
    totals = counts + COUNT_EPSILON
    overlap = responsibilities @ class_sums[:, :-1].T - removed * squared_norms(responsibilities)[:, None]
    log_overlap = xp.log((responsibilities.shape[1] * xp.maximum(overlap, 0) + COUNT_EPSILON) / totals)
    hubness = (class_sums[:, -1] - removed * profiles[:, -1:]) / totals
    mean_hubness = class_sums[:, -1].sum() / (counts.sum(axis=-1, keepdims=True) + COUNT_EPSILON)
    penalty = hyperparameters.hubness_penalty() * (hubness - mean_hubness) * (counts > 0.5)
    return log_overlap / xp.maximum(counts, 1) - penalty


def compute_hubness_log_weight(class_count: float) -> float:
    """Return the log of the packaged weight of hubness in a logit, for a prior with `class_count` base classes."""
    hyperparameters = load_hyperparameters()
    base_weight = hyperparameters.base_weight(log_base_class_count=scalar_log(class_count / _REFERENCE_CLASS_COUNT))
    return float(scalar_log(base_weight * hyperparameters.hubness_penalty()))
