import numpy as np
from scipy.stats import multivariate_normal

import kshot_jax as ks

ROWS = np.random.default_rng(0).normal(size=(3, 13)).astype(np.float32)


def test_log_prob_matches_scipy(learned):
    expected = multivariate_normal(learned.mean, learned.root.astype(float) @ learned.root.T).logpdf(ROWS)
    np.testing.assert_allclose(learned.log_prob(ROWS), expected, rtol=1e-3)


def test_retrain_sets_accepts_a_learned_prior(blobs, learned):
    x, y = blobs(3, 10, seed=3)
    (layer,) = ks.retrain_sets(x, y, [[0, 1, 2]], learned)
    assert np.mean((x @ layer[:, :-1].T + layer[:, -1]).argmax(axis=1) == y) > 0.85


def test_scaled_scales_the_density_and_the_predictions(blobs, learned):
    expected = learned.log_prob(ROWS) - 13 * np.log(100)
    np.testing.assert_allclose(learned.scaled(100).log_prob(100 * ROWS), expected, rtol=1e-3)
    x, y = blobs(3, 2, seed=3)
    narrow, wide = (ks.KShotClassifier(learned.scaled(factor)).fit(x, y).predict_proba(x) for factor in (0.01, 100))
    assert narrow.max() < 0.4
    assert wide.max(axis=1).min() > 0.99
