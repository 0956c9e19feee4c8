"""Predictions and retrained weights of the softmax model, as recorded with version 0.2.0."""

import json
from pathlib import Path

import numpy as np
import pytest

import kshot_jax as ks

GOLDEN_PATH = Path(__file__).with_name("golden.json")
FAMILY_NAMES = ["gauss_iso", "gauss_informed", "student_t", "gmm2_full", "laplace_diag"]


def predict_with_family(family_name):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(60, 7)) * rng.uniform(0.5, 1.5, 7) + rng.choice([-0.5, 0.5], (60, 1))
    support = rng.normal(size=(2, 6, 6))
    queries = rng.normal(size=(2, 3, 6))
    labels = np.tile(np.arange(3), (2, 2))
    prior = ks.fit_prior(rows, family_name)
    return np.exp(ks.predict_episodes(support, labels, queries, prior, ks.Map(tolerance=1e-6)))


def retrain_rows():
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(5), 20)
    x = rng.normal(size=(5, 4))[y] + rng.normal(size=(100, 4))
    return ks.retrain_sets(x, y, [[0, 1, 2], [4, 2, 3]], ks.isotropic_prior(0.5))


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_predict_episodes_matches_golden_probabilities(family_name):
    expected = json.loads(GOLDEN_PATH.read_text())[family_name]
    np.testing.assert_allclose(predict_with_family(family_name), expected, atol=1e-5)


def test_retrain_sets_matches_golden_rows():
    expected = json.loads(GOLDEN_PATH.read_text())["retrained_rows"]
    np.testing.assert_allclose(retrain_rows(), expected, atol=1e-5)
