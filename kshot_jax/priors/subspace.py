"""The span of the whitened support set. The likelihood depends on a row only through its projection onto it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kshot_jax.array_ops import Array, squared_norms
from kshot_jax.parallel import sequential_vmap
from kshot_jax.priors.base import Prior
from kshot_jax.priors.reparameterization import Reparameterization, unwhiten

# Both are fractions of the largest eigenvalue.
_GRAM_RESOLUTION = 1e-6  # of a float32 Gram matrix
_RANK_THRESHOLD = 1e-3  # in the second orthogonalization pass


class Span(NamedTuple):
    """Whitened features `[n, d]`, factored as `features[n, r] @ basis[r, d]` along their principal axes.

    r is min(n, d) whatever the rank, so that shapes are static. The singular values of `basis` are one up to the rank
    of the features, and zero beyond it.
    """

    features: jax.Array
    basis: jax.Array

    def project_to_complement(self, vectors: jax.Array) -> jax.Array:
        """Project `vectors[..., d]` onto the orthogonal complement of the span."""
        return vectors - (vectors @ self.basis.T) @ self.basis


def compute_span(features: jax.Array) -> Span:
    """Factor `features` via the smaller Gram matrix. A batched SVD on CUDA loops, and builds a d x d factor."""
    decompose_gram = sequential_vmap(lambda rows: tuple(jnp.linalg.eigh(rows @ rows.T)))
    if len(features) >= features.shape[1]:
        basis = decompose_gram(features.T)[1].T
    else:
        values, vectors = decompose_gram(features)
        inverse_norms = jax.lax.rsqrt(jnp.maximum(values, _GRAM_RESOLUTION * values[-1]) + 1e-30)
        rows = vectors.T @ features * inverse_norms[:, None]
        # A Gram matrix squares the condition number, so rows with small eigenvalues need a second pass.
        values, vectors = decompose_gram(rows)
        basis = (vectors * jnp.where(values > _RANK_THRESHOLD, jax.lax.rsqrt(values), 0)) @ vectors.T @ rows
    # LAPACK and cuSOLVER choose the signs of eigenvectors differently, which must not change the draws.
    basis *= jnp.where(jnp.sum(basis, axis=-1, keepdims=True) < 0, -1, 1)
    return Span(features @ basis.T, basis)


def reduce_elliptical_prior(
    prior: Prior, x: Array, draw_complement: Callable[[jax.Array, jax.Array, int], jax.Array] | None
) -> Reparameterization:
    """Reduce a prior that is spherical after whitening to the span of `x[n, d]`, keeping the full row's `log_prob`.

    `draw_complement(key, z, width)` draws `width` coordinates of a whitened row's complement, given `z[..., r]`. If it
    is None, the complement is zero, which is its mode.
    """
    whitened = prior.reparameterize(x)
    location, root = prior.location_and_root()
    span = compute_span(whitened.features)

    def to_rows(key: jax.Array, z: jax.Array) -> jax.Array:
        complement = span.project_to_complement(draw_complement(key, z, x.shape[-1])) if draw_complement else 0
        return unwhiten(root, z @ span.basis + complement) + location

    def project(key: jax.Array, z: jax.Array, queries: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        assert draw_complement is not None
        whitened_queries = prior.reparameterize(queries)
        # A prediction depends on one query's marginal only, so a single coordinate represents the whole complement.
        complement_norms = jnp.sqrt(squared_norms(span.project_to_complement(whitened_queries.features)))
        features = jnp.vstack([span.basis @ whitened_queries.features.T, complement_norms])
        return jnp.concatenate([z, draw_complement(key, z, 1)], axis=-1), features, whitened_queries.offset

    return whitened._replace(
        features=span.features,
        to_rows=to_rows,
        modes=jnp.zeros((1, len(span.basis))),
        project=project if draw_complement else None,
    )
