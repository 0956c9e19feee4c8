"""The layout of a head's parameters in the flat vector that inference methods work on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kshot_jax.priors.base import Prior
from kshot_jax.priors.reparameterization import Reparameterization


def split_vector(z: jax.Array, shapes: Sequence[tuple[int, int]]) -> list[jax.Array]:
    """Split the last axis of `z` into matrices of the provided `shapes`."""
    pieces = jnp.split(z, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=-1)
    return [piece.reshape(*z.shape[:-1], *shape) for piece, shape in zip(pieces, shapes, strict=True)]


class ParameterLayout(NamedTuple):
    """A head as one vector `z[p]`, in which each layer has its own coordinates."""

    layers: Sequence[Reparameterization]
    row_counts: Sequence[int]

    def unpack(self, z: jax.Array) -> list[jax.Array]:
        """Split `z[..., p]` into each layer's coordinates `[..., rows, r]`."""
        return split_vector(
            z, [(count, layer.modes.shape[-1]) for layer, count in zip(self.layers, self.row_counts, strict=True)]
        )

    def tile_rows(self, rows: Sequence[jax.Array]) -> jax.Array:
        """Build a vector `[p]` by repeating one row `[r]` per layer."""
        return jnp.concatenate([jnp.tile(row, count) for row, count in zip(rows, self.row_counts, strict=True)])

    @property
    def l1(self) -> jax.Array | None:
        """The L1 coefficients `[p]`, or None if no layer has an L1 term."""
        if all(layer.l1 is None for layer in self.layers):
            return None
        return self.tile_rows(
            [jnp.zeros_like(layer.modes[0]) if layer.l1 is None else layer.l1 for layer in self.layers]
        )

    def compute_log_prior(self, z: jax.Array) -> jax.Array:
        """Compute eq. 3.1, without the L1 term: the rows of all layers are independent."""
        pairs = zip(self.layers, self.unpack(z), strict=True)
        return jnp.asarray(sum(layer.log_prob(rows).sum(axis=-1) for layer, rows in pairs))

    def to_layers(self, key: jax.Array, z: jax.Array) -> tuple[jax.Array, ...]:
        """Convert `z[..., p]` to weights; `key` draws the first layer's component outside the support's span."""
        return self.layers[0].to_rows(key, self.unpack(z)[0]), *self.to_later_layers(z)

    def to_later_layers(self, z: jax.Array) -> tuple[jax.Array, ...]:
        """Convert `z[..., p]` to the weights of all layers but the first. They are never reduced, so need no key."""
        pairs = zip(self.layers[1:], self.unpack(z)[1:], strict=True)
        return tuple(layer.to_rows(jax.random.key(0), rows) for layer, rows in pairs)


def build_layout(
    first_layer: Reparameterization, later_priors: Sequence[Prior], row_counts: Sequence[int]
) -> ParameterLayout:
    """Lay out a head whose later layers are in whitened weight space."""
    later_layers = [
        prior.reparameterize(jnp.zeros((0, input_count + 1)))
        for prior, input_count in zip(later_priors, row_counts[:-1], strict=True)
    ]
    return ParameterLayout([first_layer, *later_layers], row_counts)
