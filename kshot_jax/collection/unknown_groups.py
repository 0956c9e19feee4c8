"""Clusters the rows that are probably of no known class, so that a new class can be named as a whole."""

import numpy as np

from kshot_jax.array_ops import apply_in_chunks, l2_normalize
from kshot_jax.collection.graph import CollectionGraph

_MAX_CLUSTERED_ROWS = 1024
_CHUNK_SIZE = 4096


def cluster_rows(graph: CollectionGraph, rows: np.ndarray) -> list[np.ndarray]:
    """Return clusters of two or more of `rows`: the largest first, each with its most typical row first.

    Average linkage merges clusters while their rows are more like neighbors than like a random pair, whose expected
    similarity in the centered embedding is zero.
    """
    from scipy.cluster.hierarchy import fcluster, linkage  # Imported here because it is slow to import.

    if len(rows) < 2:
        return []
    embedding = graph.embedding
    sample_rows = rows[:: -(-len(rows) // _MAX_CLUSTERED_ROWS)]
    sample = l2_normalize(embedding[sample_rows])
    neighbors = l2_normalize(embedding[graph.neighbors[sample_rows]])
    threshold = np.mean(neighbors @ sample[:, :, None]) / 2
    distances = np.maximum(1 - sample @ sample.T, 0)[np.triu_indices(len(sample), 1)]
    memberships = fcluster(linkage(distances, "average"), 1 - threshold, "distance")
    is_member = np.unique(memberships)[:, None] == memberships
    means = (is_member @ sample / is_member.sum(axis=1, keepdims=True)).astype(np.float32)

    def assign_rows(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        similarities = l2_normalize(embedding[chunk]) @ means.T
        return similarities.max(axis=1), similarities.argmax(axis=1)

    best, assignments = apply_in_chunks(assign_rows, rows, _CHUNK_SIZE, threaded=True)
    order = np.argsort(-best, kind="stable")[: np.sum(best >= threshold)]
    assignments = assignments[order]
    clusters = [rows[order[assignments == index]] for index in range(len(means))]
    return sorted((cluster for cluster in clusters if len(cluster) > 1), key=len, reverse=True)
