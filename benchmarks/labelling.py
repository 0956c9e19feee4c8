"""`fit_collection` on long-tailed collections, with the true labels standing in for the person.

    python benchmarks/labelling.py embed collections/ -o collections.npz    reads <collection>/<class>/*.jpg
    python benchmarks/labelling.py labels collections.npz [--plot FILE]     labels needed, beside the baselines
    python benchmarks/labelling.py unknown collections.npz                  classes that nobody has named
    python benchmarks/labelling.py noise collections.npz                    one wrong label in ten
    python benchmarks/labelling.py speed collections.npz                    20,000 and 200,000 rows

`--left-out DIR` scores each collection with the hyperparameters that were fitted without it. `--embeddings` replaces
the file's collections by long-tailed subsets of an embeddings file.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
from common import time_call
from matplotlib.figure import Figure
from results import save_table
from scipy import stats
from simulation import (
    LABEL_TOTALS,
    Collection,
    interpolate_label_count,
    mark_correct,
    read_collections,
    simulate_labelling,
)
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

import kshot_jax as ks
from kshot_jax.collection.graph import build_graph
from kshot_jax.collection.hyperparameters import PACKAGED_PATH, load_collection_hyperparameters
from kshot_jax.io.archive import save_arrays
from kshot_jax.io.formats.models import ClassName, Example, PhotoModel
from kshot_jax.photos.sorting import DEFAULT_CONFIDENCE
from kshot_jax.report.figures import style_axes
from kshot_jax.report.tables import Number, Table

REPORTED_TOTALS = (5, 10, 20, 50, 100, 200)
DRAWS_PER_SEED = 5


def embed_collections(directory, output):
    arrays = {}
    for root in sorted(path for path in directory.iterdir() if path.is_dir()):
        files = sorted(root.glob("*/*.jpg"))
        names, y = np.unique([file.parent.name for file in files], return_inverse=True)
        parts = {"x": ks.embed(files), "y": y, "class_names": names, "class_vectors": ks.embed_names(names.tolist())}
        arrays |= {f"{root.name}/{key}": value for key, value in parts.items()}
    save_arrays(output, arrays)


def read_embeddings(path):
    """Return three long-tailed collections of 12 random classes each."""
    with np.load(path) as arrays:
        parts = [part for part in ("train", "test") if f"{part}_x" in arrays]
        x, y = (np.concatenate([arrays[f"{part}_{key}"] for part in parts]) for key in "xy")
        whole = Collection(x.astype(np.float32), y.astype(int), arrays.get("class_vectors"))
    return {f"subset {seed}": whole.make_long_tailed(12, 5, seed) for seed in range(3)}


def list_samples(arguments):
    """Return each collection's hyperparameters and subsamples, by name."""
    collections = (read_embeddings if arguments.embeddings else read_collections)(arguments.source)
    return {
        name: (
            load_collection_hyperparameters(
                arguments.left_out / f"{name}.json" if arguments.left_out else PACKAGED_PATH
            ),
            [collection.subsample(seed) for seed in range(arguments.seeds)],
        )
        for name, collection in collections.items()
    }


def save_result(arguments, key, title, caption, columns, rows):
    """Store a table. With `--embeddings`, its key and its title name the file."""
    if arguments.embeddings:
        key = f"{key}-{arguments.source.stem}"
        title = f"{title}: {arguments.source.stem}"
    save_table("labelling", key, Table(title, caption, columns, rows))


def describe_protocol(arguments):
    data = (
        "The collections are three long-tailed subsets of 12 classes, of data that was used neither for fitting nor "
        "for design."
        if arguments.embeddings
        else "The long-tailed photo collections are embedded with the default backbone."
    )
    left_out = (
        " Each collection is scored with hyperparameters that were fitted without it; the model's structure and the "
        "fit's starting values were chosen with all of them in view."
    )
    return (
        f"{data} For each of {arguments.seeds} seeds, a random 90% of the rows is kept, and the true labels stand in "
        f"for the person.{left_out if arguments.left_out else ''}"
    )


def compute_geometric_mean(counts):
    """Return the geometric mean of the row means of `counts[collections, seeds]`, with a 95% interval over seeds."""
    means = counts.mean(axis=1)
    error = np.sqrt(np.sum(stats.sem(counts, axis=1) ** 2 / means**2)) / len(means)
    return Number(stats.gmean(means), ".0f", stats.gmean(means) * error * stats.t.ppf(0.975, counts.size - len(means)))


def list_collection_means(counts):
    return [Number(count, ".0f") for count in counts.mean(axis=1)]


