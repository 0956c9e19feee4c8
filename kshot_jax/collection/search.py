"""Ranks a collection's rows by a text vector, by example rows, or by both.

One linear pass selects a shortlist. The shortlist is centered and whitened by its own statistics, and the query is
diffused over its nearest-neighbor graph. `tools/fit_search_hyperparameters.py` fits every number of the ranking.
"""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from kshot_jax.array_ops import TINY, l2_normalize, softmax, squared_norms
from kshot_jax.blas import limit_blas_threads
from kshot_jax.collection.projection import find_blocks
from kshot_jax.errors import InputError
from kshot_jax.io.paths import ASSETS_DIRECTORY, PathLike

PACKAGED_PATH = ASSETS_DIRECTORY / "search-hyperparameters.json"
SHORTLIST_SIZE = 768
MAX_EXAMPLES = 500
_BLOCK_SAMPLE_SIZE = 64
_CENTER_SAMPLE_SIZE = 2048
_CHUNK_SIZE = 256  # rows, so that a chunk stays in the processor's cache between its two products
_MIN_EDGE_WEIGHT = 1e-6


class SearchGraphHyperparameters(NamedTuple):
    """How the shortlist is whitened and how a query spreads over it."""

    image_prior_count: float  # the weight of the isotropic prior on a block's covariance, in rows
    text_prior_count: float  # the same for the similarity of a text and a row
    neighbor_rate: float  # a row has neighbor_rate * sqrt(rows) neighbors
    similarity_exponent: float  # an edge's weight is this power of its cosine similarity
    diffusion_length: float  # the mean length of the random walk
    min_affinity: float  # added to the walk's affinity before its logarithm is taken
    expansion_sharpness: float  # the inverse temperature with which a text's best rows become examples


class SearchHyperparameters(NamedTuple):
    """All fitted numbers of the ranking."""

    graph: SearchGraphHyperparameters
    example_weights: tuple[float, ...]  # of `compute_example_terms`
    text_weights: tuple[float, ...]  # of `compute_text_terms`
    joint_weights: tuple[float, ...]  # of the example score and the text score, if there are both


class SearchGraph(NamedTuple):
    """The part of the ranking of m rows that does not depend on the query."""

    hyperparameters: SearchGraphHyperparameters
    center: np.ndarray  # [d]
    centered: np.ndarray  # [m, d]
    blocks: list[slice]
    scatters: list[np.ndarray]  # each block's scatter matrix, in units of its rows' mean squared norm
    similarities: np.ndarray  # [m, m]; a row's similarity to itself is that of its nearest neighbor
    hubness: np.ndarray  # [m]: the standardized mean similarity of a row to its neighbors
    degrees: np.ndarray  # [m]
    laplacian_factor: tuple[np.ndarray, bool]  # the Cholesky factor of D - c W


class Ranking(NamedTuple):
    """Rows in descending order of their scores."""

    rows: np.ndarray
    scores: np.ndarray


@functools.cache
def load_search_hyperparameters(path: PathLike = PACKAGED_PATH) -> SearchHyperparameters:
    """Read a file of hyperparameters. An unknown or a missing key raises a TypeError or a KeyError."""
    with open(path, encoding="utf-8") as file:
        stored = json.load(file)
    graph = SearchGraphHyperparameters(**stored.pop("graph"))
    return SearchHyperparameters(graph, **{name: tuple(weights) for name, weights in stored.items()})


def _standardize(scores: np.ndarray) -> np.ndarray:
    """Give `scores` zero mean and unit variance over the last axis."""
    return l2_normalize(scores - scores.mean(axis=-1, keepdims=True)) * scores.shape[-1] ** 0.5


def _factor_covariance(scatter: np.ndarray, prior_count: float) -> np.ndarray:
    """Return the lower Cholesky factor of I + scatter / prior_count."""
    covariance = scatter / prior_count + np.eye(len(scatter), dtype=np.float32)
    return scipy.linalg.cholesky(covariance, lower=True, overwrite_a=True, check_finite=False)


