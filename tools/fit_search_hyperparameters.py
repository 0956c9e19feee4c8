"""Fits the hyperparameters of the search on collections with known labels.

    python -m tools.fit_search_hyperparameters collections.npz --left-out runs/search-left-out

The packaged file is fitted on every collection. `--left-out` gets one file for each collection, fitted without it, for
`benchmarks/search.py`. The loss is a smooth miss rate among the top ranks, on random cuts of each collection in which
half of the classes are made rare. The weights minimize it, and each number of the graph takes one Newton step.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from benchmarks.simulation import Collection, read_collections
from kshot_jax.array_ops import MASKED_LOGIT, log_sum_exp
from kshot_jax.collection.search import (
    PACKAGED_PATH,
    SHORTLIST_SIZE,
    SearchGraphHyperparameters,
    SearchHyperparameters,
    build_search_graph,
    compute_example_terms,
    compute_text_terms,
)
from kshot_jax.io.atomic import write_text
from tools.fit_collection_hyperparameters import find_minimum

START = SearchGraphHyperparameters(
    image_prior_count=6,
    text_prior_count=40,
    neighbor_rate=0.5,
    similarity_exponent=3,
    diffusion_length=4,
    min_affinity=1e-3,
    expansion_sharpness=2,
)
STEP_FACTOR = 2.0
RARE_CLASS_SIZES = (4, 16)
# The rows of each cut, so that small collections are ranked well too.
CUT_SIZES = (SHORTLIST_SIZE, SHORTLIST_SIZE, SHORTLIST_SIZE, SHORTLIST_SIZE, 120, 120, 40, 40)
EXAMPLES_PER_CLASS = 3
TOP_FRACTION = 1 / 30  # of a cut's rows: about 20 of a whole collection
WEIGHT_PENALTY = 1e-3


class Cut(NamedTuple):
    """A subsample of a collection, with the example row of each query."""

    source: str
    collection: Collection
    example_rows: np.ndarray


class Queries(NamedTuple):
    """Queries whose rows are padded to one length."""

    sources: np.ndarray  # [q]
    example_terms: np.ndarray  # [q, m, terms]
    text_terms: np.ndarray  # [q, m, terms]
    is_relevant: np.ndarray  # [q, m]; False for the example
    is_irrelevant: np.ndarray  # [q, m]


def draw_cuts(source: str, collection: Collection) -> Iterator[Cut]:
    """Yield cuts in pairs, in which each class is rare once."""
    rng = np.random.default_rng(0)
    members = [np.flatnonzero(collection.y == label) for label in np.unique(collection.y)]
    is_rare = np.zeros(len(members), bool)
    for index, size in enumerate(CUT_SIZES):
        is_rare = ~is_rare if index % 2 else rng.permutation(len(members)) % 2 == 0
        counts = np.where(is_rare, rng.integers(*RARE_CLASS_SIZES, len(members)), len(collection.y))
        rows = np.concatenate([rng.permutation(rows)[:count] for rows, count in zip(members, counts, strict=True)])
        cut = collection.select_rows(rng.permutation(rows)[:size])
        # In a small cut every class is queried, since few rows of a rare one are left.
        labels = np.unique(collection.y)[is_rare | (size < SHORTLIST_SIZE)]
        groups = [np.flatnonzero(cut.y == label)[:EXAMPLES_PER_CLASS] for label in labels]
        yield Cut(source, cut, np.concatenate([rows for rows in groups if len(rows) > 1]))


def compute_queries(cuts: Sequence[Cut], hyperparameters: SearchGraphHyperparameters) -> Queries:
    length = max(len(cut.collection.y) for cut in cuts)
    parts = []
    for source, (x, y, class_vectors), example_rows in cuts:
        graph = build_search_graph(x, hyperparameters)
        is_example = np.arange(len(y)) == example_rows[:, None]
        is_same_class = y == y[example_rows, None]
        arrays = (
            compute_example_terms(graph, is_example.astype(np.float32)),
            compute_text_terms(graph, class_vectors[y[example_rows]]),
            is_same_class & ~is_example,
            ~is_same_class,
        )
        padding = ((0, 0), (0, length - len(y)), (0, 0))
        parts.append([np.full(len(example_rows), source), *(np.pad(array, padding[: array.ndim]) for array in arrays)])
    return Queries(*map(np.concatenate, zip(*parts, strict=True)))


def fit_weights(queries: Queries, terms: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the weights of `terms[q, m, t]` and their loss, in which every source counts equally."""
    query_indices, rows = np.nonzero(queries.is_relevant)
    relevant_terms = terms[query_indices, rows]
    _, source_indices, query_counts = np.unique(queries.sources, return_inverse=True, return_counts=True)
    pair_weights = (1 / query_counts[source_indices] / queries.is_relevant.sum(axis=1))[query_indices]
    pair_weights /= pair_weights.sum()
    mask = np.where(queries.is_irrelevant, 0, MASKED_LOGIT).astype(np.float32)
    log_top_count = np.log(TOP_FRACTION * queries.is_irrelevant.sum(axis=1))

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = terms @ weights.astype(np.float32) + mask
        log_totals = log_sum_exp(scores)
        mean_terms = np.vecmat(np.exp(scores - log_totals), terms)
        misses = expit((log_totals[:, 0] - log_top_count)[query_indices] - relevant_terms @ weights)
        gradient = (pair_weights * misses * (1 - misses)) @ (mean_terms[query_indices] - relevant_terms)
        return pair_weights @ misses + WEIGHT_PENALTY * weights @ weights, gradient + 2 * WEIGHT_PENALTY * weights

    result = minimize(compute_loss, np.eye(terms.shape[-1])[0], jac=True, method="L-BFGS-B", tol=1e-5)
    return result.x, float(result.fun)


