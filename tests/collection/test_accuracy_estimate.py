import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit

from kshot_jax.collection import matrices
from kshot_jax.collection.accuracy_estimate import compute_accuracy_interval, sample_counts


def test_compute_accuracy_interval_is_binomial_without_a_random_effect():
    _, lower, upper = compute_accuracy_interval(np.full(200, 0.8), 0.0, seed=0)
    assert (lower, upper) == pytest.approx(np.divide(stats.binom.interval(0.9, 200, 0.8), 200), abs=0.01)


def test_compute_accuracy_interval_follows_the_random_effect_for_many_rows():
    _, lower, upper = compute_accuracy_interval(np.full(100_000, 0.8), 1.0, seed=0)
    assert (lower, upper) == pytest.approx(expit(logit(0.8) + np.array(stats.norm.interval(0.9))), abs=0.015)


def test_sample_counts_is_multinomial_without_a_random_effect():
    counts = sample_counts(np.tile([0.7, 0.0], (100, 1)), np.full(100, 0.3), np.zeros(100, int), 0.0, 2000, seed=0)[
        :, 0
    ]
    np.testing.assert_allclose(counts.mean(axis=0), [70, 0, 30], atol=0.4)
    np.testing.assert_allclose(counts.var(axis=0), [21, 0, 21], rtol=0.1)


@pytest.mark.parametrize("effect_scale", [0.0, 0.5])
def test_sample_counts_of_a_large_collection_match_the_simulation(monkeypatch, effect_scale):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([1, 0.3, 0.02, 0.1], 400)
    probabilities[:20] = [0, 1, 0, 0]  # These labelled rows form group 0, and group 1 is empty.
    groups = np.where(np.arange(400) < 20, 0, rng.integers(2, 4, 400))
    arguments = (probabilities[:, :3], probabilities[:, 3], groups, effect_scale, 2000, 0)
    expected = sample_counts(*arguments)
    monkeypatch.setattr(matrices, "MAX_DENSE_ROW_COUNT", 100)
    counts = sample_counts(*arguments)
    assert (counts[:, :2] == [[0, 20, 0, 0], [0, 0, 0, 0]]).all()
    np.testing.assert_allclose(counts.mean(axis=0), expected.mean(axis=0), atol=0.5)
    np.testing.assert_allclose(counts.std(axis=0), expected.std(axis=0), rtol=0.1)
