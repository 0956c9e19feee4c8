"""The names' score: a class vector is the prior mean of its class's weights, with a scale inferred from the labels."""

from typing import NamedTuple

import numpy as np

from kshot_jax.array_ops import (
    COUNT_EPSILON,
    MASKED_LOGIT,
    Array,
    Scalar,
    l2_normalize,
    log_softmax,
    log_sum_exp,
    softmax,
    squared_norms,
    sum_by_class,
)
from kshot_jax.discriminant.hyperparameters import Hyperparameters
from kshot_jax.discriminant.semi_supervised import Pool
from kshot_jax.discriminant.support import Support
from kshot_jax.discriminant.task_statistics import NameStatistics

# Quadrature of a standard normal, for the log of the names' scale.
_NODES = np.linspace(-2.5, 2.5, 7)
_NODE_LOG_WEIGHTS = log_softmax(-0.5 * _NODES**2)


class NameScaler(NamedTuple):
    """Standardises cosines with class vectors, whose range and bias differ between text encoders and domains."""

    vectors: Array  # [classes, d], of unit norm; zero for a class without a name
    is_named: Array  # [classes]: 0 or 1
    bias: Array  # [classes]: each name's mean cosine with inputs of any class
    best_cosine_sum: Scalar  # the examples' summed cosines with their nearest names
    example_count: Scalar
    cosine_floor: Scalar

    def compute_cosines(self, x: Array) -> Array:
        """Return the cosines `[queries, classes]` of raw features with the class vectors."""
        return (self.vectors @ l2_normalize(x).T).T

    def compute_typical_cosine(self, cosines: Array) -> Array:
        """Return `[queries]`: the mean cosine with the nearest name, over the examples and that query."""
        best = cosines.__array_namespace__().maximum(cosines.max(axis=1), 0)
        return (self.best_cosine_sum + best) / (self.example_count + 1) + self.cosine_floor

    def standardize(self, cosines: Array) -> Array:
        """Return debiased, scaled and centred `cosines`. A class without a name gets the mean, zero."""
        scores = (cosines - self.bias) / self.compute_typical_cosine(cosines)[:, None]
        return self.is_named * (scores - (scores @ self.is_named)[:, None] / (self.is_named.sum() + COUNT_EPSILON))


class TextPrior(NamedTuple):
    """The fitted names."""

    scaler: NameScaler
    class_sums: Array  # [classes, classes]: every name's standardised cosines, summed over each class's examples
    scale: Scalar  # the posterior mean of beta


def compute_name_scores(
    hyperparameters: Hyperparameters,
    text_prior: TextPrior,
    cosines: Array,
    mean_scores: Array,
    counts: Array,
    left_out_weights: Array | None,
) -> Array:
    """Return `[queries, classes]`: what the names add to `mean_scores`.

    As in a Gaussian process, the prior mean at the examples is subtracted. If the queries are examples,
    `left_out_weights[queries, classes]` of each is first removed from its class.
    """
    xp = cosines.__array_namespace__()
    scores = text_prior.scaler.standardize(cosines)
    totals = counts + COUNT_EPSILON
    present = xp.minimum(counts, 1)
    attention = softmax(hyperparameters.name_inverse_temperature() * mean_scores) * present
    own_sums = xp.diagonal(text_prior.class_sums)
    cross = (text_prior.class_sums.T @ (attention / totals).T).T
    if left_out_weights is not None:
        own_sums = own_sums - left_out_weights * scores
        cross = cross - (attention / totals * left_out_weights).sum(axis=1, keepdims=True) * scores
    own = present * own_sums / totals
    # Only deviations from the mean over classes are subtracted; otherwise having examples would penalise a class.
    mean_own = own.sum(axis=-1, keepdims=True) / (present.sum(axis=-1, keepdims=True) + COUNT_EPSILON)
    own_correction = hyperparameters.name_own_correction() * (own - present * mean_own)
    cross_correction = hyperparameters.name_cross_correction() * (cross - attention * mean_own)
    return text_prior.scale * (scores - own_correction - cross_correction)


def _fit_scaler(
    hyperparameters: Hyperparameters, vectors: Array, directions: Array, support: Support, pool: Pool | None
) -> NameScaler:
    """Estimate each name's bias: its mean cosine with inputs of any class. `directions` are the unit-norm examples."""
    xp = directions.__array_namespace__()
    vectors = l2_normalize(vectors)
    is_named = (squared_norms(vectors) > 0).astype(vectors.dtype)
    present = xp.minimum(support.counts, 1)
    # Classes are weighted equally; otherwise a large class would be mistaken for a bias towards its name.
    total = (support.weights * (present / (support.counts + 1e-9))[support.y]) @ directions
    count = present.sum() + hyperparameters.name_bias_pseudocount()
    if pool:
        total = total + hyperparameters.name_bias_pool_count() * pool.compute_mean(l2_normalize(pool.x))
        count = count + hyperparameters.name_bias_pool_count()
    rows, weights = support.subsample
    best_cosine_sum = weights @ xp.maximum((directions[rows] @ vectors.T).max(axis=1), 0)
    bias = vectors @ total / count
    return NameScaler(vectors, is_named, bias, best_cosine_sum, weights.sum(), hyperparameters.cosine_floor())


def fit_text_prior(
    hyperparameters: Hyperparameters, vectors: Array, x: Array, support: Support, pool: Pool | None
) -> tuple[TextPrior, NameStatistics]:
    """Infer the scale of `vectors[classes, d]` from the raw examples `x`, under a spike and log-normal slab prior."""
    xp = x.__array_namespace__()
    directions = l2_normalize(x)
    scaler = _fit_scaler(hyperparameters, vectors, directions, support, pool)
    all_scores = scaler.standardize(directions @ scaler.vectors.T)
    rows, weights = support.subsample
    scores = all_scores[rows]
    y = support.y[rows]

    slab = hyperparameters.name_scale() * xp.exp(hyperparameters.name_scale_spread() * xp.asarray(_NODES, x.dtype))
    slab_log_prior = xp.asarray(_NODE_LOG_WEIGHTS, x.dtype) + hyperparameters.name_trust.evaluate_linear()
    scales = xp.concatenate([xp.zeros(1, x.dtype), slab])
    log_prior = xp.concatenate([xp.zeros(1, x.dtype), slab_log_prior])
    class_mask = xp.where(support.counts > 0, 0, MASKED_LOGIT).astype(x.dtype)
    label_logits = scales[:, None] * scores[xp.arange(len(y)), y] + class_mask[y]
    label_probs = xp.exp(label_logits - log_sum_exp(scales[:, None, None] * scores + class_mask)[..., 0])
    # One name may mislead while the others are informative.
    noise_rate = hyperparameters.name_noise_rate()
    chance = 1 / xp.maximum((support.counts > 0).sum(), 1).astype(x.dtype)
    posterior = softmax(log_prior + xp.log((1 - noise_rate) * label_probs + noise_rate * chance) @ weights)
    agreement = posterior @ ((label_probs - chance) @ weights) / (weights.sum() + 1)
    class_sums = sum_by_class(all_scores, support.y, support.weights, len(vectors))
    return TextPrior(scaler, class_sums, posterior @ scales), NameStatistics(1 - posterior[0], agreement)
