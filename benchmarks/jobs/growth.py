"""Each job at its usual size and at ten or more times that size. Memory includes the outputs, not the inputs."""

import functools

import numpy as np
from common import draw_episode_arrays

import kshot_jax as ks
from jobs.measure import build_prior, measure_job, print_result
from kshot_jax.softmax.retraining.multiset import draw_sets


def fit_and_predict(prior, x, y, queries):
    return ks.KShotClassifier(prior).fit(x, y).predict_proba(queries)


def run_job(title, function, *arguments, repeats=0):
    """Measure `function(*arguments)`, print its row, and return its result."""
    measurement = measure_job(functools.partial(function, *arguments), repeats)
    print_result(title, "", None, measurement, "")
    return measurement.result


def run(base, new):
    rng = np.random.default_rng(2)
    isotropic_prior = build_prior(base)
    for set_count, repeats in ((1000, 1), (10_000, 0)):
        sets = draw_sets(rng, np.arange(len(base.class_names)), set_count, 5)
        run_job(f"{set_count:,} sets of 5", ks.retrain_sets, base.x, base.y, sets, isotropic_prior, repeats=repeats)
    episodes = draw_episode_arrays(new, 5, 5, 1000, 5)[:3]
    for episode_count in (10_000, 100_000):
        arrays = [np.resize(array, (episode_count, *array.shape[1:])) for array in episodes]
        run_job(f"MAP, {episode_count:,} episodes", ks.predict_episodes, *arrays, isotropic_prior, repeats=1)
    learned_prior = ks.learn_prior(base.x[::6], base.y[::6])
    for query_count in (100_000, 1_000_000):
        queries = np.resize(new.x, (query_count, new.x.shape[1]))
        for label, prior in (("learned prior", learned_prior), ("no prior", None)):
            title = f"{query_count:,} queries, {label}"
            run_job(title, fit_and_predict, prior, episodes[0][0], episodes[1][0], queries)
    del arrays, queries
    # The packaged features have too few classes, so these are Gaussian, with a power-law spectrum like real features.
    y = np.repeat(np.arange(1300), 10)
    spectrum = np.arange(1, 2049) ** -0.4
    x = np.float32((rng.normal(size=(1300, 2048))[y] + 2 * rng.normal(size=(len(y), 2048))) * spectrum)
    learned_prior = run_job("`learn_prior`, 3,000 x 2,048", ks.learn_prior, x[10_000:], y[10_000:])
    for class_count in (100, 1000):
        for label, prior in (("learned prior", learned_prior), ("isotropic", isotropic_prior), ("no prior", None)):
            title = f"{class_count:,} classes of 10 x 2,048, {label}"
            run_job(title, fit_and_predict, prior, x[: 10 * class_count], y[: 10 * class_count], x[:1000])
