"""What the handling of large collections costs in accuracy, and how long a million rows take.

python benchmarks/large_collections.py accuracy cifar100-cnn128.npz    real features, with the limits lowered
python benchmarks/large_collections.py speed million.npy               a file from synthetic_collection.py
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from results import save_table
from simulation import Collection, mark_correct

import kshot_jax as ks
from kshot_jax.collection import matrices, suggestion
from kshot_jax.collection.graph import build_graph
from kshot_jax.data.embeddings import load_embeddings
from kshot_jax.evaluation.metrics import compute_half_width
from kshot_jax.report.tables import Number, Table

SMALLEST_CLASS_SIZE = 20
RARE_CLASS_SIZE = 60
BATCH_SIZE = 100
BATCH_COUNT = 4
SPEED_LABEL_COUNT = 600


def score_posterior(posterior, y):
    """Return the unlabelled rows' accuracy, that of the rare classes' rows, and the number of rare classes labelled."""
    is_rare = np.bincount(y) < RARE_CLASS_SIZE
    is_unlabelled = posterior.label_indices < 0
    is_correct = mark_correct(posterior, y)
    accuracies = (is_correct[is_unlabelled].mean(), is_correct[is_unlabelled & is_rare[y]].mean())
    return *(100 * accuracy for accuracy in accuracies), is_rare[posterior.classes].sum()


def label_by_suggestions(collection, graph, candidate_count, seed):
    """Return the posterior of all rows after batches of suggestions, each from `candidate_count` random rows."""
    labels = {}
    for _ in range(BATCH_COUNT):
        if candidate_count < len(collection.y):
            with mock.patch.object(suggestion, "MAX_CANDIDATE_COUNT", candidate_count):
                rows, posterior = suggestion.fit_candidate_rows(collection.x, labels, seed=seed)
        else:
            rows, posterior = np.arange(len(collection.y)), ks.fit_collection(graph, labels, seed=seed)
        labels |= {row: collection.y[row] for row in rows[posterior.suggest_rows(BATCH_SIZE)].tolist()}
    return ks.fit_collection(graph, labels)


def measure_accuracy(arguments):
    data = load_embeddings(arguments.source)
    class_count = len(data.class_names)
    scores = {}
    for seed in range(arguments.seeds):
        collection = Collection(data.x, data.y, None).make_long_tailed(class_count, SMALLEST_CLASS_SIZE, seed)
        row_count = len(collection.y)
        graph = build_graph(collection.x)
        with mock.patch.object(matrices, "MAX_DENSE_ROW_COUNT", 0):
            compact_graph = build_graph(collection.x)
        pairs = {}
        for shots in (1, 5):
            _, labels = collection.draw_examples(class_count, shots, np.random.default_rng(seed))
            pairs[f"Compact graph, {shots} per class"] = [ks.fit_collection(g, labels) for g in (graph, compact_graph)]
        pairs[f"{BATCH_SIZE * BATCH_COUNT} suggestions from a fifth of the rows"] = [
            label_by_suggestions(collection, graph, count, seed) for count in (row_count, row_count // 5)
        ]
        for title, posteriors in pairs.items():
            scores.setdefault(title, []).append([score_posterior(posterior, collection.y) for posterior in posteriors])
    rows = []
    for title, values in scores.items():
        cells = []
        for full, reduced in np.transpose(values):
            cells += [Number(full.mean()), Number(np.mean(reduced - full), "+.1f", compute_half_width(reduced - full))]
        rows.append([title, *cells])
    columns = ["Setting", "Accuracy (%)", "Change", "On rare classes (%)", "Change", "Rare classes labelled", "Change"]
    caption = (
        f"Each of {arguments.seeds} seeds draws a long tail of {row_count:,} rows in {class_count} classes from "
        f"{arguments.source.stem}. Rare classes have under {RARE_CLASS_SIZE} rows. Each figure is that of the "
        "full-precision graph on all rows. Each change, with its 95% interval, comes from lowering one limit: to get "
        "the 8-bit embedding and the smaller cells of a collection above 100,000 rows, or to suggest from a fifth of "
        "the rows, as at a million."
    )
    save_table("large-collections", "accuracy", Table("Approximations for large collections", caption, columns, rows))


def run_speed_job(path, job):
    """Run one job from the file, and return its seconds and this process's peak resident gigabytes."""
    started = time.perf_counter()
    x = np.load(path, mmap_mode="r")
    y = np.load(path.with_stem(f"{path.stem}-labels"))
    labels = dict(enumerate(y[:SPEED_LABEL_COUNT])) if "labels" in job else {}
    names = dict(enumerate(np.load(path.with_stem(f"{path.stem}-names")))) if "names" in job else {}
    if job.startswith("Suggestions"):
        suggestion.fit_candidate_rows(x, labels, names)[1].suggest_rows(20)
    else:
        posterior = ks.fit_collection(x, labels, names)
        posterior.suggest_rows(20)
        if job.startswith("Fit, counts"):
            posterior.sample_class_counts()
            audit = ks.plan_audit(posterior)
            _ = ks.score_audit(audit, {row: y[row] for row in audit.rows}).class_counts
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure_speed(arguments):
    rows = []
    jobs = ("Suggestions, with labels and names", "Fit", "Fit, counts and audit, with labels and names")
    for job in jobs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            seconds, gigabytes = executor.submit(run_speed_job, arguments.source, job).result()
        rows.append([job, Number(seconds), Number(gigabytes, ".2f")])
    x = np.load(arguments.source, mmap_mode="r")
    class_count = len(np.load(arguments.source.with_stem(f"{arguments.source.stem}-names")))
    caption = (
        f"The collection is a memory map of {len(x):,} synthetic rows of {x.shape[1]:,} {x.dtype} features, in "
        f"{class_count} long-tailed classes, with {SPEED_LABEL_COUNT} labels. Suggestions are those of `ks.suggest`. A "
        "fit is `fit_collection` on every row, with `suggest_rows`. Times exclude the imports, and the peak resident "
        f"memory includes the file's {x.nbytes / 1e9:.1f} GB."
    )
    save_table("large-collections", "speed", Table("A million rows in Python", caption, ["Job", "Seconds", "GB"], rows))


if __name__ == "__main__":
    commands = {"accuracy": measure_accuracy, "speed": measure_speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=commands)
    parser.add_argument("source", type=Path)
    parser.add_argument("--seeds", type=int, default=6)
    parsed = parser.parse_args()
    commands[parsed.job](parsed)
