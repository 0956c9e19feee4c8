"""Detection of mislabelled examples and of duplicate classes.

A label is correct or, with an inferred noise rate, uniform over the other classes. Each example is predicted from the
others, and then repeatedly with each of those weighted by the probability that its own label is correct.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, logsumexp

from kshot_jax.api import fit_posterior, predict_log_probs
from kshot_jax.blas import limit_blas_threads
from kshot_jax.data.dataset import compute_group_ranks
from kshot_jax.data.regions import get_frame_key
from kshot_jax.discriminant.posterior import DiscriminantPosterior, compute_loo_log_probs, has_class_peers
from kshot_jax.errors import check_positive_integer
from kshot_jax.io.formats.models import Example, PhotoModel
from kshot_jax.photos.model import check_photo_model

# Reviewing a photo is cheap, so a modest probability lists it. A warning in another command needs near certainty.
_LIST_THRESHOLD = 0.2
_WARNING_THRESHOLD = 0.95
# Two names for one class are confused about half the time.
_DUPLICATE_CONFUSION_RATE = 1 / 3
# The Beta prior on the noise rate is equivalent to this many labels, one of them wrong.
_PRIOR_LABEL_COUNT = 10
_EM_ITERATION_COUNT = 20
_MAX_REWEIGHTING_COUNT = 3
_WEIGHT_TOLERANCE = 0.05
# A large model is fitted to a subset of about this size, so that time grows linearly with the examples.
_MAX_SUPPORT_SIZE = 2000
_MIN_SUPPORT_PER_CLASS = 5
_FOLD_COUNT = 5


class Suspect(NamedTuple):
    """An example whose label may be wrong.

    Attributes
    ----------
    example : Example
        The photo's label, content hash and name.
    likelier : str
        The most probable class other than its label.
    doubt : float
        The probability that its label is wrong.
    """

    example: Example
    likelier: str
    doubt: float


class LabelIssues(NamedTuple):
    """The result of `check_model`.

    Attributes
    ----------
    suspects : list of Suspect
        By decreasing probability of a wrong label.
    twins : list of (str, str)
        Pairs of classes that appear to be one class.
    """

    suspects: list[Suspect]
    twins: list[tuple[str, str]]


def _select_support_rows(y: np.ndarray, class_count: int) -> np.ndarray:
    """Return all rows of a small model, and the first rows of each class of a large one."""
    limit = len(y) if len(y) <= _MAX_SUPPORT_SIZE else max(_MAX_SUPPORT_SIZE // class_count, _MIN_SUPPORT_PER_CLASS)
    return np.flatnonzero(compute_group_ranks(y) < limit)


def _fit_rows(model: PhotoModel, y: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> DiscriminantPosterior:
    posterior = fit_posterior(
        model.prior, model.features[rows], y[rows], len(model.classes), model.class_vectors, weights[rows]
    )
    assert isinstance(posterior, DiscriminantPosterior)
    return posterior


def _assign_frame_folds(model: PhotoModel) -> np.ndarray:
    """Return a fold for each example that shares its frame with another, and -1 for the rest."""
    frames = [get_frame_key(example.sha256) for example in model.examples]
    # The examples are sorted by label, so the frames of a class go to different folds.
    shared = (frame for frame, count in Counter(frames).items() if count > 1)
    folds = {frame: index % _FOLD_COUNT for index, frame in enumerate(shared)}
    return np.array([folds.get(frame, -1) for frame in frames])


def _predict_left_out(model: PhotoModel, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each example's log-probabilities without its frame, and whether its class has another distinct example."""
    class_count = len(model.classes)
    rows = _select_support_rows(y, class_count)
    posterior = _fit_rows(model, y, weights, rows)
    log_probs = np.empty((len(y), class_count))
    log_probs[rows] = compute_loo_log_probs(posterior)[: len(rows)]
    has_peers = np.ones(len(y), bool)
    has_peers[rows] = has_class_peers(posterior)[: len(rows)]
    other_rows = np.setdiff1d(np.arange(len(y)), rows)
    if len(other_rows):
        log_probs[other_rows] = predict_log_probs(posterior, model.features[other_rows, 0])
    # The boxes of one frame look alike and are labelled together, so they would confirm each other's wrong label.
    folds = _assign_frame_folds(model)
    for fold in range(folds.max() + 1):
        held_out = np.flatnonzero(folds == fold)
        support = np.flatnonzero(folds != fold)
        support = support[_select_support_rows(y[support], class_count)] if len(support) else support
        held_out_has_peers = np.isin(y[held_out], y[support])
        has_peers[held_out] &= held_out_has_peers
        if len(checked := held_out[held_out_has_peers]):
            log_probs[checked] = predict_log_probs(_fit_rows(model, y, weights, support), model.features[checked, 0])
    return log_probs, has_peers


