import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from kshot_jax.collection import search
from kshot_jax.collection.search import (
    build_search_graph,
    compute_example_terms,
    compute_text_terms,
    load_search_hyperparameters,
    search_rows,
)
from kshot_jax.errors import InputError

FEATURE_COUNT = 48
RARE_COUNT = 8


def normalize(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


def draw_collection(row_count=300, nuisance_scale=4.0, seed=0):
    """Return unit rows whose first RARE_COUNT are a class, under a strong nuisance in 4 directions, and its mean."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(6, FEATURE_COUNT))
    y = np.append(np.zeros(RARE_COUNT, int), rng.integers(1, 6, row_count - RARE_COUNT))
    nuisance = nuisance_scale * rng.normal(size=(row_count, 4)) @ rng.normal(size=(4, FEATURE_COUNT)) / 2
    return normalize(5 + means[y] + nuisance + 0.5 * rng.normal(size=(row_count, FEATURE_COUNT))), normalize(means[0])


def compute_recall(rows):
    return np.mean(rows[:RARE_COUNT] < RARE_COUNT)


@pytest.mark.parametrize("row_count", [300, 1500])
def test_search_rows_finds_a_rare_class_that_cosine_similarity_misses(row_count):
    features, vector = draw_collection(row_count, nuisance_scale=2)
    assert compute_recall(np.argsort(-features @ vector)) < 0.9
    assert compute_recall(search_rows(features, None, [0]).rows) > compute_recall(np.argsort(-features @ features[0]))
    assert compute_recall(search_rows(features, vector).rows) == 1


def test_search_rows_follows_a_chain_of_neighbors():
    rng = np.random.default_rng(0)
    background = rng.normal(size=(100, FEATURE_COUNT))
    angles = np.linspace(0, np.pi / 2, 12)[:, None]
    start, end = rng.normal(size=(2, FEATURE_COUNT))
    features = normalize(np.vstack([np.cos(angles) * start + np.sin(angles) * end, background]))
    assert 11 not in np.argsort(-features @ features[0])[:12]
    assert set(search_rows(features, None, [0]).rows[:12]) == set(range(12))


def test_search_rows_combines_a_text_with_an_example():
    rng = np.random.default_rng(0)
    colors, shapes = rng.normal(size=(2, 4, FEATURE_COUNT))
    indices = np.arange(160)
    features = normalize(colors[indices % 4] + shapes[indices // 4 % 4] + rng.normal(size=(160, FEATURE_COUNT)))
    # The example has shape 0 and a color that no row has, and the text asks for color 0.
    example = normalize(shapes[:1] + rng.normal(size=FEATURE_COUNT))
    queries = (normalize(colors[0]), example), (normalize(colors[0]), None), (None, example)
    joint, *separate = (np.mean(search_rows(features, text, (), rows).rows[:10] % 16 == 0) for text, rows in queries)
    assert joint > max(separate)


def test_compute_terms_match_dense_formulas():
    features, vector = draw_collection(60)
    settings = load_search_hyperparameters().graph
    graph = build_search_graph(features, settings)
    centered = features.astype(float) - features.mean(axis=0)
    scatter = centered.T @ centered / np.mean(np.sum(centered**2, axis=1))
    kernel = centered @ np.linalg.solve(np.eye(FEATURE_COUNT) + scatter / settings.image_prior_count, centered.T)
    cosines = kernel / np.sqrt(np.outer(kernel.diagonal(), kernel.diagonal())) - 2 * np.eye(60)
    is_neighbor = cosines >= np.sort(cosines, axis=1)[:, [-round(settings.neighbor_rate * 60**0.5)]]
    directed = is_neighbor * (cosines.clip(0) ** settings.similarity_exponent + 1e-6)
    adjacency = directed + directed.T
    degrees = adjacency.sum(axis=1)
    continuation = settings.diffusion_length / (1 + settings.diffusion_length)
    affinity = np.linalg.inv(np.eye(60) - continuation * adjacency / np.sqrt(np.outer(degrees, degrees)))
    walk = (1 - continuation) * np.linalg.inv(np.eye(60) - continuation * adjacency / degrees[:, None])
    direction = np.linalg.solve(np.eye(FEATURE_COUNT) + scatter / settings.text_prior_count, vector)
    text_scores = scipy.stats.zscore(centered @ direction)

    example_terms = compute_example_terms(graph, np.eye(60, dtype=np.float32)[:1])[0]
    text_terms = compute_text_terms(graph, vector[None])[0]
    np.testing.assert_allclose(example_terms[:, 2], np.log1p(affinity[0] / settings.min_affinity), atol=1e-2)
    np.testing.assert_allclose(example_terms[:, 3], scipy.stats.zscore((is_neighbor * cosines).sum(axis=1)), atol=1e-3)
    np.testing.assert_allclose(text_terms[:, :2].T, [text_scores, walk @ text_scores], atol=1e-3)


@pytest.mark.parametrize("row_count", [6, 9, 15])
def test_search_rows_ranks_a_tiny_collection(row_count):
    rng = np.random.default_rng(0)
    means = rng.normal(size=(3, FEATURE_COUNT))
    features = normalize(
        3 + means[np.arange(row_count + 1) % 3] + 0.5 * rng.normal(size=(row_count + 1, FEATURE_COUNT))
    )
    expected = set(range(0, row_count, 3))
    assert set(search_rows(features[:-1], example_features=features[-1:]).rows[: len(expected)]) == expected
    assert set(search_rows(features[:-1], normalize(means[0])).rows[: len(expected)]) == expected


@given(st.integers(1, 40), st.integers(1, 3), st.booleans(), st.sampled_from([np.float16, np.float32]), st.data())
def test_search_rows_returns_each_row_once_by_descending_score(row_count, distinct_count, has_text, dtype, data):
    rng = np.random.default_rng(row_count)
    features = rng.normal(size=(distinct_count**3, 5)).astype(dtype)[np.arange(row_count) % distinct_count**3]
    indices = st.integers(0, row_count - 1)
    examples = data.draw(st.lists(indices, min_size=0 if has_text else 1, max_size=3, unique=True))
    excluded = data.draw(st.sets(indices))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "SHORTLIST_SIZE", 12)
        rows, scores = search_rows(features, np.ones(5) if has_text else None, examples, None, list(excluded))
    assert rows[: len(examples)].tolist() == examples
    assert sorted(rows) == sorted(set(range(row_count)) - excluded | set(examples))
    assert np.isfinite(scores).all()
    assert (np.diff(scores) <= 0).all()


@pytest.mark.parametrize(("example_rows", "message"), [([], "got neither"), (range(501), "at most 500")])
def test_search_rows_refuses_a_query_outside_its_limits(example_rows, message):
    with pytest.raises(InputError, match=message):
        search_rows(np.ones((600, 2)), None, example_rows)
