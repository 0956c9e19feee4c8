"""One-dimensional searches: over a grid, or for a temperature."""

import functools
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize_scalar

from kshot_jax.array_ops import log_sum_exp


def minimize_on_grid(loss: Callable[[int], float], limit: int) -> int:
    """Return the integer in `[-limit, limit]` that minimizes a unimodal `loss`, by descent from zero."""
    loss = functools.cache(loss)
    step = 0
    for direction in (1, -1):
        while abs(step + direction) <= limit and loss(step + direction) < loss(step):
            step += direction
    return step


def compute_mean_nll(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean negative log-likelihood of `labels[n]` under `logits[n, classes]`."""
    by_class = np.ascontiguousarray(logits.T)  # NumPy is slow to reduce along a short last axis.
    return float(np.mean(log_sum_exp(by_class, axis=0) - by_class[labels, np.arange(len(labels))]))


def fit_inverse_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the factor of `logits[n, classes]` under which `labels[n]` are most likely."""
    center = -np.log(logits.std(axis=1).mean() + 1e-30)

    def compute_loss(log_factor: float) -> float:
        # Without this wide Gaussian prior, the factor of separable logits would be infinite.
        return len(labels) * compute_mean_nll(np.exp(log_factor) * logits, labels) + 0.05 * (log_factor - center) ** 2

    return float(np.exp(minimize_scalar(compute_loss, bounds=(center - 8, center + 8), options={"xatol": 0.01}).x))
