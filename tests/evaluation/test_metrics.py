import numpy as np
import pytest
from scipy import special, stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss

from kshot_jax.errors import InputError
from kshot_jax.evaluation.metrics import (
    compare_episodes,
    compute_half_width,
    compute_scores,
    score_episodes,
    summarize_scores,
)


def test_summarize_scores_matches_scikit_learn():
    labels = np.arange(40) % 4
    log_probs = special.log_softmax(2 * np.random.default_rng(0).normal(size=(30, 40, 4)) + np.eye(4)[labels], axis=-1)
    summary = summarize_scores(compute_scores(log_probs, labels))
    flat = np.exp(log_probs).reshape(-1, 4)
    truth = np.tile(labels, 30)
    accuracy, confidence = calibration_curve(flat.argmax(axis=1) == truth, flat.max(axis=1), n_bins=15)
    assert summary["accuracy"] == pytest.approx(np.mean(flat.argmax(axis=1) == truth))
    assert summary["nll"] == pytest.approx(log_loss(truth, flat))
    assert summary["ece"] == pytest.approx(
        np.average(abs(accuracy - confidence), weights=summary["calibration"]["count"])
    )


def test_compute_half_width_counts_a_group_as_one_observation():
    means = np.random.default_rng(0).normal(size=20)
    low, high = stats.ttest_1samp(means, 0).confidence_interval()
    assert compute_half_width(np.repeat(means, 5), 5) == pytest.approx((high - low) / 2)
    assert compute_half_width(means[:5], 5) is None


def test_compare_episodes_matches_a_paired_t_test():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=(9, 20))
    one, two = special.log_softmax(rng.normal(size=(2, 9, 20, 3)), axis=-1)
    scores = score_episodes(one, labels)
    other = score_episodes(two, labels)
    assert scores.nll[4] == pytest.approx(log_loss(labels[4], np.exp(one[4])))
    low, high = stats.ttest_rel(scores.nll, other.nll).confidence_interval()
    paired = compare_episodes(scores, other)
    assert paired["nll_difference"] == pytest.approx((high + low) / 2)
    assert paired["nll_difference_ci95"] == pytest.approx((high - low) / 2)


@pytest.mark.parametrize(
    ("log_probs", "labels", "message"),
    [
        ([[[0.5, 0.5]]], [0], "sum to 1"),
        ([[[np.nan, np.nan]]], [0], "sum to 1"),
        ([[0, -np.inf]], [0], "must have shape"),
        ([[[0, -np.inf]]], [2], "integers from 0 to 1"),
        ([[[0, -np.inf]]], ["cat"], "integers from 0 to 1"),
    ],
)
def test_score_episodes_rejects_invalid_input(log_probs, labels, message):
    with pytest.raises(InputError, match=message):
        score_episodes(log_probs, labels)
