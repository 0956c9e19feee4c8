"""The multivariate Student-t prior."""

import math
from typing import override

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln

from kshot_jax.array_ops import Array, squared_norms
from kshot_jax.priors.base import Prior, pytree, scale_fields
from kshot_jax.priors.reparameterization import Reparameterization, unwhiten, whiten
from kshot_jax.priors.subspace import reduce_elliptical_prior


def _draw_standard_t(key: jax.Array, df: Array, shape: tuple[int, ...]) -> jax.Array:
    """Draw from T(0, I, df) over the last axis of `shape`."""
    if shape[-1] == 1:
        # The polar method (Bailey, 1994) has no rejection loop, which would take a second to compile.
        radial, angular = jax.random.uniform(key, (2, *shape))
        return jnp.sqrt(df * jnp.expm1(-2 / df * jnp.log1p(-radial))) * jnp.cos(2 * math.pi * angular)
    normal_key, scale_key = jax.random.split(key)
    return jnp.sqrt(df / jax.random.chisquare(scale_key, df, (*shape[:-1], 1))) * jax.random.normal(normal_key, shape)


@pytree
class StudentT(Prior):
    """T(mean, root @ root.T, df); `root` is a scalar, a diagonal `[d]` or lower triangular `[d, d]`."""

    mean: Array
    root: Array
    df: Array

    def _compute_log_kernel(self, z: Array, dimension: int) -> jax.Array:
        return jnp.log1p(squared_norms(z) / self.df) * (-0.5 * (self.df + dimension))

    @override
    def log_prob(self, rows: Array) -> jax.Array:
        d = rows.shape[-1]
        z, log_det = whiten(self.root, rows - self.mean)
        # At large df, a difference of two log-gammas loses every digit in float32.
        log_gamma_ratio = math.lgamma(d / 2) - betaln(self.df / 2, d / 2)
        return self._compute_log_kernel(z, d) + log_gamma_ratio - d / 2 * jnp.log(self.df * math.pi) - log_det

    @override
    def location_and_root(self) -> tuple[Array, Array]:
        return self.mean, self.root

    @override
    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return unwhiten(self.root, _draw_standard_t(key, self.df, shape)) + self.mean

    @override
    def scaled(self, factor: float | Array) -> "StudentT":
        mean, root = scale_fields(factor, self.mean, self.root)
        return StudentT(mean, root, self.df)

    @override
    def reparameterize(self, x: Array) -> Reparameterization:
        return super().reparameterize(x)._replace(log_prob=lambda z: self._compute_log_kernel(z, x.shape[-1]))

    @override
    def reduce_to_span(self, x: Array, sampling: bool) -> Reparameterization:
        # The mode maximizes the full density restricted to the span, whereas draws follow the span's marginal.
        if not sampling:
            return reduce_elliptical_prior(self, x, None)

        def draw_complement(key: jax.Array, z: jax.Array, width: int) -> jax.Array:
            df = self.df + z.shape[-1]
            scale = jnp.sqrt((self.df + squared_norms(z)[..., None]) / df)
            return scale * _draw_standard_t(key, df, (*z.shape[:-1], width))

        span = reduce_elliptical_prior(self, x, draw_complement)
        return span._replace(log_prob=lambda z: self._compute_log_kernel(z, z.shape[-1]))
