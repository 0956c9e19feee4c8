"""The cascade beside exact embedding, on long-tailed collections.

    python benchmarks/cascade.py accuracy collections.npz                 photos embedded, accuracy and calibration
    python benchmarks/cascade.py labels collections.npz                   labels needed when the cascade picks them
    python benchmarks/cascade.py speed collections.npz collections/NAME   `kshot sort`, beside --exact and ONNX Runtime

`benchmarks/labelling.py embed` writes collections.npz. The first two jobs read exact features from it on request.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from common import time_call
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
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import kshot_jax as ks
from kshot_jax.collection.cascade import find_exact_rows, impute_features, run_cascade
from kshot_jax.collection.hyperparameters import load_collection_hyperparameters
from kshot_jax.io.paths import get_cache_directory
from kshot_jax.photos.sort_plan import DEFAULT_CONFIDENCE
from kshot_jax.report.tables import Number, Table
from kshot_jax.runtime import configure_process

COSTLY_WIDTH = 768
FIRST_SEED = 2  # The method was developed on the subsamples of seeds 0 and 1.
LABEL_COUNT = 60
RATE_SAMPLE_SIZE = 16
MEASURES = {
    "Accuracy": ".1%",
    "Mean recall of the classes": ".1%",
    "Error of the accuracy estimate": ".1%",
    "Lower bound holds": ".0%",
    "Accepted by sort": ".0%",
    "Wrong among the accepted": ".1%",
    "AUROC of unknown": ".2f",
}


def fit_cascade(collection, labels, names, features):
    """Run the cascade. `features` holds what is embedded so far, and is updated."""

    def fit_rows(values, rows):
        subset = {index: labels[row] for index, row in enumerate(rows.tolist()) if row in labels}
        return ks.fit_collection(values, subset, names)

    features[list(labels)] = collection.x[list(labels)]
    return run_cascade(features, features[:0], lambda rows: collection.x[rows], fit_rows)[0]


def remove_costly_block(collection):
    return np.where(np.arange(collection.x.shape[1]) < COSTLY_WIDTH, np.float32("nan"), collection.x)


def pick_labels(collection, count):
    runs = simulate_labelling(collection, load_collection_hyperparameters())
    return next(labels for labels, _ in runs if len(labels) == count)


def list_tasks(collection, seed):
    """Return the labels and the known classes of each setting, by title."""
    rng = np.random.default_rng(seed)
    class_count = len(set(collection.y))
    picked = pick_labels(collection, LABEL_COUNT)
    first_picked = dict(list(picked.items())[:20])
    return {
        "Names only": (sorted(set(collection.y)), {}),
        "2 labels per class": collection.draw_examples(class_count, 2, rng),
        "2 labels, half the classes": collection.draw_examples(class_count // 2, 2, rng),
        "20 suggested labels": (set(first_picked.values()), first_picked),
        f"{LABEL_COUNT} suggested labels": (set(picked.values()), picked),
    }


def score_posterior(posterior, y):
    """Return `MEASURES`. Those that do not apply are NaN."""
    is_unlabelled = posterior.label_indices < 0
    is_correct = mark_correct(posterior, y)
    is_accepted = is_unlabelled & (posterior.confidence >= DEFAULT_CONFIDENCE)
    is_unknown = ~np.isin(y, posterior.classes)
    estimate, lower, _ = posterior.estimate_accuracy()
    return (
        is_correct.mean(),
        balanced_accuracy_score(y, posterior.classes[posterior.predicted_indices]),
        abs(estimate - is_correct[is_unlabelled].mean()),
        lower <= is_correct[is_unlabelled].mean(),
        is_accepted.sum() / is_unlabelled.sum(),
        1 - is_correct[is_accepted].mean() if is_accepted.any() else np.nan,
        roc_auc_score(is_unknown, posterior.unknown_probability) if is_unknown.any() else np.nan,
    )


def compare_with_exact(collection, classes, labels):
    """Return the fraction of the unlabelled rows that the cascade embeds, and the scores of exact and cascade."""
    names = collection.get_names(classes)
    features = remove_costly_block(collection)
    posteriors = ks.fit_collection(collection.x, labels, names), fit_cascade(collection, labels, names, features)
    fraction = np.delete(find_exact_rows(features), list(labels)).mean()
    return fraction, [score_posterior(posterior, collection.y) for posterior in posteriors]


def summarize_mean(values, format_spec):
    values = np.ravel(values)
    return Number(values.mean(), format_spec, stats.sem(values) * stats.t.ppf(0.975, len(values) - 1))


def merge_collections(collections):
    offsets = np.cumsum([0, *(len(collection.class_vectors) for collection in collections)])
    x, _, vectors = map(np.concatenate, zip(*collections, strict=True))
    return Collection(
        x, np.concatenate([c.y + offset for c, offset in zip(collections, offsets, strict=False)]), vectors
    )


def measure_accuracy(collections, seeds):
    results = {}
    for collection in collections.values():
        for seed in seeds:
            sample = collection.subsample(seed)
            for title, task in list_tasks(sample, seed).items():
                results.setdefault(title, []).append(compare_with_exact(sample, *task))
    cost_rows = []
    score_rows = []
    for title, runs in results.items():
        fractions, scores = map(np.array, zip(*runs, strict=True))
        means = [*fractions.reshape(len(collections), -1).mean(axis=1), fractions.mean()]
        difference = summarize_mean(100 * (scores[:, 1, 0] - scores[:, 0, 0]), "+.1f")
        cost_rows.append([title, *(Number(mean, ".0%") for mean in means), difference])
        for method, values in zip(("exact", "cascade"), np.ma.masked_invalid(scores).mean(axis=0), strict=True):
            cells = zip(values.tolist(), MEASURES.values(), strict=True)
            score_rows.append([f"{title}, {method}", *(None if v is None else Number(v, spec) for v, spec in cells)])
    merged = merge_collections(collections.values())
    labels = pick_labels(merged, LABEL_TOTALS[-1])
    fraction, (exact, cascade) = compare_with_exact(merged, set(labels.values()), labels)
    title = f"All {len(merged.y):,} photos as one collection, {len(labels)} suggested labels"
    difference = Number(100 * (cascade[0] - exact[0]), "+.1f")
    cost_rows.append([title, *[None] * len(collections), Number(fraction, ".0%"), difference])
    protocol = (
        f"Each collection has {len(seeds)} random subsamples of 90%. The cascade was developed on other subsamples of "
        "the same collections."
    )
    caption = (
        "The fraction of the unlabelled photos that the cascade embeds with SigLIP 2, and its accuracy minus that of "
        f"exact embedding, with a 95% interval. {protocol}"
    )
    columns = ["Known", *collections, "All", "Accuracy difference (points)"]
    save_table("cascade", "embedded", Table("Photos that the cascade embeds exactly", caption, columns, cost_rows))
    caption = f"Means over the same runs. The lower bound is that of the 90% interval for the accuracy. {protocol}"
    table = Table("Calibration under the cascade", caption, ["Known", *MEASURES], score_rows)
    save_table("cascade", "calibration", table)


def simulate_cascade_labelling(collection):
    """Yield the posterior after each batch, and the fraction embedded. Exact features stay cached between batches."""
    features = remove_costly_block(collection)
    posterior = ks.fit_collection(impute_features(features, features[:0]))
    labels = {}
    for total in LABEL_TOTALS:
        labels |= {row: collection.y[row] for row in posterior.suggest_rows(total - len(labels)).tolist()}
        posterior = fit_cascade(collection, labels, collection.get_names(set(labels.values())), features)
        yield posterior, find_exact_rows(features).mean()


def count_labels(steps, y):
    """Return the labels until 95% of the rows are correct, and the fraction embedded by then."""
    accuracies = []
    for posterior, fraction in steps:  # noqa: B007
        accuracies.append(mark_correct(posterior, y).mean())
        if accuracies[-1] >= 0.95:
            break
    return interpolate_label_count(accuracies, 0.95), fraction


def measure_labels(collections, seeds):
    def simulate_exact_labelling(sample):
        return ((posterior, 1) for _, posterior in simulate_labelling(sample, load_collection_hyperparameters()))

    samples = [[collection.subsample(seed) for seed in seeds] for collection in collections.values()]
    rows = []
    for title, simulate in {"Exact": simulate_exact_labelling, "Cascade": simulate_cascade_labelling}.items():
        runs = [[count_labels(simulate(sample), sample.y) for sample in group] for group in samples]
        counts, fractions = np.mean(runs, axis=1).T
        cells = (Number(count, ".0f") for count in (*counts, stats.gmean(counts)))
        rows.append([title, *cells, Number(fractions.mean(), ".0%")])
    caption = (
        "The labels until 95% of a collection is correct, when `suggest` picks each batch and the true labels stand in "
        f"for the person. Means of {len(seeds)} random subsamples. Exact features stay cached between batches."
    )
    columns = ["Features", *collections, "Geometric mean", "Embedded with SigLIP 2 by then"]
    save_table("cascade", "labels", Table("Labels needed under the cascade", caption, columns, rows))


def write_model(collection, paths, labels, model_path):
    """Fit a model from the stored features, and leave its photos in the cache, as `kshot fit` would."""
    from kshot_jax.backbones.embedding import embed_files
    from kshot_jax.backbones.registry import DEFAULT_BACKBONE, load_backbone
    from kshot_jax.io.formats.models import ClassName, Example, PhotoModel
    from kshot_jax.photos.backbone_identity import get_backbone_identity

    backbone = load_backbone(DEFAULT_BACKBONE)
    examples = {}
    for row, label in labels.items():
        for member, block in zip(backbone.members, np.hsplit(collection.x[[row]], [COSTLY_WIDTH]), strict=True):
            [key] = embed_files([paths[row]], member._replace(features=lambda _, block=block: block)).hashes
        examples[Example(f"{label:02}", key, paths[row].name)] = [collection.x[row]] * len(backbone.views)
    names = tuple(ClassName(f"{label:02}", collection.class_vectors[label]) for label in sorted(set(labels.values())))
    ordered = tuple(sorted(examples))
    features = np.array([examples[example] for example in ordered])
    ks.save_model(PhotoModel(get_backbone_identity(backbone), ordered, features, names=names), model_path)
    return backbone


def time_sort(collection, directory, labels, *options):
    """Return the seconds and the messages of `kshot sort`, and the backbone."""
    paths = sorted(directory.glob("*/*.jpg"))
    kept_caches = {name: get_cache_directory(name) for name in ("weights", "compiled")}
    with tempfile.TemporaryDirectory() as root, mock.patch.dict(os.environ, KSHOT_CACHE_DIR=root):
        for name, target in kept_caches.items():
            get_cache_directory(name).symlink_to(target)
        backbone = write_model(collection, paths, labels, Path(root, "model.kshot"))
        command = [sys.executable, "-m", "kshot_jax.cli", "sort", f"{root}/model.kshot", directory, "--link"]
        command += ["-o", f"{root}/sorted", *options]
        seconds, result = time_call(lambda: subprocess.run(command, capture_output=True, check=True, text=True))
    return seconds, result.stderr, backbone


def measure_speed(collections, directory, times_exact):
    from photos import embed_with_baseline, load_onnx_network

    configure_process()
    collection = collections[directory.name]
    labels = pick_labels(collection, LABEL_COUNT)
    count = len(collection.y) - len(labels)
    seconds, messages, backbone = time_sort(collection, directory, labels)
    print(messages)
    skipped_count = int(match[1].replace(",", "")) if (match := re.search(r"Embedded ([\d,]+)", messages)) else 0
    paths = sorted(directory.glob("*/*.jpg"))
    sample = paths[:: len(paths) // RATE_SAMPLE_SIZE][:RATE_SAMPLE_SIZE]
    network = load_onnx_network(backbone.members[0], 4)
    jobs = (
        lambda batch: ks.embed(map(Path.read_bytes, batch), backbone),
        lambda batch: embed_with_baseline(network, 4, batch),
    )
    derived = []
    for job, warm_up_count in zip(jobs, (8, 4), strict=True):
        job(sample[:warm_up_count])
        derived.append(count * time_call(lambda job=job: job(sample))[0] / len(sample))
    exact_seconds = time_sort(collection, directory, labels, "--exact")[0] if times_exact else None
    cells = [directory.name, count, count - skipped_count, Number(seconds, ".0f")]
    cells += [exact_seconds and Number(exact_seconds, ".0f"), *(Number(value, ".0f") for value in derived)]
    cells += [Number(value / seconds, ".1f") for value in (exact_seconds or derived[0], derived[1])]
    caption = (
        f"`kshot sort` with a model of {LABEL_COUNT} suggested labels, as a whole process. Only the labelled photos "
        "are in the embedding cache; the weights and the compiled programs are cached. The cascade is timed, and so is "
        f"--exact where it is given. A derived time is the time per photo on {RATE_SAMPLE_SIZE} photos times the "
        "number of unlabelled photos, without start-up. ONNX Runtime runs SigLIP 2 alone and stops at the features. "
        "Each figure is from one run, so it includes any drift in the machine's speed."
    )
    columns = ["Collection", "Unlabelled photos", "Embedded with SigLIP 2", "Cascade (s)", "--exact (s)"]
    columns += ["Exact, derived (s)", "ONNX Runtime, derived (s)", "Speed-up over exact", "Speed-up over ONNX Runtime"]
    command = "python benchmarks/cascade.py speed collections.npz collections/NAME [--time-exact]"
    table = Table("The cascade's end-to-end time", caption, columns, [cells])
    save_table("cascade", "speed", table, command=command, merge_rows=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["accuracy", "labels", "speed"])
    parser.add_argument("source", type=Path)
    parser.add_argument("directory", type=Path, nargs="?", help="for `speed`: one collection's photos")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--time-exact", action="store_true", help="for `speed`: also run the command with --exact")
    arguments = parser.parse_args()
    collections = read_collections(arguments.source)
    if arguments.job == "speed":
        measure_speed(collections, arguments.directory, arguments.time_exact)
    else:
        measure = measure_accuracy if arguments.job == "accuracy" else measure_labels
        measure(collections, range(FIRST_SEED, FIRST_SEED + arguments.seeds))


if __name__ == "__main__":
    main()
