"""Posterior draws of the logits, whose disagreement is the epistemic uncertainty. This module uses NumPy only."""

import numpy as np
from scipy.special import entr

from kshot_jax.array_ops import squared_norms
from kshot_jax.discriminant.class_means import ClassMeans
from kshot_jax.discriminant.scores import Sources


def compute_logit_variances(sources: Sources, means: ClassMeans, z: np.ndarray) -> np.ndarray:
    """Return `[queries, classes]`: a logit's variance per unit of the means' weight.

    A class mean has the posterior variance r (1 - rho), mostly along the directions in which the examples scatter.
    """
    alignment = np.maximum(1 - means.precision.compute_squared_norms(z) / (squared_norms(z) + 1e-12), 0)
    quantity = sources.hyperparameters.logit_variance_scale
    scale = np.exp(quantity.evaluate_linear(sources.statistics, scatter_alignment=np.log(alignment + 1e-3)))
    return scale[:, None] * means.predictive.between_fraction * (1 - means.predictive.compute_reliability(means.counts))


def draw_logits(log_probs: np.ndarray, variances: np.ndarray, noise: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return logits `[draws, queries, classes]` whose softmax averages to `exp(log_probs)`.

    The query's class is drawn at `quantiles[draws]`, and then the Gaussian logits conditional on that class.
    """
    is_reached = np.exp(log_probs).cumsum(axis=-1) >= quantiles[:, None, None]
    is_reached[..., -1] = True
    labels = is_reached.argmax(axis=-1)
    logits = np.sqrt(variances) * noise
    logits += log_probs - variances / 2
    draws, queries = np.ogrid[: len(quantiles), : len(variances)]
    logits[draws, queries, labels] += variances[queries, labels]
    return logits


def compute_mutual_information(logits: np.ndarray) -> np.ndarray:
    """Return `[queries]`: the mutual information, in nats, of label and draw, from `[draws, queries, classes]`."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    weights = np.exp(shifted)
    totals = weights @ np.ones(weights.shape[-1], weights.dtype)
    entropies = np.log(totals) - np.vecdot(weights, shifted) / totals
    mean_probs = (1 / totals).T[:, None] @ weights.swapaxes(0, 1) / len(logits)
    return np.maximum(entr(mean_probs[:, 0]).sum(axis=-1) - entropies.mean(axis=0, dtype=float), 0)
