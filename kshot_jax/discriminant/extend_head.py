"""Adds rows for new classes to a softmax layer, leaving the old rows unchanged."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize

from kshot_jax.array_ops import TINY, l2_normalize, log_softmax, log_sum_exp, sum_by_class
from kshot_jax.data.validation import as_features, encode_labels
from kshot_jax.discriminant.covariances import compute_ridge_whitening
from kshot_jax.errors import InputError

_MIN_OLD_EXAMPLES = 20
_MAX_OLD_EXAMPLES = 2000
_RIDGE = 15.0
# The new classes' weight in the loss, which gave the best harmonic mean of old and new accuracy on validation classes.
_NEW_CLASS_FRACTION = 0.42


class OldClassSummary(NamedTuple):
    """The statistics of the old classes, which many extensions can share."""

    rows: np.ndarray  # [classes, d + 1]
    centre: np.ndarray
    whitening: np.ndarray
    whitened: np.ndarray  # a sample of the old examples
    log_normalizers: np.ndarray  # their log-sum-exp under the centred old rows
    one_shot_scores: np.ndarray  # of old examples against one other of their predicted class


def _compute_log_normalizers(rows: np.ndarray, x: np.ndarray) -> np.ndarray:
    centred = rows - rows.mean(axis=0)
    return log_sum_exp(x @ centred[:, :-1].T + centred[:, -1])[:, 0]


def summarize_base_classes(rows: np.ndarray, x: np.ndarray) -> OldClassSummary:
    """Summarise the layer `rows[classes, d + 1]` and unlabelled examples `x[n, d]` of its classes."""
    rows = rows.astype(float)
    x = x.astype(float)
    centre = x.mean(axis=0)
    whitening = compute_ridge_whitening(np.atleast_2d(np.cov(x.T)), _RIDGE)
    whitened = (x - centre) @ whitening
    predicted = (x @ rows[:, :-1].T + rows[:, -1]).argmax(axis=1)
    order = np.argsort(predicted, kind="stable")
    scores = np.vecdot(whitened[order[1:]], l2_normalize(whitened[order[:-1]]))
    is_same_class = np.diff(predicted[order]) == 0
    one_shot_scores = scores[is_same_class] if is_same_class.any() else scores
    stride = -(-len(x) // _MAX_OLD_EXAMPLES)
    log_normalizers = _compute_log_normalizers(rows, x[::stride])
    return OldClassSummary(rows, centre, whitening, whitened[::stride], log_normalizers, one_shot_scores)


def compute_new_rows(old: OldClassSummary, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a row for each class index in `y`, along its whitened class mean (section 4.6).

    The rows share one scale and one bias, which minimise the log loss of old examples and left-out new ones.
    """
    z = (x - old.centre) @ old.whitening
    counts = np.bincount(y)
    sums = sum_by_class(z, y, np.ones(len(y)), len(counts))
    directions = l2_normalize(sums)
    scores = z @ directions.T
    own_scores = np.vecdot(z, l2_normalize(sums[y] - z))
    is_singleton = counts[y] == 1  # It has no leave-one-out score, so it gets a quantile of the old classes'.
    own_scores[is_singleton] = np.quantile(
        old.one_shot_scores, (np.arange(is_singleton.sum()) + 0.5) / is_singleton.sum()
    )
    scores[np.arange(len(y)), y] = own_scores
    old_scores = old.whitened @ directions.T
    score_deviation = max(old_scores.std(), TINY)
    scores = np.vstack([old_scores, scores]) / score_deviation
    # Class 0 is the union of the old classes.
    old_logits = np.append(old.log_normalizers, _compute_log_normalizers(old.rows, x))
    labels = np.append(np.zeros(len(old_scores), int), y + 1)
    weights = np.where(labels > 0, _NEW_CLASS_FRACTION / len(y), (1 - _NEW_CLASS_FRACTION) / len(old_scores))
    targets = np.eye(len(counts) + 1)[labels]
    start = np.array([np.log(max(old.log_normalizers.std(), 1.0)), old.log_normalizers.mean() - 3])
    # Without a Gaussian prior on the log scale, separable examples would send it to infinity.
    prior_precision = 2 / len(y)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_scale, bias = parameters
        scaled = np.exp(log_scale) * scores
        log_probs = log_softmax(np.column_stack([old_logits, scaled + bias]))
        errors = (weights[:, None] * (np.exp(log_probs) - targets))[:, 1:]
        loss = -weights @ np.vecdot(targets, log_probs) + 0.5 * prior_precision * (log_scale - start[0]) ** 2
        return loss, np.array([np.sum(errors * scaled) + prior_precision * (log_scale - start[0]), errors.sum()])

    log_scale, bias = minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B").x
    new_weights = np.exp(log_scale) / score_deviation * directions @ old.whitening.T
    return np.column_stack([new_weights, bias - new_weights @ old.centre]) + old.rows.mean(axis=0)


def extend_head(rows: ArrayLike, x: ArrayLike, y: ArrayLike, old_x: ArrayLike) -> np.ndarray:
    """Add classes to a softmax layer without changing its rows.

    Parameters
    ----------
    rows : array-like of shape (classes, d + 1)
        The layer, with the bias last.
    x : array-like of shape (n, d)
        Examples of the new classes.
    y : array-like of shape (n,)
        Their labels.
    old_x : array-like of shape (m, d)
        At least 20 unlabelled examples of the old classes, ideally ones that the layer was not trained on.

    Returns
    -------
    ndarray of shape (classes + new classes, d + 1)
        `rows`, followed by a row for each distinct label in sorted order.

    Raises
    ------
    InputError
        If the shapes disagree, a value is not finite, or `old_x` has too few rows.
    """
    old_rows = as_features(rows, "rows", ("classes", "features + 1"), keep_double=True)
    features = as_features(x, "x", keep_double=True)
    old_features = as_features(old_x, "old_x", keep_double=True)
    _, labels = encode_labels(y, "y", features.shape[:1], min_class_count=1)
    if not old_rows.shape[1] - 1 == features.shape[1] == old_features.shape[1]:
        raise InputError(
            f"x and old_x must have {old_rows.shape[1] - 1} features to match rows, "
            f"got {features.shape[1]} and {old_features.shape[1]}."
        )
    if len(old_features) < _MIN_OLD_EXAMPLES:
        raise InputError(f"old_x must have at least {_MIN_OLD_EXAMPLES} examples, got {len(old_features)}.")
    return np.vstack([old_rows, compute_new_rows(summarize_base_classes(old_rows, old_features), features, labels)])
