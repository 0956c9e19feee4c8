"""Audits: guarantees about frozen predictions, from the true classes of a simple random sample of them."""

import bisect
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.sparse import csr_array

from kshot_jax.array_ops import list_chunks, map_in_threads
from kshot_jax.collection.accuracy_estimate import Interval
from kshot_jax.collection.class_counts import (
    TAIL_PROBABILITY,
    CountCorrection,
    compress_embedding,
    create_intervals,
    estimate_unchecked_counts,
    fit_count_correction,
    sum_strata,
)
from kshot_jax.collection.matrices import CHUNK_SIZE
from kshot_jax.collection.posterior import CollectionPosterior
from kshot_jax.errors import InputError, check_positive_integer
from kshot_jax.progress import format_count

type Answers = Mapping[int, Hashable]

DEFAULT_MAX_ERROR_RATE = 0.05
DETECTION_THRESHOLDS = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9)


@dataclass(frozen=True, eq=False)
class Audit:
    """The frozen predictions of a collection, and the random sample of rows to check.

    Attributes
    ----------
    rows : ndarray of int, shape (sample_size,)
        The rows to check, in the order in which they were drawn.
    classes : ndarray, shape (C,)
        The classes of the posterior.
    probabilities : ndarray, shape (n, C)
        The class probabilities. The remainder of a row is the probability of an unknown class.
    label_indices : ndarray of int, shape (n,)
        The index in `classes` of each row's label, or -1. Labelled rows are not audited.
    predicted_indices : ndarray of int, shape (n,)
        The index in `classes` of each row's prediction.
    confidence : ndarray, shape (n,)
        The score by which predictions are accepted, the highest first.
    is_unknown : ndarray of bool, shape (n,)
        Whether the row is likely of none of `classes`.
    embedding : ndarray, shape (n, r)
        A low-rank summary of the features, by which the answers refine the class counts.
    seed : int
        The seed of the sample.
    """

    rows: np.ndarray
    classes: np.ndarray
    probabilities: np.ndarray
    label_indices: np.ndarray
    predicted_indices: np.ndarray
    confidence: np.ndarray
    is_unknown: np.ndarray
    embedding: np.ndarray
    seed: int

    @property
    def is_unchecked(self) -> np.ndarray:
        """Mask `[n]` of the rows that are neither labelled nor in the sample."""
        mask = self.label_indices < 0
        mask[self.rows] = False
        return mask


class DetectionRates(NamedTuple):
    """The error rates of flagging the rows whose probability of one class is at least `threshold`.

    Attributes
    ----------
    threshold : float
    miss_rate : Interval
        The fraction of the rows of that class that is not flagged, with a 95% interval.
    false_alarm_rate : Interval
        The fraction of the other rows that is flagged, with a 95% interval.
    """

    threshold: float
    miss_rate: Interval
    false_alarm_rate: Interval


