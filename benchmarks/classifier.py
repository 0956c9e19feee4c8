"""Accuracy and calibration of the default model on real domains.

    python -m benchmarks.classifier [JOB ...] --left-out DIRECTORY

The input flags are those of tools.fit_hyperparameters, which also writes DIRECTORY: each domain is scored with
hyperparameters that were fitted without it. The jobs are shots, names, sets, pool, many, tables and draws.
"""

import argparse
import functools
import warnings
from pathlib import Path

import numpy as np
from scipy.special import entr
from sklearn.linear_model import LogisticRegression

import kshot_jax as ks
from benchmarks.results import save_table
from kshot_jax.discriminant.hyperparameters import load_hyperparameters
from kshot_jax.discriminant.prediction_sets import predict_sets
from kshot_jax.discriminant.predictive_samples import compute_mutual_information
from kshot_jax.report.tables import Number, Table
from tools.hyperparameter_fit import datasets
from tools.hyperparameter_fit.episodes import get_other_domains
from tools.hyperparameter_fit.post_hoc import resample_supports

SHOTS = {"1": 1, "5": 5, "Mixed": (1, 2, 5, 8)}
SCORE_COLUMNS = ("Accuracy (%)", "NLL", "Calibration gap")
SUPPORT_COUNT = 24
# From each class's random rank to the fraction of its unused examples that are in the pool.
POOLS = {
    "Balanced": lambda ranks: np.ones(len(ranks)),
    "Skewed 10 to 1": lambda ranks: np.geomspace(1, 0.1, len(ranks))[ranks],
    "Three classes only": lambda ranks: ranks < 3,
    "Other domains only": lambda ranks: np.zeros(len(ranks)),
}


def get_hyperparameters(features):
    if arguments.left_out is None:
        return load_hyperparameters()
    return load_hyperparameters(arguments.left_out / f"{features.domain}.json")


def fit_rows(features, rows, **evidence):
    x, y = features.x[rows], features.y[rows]
    return ks.fit_posterior(None, x, y, features.class_count, hyperparameters=get_hyperparameters(features), **evidence)


def predict_default(features, rows, rng, **evidence):
    return ks.predict_log_probs(fit_rows(features, rows, **evidence), features.query_x)


def predict_with_names(features, rows, rng):
    return predict_default(features, rows, rng, class_vectors=features.class_vectors)


def predict_with_shuffled_names(features, rows, rng):
    return predict_default(features, rows, rng, class_vectors=rng.permutation(features.class_vectors))


def predict_with_pool(features, rows, rng, get_rates):
    """The pool comes from the examples that the support does not use, so it holds no query."""
    unused = np.setdiff1d(np.arange(len(features.y)), rows)
    rates = get_rates(rng.permutation(features.class_count))
    pool = features.x[unused[rng.random(len(unused)) < rates[features.y[unused]]], 0]
    if not len(pool):
        pool = rng.choice(np.concatenate(get_other_domains(features, feature_sets)), len(unused), replace=False)
    return predict_default(features, rows, rng, unlabelled=pool)


def predict_baseline(features, rows, rng):
    with np.errstate(divide="ignore"), warnings.catch_warnings(action="ignore"):
        model = LogisticRegression().fit(features.x[rows, 0], features.y[rows])
        return np.maximum(model.predict_log_proba(features.query_x), -20)


def draw_supports(features, shots, count):
    """Yield the same supports' rows for every method."""
    rng = np.random.default_rng(1)
    for _ in range(count):
        counts = rng.permutation(np.resize(shots, features.class_count))
        yield np.concatenate([rng.permutation(group)[:n] for group, n in zip(features.groups, counts, strict=True)])


def score_method(predict, features, shots, support_count=SUPPORT_COUNT):
    """Return `[supports, 3]`: accuracy and confidence in percent, and log loss."""
    rng = np.random.default_rng(2)
    labels = features.query_y
    scores = []
    for rows in draw_supports(features, shots, support_count):
        log_probs = predict(features, rows, rng)
        accuracy = 100 * np.mean(log_probs.argmax(axis=1) == labels)
        confidence = 100 * np.exp(log_probs.max(axis=1)).mean()
        scores.append([accuracy, confidence, -log_probs[np.arange(len(labels)), labels].mean()])
    return np.array(scores)


