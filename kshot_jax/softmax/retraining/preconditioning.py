"""The coordinates and the preconditioner of multi-set retraining."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from kshot_jax.priors.base import Prior
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.priors.reparameterization import Reparameterization
from kshot_jax.softmax.likelihood import reduce_classes
from kshot_jax.softmax.parameter_layout import ParameterLayout

_SAMPLE_ROWS_PER_FEATURE = 50


@jax.jit
def _compute_whitening(prior: Prior, identity: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    whitened = prior.reparameterize(identity)
    return whitened.features, whitened.l1


def compute_principal_axes(prior: Prior, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the eigenvalues and eigenvectors of the within-class covariance of `blocks`, whitened by `prior`."""
    width = blocks.shape[-1]
    weights = blocks[..., -1:]
    stride = max(int(weights.sum()) // (_SAMPLE_ROWS_PER_FEATURE * width), 1)
    means = blocks.sum(axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
    sample = (blocks[:, ::stride] - weights[:, ::stride] * means).reshape(-1, width)
    identity = np.eye(width, dtype=np.float32)
    with jax.default_matmul_precision("highest"):
        whitening, l1 = jax.device_get(_compute_whitening(prior, identity))
    covariance = whitening.T @ (sample.T @ sample / weights[:, ::stride].sum()) @ whitening
    if l1 is not None:  # An L1 term is not rotation invariant.
        return np.diagonal(covariance), identity
    variances, axes = np.linalg.eigh(covariance)
    return np.maximum(variances, 0), axes


def reparameterize_along_axes(prior: Prior, axes: jax.Array) -> Reparameterization:
    """Rotate the whitened coordinates to `axes`, along which the within-class covariance is diagonal."""
    whitened = prior.reparameterize(jnp.eye(len(axes)))
    return whitened._replace(
        features=whitened.features @ axes,
        # The standard normal density is rotation invariant.
        log_prob=whitened.log_prob if isinstance(prior, Gaussian) else lambda z: whitened.log_prob(z @ axes.T),
        to_rows=lambda key, z: whitened.to_rows(key, z @ axes.T),
    )


def compute_curvature_statistics(residuals: jax.Array, features: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Compute one tile's terms of `build_preconditioner`'s `masses` and `sums`, from `residuals[rows, slots, n]`."""
    # This approximates the softmax's p (1 - p), and is defined for a hidden layer too.
    signed_curvatures = residuals / (1 + jnp.abs(residuals)) ** 2
    weights = jnp.maximum(jnp.stack([signed_curvatures, -signed_curvatures]), 0)
    sums = (weights.reshape(-1, len(features)) @ features).reshape(*weights.shape[:-1], -1)
    return jnp.moveaxis(weights.sum(axis=-1), 0, 2), jnp.moveaxis(sums, 0, 2)


def compute_jacobian(layer: Reparameterization) -> jax.Array:
    """Compute the constant Jacobian of a later layer's row with respect to its coordinates."""
    return jax.jacobian(layer.to_rows, 1)(jax.random.key(0), layer.modes[0])


def build_preconditioner(
    layout: ParameterLayout, variances: jax.Array, masses: jax.Array, sums: jax.Array
) -> Callable[[jax.Array], jax.Array]:
    """Approximate the inverse Hessian of each first-layer row as that of I + mass * diag(variances) + a rank-2 term.

    A row's examples form two groups, with positive and with negative residuals. The groups have the total curvatures
    `masses[sets, rows, 2]` and the curvature-weighted feature sums `sums[sets, rows, 2, d]`, and are assumed to have
    the within-class covariance.
    """
    diagonal = 1 + masses.sum(axis=-1, keepdims=True) * variances
    factors = sums / jnp.sqrt(masses + 1e-12)[..., None]
    if layout.l1 is not None:  # OWL-QN needs a diagonal preconditioner.
        diagonal += jnp.sum(factors**2, axis=-2)
        factors = jnp.zeros_like(factors)
    # Woodbury's identity gives inverse = 1 / diagonal - u u^T - v v^T, with the 2 x 2 system solved by elimination.
    u = factors[..., 0, :] / diagonal
    u /= jnp.sqrt(1 + jnp.sum(u * factors[..., 0, :], axis=-1, keepdims=True))
    v = factors[..., 1, :] / diagonal - u * jnp.sum(u * factors[..., 1, :], axis=-1, keepdims=True)
    v /= jnp.sqrt(1 + jnp.maximum(jnp.sum(v * factors[..., 1, :], axis=-1, keepdims=True), 0))
    inverse_diagonal = 1 / (diagonal * (1 - 1e-5))  # The margin keeps the inverse positive definite in float32.
    # A later layer's inputs are of order one, so its curvature is about the total mass times its prior's variance.
    later_curvatures = [
        1 + jnp.mean(compute_jacobian(layer) ** 2) * layer.modes.shape[-1] * masses.sum(axis=(1, 2))[:, None, None]
        for layer in layout.layers[1:]
    ]
    is_shift_invariant = len(layout.layers) == 1 and layout.l1 is None

    def compute_shift(rows: jax.Array) -> jax.Array | int:
        """Return the mean row, along which a linear head's likelihood is constant and only the prior has curvature."""
        return reduce_classes(jnp.add, rows.swapaxes(0, 1))[:, None] / rows.shape[1] if is_shift_invariant else 0

    def precondition(vectors: jax.Array) -> jax.Array:
        rows, *later_layers = layout.unpack(vectors)
        shift = compute_shift(rows)
        rows -= shift
        projections = jnp.stack([u * rows, v * rows]).sum(axis=-1, keepdims=True)
        rows = rows * inverse_diagonal - u * projections[0] - v * projections[1]
        # Fused with the reshape below, XLA does not vectorize this, and it takes a third of retraining's time.
        rows = jax.lax.optimization_barrier(rows + (shift - compute_shift(rows)))
        later_layers = [layer / curvature for layer, curvature in zip(later_layers, later_curvatures, strict=True)]
        return jnp.concatenate([layer.reshape(len(vectors), -1) for layer in (rows, *later_layers)], axis=-1)

    return precondition
