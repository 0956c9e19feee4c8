import jax
import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.io.formats.models import ClassName, Example
from kshot_jax.photos.classifier import PhotoClassifier

from .discriminant.synthetic import FEATURE_COUNT, draw_episodes, fit_and_predict, make_synthetic_task, score_episodes


@pytest.mark.parametrize("prior", [None, ks.isotropic_prior(0.1)])
def test_fit_posterior_applies_class_frequencies_by_bayes_rule(prior):
    _, draw = make_synthetic_task(3)
    x, y = draw(4)
    queries, _ = draw(5)
    expected = np.exp(fit_and_predict(x, y, queries, prior=prior)) * [98, 1, 1]
    actual = np.exp(fit_and_predict(x, y, queries, prior=prior, class_frequencies=[98, 1, 1]))
    np.testing.assert_allclose(actual, expected / expected.sum(axis=1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(("inference", "tolerance"), [("map", 1e-3), (ks.Nuts(warmup=150, draws=600, chains=2), 0.35)])
def test_fit_posterior_traces_a_softmax_prior(blobs, inference, tolerance):
    x, y = blobs(3, 2)
    prior = ks.isotropic_prior(0.3)
    actual = jax.jit(lambda prior, x: fit_and_predict(x, y, x, 3, prior, inference=inference))(prior, x)
    np.testing.assert_allclose(np.exp(actual), np.exp(fit_and_predict(x, y, x, prior=prior)), atol=tolerance)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_classes": 2}, "from 0 to 1, got 0 to 2"),
        ({"sample_weight": -np.ones(6)}, "negative"),
        ({"sample_weight": np.ones(5)}, r"shape \[6\]"),
        ({"class_vectors": np.ones((3, 5))}, rf"shape \[classes, {FEATURE_COUNT}\]"),
        ({"unlabelled": np.full((2, FEATURE_COUNT), np.nan)}, "NaN"),
        ({"class_frequencies": [0, 0, 0]}, "all zero"),
        ({"prior": ks.isotropic_prior(1.0), "unlabelled": np.ones((2, FEATURE_COUNT))}, "learn_prior"),
        ({"prior": "gaussian"}, "got str"),
        ({"y": list("aabbcc")}, "class indices"),
        ({"x": [[1.0, 2.0]] * 5 + [[1.0]]}, "array of numbers"),
    ],
)
def test_fit_posterior_rejects_invalid_input(overrides, message):
    x, y = make_synthetic_task(3)[1](2)
    with pytest.raises(ks.InputError, match=message):
        ks.fit_posterior(**{"prior": None, "x": x, "y": y} | overrides)


@pytest.mark.parametrize(
    ("inference", "tolerance"), [("map", 1e-3), (ks.Nuts(warmup=150, draws=800), 0.04), ("advi", 0.04)]
)
def test_predict_episodes_agrees_with_map_and_the_estimator(blobs, learned, inference, tolerance):
    support, labels, queries = draw_episodes(blobs, 1, count=30)
    log_probs, _ = ks.predict_episodes(support, labels, queries, learned, inference, return_diagnostics=True)
    expected_scores = score_episodes(ks.predict_episodes(support, labels, queries, learned))
    np.testing.assert_allclose(score_episodes(log_probs), expected_scores, atol=0.04)
    probabilities = ks.KShotClassifier(learned, inference).fit(support[0], labels[0]).predict_proba(queries[0])
    assert np.abs(probabilities - np.exp(log_probs[0])).mean() < tolerance


def test_every_interface_predicts_the_same(blobs, learned, monkeypatch):
    support, labels, queries = draw_episodes(blobs, 2, count=4)
    support = np.float32(support)
    queries = np.float32(queries)
    vectors = support[:, ::2] + 1
    expected = fit_and_predict(
        support[1], labels[1], queries[1], 5, learned, class_vectors=vectors[1], unlabelled=queries[1]
    )
    estimator = ks.KShotClassifier(learned, class_vectors=dict(enumerate(vectors[1])))
    results = [estimator.fit(support[1], labels[1], unlabelled=queries[1]).predict_log_proba(queries[1])]
    for min_count in (100, 1):  # A loop in NumPy, and then one vmapped program.
        monkeypatch.setattr("kshot_jax.discriminant.model._MIN_COMPILED_TASK_COUNT", min_count)
        results.append(
            ks.predict_episodes(support, labels, queries, learned, class_vectors=vectors, unlabelled=queries)[1]
        )
    examples = tuple(Example(str(label), str(row), "") for row, label in enumerate(labels[1]))
    names = tuple(ClassName(str(label), vector) for label, vector in enumerate(vectors[1]))
    photo_model = ks.PhotoModel({}, examples, support[1, :, None], learned, names, queries[1])
    results.append(PhotoClassifier(photo_model).predict_open_set(queries[1]).log_probs)
    for log_probs in results:
        np.testing.assert_allclose(np.exp(log_probs), np.exp(expected), atol=1e-3)


def test_to_arviz_rejects_a_point_estimate_and_an_unfitted_classifier(blobs):
    with pytest.raises(ks.InputError, match="point estimate"):
        ks.to_arviz(ks.KShotClassifier().fit(*blobs(2, 2)))
    with pytest.raises(ks.InputError, match="fitted KShotClassifier"):
        ks.to_arviz(ks.KShotClassifier())