def score_domains(predict, group, shots):
    return np.array([score_method(predict, s, shots, SUPPORT_COUNT // (2 if s.kind == "large" else 1)) for s in group])


def summarize_scores(scores):
    accuracy, confidence, nll = scores.mean(axis=1).T
    return Number(accuracy.mean()), Number(nll.mean(), ".3f"), Number(np.abs(accuracy - confidence).mean())


def compute_difference(scores, baseline_scores):
    """Return the paired difference in accuracy, with a 95% interval over the supports."""
    differences = (scores - baseline_scores)[..., 0]
    half_width = 1.96 * np.sqrt(differences.var(axis=1, ddof=1).mean() / differences.size)
    return Number(differences.mean(), "+.1f", half_width)


def group_by_backbone(*kinds):
    groups = {}
    for features in feature_sets:
        if features.kind in kinds:
            groups.setdefault(features.backbone, []).append(features)
    return groups


def run_shots():
    rows = []
    for backbone, group in group_by_backbone("photos").items():
        for title, shots in SHOTS.items():
            scores = score_domains(predict_default, group, shots)
            difference = compute_difference(scores, score_domains(predict_baseline, group, shots))
            rows.append([backbone, title, *summarize_scores(scores), difference])
    caption = (
        f'Each domain is one task with all its classes, scored on {SUPPORT_COUNT} support sets. "Mixed" gives the '
        "classes 1, 2, 5 and 8 examples. Logistic regression has scikit-learn's default penalty, which is too strong "
        "for the default backbone's unit-norm features."
    )
    columns = ["Features", "Shots", *SCORE_COLUMNS, "Accuracy minus logistic regression's"]
    return Table("Embeddings without names", caption, columns, rows)


def run_names():
    rows = []
    for backbone, group in group_by_backbone("photos", "large").items():
        for shots in (1, 5) if group[0].class_vectors is not None else ():
            methods = (predict_with_names, predict_with_shuffled_names, predict_default)
            named, shuffled, unnamed = (score_domains(method, group, shots) for method in methods)
            differences = compute_difference(named, unnamed), compute_difference(shuffled, unnamed)
            rows.append([backbone, shots, *summarize_scores(named), *differences])
    columns = ["Features", "Shots", *SCORE_COLUMNS, "Gain from names", "From shuffled names"]
    return Table(
        "Correct and shuffled names", "Gains are in points of accuracy over a fit without names.", columns, rows
    )


def run_sets():
    rows = []
    for shots, has_names in ((0, True), (1, True), (1, False), (5, True)):
        results = []
        for features in group_by_backbone("photos")["default"]:
            vectors = features.class_vectors if has_names else None
            supports = draw_supports(features, shots, SUPPORT_COUNT if shots else 1)
            posteriors = [fit_rows(features, support, class_vectors=vectors) for support in supports]
            predictions = (predict_sets(posterior, features.query_x, 0.9) for posterior in posteriors)
            sets = np.concatenate([prediction.is_candidate for prediction in predictions])
            coverage = sets[np.arange(len(sets)), np.tile(features.query_y, len(posteriors))].mean()
            results.append([100 * coverage, sets.sum(axis=1).mean()])
        coverages, sizes = np.transpose(results)
        cells = map(Number, (coverages.mean(), coverages.min(), sizes.mean()))
        rows.append([shots, "Yes" if has_names else "No", *cells])
    caption = (
        "These are the `candidates` at a requested coverage of 90%. Their rule has no fitted number, but was chosen "
        "with these domains in view."
    )
    return Table(
        "Prediction sets", caption, ["Shots", "Names", "Coverage (%)", "In the worst domain", "Mean size"], rows
    )


def run_pool():
    group = group_by_backbone("photos")["default"]
    supervised = score_domains(predict_default, group, 1)
    rows = []
    for title, get_rates in POOLS.items():
        scores = score_domains(functools.partial(predict_with_pool, get_rates=get_rates), group, 1)
        rows.append([title, *summarize_scores(scores), compute_difference(scores, supervised)])
    caption = (
        "The tasks are the domains at 1 shot, without names. A balanced pool has the training photos that the support "
        "set does not use, and no pool holds a query."
    )
    return Table("Unlabelled examples", caption, ["Pool", *SCORE_COLUMNS, "Gain from the pool"], rows)


def run_many():
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(1000), 14)
    x = 0.42 * rng.normal(size=(1000, 384))[y] + rng.normal(size=(len(y), 384))
    pixels = datasets.load_omniglot(arguments.omniglot, "images_*", slice(1000))
    rows = [
        [features.backbone, *summarize_scores(score_method(predict_default, features, 10, 1)[None])]
        for features in (pixels, datasets.split_feature_set("omniglot", "synthetic", "large", x, y))
    ]
    caption = "One task at 10 shots, on Omniglot's pixels, which are poor features, and on Gaussian classes."
    return Table("1,000 classes", caption, ["Features", *SCORE_COLUMNS], rows)


def run_tables():
    rows = []
    for features in (features for features in feature_sets if features.kind == "table"):
        all_shots = [shots for shots in (1, 2, 5, 25, 100) if shots <= min(map(len, features.groups))]
        # A small table's scores depend strongly on which rows are the queries.
        splits = [datasets.split_feature_set(*features[:3], *features.merge_splits(), seed) for seed in range(4)]
        differences = []
        for shots in all_shots:
            options = (shots, max(75 // shots, 4))
            paired = [
                score_method(predict_default, s, *options) - score_method(predict_baseline, s, *options) for s in splits
            ]
            differences.append(np.mean(paired, axis=(0, 1)))
        accuracy, _, nll = np.transpose(differences)
        worst_accuracy = Number(accuracy.min(), "+.1f"), all_shots[accuracy.argmin()]
        worst_nll = Number(nll.max(), "+.2f"), all_shots[nll.argmax()]
        rows.append([features.domain, Number(accuracy.mean(), "+.1f"), *worst_accuracy, *worst_nll])
    caption = (
        "Each figure is the default model's minus that of `LogisticRegression()`, over 1 to 100 shots. With one or two "
        "rows per class, the model cannot tell whether a column in large units is the informative one."
    )
    columns = ["Data set", "Mean accuracy (points)", "Worst accuracy", "At shots", "Worst NLL", "At shots"]
    return Table("Tabular data", caption, columns, rows)


def run_draws():
    rng = np.random.default_rng(5)
    rows = []
    for shots in (1, 5, 15):
        results = []
        for features in feature_sets:
            if features.kind not in ("photos", "large") or 2 * shots > min(map(len, features.groups)):
                continue
            columns = []
            for _ in range(8 if features.kind == "large" else 2):
                posterior, queries, variation = resample_supports(
                    rng, features, 5, shots, get_hyperparameters(features)
                )
                estimate = posterior.summarize_draws(compute_mutual_information, queries, 200, 0, joint=False)
                columns.append([variation, estimate, entr(np.exp(posterior.predict_log_probs(queries))).sum(axis=1)])
            values = np.concatenate(columns, axis=1)
            results.append([*values[:2].mean(axis=1), *np.corrcoef(values)[0, 1:]])
        variation, estimate, correlation, entropy_correlation = np.transpose(results)
        worst = max(estimate / variation, key=lambda ratio: abs(np.log(ratio)))
        cells = estimate.mean() / variation.mean(), worst, correlation.mean(), entropy_correlation.mean()
        rows.append([shots, *(Number(value, ".2f") for value in cells)])
    caption = "`predict_epistemic` is compared with the variation of the predictions between redrawn support sets."
    columns = ["Shots", "Ratio to the variation", "In the worst domain", "Correlation", "The entropy's correlation"]
    return Table("Epistemic uncertainty", caption, columns, rows)


if __name__ == "__main__":
    runners = (run_shots, run_names, run_sets, run_pool, run_many, run_tables, run_draws)
    jobs = {runner.__name__.removeprefix("run_"): runner for runner in runners}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    datasets.add_dataset_arguments(parser)
    parser.add_argument("--left-out", type=Path, metavar="DIRECTORY", help="default: the packaged hyperparameters")
    parser.add_argument("jobs", nargs="*", default=list(jobs), metavar="JOB")
    arguments = parser.parse_args()
    feature_sets = datasets.load_feature_sets(arguments)
    for job in arguments.jobs:
        table = jobs[job]()
        origin = (
            "fitted without the scored data set" if arguments.left_out else "the packaged ones, fitted on this data too"
        )
        save_table("classifier", job, table._replace(caption=f"{table.caption} The hyperparameters are {origin}."))
