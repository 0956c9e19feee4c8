import chex
import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import rosen

from kshot_jax.inference.lbfgs import minimize


class MinimizeTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_minimize_solves_rosenbrock_from_each_start(self):
        loss = jax.vmap(jax.value_and_grad(lambda z, _: jnp.sum(100 * (z[1:] - z[:-1] ** 2) ** 2 + (1 - z[:-1]) ** 2)))
        result = self.variant(lambda start: minimize(loss, start, 1e-3, 500))(jnp.array([[-1.2, 1], [3, -3], [1, 1]]))
        assert result.converged.all()
        assert result.steps[2] == 1
        assert max(map(rosen, np.asarray(result.position))) < 1e-4

    @chex.variants(with_jit=True, without_jit=True)
    def test_minimize_soft_thresholds_an_l1_term_exactly(self):
        center = jnp.array([3.0, -0.5, 0.2, -2.0])
        loss = jax.value_and_grad(lambda z, _: 0.5 * jnp.sum((z - center) ** 2))
        result = self.variant(lambda l1: minimize(loss, jnp.ones(4), 1e-5, 100, l1))(jnp.array([1.0, 1, 0, 1]))
        np.testing.assert_allclose(result.position, [2, 0, 0.2, -1], atol=1e-4)
        assert result.position[1] == 0


def test_minimize_ignores_the_objective_of_converged_problems():
    def loss(z, is_active):
        return jnp.where(is_active, jnp.sum((z - 3) ** 2, axis=-1), 0), jnp.where(is_active[:, None], 2 * (z - 3), 7)

    result = minimize(loss, jnp.ones((2, 2)), 1e-4, 50, is_converged=jnp.array([True, False]))
    np.testing.assert_allclose(result.position, [[1, 1], [3, 3]], atol=1e-3)
    assert result.converged.all()
    assert result.steps[0] == 0


def test_minimize_isolates_a_nan_problem():
    def solve(center):
        return minimize(jax.value_and_grad(lambda z, _: jnp.sum((z - center) ** 2)), jnp.zeros(2), 1e-4, 50)

    result = jax.vmap(solve)(jnp.array([[1.0, 2.0], [jnp.nan, 0.0]]))
    assert result.converged.tolist() == [True, False]
    np.testing.assert_allclose(result.position[0], [1, 2], atol=1e-3)


def test_minimize_does_not_report_convergence_under_an_indefinite_preconditioner():
    loss = jax.value_and_grad(lambda z, _: jnp.sum((z - 3) ** 2))
    assert not minimize(loss, jnp.ones(2), 1e-4, 0, precondition=jnp.negative).converged