def _compute_noise_log_odds(log_probs: np.ndarray, y: np.ndarray, has_peers: np.ndarray) -> np.ndarray:
    """Return the log-odds that each label is wrong, with the noise rate fitted by expectation maximization."""
    class_count = log_probs.shape[1]
    is_label = y[:, None] == np.arange(class_count)
    log_likelihood_ratio = logsumexp(log_probs, axis=1, b=~is_label / (class_count - 1)) - log_probs[is_label]
    log_likelihood_ratio[~has_peers] = -np.inf
    noise_rate = 1 / _PRIOR_LABEL_COUNT
    for _ in range(_EM_ITERATION_COUNT):
        error_count = expit(log_likelihood_ratio + logit(noise_rate)).sum()
        noise_rate = (error_count + 1) / (has_peers.sum() + _PRIOR_LABEL_COUNT)
    return log_likelihood_ratio + logit(noise_rate)


def _find_duplicate_classes(log_probs: np.ndarray, y: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs of classes whose confusion rates, in both directions, have a high geometric mean."""
    confusion = np.zeros((log_probs.shape[1],) * 2)
    np.add.at(confusion, y, np.exp(log_probs))
    confusion /= np.maximum(confusion.sum(axis=1, keepdims=True), 1)
    is_duplicate = np.triu(confusion * confusion.T, 1) > _DUPLICATE_CONFUSION_RATE**2
    return [(first, second) for first, second in np.argwhere(is_duplicate).tolist()]


def check_model(model: PhotoModel, count: int | None = None) -> LabelIssues:
    """Find labels that are likely wrong, and classes that appear to be one.

    Parameters
    ----------
    model : PhotoModel
        The model whose examples are checked against each other. A class's only photo cannot be checked, and a
        box is checked without the other boxes of its frame.
    count : int, optional
        Return this many suspects. By default, those with more than a 20% probability of a wrong label.

    Returns
    -------
    LabelIssues
        The named tuple `(suspects, twins)`.

    Raises
    ------
    InputError
        If `model` is not a PhotoModel, or `count` is not a positive integer.
    """
    check_photo_model(model)
    if count is not None:
        check_positive_integer(count, "count")
    classes = model.classes
    if len(classes) < 2 or len(model.examples) < 3:
        return LabelIssues([], [])
    y = model.label_indices
    with limit_blas_threads():
        log_probs, has_peers = _predict_left_out(model, y, np.ones(len(y)))
        duplicate_pairs = _find_duplicate_classes(log_probs[has_peers], y[has_peers])
        weights = np.ones(len(y))
        for _ in range(_MAX_REWEIGHTING_COUNT):
            previous_weights = weights
            weights = expit(-_compute_noise_log_odds(log_probs, y, has_peers)).clip(1e-3)
            if np.abs(weights - previous_weights).max() < _WEIGHT_TOLERANCE:
                break
            log_probs, _ = _predict_left_out(model, y, weights)
    log_odds = _compute_noise_log_odds(log_probs, y, has_peers)
    alternatives = np.where(y[:, None] == np.arange(len(classes)), -np.inf, log_probs).argmax(axis=1)
    rows = np.argsort(-log_odds, kind="stable")[:count].tolist()
    if count is None:
        is_listed = (log_odds > logit(_LIST_THRESHOLD)) & (log_probs.argmax(axis=1) != y)
        rows = [
            row for row in rows if is_listed[row] and tuple(sorted((y[row], alternatives[row]))) not in duplicate_pairs
        ]
    return LabelIssues(
        [Suspect(model.examples[row], classes[alternatives[row]], float(expit(log_odds[row]))) for row in rows],
        [(classes[first], classes[second]) for first, second in duplicate_pairs],
    )


def format_label_warnings(model: PhotoModel) -> list[str]:
    """Return a warning for `fit` and `add` if a label is almost certainly wrong."""
    suspects = [suspect for suspect in check_model(model).suspects if suspect.doubt > _WARNING_THRESHOLD]
    if not suspects:
        return []
    example, likelier, _ = suspects[0]
    others = f"; {len(suspects) - 1:,} more look wrong too" if len(suspects) > 1 else ""
    return [f"{example.name} is labelled '{example.label}' but looks like '{likelier}'{others}. See `kshot check`."]