def count_labels(curves, goal):
    return np.array([[interpolate_label_count(curve, goal) for curve in seeds] for seeds in curves])


def plot_errors(path, names, curves):
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    panels = figure.subplots(2, -(-len(names) // 2), sharex=True, sharey=True).ravel()
    for index, (name, panel) in enumerate(zip(names, panels, strict=False)):
        style_axes(panel)
        panel.axhline(5, color="gray", linewidth=0.8, linestyle=":")
        for method, accuracies in curves.items():
            errors = 100 - 100 * np.mean(accuracies[index], axis=0)
            panel.plot(LABEL_TOTALS[: len(errors)], errors, label=method, linewidth=2.5 if method == "kshot" else 1)
        panel.set(title=name, xscale="log", ylim=(0, 50))
        panel.set_xticks(REPORTED_TOTALS, map(str, REPORTED_TOTALS))
    figure.supylabel("Wrong labels in the collection (%)")
    for panel in panels[len(panels) // 2 :]:
        panel.set_xlabel("Labels given")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)


def measure_labels(arguments):
    import labelling_baselines as baselines

    samples = list_samples(arguments)
    intervals = {total: [] for total in LABEL_TOTALS}

    def simulate_ours(collection, hyperparameters):
        for labels, posterior in simulate_labelling(collection, hyperparameters):
            is_correct = mark_correct(posterior, collection.y)
            interval = posterior.estimate_accuracy()
            accuracy = is_correct[posterior.label_indices < 0].mean()
            intervals[len(labels)].append((*interval, accuracy))
            yield is_correct.mean(), len(posterior.classes), abs(interval.estimate - accuracy)

    def simulate_probcover(collection, _):
        return baselines.simulate_baseline(collection, baselines.make_probcover(len(set(collection.y))))

    def wrap_baseline(select, use_names=False):
        return lambda collection, _: baselines.simulate_baseline(collection, select, use_names)

    methods = {
        "kshot": simulate_ours,
        "Margin sampling": wrap_baseline(baselines.select_by_margin),
        "Margin sampling with names": wrap_baseline(baselines.select_by_margin, use_names=True),
        "UHerding": wrap_baseline(baselines.select_by_uherding),
        "ProbCover": simulate_probcover,
        "Random": wrap_baseline(baselines.select_randomly),
    }
    curves = {}
    rows = []
    for title in arguments.methods or methods:
        runs = [[np.array(list(methods[title](s, h))) for s in seeds] for h, seeds in samples.values()]
        curves[title] = [[run[:, 0] for run in seeds] for seeds in runs]
        met = [
            run[LABEL_TOTALS.index(50), 1] / len(set(sample.y))
            for seed_runs, (_, seeds) in zip(runs, samples.values(), strict=True)
            for run, sample in zip(seed_runs, seeds, strict=True)
        ]
        counts = [count_labels(curves[title], goal) for goal in (0.95, 0.99)]
        error = np.mean([run[LABEL_TOTALS.index(50), 2] for seeds in runs for run in seeds])
        totals = map(compute_geometric_mean, counts)
        rows.append(
            [title, *list_collection_means(counts[0]), *totals, Number(np.mean(met), ".0%"), Number(100 * error)]
        )
    caption = (
        f"{describe_protocol(arguments)} A class and its name become known with its first label. The table gives the "
        "labels needed until 95% of the collection is correct, labelled rows included, with 95% intervals over the "
        "seeds. The baselines use logistic regression (C = 30) on centered unit vectors, and their estimate of the "
        "accuracy is their mean confidence. Margin sampling selects its first 20 rows by MaxHerding. MaxHerding and "
        "ProbCover are scikit-activeml's, and UHerding is our own version."
    )
    totals = ["Geometric mean", "The same to 99%", "Classes met by 50 labels", "Estimate's error at 50 labels (points)"]
    save_result(arguments, "labels", "Labels needed", caption, ["Method", *samples, *totals], rows)

    rows = []
    for total in (total for total in REPORTED_TOTALS if intervals[total]):
        estimate, lower, upper, accuracy = np.transpose(intervals[total])
        columns = (accuracy, abs(estimate - accuracy), upper - lower, lower <= accuracy, upper >= accuracy)
        rows.append([total, *(Number(100 * np.mean(column)) for column in columns)])
    columns = ["Labels", "Accuracy (%)", "Mean error of the estimate (points)", "Width (points)"]
    columns += ["Lower bound holds (%)", "Upper bound holds (%)"]
    caption = "These are means over the runs of the previous table, for the unlabelled rows and the 90% interval."
    if rows:
        save_result(arguments, "interval", "The accuracy interval", caption, columns, rows)
    if arguments.plot:
        plot_errors(arguments.plot, list(samples), curves)


def score_examples(collection, posterior):
    """Return the measures of `measure_unknown` for one posterior. Those that do not apply are NaN."""
    is_unlabelled = posterior.label_indices < 0
    is_correct = mark_correct(posterior, collection.y)[is_unlabelled]
    is_unknown = ~np.isin(collection.y, posterior.classes)[is_unlabelled]
    is_accepted = posterior.confidence[is_unlabelled] >= DEFAULT_CONFIDENCE
    estimate, lower, upper = posterior.estimate_accuracy()
    groups = [collection.y[group] for group in posterior.group_unknown_rows()[:3]]
    return (
        is_correct.mean(),
        estimate,
        upper - lower,
        lower <= is_correct.mean(),
        is_accepted.mean(),
        is_correct[is_accepted].mean() if is_accepted.any() else np.nan,
        roc_auc_score(is_unknown, posterior.unknown_probability[is_unlabelled]) if is_unknown.any() else np.nan,
        sum(np.bincount(y).max() for y in groups) / sum(map(len, groups)) if groups and is_unknown.any() else np.nan,
    )


def measure_unknown(arguments):
    settings = {"Names, all": (0, 1), "Names, half": (0, 2), "2 labels, all": (2, 1), "2 labels, half": (2, 2)}
    scores = {title: [] for title in settings}
    for hyperparameters, seeds in list_samples(arguments).values():
        for seed, collection in enumerate(seeds):
            rng = np.random.default_rng([1, seed])
            graph = ks.fit_collection(collection.x, hyperparameters=hyperparameters).graph
            for title, (shots, divisor) in list(settings.items()) * DRAWS_PER_SEED:
                classes, labels = collection.draw_examples(len(set(collection.y)) // divisor, shots, rng)
                posterior = ks.fit_collection(
                    graph, labels, collection.get_names(classes), hyperparameters=hyperparameters
                )
                if len(posterior.classes):
                    scores[title].append(score_examples(collection, posterior))
    columns = ("Accuracy", "Estimate", "Width", "Lower bound holds", "Accepted", "Precision", "AUROC", "Group purity")
    rows = []
    for title in (title for title in settings if scores[title]):
        means = np.ma.masked_invalid(scores[title]).mean(axis=0)
        rows.append([title, *(None if value is np.ma.masked else Number(100 * value) for value in means)])
    caption = (
        f"{describe_protocol(arguments)} All classes or a random half are known, by their names alone or with two "
        f"labels each. A prediction is accepted at a probability of {DEFAULT_CONFIDENCE}. The AUROC is that of "
        "`unknown_probability`, and purity is the fraction of the three largest unknown groups that is of each "
        "group's main class. All figures are percentages."
    )
    save_result(arguments, "unknown", "Unknown classes", caption, ["Known classes", *columns], rows)


def find_wrong_labels(collection, labels):
    """Return the rows whose labels `check_model` lists."""
    examples = tuple(Example(f"{label:04}", f"{row:064}", str(row)) for row, label in labels.items())
    names = tuple(
        ClassName(f"{label:04}", vector) for label, vector in collection.get_names(sorted(set(labels.values()))).items()
    )
    model = PhotoModel({"name": "benchmark"}, examples, collection.x[list(labels), None], names=names)
    return [int(suspect.example.name) for suspect in ks.check_model(model).suspects]


def measure_noise(arguments):
    samples = list_samples(arguments)
    titles = ("No wrong labels", "Wrong labels count as errors", "Wrong labels are corrected at the end")
    curves = {title: [[] for _ in samples] for title in titles}
    checks = []
    for index, (hyperparameters, seeds) in enumerate(samples.values()):
        for seed, collection in enumerate(seeds):
            rng = np.random.default_rng([2, seed])
            classes, indices = np.unique(collection.y, return_inverse=True)
            shifts = rng.integers(1, len(classes), len(indices)) * (rng.random(len(indices)) < 0.1)
            answers = classes[(indices + shifts) % len(classes)]
            clean = simulate_labelling(collection, hyperparameters)
            curves[titles[0]][index].append([mark_correct(posterior, collection.y).mean() for _, posterior in clean])
            accuracies = []
            for labels, posterior in simulate_labelling(collection, hyperparameters, answers):
                is_correct = mark_correct(posterior, collection.y)
                accuracies.append((is_correct.mean(), np.mean(is_correct | (posterior.label_indices >= 0))))
                if len(labels) == 100:
                    listed = find_wrong_labels(collection, labels)
                    checks.append(
                        (np.count_nonzero(shifts[listed]), np.count_nonzero(shifts[list(labels)]), len(listed))
                    )
            for title, curve in zip(titles[1:], np.transpose(accuracies), strict=True):
                curves[title][index].append(curve)
    rows = []
    for title in titles:
        counts = count_labels(curves[title], 0.95)
        rows.append([title, *list_collection_means(counts), compute_geometric_mean(counts)])
    detected, wrong, listed = np.sum(checks, axis=0)
    caption = (
        f"{describe_protocol(arguments)} One label in ten is replaced at random, and the table gives the labels needed "
        f"for 95%. At 100 labels, `kshot check` lists {detected / wrong:.0%} of the wrong ones, and "
        f"{detected / listed:.0%} of what it lists is wrong."
    )
    save_result(arguments, "noise", "Wrong labels", caption, ["Setting", *samples, "Geometric mean"], rows)


def make_large_collection(collections, row_count):
    """Mix random pairs of rows of one class, over the classes of all collections."""
    groups = [(c.x[c.y == label], c.class_vectors[label]) for c in collections.values() for label in np.unique(c.y)]
    rng = np.random.default_rng(0)
    y = rng.permutation(np.arange(row_count) % len(groups))
    x = np.empty((row_count, groups[0][0].shape[1]), np.float32)
    for label, (rows, _) in enumerate(groups):
        first, second = rows[rng.integers(len(rows), size=(2, np.sum(y == label)))]
        x[y == label] = first + rng.random((len(first), 1), np.float32) * (second - first)
    return Collection(x, y, np.array([vector for _, vector in groups]))


def time_baseline_update(x, y):
    """Return the time to refit a logistic regression and predict every row, on its faster number of threads."""
    times = []
    for thread_count in (1, 2):
        with threadpool_limits(thread_count):
            model = LogisticRegression(alpha=1 / 30, max_iter=500)
            times.append(time_call(lambda model=model: model.fit(x[: len(y)], y).predict_proba(x), 2)[0])
    return min(times)


def update_posterior(graph, y, names):
    posterior = ks.fit_collection(graph, dict(enumerate(y)), names)
    posterior.estimate_accuracy()
    return posterior


def measure_speed(arguments):
    collections = read_collections(arguments.source)
    rows = []
    for row_count, label_counts in ((20_000, (100, 1000)), (200_000, (100,))):
        collection = make_large_collection(collections, row_count)
        graph_seconds, graph = time_call(functools.partial(build_graph, collection.x))
        for count in label_counts:
            y = collection.y[:count]
            unnamed_seconds, _ = time_call(functools.partial(update_posterior, graph, y, {}), 3)
            names = collection.get_names(np.unique(y))
            seconds, posterior = time_call(functools.partial(update_posterior, graph, y, names), 3)
            baseline_seconds = time_baseline_update(collection.x, y)
            times = (graph_seconds, seconds, unnamed_seconds, baseline_seconds, time_call(posterior.suggest_rows, 3)[0])
            cells = [Number(value, ".2f") for value in times]
            rows.append([f"{row_count:,}", count, *cells, Number(baseline_seconds / seconds)])
    columns = ["Rows", "Labels", "Graph, once (s)", "Update (s)", "Update without names (s)", "Baseline (s)"]
    columns += ["20 suggestions (s)", "Speedup of the update"]
    caption = (
        f"The rows mix pairs of real photos' {collection.x.shape[1]:,} features, in {len(collection.class_vectors)} "
        "classes. An update is `fit_collection` on the previous graph, with `estimate_accuracy`. The baseline refits "
        "scikit-learn's logistic regression, which uses no names, and predicts every row, on its faster number of "
        "threads."
    )
    save_result(arguments, "speed", "Updating a collection's posterior", caption, columns, rows)


if __name__ == "__main__":
    jobs = {"labels": measure_labels, "unknown": measure_unknown, "noise": measure_noise, "speed": measure_speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["embed", *jobs])
    parser.add_argument("source", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("collections.npz"))
    parser.add_argument("--left-out", type=Path)
    parser.add_argument("--embeddings", action="store_true")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--methods", nargs="+", help="the rows of the job `labels` to run")
    parser.add_argument("--plot", type=Path)
    parsed = parser.parse_args()
    if parsed.job == "embed":
        embed_collections(parsed.source, parsed.output)
    else:
        jobs[parsed.job](parsed)
