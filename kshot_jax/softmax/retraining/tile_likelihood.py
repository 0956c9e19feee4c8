"""The log-likelihood of one tile, which dominates the run time of multi-set retraining."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from kshot_jax.array_ops import Array
from kshot_jax.softmax.heads import compute_logits
from kshot_jax.softmax.likelihood import compute_likelihood_and_gradient, reduce_classes
from kshot_jax.softmax.parameter_layout import ParameterLayout

_MAX_LOGIT = 20.0  # exp(20) + 1 equals exp(20) in float32.


class TileTerms(NamedTuple):
    """The log-likelihood of a block under each slot's head, and its gradients."""

    values: jax.Array  # [1, slots]
    gradient: jax.Array  # of the parameters: [classes, slots, r] for a linear head, otherwise [1, slots, p]
    residuals: jax.Array  # of the first layer's outputs: [rows, slots, n]


class Block(NamedTuple):
    """Examples of one class, in the first layer's coordinates."""

    features: jax.Array  # [n, r]
    offset: jax.Array  # [n]
    weights: jax.Array  # [n]: one, or zero for padding


def evaluate_linear_tile(rows: jax.Array, block: Block) -> TileTerms:
    """Evaluate linear heads `rows[classes, slots, r]`, each rotated so that the row of the block's class is first."""
    # The softmax depends only on the differences from the first row. Those of all slots form one wide head.
    differences = (rows[1:] - rows[0]).reshape(-1, rows.shape[-1])
    logits, pull_back = jax.vjp(lambda layer: compute_logits([layer], block.features, 0.0).T, differences)
    logits = logits.reshape(len(rows) - 1, rows.shape[1], -1)
    # The first logit is zero. Its exponential is one without a shift, and with a shift it is negligible either way.
    shifts = jax.lax.optimization_barrier(jnp.maximum(reduce_classes(jnp.maximum, logits) - _MAX_LOGIT, 0))
    exponentials = jnp.exp(logits - shifts)
    normalizers = 1 + reduce_classes(jnp.add, exponentials)
    values = -jnp.sum(block.weights * (shifts + jnp.log(normalizers)), axis=-1)
    residuals = exponentials * (-block.weights / normalizers)
    gradient = pull_back(residuals.reshape(len(differences), -1))[0].reshape(rows[1:].shape)
    return TileTerms(values[None], _prepend_negated_sum(gradient), _prepend_negated_sum(residuals))


def _prepend_negated_sum(terms: jax.Array) -> jax.Array:
    return jnp.concatenate([-reduce_classes(jnp.add, terms)[None], terms])


def evaluate_nonlinear_tile(layout: ParameterLayout, z: jax.Array, labels: Array, block: Block) -> TileTerms:
    """Evaluate heads `z[slots, p]` with a hidden layer, in which the block's class has the index `labels[slots]`."""

    def apply_head(z: jax.Array, offset: jax.Array) -> jax.Array:
        return compute_logits((layout.unpack(z)[0], *layout.to_later_layers(z)), block.features, offset).T

    targets = jax.nn.one_hot(labels, layout.row_counts[-1], axis=0)[..., None] * block.weights
    # The gradient with respect to the offsets equals that with respect to the first layer's outputs.
    offsets = jnp.broadcast_to(block.offset, (len(z), layout.row_counts[0], len(block.offset)))
    logits, pull_back = jax.vjp(jax.vmap(apply_head, out_axes=1), z, offsets)
    values, logit_gradient = compute_likelihood_and_gradient(logits, targets, block.weights)
    gradient, residuals = pull_back(logit_gradient)
    return TileTerms(values[None], gradient[None], residuals.swapaxes(0, 1))
