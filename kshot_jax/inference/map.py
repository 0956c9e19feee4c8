"""Maximum a posteriori (MAP) estimation."""

from dataclasses import dataclass
from typing import override

import jax
import jax.numpy as jnp

from kshot_jax.inference.lbfgs import minimize
from kshot_jax.inference.method import Method
from kshot_jax.inference.target import InferenceResult, Target


@dataclass(frozen=True)
class Map(Method):
    """Find the posterior mode with L-BFGS, or with Newton-CG for a linear head under a Gaussian prior.

    Parameters
    ----------
    tolerance : float
        The fit has converged when `|gradient| <= tolerance * |z|`, where `z` is the weights whitened by the prior.
    max_steps : int
        Maximum number of gradient evaluations.
    weight_space : bool
        Optimize all weights, instead of their projection onto the span of the support set.

    Raises
    ------
    InputError
        If a setting is not positive.
    """

    tolerance: float = 1e-4
    max_steps: int = 1000

    @override
    def run(self, key: jax.Array, target: Target) -> InferenceResult:
        value_and_grad = jax.value_and_grad(lambda z, _: -target.smooth_log_prob(z))
        result = minimize(value_and_grad, target.start(key), self.tolerance, self.max_steps, target.l1)
        return InferenceResult(result.position[None, None], result.converged, result.steps)


@dataclass(frozen=True)
class Adam(Method):
    """Find the posterior mode with a fixed number of Adam steps, as in section 5.2.3 of the thesis.

    Parameters
    ----------
    steps : int
        Number of steps.
    learning_rate : float
        Initial learning rate of the cosine decay schedule.
    weight_space : bool
        Optimize all weights, instead of their projection onto the span of the support set.

    Raises
    ------
    InputError
        If a setting is not positive.
    """

    steps: int = 1000
    learning_rate: float = 0.1

    @override
    def run(self, key: jax.Array, target: Target) -> InferenceResult:
        import optax

        optimizer = optax.adam(optax.cosine_decay_schedule(self.learning_rate, self.steps))

        def step(carry: tuple[jax.Array, optax.OptState], _: None) -> tuple[tuple, jax.Array]:
            z, state = carry
            loss, gradient = jax.value_and_grad(lambda z: -target.log_prob(z))(z)
            update, state = optimizer.update(gradient, state)
            return (z + update, state), loss

        start = target.start(key)
        (z, _), losses = jax.lax.scan(step, (start, optimizer.init(start)), length=self.steps)
        converged = jnp.abs(losses[-1] - losses[self.steps * 3 // 4]) <= 1e-2 * (1 + jnp.abs(losses[-1]))
        return InferenceResult(z[None, None], converged, jnp.asarray(self.steps))
