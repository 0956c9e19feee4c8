import itertools

import chex
import jax
import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

import kshot_jax as ks
from kshot_jax.priors.base import float32
from kshot_jax.priors.laplace import Laplace
from kshot_jax.priors.student import StudentT
from kshot_jax.softmax.heads import compute_logits
from kshot_jax.softmax.retraining import multiset
from kshot_jax.softmax.retraining.multiset import draw_sets, retrain_heads
from kshot_jax.softmax.retraining.pair_preconditioning import build_pair_preconditioner
from kshot_jax.softmax.retraining.tile_likelihood import Block, evaluate_linear_tile

# Tests that use these sets share one compiled program.
SETS = np.array([list(classes) for classes in ("abc", "gfa", "cba", "age", "fdb")])


@pytest.fixture(scope="module")
def imbalanced_data(blobs):
    x, y = blobs(7, 90)
    indices = np.flatnonzero(np.arange(len(y)) % 90 < np.array([90, 1, 30, 7, 55, 20, 12])[y])
    indices = np.random.default_rng(0).permutation(indices)
    return x[indices] + 2, np.array(list("gfedcba"))[y[indices]]


def fit_with_scikit_learn(x, y, classes, variance):
    mask = np.isin(y, classes)
    reference = LogisticRegression(alpha=1 / variance, fit_intercept=False, tol=1e-10, solver="newton-cg")
    reference.fit(np.column_stack([x[mask], np.ones(mask.sum())]), y[mask])
    return reference.coef_[np.searchsorted(reference.classes_, classes)]


def test_retrain_sets_matches_scikit_learn_on_imbalanced_classes(imbalanced_data):
    x, y = imbalanced_data
    layers = ks.retrain_sets(x, y, SETS, prior=ks.isotropic_prior(0.5))
    chex.assert_shape(layers, (5, 3, 13))
    for rows, classes in zip(layers, SETS, strict=True):
        expected = fit_with_scikit_learn(x, y, classes, 0.5)
        assert np.linalg.norm(rows - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("prior", [StudentT(*float32(0.1, 0.5, 30)), Laplace(*float32(0, 0.3))])
def test_retrain_sets_matches_the_k_shot_map_under_other_priors(imbalanced_data, prior):
    x, y = imbalanced_data
    mask = np.isin(y, list("ace"))
    rows = ks.retrain_sets(x, y, [list("ace")], prior)[0]
    classifier = ks.KShotClassifier(prior).fit(x[mask], y[mask])
    np.testing.assert_allclose(rows, np.column_stack([classifier.coef_, classifier.intercept_]), atol=0.02)


def test_retrain_heads_separates_nonlinear_classes_with_a_hidden_layer():
    x = np.random.default_rng(0).uniform(-2, 2, (300, 2)).astype(np.float32)
    y = (np.abs(x[:, 0]) > 1).astype(int)
    prior = ks.isotropic_prior(4.0)
    result = retrain_heads(x, y, np.array([[0, 1], [1, 0]]), [prior, prior], hidden=(4,), seed=-1)
    for index, labels in enumerate((y, 1 - y)):
        assert np.mean(compute_logits([rows[index] for rows in result.layers], x).argmax(axis=1) == labels) > 0.95


def test_draw_sets_balances_classes_and_repeats_none_within_a_set():
    sets = draw_sets(np.random.default_rng(0), np.arange(80), 1000, 5)
    assert np.ptp(np.bincount(sets.ravel())) <= 1
    assert np.diff(np.sort(sets)).all()


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ([["a", "z"]], "class z"),
        ([["a", "a"]], "twice"),
        (["a", "b"], "shape"),
        ([["a", "b"], ["a", "b", "c"]], "different sizes"),
    ],
)
def test_retrain_sets_rejects_invalid_sets(imbalanced_data, sets, message):
    with pytest.raises(ks.InputError, match=message):
        ks.retrain_sets(*imbalanced_data, sets, ks.isotropic_prior(1.0))


def test_retrain_sets_gives_the_same_rows_in_the_accelerator_layout(imbalanced_data, monkeypatch):
    arguments = (*imbalanced_data, SETS, ks.isotropic_prior(0.5))
    expected = ks.retrain_sets(*arguments)
    monkeypatch.setattr(multiset, "is_cpu_backend", lambda: False)
    np.testing.assert_allclose(ks.retrain_sets(*arguments), expected, atol=2e-3)