@dataclass(frozen=True, eq=False)
class AuditReport:
    """The result of `score_audit`.

    Attributes
    ----------
    audit : Audit
    answers : dict
        The true class of each answered row.
    max_error_rate : float
    class_counts : dict
        The number of rows of each known or answered class in the whole collection, with a 95% interval.
    accuracy : Interval
        The accuracy of the frozen predictions of all unlabelled rows, with an exact 95% interval.
    accepted : ndarray of bool, shape (n,)
        The unlabelled, unchecked rows whose frozen prediction is accepted.
    threshold : float
        The lowest confidence of an accepted row, or infinity if none is accepted.
    additional_check_count : int
        0 if a row is accepted or none is unchecked. Otherwise an estimate of how many more checks would accept some,
        which is the number of unchecked rows if no smaller number would.
    """

    audit: Audit
    answers: dict[int, Hashable]
    max_error_rate: float
    accuracy: Interval
    accepted: np.ndarray
    threshold: float
    additional_check_count: int

    @functools.cached_property
    def _class_indices(self) -> dict[Hashable, int]:
        """The index of each known or answered class. Classes that were renamed alike since the audit share one."""
        classes = dict.fromkeys([*self.audit.classes.tolist(), *self.answers.values()])
        return {name: index for index, name in enumerate(classes)}

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        """The index in `_class_indices` of each of the audit's classes."""
        return np.array([self._class_indices[name] for name in self.audit.classes.tolist()])

    @functools.cached_property
    def _true_indices(self) -> np.ndarray:
        """The index `[n]` in `_class_indices` of each row's label or answer, or -1."""
        true_indices = np.append(self._columns, -1)[self.audit.label_indices]
        true_indices[list(self.answers)] = [self._class_indices[name] for name in self.answers.values()]
        return true_indices

    @functools.cached_property
    def _correction(self) -> CountCorrection:
        """The regression on the answered rows, in ascending order."""
        rows = np.array(sorted(self.answers), int)
        return fit_count_correction(
            self._read_probabilities(rows), self.audit.embedding[rows], self._true_indices[rows]
        )

    def _read_probabilities(self, rows: np.ndarray) -> np.ndarray:
        """Return the frozen probabilities of `rows`, with a column for each of `_class_indices`."""
        shape = (len(self._class_indices), len(self._columns))
        merge = csr_array((np.ones(shape[1], np.float32), (self._columns, np.arange(shape[1]))), shape)
        return (merge @ self.audit.probabilities[rows].T).T

    @functools.cached_property
    def class_counts(self) -> dict[Hashable, Interval]:
        """The number of rows of each known or answered class in the whole collection, with a 95% interval."""
        return self.count_classes(np.arange(len(self.accepted)))

    def count_classes(self, rows: np.ndarray) -> dict[Hashable, Interval]:
        """Estimate the class counts of a group of rows, from the part of the sample that lies in it.

        Parameters
        ----------
        rows : ndarray of int, shape (group_size,)
            Distinct row indices, chosen without regard to the sample.

        Returns
        -------
        dict
            For each known or answered class, its count with a 95% interval.
        """
        audit = self.audit
        rows = np.asarray(rows, int)
        classes = list(self._class_indices)
        correction = self._correction

        def predict_rows(indices: np.ndarray) -> np.ndarray:
            return correction.correct_probabilities(self._read_probabilities(indices), audit.embedding[indices])

        sample = rows[np.isin(rows, audit.rows)]
        answer_indices = self._true_indices[sample]
        is_unanswered = answer_indices < 0
        sample_probabilities = predict_rows(sample)
        positions = np.searchsorted(sorted(self.answers), sample[~is_unanswered])
        sample_probabilities[~is_unanswered] = correction.loo_probabilities[positions]
        unchecked = rows[audit.is_unchecked[rows]]
        chunks = list_chunks(len(unchecked), CHUNK_SIZE) or [slice(0)]
        strata = np.sum(map_in_threads(lambda chunk: sum_strata(predict_rows(unchecked[chunk])), chunks), axis=0)
        bounds = estimate_unchecked_counts(sample_probabilities, answer_indices, strata)
        true_indices = self._true_indices[rows]
        bounds += np.bincount(true_indices[true_indices >= 0], minlength=len(classes))
        bounds[0] += sample_probabilities[is_unanswered].sum(axis=0)
        bounds[2] += is_unanswered.sum()
        return dict(zip(classes, create_intervals(bounds), strict=True))

    def estimate_detection_rates(
        self, positive_class: Hashable, thresholds: Sequence[float] = DETECTION_THRESHOLDS
    ) -> list[DetectionRates]:
        """Estimate the miss rate and the false-alarm rate of one class at each probability threshold.

        An unanswered row counts as a miss if it is not flagged, and as a false alarm if it is.

        Parameters
        ----------
        positive_class : hashable
            One of `audit.classes`.
        thresholds : sequence of float

        Returns
        -------
        list of DetectionRates
            Clopper-Pearson intervals, each of which holds for its own threshold.

        Raises
        ------
        InputError
            If `positive_class` is not one of `audit.classes`.
        """
        classes = self.audit.classes.tolist()
        if positive_class not in classes:
            raise InputError(f"positive_class must be one of {classes}, got {positive_class!r}.")
        scores = self.audit.probabilities[self.audit.rows, classes.index(positive_class)]
        is_answered = np.isin(self.audit.rows, list(self.answers))
        is_positive = np.array([self.answers.get(row) == positive_class for row in self.audit.rows.tolist()], bool)
        return [
            DetectionRates(
                threshold,
                _estimate_error_rate(scores < threshold, is_positive, is_answered),
                _estimate_error_rate(scores >= threshold, is_answered & ~is_positive, is_answered),
            )
            for threshold in thresholds
        ]

    def format_guarantee(self) -> str:
        """State in one sentence what is promised about the accepted rows, or why there are none."""
        rate = f"{100 * self.max_error_rate:g}%"
        unchecked_count = int(self.audit.is_unchecked.sum())
        unanswered_count = len(self.audit.rows) - len(self.answers)
        if self.accepted.any():
            return (
                f"Accepted {self.accepted.sum():,} of {format_count(unchecked_count, 'unchecked prediction')}: on "
                f"average over audits at most {rate} of the accepted labels are wrong, but this one audit or a single "
                "class can have more."
            )
        if not unchecked_count:
            return "Every photo is labelled or in the sample, so there is no prediction to accept."
        if unanswered_count:
            remedy = (
                f"answer the {format_count(unanswered_count, 'unanswered row')} first, since a blank counts as wrong"
            )
        elif self.additional_check_count < unchecked_count:
            remedy = (
                f"the sample is too small, and needs about {format_count(self.additional_check_count, 'more check')}"
            )
        else:
            remedy = f"it would take all {format_count(unchecked_count, 'more check')}, or a better model"
        return f"No prediction is accepted at an error rate of {rate}: {remedy}."


