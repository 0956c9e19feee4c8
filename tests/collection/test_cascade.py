from unittest import mock

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

import kshot_jax as ks
from kshot_jax.collection import cascade
from kshot_jax.collection.graph import build_graph

WIDTH = 32


def draw_collection(cheap_noise, sizes=(160, 100, 50, 10)):
    """Return features whose costly block separates the classes, the classes, and two labels of each."""
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(len(sizes)), sizes)
    means = rng.normal(size=(2, len(sizes), WIDTH))
    blocks = [
        normalize(mean[y] + noise * rng.normal(size=(len(y), WIDTH)))
        for mean, noise in zip(means, (0.6, cheap_noise), strict=True)
    ]
    labels = {int(row): label for label in range(len(sizes)) for row in np.flatnonzero(y == label)[:2]}
    return np.hstack([blocks[0], 0.3 * blocks[1]]).astype(np.float32), y, labels


def mask_costly_block(x, exact_rows):
    features = x.copy()
    features[np.setdiff1d(np.arange(len(x)), list(exact_rows)), :WIDTH] = np.nan
    return features


def run_cascade(x, labels, features, class_vectors=None):
    """Return the posterior, the report and all requested rows."""
    requested = []

    def embed_rows(rows):
        requested.extend(rows.tolist())
        return x[rows]

    def fit_rows(values, rows):
        subset = {index: labels[row] for index, row in enumerate(rows.tolist()) if row in labels}
        return ks.fit_collection(values, subset, class_vectors)

    return *cascade.run_cascade(features, x[:0], embed_rows, fit_rows), requested


@pytest.mark.parametrize(("cheap_noise", "lower", "upper"), [(0.5, 0.05, 0.25), (1.7, 0.2, 0.7), (100, 0.85, 1)])
def test_run_cascade_embeds_as_many_rows_as_accuracy_requires(cheap_noise, lower, upper):
    x, y, labels = draw_collection(cheap_noise)
    posterior, _, requested = run_cascade(x, labels, mask_costly_block(x, labels))
    assert lower < len(requested) / len(x) <= upper
    assert len({*requested, *labels}) == len(requested) + len(labels)
    assert (
        np.mean(posterior.predicted_indices == y) >= np.mean(ks.fit_collection(x, labels).predicted_indices == y) - 0.01
    )
    np.testing.assert_allclose(posterior.probabilities.sum(axis=1) + posterior.unknown_probability, 1, atol=1e-5)
    assert posterior.confidence[list(labels)].min() == 1


def test_run_cascade_embeds_more_when_control_sample_disagrees(monkeypatch):
    x, y, labels = draw_collection(100)
    monkeypatch.setattr(cascade, "predict_regret", lambda doubt, *_: 0 * doubt)
    posterior, _, requested = run_cascade(x, labels, mask_costly_block(x, labels))
    assert len(requested) > 0.7 * len(x)
    assert np.mean(posterior.predicted_indices == y) > 0.95


def test_run_cascade_repeats_result_without_embedding():
    x, _, labels = draw_collection(1.7)
    features = mask_costly_block(x, labels)
    first, first_report, _ = run_cascade(x, labels, features)
    second, second_report, requested = run_cascade(x, labels, features)
    assert not requested
    assert first_report == second_report
    np.testing.assert_array_equal(first.probabilities, second.probabilities)


def test_run_cascade_finds_rare_class_from_name():
    x, y, _ = draw_collection(0.5, sizes=(200, 115, 5))
    vectors = {label: np.pad(x[y == label, :WIDTH].mean(axis=0), (0, WIDTH)) for label in range(3)}
    posterior, _, requested = run_cascade(x, {}, mask_costly_block(x, ()), vectors)
    assert len(requested) < len(x) / 2
    assert (posterior.predicted_indices[y == 2] == 2).all()


