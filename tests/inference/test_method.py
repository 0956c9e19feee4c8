import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kshot_jax import Adam, Advi, InputError, Map, Nuts
from kshot_jax.inference.target import Target

MEAN = np.array([1.0, -2.0])
COVARIANCE = np.array([[1.0, 0.8], [0.8, 1.0]])
TARGET = Target(
    lambda z: -0.5 * (z - MEAN) @ np.linalg.inv(COVARIANCE) @ (z - MEAN), lambda key: jnp.zeros(2), np.ones(2)
)


@pytest.mark.parametrize(
    ("method", "expected_covariance"),
    [
        (Map(), np.zeros((2, 2))),
        (Adam(), np.zeros((2, 2))),
        (Nuts(draws=6000), COVARIANCE),
        (Advi(full_rank=True, steps=3000, draws=4000), COVARIANCE),
        (Advi(steps=3000, draws=4000), 0.36 * np.eye(2)),  # Mean-field ADVI matches the conditional variances.
    ],
)
def test_run_recovers_a_gaussian(method, expected_covariance):
    result = jax.jit(lambda key: method.run(key, TARGET))(jax.random.key(0))
    draws = np.asarray(result.positions).reshape(method.total_draws, 2)
    assert result.converged
    np.testing.assert_allclose(draws.mean(axis=0), MEAN, atol=0.12)
    np.testing.assert_allclose(np.cov(draws.T, ddof=0), expected_covariance, atol=0.15)


def test_nuts_run_applies_the_depth_limit_and_reports_each_draws_log_prob():
    method = Nuts(warmup=30, draws=59, chains=3, first_tree_depth=5, max_tree_depth=1)
    result = jax.jit(lambda key: method.run(key, TARGET))(jax.random.key(0))
    assert result.positions.shape == (3, 20, 2)
    assert result.steps == 3 * (30 + 20)
    assert result.saturated == 60
    np.testing.assert_allclose(result.log_probs, jax.vmap(jax.vmap(TARGET.log_prob))(result.positions), atol=1e-4)


@pytest.mark.parametrize(
    ("method_type", "settings", "message"),
    [
        (Nuts, {"chains": 0}, "chains must be an integer > 0, got 0"),
        (Nuts, {"draws": 3}, "got draws=3, chains=4"),
        (Nuts, {"warmup": 2.5}, "warmup must be an integer"),
        (Nuts, {"target_accept_prob": 1.0}, "must be < 1"),
        (Map, {"tolerance": float("nan")}, "tolerance must be a number > 0"),
        (Advi, {"steps": "10"}, "steps must be an integer"),
    ],
)
def test_method_rejects_invalid_settings(method_type, settings, message):
    with pytest.raises(InputError, match=message):
        method_type(**settings)
