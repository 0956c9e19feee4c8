import jax
import numpy as np
import pytest
from scipy import special, stats

import kshot_jax as ks
from kshot_jax.discriminant.prediction_sets import predict_sets

from .synthetic import fit_and_predict, make_synthetic_task, override_intercepts


@pytest.fixture
def one_shot_task():
    """A posterior with a temperature spread of 0.4, queries, and their logits at the median temperature."""
    _, draw = make_synthetic_task()
    x, y = draw(1)
    queries, _ = draw(10)
    logits = fit_and_predict(x, y, queries, hyperparameters=override_intercepts(temperature_spread=-30))
    posterior = ks.fit_posterior(None, x, y, hyperparameters=override_intercepts(temperature_spread=np.log(0.4)))
    return posterior, queries, logits


def test_predict_log_probs_averages_over_a_log_normal_inverse_temperature(one_shot_task):
    posterior, queries, logits = one_shot_task
    inverse_temperatures = stats.lognorm(0.4).ppf((np.arange(500) + 0.5) / 500)
    expected = special.softmax(inverse_temperatures[:, None, None] * logits, axis=-1).mean(axis=0)
    assert np.abs(np.exp(logits) - expected).max() > 0.02
    np.testing.assert_allclose(np.exp(ks.predict_log_probs(posterior, queries)), expected, atol=0.004)


def test_predict_sets_adds_the_plausible_classes_to_the_predictive_set(one_shot_task):
    posterior, queries, logits = one_shot_task
    probabilities = np.exp(ks.predict_log_probs(posterior, queries))
    mass_above = np.sum(probabilities[:, None] * (probabilities[:, None] > probabilities[..., None]), axis=2)
    against_best = special.expit(stats.lognorm(0.4).ppf(0.1) * (logits - logits.max(axis=1, keepdims=True)))
    *open_set, sets = predict_sets(posterior, queries, 0.9)
    np.testing.assert_equal(open_set, list(posterior.predict_open_set(queries)))
    np.testing.assert_array_equal(sets, (mass_above < 0.9) | (against_best > 0.1))
    assert sets.sum() > np.sum(mass_above < 0.9)


def test_predict_sets_stays_short_for_a_clear_query_of_many_named_classes():
    names = np.random.default_rng(0).normal(size=(60, 300)) + 0.6
    posterior = ks.fit_posterior(None, names[:0], np.zeros(0, int), class_vectors=names)
    assert predict_sets(posterior, names, 0.8).is_candidate.sum(axis=1).max() <= 3


def test_fit_mode_narrows_the_temperature_spread_with_shots():
    _, draw = make_synthetic_task()
    one_shot, many_shot = (ks.fit_posterior(None, *draw(shots)).temperature_spread for shots in (1, 30))
    assert one_shot > 1.5 * many_shot


def test_predict_log_probs_is_the_same_in_chunks(monkeypatch):
    means, draw = make_synthetic_task()
    posterior = ks.fit_posterior(None, *draw(2), class_vectors=means)
    queries, _ = draw(40)
    expected = ks.predict_log_probs(posterior, queries)
    monkeypatch.setattr("kshot_jax.discriminant.posterior._SCORE_CHUNK_SIZE", 1)
    np.testing.assert_allclose(ks.predict_log_probs(posterior, queries), expected, atol=1e-9)


def test_fit_mode_with_every_source_supports_jit_vmap_and_grad(blobs, learned):
    x, y = blobs(3, 6, seed=1)
    x = np.float32(x)
    pool = np.float32(blobs(3, 5, seed=1)[0])
    views = np.stack([x[::3], x[::3] + 0.3 * x[1::3]], axis=1)
    evidence = {"class_vectors": x[2::6], "unlabelled": pool, "sample_weight": np.ones(6)}

    def compute_loss(prior, views):
        log_probs = fit_and_predict(views, y[::3], pool, 3, prior, **evidence)
        return -log_probs[np.arange(15), np.arange(15) // 5].mean(), log_probs

    batch = np.stack([views, views[:, ::-1]])
    gradients, log_probs = jax.jit(jax.vmap(jax.grad(compute_loss, 1, has_aux=True), (None, 0)))(learned, batch)
    np.testing.assert_allclose(log_probs, [compute_loss(learned, task)[1] for task in batch], atol=5e-3)
    step = 1e-2 * np.random.default_rng(0).normal(size=views.shape)
    difference = (compute_loss(learned, views + step)[0] - compute_loss(learned, views - step)[0]) / 2
    assert np.vdot(gradients[0], step) == pytest.approx(difference, rel=0.05)