def test_run_cascade_keeps_unknown_class_apart():
    x, y, labels = draw_collection(0.5)
    labels = {row: label for row, label in labels.items() if label != 1}
    posterior, _, _ = run_cascade(x, labels, mask_costly_block(x, labels))
    assert np.median(posterior.unknown_probability[y == 1]) > np.quantile(posterior.unknown_probability[y == 0], 0.95)


def test_run_cascade_is_fit_collection_on_exact_features():
    x, _, labels = draw_collection(1.7)
    posterior, report, requested = run_cascade(x, labels, x.copy())
    assert (report, requested) == (None, [])
    np.testing.assert_array_equal(posterior.probabilities, ks.fit_collection(x, labels).probabilities)


def test_run_cascade_requests_failing_rows_once():
    x, _, labels = draw_collection(100)
    failing = mask_costly_block(x, labels)
    posterior, _, requested = run_cascade(failing, labels, failing.copy())
    assert len(set(requested)) == len(requested)
    assert np.isfinite(posterior.probabilities).all()


def test_impute_features_matches_scikit_learn():
    x, _, _ = draw_collection(1.7)
    known = x[::4]
    features = mask_costly_block(x[1:], range(3, len(x) - 1, 4))
    is_exact = cascade.find_exact_rows(features)
    ridge = Ridge(known[:, WIDTH:].var(axis=0).sum()).fit(known[:, WIDTH:], known[:, :WIDTH])
    actual = cascade.impute_features(features, x[:1])
    np.testing.assert_allclose(actual[~is_exact, :WIDTH], normalize(ridge.predict(x[1:][~is_exact, WIDTH:])), atol=1e-4)
    np.testing.assert_array_equal(actual[is_exact], x[1:][is_exact])


@pytest.mark.parametrize("exact_count", [0, 1])
def test_impute_features_is_finite_without_training_rows(exact_count):
    x, _, _ = draw_collection(1.7)
    assert np.isfinite(cascade.impute_features(mask_costly_block(x, range(exact_count)), x[:0])).all()


def test_fit_student_predicts_training_rows_without_their_targets():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=100)
    graph = build_graph(rng.normal(size=(120, 200)))
    logits = cascade.fit_student(graph, np.arange(100), np.eye(2, dtype=np.float32)[y])
    assert np.mean(logits[:100].argmax(axis=1) == y) < 0.7


def test_calibrate_student_recovers_temperature():
    logits = np.random.default_rng(0).normal(size=(50, 4))
    expected = softmax(2.5 * logits, axis=1)
    np.testing.assert_allclose(cascade.calibrate_student(logits, np.arange(20), expected[:20]), expected, atol=1e-4)


def test_predict_regret_recovers_power_law():
    doubt = np.linspace(0, 1, 1000)
    np.testing.assert_allclose(cascade.predict_regret(doubt, doubt, 0.3 * doubt**2), 0.3 * doubt**2, atol=0.005)


def test_predict_regret_is_positive_without_observed_regret():
    assert cascade.predict_regret(np.array([0.9]), np.full(20, 0.05), np.zeros(20)) > 0.1


def test_compute_regret_covers_class_and_unknown_decisions():
    teacher = np.array([[0.7, 0.2, 0.1], [0.7, 0.2, 0.1], [0.1, 0.0, 0.9]])
    student = np.array([[0.5, 0.4, 0.1], [0.4, 0.5, 0.1], [0.8, 0.1, 0.1]])
    np.testing.assert_allclose(cascade.compute_regret(student, teacher), [0, 0.5, 0.8])


def test_rank_rows_orders_pending_rows_by_doubt():
    probabilities = np.array([[0.9, 0.1], [0.5, 0.5], [0.6, 0.4], [0.8, 0.2]])
    posterior = mock.Mock(probabilities=probabilities, unknown_probability=np.zeros(4))
    assert cascade.rank_rows(posterior, np.arange(4) == 1).tolist() == [2, 3, 0]
