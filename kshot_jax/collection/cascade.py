"""Computes a costly block of features only for the rows whose prediction it may change.

Every row has the cheap features. The rows that also have the costly ones are exact, and `fit_collection` on them is
the teacher. A student, a softmax on the cheap features, learns the teacher's probabilities and predicts them for the
other rows. The student's doubtful rows become exact in rounds, until the estimated loss of accuracy is small.

A row's regret is the accuracy that is lost, according to the teacher, by taking the student's decision for that row.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, logsumexp

from kshot_jax.array_ops import TINY, l2_normalize, softmax
from kshot_jax.collection.active_learning import select_rows
from kshot_jax.collection.classifier import solve_dual
from kshot_jax.collection.graph import CollectionGraph, build_graph
from kshot_jax.collection.hyperparameters import load_collection_hyperparameters
from kshot_jax.collection.posterior import CollectionPosterior

MAX_ACCURACY_LOSS = 0.005
# A rare class can fit within that loss, so a row's class must also be twice as probable as the next one.
_MAX_DOUBT = 0.5
_ROUND_COUNT = 20  # So many rounds make every row exact.
_BATCH_SIZE = 8  # A round is a multiple of this size, which fills an encoder's batches.
_FOLD_COUNT = 5
# The intervals in which the student's inverse temperature and the exponent of `predict_regret` are fitted.
_FACTOR_BOUNDS = (0, 10)
_EXPONENT_BOUNDS = (0, 4)

# From row indices `[m]` to their whole features `[m, d]`, with a NaN block where it cannot be computed.
type EmbedRows = Callable[[np.ndarray], np.ndarray]
# From `features[m, d]` and their row indices `[m]` in the collection to the posterior over just those rows.
type FitRows = Callable[[np.ndarray, np.ndarray], CollectionPosterior]


class CascadeReport(NamedTuple):
    """What is known about the rows that are not exact. A loss is a fraction of all rows."""

    predicted_loss: float  # the sum of their expected regret, given their doubt
    control_loss: float  # their fraction, times the mean regret of the control sample
    control_count: int  # the random rows that the student, trained without them, would not have made exact
    disagreement_count: int  # those of them that the teacher decides differently


def find_exact_rows(features: np.ndarray) -> np.ndarray:
    """Return whether each row of `features[n, d]` has its costly block, which comes first and is otherwise NaN."""
    return ~np.isnan(features[:, 0])


def _count_costly_columns(features: np.ndarray) -> int:
    """Return the width of the NaN block, given that some row of `features[n, d]` is not exact."""
    return int(np.isnan(features[find_exact_rows(features).argmin()]).sum())


def impute_features(features: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Replace each NaN block of `features[n, d]` by a ridge regression on the exact rows and `references[e, d]`.

    The result has unit norm, like the block itself. Its prior gives the signal and the noise equal variances.
    """
    is_exact = find_exact_rows(features)
    if is_exact.all():
        return features
    width = _count_costly_columns(features)
    known = np.concatenate([features[is_exact], references])
    result = features.copy()
    if not len(known):
        result[:, :width] = 0
        return result
    mean = known.mean(axis=0)
    costly, cheap = np.hsplit(known - mean, [width])
    gram = cheap.T @ cheap
    ridge = max(gram.trace() / len(known), TINY)
    weights = np.linalg.solve(gram + ridge * np.eye(len(gram)), cheap.T @ costly).astype(features.dtype)
    intercepts = mean[:width] - mean[width:] @ weights
    result[~is_exact, :width] = l2_normalize(features[~is_exact, width:] @ weights + intercepts)
    return result


def _stack_probabilities(posterior: CollectionPosterior) -> np.ndarray:
    return np.column_stack([posterior.probabilities, posterior.unknown_probability]).astype(np.float32)


def _compute_class_doubt(probabilities: np.ndarray) -> np.ndarray:
    """Return the odds `[n]` of each row's second class against its first, times the probability that it is known."""
    padded = np.pad(probabilities[:, :-1], ((0, 0), (2, 0)))
    second, first = np.sort(padded, axis=1)[:, -2:].T
    return np.asarray((1 - probabilities[:, -1]) * second / (first + TINY))


