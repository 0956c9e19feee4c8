import chex
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from sklearn.linear_model import LogisticRegression

from kshot_jax import Map
from kshot_jax.softmax.newton_cg import solve_softmax_map


class SolveSoftmaxMapTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(3, 20)  # The solver uses the Gram matrix only with more features than examples.
    def test_solve_softmax_map_matches_scikit_learn_with_weights(self, feature_count):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(9, feature_count))
        y = np.arange(9) % 3
        weights = rng.uniform(0.5, 2, 9)
        solve = self.variant(lambda x, targets: solve_softmax_map(x, targets, Map()))
        result = solve(jnp.asarray(x), jnp.asarray(np.eye(3)[:, y] * weights))
        expected = LogisticRegression(fit_intercept=False, tol=1e-10).fit(x, y, weights).coef_
        np.testing.assert_allclose(result.position, expected, atol=1e-3)