def fit_all_weights(
    queries: Queries, graph: SearchGraphHyperparameters, left_out: str | None
) -> tuple[SearchHyperparameters, float]:
    """Fit the weights on the queries of every source but `left_out`. Return them with their total loss."""
    queries = Queries(*(array[queries.sources != left_out] for array in queries))
    example_weights, example_loss = fit_weights(queries, queries.example_terms)
    text_weights, text_loss = fit_weights(queries, queries.text_terms)
    scores = np.stack([queries.example_terms @ example_weights, queries.text_terms @ text_weights], axis=-1)
    joint_weights, joint_loss = fit_weights(queries, scores.astype(np.float32))
    weights = (tuple(values.tolist()) for values in (example_weights, text_weights, joint_weights))
    return SearchHyperparameters(graph, *weights), example_loss + text_loss + joint_loss


def fit_hyperparameters(cuts: Sequence[Cut], folds: Sequence[str | None]) -> Iterator[SearchHyperparameters]:
    """Yield the hyperparameters with each source of `folds` left out, or with none for None."""

    def compute_losses(graph: SearchGraphHyperparameters) -> list[float]:
        queries = compute_queries(cuts, graph)
        return [fit_all_weights(queries, graph, source)[1] for source in folds]

    middle = compute_losses(START)
    values = []
    for name, value in START._asdict().items():
        lower, upper = (compute_losses(START._replace(**{name: value * STEP_FACTOR**step})) for step in (-1, 1))
        values.append(
            [value * STEP_FACTOR ** find_minimum(*losses) for losses in zip(lower, middle, upper, strict=True)]
        )
    for source, fitted in zip(folds, zip(*values, strict=True), strict=True):
        graph = SearchGraphHyperparameters(*fitted)
        yield fit_all_weights(compute_queries(cuts, graph), graph, source)[0]


def main(command_line: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("collections", type=Path, help="a file from `benchmarks/labelling.py embed`")
    parser.add_argument("--output", type=Path, default=PACKAGED_PATH)
    parser.add_argument("--left-out", type=Path, help="a directory for the fits that leave out one collection each")
    arguments = parser.parse_args(command_line)

    collections = read_collections(arguments.collections)
    cuts = [cut for name, collection in collections.items() for cut in draw_cuts(name, collection)]
    paths = {None: arguments.output}
    if arguments.left_out:
        paths |= {name: arguments.left_out / f"{name}.json" for name in collections}
    for path, fitted in zip(paths.values(), fit_hyperparameters(cuts, list(paths)), strict=True):
        rounded = jax.tree.map(lambda value: float(f"{value:.4g}"), fitted)
        write_text(path, json.dumps(rounded._asdict() | {"graph": rounded.graph._asdict()}, indent=1) + "\n")
        print(f"Wrote {path}", flush=True)


if __name__ == "__main__":
    main()
