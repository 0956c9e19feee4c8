"""Laplace priors, which favor sparse weights."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import override

import jax
import jax.numpy as jnp
import numpy as np

from kshot_jax.array_ops import Array
from kshot_jax.priors.base import Prior, float32, pytree, scale_fields
from kshot_jax.priors.family import Family, Hyperparameters, Rows, grid
from kshot_jax.priors.reparameterization import Reparameterization


@pytree
class Laplace(Prior):
    """Independent Laplace weights; `location` and `scale` are scalars or have the shape `[d]`."""

    location: Array
    scale: Array

    @override
    def log_prob(self, rows: Array) -> jax.Array:
        return -jnp.sum(jnp.abs(rows - self.location) / self.scale + jnp.log(2 * self.scale), axis=-1)

    @override
    def location_and_root(self) -> tuple[Array, Array]:
        return self.location, math.sqrt(2) * self.scale

    @override
    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.laplace(key, shape) * self.scale + self.location

    @override
    def scaled(self, factor: float | Array) -> "Laplace":
        return Laplace(*scale_fields(factor, self.location, self.scale))

    @override
    def reparameterize(self, x: Array) -> Reparameterization:
        # Declaring the density as an L1 term lets MAP set weights exactly to `location`.
        l1 = jnp.full(x.shape[-1], math.sqrt(2))
        return super().reparameterize(x)._replace(log_prob=lambda z: jnp.zeros(z.shape[:-1]), l1=l1)

    @override
    def reduce_to_span(self, x: Array, sampling: bool) -> Reparameterization:
        whitened = self.reparameterize(x)
        if not sampling:
            return whitened

        # The gradient's discontinuity at `location` forces small leapfrog steps. Under the change of variables
        # |weight - location| / scale = |z| + z^2 / 2, the density of z is differentiable and nearly Gaussian.
        def warp(z: jax.Array) -> jax.Array:
            return z * (1 + jnp.abs(z) / 2) / math.sqrt(2)

        def log_prob(z: jax.Array) -> jax.Array:
            return jnp.sum(jnp.log(1 + jnp.abs(z)) - jnp.abs(z) - z**2 / 2, axis=-1)

        return whitened._replace(
            log_prob=log_prob, to_rows=lambda key, z: whitened.to_rows(key, warp(z)), l1=None, warp=warp
        )


def fit_laplace(rows: Rows, location_shrinkage: float = 0.0, scale_shrinkage: float = 0.0) -> Laplace:
    """Fit by maximum likelihood, with the medians shrunk toward zero and the scales toward their mean."""
    return next(_fit_candidates(rows, [{"location_shrinkage": location_shrinkage, "scale_shrinkage": scale_shrinkage}]))


def _fit_candidates(rows: Rows, candidates: Sequence[Hyperparameters]) -> Iterator[Laplace]:
    medians = np.median(rows.weights, axis=0)
    min_scale = 1e-3 * math.sqrt(rows.variance)
    for location_shrinkage, group in itertools.groupby(candidates, operator.itemgetter("location_shrinkage")):
        location = (1 - location_shrinkage) * medians
        scales = np.abs(rows.weights - location).mean(axis=0)
        for candidate in group:
            scale = scales + candidate["scale_shrinkage"] * (scales.mean() - scales)
            yield Laplace(*float32(location, np.maximum(scale, min_scale)))


def _sweep_candidates(rows: Rows, held_out: np.ndarray, candidates: Sequence[Hyperparameters]) -> np.ndarray:
    return -np.array(
        [
            np.sum(np.abs(held_out - prior.location).mean(axis=0) / prior.scale + np.log(2 * prior.scale))
            for prior in _fit_candidates(rows, candidates)
        ]
    )


_LOCATION_SHRINKAGES = (0.0, 0.5, 1.0)
FAMILIES = {
    "laplace_iso": Family(
        "Laplace (iso)",
        fit_laplace,
        grid(location_shrinkage=_LOCATION_SHRINKAGES, scale_shrinkage=(1.0,)),
        _sweep_candidates,
    ),
    "laplace_diag": Family(
        "Laplace (diag)",
        fit_laplace,
        grid(location_shrinkage=_LOCATION_SHRINKAGES, scale_shrinkage=(0.0, 0.25, 0.5, 0.75)),
        _sweep_candidates,
    ),
}
