"""Suggests rows to label next, from a posterior that is fitted for this alone."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.array_ops import list_chunks, map_in_threads
from kshot_jax.collection.graph import parse_features
from kshot_jax.collection.matrices import CHUNK_SIZE, as_collection_rows, get_compute_dtype
from kshot_jax.collection.posterior import CollectionPosterior, fit_collection
from kshot_jax.collection.task import check_collection_size, parse_labels, parse_seed
from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.errors import InputError, check_positive_integer

# `suggest_rows` compares 2,048 rows, drawn in proportion to their uncertainty. Drawing them from this many random rows
# lowers no row's chance unless the mean uncertainty is below 2,048 / MAX_CANDIDATE_COUNT, about 1%.
MAX_CANDIDATE_COUNT = 200_000


def fit_candidate_rows(
    features: ArrayLike,
    labels: Mapping[int, Hashable] | None = None,
    class_vectors: Mapping[Any, ArrayLike] | None = None,
    prior: LearnedPrior | None = None,
    seed: int = 0,
    *,
    examples: tuple[ArrayLike, ArrayLike] | None = None,
) -> tuple[np.ndarray, CollectionPosterior]:
    """Apply `fit_collection` to the labelled rows and at most `MAX_CANDIDATE_COUNT` random ones.

    Return the ascending indices of those rows, and their posterior. Each new label changes the random rows.
    """
    matrix = parse_features(features, None)
    row_count, feature_count = matrix.shape
    if row_count <= MAX_CANDIDATE_COUNT:
        return np.arange(row_count), fit_collection(matrix.rows, labels, class_vectors, prior, seed, examples=examples)
    check_collection_size(row_count)
    labels = parse_labels(labels, row_count)
    rng = np.random.default_rng([parse_seed(seed), len(labels), np.size(examples[1]) if examples else 0])
    is_candidate = rng.permutation(row_count) < MAX_CANDIDATE_COUNT
    is_candidate[list(labels)] = True
    rows = np.flatnonzero(is_candidate)
    candidates = np.empty((len(rows), feature_count), matrix.dtype)

    def copy_candidates(chunk: slice) -> None:
        start, stop = np.searchsorted(rows, [chunk.start, chunk.stop])
        candidates[start:stop] = matrix.read_finite_rows(chunk)[is_candidate[chunk]]

    map_in_threads(copy_candidates, list_chunks(row_count, CHUNK_SIZE))
    labels = dict(zip(np.searchsorted(rows, list(labels)).tolist(), labels.values(), strict=True))
    return rows, fit_collection(candidates, labels, class_vectors, prior, seed, examples=examples)


def suggest(pool: ArrayLike, count: int = 20, model: Any = None, seed: int = 0) -> np.ndarray:
    """Select the rows of a collection that are most worth labelling.

    This is `fit_collection(...).suggest_rows(count)` with the examples, names and prior of `model`. Of more than
    200,000 rows, a random 200,000 and the labelled ones are fitted.

    Parameters
    ----------
    pool : array of shape [n, d]
        The embeddings of the collection. The model's examples may stay in it.
    count : int
        How many rows to select.
    model : KShotClassifier, optional
        A classifier that was fitted on the labels so far.
    seed : int
        Seeds the sampling of a large collection.

    Returns
    -------
    array of shape [at most count]
        Row indices, the most useful first. None is a duplicate of another, or of one of the model's examples.

    Raises
    ------
    InputError
        If `pool` is not a finite matrix, `count` is not a positive integer, or `model` is not a fitted classifier.
    """
    check_positive_integer(count, "count")
    features = as_collection_rows(pool, "pool")
    if model is None:
        rows, posterior = fit_candidate_rows(features, seed=seed)
        return rows[posterior.suggest_rows(count)]
    if not hasattr(model, "training_set_"):
        raise InputError(
            f"model must be a fitted KShotClassifier, got {type(model).__name__}. For photos, use suggest_photos."
        )
    x = model.training_set_.x.astype(get_compute_dtype(features))
    y = model.training_set_.labels
    index_by_content = {example.tobytes(): index for index, example in enumerate(x)}
    candidates = np.flatnonzero(np.isin(features[:, 0], x[:, 0])).tolist()
    matches = {index_by_content.get(features[row].astype(x.dtype).tobytes(), -1): row for row in candidates}
    labels = {row: y[index] for index, row in matches.items() if index >= 0}
    outside = np.setdiff1d(np.arange(len(x)), list(matches))
    prior = model.prior if isinstance(model.prior, LearnedPrior) else None
    examples = (x[outside], y[outside])
    rows, posterior = fit_candidate_rows(features, labels, model.class_vectors, prior, seed, examples=examples)
    return rows[posterior.suggest_rows(count)]