def test_retrain_sets_result_is_independent_of_the_other_sets(imbalanced_data):
    rows = ks.retrain_sets(*imbalanced_data, SETS, ks.isotropic_prior(5.0))[1]
    expected = ks.retrain_sets(*imbalanced_data, SETS[1:2], ks.isotropic_prior(5.0))[0]
    assert np.linalg.norm(rows - expected) < 2e-3 * np.linalg.norm(expected)


def test_retrain_heads_stops_at_max_steps(imbalanced_data):
    x = imbalanced_data[0].astype(np.float32)
    y = np.unique(imbalanced_data[1], return_inverse=True)[1]
    result = retrain_heads(x, y, np.array([[0, 4, 6]]), [ks.isotropic_prior(50.0)], method=ks.Map(1e-6, 10))
    assert not result.converged[0]
    assert result.steps[0] <= 12  # Each of the two rounds also evaluates its initial position.


def test_retrain_sets_gives_the_same_rows_with_more_features_than_examples(imbalanced_data):
    x, y = imbalanced_data
    prior = ks.isotropic_prior(0.5)
    layers = ks.retrain_sets(np.pad(x, ((0, 0), (200, 0))), y, SETS, prior)
    np.testing.assert_allclose(layers[..., 200:], ks.retrain_sets(x, y, SETS, prior), atol=2e-3)


@pytest.mark.parametrize("variance", [0.05, 100.0])
def test_retrain_sets_matches_scikit_learn_with_subsampling_and_narrow_tiles(blobs, variance):
    """Many sets per class and many examples per feature select the pair preconditioner and all three tile shapes."""
    x, y = blobs(6, 80)
    x = (x + np.random.default_rng(0).normal(2, 2, x.shape))[30:]
    y = y[30:]
    sets = draw_sets(np.random.default_rng(0), np.arange(6), 96, 4)
    layers = ks.retrain_sets(x, y, sets, ks.isotropic_prior(variance))
    for rows, classes in zip(layers[::12], sets[::12], strict=True):
        expected = fit_with_scikit_learn(x, y, classes, variance)
        assert np.linalg.norm(rows - expected) < 2e-3 * np.linalg.norm(expected)


def test_build_pair_preconditioner_inverts_the_modeled_hessian():
    rng = np.random.default_rng(0)
    variances = rng.random(6)
    statistics = rng.random((1, 4, 3, 7))
    hessian = np.eye(24)
    for first, second in itertools.combinations(range(4), 2):
        *sums, mass = statistics[0, first, (second - first) - 1] + statistics[0, second, (first - second) % 4 - 1]
        edge = np.eye(4)[first] - np.eye(4)[second]
        hessian += np.kron(np.outer(edge, edge), mass * np.diag(variances) + np.outer(sums, sums) / mass)
    vector = rng.normal(size=(1, 24))
    result = jax.jit(lambda *arrays: build_pair_preconditioner(*arrays[:2])(arrays[2]))(variances, statistics, vector)
    np.testing.assert_allclose(result @ hessian, vector, atol=2e-3)


def test_evaluate_linear_tile_is_exact_for_logits_that_overflow_float32():
    rows = np.array([[0.0], [300], [299], [-5]], np.float32)[:, None]
    features = np.array([[1.0], [0.07], [-0.1]], np.float32)
    terms = jax.jit(evaluate_linear_tile)(rows, Block(features, np.zeros(3), np.ones(3)))
    log_probs = special.log_softmax(rows[:, 0] @ features.T.astype(float), axis=0)
    np.testing.assert_allclose(terms.values[0], log_probs[0].sum(), rtol=1e-6)
    np.testing.assert_allclose(terms.residuals[:, 0], np.eye(4)[:, :1] - np.exp(log_probs), atol=1e-5)


def test_retrain_heads_uses_one_shape_for_all_draws_of_sets(monkeypatch):
    shapes = set()

    def record_shapes(function, settings, shared, items, *_):
        shapes.add(tuple(leaf.shape for leaf in jax.tree.leaves(items)))
        raise StopIteration

    monkeypatch.setattr(multiset, "map_chunks", record_shapes)
    monkeypatch.setattr(multiset, "count_workers", lambda: 2)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(240, 2)).astype(np.float32)
    for _ in range(10):
        sets = draw_sets(rng, rng.permutation(80)[:10], 125, 5)
        with pytest.raises(StopIteration):
            retrain_heads(x, np.arange(240) % 80, sets, [ks.isotropic_prior(1.0)])
    assert len(shapes) == 1
