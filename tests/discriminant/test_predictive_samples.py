import numpy as np
import pytest
from scipy import special, stats

import kshot_jax as ks
from kshot_jax.discriminant.predictive_samples import compute_mutual_information

from .synthetic import average_over_tasks


def test_compute_mutual_information_matches_scipy():
    logits = 3 * np.random.default_rng(0).normal(size=(9, 4, 5))
    probabilities = special.softmax(logits, axis=-1)
    expected = stats.entropy(probabilities.mean(axis=0), axis=-1) - stats.entropy(probabilities, axis=-1).mean(axis=0)
    np.testing.assert_allclose(compute_mutual_information(logits), expected, atol=1e-9)


@pytest.mark.parametrize("shots", [1, 5, 15])
def test_predict_epistemic_matches_the_variation_between_supports(shots):
    def measure(_, draw):
        queries, _ = draw(10)
        models = [ks.KShotClassifier().fit(*draw(shots)) for _ in range(12)]
        variation = compute_mutual_information(np.array([model.predict_log_proba(queries) for model in models]))
        return variation.mean(), models[0].predict_epistemic(queries).mean()

    variation, estimate = average_over_tasks(measure, 4, spread=0.3)
    assert 0.5 < estimate / variation < 2


def test_summarize_draws_does_not_depend_on_other_queries(monkeypatch):
    rng = np.random.default_rng(0)
    model = ks.KShotClassifier().fit(rng.normal(size=(6, 8)), [0, 1, 2] * 2)
    queries = rng.normal(size=(20, 8))
    draws = model.sample_proba(queries, 7)
    information = model.predict_epistemic(queries, 7)
    monkeypatch.setattr("kshot_jax.discriminant.posterior._DRAW_CHUNK_SIZE", 50)
    np.testing.assert_allclose(model.sample_proba(queries[3:], 7), draws[:, 3:], atol=1e-9)
    np.testing.assert_allclose(model.predict_epistemic(queries[3:], 7), information[3:], atol=1e-9)
