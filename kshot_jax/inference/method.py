"""The base class of the inference methods."""

from dataclasses import dataclass, field, fields
from numbers import Integral, Real

import jax

from kshot_jax.array_ops import Array
from kshot_jax.errors import InputError
from kshot_jax.inference.target import InferenceResult, Target


@dataclass(frozen=True)
class Method:
    """The settings of an inference method. Instances are hashable, so they can be static arguments of `jax.jit`.

    Parameters
    ----------
    weight_space : bool
        Infer all weights, instead of their projection onto the span of the support set.
    """

    weight_space: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        """Check that every numeric field is positive and has its declared type."""
        for item in fields(self):
            value = getattr(self, item.name)
            if item.type not in (int, float, int | None) or (value is None and item.default is None):
                continue
            number_type, description = (Real, "a number") if item.type is float else (Integral, "an integer")
            if not (isinstance(value, number_type) and float(value) > 0):
                raise InputError(f"{type(self).__name__}: {item.name} must be {description} > 0, got {value!r}.")

    @property
    def total_draws(self) -> int:
        """The number of draws over all chains, which is 1 for a point estimate."""
        return 1

    def by_chain(self, draws: Array) -> Array:
        """Reshape `draws` from `[total_draws, ...]` to `[chains, draws, ...]`."""
        return draws[None]

    def run(self, key: jax.Array, target: Target) -> InferenceResult:
        """Run the method on one density. The call is compatible with `jax.jit` and `jax.vmap`.

        Parameters
        ----------
        key : jax.Array
            PRNG key.
        target : Target
            Density over vectors of shape `[p]`.

        Returns
        -------
        InferenceResult
            Positions of shape `[chains, draws, p]`, and run statistics.
        """
        raise NotImplementedError
