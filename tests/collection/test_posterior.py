import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import kshot_jax as ks

SIZES = [200, 120, 70, 40, 25, 15]


def label_first_rows(y, classes, shots):
    return {row: label for label in classes for row in np.flatnonzero(y == label)[:shots]}


def compute_accuracy(posterior, y):
    return np.mean((posterior.classes[posterior.predicted_indices] == y)[posterior.label_indices < 0])


@given(st.integers(1, 12), st.integers(1, 4), st.integers(0, 12), st.integers(0, 3), st.sampled_from([1e-20, 1, 1e20]))
def test_fit_collection_is_a_distribution_for_any_sizes(row_count, feature_count, label_count, name_count, scale):
    rng = np.random.default_rng([row_count, label_count])
    x = scale * rng.integers(-1, 2, (row_count, feature_count)).astype(np.float32)
    labels = {row: int(rng.integers(3)) for row in range(min(label_count, row_count))}
    posterior = ks.fit_collection(x, labels, {label: rng.normal(size=feature_count) for label in range(name_count)})
    interval = posterior.estimate_accuracy()
    assert posterior.classes.tolist() == sorted({*labels.values(), *range(name_count)})
    np.testing.assert_allclose(posterior.probabilities.sum(axis=1) + posterior.unknown_probability, 1)
    assert {row: posterior.classes[posterior.predicted_indices[row]] for row in labels} == labels
    assert 0 <= interval.lower <= interval.estimate <= interval.upper <= 1
    assert not set(posterior.suggest_rows(3)) & set(labels)
    assert all(posterior.is_unknown[group].all() for group in posterior.group_unknown_rows())
    assert (posterior.sample_class_counts(draw_count=3).sum(axis=(1, 2)) == row_count).all()


def test_fit_collection_ignores_label_order_offset_and_scale(make_collection):
    x, y, _ = make_collection(SIZES, noise=1.5)
    labels = label_first_rows(y, range(6), 3)
    expected = ks.fit_collection(x, labels).probabilities
    result = ks.fit_collection(1e6 + 50 * x, pd.Series(labels)[::-1]).probabilities
    np.testing.assert_allclose(result, expected, atol=5e-3)


def test_fit_collection_reuses_a_graph_only_for_the_same_examples(make_collection):
    x, y, _ = make_collection(SIZES)
    examples = (x[::40] + 0.1, y[::40])
    first = ks.fit_collection(x, examples=examples)
    assert ks.fit_collection(first.graph, {0: 0}, examples=examples).graph is first.graph
    np.testing.assert_array_equal(
        ks.fit_collection(first.graph, {0: 0, 300: 1}).probabilities, ks.fit_collection(x, {0: 0, 300: 1}).probabilities
    )


def test_fit_collection_learns_from_examples_outside_a_collection_of_one_class(make_collection):
    x, y, _ = make_collection([30, 5, 5, 5])
    posterior = ks.fit_collection(x[:25], examples=(x[25:], y[25:]))
    assert compute_accuracy(posterior, y[:25]) == 1


def test_fit_collection_infers_the_unknown_fraction(make_collection):
    x, y, _ = make_collection(SIZES)
    half = ks.fit_collection(x, label_first_rows(y, [0, 2, 4], 3))
    whole = ks.fit_collection(x, label_first_rows(y, range(6), 3))
    assert roc_auc_score(y % 2, half.unknown_probability) > 0.95
    assert half.unknown_probability.mean() == pytest.approx(np.mean(y % 2), abs=0.15)
    assert whole.unknown_probability.mean() < 0.1


def test_fit_collection_infers_class_frequencies_from_balanced_labels(make_collection):
    x, y, _ = make_collection(SIZES, noise=1.2)
    posterior = ks.fit_collection(x, label_first_rows(y, range(6), 4))
    fitted = posterior.hyperparameters
    ablated = fitted._replace(calibration=fitted.calibration._replace(frequency_weight=0.0))
    uniform = ks.fit_collection(x, label_first_rows(y, range(6), 4), hyperparameters=ablated)
    errors = [np.abs(fit.probabilities.mean(axis=0) - np.bincount(y) / len(y)).sum() for fit in (posterior, uniform)]
    assert (np.diff(posterior.probabilities.mean(axis=0)) < 0).all()
    assert errors[0] < errors[1]


def test_fit_collection_uses_names_and_distrusts_shuffled_ones(make_collection):
    x, y, means = make_collection(SIZES, noise=2.5)
    few = label_first_rows(y, range(6), 1)
    many = label_first_rows(y, range(6), 10)
    named = ks.fit_collection(x, few, dict(enumerate(means)))
    shuffled = ks.fit_collection(x, many, dict(enumerate(np.roll(means, 1, axis=0))))
    assert compute_accuracy(named, y) > compute_accuracy(ks.fit_collection(x, few), y) + 0.1
    assert shuffled.name_weight < named.name_weight / 3
    assert compute_accuracy(shuffled, y) > compute_accuracy(ks.fit_collection(x, many), y) - 0.03


def test_fit_collection_ranks_rows_by_a_single_name(make_collection):
    x, y, means = make_collection(SIZES)
    assert roc_auc_score(y == 3, ks.fit_collection(x, {}, {"fox": means[3]}).confidence) > 0.99


