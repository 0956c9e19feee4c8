import numpy as np
import pytest

from kshot_jax.collection.cells import smooth_embedding
from kshot_jax.collection.graph import build_graph
from kshot_jax.collection.projection import find_blocks


def test_find_blocks_splits_after_each_normalized_embedding():
    rng = np.random.default_rng(0)
    first, second = (rng.normal(size=(100, width)) for width in (40, 24))
    normalized = [
        length * block / np.linalg.norm(block, axis=1, keepdims=True) for block, length in [(first, 1), (second, 0.3)]
    ]
    rows = np.hstack([*normalized, rng.normal(size=(100, 20)) / 10]).astype(np.float16)
    assert find_blocks(rows) == [slice(0, 40), slice(40, 64), slice(64, 84)]


@pytest.mark.parametrize(
    "rows",
    [
        np.random.default_rng(0).normal(size=(100, 200)),
        np.random.default_rng(0).normal(size=(100, 200)) + 1e4,
        np.random.default_rng(0).choice([-1.0, 1.0], (100, 200)),
        np.zeros((100, 200)),
    ],
    ids=["normal", "offset", "signs", "zeros"],
)
def test_find_blocks_keeps_other_features_whole(rows):
    assert find_blocks(rows) == [slice(0, 200)]


def test_smooth_embedding_matches_the_random_walk_series():
    rng = np.random.default_rng(0)
    embedding = rng.normal(size=(20, 3)).astype(np.float32)
    neighbors = np.array([rng.choice(20, 4, replace=False) for _ in range(20)])
    directed = np.eye(20)[neighbors].mean(axis=1)
    transitions = (directed + directed.T) / (directed + directed.T).sum(axis=1, keepdims=True)
    walks = sum(0.75**step * directed @ np.linalg.matrix_power(transitions, step - 1) for step in range(1, 80))
    expected = embedding + walks @ embedding
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(smooth_embedding(embedding, neighbors, np.full((20, 4), 0.25), 3.0), expected, atol=1e-5)


def test_build_graph_keeps_a_rare_class_together_across_cells(make_collection):
    x, y, _ = make_collection([2000, 1500, 1000, 20])
    neighbors = build_graph(x).neighbors
    assert np.mean(y[neighbors[y == 3]] == 3) > 0.9


def test_build_graph_partitions_identical_rows():
    assert np.isfinite(build_graph(np.ones((2500, 3))).embedding).all()
