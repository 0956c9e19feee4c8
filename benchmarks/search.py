"""Measures the search's recall of rare classes, and its speed, beside plain cosine similarity.

python -m tools.fit_search_hyperparameters collections.npz --left-out runs/search-left-out
python benchmarks/search.py recall collections.npz --left-out runs/search-left-out --domains domains.npz
python benchmarks/search.py speed collections.npz
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import scipy.stats
from common import time_call
from results import save_table
from simulation import read_collections, read_domains
from sklearn.neighbors import NearestNeighbors

from kshot_jax.array_ops import l2_normalize
from kshot_jax.collection.search import load_search_hyperparameters, search_rows
from kshot_jax.report.tables import Number, Table

TOP_COUNT = 20
RARE_CLASS_COUNT = 3
MAX_EXAMPLES_PER_CLASS = 12
QUERY_KINDS = ("Name", "One photo", "Name and photo")
ROW_COUNTS = (2_000, 20_000, 200_000)


def rank_by_cosine(features, text_vector, example_rows):
    """Rank by cosine similarity. A text's and a photo's similarities differ in scale, so each is standardized."""
    rows = l2_normalize(features)
    queries = [*rows[example_rows], *([] if text_vector is None else [text_vector])]
    return np.argsort(-sum(scipy.stats.zscore(rows @ query) for query in queries), kind="stable")


def measure_class_recall(collection, label, rank, example_count):
    """Return the recall for each of QUERY_KINDS. An example photo is not counted, nor does it take a rank."""
    members = np.flatnonzero(collection.y == label)
    vector = collection.class_vectors[label]

    def measure_query(text_vector, example_rows):
        rows = rank(collection.x, text_vector, example_rows)
        top_rows = rows[~np.isin(rows, example_rows)][:TOP_COUNT]
        return np.isin(top_rows, members).sum() / min(TOP_COUNT, len(members) - len(example_rows))

    examples = np.random.default_rng(0).permutation(members)[:example_count]
    with_examples = [np.mean([measure_query(text, [row]) for row in examples]) for text in (None, vector)]
    return [measure_query(vector, []), *with_examples]


def measure_recalls(collection, hyperparameters, ranks, example_count):
    """Return percentages `[classes, kinds, 2]`, for cosine and the search, of the classes at these `ranks` by size."""

    def rank_by_search(*query):
        return search_rows(*query, hyperparameters=hyperparameters).rows

    labels = np.argsort(np.bincount(collection.y), kind="stable")[ranks]
    methods = (rank_by_cosine, rank_by_search)
    recalls = [[measure_class_recall(collection, label, rank, example_count) for rank in methods] for label in labels]
    return 100 * np.swapaxes(recalls, 1, 2)


def compute_mean(values, format_spec=".1f"):
    return Number(values.mean(), format_spec, scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values))


def save_recall_tables(arguments):
    collections = read_collections(arguments.collections)
    folds = {name: load_search_hyperparameters(arguments.left_out / f"{name}.json") for name in collections}
    rarest = slice(RARE_CLASS_COUNT)
    rare = {
        name: measure_recalls(collection, folds[name], rarest, MAX_EXAMPLES_PER_CLASS)
        for name, collection in collections.items()
    }
    protocol = (
        f"Recall is the percentage of a class's photos among the top {TOP_COUNT}, or of the top {TOP_COUNT} for a "
        "larger class. An example photo is drawn from the class and is not counted."
    )
    columns = ["Collection", *(f"{kind}: {method}" for kind in QUERY_KINDS for method in ("cosine", "search"))]
    rows = [[name, *map(Number, values.mean(axis=0).ravel())] for name, values in rare.items()]
    caption = (
        f"{protocol} Each collection is scored with hyperparameters that were fitted without it; the ranking's form "
        "and the fit's starting values were chosen on all six."
    )
    title = "Search: recall of each collection's three rarest classes"
    save_table("search", "collections", Table(title, caption, columns, rows))

    others = slice(RARE_CLASS_COUNT, None)
    groups = {
        "Collections, three rarest classes": rare.values(),
        "Collections, other classes": [measure_recalls(collections[name], folds[name], others, 2) for name in folds],
    }
    if arguments.domains:
        domains = read_domains(arguments.domains).values()
        groups["Domains, three rarest classes"] = [measure_recalls(domain, None, rarest, 4) for domain in domains]
    rows = []
    for name, group in groups.items():
        recalls = np.concatenate(list(group))
        for kind, (cosine, search) in zip(QUERY_KINDS, recalls.transpose(1, 2, 0), strict=True):
            means = compute_mean(cosine), compute_mean(search), compute_mean(search - cosine, "+.1f")
            rows.append([f"{name} ({len(recalls)})", kind, *means])
    caption = (
        f"{protocol} The intervals are 95% t intervals over classes, and the difference is paired. The domains are cut "
        "to long tails, and had no part in the design or the fit."
    )
    columns = ["Classes", "Query", "Cosine", "Search", "Difference"]
    save_table("search", "recall", Table("Search: mean recall", caption, columns, rows))


def find_nearest_rows(features, query):
    return NearestNeighbors(metric="cosine").fit(features).kneighbors(query[None], TOP_COUNT)


def save_speed_table(arguments):
    collections = list(read_collections(arguments.collections).values())
    source = np.concatenate([collection.x for collection in collections])
    vector = collections[0].class_vectors[0].astype(np.float32)
    rng = np.random.default_rng(0)
    rows = []
    for row_count in ROW_COUNTS:
        features = source[rng.integers(len(source), size=row_count)]
        features *= 1 + 0.01 * rng.standard_normal((row_count, 1), np.float32)
        baseline, text, photo = (
            time_call(functools.partial(*call), repeats=5)[0]
            for call in (
                (find_nearest_rows, features, vector),
                (search_rows, features, vector),
                (search_rows, features, None, [0]),
            )
        )
        rows.append([f"{row_count:,}", *(Number(1000 * seconds, ".0f") for seconds in (baseline, text, photo))])
    caption = (
        f"One query on resampled rows of {source.shape[1]:,} features, with no index built beforehand; the best of 5 "
        "runs. The baseline is scikit-learn's `NearestNeighbors` with the cosine metric. Embedding is not included."
    )
    columns = ["Rows", "scikit-learn (ms)", "Search by text (ms)", "Search by photo (ms)"]
    save_table("search", "speed", Table("Search: time to rank a collection", caption, columns, rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for name, run in (("speed", save_speed_table), ("recall", save_recall_tables)):
        command = commands.add_parser(name)
        command.add_argument("collections", type=Path, help="a file from `benchmarks/labelling.py embed`")
        command.set_defaults(run=run)
    command.add_argument("--left-out", type=Path, required=True, help="the fitting command's directory of folds")
    command.add_argument("--domains", type=Path, help="a file from `benchmarks/domains.py embed`")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