def test_fit_collection_distrusts_a_block_of_noise(make_collection):
    x, y, _ = make_collection([100] * 4)
    blocks = [x, np.random.default_rng(1).normal(size=x.shape)]
    features = np.hstack([block / np.linalg.norm(block, axis=1, keepdims=True) for block in blocks])
    signal, noise = ks.fit_collection(features, label_first_rows(y, range(4), 20)).block_variances.reshape(2, 2).T
    assert (signal > noise).all()


def test_fit_collection_gains_from_a_learned_prior(blobs, learned):
    gains = []
    for seed in range(1, 9):
        x, y = blobs(5, 40, seed=seed)
        labels = label_first_rows(y, range(5), 2)
        gains.append(
            compute_accuracy(ks.fit_collection(x, labels, prior=learned), y)
            - compute_accuracy(ks.fit_collection(x, labels), y)
        )
    assert np.mean(gains) > 0.02


@pytest.mark.parametrize("row", [0, 150], ids=["labelled", "unlabelled"])
def test_fit_collection_survives_a_corrupt_row(make_collection, row):
    x, y, means = make_collection(SIZES, noise=1.5)
    labels = label_first_rows(y, range(6), 5)
    expected = compute_accuracy(ks.fit_collection(x, labels, dict(enumerate(means))), y)
    x[row] = -9999
    assert compute_accuracy(ks.fit_collection(x, labels, dict(enumerate(means))), y) > expected - 0.02
    assert x[row, 0] == -9999


def test_estimate_accuracy_is_wide_until_rows_of_the_collection_are_labelled(make_collection):
    x, y, means = make_collection(SIZES, noise=2.5)
    names = dict(enumerate(means))
    rows = np.random.default_rng(0).permutation(len(y))[:100]
    before = ks.fit_collection(x, {}, names).estimate_accuracy()
    outside = ks.fit_collection(np.delete(x, rows, axis=0), {}, names, examples=(x[rows], y[rows])).estimate_accuracy()
    posterior = ks.fit_collection(x, dict(zip(rows, y[rows], strict=True)), names)
    after = posterior.estimate_accuracy()
    assert before.upper - before.lower > 0.4
    assert outside.upper - outside.lower > after.upper - after.lower
    assert after.lower <= compute_accuracy(posterior, y) <= after.upper


def test_estimate_accuracy_restricts_to_a_mask(make_collection):
    x, y, _ = make_collection(SIZES, noise=2.5)
    posterior = ks.fit_collection(x, label_first_rows(y, range(6), 3))
    mask = posterior.confidence > 0.6
    expected = posterior.confidence[mask & (posterior.label_indices < 0)].mean()
    assert posterior.estimate_accuracy(mask).estimate == pytest.approx(expected)


def test_group_unknown_rows_returns_each_new_class_whole(make_collection):
    x, y, _ = make_collection([100, 100, 100, 60, 30])
    groups = ks.fit_collection(x, label_first_rows(y, range(3), 3)).group_unknown_rows()
    assert [set(y[group]) for group in groups[:2]] == [{3}, {4}]
    assert len(groups[0]) + len(groups[1]) > 0.8 * 90


def test_find_nearest_labelled_returns_other_rows_of_the_same_class(make_collection):
    x, y, _ = make_collection(SIZES)
    assert set(ks.fit_collection(x, label_first_rows(y, range(6), 3)).find_nearest_labelled(200, 2)) == {201, 202}


def test_sample_class_counts_keeps_labels_and_groups(make_collection):
    x, y, _ = make_collection([6, 4])
    posterior = ks.fit_collection(x, dict(enumerate(y)))
    assert (posterior.sample_class_counts(np.arange(10) % 2) == [[3, 2, 0], [3, 2, 0]]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": [[np.nan, 1]]}, "NaN"),
        ({"features": [1, 2]}, "shape"),
        ({"labels": [0, 1, 0]}, "mapping"),
        ({"labels": {3: "a"}}, "from 0 to 2, got 3"),
        ({"labels": {-1: "a"}}, "got -1"),
        ({"labels": {0: None}}, "None"),
        ({"labels": {0: "a", 1: 2}}, "mixed"),
        ({"labels": {0: np.nan}}, "NaN"),
        ({"class_vectors": {"a": [1, 2, 3]}}, r"\[2\], got \[3\]"),
        ({"class_vectors": {"a": [1, np.inf]}}, "infinity"),
        ({"prior": ks.isotropic_prior(1.0)}, "learn_prior"),
        ({"examples": ([[1, 2, 3]], ["a"])}, "2 features"),
        ({"examples": ([[1, 2]], ["a", "b"])}, "1 labels"),
        ({"seed": 0.5}, "integer"),
    ],
)
def test_fit_collection_rejects_invalid_input(arguments, message):
    with pytest.raises(ks.InputError, match=message):
        ks.fit_collection(**({"features": [[0, 1], [1, 0], [2, 2]]} | arguments))


@pytest.mark.parametrize(
    ("row_count", "class_count", "message"), [(5_000_001, 0, "5,000,000 rows"), (1_000_000, 501, "1,000,000 x 501")]
)
def test_fit_collection_rejects_a_size_above_the_limits_before_reading_a_row(row_count, class_count, message):
    features = np.broadcast_to(np.float16("nan"), (row_count, 1176))
    with pytest.raises(ks.InputError, match=message):
        ks.fit_collection(features, {row: row for row in range(class_count)})