def compute_doubt(probabilities: np.ndarray) -> np.ndarray:
    """Return the doubt `[n]`, from 0 to 1, of the closer of a row's two decisions: its class, and whether it is known.

    `probabilities[n, C + 1]` has the unknown class last. Its odds are squared, because they vary less than a class's.
    """
    unknown_probability = probabilities[:, -1]
    smaller_side = np.minimum(unknown_probability, 1 - unknown_probability)
    return np.asarray(np.maximum(_compute_class_doubt(probabilities), (smaller_side / (1 - smaller_side)) ** 2))


def compute_regret(student: np.ndarray, teacher: np.ndarray) -> np.ndarray:
    """Return the larger regret `[n]` of each row's two decisions, given probabilities as for `compute_doubt`."""
    known = teacher[:, :-1]
    class_regret = known.max(axis=1) - known[np.arange(len(known)), student[:, :-1].argmax(axis=1)]
    is_different = (student[:, -1] > 0.5) != (teacher[:, -1] > 0.5)
    unknown_margin = np.abs(2 * teacher[:, -1] - 1)
    return np.asarray(np.maximum(class_regret, is_different * unknown_margin))


def _rank_by_doubt(doubt: np.ndarray, is_excluded: np.ndarray) -> np.ndarray:
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~is_excluded))  # Ties come in a random order.
    return rows[np.argsort(-doubt[rows], kind="stable")]


def rank_rows(posterior: CollectionPosterior, is_exact: np.ndarray) -> np.ndarray:
    """Return the rows that are not `is_exact[n]`, the most doubtful first."""
    return _rank_by_doubt(compute_doubt(_stack_probabilities(posterior)), is_exact)


