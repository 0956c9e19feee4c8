import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import kshot_jax as ks
from kshot_jax.collection import suggestion
from kshot_jax.collection.active_learning import select_rows


def test_select_rows_matches_brute_force_greedy():
    rng = np.random.default_rng(0)
    embedding = rng.normal(size=(60, 6)).astype(np.float32) / 2
    uncertainty = rng.uniform(0.1, 1, 60)
    uncertainty[0] = 0
    scaled = 3 / 4 * cdist(embedding, embedding, "sqeuclidean")
    kernel = (1 + scaled) * np.exp(-scaled)
    expected = []
    for _ in range(8):
        expected.append(np.argmax([uncertainty @ kernel[[0, *expected, row]].max(axis=0) for row in range(60)]))
    assert select_rows(embedding, uncertainty, np.array([0]), 8, 3.0, 0).tolist() == expected


def test_suggest_rows_finds_a_class_of_one_percent(make_collection):
    x, y, _ = make_collection([300, 200, 150, 100, 50, 8])
    assert set(y[ks.fit_collection(x).suggest_rows(12)]) == set(range(6))


def test_suggest_rows_avoids_skipped_rows_and_their_class(make_collection):
    x, y, _ = make_collection([200, 50, 50])
    posterior = ks.fit_collection(x)
    first = posterior.suggest_rows(1)
    assert y[posterior.suggest_rows(1, skipped=first)] != y[first]


def test_suggest_finds_a_rare_unknown_class_in_a_sampled_collection(make_collection):
    x, y, _ = make_collection([10_000, 10_000, 10_000, 10_000, 30], feature_count=64)
    rows = np.arange(0, 40_000, 2000)
    assert 4 in y[ks.suggest(x, 20, ks.KShotClassifier().fit(x[rows], y[rows]))]


def test_fit_candidate_rows_keeps_the_labelled_rows_and_redraws_the_others(make_collection, monkeypatch):
    monkeypatch.setattr(suggestion, "MAX_CANDIDATE_COUNT", 300)
    x, y, _ = make_collection([1500, 1000, 100])
    labels = {row: y[row] for row in range(0, 2500, 250)}
    rows, posterior = suggestion.fit_candidate_rows(x, labels)
    is_labelled = posterior.label_indices >= 0
    assert dict(zip(rows[is_labelled], posterior.label_indices[is_labelled], strict=True)) == labels
    np.testing.assert_array_equal(posterior.graph.features, x[rows])
    assert len(np.intersect1d(rows, suggestion.fit_candidate_rows(x, labels | {1: 0})[0])) < 100
    assert 2 in y[ks.suggest(x, 5, ks.KShotClassifier().fit(x[:2500:250], y[:2500:250]))]


def test_suggest_prefers_the_classes_that_the_model_confuses(make_collection):
    x, y, means = make_collection([100] * 4)
    x[y == 1] += 0.8 * (means[0] - means[1])
    model = ks.KShotClassifier().fit(x[::10], y[::10])
    assert np.mean(y[ks.suggest(x, 12, model)] < 2) > 0.8


@pytest.mark.parametrize("in_pool", [True, False])
def test_suggest_skips_examples_and_duplicates(make_collection, in_pool):
    x, y, _ = make_collection([100, 100])
    examples = x[::10] if in_pool else x[::10] + 1e-5
    rows = ks.suggest(np.concatenate([x, x]), 1000, ks.KShotClassifier().fit(examples, y[::10]))
    assert sorted(rows % 200) == [row for row in range(200) if row % 10]


@given(st.integers(1, 9), st.integers(1, 12), st.sampled_from([1e-20, 1.0, 1e20]))
def test_suggest_returns_distinct_rows_at_any_scale(row_count, count, scale):
    rows = ks.suggest(np.random.default_rng(row_count).normal(size=(row_count, 5)) * scale, count)
    assert len(set(rows)) == len(rows)
    assert len(rows) == min(row_count, count)


@pytest.mark.parametrize(
    "arguments", [([[np.nan]], 1), ([[1.0]], 0), ([[1.0]], 1.5), ([[1.0]], 1, ks.KShotClassifier())]
)
def test_suggest_rejects_invalid_input(arguments):
    with pytest.raises(ks.InputError):
        ks.suggest(*arguments)
