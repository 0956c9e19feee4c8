"""The other public functions.

Each is timed beside a scikit-learn or SciPy baseline, on its faster number of threads, if there is one. A task's size
is given as ways x shots.
"""

import tempfile
from pathlib import Path

import jax
import numpy as np
from common import draw_episode_arrays, time_call
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.ensemble import BaggingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss
from sklearn.semi_supervised import SelfTrainingClassifier
from threadpoolctl import threadpool_limits

import kshot_jax as ks
from jobs.measure import build_prior, measure_job, print_result
from kshot_jax.softmax.retraining.multiset import draw_sets

DRAW_COUNT = 20


def compare_job(title, job, baseline_name="", baseline=None, compute_accuracy=None, repeats=2):
    """Time `job`, and `baseline` on its faster number of threads."""
    measurement = measure_job(job, repeats)
    baseline_times = []
    agreement = ""
    for thread_count in (1, 2) if baseline else ():
        with threadpool_limits(thread_count):
            seconds, result = time_call(baseline, repeats)
        baseline_times.append(seconds)
        if compute_accuracy:
            agreement = f"accuracy {compute_accuracy(measurement.result):.1%}; baseline {compute_accuracy(result):.1%}"
    print_result(title, baseline_name, min(baseline_times, default=None), measurement, agreement)


def time_classifier(data, ways, shots, query_count):
    (x,), (y,), (queries,), labels = draw_episode_arrays(data, ways, shots, 1, query_count // ways, seed=7)
    size = f"{ways} x {shots}, {len(queries):,} queries"
    model = ks.KShotClassifier().fit(x, y)

    def compute_accuracy(predictions):
        return np.mean(predictions == labels)

    def run_self_training():
        padded_labels = np.append(y, np.full(len(queries), -1))
        return SelfTrainingClassifier(LogisticRegression()).fit(np.vstack([x, queries]), padded_labels).predict(queries)

    def run_bagging():
        members = BaggingClassifier(LogisticRegression(), DRAW_COUNT, random_state=0).fit(x, y).estimators_
        return [member.predict_proba(queries) for member in members]

    def run_with_pool():
        return ks.KShotClassifier().fit(x, y, unlabelled=queries).predict(queries)

    compare_job(
        f"With unlabelled examples, {size}",
        run_with_pool,
        "`SelfTrainingClassifier`",
        run_self_training,
        compute_accuracy,
    )
    for method in ("sample_proba", "predict_epistemic"):

        def fit_and_draw(method=method):
            return getattr(ks.KShotClassifier().fit(x, y), method)(queries, DRAW_COUNT)

        compare_job(f"Fit and `{method}`, {DRAW_COUNT} draws, {size}", fit_and_draw, "`BaggingClassifier`", run_bagging)
    compare_job(f"`predict_epistemic`, 500 draws, {size}", lambda: model.predict_epistemic(queries))
    compare_job(
        f"`suggest`, 30 picks, {size}",
        lambda: ks.suggest(queries, 30),
        "`KMeans`",
        lambda: KMeans(30, n_init=1, random_state=0).fit_transform(queries).argmin(axis=0),
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "m.kshot")
        compare_job(f"`save_model` and `load_model`, {size}", lambda: (ks.save_model(model, path), ks.load_model(path)))
    compare_job(f"`partial_fit` of one more, {size}", lambda: model.partial_fit(queries[:1], labels[:1]))


def time_research_api(base, new):
    sets = draw_sets(np.random.default_rng(7), np.arange(len(base.class_names)), 600, 5)
    rows = ks.retrain_sets(base.x, base.y, sets, build_prior(base))
    for family in ("student_t", "gmm10_full"):
        compare_job(
            f"`fit_prior`, {family}, 3,000 rows", lambda family=family: ks.fit_prior(rows, family, classes=sets)
        )
    prior = ks.fit_prior(rows[..., :-1], "student_t", bias=False)
    baseline = stats.multivariate_t(prior.mean, np.float64(prior.root) @ prior.root.T, float(prior.df))
    compare_job(
        "`sample`, 100,000 rows",
        lambda: np.asarray(prior.sample(jax.random.key(0), 100_000)),
        "SciPy",
        lambda: baseline.rvs(100_000),
    )
    compare_job("`sample_episodes`, 10,000", lambda: ks.sample_episodes(new.y, 5, 5, 15, 10_000))
    *arrays, labels = draw_episode_arrays(new, 5, 3, 2000)
    compare_job("`predict_episodes`, 2,000, no prior", lambda: ks.predict_episodes(*arrays))
    log_probs = ks.predict_episodes(*arrays, build_prior(base))
    compare_job(
        "`score_episodes`, 2,000",
        lambda: ks.score_episodes(log_probs, labels).summary(),
        "`log_loss` and `accuracy_score`",
        lambda: [
            (log_loss(labels, np.exp(episode)), accuracy_score(labels, episode.argmax(axis=1))) for episode in log_probs
        ],
    )

    @jax.jit
    @jax.grad
    def compute_gradient(x):
        return ks.predict_log_probs(ks.fit_posterior(None, x, arrays[1][0], 5), arrays[2][0])[:, 0].sum()

    compare_job("`grad` through `fit_posterior`, 5 x 3", lambda: np.asarray(compute_gradient(arrays[0][0])))


def run(base, new):
    time_classifier(new, 7, 3, 350)
    time_classifier(base, 60, 12, 18_000)
    time_research_api(base, new)
