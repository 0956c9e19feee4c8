import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kshot_jax as ks

LABEL_ENCODINGS = {
    "integers": lambda y: 7 * y - 9,
    "text": lambda y: np.array(["é", "b b", "", "10", "9", "B", *map(chr, range(0x4E00, 0x4E40))])[y],
    "objects": lambda y: np.array([f"class {label}" for label in y], object),
    "whole floats": lambda y: y * 2.0,
    "bytes": lambda y: y.astype(np.uint8),
}
TASK_STRATEGIES = {"class_sizes": st.lists(st.integers(1, 25), min_size=2, max_size=6), "seed": st.integers(0, 1000)}
AFFINE_STRATEGIES = {"exponent": st.integers(-6, 6), "offset": st.sampled_from([0, -3, 1e3])}


def make_synthetic_task(class_sizes, seed, feature_count=12):
    rng = np.random.default_rng(seed)
    y = np.repeat(np.arange(len(class_sizes)), class_sizes)
    return (
        rng.normal(size=(len(class_sizes), feature_count))[y] + rng.normal(size=(len(y), feature_count)),
        y,
        rng.normal(size=(4, feature_count)),
    )


def assert_probabilities(probabilities):
    assert np.isfinite(probabilities).all()
    assert probabilities.min() >= 0
    np.testing.assert_allclose(probabilities.sum(axis=-1), 1, atol=1e-5)


@pytest.mark.parametrize("prior_name", ["learned", "isotropic", "none"])
@given(**TASK_STRATEGIES, encoding=st.sampled_from(list(LABEL_ENCODINGS)))
def test_predict_proba_is_invariant_to_row_order_and_label_encoding(learned, prior_name, class_sizes, seed, encoding):
    prior = {"learned": learned, "isotropic": ks.isotropic_prior(0.3), "none": None}[prior_name]
    x, y, queries = make_synthetic_task(class_sizes, seed)
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(y))
    names = LABEL_ENCODINGS[encoding](rng.permutation(len(class_sizes)))
    model = ks.KShotClassifier(prior).fit(x[order], names[y[order]])
    columns = [model.classes_.tolist().index(name) for name in names]
    expected = ks.KShotClassifier(prior).fit(x, y).predict_proba(queries)
    np.testing.assert_allclose(model.predict_proba(queries)[:, columns], expected, atol=1e-3)


@pytest.mark.parametrize("prior_name", ["learned", "isotropic", "none"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "error::RuntimeWarning")
@given(**TASK_STRATEGIES, **AFFINE_STRATEGIES, dtype=st.sampled_from([np.float32, np.float64]))
@example(class_sizes=[11, 12, 2, 6, 9], seed=2, exponent=2, offset=1000.0, dtype=np.float32)
def test_predict_proba_is_normalized_at_any_feature_scale(
    learned, prior_name, class_sizes, seed, exponent, offset, dtype
):
    prior = {"learned": learned, "isotropic": ks.isotropic_prior(0.3), "none": None}[prior_name]
    x, y, queries = make_synthetic_task(class_sizes, seed)
    x, queries = (dtype((array + offset) * 10.0**exponent) for array in (x, queries))
    assert_probabilities(ks.KShotClassifier(prior).fit(x, y).predict_proba(queries))


@pytest.mark.filterwarnings("ignore:.*did not converge")
@given(**AFFINE_STRATEGIES, seed=st.integers(0, 1000))
def test_predict_episodes_and_retrain_sets_are_finite_at_any_feature_scale(exponent, offset, seed):
    x, y, queries = make_synthetic_task([3, 3, 3], seed)
    x, queries = ((array + offset) * 10.0**exponent for array in (x, queries))
    assert_probabilities(np.exp(ks.predict_episodes(x[None], y[None], queries[None], ks.isotropic_prior(1.0))))
    for features in (x, x[:, :4]):  # The first is solved in the span, and the second by tiles.
        assert np.isfinite(ks.retrain_sets(features, y, [[0, 2]], ks.isotropic_prior(1.0))).all()


@settings(max_examples=4)
@given(exponent=st.sampled_from([6, -6]), offset=st.sampled_from([1e3, -3]))
def test_learn_prior_is_invariant_to_feature_scale_and_offset(blobs, learned, exponent, offset):
    def transform(x):
        return (x + offset) * 10.0**exponent

    base_x, base_y = blobs(40, 25)
    x, y = blobs(4, 3, seed=1)
    model = ks.KShotClassifier(ks.learn_prior(transform(base_x), base_y)).fit(transform(x), y)
    expected = ks.KShotClassifier(learned).fit(x, y).predict_proba(x + 1)
    np.testing.assert_allclose(model.predict_proba(transform(x + 1)), expected, atol=5e-3)


def test_predict_proba_is_permutation_invariant_with_many_classes():
    x, y, queries = make_synthetic_task([6] * 80, 0)
    rng = np.random.default_rng(0)
    order = rng.permutation(len(y))
    names = rng.permutation(80)
    shuffled = ks.KShotClassifier().fit(x[order], names[y[order]]).predict_proba(queries)[:, names]
    np.testing.assert_allclose(shuffled, ks.KShotClassifier().fit(x, y).predict_proba(queries), atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="The memory limit is read from /proc.")
def test_loaders_handle_corrupted_files_within_a_memory_limit(tmp_path, python):
    process = python(Path(__file__).with_name("damage_files.py"), tmp_path)
    assert (process.returncode, process.stdout) == (0, ""), process.stderr
