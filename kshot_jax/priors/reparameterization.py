"""The coordinates in which inference represents a row of weights."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from kshot_jax.array_ops import Array

# key, z[rows, r] -> moves[rows, k, r] and log-weights[rows, k], for a mixture of k components.
type ComponentProposal = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class Reparameterization(NamedTuple):
    """A row as coordinates `z[r]` of order one under the prior. Its outputs are `offset + features @ warp(z)`."""

    features: jax.Array  # [n, r]
    offset: jax.Array  # [n]
    log_prob: Callable[[jax.Array], jax.Array]  # [..., r] -> [...], unnormalized and without the L1 term
    to_rows: Callable[[jax.Array, jax.Array], jax.Array]  # key, [draws, rows, r] -> [draws, rows, d]
    modes: jax.Array  # [k, r]: the prior's modes, used as initial positions
    l1: jax.Array | None = None  # [r]: the density also has the factor exp(-l1 . |z|)
    warp: Callable[[jax.Array], jax.Array] = lambda z: z  # elementwise
    # key, z[draws, rows, r], queries[q, d] -> a[draws, rows, s], b[s, q], c[q], with s much smaller than d. For each
    # query, `a @ b + c` has the same distribution as the outputs of `to_rows`.
    project: Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array, jax.Array]] | None = None
    # For mixtures: approximate likelihood curvature [r] -> proposal. Choosing a move with probability proportional to
    # its weight times its likelihood preserves the posterior.
    build_proposal: Callable[[jax.Array], ComponentProposal] | None = None


def unwhiten[A: Array](root: Array, z: A) -> A:
    """Map vectors `z[..., d]` of identity covariance to the covariance `root @ root.T`."""
    return z @ root.T if root.ndim == 2 else z * root  # type: ignore[return-value]


def whiten(root: Array, centered: Array) -> tuple[Array, jax.Array]:
    """Invert `unwhiten`, and also return log det(root)."""
    width = centered.shape[-1]
    if jnp.ndim(root) < 2:
        return centered / root, jnp.sum(jnp.broadcast_to(jnp.log(root), (width,)))
    z = solve_triangular(root, centered.reshape(-1, width).T, lower=True).T
    return z.reshape(centered.shape), jnp.sum(jnp.log(jnp.diagonal(root)))
