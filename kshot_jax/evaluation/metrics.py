"""Accuracy, negative log-likelihood (NLL) and calibration, with confidence intervals."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp, stdtrit

from kshot_jax.errors import InputError

CALIBRATION_BINS = 15


class Scores(NamedTuple):
    """The scores of a method on each episode.

    Attributes
    ----------
    accuracy : ndarray of shape (episodes,)
        The fraction of queries whose most probable class is correct.
    nll : ndarray of shape (episodes,)
        The mean negative log-likelihood of a query, in nats.
    bins : ndarray of shape (episodes, 3, 15)
        For each confidence bin: the number of queries, their summed confidence and the number that are correct.
    """

    accuracy: np.ndarray
    nll: np.ndarray
    bins: np.ndarray

    def summary(self, restarts: int = 1) -> dict[str, Any]:
        """Average the scores over the episodes.

        Parameters
        ----------
        restarts : int, default 1
            The number of consecutive episodes that share their classes. They count as one in the intervals.

        Returns
        -------
        dict
            `accuracy` and `nll`, each with the half-width of its 95% interval under `NAME_ci95` (None for a single
            set of classes); the expected calibration error `ece`; the mean `confidence`; and `calibration`, which
            holds the `count`, `confidence` and `accuracy` of each non-empty bin.
        """
        return summarize_scores(self, restarts)


def compute_scores(log_probs: np.ndarray, labels: np.ndarray) -> Scores:
    """Score `log_probs[episodes, queries, classes]` against `labels[queries]` or `labels[episodes, queries]`."""
    episode_count = len(log_probs)
    predicted = log_probs.argmax(axis=-1)
    is_correct = predicted == labels
    confidence = np.exp(np.take_along_axis(log_probs, predicted[..., None], axis=-1)[..., 0])
    bin_index = np.clip(np.ceil(np.nan_to_num(confidence) * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)
    episode_index = np.arange(episode_count)[:, None]
    flat_index = (bin_index + CALIBRATION_BINS * episode_index).ravel()
    sums = [
        np.bincount(flat_index, weights, episode_count * CALIBRATION_BINS)
        for weights in (None, confidence.ravel(), is_correct.ravel())
    ]
    nll = -log_probs[episode_index, np.arange(labels.shape[-1]), labels].mean(axis=1, dtype=float)
    return Scores(is_correct.mean(axis=1), nll, np.stack(sums).reshape(3, episode_count, -1).swapaxes(0, 1))


def score_episodes(log_probs: ArrayLike, labels: ArrayLike) -> Scores:
    """Compute the accuracy, NLL and calibration of each episode.

    Parameters
    ----------
    log_probs : array_like of shape (episodes, queries, classes)
        Normalized log-probabilities.
    labels : array_like of shape (queries,) or (episodes, queries)
        The index of each query's true class.

    Returns
    -------
    Scores
        `.accuracy` and `.nll` of shape (episodes,); `.summary()` averages them.

    Raises
    ------
    InputError
        If the shapes disagree, a label is out of range, or the probabilities do not sum to 1.
    """
    try:
        log_probs = np.asarray(log_probs, float)
        labels = np.asarray(labels)
    except (TypeError, ValueError) as error:
        raise InputError(f"log_probs and labels must be numeric arrays ({error}).") from error
    if log_probs.ndim != 3 or not log_probs.size or labels.shape not in (log_probs.shape[:2], log_probs.shape[1:2]):
        raise InputError(
            "log_probs must have shape [episodes, queries, classes], and labels [queries] or [episodes, queries]; "
            f"got {list(log_probs.shape)} and {list(labels.shape)}."
        )
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= log_probs.shape[-1]:
        distinct = np.unique(labels.astype(str) if labels.dtype == object else labels)
        raise InputError(
            f"labels must be integers from 0 to {log_probs.shape[-1] - 1}, got {labels.dtype} values from "
            f"{distinct[0]} to {distinct[-1]}."
        )
    if not np.allclose(logsumexp(log_probs, axis=-1), 0, atol=0.02):
        raise InputError("log_probs must be logarithms of probabilities that sum to 1; apply log_softmax to logits.")
    return compute_scores(log_probs, labels)


def compare_episodes(scores: Scores, other: Scores, restarts: int = 1) -> dict[str, Any]:
    """Compute the paired differences of two methods on the same episodes.

    Parameters
    ----------
    scores, other : Scores
        Results of `score_episodes` for the same episodes, in the same order.
    restarts : int, default 1
        The number of consecutive episodes that share their classes. They count as one in the intervals.

    Returns
    -------
    dict
        `accuracy_difference` and `nll_difference`, as `scores` minus `other`, each with the half-width of its 95%
        interval under `NAME_ci95`.

    Raises
    ------
    InputError
        If the numbers of episodes differ.
    """
    if len(scores.nll) != len(other.nll):
        raise InputError(f"scores and other must cover the same episodes, got {len(scores.nll)} and {len(other.nll)}.")
    accuracy = summarize_mean("accuracy_difference", scores.accuracy - other.accuracy, restarts)
    return accuracy | summarize_mean("nll_difference", scores.nll - other.nll, restarts)


def compute_half_width(values: np.ndarray, group_size: int = 1) -> float | None:
    """Return the half-width of the mean's 95% interval, with each run of `group_size` values as one observation."""
    groups = np.arange(len(values)) // group_size
    means = np.bincount(groups, values) / np.bincount(groups)
    return float(stdtrit(len(means) - 1, 0.975) * means.std(ddof=1) / len(means) ** 0.5) if len(means) > 1 else None


def summarize_mean(key: str, values: np.ndarray, group_size: int = 1) -> dict[str, Any]:
    """Return the mean under `key`, and the half-width of its 95% interval under `KEY_ci95`."""
    return {key: float(values.mean()), f"{key}_ci95": compute_half_width(values, group_size)}


def summarize_scores(scores: Scores, group_size: int = 1) -> dict[str, Any]:
    """Return the dictionary that `Scores.summary` documents."""
    count, confidence, correct_count = scores.bins.sum(axis=0)
    is_filled = count > 0
    return {
        **summarize_mean("accuracy", scores.accuracy, group_size),
        **summarize_mean("nll", scores.nll, group_size),
        "ece": float(np.abs(confidence - correct_count).sum() / count.sum()),
        "confidence": float(confidence.sum() / count.sum()),
        "calibration": {
            "count": count[is_filled].astype(int).tolist(),
            "confidence": (confidence[is_filled] / count[is_filled]).tolist(),
            "accuracy": (correct_count[is_filled] / count[is_filled]).tolist(),
        },
    }


def compute_head_accuracy(head: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    """Return the accuracy on `x[n, d]` of the softmax weights `head[classes, d + 1]`, whose bias is last."""
    return float(np.mean((x @ head[:, :-1].T + head[:, -1]).argmax(axis=1) == y))
