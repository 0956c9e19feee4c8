import numpy as np
import pytest
from scipy import stats

from kshot_jax import InputError
from kshot_jax.priors.fit_prior import fit_prior

RNG = np.random.default_rng(0)
TRUE_DENSITY = stats.multivariate_normal(RNG.normal(size=6), np.cov(RNG.normal(size=(6, 15))))
ROWS = TRUE_DENSITY.rvs(400, RNG)
TEST_ROWS = TRUE_DENSITY.rvs(2000, RNG)


@pytest.mark.parametrize("family", ["student_t", "gauss_informed", "gmm1_full"])
def test_fit_prior_approaches_the_true_log_prob_on_test_rows(family):
    prior = fit_prior(ROWS.reshape(100, 4, 6).tolist(), family, bias=False)
    assert np.mean(prior.log_prob(TEST_ROWS)) == pytest.approx(TRUE_DENSITY.logpdf(TEST_ROWS).mean(), abs=0.1)


def test_fit_prior_uses_provided_hyperparameters():
    root = fit_prior(ROWS, "gauss_informed", ridge=2.0).root
    np.testing.assert_allclose(root @ root.T, np.cov(ROWS.T) + 2 * ROWS.var(axis=0).mean() * np.eye(6), atol=1e-4)


def test_fit_prior_holds_out_rows_of_one_class_together():
    rows = np.repeat(ROWS[:6], 10, axis=0)
    ungrouped = fit_prior(rows, "gauss_informed")
    grouped = fit_prior(rows, "gauss_informed", classes=np.repeat(list("abcdef"), 10), seed=-1)
    assert np.mean(grouped.log_prob(TEST_ROWS)) > np.mean(ungrouped.log_prob(TEST_ROWS)) + 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": ROWS[0]}, "shape"),
        ({"rows": [["a", "b"]]}, "real numbers"),
        ({"rows": ROWS * np.nan}, "NaN"),
        ({"rows": ROWS[:2]}, "held out"),
        ({"family": "normal"}, "choose from"),
        ({"family": "gmm_superclass"}, "superclasses"),
        ({"ridge": 1}, "it has kappa"),
        ({"kappa": "1"}, "kappa must be a finite number"),
        ({"classes": [1, 2]}, "one label"),
    ],
)
def test_fit_prior_rejects_invalid_input(arguments, message):
    with pytest.raises(InputError, match=message):
        fit_prior(**{"rows": ROWS} | arguments)
