"""Prior families: a fitter and its hyperparameter grid."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kshot_jax.priors.base import Prior

type Hyperparameters = dict[str, float]


class Rows(NamedTuple):
    """The rows that a prior is fitted to.

    Attributes
    ----------
    weights : numpy.ndarray of shape [n, width]
        Rows of trained softmax layers.
    superclass : numpy.ndarray of shape [n], optional
        Superclass index of each row.
    """

    weights: np.ndarray
    superclass: np.ndarray | None = None

    @property
    def variance(self) -> float:
        """The mean variance of one weight. Hyperparameters are multiples of it, which makes them scale invariant."""
        means = self.weights.mean(axis=0)
        centered = (self.weights - means).ravel()
        variance = float(centered @ centered) / len(centered)
        return max(variance, 1e-12 * float(np.mean(means**2)), 1e-30)


def grid(**axes: Iterable[float]) -> tuple[Hyperparameters, ...]:
    """Build the Cartesian product of hyperparameter values.

    Parameters
    ----------
    **axes : iterable of int or float
        Values of each hyperparameter. Integers stay integers, and NumPy scalars become Python numbers.

    Returns
    -------
    tuple of dict
        One mapping from names to values per combination, with the last name varying fastest.
    """
    values = ([np.asarray(value).tolist() for value in axis] for axis in axes.values())
    return tuple(dict(zip(axes, combination, strict=True)) for combination in itertools.product(*values))


@dataclass(frozen=True)
class Family:
    """A family of priors. A module in `kshot_jax.priors` registers families by name in a dictionary `FAMILIES`.

    Parameters
    ----------
    title : str
        Name in reports and error messages.
    fit : callable
        `fit(rows, **hyperparameters)` returns a `Prior` fitted to `rows.weights`, of shape `[n, width]`.
    candidates : sequence of dict
        Hyperparameter settings to compare on held-out rows, usually from `grid`.
    sweep : callable, optional
        `sweep(rows, held_out, candidates)` returns the mean log-density of `held_out[m, width]` under each candidate,
        of shape `[candidates]`. It is a faster equivalent of fitting every candidate.
    includes_bias : bool
        Whether the family models the bias column. If False, the bias gets an independent Gaussian prior.
    min_rows : int
        Minimum number of rows that `fit` needs.
    needs_superclasses : bool
        Whether `fit` reads `rows.superclass`.
    """

    title: str
    fit: Callable[..., Prior]
    candidates: Sequence[Hyperparameters] = ({},)
    sweep: Callable[[Rows, np.ndarray, Sequence[Hyperparameters]], np.ndarray] | None = None
    includes_bias: bool = False
    min_rows: int = 2
    needs_superclasses: bool = False
