"""Measures the validity and the power of audits over repeated samples: `python -m benchmarks.audits FEATURES.npz`.

FEATURES.npz holds `NAME/x`, `NAME/y` and `NAME/class_vectors` for each collection. For each seed, 90% of the rows form
the collection and get 50 suggested labels; the other 10% stand for later photos from the same source.
"""

import argparse
import functools
from collections import defaultdict
from pathlib import Path

import numpy as np

import kshot_jax as ks
from benchmarks.results import save_table
from benchmarks.simulation import LABEL_TOTALS, Collection, read_collections
from kshot_jax.api import predict_open_set
from kshot_jax.collection.audit import compute_hypergeometric_lower_bound
from kshot_jax.collection.graph import build_graph
from kshot_jax.photos.audit import calibrate_threshold
from kshot_jax.report.tables import Number, Table

SETTINGS = ("All classes known", "Half the classes unknown", "Shuffled names")
ERROR_RATES = (0.02, 0.05, 0.1)
LABEL_COUNT = 50
SAMPLE_SIZE = 100
RARE_FRACTION = 0.03


def label_collection(collection: Collection, setting: str, seed: int):
    """Return the posterior, labels and names after 50 suggested rows. Rows of unknown classes are skipped."""
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(collection.class_vectors))
    known = shuffled[: len(shuffled) // 2] if setting == SETTINGS[1] else shuffled
    vectors = collection.class_vectors[shuffled] if setting == SETTINGS[2] else collection.class_vectors
    graph = build_graph(collection.x)
    posterior = ks.fit_collection(graph, {})
    labels = {}
    skipped = []
    for total in LABEL_TOTALS[: LABEL_TOTALS.index(LABEL_COUNT) + 1]:
        rows = posterior.suggest_rows(total - len(labels) - len(skipped), skipped).tolist()
        labels |= {row: collection.y[row].item() for row in rows if collection.y[row] in known}
        skipped += [row for row in rows if row not in labels]
        # With half the classes unknown, the others are named from the start, so that there is always a prediction.
        named = known.tolist() if setting == SETTINGS[1] else set(labels.values())
        names = {label: vectors[label] for label in sorted(named)}
        posterior = ks.fit_collection(graph, labels, names)
    return posterior, labels, names


def predict_per_photo(collection: Collection, labels, names, queries):
    """Return the class, probability and unknown flag that `kshot predict` would give each of `queries`."""
    classes = np.array(list(names))
    y = np.searchsorted(classes, list(labels.values()))
    fitted = ks.fit_posterior(None, collection.x[list(labels)], y, len(classes), np.stack(list(names.values())))
    log_probs, _, is_unknown = predict_open_set(fitted, queries)
    return classes[log_probs.argmax(axis=1)], np.exp(log_probs.max(axis=1)), is_unknown


@functools.cache
def compute_exact_width(count: int, population_size: int) -> int:
    """Return the width of the exact hypergeometric interval for a class that has `count` rows in the sample."""
    bounds = (compute_hypergeometric_lower_bound(k, SAMPLE_SIZE, population_size) for k in (count, SAMPLE_SIZE - count))
    return population_size - sum(bounds)


def measure_audits(source: Collection, setting: str, seed: int, audit_count: int, results) -> None:
    """Append the outcomes of `audit_count` audits of one labelled collection to the lists in `results`."""
    order = np.random.default_rng(seed).permutation(len(source.y))
    collection = source.subsample(seed)
    y = collection.y
    posterior, labels, names = label_collection(collection, setting, seed)
    is_wrong = posterior.classes[posterior.predicted_indices] != y
    is_unlabelled = posterior.label_indices < 0
    per_photo = predict_per_photo(collection, labels, names, source.x[order])
    later_labels, later_probabilities, later_is_unknown = (values[len(y) :] for values in per_photo)
    is_later_wrong = later_labels != source.y[order[len(y) :]]
    for audit_seed in range(seed * audit_count, (seed + 1) * audit_count):
        audit = ks.plan_audit(posterior, SAMPLE_SIZE, audit_seed)
        answers = {row: y[row] for row in audit.rows}
        for rate in ERROR_RATES:
            report = ks.score_audit(audit, answers, rate)
            results["wrong", rate].append(is_wrong[report.accepted].sum() / max(report.accepted.sum(), 1))
            results["accepted", rate].append(report.accepted.sum() / audit.is_unchecked.sum())
            try:
                threshold = calibrate_threshold(report, *(values[: len(y)] for values in per_photo)).min_probability
            except ks.InputError:
                threshold = np.inf
            is_accepted = (later_probabilities >= threshold) & ~later_is_unknown
            results["later wrong", rate].append(is_later_wrong[is_accepted].sum() / max(is_accepted.sum(), 1))
            results["later accepted", rate].append(is_accepted.mean())
        results["accuracy"].append(report.accuracy.lower <= np.mean(~is_wrong[is_unlabelled]) <= report.accuracy.upper)
        for label, interval in report.class_counts.items():
            is_covered = interval.lower <= np.sum(y == label) <= interval.upper
            results["counts"].append(is_covered)
            if np.mean(y == label) < RARE_FRACTION:
                results["rare counts"].append(is_covered)
            results["width"].append(interval.upper - interval.lower)
            results["exact width"].append(compute_exact_width(np.sum(y[audit.rows] == label), is_unlabelled.sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path)
    parser.add_argument("--seeds", type=int, default=4, help="labelling runs for each collection")
    parser.add_argument("--audits", type=int, default=20, help="samples for each labelling run")
    arguments = parser.parse_args()
    columns = []
    for setting in SETTINGS:
        results = defaultdict(list)
        for source in read_collections(arguments.features).values():
            for seed in range(arguments.seeds):
                measure_audits(source, setting, seed, arguments.audits, results)
        columns.append({key: np.mean(values) for key, values in results.items()})
        for key in ("wrong", "later wrong"):
            collection_means = np.reshape(results[key, 0.05], (-1, arguments.seeds * arguments.audits)).mean(axis=1)
            columns[-1][f"worst {key}"] = collection_means.max()
    keys = {}
    for subject, prefix in (("Collection", ""), ("Later photos", "later ")):
        for rate in ERROR_RATES:
            keys[f"{subject}: accepted at {rate:.0%}"] = (f"{prefix}accepted", rate)
            keys[f"{subject}: wrong among those accepted at {rate:.0%}"] = (f"{prefix}wrong", rate)
        keys[f"{subject}: wrong at 5% in the worst collection"] = f"worst {prefix}wrong"
    keys |= {f"Coverage of the 95% intervals: {key}": key for key in ("accuracy", "counts", "rare counts")}
    rows = [[title, *(Number(column[key], ".1%") for column in columns)] for title, key in keys.items()]
    widths = (Number(column["width"] / column["exact width"], ".1%") for column in columns)
    rows.append(["Width of the count intervals, relative to exact ones", *widths])
    caption = (
        f"Each long-tailed photo collection gets {LABEL_COUNT} suggested labels, and is audited with {SAMPLE_SIZE} "
        f"checks: {arguments.audits} samples for each of {arguments.seeds} seeds. Rare classes have under "
        f"{RARE_FRACTION:.0%} of the photos. The later photos are a held-out tenth, so their figures for one "
        "collection are noisy. The exact intervals are hypergeometric, from the sample alone."
    )
    save_table("audits", "audits", Table("Audits", caption, ["Measure", *SETTINGS], rows))


if __name__ == "__main__":
    main()
