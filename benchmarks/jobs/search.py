"""Hyperparameter search.

One split of Table 4.1. Each baseline runs the best setting, and its time is multiplied by the number of settings.
"""

import functools

import numpy as np
from common import time_call
from scipy import stats
from sklearn.mixture import GaussianMixture

import kshot_jax as ks
from jobs.measure import build_prior, measure_job, print_result
from kshot_jax.priors.family import Rows
from kshot_jax.priors.selection import compute_held_out_log_prob, find_family
from kshot_jax.softmax.retraining.multiset import draw_sets


def run(base, new):
    sets = draw_sets(np.random.default_rng(2), np.arange(len(base.class_names)), 1000, 5)
    rows = ks.retrain_sets(base.x, base.y, sets, build_prior(base)).reshape(sets.size, -1)
    is_held_out = sets.ravel() < 10
    train = Rows(rows[~is_held_out, :-1].astype(float))
    held_out = rows[is_held_out, :-1]

    def score_mixture(covariance_type, ridge):
        model = GaussianMixture(
            10, covariance_type=covariance_type, reg_covar=ridge * train.variance, tol=1e-2, random_state=0
        )
        return model.fit(train.weights).score(held_out)

    def score_student(**candidate):
        prior = find_family("student_t").fit(train, **candidate)
        root = np.asarray(prior.root, float)
        return stats.multivariate_t(prior.mean, root @ root.T, float(prior.df)).logpdf(held_out).mean()

    for name, baseline, score_candidate in (
        ("gmm10_full", "`GaussianMixture` (2)", functools.partial(score_mixture, "full")),
        ("gmm10_diag", "`GaussianMixture` (2)", functools.partial(score_mixture, "diag")),
        ("student_t", "SciPy (2)", score_student),
    ):
        family = find_family(name)
        job = functools.partial(compute_held_out_log_prob, family, Rows(rows[~is_held_out]), Rows(rows[is_held_out]))
        measurement = measure_job(job, repeats=3)
        scores = measurement.result
        seconds, baseline_score = time_call(functools.partial(score_candidate, **family.candidates[scores.argmax()]))
        title = f"Search, {family.title}, {len(scores)} settings"
        agreement = f"score {scores.max():.1f}; baseline {baseline_score:.1f}"
        print_result(title, baseline, seconds * len(scores), measurement, agreement)
        assert scores.max() > baseline_score - 2  # EM finds different local optima.