def fit_student(graph: CollectionGraph, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Learn the probabilities `targets[m, K]` of `rows[m]`, and return the logits `[n, K]` of all rows of `graph`.

    The logits of `rows` are cross-validated, so that their errors resemble those of the other rows.
    """
    prior = load_collection_hyperparameters().classifier
    weight_scale = np.float32((prior.weight_variance / 2) ** 0.5)  # The embedding is two unit vectors.
    intercept_scale = np.float32((prior.weight_variance * prior.intercept_variance) ** 0.5)
    design = np.pad(weight_scale * graph.embedding[rows], ((0, 0), (0, 1)), constant_values=intercept_scale)

    def fit_weights(is_training: np.ndarray) -> np.ndarray:
        training = design[is_training]
        zeros = np.zeros_like(targets[is_training])
        return np.asarray(training.T @ solve_dual(training, targets[is_training], zeros, zeros)[0])

    weights = fit_weights(np.ones(len(rows), bool))
    logits = np.asarray(graph.embedding @ (weight_scale * weights[:-1]) + intercept_scale * weights[-1])
    for fold in range(_FOLD_COUNT):
        is_held_out = np.arange(len(rows)) % _FOLD_COUNT == fold
        logits[rows[is_held_out]] = design[is_held_out] @ fit_weights(~is_held_out)
    return logits


def calibrate_student(logits: np.ndarray, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return `targets` for `rows`, and for the others the softmax at the temperature that best predicts `targets`."""
    held_out = logits[rows]

    def compute_cross_entropy(inverse_temperature: float) -> float:
        return -float(np.sum(targets * log_softmax(inverse_temperature * held_out, axis=1)))

    probabilities = softmax(logits * float(minimize_scalar(compute_cross_entropy, bounds=_FACTOR_BOUNDS).x))
    probabilities[rows] = targets
    return probabilities


def predict_regret(doubt: np.ndarray, observed_doubt: np.ndarray, observed_regret: np.ndarray) -> np.ndarray:
    """Return the expected regret `[n]` at each `doubt`, by Poisson regression of observed regret on log doubt.

    One pseudo-row, a coin toss where the teacher is certain, keeps a sample without regret from predicting none.
    """
    log_doubt = np.log(np.append(observed_doubt.astype(float), 1.0) + TINY)
    regret = np.append(observed_regret.astype(float), 0.5)

    def compute_deviance(exponent: float) -> float:
        return float(regret.sum() * logsumexp(exponent * log_doubt) - exponent * regret @ log_doubt)

    exponent = float(minimize_scalar(compute_deviance, bounds=_EXPONENT_BOUNDS).x)
    factor = regret.sum() / np.exp(exponent * log_doubt).sum()
    return np.asarray(factor * doubt**exponent)


def _round_up_to_batch(row_count: int) -> int:
    return _BATCH_SIZE * max(math.ceil(row_count / _BATCH_SIZE), 1)


def _refine_probabilities(
    features: np.ndarray, embed_rows: EmbedRows, fit_rows: FitRows
) -> tuple[np.ndarray, CascadeReport] | None:
    """Run rounds until the loss is small, and return `[n, C + 1]` probabilities. Return None if no row is left."""
    row_count = len(features)
    round_size = _round_up_to_batch(row_count // _ROUND_COUNT)
    sample_size = min(round_size, round(1 / MAX_ACCURACY_LOSS))
    graph = build_graph(features[:, _count_costly_columns(features) :])
    is_requested = find_exact_rows(features)
    # The control sample is the exact prefix of a fixed order, so that a second run finds it in the cache.
    control_order = np.random.default_rng(0).permutation(row_count)
    control_size = sample_size
    # With few exact rows, a random sample would miss the small clusters.
    cover_size = np.clip(2 * sample_size - is_requested.sum(), 0, sample_size)
    sharpness = load_collection_hyperparameters().kernel_sharpness
    selected = select_rows(graph.embedding, np.ones(row_count), np.flatnonzero(is_requested), cover_size, sharpness, 0)
    while True:
        requested = np.union1d(selected, control_order[:control_size])
        requested = requested[~is_requested[requested]]
        is_requested[requested] = True
        if len(requested):
            features[requested] = embed_rows(requested)
        rows = np.flatnonzero(find_exact_rows(features))
        if is_requested.all() or not len(rows):
            return None

        teacher = fit_rows(features[rows], rows)
        targets = _stack_probabilities(teacher)
        logits = fit_student(graph, rows, targets)
        student = softmax(logits)
        doubt = compute_doubt(student)
        regret = compute_regret(student[rows], targets)
        is_unlabelled = teacher.label_indices < 0
        pending = _rank_by_doubt(doubt, is_requested)
        pending_regret = predict_regret(doubt[pending], doubt[rows[is_unlabelled]], regret[is_unlabelled])
        remaining_losses = np.cumsum(pending_regret[::-1])[::-1] / row_count

        control_size = int(is_requested[control_order].argmin())
        # A control row that is more doubtful than all pending rows does not represent them.
        is_control = np.isin(rows, control_order[:control_size]) & is_unlabelled & (doubt[rows] <= doubt[pending[0]])
        control_regret = regret[is_control]
        report = CascadeReport(
            predicted_loss=float(remaining_losses[0]),
            control_loss=float(control_regret.sum() / max(len(control_regret), 1) * len(pending) / row_count),
            control_count=len(control_regret),
            disagreement_count=int(np.count_nonzero(control_regret)),
        )
        is_required = (remaining_losses > MAX_ACCURACY_LOSS) | (_compute_class_doubt(student[pending]) > _MAX_DOUBT)
        if is_required.any():
            prioritized = pending[np.argsort(~is_required, kind="stable")]
            selected = prioritized[: min(_round_up_to_batch(int(is_required.sum())), round_size)]
        elif report.control_loss > MAX_ACCURACY_LOSS:
            selected = pending[:round_size]
            control_size += sample_size
        else:
            return calibrate_student(logits, rows, targets), report


def run_cascade(
    features: np.ndarray, references: np.ndarray, embed_rows: EmbedRows, fit_rows: FitRows
) -> tuple[CollectionPosterior, CascadeReport | None]:
    """Make rows of `features[n, d]` exact, in place, until both estimates of the loss are within the limit.

    Some class must be known, and the labelled rows must be exact already. The posterior's graph holds the result of
    `impute_features`. There is no report if no row was left to the student.
    """
    refined = None if find_exact_rows(features).all() else _refine_probabilities(features, embed_rows, fit_rows)
    posterior = fit_rows(impute_features(features, references), np.arange(len(features)))
    if refined is None:
        return posterior, None
    probabilities, report = refined
    known = probabilities[:, :-1]
    return dataclasses.replace(posterior, probabilities=known, unknown_probability=probabilities[:, -1]), report
