"""The interface of a prior over the rows of a layer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, dataclass_transform, override

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.array_ops import Array
from kshot_jax.errors import InputError
from kshot_jax.parallel import check_not_forked
from kshot_jax.priors.reparameterization import Reparameterization, unwhiten

if TYPE_CHECKING:
    from numpyro.distributions import Distribution


@dataclass_transform(frozen_default=True)
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass, and register it as a JAX pytree whose leaves are its fields.

    Parameters
    ----------
    cls : type
        Class with annotated fields, usually a subclass of `Prior`.

    Returns
    -------
    type
        The same class, whose instances can pass through `jit`, `vmap` and `grad`.
    """
    return jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False)(cls))


def float32(*values: ArrayLike) -> tuple[np.ndarray, ...]:
    """Convert a fitter's results to the fields of a prior.

    Parameters
    ----------
    *values : array_like
        Numbers or arrays of any shape.

    Returns
    -------
    tuple of numpy.ndarray
        One float32 array per value, on the host.
    """
    return tuple(np.asarray(value, np.float32) for value in values)


class Prior:
    """A probability density over one row of a layer: the weights of one output, with the bias last.

    A subclass is decorated with `pytree` and must define `log_prob`. Defining `location_and_root` makes inference
    faster, and defining `draw` enables `sample`.
    """

    def log_prob(self, rows: Array) -> jax.Array:
        """Compute the normalized log-density.

        Parameters
        ----------
        rows : array of shape [..., width]
            Rows at which to evaluate the density.

        Returns
        -------
        jax.Array of shape [...]
            Log-density of each row.
        """
        raise NotImplementedError

    def location_and_root(self) -> tuple[Array, Array]:
        """Return the approximate mean and scale, by which inference whitens the weights.

        Returns
        -------
        location : array of shape [] or [width]
            Approximate mean.
        root : array of shape [], [width] or [width, width]
            Square root of the approximate covariance: a scalar, a diagonal or a lower triangular matrix.
        """
        return jnp.zeros(()), jnp.ones(())

    def covariance(self, width: int) -> np.ndarray:
        """Compute the covariance matrix, up to a positive factor.

        Parameters
        ----------
        width : int
            Length of a row.

        Returns
        -------
        numpy.ndarray of shape [width, width]
            The covariance that `location_and_root` implies.
        """
        transposed_root = np.asarray(unwhiten(self.location_and_root()[1], jnp.eye(width)))
        return transposed_root.T @ transposed_root

    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draw independent rows. Subclasses define this method, and users call `sample`.

        Parameters
        ----------
        key : jax.Array
            PRNG key.
        shape : tuple of int
            Shape of the result, whose last entry is the row width.

        Returns
        -------
        jax.Array of shape `shape`
            Rows drawn from the prior.

        Raises
        ------
        InputError
            If the subclass does not define this method.
        """
        raise InputError(f"{type(self).__name__} cannot be sampled because it does not define draw(key, shape).")

    def get_row_width(self) -> int | None:
        """Return the length of a row.

        Returns
        -------
        int or None
            The length, or None if the prior applies to rows of any length.
        """
        return max((np.shape(part)[-1] for part in self.location_and_root() if np.ndim(part)), default=None)

    def _resolve_width(self, width: int | None) -> int:
        row_width = self.get_row_width()
        if width is None:
            if row_width is None:
                raise InputError("width is required for a prior over rows of any length: pass the feature count + 1.")
            return row_width
        if row_width not in (None, 1, width):
            raise InputError(f"width must equal the prior's row width {row_width}, got {width}.")
        return width

    def sample(self, key: jax.Array, shape: int | tuple[int, ...] = (), width: int | None = None) -> jax.Array:
        """Draw independent rows from the prior.

        Parameters
        ----------
        key : jax.Array
            PRNG key.
        shape : int or tuple of int
            Batch shape.
        width : int, optional
            Length of a row. Required only if the prior applies to rows of any length.

        Returns
        -------
        jax.Array of shape [*shape, width]
            Rows drawn from the prior.

        Raises
        ------
        InputError
            If `width` is missing or differs from the prior's, or the prior does not define `draw`.
        """
        check_not_forked()
        with jax.default_matmul_precision("highest"):
            return self.draw(key, (*np.atleast_1d(shape).astype(int).tolist(), self._resolve_width(width)))

    def to_numpyro(self, width: int | None = None) -> "Distribution":
        """Convert the prior to a NumPyro distribution.

        Parameters
        ----------
        width : int, optional
            Length of a row. Required only if the prior applies to rows of any length.

        Returns
        -------
        numpyro.distributions.Distribution
            Distribution with event shape `[width]`. Its `expand([class_count])` is a distribution over a layer.

        Raises
        ------
        InputError
            If `width` is missing or differs from the prior's.
        """
        from kshot_jax.priors.distribution import RowDistribution

        return RowDistribution(self, self._resolve_width(width))

    def scaled(self, factor: float | Array) -> "Prior":
        """Return the density of the rows multiplied by `factor`. All factors share one compiled program.

        Parameters
        ----------
        factor : float or array of shape []
            Positive scale factor.

        Returns
        -------
        Prior
            The scaled prior.

        Raises
        ------
        InputError
            If `factor` is not finite and positive.
        """
        return Scaled(self, *scale_fields(factor, np.ones(())))

    def reparameterize(self, x: Array) -> Reparameterization:
        """Express a row in whitened weight space.

        Parameters
        ----------
        x : array of shape [n, width]
            Inputs of the layer, with a final column of ones.

        Returns
        -------
        Reparameterization
            Coordinates of shape `[width]`, shifted and scaled by `location_and_root`.
        """
        location, root = self.location_and_root()

        def to_rows(z: jax.Array) -> jax.Array:
            return jnp.asarray(location + unwhiten(root, z))

        return Reparameterization(
            features=jnp.asarray(unwhiten(root.T, x)),
            offset=jnp.sum(x * location, axis=-1),
            log_prob=lambda z: self.log_prob(to_rows(z)),
            to_rows=lambda key, z: to_rows(z),
            modes=jnp.zeros((1, x.shape[-1])),
        )

    def reduce_to_span(self, x: Array, sampling: bool) -> Reparameterization:
        """Express a row in the fewest coordinates that keep inference exact; by default, in weight space.

        Parameters
        ----------
        x : array of shape [n, width]
            Inputs of the layer on the support set, with a final column of ones.
        sampling : bool
            Preserve the posterior distribution if True, and the posterior mode if False.

        Returns
        -------
        Reparameterization
            Coordinates of shape `[r]`, with `r <= width`.
        """
        return self.reparameterize(x)


@pytree
class Scaled(Prior):
    """The density of `factor` times a row of `unit`, for a family that does not scale its own fields."""

    unit: Prior
    factor: Array

    @override
    def log_prob(self, rows: Array) -> jax.Array:
        return self.unit.log_prob(rows / self.factor) - rows.shape[-1] * jnp.log(self.factor)

    @override
    def location_and_root(self) -> tuple[Array, Array]:
        location, root = scale_fields(self.factor, *self.unit.location_and_root())
        return location, root

    @override
    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.unit.draw(key, shape) * self.factor


def scale_fields(factor: float | Array, *fields: Array) -> tuple[Array, ...]:
    """Multiply a prior's fields by a positive `factor`, keeping float32 so that no program is recompiled."""
    if not isinstance(factor, jax.Array) and not 0 < factor < np.inf:
        raise InputError(f"factor must be a finite positive number, got {factor}.")
    if any(isinstance(value, jax.Array) for value in (factor, *fields)):
        return tuple(jnp.asarray(factor * field, jnp.float32) for field in fields)
    return float32(*(factor * field for field in fields))


def check_prior(prior: object, feature_count: int) -> None:
    """Raise InputError unless `prior` is a density over rows of `feature_count` weights and a bias."""
    if not isinstance(prior, Prior):
        raise InputError(f"prior must be a Prior, such as isotropic_prior(variance), got {type(prior).__name__}.")
    if any(np.ndim(leaf) for leaf in jax.tree.leaves(prior)):
        try:
            jax.eval_shape(type(prior).log_prob, prior, np.zeros(feature_count + 1, np.float32))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"prior must be a density over {feature_count} features and a bias, but its log_prob rejects a row of "
                f"width {feature_count + 1}."
            ) from error
