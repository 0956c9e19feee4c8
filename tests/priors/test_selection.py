"""Every family's fitter and held-out score, against SciPy and scikit-learn."""

import dataclasses

import numpy as np
import pytest
from scipy import special, stats
from sklearn.mixture import GaussianMixture

from kshot_jax import InputError
from kshot_jax.priors import mixture_fit
from kshot_jax.priors.family import Rows
from kshot_jax.priors.laplace import fit_laplace
from kshot_jax.priors.niw import fit_niw_mode, fit_niw_predictive
from kshot_jax.priors.selection import compute_held_out_log_prob, find_family, fit_row_prior

RNG = np.random.default_rng(0)
GROUPS = np.arange(90) % 3
WEIGHTS = 2 * RNG.normal(size=(3, 7))[GROUPS] + RNG.normal(size=(90, 7)) * RNG.uniform(0.3, 1, 7)
NAMES = ["gauss_iso", "gauss_map", "student_t", "gauss_informed", "gmm3_iso", "gmm3_diag", "gmm3_full", "laplace_diag"]


def update_niw(w, kappa, nu, scatter):
    n = len(w)
    mean = w.mean(axis=0)
    return kappa + n, nu + n, scatter + (w - mean).T @ (w - mean) + kappa * n / (kappa + n) * np.outer(mean, mean)


def test_fit_niw_predictive_equals_the_ratio_of_marginal_likelihoods():
    rows = Rows(WEIGHTS[:10])
    d = 7
    hyperprior = 0.5 * 10, d + 1 + 2.0 * 10, 1.5 * 2.0 * 10 * rows.variance * np.eye(d)

    def log_evidence(w):
        kappa, nu, scatter = update_niw(w, *hyperprior)
        log_det = np.linalg.slogdet(scatter)[1]
        return special.multigammaln(nu / 2, d) - nu / 2 * log_det - d / 2 * (np.log(kappa) + len(w) * np.log(np.pi))

    predictive = fit_niw_predictive(rows, kappa=0.5, strength=2.0, scale=1.5).log_prob(WEIGHTS[10])
    assert predictive == pytest.approx(log_evidence(WEIGHTS[:11]) - log_evidence(WEIGHTS[:10]), abs=1e-3)


def test_fit_niw_mode_maximizes_the_posterior():
    rows = Rows(WEIGHTS[:10])
    fitted = fit_niw_mode(rows, kappa=0.5, strength=2.0, scale=1.5)
    covariance = (fitted.root @ fitted.root.T).astype(float)

    def log_posterior(mean, covariance):
        hyperprior = stats.invwishart(28, 30 * rows.variance * np.eye(7)).logpdf(covariance)
        hyperprior += stats.multivariate_normal(cov=covariance / 5).logpdf(mean)
        return hyperprior + stats.multivariate_normal(mean, covariance).logpdf(rows.weights).sum()

    for factor in (0.99, 1.01):
        perturbed = log_posterior(fitted.mean * factor, covariance), log_posterior(fitted.mean, covariance * factor)
        assert log_posterior(fitted.mean, covariance) > max(perturbed)


@pytest.mark.parametrize("row_count", [5, 80])
@pytest.mark.parametrize("name", [name for name in NAMES if find_family(name).sweep])
def test_compute_held_out_log_prob_sweep_matches_fitting_each_candidate(name, row_count):
    family = find_family(name)
    family = dataclasses.replace(family, candidates=family.candidates[:: len(family.candidates) // 4])
    split = Rows(WEIGHTS[:row_count]), Rows(WEIGHTS[80:])
    expected = compute_held_out_log_prob(dataclasses.replace(family, sweep=None), *split)
    np.testing.assert_allclose(compute_held_out_log_prob(family, *split), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("covariance_type", "scikit_learn_type"), [("iso", "spherical"), ("diag", "diag"), ("full", "full")]
)
def test_fit_mixture_matches_scikit_learn(covariance_type, scikit_learn_type):
    rows = Rows(WEIGHTS[:80])
    reference = GaussianMixture(
        3, covariance_type=scikit_learn_type, reg_covar=0.3 * rows.variance, random_state=0
    ).fit(rows.weights)
    mixture = mixture_fit.fit_mixture(3, covariance_type, rows, ridge=0.3)
    np.testing.assert_allclose(mixture.log_prob(WEIGHTS[80:]), reference.score_samples(WEIGHTS[80:]), atol=0.02)


def test_run_m_step_never_decreases_the_likelihood():
    responsibilities = np.random.default_rng(1).dirichlet(np.ones(3), len(WEIGHTS))
    history = []
    for _ in range(12):
        components = mixture_fit.run_m_step(WEIGHTS, responsibilities, "diag")
        joint = mixture_fit.compute_joint_log_probs(components, WEIGHTS, np.array([1e-9]))[..., 0]
        history.append(special.logsumexp(joint, axis=1).mean())
        responsibilities = special.softmax(joint, axis=1)
    assert np.diff(history).min() > -1e-6
    assert history[-1] > history[0] + 1


def test_fit_superclass_mixture_centers_a_component_on_each_superclass():
    fitted = mixture_fit.fit_superclass_mixture(Rows(WEIGHTS, 5 * GROUPS), 0, 1)
    np.testing.assert_allclose(fitted.means, [WEIGHTS[k == GROUPS].mean(axis=0) for k in range(3)], atol=1e-5)
    np.testing.assert_allclose(fitted.roots**2, Rows(WEIGHTS).variance, rtol=1e-5)


def test_fit_laplace_matches_scipy():
    fitted = fit_laplace(Rows(WEIGHTS))
    np.testing.assert_allclose((fitted.location[2], fitted.scale[2]), stats.laplace.fit(WEIGHTS[:, 2]), rtol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_compute_held_out_log_prob_is_scale_equivariant(name):
    family = find_family(name)
    scores = [compute_held_out_log_prob(family, Rows(s * WEIGHTS[:80]), Rows(s * WEIGHTS[80:])) for s in (1, 1e-3)]
    np.testing.assert_allclose(scores[1] - scores[0], (6 + family.includes_bias) * np.log(1e3), atol=0.02)
    assert np.isfinite(fit_row_prior(family, Rows(WEIGHTS), family.candidates[0]).log_prob(WEIGHTS)).all()


def test_find_family_lists_the_known_names_in_its_error():
    with pytest.raises(InputError, match="student_t"):
        find_family("gmm71_full")
