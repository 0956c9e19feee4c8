import jax.numpy as jnp
import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.discriminant.outliers import suppress_outliers

from .synthetic import compute_accuracy, fit_and_predict, make_synthetic_task, override_intercepts

CORRUPTIONS = {
    "missing-value code": lambda rows: np.full_like(rows, -9999),
    "largest float": lambda rows: np.full_like(rows, -3e38),
    "one cell": lambda rows: np.where(np.arange(rows.shape[1]) == 3, -9999, rows),
    "other units": lambda rows: 100 * rows,
}


@pytest.fixture
def task():
    _, draw = make_synthetic_task(10)
    x, y = draw(5)
    queries, labels = draw(30)
    return np.float32(x + 1), y, np.float32(queries + 1), labels


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [[7], [0, 1, 2], [3, 14, 25, 36, 47]])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_fit_equals_the_fit_without_gross_outliers(task, corruption, rows):
    x, y, queries, _ = task
    expected = ks.KShotClassifier().fit(np.delete(x, rows, axis=0), np.delete(y, rows))
    x[rows] = CORRUPTIONS[corruption](x[rows])
    actual = ks.KShotClassifier().fit(x, y)
    np.testing.assert_allclose(actual.predict_proba(queries), expected.predict_proba(queries), atol=1e-3)
    np.testing.assert_allclose(actual.familiarity(queries), expected.familiarity(queries), atol=1e-3)


def test_fit_collapses_without_suppress_outliers(task):
    x, y, queries, labels = task
    x[7] = -9999
    log_probs = fit_and_predict(x, y, queries, hyperparameters=override_intercepts(outlier_radius=15))
    assert compute_accuracy(log_probs, labels) < 0.5


def test_fit_keeps_the_other_classes_when_a_sole_example_is_an_outlier(task):
    x, y, queries, labels = task
    expected = compute_accuracy(fit_and_predict(x[::5], y[::5], queries[30:]), labels[30:])
    x[0] = -9999
    assert compute_accuracy(fit_and_predict(x[::5], y[::5], queries[30:]), labels[30:]) > expected - 0.05


def test_fit_ignores_an_unlabelled_outlier(task):
    x, y, queries, _ = task
    expected = fit_and_predict(x, y, queries, unlabelled=queries[::2])
    actual = fit_and_predict(x, y, queries, unlabelled=np.vstack([queries[::2], np.full_like(x[:1], -9999)]))
    np.testing.assert_allclose(np.exp(actual), np.exp(expected), atol=1e-3)


def test_learn_prior_ignores_an_outlier(blobs, learned):
    x, y = blobs(40, 25)
    prior = ks.learn_prior(np.vstack([x, np.full_like(x[:1], -9999)]), np.append(y, 0))
    np.testing.assert_allclose(prior.metric, learned.metric, atol=1e-4)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_suppress_outliers_keeps_a_remote_class(task, convert):
    x, y, _, _ = task
    x[y == 0] += 100
    x[7] = -9999
    clipped, weights = suppress_outliers(4.0, convert(x), convert(y), convert(np.ones(50, np.float32)), 10)
    np.testing.assert_array_equal(np.delete(clipped, 7, axis=0), np.delete(x, 7, axis=0))
    np.testing.assert_array_equal(weights, np.arange(50) != 7)
