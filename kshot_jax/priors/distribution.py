"""The NumPyro adapter of a prior, in a separate module because NumPyro takes a second to import."""

from typing import TYPE_CHECKING

import jax
from numpyro.distributions import Distribution, constraints

if TYPE_CHECKING:
    from kshot_jax.priors.base import Prior


class RowDistribution(Distribution):
    """The distribution of one row of `width` entries under `prior`."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector
    pytree_data_fields = ("prior",)

    def __init__(self, prior: "Prior", width: int) -> None:
        self.prior = prior
        super().__init__(event_shape=(width,))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:  # type: ignore[override]
        return self.prior.sample(key, sample_shape, self.event_shape[0])

    def log_prob(self, value: jax.Array, intermediates: object = None) -> jax.Array:  # type: ignore[override]
        return self.prior.log_prob(value)
