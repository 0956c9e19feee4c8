import dataclasses

import numpy as np
import pytest

import kshot_jax as ks

from .synthetic import draw_episodes, score_episodes


@pytest.mark.parametrize("shift", [lambda x: x + 20, lambda x: x * 0.01, lambda x: x[:, ::-1]])
def test_fit_prior_transform_discards_a_prior_from_another_domain(blobs, learned, shift):
    x, y = blobs(5, 3, seed=2)
    assert ks.KShotClassifier(learned).fit(x, y).prior_used_
    x = shift(x)
    model = ks.KShotClassifier(learned).fit(x, y)
    assert not model.prior_used_
    np.testing.assert_allclose(model.predict_proba(x), ks.KShotClassifier().fit(x, y).predict_proba(x), atol=0.02)


def test_fit_prior_transform_lowers_the_trust_smoothly(blobs, learned):
    x, y = blobs(5, 3, seed=2)
    trust = [ks.KShotClassifier(learned).fit(x * factor, y).prior_trust_ for factor in np.geomspace(1.1, 10, 120)]
    assert trust[0] > 0.9
    assert trust[-1] < 0.1
    assert np.diff(trust).max() < 1e-6
    assert np.diff(trust).min() > -0.25


def test_fit_prior_transform_lowers_the_confidence_of_short_features_if_unvalidated(blobs, learned):
    support, labels, queries = draw_episodes(blobs, 1, count=30)
    validated = dataclasses.replace(learned, domain=learned.domain._replace(unvalidated=0.0))

    def measure_confidence_drop(factor):
        x, scaled_queries = (learned.centre + factor * (part - learned.centre) for part in (support, queries))
        scores = [score_episodes(ks.predict_episodes(x, labels, scaled_queries, p)) for p in (validated, learned)]
        return scores[0][1] - scores[1][1]

    assert measure_confidence_drop(0.85) > measure_confidence_drop(1.15) + 0.01 > 0


@pytest.mark.parametrize("seed", range(3))
def test_fit_prior_transform_trusts_a_prior_from_few_classes(blobs, seed):
    x, y = blobs(16, 20, 100, seed=seed)
    is_support = (y >= 11) & (np.arange(len(y)) % 20 < 2)
    assert ks.KShotClassifier(ks.learn_prior(x[y < 11], y[y < 11])).fit(x[is_support], y[is_support]).prior_used_
