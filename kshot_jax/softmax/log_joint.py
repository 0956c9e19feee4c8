"""The log joint of a head and one support set (eq. 3.5), in the coordinates that its priors define."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, override

import chex
import jax
import jax.numpy as jnp

from kshot_jax.array_ops import Array
from kshot_jax.inference.target import Target
from kshot_jax.priors.base import Prior, pytree
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.softmax.gibbs import build_gibbs_step
from kshot_jax.softmax.heads import Layers, append_ones, compute_logits
from kshot_jax.softmax.likelihood import compute_log_likelihood, reduce_classes
from kshot_jax.softmax.parameter_layout import build_layout, split_vector


class LogJoint(NamedTuple):
    """A density over flat vectors `z[p]`, and the maps from them to weights and logits."""

    target: Target
    to_layers: Callable[[jax.Array, jax.Array], Layers]  # key, [draws, p] -> layers [draws, outputs, inputs + 1]
    compute_support_logits: Callable[[jax.Array, jax.Array], jax.Array]  # [p], example indices [m] -> [m, classes]
    # key, [draws, p], queries -> the arguments of `compute_logits` on the queries, with draws of the layers. The first
    # layer has about as many columns as the span has dimensions. None if the prior has no such projection.
    project: Callable[[jax.Array, jax.Array, jax.Array], tuple[Layers, jax.Array, jax.Array]] | None = None


@pytree
class JointHeadPrior(Prior):
    """Section 5.3's joint prior: one density, `flat`, over the concatenation of a head's flattened layers."""

    flat: Prior

    @override
    def scaled(self, factor: float | Array) -> "JointHeadPrior":
        return JointHeadPrior(self.flat.scaled(factor))


def _build_flat_log_joint(prior: Prior, row_counts: Sequence[int], x: jax.Array, targets: jax.Array) -> LogJoint:
    input_counts = (x.shape[-1], *row_counts[:-1])
    shapes = [(row_count, input_count + 1) for row_count, input_count in zip(row_counts, input_counts, strict=True)]
    size = sum(map(math.prod, shapes))
    whitened = prior.reparameterize(jnp.zeros((0, size)))

    def to_layers(key: jax.Array, z: jax.Array) -> Layers:
        return tuple(split_vector(whitened.to_rows(key, z), shapes))

    def compute_support_logits(z: jax.Array, indices: jax.Array | slice = slice(None)) -> jax.Array:
        return compute_logits(to_layers(jax.random.key(0), z), x[indices])

    def log_prob(z: jax.Array) -> jax.Array:
        log_likelihood = compute_log_likelihood(compute_support_logits(z).T, targets.T, targets.sum(axis=-1))
        return log_likelihood + whitened.log_prob(z)

    target = Target(log_prob, lambda key: 0.1 * jax.random.normal(key, (size,)), jnp.ones(size))
    return LogJoint(target, to_layers, compute_support_logits)


def _append_reference_class(contrasts: jax.Array) -> jax.Array:
    """Append a row to C - 1 standard normal rows, so that all differences are those of C independent rows."""
    reference = reduce_classes(jnp.add, contrasts) / -(1 + math.sqrt(len(contrasts) + 1))
    return jnp.concatenate([contrasts, reference[None]])


def build_log_joint(
    priors: Sequence[Prior],
    hidden: tuple[int, ...],
    x: jax.Array,
    targets: jax.Array,
    sampling: bool,
    weight_space: bool,
) -> LogJoint:
    """Build the log joint of `x[n, d]` and `targets[n, classes]`, which is one-hot times each example's weight.

    Unless `weight_space`, the first layer is reduced to the span of `x`, in the way that preserves the posterior if
    `sampling`, and its mode otherwise.
    """
    chex.assert_shape(x, (len(targets), None))
    class_count = targets.shape[-1]
    if isinstance(priors[0], JointHeadPrior):
        return _build_flat_log_joint(priors[0].flat, (*hidden, class_count), x, targets)
    weights = targets.sum(axis=-1)
    class_major_targets = targets.T
    inputs = append_ones(x) * (weights > 0)[:, None]
    first = priors[0].reparameterize(inputs) if weight_space else priors[0].reduce_to_span(inputs, sampling)
    # Under a Gaussian, the mean of the rows is independent of their differences, on which alone the softmax depends.
    use_contrasts = sampling and not (hidden or weight_space) and isinstance(priors[0], Gaussian) and class_count > 1
    layout = build_layout(first, priors[1:], (*hidden, class_count - 1 if use_contrasts else class_count))

    def compute_support_logits(z: jax.Array, indices: jax.Array | slice = slice(None)) -> jax.Array:
        layers = (first.warp(layout.unpack(z)[0]), *layout.to_later_layers(z))
        # In a linear head the offset shifts all of an example's logits equally, which leaves the softmax unchanged.
        logits = compute_logits(layers, first.features[indices], first.offset[indices] if hidden else 0.0)
        return _append_reference_class(logits.T).T if use_contrasts else logits

    def log_likelihood(logits: jax.Array) -> jax.Array:
        return compute_log_likelihood(logits.T, class_major_targets, weights)

    def smooth_log_prob(z: jax.Array) -> jax.Array:
        return log_likelihood(compute_support_logits(z)) + layout.compute_log_prior(z)

    def unpack_first_layer(z: jax.Array) -> jax.Array:
        rows = layout.unpack(z)[0]
        return jax.vmap(_append_reference_class)(rows) if use_contrasts else rows

    def to_layers(key: jax.Array, z: jax.Array) -> Layers:
        if not use_contrasts:
            return layout.to_layers(key, z)
        mean_key, complement_key = jax.random.split(key)
        rows = unpack_first_layer(z)
        mean = jax.random.normal(mean_key, rows[:, :1].shape) / math.sqrt(class_count)
        return (first.to_rows(complement_key, rows - rows.mean(axis=1, keepdims=True) + mean),)

    def project(key: jax.Array, z: jax.Array, queries: jax.Array) -> tuple[Layers, jax.Array, jax.Array]:
        assert first.project is not None
        rows, features, offset = first.project(key, unpack_first_layer(z), append_ones(queries))
        return (rows, *layout.to_later_layers(z)), features.T, offset

    # An example's curvature under the posterior is typically half of its curvature at uniform predictions.
    curvature = 0.5 / class_count * (weights @ first.features**2)
    scale = layout.tile_rows([(1 + curvature) ** -0.5, *(jnp.ones(size + 1) for size in hidden)])

    def start(key: jax.Array) -> jax.Array:
        jitter_key, mode_key = jax.random.split(key)
        z = layout.tile_rows([layer.modes[0] for layer in layout.layers])
        if len(first.modes) > 1 and not hidden:
            likelihood_gradient = (class_major_targets - weights / class_count) @ first.features
            scores = first.log_prob(first.modes) + likelihood_gradient @ first.modes.T
            # Chains start at different modes, so that R-hat detects a failure to mix.
            modes = jax.random.categorical(mode_key, scores / (1 + scores.std())) if sampling else scores.argmax(-1)
            z = first.modes[modes].ravel()
        # The jitter also breaks the symmetry between hidden units.
        return z + 0.5 * scale * jax.random.normal(jitter_key, z.shape) if sampling or hidden else z

    gibbs_step = build_gibbs_step(layout, curvature, log_likelihood) if first.build_proposal else None
    target = Target(smooth_log_prob, start, scale, layout.l1, gibbs_step)
    return LogJoint(target, to_layers, compute_support_logits, project if first.project else None)
