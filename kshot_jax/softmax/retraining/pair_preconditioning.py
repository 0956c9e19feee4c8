"""A preconditioner for a linear head of few classes under a Gaussian prior, with a term per pair of classes.

The likelihood's Hessian is the sum over pairs (a, b) and examples x of p_a p_b e e^T (x) x x^T, where e = e_a - e_b. If
each pair's examples have the within-class covariance, it is a graph Laplacian times that covariance, plus one term of
rank one per pair.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from kshot_jax.array_ops import Array
from kshot_jax.parallel import sequential_vmap
from kshot_jax.softmax.likelihood import reduce_classes

MAX_CLASS_COUNT = 8  # The cost grows with the number of pairs.
_DAMPING = 1e-4  # Relative to the largest low-rank term; keeps the inverse positive definite in float32.


def compute_pair_statistics(residuals: jax.Array, features: jax.Array) -> jax.Array:
    """Sum `features[n, r]`, and a column of ones, weighted by the curvature between the block's class and each other.

    `residuals[classes, slots, n]` start at the block's class. The result has the shape `[slots, classes - 1, r + 1]`.
    """
    curvatures = -residuals[1:] * (1 + residuals[1:])
    sums = (curvatures.reshape(-1, len(features)) @ features).reshape(*curvatures.shape[:-1], -1)
    return jnp.concatenate([sums, curvatures.sum(axis=-1, keepdims=True)], axis=-1).swapaxes(0, 1)


def build_pair_preconditioner(variances: Array, statistics: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Approximate the inverse Hessian of each set, from each of its classes' `compute_pair_statistics`."""
    class_count = statistics.shape[1]
    first, second = np.triu_indices(class_count, 1)
    pair_statistics = statistics[:, first, second - first - 1] + statistics[:, second, first - second - 1 + class_count]
    masses = pair_statistics[..., -1:]
    factors = pair_statistics[..., :-1] / jnp.sqrt(masses + 1e-12)  # [sets, pairs, r]
    identity = np.eye(class_count, dtype=np.float32)
    incidence = identity[first] - identity[second]
    laplacians = incidence.T @ (masses * incidence)
    eigenvalues, eigenvectors = jax.vmap(sequential_vmap(lambda matrix: tuple(jnp.linalg.eigh(matrix))))(laplacians)
    # In the Laplacian's eigenbasis, all but the low-rank terms are diagonal. Woodbury's identity adds those.
    inverse_diagonal = 1 / (1 + jnp.maximum(eigenvalues, 0)[..., None] * variances)  # [sets, classes, r]
    loadings = (incidence @ eigenvectors).mT  # [sets, classes, pairs]
    transposed_factors = factors.mT

    def project(rows: jax.Array) -> jax.Array:
        """Multiply `rows[sets, m, r]` by each pair's factor."""
        # Fused with the reduction that follows it, this product takes several times as long.
        return jax.lax.optimization_barrier(rows @ transposed_factors)

    def add_eigenvector(total: jax.Array, item: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        diagonal, loading = item
        return total + loading[..., None] * loading[:, None] * project(factors * diagonal[:, None]), None

    items = (inverse_diagonal.swapaxes(0, 1), loadings.swapaxes(0, 1))
    gram, _ = jax.lax.scan(add_eigenvector, jnp.zeros((len(factors), len(first), len(first))), items)
    capacitance = gram + (1 + _DAMPING * gram.max(axis=(1, 2), keepdims=True)) * jnp.eye(len(first))
    # The rounding error of an explicit inverse would exceed the damping, so it is applied as two factors.
    inverse_root = jax.vmap(sequential_vmap(lambda matrix: jnp.linalg.inv(jnp.linalg.cholesky(matrix))))(capacitance)

    def precondition(vectors: jax.Array) -> jax.Array:
        rows = inverse_diagonal * (eigenvectors.mT @ vectors.reshape(inverse_diagonal.shape))
        projections = reduce_classes(jnp.add, (loadings * project(rows)).swapaxes(0, 1))[:, None]
        coefficients = (projections @ inverse_root.mT) @ inverse_root
        rows -= inverse_diagonal * ((coefficients * loadings) @ factors)
        return (eigenvectors @ rows).reshape(vectors.shape)

    return precondition
