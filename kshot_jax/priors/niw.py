"""Gaussians under a Normal-inverse-Wishart (NIW) hyperprior (section 2.2), at its mode or with it integrated out.

With N rows of d weights, m0 = 0, kappa0 = `kappa` * N, nu0 = d + 1 + `strength` * N and
S0 = `scale` * `strength` * N * variance * I, so that the prior mean of the covariance is `scale` * variance * I.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from kshot_jax.priors.base import float32
from kshot_jax.priors.family import Family, Hyperparameters, Rows, grid
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.priors.spectrum import Spectrum, compute_scatter_spectrum
from kshot_jax.priors.student import StudentT


class NiwPosterior(NamedTuple):
    """m_N, kappa_N, nu_N, and S_N = `scatter` + `ridge` * I. `nu` and `ridge` are scalars, or one per candidate."""

    mean: np.ndarray
    kappa: float
    scatter: Spectrum
    nu: np.ndarray
    ridge: np.ndarray

    @property
    def mode_factor(self) -> np.ndarray:
        """The factor of S_N in the mode of the covariance."""
        return 1 / (self.nu + len(self.mean) + 2)

    @property
    def df(self) -> np.ndarray:
        """The degrees of freedom of the posterior predictive Student-t."""
        return self.nu - len(self.mean) + 1

    @property
    def predictive_factor(self) -> np.ndarray:
        """The factor of S_N in the scale matrix of the posterior predictive Student-t (eq. 2.12)."""
        return (self.kappa + 1) / (self.kappa * self.df)


def _compute_posterior(
    rows: Rows, kappa: float, strength: float | np.ndarray, scale: float | np.ndarray
) -> NiwPosterior:
    n, d = rows.weights.shape
    mean = rows.weights.mean(axis=0)
    kappa_0 = kappa * n
    scatter = compute_scatter_spectrum(np.vstack([rows.weights - mean, np.sqrt(kappa_0 * n / (kappa_0 + n)) * mean]))
    nu = np.asarray(d + 1 + strength * n + n)
    ridge = np.asarray(scale * strength * n * rows.variance)
    return NiwPosterior(n * mean / (kappa_0 + n), kappa_0 + n, scatter, nu, ridge)


def fit_niw_mode(rows: Rows, kappa: float, strength: float, scale: float) -> Gaussian:
    """Fit the Gaussian at the mode of the NIW posterior."""
    niw = _compute_posterior(rows, kappa, strength, scale)
    return Gaussian(*float32(niw.mean, niw.scatter.root(float(niw.ridge)) * np.sqrt(niw.mode_factor)))


def fit_niw_predictive(rows: Rows, kappa: float, strength: float, scale: float) -> StudentT:
    """Fit the posterior predictive Student-t of the NIW model."""
    niw = _compute_posterior(rows, kappa, strength, scale)
    return StudentT(*float32(niw.mean, niw.scatter.root(float(niw.ridge)) * np.sqrt(niw.predictive_factor), niw.df))


def _sweep_candidates(
    rows: Rows, held_out: np.ndarray, candidates: Sequence[Hyperparameters], *, predictive: bool
) -> np.ndarray:
    kappas, strengths, scales = np.array([[item["kappa"], item["strength"], item["scale"]] for item in candidates]).T
    scores = np.empty(len(candidates))
    d = held_out.shape[1]
    for kappa in np.unique(kappas):
        mask = kappas == kappa
        niw = _compute_posterior(rows, kappa, strengths[mask], scales[mask])
        factor = niw.predictive_factor if predictive else niw.mode_factor
        squared_distances, log_dets = niw.scatter.compute_distances(held_out - niw.mean, niw.ridge)
        squared_distances /= factor
        if predictive:
            log_normalizer = gammaln((niw.df + d) / 2) - gammaln(niw.df / 2) - d / 2 * np.log(niw.df * np.pi)
            log_probs = log_normalizer - (niw.df + d) / 2 * np.log1p(squared_distances / niw.df)
        else:
            log_probs = -0.5 * (squared_distances + d * np.log(2 * np.pi))
        scores[mask] = log_probs.mean(axis=0) - 0.5 * (log_dets + d * np.log(factor))
    return scores


# The mode's divisor exceeds the mean's by about 2d, so with few rows the mode needs much larger scales.
_CANDIDATES = grid(kappa=(0.01, 1.0, 100.0), strength=np.logspace(-2, 2, 17), scale=2 ** np.arange(-2, 4.1, 0.125))
FAMILIES = {
    "gauss_map": Family(
        "Gauss (MAP prior)", fit_niw_mode, _CANDIDATES, functools.partial(_sweep_candidates, predictive=False)
    ),
    "student_t": Family(
        "Gauss (integr. prior)", fit_niw_predictive, _CANDIDATES, functools.partial(_sweep_candidates, predictive=True)
    ),
}
