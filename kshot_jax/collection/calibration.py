"""From the softmax's logits to the probabilities of the known classes and of an unknown one.

Labels selected by a person or by the model are not a random sample, so they cannot calibrate the predictions on the
other rows. Regressions that were fitted on simulated labelling of other collections do that instead. These are pure
functions of arrays. They are annotated for NumPy, and also run on JAX arrays and under `jit`.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from kshot_jax.array_ops import TINY, get_namespace, softmax
from kshot_jax.collection.classifier import ClassifierFit, CollectionTask
from kshot_jax.collection.hyperparameters import CalibrationHyperparameters

ROW_STATISTIC_COUNT = 4
_SMOOTHING_STEPS = 2


class ClassReferences(NamedTuple):
    """The typical scores of each class, with which a row's scores for that class are compared."""

    is_labelled: np.ndarray  # [C]: 1 for a class with a label, and otherwise 0
    logits: np.ndarray  # [C]: the mean logit of the class's labelled rows
    name_scores: np.ndarray | None  # [C]: their mean name score; for a class without labels, the collection's


class CollectionStatistics(NamedTuple):
    """The features of the regressions that all rows share."""

    frequencies: np.ndarray  # [C]
    prior_fraction: float
    known_features: np.ndarray  # [6]
    temperature_features: np.ndarray  # [4]
    effect_features: np.ndarray  # [4]


class CalibrationInputs(NamedTuple):
    """The features of the two regressions over rows, and the logits that they act on."""

    logits: np.ndarray  # [n, C]
    neighbor_logits: np.ndarray  # [n, C]
    frequency_logits: np.ndarray  # [C] or [n, C]
    known_features: np.ndarray  # [n, 12]
    temperature_features: np.ndarray  # [n, 6]


class CalibratedPredictions(NamedTuple):
    """The posterior predictive distribution of each row, ignoring the row's own label."""

    class_probabilities: np.ndarray  # [n, C]: given that the row's class is known
    known_logits: np.ndarray  # [n]: the log odds that it is


def _estimate_log_unseen_mass(counts: np.ndarray) -> np.ndarray:
    """Return the log Good-Turing mass of unseen classes, which assumes that `counts[C]` is a random sample."""
    return get_namespace(counts).log(((counts == 1).sum() + 1) / (counts.sum() + 1))


def compute_class_references(
    targets: np.ndarray, logits: np.ndarray, name_scores: np.ndarray | None, mean_name_scores: np.ndarray | None
) -> ClassReferences:
    """Average the labelled rows' `logits[m, C]` and `name_scores[m, C]` for their own classes."""
    xp = get_namespace(targets, logits)
    counts = targets.sum(axis=0)
    weights = targets / xp.maximum(counts, 1)
    if name_scores is not None:
        name_scores = xp.where(counts > 0, xp.sum(weights * name_scores, axis=0), mean_name_scores)
    return ClassReferences((counts > 0).astype(logits.dtype), xp.sum(weights * logits, axis=0), name_scores)


