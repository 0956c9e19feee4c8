"""The input and the result of an inference method."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from kshot_jax.array_ops import Array


class Target(NamedTuple):
    """An unnormalized density over vectors `z[p]`: exp(smooth_log_prob(z) - l1 . |z|)."""

    smooth_log_prob: Callable[[jax.Array], jax.Array]
    start: Callable[[jax.Array], jax.Array]  # key -> initial position [p]
    scale: Array  # [p]: approximate posterior standard deviations
    l1: jax.Array | None = None  # [p]
    gibbs_step: Callable[[jax.Array, jax.Array], jax.Array] | None = None  # key, z -> z; preserves the density

    def log_prob(self, z: jax.Array) -> jax.Array:
        """Return the log-density, including the L1 term."""
        return self.smooth_log_prob(z) - (0 if self.l1 is None else jnp.abs(z) @ self.l1)


class InferenceResult(NamedTuple):
    """Posterior draws and run statistics. A point estimate is one draw of one chain."""

    positions: Array  # [chains, draws, p]
    converged: Array | bool  # `compute_diagnostics` also applies the R-hat threshold to Markov chains
    steps: Array | int  # gradient evaluations
    divergences: Array | int = 0
    saturated: Array | int = 0  # draws whose tree reached the depth limit
    log_probs: Array | None = None  # [chains, draws], for Markov chains only


def to_philox_key(key: jax.Array) -> jax.Array:
    """Reinterpret `key` for the Philox generator, which halves a sampler's compilation time relative to Threefry."""
    return jax.random.wrap_key_data(jax.random.key_data(key)[:2], impl="philox4x32")


@custom_vmap
def any_in_batch(flags: jax.Array) -> jax.Array:
    """Reduce `flags` with `any`, across `vmap` axes too, so that a batched loop needs no select on its carry."""
    return jnp.any(flags)


@any_in_batch.def_vmap
def _reduce_batch_axis(axis_size: int, is_batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags), False