def _estimate_error_rate(is_error: np.ndarray, is_member: np.ndarray, is_answered: np.ndarray) -> Interval:
    """Return the exact interval for the rate of `is_error` among the members; unanswered rows widen both bounds."""
    error_count = np.sum(is_error & is_member)
    correct_count = np.sum(~is_error & is_member)
    max_error_count = error_count + np.sum(is_error & ~is_answered)
    max_correct_count = correct_count + np.sum(~is_error & ~is_answered)
    lower = stats.beta.ppf(TAIL_PROBABILITY, error_count, max_correct_count + 1) if error_count else 0
    upper = stats.beta.isf(TAIL_PROBABILITY, max_error_count + 1, correct_count) if correct_count else 1
    estimate = max_error_count / (max_error_count + correct_count) if correct_count else 1
    return Interval(float(estimate), float(lower), float(upper))


def compute_hypergeometric_lower_bound(success_count: int, sample_size: int, population_size: int) -> int:
    """Return the fewest successes in the population under which `success_count` or more is not in the upper tail."""

    def is_plausible(total: int) -> bool:
        return stats.hypergeom.sf(success_count - 1, population_size, total, sample_size) > TAIL_PROBABILITY

    return bisect.bisect_left(range(population_size + 1), True, key=is_plausible)


def _estimate_accuracy(correct_count: int, wrong_count: int, sample_size: int, population_size: int) -> Interval:
    """Return the exact interval. Unanswered rows are wrong in the estimate and lower bound, correct in the upper."""
    lower = compute_hypergeometric_lower_bound(correct_count, sample_size, population_size)
    upper = population_size - compute_hypergeometric_lower_bound(wrong_count, sample_size, population_size)
    estimate = correct_count / sample_size
    return Interval(estimate, min(lower / population_size, estimate), max(upper / population_size, estimate))


def select_threshold(
    error_scores: np.ndarray, sample_size: int, unchecked_scores: np.ndarray, max_error_rate: float
) -> tuple[float, int]:
    """Return the lowest score to accept (or infinity), and the estimated number of further checks to accept any.

    This is conformal selection (Jin and Candes 2023), the Benjamini-Hochberg procedure on conformal p-values: the
    lowest t with (1 + W(t)) / (sample_size + 1) <= max_error_rate * R(t) / m, where W(t) counts the `error_scores`
    of the sample and R(t) the m `unchecked_scores` that are at least t. Equal scores are accepted together, and
    a score of minus infinity never is.
    """
    scores = np.sort(unchecked_scores[unchecked_scores > -math.inf])
    unchecked_count = len(unchecked_scores)
    error_counts = len(error_scores) - np.searchsorted(np.sort(error_scores), scores)
    error_budgets = max_error_rate * (len(scores) - np.searchsorted(scores, scores)) / unchecked_count
    is_acceptable = (1 + error_counts) / (sample_size + 1) <= error_budgets
    if is_acceptable.any():
        return float(scores[is_acceptable.argmax()]), 0
    # Solve the inequality for the sample size, if W(t) grows in proportion to it.
    margins = error_budgets - error_counts / sample_size
    is_feasible = margins > 0
    sizes = (1 - error_budgets[is_feasible]) / margins[is_feasible]
    required_size = sizes.min(initial=np.inf)
    return math.inf, int(min(max(np.ceil(round(required_size, 6)) - sample_size, 1), unchecked_count))


def check_sample_arguments(sample_size: int, seed: int) -> None:
    """Raise InputError unless `sample_size` is a positive integer and `seed` a non-negative one."""
    check_positive_integer(sample_size, "sample_size")
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed must be an integer >= 0, got {seed!r}.")


def draw_sample(label_indices: np.ndarray, sample_size: int, seed: int) -> np.ndarray:
    """Draw unlabelled rows without replacement. With the same `seed`, a larger sample starts with the smaller one."""
    check_sample_arguments(sample_size, seed)
    # A child stream is independent of default_rng(seed), with which the caller may have ordered or labelled the rows.
    rng = np.random.default_rng(seed).spawn(1)[0]
    return rng.permutation(np.flatnonzero(label_indices < 0))[:sample_size]