def compute_row_statistics(
    references: ClassReferences,
    logits: np.ndarray,
    coverage: np.ndarray,
    name_scores: np.ndarray | None,
    is_inside: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Measure how well the known classes explain each of a chunk of rows, as `[n, ROW_STATISTIC_COUNT]`.

    Also return `[2, C]`, the sums of each class's probability and of its product with the logit's excess over the
    reference, over the rows that `is_inside[n]` marks.
    """
    xp = get_namespace(references, logits)
    top_logit = logits[xp.arange(len(logits)), logits.argmax(axis=1)]  # For short rows, this is faster than `max`.
    probabilities = xp.exp(logits - top_logit[:, None])
    probabilities /= (probabilities @ xp.ones(logits.shape[1], logits.dtype))[:, None]
    name_excess = name_only_score = xp.zeros_like(coverage)
    if name_scores is not None:
        excesses = probabilities * (name_scores - references.name_scores)
        name_excess = excesses @ references.is_labelled
        name_only_score = excesses @ (1 - references.is_labelled)
    weights = is_inside.astype(logits.dtype)
    masses = weights @ probabilities
    logit_excesses = (weights @ (probabilities * logits) - masses * references.logits) * references.is_labelled
    return xp.stack([top_logit, name_excess, name_only_score, coverage], axis=1), xp.stack([masses, logit_excesses])


def compute_collection_statistics(
    task: CollectionTask, fit: ClassifierFit, row_count: int, sums: np.ndarray
) -> CollectionStatistics:
    """Measure how well the known classes explain the collection, from the `sums[2, C]` over its `row_count` rows."""
    xp = get_namespace(task, fit)
    label_count, class_count = task.targets.shape
    counts = task.targets.sum(axis=0)
    masses, logit_excesses = sums
    has_peer = (task.targets @ counts > 1)[: len(fit.label_coverage)]
    peer_coverage = xp.sum(fit.label_coverage * has_peer) / (has_peer.sum() + 1)
    is_recovered = fit.label_logits.argmax(axis=1) == task.targets[: len(has_peer)].argmax(axis=1)
    peer_error_rate = xp.sum(has_peer & ~is_recovered) / (has_peer.sum() + class_count)
    prior_fraction = class_count / (class_count + label_count)

    # Labelled examples from outside the collection do not show that the classes cover it.
    inside_counts = (task.rows < row_count).astype(counts.dtype) @ task.targets
    inside_count = inside_counts.sum()
    labelled_fraction = inside_count / row_count
    # Labels that are backed by names support more confidence than their logits show.
    name_evidence = 0.0 if task.class_vectors is None else 1 - prior_fraction
    known_features = [
        1 / class_count,
        peer_coverage,
        logit_excesses.sum() / row_count,
        _estimate_log_unseen_mass(counts),
        labelled_fraction,
        name_evidence,
    ]
    effect_features = [
        1.0,
        xp.log1p(inside_count),
        _estimate_log_unseen_mass(inside_counts),
        class_count / (class_count + inside_count),
    ]
    return CollectionStatistics(
        (masses + 1) / (row_count + class_count),
        prior_fraction,
        xp.asarray(known_features, xp.float32),
        xp.asarray([prior_fraction, peer_error_rate, labelled_fraction, name_evidence], xp.float32),
        xp.asarray(effect_features, xp.float32),
    )


def compute_calibration_inputs(
    logits: np.ndarray, row_statistics: np.ndarray, transitions: csr_array | np.ndarray, shared: CollectionStatistics
) -> CalibrationInputs:
    """Assemble the features of a batch of rows, over whose neighbors `transitions[n, n]` averages."""
    xp = get_namespace(logits, shared)
    row_count, class_count = logits.shape
    probabilities = xp.exp(logits - row_statistics[:, :1])
    probabilities /= (probabilities @ xp.ones(class_count, logits.dtype))[:, None]
    for _ in range(_SMOOTHING_STEPS):
        row_statistics = (row_statistics + transitions @ row_statistics) / 2
    top_logit, name_excess, name_only_score, coverage = row_statistics.T
    leading_columns = [xp.ones_like(coverage), xp.log1p(top_logit)]
    known_columns = [
        *leading_columns,
        xp.minimum(name_excess, 0),
        name_only_score / class_count,
        coverage / class_count,
        xp.log(class_count * (probabilities @ shared.frequencies)),
    ]

    def join_features(columns: list[np.ndarray], constants: np.ndarray) -> np.ndarray:
        return xp.concatenate([xp.stack(columns), xp.broadcast_to(constants[:, None], (len(constants), row_count))]).T

    return CalibrationInputs(
        logits,
        shared.prior_fraction * xp.log(transitions @ probabilities + TINY),
        shared.prior_fraction * xp.log(shared.frequencies),
        join_features(known_columns, shared.known_features),
        join_features(leading_columns, shared.temperature_features),
    )


def calibrate(hyperparameters: CalibrationHyperparameters, inputs: CalibrationInputs) -> CalibratedPredictions:
    """Apply the fitted regressions."""
    xp = get_namespace(hyperparameters, inputs)
    log_inverse_temperature = inputs.temperature_features @ xp.asarray(
        hyperparameters.log_inverse_temperature, xp.float32
    )
    logits = xp.exp(log_inverse_temperature)[:, None] * inputs.logits
    logits += hyperparameters.neighbor_weight * inputs.neighbor_logits
    logits += hyperparameters.frequency_weight * inputs.frequency_logits
    return CalibratedPredictions(
        softmax(logits), inputs.known_features @ xp.asarray(hyperparameters.known_logit, xp.float32)
    )


def compute_effect_scale(hyperparameters: CalibrationHyperparameters, effect_features: np.ndarray) -> np.ndarray:
    """Return the standard deviation of the error in log odds that all rows share."""
    xp = get_namespace(hyperparameters, effect_features)
    return xp.exp(effect_features @ xp.asarray(hyperparameters.log_effect_scale))
