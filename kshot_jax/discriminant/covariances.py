"""The candidate estimators of a learned prior's covariance."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from kshot_jax.array_ops import TINY, l2_normalize
from kshot_jax.data.episodes import group_indices_by_class
from kshot_jax.errors import InputError
from kshot_jax.inference import Map
from kshot_jax.priors.family import Rows
from kshot_jax.priors.selection import compute_held_out_log_prob, find_family, select_modeled_columns
from kshot_jax.priors.spectrum import compute_scatter_spectrum
from kshot_jax.softmax.newton_cg import solve_softmax_map

_MAX_HEAD_CLASSES = 200
_MAX_HEAD_EXAMPLES = 6400

# Maps a grid point, as keyword arguments, to a root `[d, r]` of the covariance.
type RootEstimator = Callable[..., np.ndarray]


class BaseClasses:
    """The directions `[n, d]` of base examples from their `centre`, with lazily computed shared statistics."""

    def __init__(self, centre: np.ndarray, directions: np.ndarray, y: np.ndarray) -> None:
        self.centre = centre
        self.directions = directions
        self.y = y
        self.groups = group_indices_by_class(y, y.max() + 1)
        self.means = np.stack([directions[group].mean(axis=0) for group in self.groups])

    @functools.cached_property
    def within_spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues, scaled to a mean of one, and the eigenvectors of the within-class scatter."""
        residuals = self.directions - self.means[self.y]
        values, vectors = np.linalg.eigh(residuals.T @ residuals)
        return np.maximum(values, 0) / max(values.mean(), TINY), vectors

    @functools.cached_property
    def head_rows(self) -> np.ndarray:
        """The MAP softmax weights of a sample of the classes."""
        groups = self.groups[:: -(-len(self.groups) // _MAX_HEAD_CLASSES)]
        rows = np.concatenate([group[: _MAX_HEAD_EXAMPLES // len(groups)] for group in groups])
        targets = np.unique(self.y[rows])[:, None] == self.y[rows]
        result = solve_softmax_map(2 * self.directions[rows], targets.astype(np.float32), Map(tolerance=1e-2))
        return np.asarray(result.position)


class Candidate(NamedTuple):
    """A covariance estimator, and its parameters' grid. The search starts at each parameter's first value."""

    prepare: Callable[[BaseClasses], RootEstimator]
    grid: Mapping[str, tuple[float, ...]]


def _compute_ridge_root(scatter: np.ndarray, ridge: float) -> np.ndarray:
    """Return the Cholesky factor of `scatter`, scaled to a mean eigenvalue of one, plus `ridge * I`."""
    scaled = scatter.astype(np.float64) * (len(scatter) / max(float(np.trace(scatter)), TINY))
    return np.linalg.cholesky(scaled + ridge * np.eye(len(scatter)))


def compute_ridge_whitening(scatter: np.ndarray, ridge: float) -> np.ndarray:
    """Return a matrix that whitens rows under `scatter`, scaled to a mean eigenvalue of one, plus `ridge * I`."""
    return np.linalg.inv(_compute_ridge_root(scatter, ridge)).T


def _prepare_isotropic(base: BaseClasses) -> RootEstimator:
    return lambda: np.eye(base.directions.shape[1], dtype=np.float32)


def _prepare_class_statistics(base: BaseClasses) -> RootEstimator:
    """Estimate P (S_between + b I) P with P = (S_within + a I)^-1: section 4.6 with a shared full covariance."""
    values, vectors = base.within_spectrum
    means = l2_normalize(base.means) @ vectors * np.float32(len(values) / len(base.means)) ** 0.5

    def estimate_root(within_ridge: float, between_ridge: float, saturation: float) -> np.ndarray:
        whitening = (values + np.float32(within_ridge)) ** -0.5
        variances, axes = compute_scatter_spectrum(means * whitening)
        assert axes is not None
        # The largest between-class variances do not generalise to new classes, so they saturate.
        gains = variances / (1 + saturation * variances * (1 + within_ridge))
        between = (vectors * whitening) @ (axes.T * np.sqrt(gains))
        return np.hstack([between, vectors * whitening**2 * between_ridge**0.5]).astype(np.float32)

    return estimate_root


def _prepare_shrinkage(covariance: np.ndarray) -> RootEstimator:
    return lambda ridge: _compute_ridge_root(covariance, ridge).astype(np.float32)


def _prepare_base_weights(base: BaseClasses) -> RootEstimator:
    rows = base.head_rows.astype(np.float64)
    return _prepare_shrinkage(rows.T @ rows)


def _prepare_family(name: str, base: BaseClasses) -> RootEstimator:
    """Fit one of the papers' families, tuned on held-out rows, and use its covariance."""
    family = find_family(name)
    rows = np.pad(base.head_rows, ((0, 0), (0, 0 if family.includes_bias else 1)))
    is_held_out = np.arange(len(rows)) % 8 == 7
    if family.needs_superclasses or np.sum(~is_held_out) < family.min_rows:
        raise InputError(f"The prior '{name}' needs {'superclasses' if family.needs_superclasses else 'more classes'}.")
    held_out = rows[is_held_out] if is_held_out.any() else rows
    best = compute_held_out_log_prob(family, Rows(rows[~is_held_out]), Rows(held_out)).argmax()
    prior = family.fit(select_modeled_columns(family, Rows(rows)), **family.candidates[int(best)])
    return _prepare_shrinkage(prior.covariance(base.directions.shape[1]))


_RIDGE_GRID = {"ridge": (1, 0.01, 0.1, 0.3, 3, 10)}
_BUILT_IN_CANDIDATES = {
    "isotropic": Candidate(_prepare_isotropic, {}),
    "base_weights": Candidate(_prepare_base_weights, _RIDGE_GRID),
    "class_statistics": Candidate(
        _prepare_class_statistics,
        {
            "within_ridge": (2, 0.03, 0.3, 1, 4, 15, 100),
            "between_ridge": (1, 0.3, 3, 10, 100),
            "saturation": (0.2, 0, 0.1, 0.4, 1),
        },
    ),
}
DEFAULT_CANDIDATES = tuple(_BUILT_IN_CANDIDATES)


def find_candidate(name: str) -> Candidate:
    """Return the built-in estimator or the prior family called `name`."""
    if name in _BUILT_IN_CANDIDATES:
        return _BUILT_IN_CANDIDATES[name]
    try:
        find_family(name)
    except InputError as error:
        raise InputError(f"{error} learn_prior also has {', '.join(_BUILT_IN_CANDIDATES)}.") from None
    return Candidate(functools.partial(_prepare_family, name), _RIDGE_GRID)