def build_search_graph(features: np.ndarray, hyperparameters: SearchGraphHyperparameters) -> SearchGraph:
    """Whiten each block of `features[m, d]`, and connect each row to its nearest neighbors."""
    row_count = len(features)
    center = features.mean(axis=0, dtype=float)
    centered = (features - center).astype(np.float32)
    blocks = find_blocks(features[:: max(row_count // _BLOCK_SAMPLE_SIZE, 1)])
    scatters = []
    parts = []
    for block in blocks:
        rows = centered[:, block]
        variance = float(squared_norms(rows).mean()) + TINY
        scatter = rows.T @ rows / variance
        factor = _factor_covariance(scatter, hyperparameters.image_prior_count)
        whitened = scipy.linalg.solve_triangular(factor, rows.T, lower=True, check_finite=False).T
        # As in the collection's graph, a block weighs the geometric mean of its variance and its effective rank.
        effective_rank = float(scatter.trace() ** 2 / max(np.vdot(scatter, scatter), TINY))
        parts.append(l2_normalize(whitened) * (variance * effective_rank) ** 0.25)
        scatters.append(scatter)
    embedding = l2_normalize(np.concatenate(parts, axis=1))

    similarities = embedding @ embedding.T
    np.fill_diagonal(similarities, -1)
    neighbor_count = int(np.clip(round(hyperparameters.neighbor_rate * row_count**0.5), 1, max(row_count - 1, 1)))
    neighbors = np.argpartition(similarities, -neighbor_count, axis=1)[:, -neighbor_count:]
    nearest = np.take_along_axis(similarities, neighbors, axis=1)
    np.fill_diagonal(similarities, nearest.max(axis=1))
    directed = np.zeros_like(similarities)
    weights = np.maximum(nearest, 0) ** hyperparameters.similarity_exponent + _MIN_EDGE_WEIGHT
    np.put_along_axis(directed, neighbors, weights, axis=1)
    adjacency = directed + directed.T
    degrees = adjacency.sum(axis=1)
    continuation = hyperparameters.diffusion_length / (1 + hyperparameters.diffusion_length)
    laplacian_factor = scipy.linalg.cho_factor(np.diag(degrees) - continuation * adjacency, check_finite=False)
    hubness = _standardize(nearest.mean(axis=1))
    return SearchGraph(
        hyperparameters, center, centered, blocks, scatters, similarities, hubness, degrees, laplacian_factor
    )


def _solve_laplacian(graph: SearchGraph, values: np.ndarray) -> np.ndarray:
    return scipy.linalg.cho_solve(graph.laplacian_factor, values.T, check_finite=False).T


def _diffuse_scores(graph: SearchGraph, scores: np.ndarray) -> np.ndarray:
    """Average `scores[q, m]` over a random walk from each row: (1 - c) (D - c W)^-1 D s."""
    return _solve_laplacian(graph, graph.degrees * scores) / (1 + graph.hyperparameters.diffusion_length)


def _compute_log_affinity(graph: SearchGraph, seeds: np.ndarray) -> np.ndarray:
    """Return the log of the manifold ranking (I - c D^-1/2 W D^-1/2)^-1 p of the distributions `seeds[q, m]`."""
    root_degrees = np.sqrt(graph.degrees)
    affinity = root_degrees * _solve_laplacian(graph, root_degrees * seeds)
    return np.log1p(np.maximum(affinity, 0) / graph.hyperparameters.min_affinity)


def compute_example_terms(graph: SearchGraph, seeds: np.ndarray) -> np.ndarray:
    """Return the terms `[q, m, 4]` of the score for q queries, each a distribution `seeds[q, m]` over example rows."""
    similarity = _standardize(seeds @ graph.similarities)
    terms = similarity, _diffuse_scores(graph, similarity), _compute_log_affinity(graph, seeds), graph.hubness
    return np.stack(np.broadcast_arrays(*terms), axis=-1)


def compute_text_terms(graph: SearchGraph, vectors: np.ndarray) -> np.ndarray:
    """Return the terms `[q, m, 5]` of the score for the text `vectors[q, d]`, which are 0 outside their block."""
    # A row that lies along the collection's mean is similar to every text.
    directions = np.vstack([vectors, graph.center * vectors.any(axis=0)]).astype(np.float32)
    for block, scatter in zip(graph.blocks, graph.scatters, strict=True):
        if directions[:, block].any():
            factor = _factor_covariance(scatter, graph.hyperparameters.text_prior_count)
            directions[:, block] = scipy.linalg.cho_solve((factor, True), directions[:, block].T, check_finite=False).T
    similarity, typicality = np.split(_standardize(directions @ graph.centered.T), [len(vectors)])
    diffused = _diffuse_scores(graph, similarity)
    expansion = _compute_log_affinity(graph, softmax(graph.hyperparameters.expansion_sharpness * diffused))
    return np.stack(np.broadcast_arrays(similarity, diffused, expansion, graph.hubness, typicality), axis=-1)


def _compute_linear_scores(features: np.ndarray, text_vector: np.ndarray | None, examples: np.ndarray) -> np.ndarray:
    """Return the standardized similarity `[n]` to the text plus the centered cosine similarity to the examples."""
    center = features[:: max(len(features) // _CENTER_SAMPLE_SIZE, 1)].mean(axis=0, dtype=float).astype(np.float32)
    directions = np.zeros((2, features.shape[1]), np.float32)
    directions[0] = 0 if text_vector is None else text_vector
    directions[1] = l2_normalize(examples - center).sum(axis=0)
    scores = np.zeros((2, len(features)), np.float32)
    for start in range(0, len(features), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        if len(examples):
            centered = features[chunk] - center
            scores[1, chunk] = centered @ directions[1] / np.sqrt(squared_norms(centered) + TINY)
        if text_vector is not None:
            scores[0, chunk] = features[chunk] @ directions[0]
    return _standardize(scores).sum(axis=0)


def _score_shortlist(
    features: np.ndarray, text_vector: np.ndarray | None, example_count: int, hyperparameters: SearchHyperparameters
) -> np.ndarray:
    """Score `features[m, d]`, whose first `example_count` rows are the examples."""
    graph = build_search_graph(features, hyperparameters.graph)
    scores = []
    if example_count:
        seeds = (np.arange(len(features)) < example_count).astype(np.float32) / example_count
        scores.append(compute_example_terms(graph, seeds[None])[0] @ hyperparameters.example_weights)
    if text_vector is not None:
        scores.append(compute_text_terms(graph, text_vector[None])[0] @ hyperparameters.text_weights)
    return scores[0] if len(scores) == 1 else np.dot(hyperparameters.joint_weights, scores)


def search_rows(
    features: np.ndarray,
    text_vector: np.ndarray | None = None,
    example_rows: Sequence[int] | np.ndarray = (),
    example_features: np.ndarray | None = None,
    excluded_rows: Sequence[int] | np.ndarray = (),
    hyperparameters: SearchHyperparameters | None = None,
) -> Ranking:
    """Rank the rows of `features[n, d]`, in time and memory linear in n.

    The examples are `example_rows`, which come first in the ranking, and `example_features[e, d]` from outside the
    collection. `excluded_rows` are not ranked. Scores are comparable only within one ranking.
    """
    example_rows = np.array(list(dict.fromkeys(example_rows)), int)
    outside = features[:0] if example_features is None else example_features
    examples = np.concatenate([outside, features[example_rows]])
    if text_vector is None and not len(examples):
        raise InputError("A search needs a text or an example photo, got neither.")
    if len(examples) > MAX_EXAMPLES:
        raise InputError(f"A search takes at most {MAX_EXAMPLES} example photos, got {len(examples):,}.")
    is_candidate = np.ones(len(features), bool)
    is_candidate[example_rows] = False
    is_candidate[np.asarray(excluded_rows, int)] = False
    candidates = np.flatnonzero(is_candidate)
    linear_scores = np.zeros(len(features), np.float32)
    if len(candidates) > SHORTLIST_SIZE:
        linear_scores = _compute_linear_scores(features, text_vector, examples)
        candidates = candidates[np.argsort(-linear_scores[candidates], kind="stable")]
    shortlist, remainder = np.split(candidates, [SHORTLIST_SIZE])
    if not len(shortlist):
        return Ranking(example_rows, np.zeros(len(example_rows)))

    rows = np.concatenate([examples, features[shortlist]])
    hyperparameters = hyperparameters or load_search_hyperparameters()
    with limit_blas_threads():  # NumPy's and SciPy's thread pools would otherwise compete between the calls.
        all_scores = _score_shortlist(rows, text_vector, len(examples), hyperparameters)
    scores = all_scores[len(examples) :]
    order = np.argsort(-scores, kind="stable")
    # The remainder keeps the order of the linear pass, below the shortlist.
    remainder_scores = scores.min() + (linear_scores[remainder] - linear_scores[shortlist[-1]])
    return Ranking(
        np.concatenate([example_rows, shortlist[order], remainder]),
        np.concatenate([np.full(len(example_rows), all_scores.max()), scores[order], remainder_scores]),
    )
