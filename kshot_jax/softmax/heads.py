"""The Flax classifier on top of the features. A linear head is an MLP with no hidden layer."""

from collections.abc import Sequence
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from kshot_jax.array_ops import Array, get_namespace

type Layers = tuple[Array, ...]  # each [outputs, inputs + 1], with the bias last


def append_ones[A: Array](x: A) -> A:
    """Append the constant input of the bias to `x[..., d]`."""
    xp = get_namespace(x)
    return xp.concatenate([x, xp.ones((*x.shape[:-1], 1), x.dtype)], axis=-1)


class Head(nn.Module):
    """ELU layers of the sizes `hidden`, then a linear layer that outputs `class_count` logits.

    Its one parameter, "layers", is a tuple of matrices whose rows the priors describe.
    """

    class_count: int
    hidden: tuple[int, ...] = ()

    @nn.nowrap
    def init_layers(self, key: jax.Array, feature_count: int) -> Layers:
        """Draw truncated normal weights; a square last layer starts as the identity (section 5.2.1)."""
        input_sizes = (feature_count, *self.hidden)
        layers = []
        for index, shape in enumerate(zip((*self.hidden, self.class_count), input_sizes, strict=True)):
            weights = jax.random.truncated_normal(jax.random.fold_in(key, index), -2, 2, shape) / shape[1] ** 0.5
            layers.append(jnp.pad(weights, ((0, 0), (0, 1))))
        if self.hidden[-1:] == (self.class_count,):
            layers[-1] = jnp.eye(self.class_count, self.class_count + 1)
        return tuple(layers)

    @nn.compact
    def __call__(self, x: Array, offset: Array | float | None = None) -> jax.Array:
        """Compute the logits `[n, class_count]` of `x[n, d]`.

        If `offset` is provided, the first layer has no bias column, and `offset`, which broadcasts to `[outputs, n]`,
        is added instead. This applies the head in the coordinates of a `Reparameterization`.
        """
        variable = self.variable("params", "layers", lambda: self.init_layers(self.make_rng("params"), x.shape[-1]))
        first, *later = variable.value
        if offset is None:
            offset = first[:, -1:]
            first = first[:, :-1]
        # Examples are on the last axis, which is the one that is long enough to vectorize.
        outputs = jnp.inner(first, x, precision="highest") + offset
        for rows in later:
            outputs = jnp.matmul(rows[:, :-1], nn.elu(outputs), precision="highest") + rows[:, -1:]
        return outputs.T


def compute_logits(layers: Sequence[Array], x: Array, offset: Array | float | None = None) -> jax.Array:
    """Apply the `Head` whose parameters are `layers` to `x[n, d]`, and return the logits `[n, classes]`."""
    head = Head(len(layers[-1]), tuple(len(rows) for rows in layers[:-1]))
    return cast(jax.Array, head.apply({"params": {"layers": tuple(layers)}}, x, offset))


def log_likelihood(logits: Array, targets: Array) -> jax.Array:
    """Compute eq. 3.3 for one-hot `targets[..., classes]`, in which padding is a row of zeros."""
    return jnp.sum(targets * jax.nn.log_softmax(logits))
