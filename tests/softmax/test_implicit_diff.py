import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import kshot_jax as ks
from kshot_jax.priors.base import float32
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.priors.laplace import Laplace
from kshot_jax.priors.mixture import Mixture
from kshot_jax.softmax.posterior import compute_predictive_log_probs, fit_layers

RNG = np.random.default_rng(0)
X, QUERIES, WEIGHTS = float32(RNG.normal(size=(4, 5)), RNG.normal(size=(3, 5)), [1, 0.5, 2, 1.5])
ONE_HOT = np.eye(3, dtype=np.float32)[[0, 1, 2, 0]]
MEANS = 0.3 * RNG.normal(size=(2, 6))
ROOTS = np.linalg.cholesky([np.cov(RNG.normal(size=(6, 30))) for _ in range(2)])
PRIORS = {
    "gaussian": Gaussian(*float32(MEANS[0], ROOTS[0])),
    "laplace": Laplace(*float32(MEANS[0], 1.5)),
    "mixture": Mixture(*float32(np.log([0.4, 0.6]), MEANS, ROOTS)),
}
MAP = ks.Map(tolerance=1e-6)


def compute_query_loss(prior, x, weights, queries=QUERIES, method=MAP):
    layers, _ = fit_layers(jax.random.key(0), [prior], (), method, x, ONE_HOT * weights[:, None])
    return -jnp.trace(compute_predictive_log_probs(layers, queries))


@pytest.mark.parametrize("name", PRIORS)
def test_fit_layers_gradient_matches_finite_differences(name):
    rng = np.random.default_rng(1)
    arguments = (PRIORS[name], X, WEIGHTS)
    leaves, structure = jax.tree.flatten(arguments)
    value_and_grad = jax.jit(jax.value_and_grad(compute_query_loss, argnums=(0, 1, 2)))

    def compute_perturbed_loss(index, step):
        return value_and_grad(*structure.unflatten([*leaves[:index], leaves[index] + step, *leaves[index + 1 :]]))[0]

    for index, gradient in enumerate(jax.tree.leaves(value_and_grad(*arguments)[1])):
        step = np.float32(3e-3 * rng.normal(size=gradient.shape) * (leaves[index] != 0))
        expected = float(compute_perturbed_loss(index, step) - compute_perturbed_loss(index, -step)) / 2
        assert np.vdot(gradient, step) == pytest.approx(expected, rel=0.03, abs=2e-5)


def test_fit_layers_gradient_under_vmap_matches_a_float64_fit():
    def compute_reference_loss(x):
        inputs = np.column_stack([x, np.ones(len(x))])

        def objective(flat):
            log_probs = special.log_softmax(inputs @ flat.reshape(3, 6).T, axis=1)
            return -np.sum(ONE_HOT * WEIGHTS[:, None] * log_probs) - stats.norm.logpdf(flat).sum()

        rows = optimize.minimize(objective, np.zeros(18), jac="3-point", tol=1e-9).x.reshape(3, 6)
        return -np.trace(special.log_softmax(QUERIES @ rows[:, :-1].T + rows[:, -1], axis=1))

    batch = np.stack([X, 2 * X])
    step = 1e-3 * np.random.default_rng(2).normal(size=X.shape)
    gradients = jax.jit(jax.vmap(jax.grad(lambda x: compute_query_loss(ks.isotropic_prior(1.0), x, WEIGHTS))))(batch)
    expected = [(compute_reference_loss(x + step) - compute_reference_loss(x - step)) / 2 for x in batch]
    np.testing.assert_allclose(np.sum(gradients * step, axis=(1, 2)), expected, rtol=0.01)


@pytest.mark.parametrize("method", [ks.Nuts(4, 16), ks.Advi(steps=4, draws=4)])
def test_fit_layers_with_a_sampler_is_differentiable_only_in_the_queries(method):
    def loss(x, queries):
        return compute_query_loss(PRIORS["gaussian"], x, WEIGHTS, queries, method)

    with pytest.raises(ks.InputError, match="Only a MAP fit"):
        jax.eval_shape(jax.grad(loss, argnums=0), X, QUERIES)
    assert jax.eval_shape(jax.grad(loss, argnums=1), X, QUERIES).shape == QUERIES.shape
