"""NumPyro's No-U-Turn sampler, with vectorized chains."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, override

import jax
import jax.numpy as jnp

from kshot_jax.array_ops import Array
from kshot_jax.errors import InputError
from kshot_jax.inference.method import Method
from kshot_jax.inference.target import InferenceResult, Target, to_philox_key

if TYPE_CHECKING:
    from numpyro.infer.hmc import HMCState

_MIN_DRAWS_PER_CHAIN = 4  # Split R-hat needs two draws in each half of a chain.


@dataclass(frozen=True)
class Nuts(Method):
    """Sample the posterior with NumPyro's No-U-Turn sampler (Hoffman and Gelman, 2014).

    Parameters
    ----------
    warmup : int
        Adaptation steps per chain, which are discarded.
    draws : int
        Draws kept over all chains, rounded up to a multiple of `chains`.
    chains : int
        Number of vectorized chains.
    first_tree_depth : int, optional
        Tree depth limit of the first run, which keeps the mass matrix that the prior and the support set imply. A
        batch waits for its deepest tree, so batched tasks default to a small limit, and those that mix poorly are
        rerun with `max_tree_depth`. A single task defaults to `max_tree_depth`.
    max_tree_depth : int
        Tree depth limit that is never exceeded. A run at this limit also adapts a diagonal mass matrix.
    target_accept_prob : float
        Mean acceptance probability that step size adaptation targets.
    weight_space : bool
        Sample all weights, instead of their projection onto the span of the support set.

    Raises
    ------
    InputError
        If a setting is not positive, `draws < 4 * chains`, or `target_accept_prob >= 1`.
    """

    warmup: int = 500
    draws: int = 2000
    chains: int = 4
    first_tree_depth: int | None = None
    max_tree_depth: int = 8
    target_accept_prob: float = 0.8

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draws < _MIN_DRAWS_PER_CHAIN * self.chains:
            raise InputError(
                f"Nuts: draws must be >= {_MIN_DRAWS_PER_CHAIN} * chains, got draws={self.draws}, chains={self.chains}."
            )
        if self.target_accept_prob >= 1:
            raise InputError(f"Nuts: target_accept_prob must be < 1, got {self.target_accept_prob}.")

    @property
    @override
    def total_draws(self) -> int:
        return math.ceil(self.draws / self.chains) * self.chains

    @property
    def tree_depth(self) -> int:
        """The tree depth limit that `run` applies."""
        return min(self.first_tree_depth or self.max_tree_depth, self.max_tree_depth)

    @override
    def by_chain(self, draws: Array) -> Array:
        return draws.reshape(self.chains, -1, *draws.shape[1:])

    @override
    def run(self, key: jax.Array, target: Target) -> InferenceResult:
        from numpyro.infer.hmc import hmc

        @jax.jit  # Batching the kernel's nested loops traces their bodies repeatedly, but a jitted call only once.
        def compute_potential(z: jax.Array) -> jax.Array:
            return -target.log_prob(z)

        init_kernel, sample_kernel = hmc(compute_potential, algo="NUTS")
        is_truncated = self.tree_depth < self.max_tree_depth
        # Without mass matrix adaptation, warm-up only tunes the step size, for which half the trajectory suffices.
        warmup_depth = max(self.tree_depth - 1, 1) if is_truncated else self.tree_depth

        def init_chain(start_key: jax.Array, kernel_key: jax.Array) -> "HMCState":
            return init_kernel(
                target.start(start_key),
                self.warmup,
                step_size=0.1,
                inverse_mass_matrix=jnp.square(target.scale),
                adapt_mass_matrix=not is_truncated,
                target_accept_prob=self.target_accept_prob,
                trajectory_length=None,
                max_tree_depth=(warmup_depth, self.tree_depth),
                rng_key=kernel_key,
            )

        def step_chain(state: "HMCState", iteration: jax.Array) -> "HMCState":
            if target.gibbs_step:
                gibbs_key, kernel_key = jax.random.split(state.rng_key)
                z = target.gibbs_step(gibbs_key, state.z)
                potential, gradient = jax.value_and_grad(compute_potential)(z)
                state = state._replace(z=z, potential_energy=potential, z_grad=gradient, rng_key=kernel_key)
            # With an unbatched counter, the kernel's warm-up branch stays a conditional instead of becoming a select.
            return sample_kernel(state._replace(i=iteration))

        def step(carry: tuple["HMCState", jax.Array], iteration: jax.Array) -> tuple[tuple, tuple]:
            state, positions = carry
            state = jax.vmap(step_chain, (0, None))(state, iteration)
            # Warm-up positions all go to index 0, which the first draw overwrites.
            positions = jax.lax.dynamic_update_index_in_dim(
                positions, state.z, jnp.maximum(iteration - self.warmup, 0), axis=1
            )
            return (state, positions), (state.potential_energy, state.num_steps, state.diverging)

        draws_per_chain = self.total_draws // self.chains
        state = jax.vmap(init_chain)(*jax.random.split(to_philox_key(key), (2, self.chains)))
        positions = jnp.zeros((self.chains, draws_per_chain, len(target.scale)), state.z.dtype)
        (state, positions), (potentials, step_counts, is_divergent) = jax.lax.scan(
            step, (state, positions), jnp.arange(self.warmup + draws_per_chain)
        )
        return InferenceResult(
            positions=positions,
            converged=jnp.isfinite(state.potential_energy).all(),
            steps=step_counts.sum(),
            divergences=is_divergent[self.warmup :].sum(),
            saturated=jnp.sum(step_counts[self.warmup :] == 2**self.tree_depth - 1),
            log_probs=-potentials[self.warmup :].T,
        )
