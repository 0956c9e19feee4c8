"""The similarities of a collection's rows to the names of its classes."""

from typing import NamedTuple

import numpy as np

from kshot_jax.array_ops import list_chunks, map_in_threads, squared_norms
from kshot_jax.collection.graph import CollectionGraph
from kshot_jax.collection.matrices import CHUNK_SIZE


class NameScores(NamedTuple):
    """Each name's score for each row is `scale * deviations + offsets`, in units of the spread over the collection."""

    deviations: np.ndarray  # [n, C]: the similarities, less that of the graph's center
    scale: float
    offsets: np.ndarray  # [C]
    means: np.ndarray  # [C]: of the scores

    def read_rows(self, rows: slice | np.ndarray) -> np.ndarray:
        """Return the scores of the selected rows."""
        scores = self.scale * self.deviations[rows]
        scores += self.offsets
        return scores


def compute_name_scores(graph: CollectionGraph, class_vectors: np.ndarray, centering: float) -> NameScores:
    """Score every row against `class_vectors[C, d]`, and subtract the fraction `centering` of each name's mean score.

    A class without a name has a vector of zeros, and scores as the average name does.
    """
    row_count, feature_count = graph.features.shape
    is_named = squared_norms(class_vectors) > 0
    vectors = np.where(is_named[:, None], class_vectors, class_vectors[is_named].mean(axis=0))
    # Only some blocks of features have a text encoder.
    used_columns = np.flatnonzero(vectors.any(axis=0))
    columns = slice(used_columns[0], used_columns[-1] + 1)
    weights = (vectors[:, columns].T.astype(float) / graph.radius).astype(graph.features.dtype, order="C")
    center_scores = graph.center[columns] @ weights
    deviations = np.empty((row_count, len(vectors)), np.float32)

    def score_chunk(chunk: slice) -> np.ndarray:
        scores = np.subtract(graph.features[chunk, columns] @ weights, center_scores, out=deviations[chunk])
        return np.stack([np.ones(len(scores), np.float32) @ scores, np.einsum("nc,nc->c", scores, scores)])

    sums, squared_sums = np.sum(map_in_threads(score_chunk, list_chunks(row_count, CHUNK_SIZE)), axis=0, dtype=float)
    mean_deviations = sums / row_count
    # One pseudo-row has the spread of a random direction, so that a collection of one row has a scale too.
    squared_sum = np.mean((squared_sums - sums * mean_deviations)[is_named]) + 1 / feature_count
    scale = float(np.sqrt(row_count / squared_sum))
    means = scale * (1 - centering) * (center_scores + mean_deviations)
    return NameScores(deviations, scale, (means - scale * mean_deviations).astype(np.float32), means.astype(np.float32))
