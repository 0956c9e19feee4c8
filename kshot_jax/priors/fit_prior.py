"""Fitting a prior family to an array of rows, with cross-validated hyperparameters."""

import dataclasses
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.errors import InputError
from kshot_jax.priors.base import Prior
from kshot_jax.priors.family import Family, Hyperparameters, Rows
from kshot_jax.priors.selection import compute_held_out_log_prob, find_family, fit_row_prior

_FOLD_COUNT = 5


def _validate_rows(rows: ArrayLike) -> np.ndarray:
    try:
        weights = np.asarray(rows).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(f"rows must be a rectangular array of real numbers: {error}") from error
    if weights.ndim < 2 or not weights.size:
        raise InputError(f"rows must have the shape [n, d] or [sets, classes, d], got {list(weights.shape)}.")
    if not np.isfinite(weights).all():
        raise InputError(f"rows must be finite, got {np.sum(~np.isfinite(weights))} NaN or infinite values.")
    return weights


def _encode_row_labels(labels: ArrayLike, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if np.shape(labels) != shape:
        raise InputError(
            f"{name} must have one label per row, in the shape {list(shape)}, got {list(np.shape(labels))}."
        )
    return np.unique(np.ravel(labels), return_inverse=True)[1]


def _cross_validate(family: Family, rows: Rows, groups: np.ndarray, seed: int) -> Hyperparameters:
    """Select the candidate with the highest held-out log-density; rows of one group share a fold."""
    folds = np.random.default_rng(seed % 2**64).permutation(groups.max() + 1)[groups] % _FOLD_COUNT
    training_row_count = len(folds) - np.bincount(folds).max()
    if training_row_count < family.min_rows:
        raise InputError(
            f"{family.title} needs at least {family.min_rows} rows, got {training_row_count} after a fold is held out "
            f"to select {', '.join(family.candidates[0])}. Pass more rows, or pass those hyperparameters."
        )

    def select_rows(mask: np.ndarray) -> Rows:
        return Rows(rows.weights[mask], None if rows.superclass is None else rows.superclass[mask])

    masks = [folds == fold for fold in np.unique(folds)]
    scores = sum(
        mask.sum() * compute_held_out_log_prob(family, select_rows(~mask), select_rows(mask)) for mask in masks
    )
    return family.candidates[int(np.nanargmax(scores))]


def fit_prior(
    rows: ArrayLike,
    family: str | Family = "student_t",
    *,
    bias: bool = True,
    classes: ArrayLike | None = None,
    superclasses: ArrayLike | None = None,
    seed: int = 0,
    **hyperparameters: float,
) -> Prior:
    """Fit a prior to rows of weights, selecting hyperparameters by the held-out log-density in five folds.

    Parameters
    ----------
    rows : array_like of shape [..., width]
        Rows of trained softmax layers, such as the result of `retrain_sets`.
    family : str or Family
        Name of a built-in family, or a custom one.
    bias : bool
        Whether the last column is a bias, to which most families give an independent Gaussian prior.
    classes : array_like of shape [...], optional
        Class of each row. Rows of one class are correlated, so they are held out together.
    superclasses : array_like of shape [...], optional
        Superclass of each row, which the family `"gmm_superclass"` requires.
    seed : int
        Seed of the fold assignment.
    **hyperparameters : float
        Hyperparameters of the family to fix instead of selecting, such as `ridge=0.5`.

    Returns
    -------
    Prior
        Density over rows of length `width`.

    Raises
    ------
    InputError
        If `rows` is not a finite array with enough rows, labels have the wrong shape, the family or a hyperparameter
        is unknown, or the fitted covariance is singular.
    """
    family = family if isinstance(family, Family) else find_family(family)
    weights = _validate_rows(rows)
    label_shape = weights.shape[:-1]
    row_count = weights[..., 0].size
    if bias and weights.shape[-1] < 2:
        raise InputError("rows must have at least 2 columns when bias=True, got 1. Pass bias=False if it is a weight.")
    if row_count < family.min_rows:
        raise InputError(f"{family.title} needs at least {family.min_rows} rows, got {row_count}.")
    if family.needs_superclasses and superclasses is None:
        raise InputError(f"{family.title} needs superclasses, with one label per row, got None.")
    for name, value in hyperparameters.items():
        if name not in family.candidates[0]:
            known_names = ", ".join(family.candidates[0]) or "none"
            raise InputError(f"{family.title} has no hyperparameter {name!r}; it has {known_names}.")
        if not (isinstance(value, Real) and 0 <= value < np.inf):
            raise InputError(f"{name} must be a finite number >= 0, got {value!r}.")
    candidates = dict.fromkeys(tuple((candidate | hyperparameters).items()) for candidate in family.candidates)
    family = dataclasses.replace(
        family, candidates=[dict(items) for items in candidates], includes_bias=family.includes_bias or not bias
    )
    superclass = None if superclasses is None else _encode_row_labels(superclasses, "superclasses", label_shape)
    data = Rows(weights.reshape(row_count, -1), superclass)
    groups = np.arange(row_count) if classes is None else _encode_row_labels(classes, "classes", label_shape)
    try:
        selected = _cross_validate(family, data, groups, seed) if len(candidates) > 1 else family.candidates[0]
        return fit_row_prior(family, data, selected)
    except np.linalg.LinAlgError as error:
        raise InputError(f"The covariance of rows is singular with the hyperparameters {hyperparameters}.") from error
