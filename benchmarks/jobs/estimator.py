"""`KShotClassifier` beside `LogisticRegression()`.

Each time is that of one fit and its predictions, for a task of ways x shots. The baseline runs on its faster number of
threads.
"""

import functools

import numpy as np
from common import draw_episode_arrays, time_call
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import kshot_jax as ks
from jobs.measure import build_prior, measure_job, print_result

# Ways, shots, queries per class and task count.
SHAPES = ((5, 5, 15, 100), (10, 60, 10, 10), (100, 10, 10, 2), (100, 21, 10, 1), (100, 200, 10, 1), (1000, 20, 2, 1))


def compute_accuracy(model, tasks):
    predictions = ((model.fit(x[0], y[0]).predict_proba(queries[0]), labels) for x, y, queries, labels in tasks)
    return np.mean([np.mean(probabilities.argmax(axis=1) == labels) for probabilities, labels in predictions])


def time_baseline(tasks, thread_count, repeats):
    with threadpool_limits(thread_count):
        return *time_call(functools.partial(compute_accuracy, LogisticRegression(), tasks), repeats), thread_count


def draw_mixed_task(data, ways, shots, query_count):
    """Draw a task larger than the data: a class is a pair of real classes, and an example the sum of two real ones."""
    rng = np.random.default_rng(0)
    groups = [data.x[data.y == label] for label in range(len(data.class_names))]
    pairs = rng.permutation(np.transpose(np.triu_indices(len(groups), 1)))[:ways]

    def draw_examples(count, rows):
        return np.concatenate([sum(rng.choice(groups[label][rows], count) for label in pair) for pair in pairs])[None]

    support = draw_examples(shots, slice(10, None))
    queries = draw_examples(query_count, slice(10))
    return support, np.arange(ways).repeat(shots)[None], queries, np.arange(ways).repeat(query_count)


def run(base, new):
    rows = np.random.default_rng(0).permutation(len(base.y))[:6400]
    learned = measure_job(lambda: ks.learn_prior(base.x[rows], base.y[rows]), 0)
    print_result(f"`learn_prior`, {len(rows):,} examples", "", None, learned, "")
    x = np.concatenate([base.x, new.x])
    y = np.concatenate([base.y, new.y + len(base.class_names)])
    combined = type(base)(x, y, np.zeros(len(y), bool), base.class_names + new.class_names, "")
    jobs = {f"Fit and predict, {w:,} x {k}": ([(w, k, q)] * count, count) for w, k, q, count in SHAPES}
    jobs["200 tasks of differing shapes"] = np.random.default_rng(2).integers((2, 1, 1), (21, 11, 21), (200, 3)), 1
    less_accurate = []
    for name, (shapes, unit_count) in jobs.items():
        ways, shots, query_count = np.max(shapes, axis=0)
        is_real = ways <= len(combined.class_names) and shots + query_count <= np.bincount(combined.y).min()
        data = new if ways <= 20 else combined
        tasks = [
            draw_episode_arrays(data, w, k, 1, q, seed) if is_real else draw_mixed_task(combined, w, k, q)
            for seed, (w, k, q) in enumerate(shapes)
        ]
        is_large = ways * shots > 5000
        repeats = 1 if is_large else 2
        seconds, baseline_accuracy, thread_count = min(time_baseline(tasks, count, repeats) for count in (1, 2))
        priors = {"no prior": None}
        if is_real:
            priors["learned prior"] = learned.result
        if not is_large:
            priors["isotropic"] = build_prior(base)
        for label, prior in priors.items():
            measurement = measure_job(functools.partial(compute_accuracy, ks.KShotClassifier(prior), tasks), repeats)
            agreement = f"accuracy {measurement.result:.1%}; baseline {baseline_accuracy:.1%}"
            baseline = f"`LogisticRegression()` ({thread_count})"
            print_result(f"{name}, {label}", baseline, seconds / unit_count, measurement.per(unit_count), agreement)
            if label != "isotropic" and measurement.result <= baseline_accuracy - 0.01:
                less_accurate.append(f"{name}, {label}")
    assert not less_accurate, f"A point or more less accurate than the baseline: {less_accurate}"
