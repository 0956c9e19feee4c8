"""Gaussian priors."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Real
from typing import Self, override

import jax
import jax.numpy as jnp
import numpy as np

from kshot_jax.array_ops import Array, squared_norms
from kshot_jax.errors import InputError
from kshot_jax.priors.base import Prior, float32, pytree, scale_fields
from kshot_jax.priors.family import Family, Hyperparameters, Rows, grid
from kshot_jax.priors.reparameterization import Reparameterization, unwhiten, whiten
from kshot_jax.priors.spectrum import Spectrum, compute_scatter_spectrum
from kshot_jax.priors.subspace import reduce_elliptical_prior


def _compute_log_kernel(z: Array) -> jax.Array:
    return -0.5 * jnp.asarray(squared_norms(z))


@pytree
class Gaussian(Prior):
    """N(mean, root @ root.T) (eq. 2.2); `root` is a scalar, a diagonal `[d]` or lower triangular `[d, d]`."""

    mean: Array
    root: Array

    @override
    def log_prob(self, rows: Array) -> jax.Array:
        z, log_det = whiten(self.root, rows - self.mean)
        return _compute_log_kernel(z) - log_det - 0.5 * rows.shape[-1] * math.log(2 * math.pi)

    @override
    def location_and_root(self) -> tuple[Array, Array]:
        return self.mean, self.root

    @override
    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return unwhiten(self.root, jax.random.normal(key, shape)) + self.mean

    @override
    def scaled(self, factor: float | Array) -> Self:
        mean, root = scale_fields(factor, self.mean, self.root)
        return dataclasses.replace(self, mean=mean, root=root)

    @override
    def reparameterize(self, x: Array) -> Reparameterization:
        return super().reparameterize(x)._replace(log_prob=_compute_log_kernel)

    @override
    def reduce_to_span(self, x: Array, sampling: bool) -> Reparameterization:
        # In the orthogonal complement of the span, the posterior equals the prior.
        def draw_complement(key: jax.Array, z: jax.Array, width: int) -> jax.Array:
            return jax.random.normal(key, (*z.shape[:-1], width))

        return reduce_elliptical_prior(self, x, draw_complement if sampling else None)


def isotropic_prior(variance: float) -> Gaussian:
    """Create the prior N(0, variance * I), under which MAP is scikit-learn's logistic regression with `C=variance`.

    Parameters
    ----------
    variance : float
        Variance of every weight and of the bias.

    Returns
    -------
    Prior
        Density over rows of any length.

    Raises
    ------
    InputError
        If `variance` is not finite and positive.
    """
    if not (isinstance(variance, Real | np.ndarray | jax.Array) and 0 < variance < math.inf):
        raise InputError(f"variance must be a finite positive number, got {variance!r}.")
    return Gaussian(*float32(0, math.sqrt(variance)))


def fit_isotropic(rows: Rows, mean_shrinkage: float = 0.0) -> Gaussian:
    """Fit one variance for all weights, about the sample mean shrunk toward zero."""
    mean = (1 - mean_shrinkage) * rows.weights.mean(axis=0)
    return Gaussian(*float32(mean, math.sqrt(max(np.mean((rows.weights - mean) ** 2), rows.variance))))


def _compute_moments(rows: Rows) -> tuple[np.ndarray, Spectrum]:
    mean = rows.weights.mean(axis=0)
    return mean, compute_scatter_spectrum((rows.weights - mean) / math.sqrt(len(rows.weights) - 1))


def fit_ridge(rows: Rows, ridge: float) -> Gaussian:
    """Fit Burgess et al.'s N(mean, covariance + lambda I), with lambda = `ridge * rows.variance`."""
    mean, covariance = _compute_moments(rows)
    return Gaussian(*float32(mean, covariance.root(ridge * rows.variance)))


def _sweep_ridges(rows: Rows, held_out: np.ndarray, candidates: Sequence[Hyperparameters]) -> np.ndarray:
    mean, covariance = _compute_moments(rows)
    ridges = rows.variance * np.array([candidate["ridge"] for candidate in candidates])
    return covariance.compute_gaussian_log_prob(held_out - mean, ridges).mean(axis=0)


RIDGES = grid(ridge=np.logspace(-3, 1, 25))
FAMILIES = {
    "gauss_iso": Family("Gauss (iso)", fit_isotropic, grid(mean_shrinkage=(0.0, 0.5, 0.75, 1.0))),
    "gauss_informed": Family("Informed prior", fit_ridge, RIDGES, _sweep_ridges, includes_bias=True),
    "gauss_spherical": Family("Spherical prior", fit_isotropic, grid(mean_shrinkage=(1.0,)), includes_bias=True),
}
