"""The product of a prior on the weights and the thesis's independent Gaussian prior on the bias."""

from typing import override

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import block_diag

from kshot_jax.array_ops import Array
from kshot_jax.priors.base import Prior, float32, pytree
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.priors.reparameterization import ComponentProposal, Reparameterization
from kshot_jax.priors.student import StudentT

# The log-density of a Student-t with this many degrees of freedom equals the Gaussian's to within float32's resolution.
_GAUSSIAN_DF = 1e12


@pytree
class WithBias(Prior):
    """A row whose last entry follows `bias`, independently of the others, which follow `weights`."""

    weights: Prior
    bias: Gaussian

    @override
    def log_prob(self, rows: Array) -> jax.Array:
        return self.weights.log_prob(rows[..., :-1]) + self.bias.log_prob(rows[..., -1:])

    @override
    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        weights_key, bias_key = jax.random.split(key)
        weights = self.weights.draw(weights_key, (*shape[:-1], shape[-1] - 1))
        return jnp.concatenate([weights, self.bias.draw(bias_key, (*shape[:-1], 1))], axis=-1)

    @override
    def get_row_width(self) -> int | None:
        width = self.weights.get_row_width()
        return None if width is None else width + 1

    @override
    def scaled(self, factor: float | Array) -> "WithBias":
        return WithBias(self.weights.scaled(factor), self.bias.scaled(factor))

    @override
    def reparameterize(self, x: Array) -> Reparameterization:
        return _append_bias(self.weights.reparameterize(x[:, :-1]), self.bias.reparameterize(x[:, -1:]))

    @override
    def reduce_to_span(self, x: Array, sampling: bool) -> Reparameterization:
        return _append_bias(self.weights.reduce_to_span(x[:, :-1], sampling), self.bias.reparameterize(x[:, -1:]))


def _append_bias(weights: Reparameterization, bias: Reparameterization) -> Reparameterization:
    """Concatenate the coordinates of the weights with the one coordinate of the bias."""

    def to_rows(key: jax.Array, z: jax.Array) -> jax.Array:
        return jnp.concatenate([weights.to_rows(key, z[..., :-1]), bias.to_rows(key, z[..., -1:])], axis=-1)

    def project(key: jax.Array, z: jax.Array, queries: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        assert weights.project is not None
        rows, features, offset = weights.project(key, z[..., :-1], queries[:, :-1])
        rows = jnp.concatenate([rows, bias.to_rows(key, z[..., -1:])], axis=-1)
        return rows, jnp.vstack([features, queries[:, -1]]), offset

    def build_proposal(curvature: jax.Array) -> ComponentProposal:
        assert weights.build_proposal is not None
        propose_weights = weights.build_proposal(curvature[:-1])

        def propose(key: jax.Array, z: jax.Array) -> tuple[jax.Array, jax.Array]:
            moves, log_weights = propose_weights(key, z[:, :-1])
            return jnp.pad(moves, ((0, 0), (0, 0), (0, 1))), log_weights

        return propose

    return Reparameterization(
        features=jnp.concatenate([weights.features, bias.features], axis=-1),
        offset=weights.offset + bias.offset,
        log_prob=lambda z: weights.log_prob(z[..., :-1]) + bias.log_prob(z[..., -1:]),
        to_rows=to_rows,
        modes=jnp.pad(weights.modes, ((0, 0), (0, 1))),
        l1=None if weights.l1 is None else jnp.pad(weights.l1, (0, 1)),
        warp=lambda z: jnp.concatenate([weights.warp(z[..., :-1]), z[..., -1:]], axis=-1),
        project=project if weights.project else None,
        build_proposal=build_proposal if weights.build_proposal else None,
    )


def with_bias(weights: Prior, bias: Gaussian, feature_count: int) -> Prior:
    """Combine priors on the weights and the bias. Two Gaussians merge into one, to which Newton-CG applies."""
    if not isinstance(weights, Gaussian):
        return WithBias(weights, bias)
    mean = np.append(np.broadcast_to(weights.mean, feature_count), bias.mean)
    if np.ndim(weights.root) == 2:
        return Gaussian(*float32(mean, block_diag(weights.root, bias.root)))
    return Gaussian(*float32(mean, np.append(np.broadcast_to(weights.root, feature_count), bias.root)))


def express_as_student_t(prior: Prior) -> Prior:
    """Give a Gaussian from `with_bias` the pytree of a Student-t with a bias; return any other prior unchanged."""
    if not isinstance(prior, Gaussian) or not np.ndim(prior.mean) or not np.ndim(prior.root):
        return prior
    root = prior.root if np.ndim(prior.root) == 2 else np.diag(prior.root)
    if np.any(root[-1, :-1]):  # The bias is correlated with the weights.
        return prior
    weights = StudentT(*float32(prior.mean[:-1], root[:-1, :-1], _GAUSSIAN_DF))
    return WithBias(weights, Gaussian(*float32(prior.mean[-1:], root[-1, -1])))