def plan_audit(posterior: CollectionPosterior, sample_size: int = 100, seed: int = 0) -> Audit:
    """Freeze the predictions of a posterior, and draw a simple random sample of its unlabelled rows.

    Parameters
    ----------
    posterior : CollectionPosterior
        The result of `fit_collection`.
    sample_size : int
        The number of rows to check. All unlabelled rows are drawn if there are fewer.
    seed : int
        With the same seed and labelled rows, a larger sample starts with the rows of a smaller one.

    Returns
    -------
    Audit
        Find the true class of each of its `rows`, and pass them to `score_audit`.

    Raises
    ------
    InputError
        If the posterior has no class or no unlabelled row, or `sample_size` is not a positive integer.
    """
    if not hasattr(posterior, "predicted_indices"):
        raise InputError(f"posterior must come from fit_collection, got a {type(posterior).__name__}.")
    if not len(posterior.classes):
        raise InputError("The posterior has no class, so it has no prediction to audit; label a row or name a class.")
    rows = draw_sample(np.asarray(posterior.label_indices), sample_size, seed)
    if not len(rows):
        raise InputError("The whole collection is labelled, so it has no prediction to audit.")
    probabilities = np.asarray(posterior.probabilities)
    return Audit(
        rows,
        np.array(posterior.classes),
        probabilities.astype(np.float32, copy=probabilities.flags.writeable),
        np.array(posterior.label_indices),
        np.array(posterior.predicted_indices),
        np.array(posterior.confidence, float),
        np.array(posterior.is_unknown),
        compress_embedding(posterior.graph.embedding, len(posterior.label_indices)),
        int(seed),
    )


def _parse_answers(audit: Audit, answers: Answers) -> dict[int, Hashable]:
    """Return the answers without the missing ones (None, NaN or blank), as Python scalars in sample order."""
    if not isinstance(answers, Mapping):
        raise InputError(f"answers must map row indices to classes, got a {type(answers).__name__}.")
    if foreign_rows := answers.keys() - set(audit.rows.tolist()):
        raise InputError(f"answers must hold only rows of audit.rows, got row {foreign_rows.pop()}.")
    parsed = {}
    for row in audit.rows.tolist():
        answer = np.asarray(answers.get(row)).tolist()
        if not isinstance(answer, Hashable):
            raise InputError(f"answers[{row}] must be one class, got {answer!r}.")
        if answer is None or str(answer).strip() == "" or (isinstance(answer, float) and math.isnan(answer)):
            continue
        if isinstance(answer, str) != isinstance(audit.classes[0], str) and str(answer) in audit.classes.astype(str):
            raise InputError(f"answers[{row}] must have the type of audit.classes, got {answer!r}.")
        parsed[row] = answer
    return parsed


def find_errors(rows: np.ndarray, predicted_classes: np.ndarray, answers: Answers) -> np.ndarray:
    """Mark the sample `rows[k]` that are unanswered, or whose answer differs from `predicted_classes[k]`."""
    pairs = zip(rows.tolist(), predicted_classes.tolist(), strict=True)
    return np.array([answers.get(row) != predicted_class for row, predicted_class in pairs], bool)


def score_audit(audit: Audit, answers: Answers, max_error_rate: float = DEFAULT_MAX_ERROR_RATE) -> AuditReport:
    """Measure the frozen predictions on the sample, and accept as many of the others as an error rate allows.

    Over random samples, the expected fraction of wrong labels among the accepted rows is at most `max_error_rate`,
    for any model, collection and sample size. One audit, or one class, can exceed it.

    Parameters
    ----------
    audit : Audit
        The result of `plan_audit`.
    answers : mapping of int to class
        The true classes of `audit.rows`, which need not be among `audit.classes`. A row that is absent, None, NaN or
        blank is unanswered, and counts as a wrong prediction.
    max_error_rate : float
        Above 0 and below 1.

    Returns
    -------
    AuditReport

    Raises
    ------
    InputError
        If `answers` holds a row outside the sample, or `max_error_rate` is out of range.
    """
    if not isinstance(audit, Audit):
        raise InputError(f"audit must come from plan_audit, got a {type(audit).__name__}.")
    if not isinstance(max_error_rate, Real) or not 0 < max_error_rate < 1:
        raise InputError(f"max_error_rate must be above 0 and below 1, such as 0.05 for 5%, got {max_error_rate!r}.")
    answers = _parse_answers(audit, answers)
    sample_size = len(audit.rows)
    is_error = find_errors(audit.rows, audit.classes[audit.predicted_indices[audit.rows]], answers)
    correct_count = int(np.sum(~is_error))
    population_size = int(np.sum(audit.label_indices < 0))
    accuracy = _estimate_accuracy(correct_count, len(answers) - correct_count, sample_size, population_size)
    is_unchecked = audit.is_unchecked
    threshold, additional_check_count = select_threshold(
        audit.confidence[audit.rows[is_error]], sample_size, audit.confidence[is_unchecked], max_error_rate
    )
    accepted = is_unchecked & (audit.confidence >= threshold)
    return AuditReport(audit, answers, max_error_rate, accuracy, accepted, threshold, additional_check_count)
