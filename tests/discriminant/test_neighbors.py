import numpy as np
from scipy.spatial.distance import cdist

import kshot_jax as ks
from kshot_jax.discriminant.neighbors import compute_distances

from .synthetic import compute_accuracy, fit_and_predict, make_synthetic_task, override_intercepts


def test_find_nearest_matches_scipy_and_skips_weightless_examples():
    x, y = make_synthetic_task()[1](3)
    weights = np.arange(len(y)) % 3 > 0
    sources = ks.fit_posterior(None, x, y, sample_weight=weights).sources
    queries = sources.support.z + 0.01
    expected = cdist(queries, sources.support.z[weights], "sqeuclidean").min(axis=1) / 2
    np.testing.assert_allclose(compute_distances(sources.neighbors, queries).find_nearest(), expected, atol=1e-9)


def test_compute_neighbor_scores_separates_bimodal_classes():
    means, draw = make_synthetic_task(4, spread=1.0, feature_count=24)
    modes = 2 * np.stack([means[0], -means[0], means[1], -means[1]])

    def draw_bimodal(count):
        x, y = draw(count)
        return x - means[y] + modes[y], y // 2

    x, y = draw_bimodal(25)
    queries, labels = draw_bimodal(50)
    without_neighbors = fit_and_predict(x, y, queries, hyperparameters=override_intercepts(neighbors_weight=-30))
    assert compute_accuracy(fit_and_predict(x, y, queries), labels) > 0.95
    assert compute_accuracy(without_neighbors, labels) < 0.8
