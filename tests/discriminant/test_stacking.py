import numpy as np
import pytest
from scipy import optimize

import kshot_jax as ks
from kshot_jax.discriminant import stacking

from .synthetic import (
    average_over_tasks,
    compute_accuracy,
    compute_confidence,
    fit_and_predict,
    make_synthetic_task,
    override_intercepts,
)


def assert_mode_matches_scipy(objective):
    expected = optimize.minimize(lambda log_weights: -objective.log_prob(log_weights), objective.prior_mean).x
    mode = stacking.find_mode(objective)
    assert mode.converged
    np.testing.assert_allclose(mode.log_weights, expected, atol=0.01)


def test_find_mode_matches_scipy():
    rng = np.random.default_rng(0)
    targets = np.eye(4)[rng.integers(4, size=200)]
    scores = rng.normal(size=(2, 200, 4)) + np.array([1.5, 0.4])[:, None, None] * targets
    assert_mode_matches_scipy(stacking.StackingObjective(scores, 0, targets, np.array([1.0, -2]), np.array([4.0, 1])))


def test_find_mode_converges_far_from_the_prior_mean():
    rng = np.random.default_rng(0)
    targets = np.eye(20)[rng.integers(20, size=60)]
    scores = 0.01 * (rng.normal(size=(1, 60, 20)) + 2.3 * targets)
    assert_mode_matches_scipy(stacking.StackingObjective(scores, 0, targets, np.zeros(1), np.array([4.0])))


def test_find_mode_reports_non_convergence(monkeypatch):
    monkeypatch.setattr(stacking, "_MAX_NEWTON_STEPS", 1)
    x, y = make_synthetic_task(spread=0.01)[1](30)
    with pytest.warns(UserWarning, match="did not converge"):
        assert not ks.KShotClassifier().fit(x, y).diagnostics_.converged


@pytest.mark.parametrize(("class_count", "shots", "spread"), [(6, 10, 0.15), (6, 30, 0.3), (400, 10, 0.6)])
def test_stacking_calibrates_the_confidence(class_count, shots, spread):
    def measure(_, draw):
        x, y = draw(shots)
        queries, labels = draw(1200 // class_count)
        variants = (None, override_intercepts(means_weight_spread=-6, other_weights_spread=-6))
        predictions = (fit_and_predict(x, y, queries, hyperparameters=variant) for variant in variants)
        return [compute_confidence(log_probs) - compute_accuracy(log_probs, labels) for log_probs in predictions]

    gap, prior_gap = np.abs(average_over_tasks(measure, 60 // class_count + 1, class_count=class_count, spread=spread))
    assert gap < min(0.06, prior_gap)
