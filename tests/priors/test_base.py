import chex
import jax
import numpy as np
import pytest
from absl.testing import parameterized
from scipy import special, stats

from kshot_jax import InputError
from kshot_jax.priors.base import Prior, float32, pytree
from kshot_jax.priors.bias import with_bias
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.priors.laplace import Laplace
from kshot_jax.priors.mixture import Mixture
from kshot_jax.priors.student import StudentT

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(2, 3, 5))
MEANS = RNG.normal(size=(2, 5))
SCALES = RNG.uniform(0.5, 2, (2, 5))
COVARIANCES = [np.cov(RNG.normal(size=(5, 20))) for _ in range(2)]
ROOTS = np.linalg.cholesky(COVARIANCES)
WEIGHTS = np.array([0.3, 0.7])


def compute_normal_log_prob(component, covariance):
    return stats.multivariate_normal(MEANS[component], covariance).logpdf(ROWS)


def compute_mixture_log_prob(covariances):
    log_probs = [compute_normal_log_prob(*item) for item in enumerate(covariances)]
    return special.logsumexp(log_probs, axis=0, b=WEIGHTS[:, None, None])


def make_student_case(df):
    return StudentT(*float32(MEANS[0], ROOTS[0], df)), stats.multivariate_t(MEANS[0], COVARIANCES[0], df).logpdf(ROWS)


BIAS = Gaussian(*float32([0.2], 0.5))
BIAS_LOG_PROB = stats.norm(0.2, 0.5).logpdf(ROWS[..., -1])


class DensityTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(
        ("isotropic", Gaussian(*float32(MEANS[0], 1.5)), compute_normal_log_prob(0, 2.25)),
        ("diagonal", Gaussian(*float32(MEANS[0], SCALES[0])), compute_normal_log_prob(0, SCALES[0] ** 2)),
        ("full", Gaussian(*float32(MEANS[0], ROOTS[0])), compute_normal_log_prob(0, COVARIANCES[0])),
        ("student", *make_student_case(3.0)),
        ("student_large_df", *make_student_case(4e5)),
        ("laplace", Laplace(*float32(MEANS[0], SCALES[0])), stats.laplace(MEANS[0], SCALES[0]).logpdf(ROWS).sum(-1)),
        ("diagonal_mixture", Mixture(*float32(np.log(WEIGHTS), MEANS, SCALES)), compute_mixture_log_prob(SCALES**2)),
        ("full_mixture", Mixture(*float32(np.log(WEIGHTS), MEANS, ROOTS)), compute_mixture_log_prob(COVARIANCES)),
        (
            "gaussian_with_bias",
            with_bias(Gaussian(*float32(0, ROOTS[0, :4, :4])), BIAS, 4),
            stats.multivariate_normal(cov=COVARIANCES[0][:4, :4]).logpdf(ROWS[..., :4]) + BIAS_LOG_PROB,
        ),
        (
            "laplace_with_bias",
            with_bias(Laplace(*float32(0, 2)), BIAS, 4),
            stats.laplace(0, 2).logpdf(ROWS[..., :4]).sum(-1) + BIAS_LOG_PROB,
        ),
    )
    def test_log_prob_matches_scipy(self, prior, expected):
        log_prob = self.variant(lambda prior, rows: prior.log_prob(rows))(prior, ROWS.astype(np.float32))
        chex.assert_shape(log_prob, (2, 3))
        np.testing.assert_allclose(log_prob, expected, rtol=1e-5, atol=1e-4)


@pytree
class Logistic(Prior):
    """A custom prior that defines only `log_prob`."""

    scale: np.ndarray

    def log_prob(self, rows):
        return jax.scipy.stats.logistic.logpdf(rows, 0, self.scale).sum(axis=-1)


PRIORS = {
    "gaussian": Gaussian(*float32(MEANS[0], ROOTS[0])),
    "student": make_student_case(7.0)[0],
    "laplace": Laplace(*float32(MEANS[0], SCALES[0])),
    "diagonal_mixture": Mixture(*float32(np.log(WEIGHTS), MEANS, SCALES)),
    "full_mixture": Mixture(*float32(np.log(WEIGHTS), MEANS, ROOTS)),
    "with_bias": with_bias(Laplace(*float32(0, 2)), BIAS, 4),
    "custom": Logistic(*float32(0.7)),
}


@pytest.mark.parametrize("name", PRIORS)
def test_scaled_transforms_the_density_and_keeps_shapes_and_dtypes(name):
    prior = PRIORS[name]
    np.testing.assert_allclose(prior.scaled(3).log_prob(3 * ROWS), prior.log_prob(ROWS) - 5 * np.log(3), rtol=1e-4)
    chex.assert_trees_all_equal_shapes_and_dtypes(
        prior.scaled(np.float64(0.1)), prior.scaled(2) if name == "custom" else prior
    )
    with pytest.raises(InputError, match="positive"):
        prior.scaled(0)


@pytest.mark.parametrize("name", [name for name in PRIORS if name != "custom"])
def test_sample_follows_log_prob(name):
    """Importance sampling from the prior must recover a reference density's normalizer and mean."""
    prior = PRIORS[name]
    reference = stats.multivariate_normal(MEANS[0], 0.6 * COVARIANCES[0])
    rows = np.asarray(jax.jit(lambda key: prior.sample(key, 200_000, width=5))(jax.random.key(0)))
    weights = np.exp(reference.logpdf(rows) - jax.jit(prior.log_prob)(rows))
    assert weights.mean() == pytest.approx(1, abs=0.04)
    np.testing.assert_allclose(np.average(rows, axis=0, weights=weights), MEANS[0], atol=0.05)


def test_sample_infers_the_row_width():
    key = jax.random.key(0)
    assert jax.eval_shape(lambda: with_bias(PRIORS["student"], BIAS, 5).sample(key, (2, 3))).shape == (2, 3, 6)


@pytest.mark.parametrize(
    ("name", "width", "message"),
    [("with_bias", None, "width is required"), ("student", 4, "width 5, got 4"), ("custom", 5, "draw")],
)
def test_sample_rejects_an_invalid_width_or_a_prior_without_draw(name, width, message):
    with pytest.raises(InputError, match=message):
        PRIORS[name].sample(jax.random.key(0), width=width)


def test_to_numpyro_samples_and_scores_a_layer():
    import numpyro
    from numpyro.infer.util import log_density

    def model(distribution):
        return numpyro.sample("rows", distribution.expand([3]))

    distribution = PRIORS["full_mixture"].to_numpyro()
    assert jax.eval_shape(lambda: numpyro.handlers.seed(model, 0)(distribution)).shape == (3, 5)
    density = jax.jit(lambda distribution: log_density(model, (distribution,), {}, {"rows": ROWS[0]})[0])
    assert density(distribution) == pytest.approx(compute_mixture_log_prob(COVARIANCES)[0].sum(), rel=1e-4)
