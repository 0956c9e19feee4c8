"""Fitting mixtures of Gaussians, by expectation-maximization (EM) or with one component per superclass."""

import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kshot_jax.array_ops import log_sum_exp
from kshot_jax.priors.base import float32
from kshot_jax.priors.family import Family, Hyperparameters, Rows, grid
from kshot_jax.priors.gaussian import RIDGES
from kshot_jax.priors.mixture import Mixture
from kshot_jax.priors.spectrum import Spectrum, compute_scatter_spectrum

MAX_COMPONENTS = 70
# EM always runs at this ridge. A candidate's ridge enters only the last M-step, which makes the sweep closed-form.
_EM_RIDGE = 0.1
_EM_MAX_STEPS = 30
_EM_TOLERANCE = 1e-2


class Component(NamedTuple):
    """One Gaussian of a mixture, before a ridge is added to its covariance."""

    log_weight: float
    mean: np.ndarray  # [d]
    covariance: Spectrum


def run_m_step(weights: np.ndarray, responsibilities: np.ndarray, covariance_type: str) -> list[Component]:
    """Estimate the non-empty components from `weights[n, d]` and `responsibilities[n, k]`."""
    components = []
    for responsibility in responsibilities.T:
        # In a hundred dimensions nearly every responsibility is 0 or 1, so most rows can be skipped.
        members = np.flatnonzero(responsibility > 1e-7)
        if not len(members):
            continue
        total = responsibility[members].sum()
        fractions = (responsibility[members] / total).astype(weights.dtype)
        mean = fractions @ weights[members]
        centered = (weights[members] - mean) * np.sqrt(fractions)[:, None]
        if covariance_type == "full":
            covariance = compute_scatter_spectrum(centered)
        else:
            variances = np.sum(centered**2, axis=0)
            covariance = Spectrum(np.full_like(variances, variances.mean()) if covariance_type == "iso" else variances)
        components.append(Component(np.log(total / len(weights)), mean, covariance))
    return components


def compute_joint_log_probs(components: Sequence[Component], weights: np.ndarray, ridges: np.ndarray) -> np.ndarray:
    """Compute log(weight * density) of `weights[n, d]`, with the shape `[n, components, ridges]`."""
    log_probs = [
        log_weight + covariance.compute_gaussian_log_prob(weights - mean, ridges)
        for log_weight, mean, covariance in components
    ]
    return np.stack(log_probs, axis=1)


def _init_responsibilities(weights: np.ndarray, component_count: int) -> np.ndarray:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):  # Duplicate rows leave clusters empty.
        return np.eye(component_count)[KMeans(component_count, n_init=1, random_state=0).fit_predict(weights)]


def _run_em(rows: Rows, component_count: int, covariance_type: str) -> list[Component]:
    weights = rows.weights.astype(np.float32)
    ridges = np.array([_EM_RIDGE * rows.variance])
    components = run_m_step(weights, _init_responsibilities(weights, component_count), covariance_type)
    previous_log_likelihood = -np.inf
    for _ in range(_EM_MAX_STEPS if component_count > 1 else 0):
        joint_log_probs = compute_joint_log_probs(components, weights, ridges)[..., 0]
        log_likelihoods = log_sum_exp(joint_log_probs)
        if abs(log_likelihoods.mean() - previous_log_likelihood) < _EM_TOLERANCE:
            break
        previous_log_likelihood = log_likelihoods.mean()
        components = run_m_step(weights, np.exp(joint_log_probs - log_likelihoods), covariance_type)
    return components


def fit_mixture(component_count: int, covariance_type: str, rows: Rows, ridge: float) -> Mixture:
    """Fit by EM, and add `ridge * rows.variance` to the diagonal of each covariance (section 3.2.2)."""
    log_weights, means, covariances = zip(*_run_em(rows, component_count, covariance_type), strict=True)
    absolute_ridge = ridge * rows.variance
    return Mixture(*float32(log_weights, means, [covariance.root(absolute_ridge) for covariance in covariances]))


def _sweep_ridges(
    component_count: int, covariance_type: str, rows: Rows, held_out: np.ndarray, candidates: Sequence[Hyperparameters]
) -> np.ndarray:
    ridges = rows.variance * np.array([candidate["ridge"] for candidate in candidates])
    components = _run_em(rows, component_count, covariance_type)
    return log_sum_exp(compute_joint_log_probs(components, held_out, ridges), axis=1).mean(axis=(0, 1))


def fit_superclass_mixture(rows: Rows, mean_shrinkage: float, variance_shrinkage: float) -> Mixture:
    """Fit one isotropic component per superclass, shrunk toward the mean and the variance of all rows."""
    assert rows.superclass is not None
    components = run_m_step(rows.weights, rows.superclass[:, None] == np.unique(rows.superclass), "iso")
    log_weights, means, covariances = zip(*components, strict=True)
    variances = np.array([covariance.values for covariance in covariances])
    shrunk_means = (1 - mean_shrinkage) * np.array(means) + mean_shrinkage * rows.weights.mean(axis=0)
    shrunk_variances = (1 - variance_shrinkage) * variances + variance_shrinkage * rows.variance
    return Mixture(*float32(log_weights, shrunk_means, np.sqrt(shrunk_variances)))


FAMILIES = {
    f"gmm{component_count}_{covariance_type}": Family(
        f"GMM {component_count} ({covariance_type})",
        functools.partial(fit_mixture, component_count, covariance_type),
        RIDGES,
        functools.partial(_sweep_ridges, component_count, covariance_type),
        min_rows=max(component_count, 2),
    )
    for component_count in range(1, MAX_COMPONENTS + 1)
    for covariance_type in ("iso", "diag", "full")
} | {
    "gmm_superclass": Family(
        "GMM (superclasses)",
        fit_superclass_mixture,
        grid(mean_shrinkage=(0.0, 0.2, 0.4, 0.6), variance_shrinkage=(0.25, 0.5, 0.75, 1.0)),
        needs_superclasses=True,
    )
}
