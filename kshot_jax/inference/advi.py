"""Automatic differentiation variational inference with NumPyro's `SVI`."""

import math
from dataclasses import dataclass
from typing import override

import jax
import jax.numpy as jnp

from kshot_jax.inference.method import Method
from kshot_jax.inference.target import InferenceResult, Target

_INITIAL_SCALE = 0.5  # in units of `Target.scale`


@dataclass(frozen=True)
class Advi(Method):
    """Fit a Gaussian to the posterior by maximizing the evidence lower bound (ELBO), and draw from it.

    Parameters
    ----------
    full_rank : bool
        Fit a full covariance matrix instead of a diagonal one.
    steps : int
        Number of Adam steps.
    draws : int
        Number of draws from the fitted Gaussian.
    learning_rate : float
        Initial learning rate of the cosine decay schedule.
    weight_space : bool
        Fit all weights, instead of their projection onto the span of the support set.

    Raises
    ------
    InputError
        If a setting is not positive.
    """

    full_rank: bool = False
    steps: int = 1000
    draws: int = 1000
    learning_rate: float = 0.05

    @property
    @override
    def total_draws(self) -> int:
        return self.draws

    @override
    def run(self, key: jax.Array, target: Target) -> InferenceResult:
        import numpyro
        import optax
        from numpyro import distributions
        from numpyro.distributions import constraints, transforms
        from numpyro.infer import SVI, Trace_ELBO

        start_key, fit_key, draw_key = jax.random.split(key, 3)
        start = target.start(start_key) / target.scale
        size = len(start)

        def model() -> None:
            z = numpyro.sample("z", distributions.ImproperUniform(constraints.real, (), (size,)))
            numpyro.factor("log_joint", target.log_prob(z * target.scale))

        def build_posterior() -> distributions.Distribution:
            mean = numpyro.param("mean", start)
            if not self.full_rank:
                scale = numpyro.param("scale", jnp.full(size, _INITIAL_SCALE), constraint=constraints.softplus_positive)
                return distributions.Normal(mean, scale).to_event(1)
            factor = numpyro.param(
                "cholesky_factor", _INITIAL_SCALE * jnp.eye(size), constraint=constraints.softplus_lower_cholesky
            )
            # A transformed distribution scores a draw from its cached noise. MultivariateNormal solves for the noise,
            # and a batched triangular solve can deadlock the CPU backend (see `sequential_vmap`).
            noise = distributions.Normal(jnp.zeros(size)).to_event(1)
            return distributions.TransformedDistribution(noise, transforms.LowerCholeskyAffine(mean, factor))

        def guide() -> None:
            numpyro.sample("z", build_posterior())

        optimizer = optax.chain(
            optax.adam(optax.cosine_decay_schedule(self.learning_rate, self.steps)),
            # Adam moves all `size` entries of a factor's row at the full rate, even when their gradients are noise.
            optax.masked(optax.scale(1 / math.sqrt(size)), lambda params: {k: v.ndim == 2 for k, v in params.items()}),
        )
        svi = SVI(model, guide, optimizer, Trace_ELBO())
        state, losses = jax.lax.scan(lambda state, _: svi.update(state), svi.init(fit_key), length=self.steps)
        posterior = numpyro.handlers.substitute(build_posterior, svi.get_params(state))()
        draws = posterior.sample(draw_key, (self.draws,))
        window = max(self.steps // 4, 1)
        previous_losses = losses[-2 * window :][:window]
        final_losses = losses[-window:]
        converged = previous_losses.mean() - final_losses.mean() <= final_losses.std()
        return InferenceResult(draws[None] * target.scale, converged, jnp.asarray(self.steps))
