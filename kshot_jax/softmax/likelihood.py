"""The softmax likelihood (eq. 3.3) in the class-major layout that inference's inner loops use."""

import functools

import jax
import jax.numpy as jnp

from kshot_jax.array_ops import Array

_MAX_UNROLLED_CLASSES = 8


def reduce_classes(operation: "jnp.BinaryUfunc", values: Array) -> jax.Array:
    """Reduce the first axis of `values`. A short axis is unrolled, so that XLA fuses it with elementwise operations."""
    if len(values) <= _MAX_UNROLLED_CLASSES:
        return functools.reduce(operation, list(values))
    return operation.reduce(values)


def compute_softmax_terms(logits: Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return `logits[classes, ...]` minus their maximum, the exponentials of those, and the exponentials' sum."""
    shifted = -reduce_classes(jnp.maximum, logits) + logits
    exponentials = jnp.exp(shifted)
    return shifted, exponentials, reduce_classes(jnp.add, exponentials)


def compute_likelihood_and_gradient(logits: Array, targets: Array, weights: Array) -> tuple[jax.Array, jax.Array]:
    """Compute the log-likelihood `[...]` of `logits[classes, ..., n]`, and its gradient with respect to them.

    `targets` is one-hot along the first axis, times `weights[n]`; padding has the weight zero. The closed-form gradient
    makes a third of the passes over the logits that autodiff makes.
    """
    # Under a weak prior the logits are large and the log-likelihood is near zero, so only shifted logits are summed.
    shifted, exponentials, normalizers = compute_softmax_terms(logits)
    # Without the select, XLA dispatches the product and its sum to a CPU library that is twenty times slower here.
    target_logits = reduce_classes(jnp.add, jnp.where(targets != 0, shifted * targets, 0))
    values = jnp.sum(target_logits - weights * jnp.log(normalizers), axis=-1)
    return values, -exponentials * (weights / normalizers) + targets


@jax.custom_vjp
def compute_log_likelihood(logits: Array, targets: Array, weights: Array) -> jax.Array:
    """Compute the log-likelihood of `logits[classes, n]`, with the closed-form gradient with respect to `logits`."""
    return compute_likelihood_and_gradient(logits, targets, weights)[0]


compute_log_likelihood.defvjp(
    compute_likelihood_and_gradient, lambda gradient, cotangent: (cotangent * gradient, None, None)
)
