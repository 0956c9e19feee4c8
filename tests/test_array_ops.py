import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.preprocessing import normalize

from kshot_jax import array_ops

with_each_library = pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])


@given(size=st.integers(1, 130))
def test_invert_positive_definite_matches_numpy(size):
    rows = np.random.default_rng(size).normal(size=(size, size))
    matrix = rows @ rows.T + np.eye(size)
    np.testing.assert_allclose(array_ops.invert_positive_definite(matrix), np.linalg.inv(matrix), atol=1e-9)


@with_each_library
@pytest.mark.parametrize("class_count", [3, 70])
def test_sum_by_class_matches_a_loop(class_count, convert):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(90, 4))
    y = rng.integers(class_count, size=90)
    weights = rng.random(90)
    expected = [weights[y == label] @ values[y == label] for label in range(class_count)]
    actual = array_ops.sum_by_class(convert(values), convert(y), convert(weights), class_count)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@with_each_library
def test_normalizations_match_scipy_and_scikit_learn(convert):
    x = np.float32([[0, 0, 0], [3, -4, 200]])
    np.testing.assert_allclose(array_ops.l2_normalize(convert(x)), normalize(x), atol=1e-6)
    np.testing.assert_allclose(array_ops.softmax(convert(x)), special.softmax(x, axis=1), atol=1e-6)
    np.testing.assert_allclose(array_ops.log_softmax(convert(x)), special.log_softmax(x, axis=1), atol=1e-5)


@with_each_library
@pytest.mark.parametrize("threaded", [False, True])
def test_apply_in_chunks_concatenates_each_result_in_order(convert, threaded):
    rows = np.arange(22.0).reshape(11, 2)
    doubled, sums = array_ops.apply_in_chunks(lambda chunk: (2 * chunk, chunk.sum(axis=1)), convert(rows), 4, threaded)
    np.testing.assert_array_equal(doubled, 2 * rows)
    np.testing.assert_array_equal(sums, rows.sum(axis=1))
