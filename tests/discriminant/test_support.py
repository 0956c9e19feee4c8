import numpy as np
import pytest

import kshot_jax as ks

from .synthetic import (
    FEATURE_COUNT,
    compute_accuracy,
    compute_confidence,
    fit_and_predict,
    make_synthetic_task,
    override_intercepts,
)


def test_fit_support_caps_a_column_in_large_units():
    _, draw = make_synthetic_task(3, spread=1.5, feature_count=8)
    x, y = draw(3)
    queries, labels = draw(100)
    units = np.array([1e3, 1, 1, 1, 1, 1, 1, 1])
    capped = fit_and_predict(x * units, y, queries * units)
    uncapped = fit_and_predict(x * units, y, queries * units, hyperparameters=override_intercepts(variance_cap=30))
    assert compute_accuracy(capped, labels) > compute_accuracy(uncapped, labels) + 0.2


@pytest.mark.parametrize("factor", [12, 45])
@pytest.mark.parametrize("offset_scale", [0.0, 1.0, 3.0])
def test_predict_log_probs_is_not_overconfident_on_long_queries(factor, offset_scale):
    _, draw = make_synthetic_task()
    x, y = draw(5)
    queries, labels = draw(30)
    offset = offset_scale * np.random.default_rng(1).normal(size=FEATURE_COUNT)
    log_probs = fit_and_predict(x + offset, y, (queries + offset) * factor)
    assert compute_confidence(log_probs) < compute_accuracy(log_probs, labels) + 0.1


@pytest.mark.filterwarnings("ignore:overflow")
def test_standardize_keeps_an_extreme_query_finite_and_unfamiliar():
    x, y = make_synthetic_task()[1](5)
    model = ks.KShotClassifier().fit(np.float32(x), y)
    query = np.full((1, FEATURE_COUNT), -3e38, np.float32)
    assert model.predict_proba(query).max() < 0.2
    assert model.familiarity(query)[0] < 0.05
