"""Evaluates the classifier and its calibration on every row of a collection, within one array of rows x classes."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from kshot_jax.array_ops import list_chunks, map_in_threads
from kshot_jax.collection.calibration import (
    ROW_STATISTIC_COUNT,
    CalibrationInputs,
    CollectionStatistics,
    calibrate,
    compute_calibration_inputs,
    compute_class_references,
    compute_collection_statistics,
    compute_effect_scale,
    compute_row_statistics,
)
from kshot_jax.collection.classifier import ClassifierFit, CollectionTask, evaluate_classifier, fit_classifier
from kshot_jax.collection.graph import CollectionGraph, RowBatch
from kshot_jax.collection.hyperparameters import CalibrationHyperparameters, ClassifierHyperparameters
from kshot_jax.collection.matrices import CHUNK_SIZE
from kshot_jax.collection.name_scores import compute_name_scores

# More probabilities than this are stored in float32.
_MAX_DOUBLE_PRECISION_COUNT = 2**22


class RowScores(NamedTuple):
    """The classifier's outputs for every row of a graph."""

    fit: ClassifierFit
    logits: np.ndarray  # [n, C], centered over the classes
    row_statistics: np.ndarray  # [n, ROW_STATISTIC_COUNT]
    collection_statistics: CollectionStatistics

    def get_calibration_inputs(self, batch: RowBatch) -> CalibrationInputs:
        """Return the inputs of the calibration for the rows of `batch`."""
        logits = self.logits[batch.rows]
        row_statistics = self.row_statistics[batch.rows]
        return compute_calibration_inputs(logits, row_statistics, batch.transitions, self.collection_statistics)


def score_rows(hyperparameters: ClassifierHyperparameters, graph: CollectionGraph, task: CollectionTask) -> RowScores:
    """Fit the classifier to the labels, and evaluate it on every row."""
    row_count = len(graph.embedding)
    class_count = task.targets.shape[1]
    names = None
    if task.class_vectors is not None:
        names = compute_name_scores(graph, task.class_vectors, hyperparameters.name_centering)

    def read_inputs(rows: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        standardized = None
        if task.metric is not None:
            standardized = ((graph.features[rows] - graph.center) / graph.radius).astype(np.float32, copy=False)
        return graph.embedding[rows], names and names.read_rows(rows), standardized

    label_inputs = read_inputs(task.rows)
    fit = fit_classifier(hyperparameters, graph.block_masks, task, *label_inputs)
    label_logits, _ = evaluate_classifier(fit, *label_inputs)
    references = compute_class_references(task.targets, label_logits, label_inputs[1], names and names.means)
    # Each chunk's logits replace its name scores.
    logits = np.empty((row_count, class_count), np.float32) if names is None else names.deviations
    row_statistics = np.empty((row_count, ROW_STATISTIC_COUNT), np.float32)

    def score_chunk(chunk: slice) -> np.ndarray:
        inputs = read_inputs(chunk)
        logits[chunk], coverage = evaluate_classifier(fit, *inputs)
        is_inside = np.arange(chunk.start, chunk.stop) < graph.row_count
        row_statistics[chunk], sums = compute_row_statistics(references, logits[chunk], coverage, inputs[1], is_inside)
        return sums

    sums = np.sum(map_in_threads(score_chunk, list_chunks(row_count, CHUNK_SIZE)), axis=0, dtype=float)
    statistics = compute_collection_statistics(task, fit, graph.row_count, sums.astype(np.float32))
    return RowScores(fit, logits, row_statistics, statistics)


def calibrate_rows(
    hyperparameters: CalibrationHyperparameters, graph: CollectionGraph, scores: RowScores
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the probabilities `[n, C]` of the known classes and `[n]` of an unknown one, and the effect's scale.

    The probabilities may overwrite `scores.logits`.
    """
    is_large = scores.logits.size > _MAX_DOUBLE_PRECISION_COUNT
    probabilities = scores.logits if is_large else np.empty(scores.logits.shape)
    unknown_probability = np.empty(len(probabilities))

    def calibrate_batch(batch: RowBatch) -> None:
        predictions = calibrate(hyperparameters, scores.get_calibration_inputs(batch))
        known = predictions.class_probabilities.astype(probabilities.dtype, copy=False)
        known_logits = predictions.known_logits.astype(float)
        factors = expit(known_logits) if is_large else expit(known_logits) / known.sum(axis=1)
        known *= factors.astype(known.dtype)[:, None]
        probabilities[batch.rows] = known
        unknown_probability[batch.rows] = expit(-known_logits)

    map_in_threads(calibrate_batch, graph.batches)
    effect_scale = compute_effect_scale(hyperparameters, scores.collection_statistics.effect_features)
    return probabilities, unknown_probability, float(effect_scale)
