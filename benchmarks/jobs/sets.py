"""Multi-set retraining.

The features are the packaged CIFAR-100 ones. The scikit-learn loop fits a sample of the sets with its fastest settings
that reach a relative error of 0.001, and its time is scaled up.
"""

import functools

import numpy as np
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import kshot_jax as ks
from jobs.measure import (
    TOLERANCE,
    build_prior,
    build_scikit_learn_settings,
    measure_job,
    print_result,
    time_fastest_scikit_learn,
)
from kshot_jax.softmax.heads import append_ones
from kshot_jax.softmax.retraining.multiset import draw_sets


def compare_retraining(base, set_count, set_size, baseline_set_count, repeats, thread_counts):
    sets = np.sort(draw_sets(np.random.default_rng(2), np.arange(len(base.class_names)), set_count, set_size))
    measurement = measure_job(functools.partial(ks.retrain_sets, base.x, base.y, sets, build_prior(base)), repeats)

    def fit_with_scikit_learn(dtype, settings, thread_count):
        layers = []
        with threadpool_limits(thread_count):
            for classes in sets[:baseline_set_count]:
                mask = np.isin(base.y, classes)
                model = LogisticRegression(**settings).fit(append_ones(base.x[mask].astype(dtype)), base.y[mask])
                layers.append(model.coef_)
        return np.stack(layers)

    expected = fit_with_scikit_learn(float, build_scikit_learn_settings(base), 1)

    def compute_error(layers):
        return np.linalg.norm(layers[:baseline_set_count] - expected) / np.linalg.norm(expected)

    seconds, baseline_error, baseline = time_fastest_scikit_learn(
        base, fit_with_scikit_learn, compute_error, thread_counts
    )
    error = compute_error(measurement.result)
    seconds *= set_count / baseline_set_count
    agreement = f"error {error:.0e}; baseline {baseline_error:.0e}"
    print_result(f"{set_count:,} sets of {set_size}", baseline, seconds, measurement, agreement)
    assert error <= TOLERANCE


def run(base, new):
    compare_retraining(base, set_count=1000, set_size=5, baseline_set_count=20, repeats=2, thread_counts=(1,))
    compare_retraining(base, set_count=100, set_size=40, baseline_set_count=1, repeats=1, thread_counts=(1, 2))
