import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
from absl.testing import parameterized
from scipy import special, stats

import kshot_jax as ks
from kshot_jax.softmax.heads import Head, compute_logits
from kshot_jax.softmax.likelihood import compute_likelihood_and_gradient
from kshot_jax.softmax.log_joint import build_log_joint
from kshot_jax.softmax.retraining.multiset import retrain_heads

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 4)).astype(np.float32)
TARGETS = np.eye(3, dtype=np.float32)[np.arange(6) % 3]


def compute_reference_logits(layers):
    outputs = X @ layers[0][:, :-1].T + layers[0][:, -1]
    for rows in layers[1:]:
        outputs = np.where(outputs > 0, outputs, np.expm1(outputs)) @ rows[:, :-1].T + rows[:, -1]
    return outputs


class HeadTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_compute_logits_matches_numpy(self):
        layers = jax.tree.map(lambda rows: rows + 0.1, Head(3, (5,)).init(jax.random.key(0), X)["params"]["layers"])
        np.testing.assert_allclose(self.variant(compute_logits)(layers, X), compute_reference_logits(layers), atol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(((),), ((2,),))
    def test_build_log_joint_matches_scipy_up_to_a_constant(self, hidden):
        priors = [ks.isotropic_prior(0.5) for _ in range(len(hidden) + 1)]

        @self.variant
        def evaluate(key):
            joint = build_log_joint(priors, hidden, X, TARGETS, sampling=True, weight_space=True)
            z = jax.random.normal(key, (3, len(joint.target.scale)))
            return jax.vmap(joint.target.log_prob)(z), joint.to_layers(key, z)

        log_probs, draws = jax.device_get(evaluate(jax.random.key(0)))
        expected = [
            np.sum(TARGETS * special.log_softmax(compute_reference_logits(layers), axis=1))
            + sum(stats.norm(0, 0.5**0.5).logpdf(rows).sum() for rows in layers)
            for layers in zip(*draws, strict=True)
        ]
        np.testing.assert_allclose(np.diff(log_probs), np.diff(expected), atol=1e-4)

    @chex.variants(with_jit=True, without_jit=True)
    def test_compute_likelihood_and_gradient_resolves_a_value_near_zero_at_large_logits(self):
        arguments = (np.float32([[1000], [992]]), np.float32([[1], [0]]), np.float32([1]))
        value, _ = self.variant(compute_likelihood_and_gradient)(*arguments)
        assert float(value) == pytest.approx(-np.log1p(np.exp(-8)), rel=1e-3)


class HeadAppliedError(Exception):
    pass


def abort_on_head(method, args, kwargs, context):
    if isinstance(context.module, Head) and context.method_name == "__call__":
        raise HeadAppliedError
    return method(*args, **kwargs)


@pytest.mark.parametrize("hidden", [(), (2,)])
def test_head_is_applied_in_the_log_joint_and_in_retraining(hidden):
    priors = [ks.isotropic_prior(0.5) for _ in range(len(hidden) + 1)]
    target = build_log_joint(priors, hidden, X, TARGETS, sampling=False, weight_space=True).target
    with nn.intercept_methods(abort_on_head):
        with pytest.raises(HeadAppliedError):
            target.log_prob(target.scale)
        with pytest.raises(HeadAppliedError):
            retrain_heads(X, TARGETS.argmax(axis=1), np.array([[0, 1, 2]]), priors, hidden)
