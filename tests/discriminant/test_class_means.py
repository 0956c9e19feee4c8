import numpy as np
import pytest
from scipy import stats
from sklearn.neighbors import NearestCentroid

import kshot_jax as ks
from kshot_jax.discriminant.class_means import StudentPredictive, compute_loo_mean_scores

from .synthetic import FEATURE_COUNT, average_over_tasks, compute_accuracy, fit_and_predict, override_intercepts


def test_compute_scores_is_a_student_t_log_density_ratio_with_unit_exponents():
    rng = np.random.default_rng(0)
    counts = np.array([1.0, 3, 20])
    query = rng.normal(size=2)
    means = rng.normal(size=(3, 2))
    predictive = StudentPredictive(0.4, 0.4, 1, 1, norm_penalty=1, degrees_of_freedom=1.5)
    scores = predictive.compute_scores(query @ query, means @ query, np.sum(means**2, axis=1), counts)
    log_density = stats.multivariate_t(np.zeros(2), 1.5 / 7 * np.eye(2), df=7).logpdf
    posterior_means = (counts * 0.4 / (counts * 0.4 + 0.6))[:, None] * means
    np.testing.assert_allclose(scores * 9 / 2.5, log_density(query - posterior_means) - log_density(query), atol=1e-6)


@pytest.mark.parametrize("feature_count", [4, 30])
def test_compute_loo_mean_scores_matches_brute_force(feature_count):
    x = np.random.default_rng(0).normal(size=(10, feature_count)) + 1
    y = np.array([0, 1, 2, 0, 1, 2, 0, 1, 1, 1])
    sources = ks.fit_posterior(None, x, y, hyperparameters=override_intercepts(duplicate_radius=-40)).sources
    fitted = sources.means
    z = sources.support.z

    def refit_and_score(z, y, query):
        means = np.stack([z[y == label].mean(axis=0) for label in range(3)])
        residuals = z - means[y]
        query = query - means.mean(axis=0)
        means = means - means.mean(axis=0)
        precision = np.linalg.inv(residuals.T @ residuals / fitted.ridge + np.eye(feature_count))
        products = query @ precision @ query, means @ precision @ query, np.diag(means @ precision @ means.T)
        return fitted.predictive.compute_scores(*products, np.bincount(y))

    np.testing.assert_allclose(fitted.compute_scores(z[:1] + 0.1)[0], refit_and_score(z, y, z[0] + 0.1), atol=1e-7)
    one_hot = np.eye(3)[y]
    actual = compute_loo_mean_scores(fitted, sources.support, np.arange(10), one_hot, np.bincount(y) - one_hot)
    expected = [refit_and_score(np.delete(z, row, 0), np.delete(y, row), z[row]) for row in range(10)]
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_fit_means_recalls_a_class_of_one_example():
    def measure(_, draw):
        x, y = draw([1, 5, 5, 10, 30, 70])
        queries, labels = draw(30)
        is_correct = fit_and_predict(x, y, queries).argmax(axis=1) == labels
        return is_correct[labels == 0].mean(), is_correct.mean(), NearestCentroid().fit(x, y).score(queries, labels)

    recall, accuracy, baseline_accuracy = average_over_tasks(measure, 10)
    assert recall > 0.6
    assert accuracy > baseline_accuracy + 0.05


def test_fit_means_suppresses_nuisance_directions():
    def measure(_, draw):
        x, y = draw(10)
        queries, labels = draw(30)
        variants = (None, override_intercepts(ridge=12))
        return [compute_accuracy(fit_and_predict(x, y, queries, hyperparameters=h), labels) for h in variants]

    with_covariance, isotropic = average_over_tasks(measure, 10, spread=0.25)
    assert with_covariance > isotropic + 0.02


def test_fit_means_gains_from_further_views():
    def measure(_, draw):
        x, y = draw(3)
        queries, labels = draw(30)
        views = x.reshape(6, 3, FEATURE_COUNT)
        return [compute_accuracy(fit_and_predict(support, y[::3], queries), labels) for support in (views[:, 0], views)]

    one_view, three_views = average_over_tasks(measure)
    assert three_views > one_view + 0.05
