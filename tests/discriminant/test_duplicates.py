import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.discriminant.posterior import compute_loo_log_probs

from .synthetic import compute_accuracy, compute_confidence, fit_and_predict, make_synthetic_task


@pytest.mark.parametrize(
    ("shots", "copy_count", "jitter"), [(1, 3, 0), (1, 10, 0.1), (3, 50, 0), (3, 4, 0.1), (2, 400, 0.1)]
)
def test_discount_duplicates_keeps_the_predictions_of_near_duplicates(shots, copy_count, jitter):
    _, draw = make_synthetic_task(spread=0.3)
    x, y = draw(shots)
    queries, _ = draw(20)
    repeats = np.where(np.arange(len(y)) % 2, copy_count, copy_count // 2)
    repeated = np.repeat(x, repeats, axis=0)
    repeated += jitter * np.random.default_rng(0).normal(size=repeated.shape)
    expected = fit_and_predict(x, y, queries)
    actual = fit_and_predict(repeated, np.repeat(y, repeats), queries)
    assert abs(compute_confidence(actual) - compute_confidence(expected)) < 0.04
    assert np.abs(np.exp(actual) - np.exp(expected)).mean() < 0.02


@pytest.mark.parametrize("shots", [1, 3])
def test_discount_duplicates_ignores_a_thousand_copies(shots):
    _, draw = make_synthetic_task(3, spread=0.3)
    x, y = draw(shots)
    queries = np.float32(draw(20)[0])
    expected = ks.KShotClassifier().fit(np.float32(x), y)
    actual = ks.KShotClassifier().fit(np.tile(np.float32(x), (1000, 1)), np.tile(y, 1000))
    np.testing.assert_allclose(actual.predict_proba(queries), expected.predict_proba(queries), atol=0.01)
    np.testing.assert_allclose(actual.familiarity(queries), expected.familiarity(queries), atol=0.01)


def test_discount_duplicates_counts_repeated_categorical_rows():
    rng = np.random.default_rng(0)
    y = np.arange(1600) % 2
    x = (rng.random((1600, 3)) < np.where(y[:, None], 0.8, 0.2)).astype(float)
    log_probs = fit_and_predict(x[:600], y[:600], x[600:])
    assert compute_accuracy(log_probs, y[600:]) > 0.87
    assert abs(compute_confidence(log_probs) - compute_accuracy(log_probs, y[600:])) < 0.04


def test_compute_loo_log_probs_leaves_out_duplicates():
    x, y = make_synthetic_task(spread=0.8)[1](5)
    x = np.vstack([x, x[[0, 0]]])
    y = np.concatenate([[3], y[1:], [3, 3]])
    log_probs = compute_loo_log_probs(ks.fit_posterior(None, x, y))
    assert np.flatnonzero(log_probs.argmax(axis=1) != y).tolist() == [0, 30, 31]
