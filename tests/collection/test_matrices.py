import tracemalloc

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.collection import matrices, row_scores
from kshot_jax.collection.graph import build_graph
from kshot_jax.collection.matrices import FeatureMatrix, allocate_embedding

SIZES = [1500, 800, 400, 200, 80, 20]
INDICES = [3, -1, slice(2, 9), slice(None, None, -2), [10, 0], np.array([[1], [9]]), np.arange(12) > 6, ([], slice(3))]


@pytest.fixture
def use_compact_storage(monkeypatch):
    """Return a function after whose call every collection is stored as a large one is."""

    def apply_limits():
        monkeypatch.setattr(matrices, "MAX_DENSE_ROW_COUNT", 0)
        monkeypatch.setattr(row_scores, "_MAX_DOUBLE_PRECISION_COUNT", 0)

    return apply_limits


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_lazy_matrices_are_indexed_as_arrays_are(use_compact_storage, index):
    use_compact_storage()
    values = np.random.default_rng(0).normal(size=(12, 8)).astype(np.float16)
    expected = values.astype(np.float32)
    quantized, left, right = allocate_embedding(12, 4)
    left[:], right[np.arange(12)] = np.hsplit(expected, 2)
    np.testing.assert_array_equal(FeatureMatrix(values[:10], expected[10:])[index], expected[index])
    np.testing.assert_allclose(quantized[index], expected[index], atol=np.abs(expected).max() / 254)
    np.testing.assert_allclose(quantized @ expected.T, np.asarray(quantized) @ expected.T, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_fit_collection_is_as_accurate_in_compact_storage(make_collection, use_compact_storage, tmp_path, dtype):
    x, y, means = make_collection(SIZES, noise=1.5)
    x[7] = -9999
    np.save(tmp_path / "features.npy", x.astype(dtype))
    features = np.load(tmp_path / "features.npy", mmap_mode="r")
    labels = {row: label for label in range(5) for row in np.flatnonzero(y == label)[:3]}
    arguments = {"class_vectors": dict(enumerate(means[:4])), "examples": (x[-3:] + 0.1, y[-3:])}
    expected = ks.fit_collection(features, labels, **arguments)
    use_compact_storage()
    result = ks.fit_collection(features, labels, **arguments)
    assert isinstance(result.graph.embedding, matrices.QuantizedMatrix)
    assert np.mean(result.predicted_indices == y) > np.mean(expected.predicted_indices == y) - 0.01
    assert np.mean(result.predicted_indices[y == 5] == 5) >= np.mean(expected.predicted_indices[y == 5] == 5) - 0.1
    assert result.estimate_accuracy().estimate == pytest.approx(expected.estimate_accuracy().estimate, abs=0.02)
    np.testing.assert_allclose(result.probabilities.sum(axis=1) + result.unknown_probability, 1, atol=1e-6)
    np.testing.assert_allclose(np.asarray(result.graph.features), expected.graph.features, atol=1e-5)
    assert ks.fit_collection(result.graph, {0: 0}, **arguments).graph is result.graph


def test_compact_storage_supports_suggestions_groups_and_audits(make_collection, use_compact_storage):
    use_compact_storage()
    x, y, _ = make_collection([300, 200, 100])
    posterior = ks.fit_collection(np.concatenate([x, x]), {row: y[row] for row in range(0, 500, 50)})
    assert sorted(posterior.suggest_rows(1200) % 600) == [row for row in range(600) if row % 50 or row >= 500]
    assert set(y[posterior.group_unknown_rows()[0] % 600]) == {2}
    assert y[posterior.find_nearest_labelled(301)[0]] == 1
    audit = ks.plan_audit(posterior)
    assert np.shares_memory(audit.probabilities, posterior.probabilities)
    assert not audit.probabilities.flags.writeable
    interval = ks.score_audit(audit, {row: y[row % 600] for row in audit.rows}).class_counts[2]
    assert interval.lower <= 200 <= interval.upper


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_build_graph_finds_a_non_finite_value_outside_its_sample(use_compact_storage, value, dtype):
    use_compact_storage()
    x = np.random.default_rng(0).normal(size=(30_000, 4)).astype(dtype)
    x[20_001, 2] = value
    with pytest.raises(ks.InputError, match=r"NaN or infinity at \[20001, 2\]"):
        build_graph(x)


def test_fit_collection_does_not_copy_a_large_collection(use_compact_storage, monkeypatch):
    use_compact_storage()
    monkeypatch.setattr("kshot_jax.array_ops.count_usable_cores", lambda: 2)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40_000, 8), np.float32) @ rng.standard_normal((8, 256), np.float32)
    x[5] = 1e30
    tracemalloc.start()
    ks.fit_collection(x, {0: "a"}, {"b": x[1]}, examples=(x[:1] + 1, ["b"]))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < x.nbytes / 2
