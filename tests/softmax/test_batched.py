import functools
import re
import warnings
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression

import kshot_jax as ks
from kshot_jax.priors.base import Prior, float32, pytree
from kshot_jax.priors.bias import WithBias, express_as_student_t, with_bias
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.priors.laplace import Laplace
from kshot_jax.priors.mixture import Mixture
from kshot_jax.priors.student import StudentT
from kshot_jax.softmax import batched
from kshot_jax.softmax.batched import Tasks, solve_tasks

RNG = np.random.default_rng(0)
FEATURE_COUNT = 5
MEANS = 0.7 * RNG.normal(size=(2, FEATURE_COUNT))
ROOTS = np.linalg.cholesky([np.cov(RNG.normal(size=(FEATURE_COUNT, 9))) for _ in range(2)])
BIAS = Gaussian(*float32([0.1], 0.6))
X = RNG.normal(size=(1, 3, FEATURE_COUNT))
Y = np.array([[0, 1, 2]])
QUERIES = 1.5 * RNG.normal(size=(1, 6, FEATURE_COUNT))
SAMPLE_SHAPE = (3 * 300_000, FEATURE_COUNT)
WEIGHT_PRIORS = {
    "gaussian": Gaussian(*float32(MEANS[0], ROOTS[0])),
    "student": StudentT(*float32(MEANS[0], ROOTS[0], 3)),
    "mixture": Mixture(*float32(np.log([0.4, 0.6]), MEANS, ROOTS)),
    "laplace": Laplace(*float32(MEANS[0], 0.8)),
}
PRIORS = {name: with_bias(prior, BIAS, FEATURE_COUNT) for name, prior in WEIGHT_PRIORS.items()}


def draw_mixture(rng, means=MEANS, roots=ROOTS):
    noise = rng.normal(size=SAMPLE_SHAPE)
    return np.where(rng.random((len(noise), 1)) < 0.4, means[0] + noise @ roots[0].T, means[1] + noise @ roots[1].T)


REFERENCE_SAMPLERS = {
    "gaussian": lambda rng: MEANS[0] + rng.normal(size=SAMPLE_SHAPE) @ ROOTS[0].T,
    "student": lambda rng: stats.multivariate_t(MEANS[0], ROOTS[0] @ ROOTS[0].T, 3).rvs(SAMPLE_SHAPE[0], rng),
    "mixture": draw_mixture,
    "laplace": lambda rng: rng.laplace(MEANS[0], 0.8, SAMPLE_SHAPE),
}


def append_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def draw_importance_sample(draw_weights, x):
    """Draw layers from the prior, and return them with their likelihoods of the labels 0, 1 and 2."""
    rng = np.random.default_rng(1)
    layers = np.column_stack([draw_weights(rng), rng.normal(0.1, 0.6, SAMPLE_SHAPE[0])])
    layers = layers.reshape(-1, 3, FEATURE_COUNT + 1)
    return layers, np.diagonal(special.softmax(layers @ append_ones(x).T, axis=1), axis1=1, axis2=2).prod(axis=1)


@functools.cache
def compute_reference_probabilities(name):
    layers, likelihoods = draw_importance_sample(REFERENCE_SAMPLERS[name], X[0])
    return np.average(special.softmax(layers @ append_ones(QUERIES[0]).T, axis=1), axis=0, weights=likelihoods).T


# In the span the first run is truncated, as for a batch; in weight space it has the full depth and adaptation.
@pytest.mark.parametrize("method", [ks.Nuts(draws=16000, first_tree_depth=3), ks.Nuts(draws=40000, weight_space=True)])
@pytest.mark.parametrize("name", PRIORS)
def test_predict_episodes_nuts_matches_importance_sampling(name, method):
    expected = compute_reference_probabilities(name)
    log_probs, diagnostics = ks.predict_episodes(X, Y, QUERIES, PRIORS[name], method, return_diagnostics=True)
    np.testing.assert_allclose(np.exp(log_probs[0]), expected, atol=0.02)
    assert diagnostics.converged.all()
    assert diagnostics.r_hat < 1.02
    assert diagnostics.ess > 500


def test_express_as_student_t_samples_the_gaussian_posterior_in_the_students_program():
    prior = express_as_student_t(PRIORS["gaussian"])
    chex.assert_trees_all_equal_shapes_and_dtypes(prior.weights, PRIORS["student"].weights)
    log_probs = ks.predict_episodes(X, Y, QUERIES, prior, ks.Nuts(draws=16000, first_tree_depth=3))
    np.testing.assert_allclose(np.exp(log_probs[0]), compute_reference_probabilities("gaussian"), atol=0.02)


def test_express_as_student_t_keeps_a_gaussian_whose_bias_is_correlated():
    prior = WEIGHT_PRIORS["gaussian"]
    assert express_as_student_t(prior) is prior


@pytest.mark.parametrize("df", [1.5, 7.0, 1e12])
def test_student_t_sample_of_one_coordinate_matches_scipy(df):
    draws = StudentT(*float32(0, 1, df)).sample(jax.random.key(0), 20_000, width=1)
    assert stats.kstest(draws[:, 0], stats.t(df).cdf).pvalue > 0.01


@pytest.mark.parametrize("name", PRIORS)
def test_map_maximizes_the_log_joint_in_the_span_and_in_weight_space(name):
    prior = PRIORS[name]
    model = ks.KShotClassifier(prior, "map").fit(X[0], Y[0])
    rows = np.column_stack([model.coef_, model.intercept_])
    rng = np.random.default_rng(1)
    perturbations = 0.02 * rng.normal(size=(500, *rows.shape)) * (rng.random((500, *rows.shape)) < 0.2)
    layers = np.concatenate([rows[None], rows + perturbations])
    log_likelihoods = np.trace(special.log_softmax(layers @ append_ones(X[0]).T, axis=1), axis1=1, axis2=2)
    log_joints = log_likelihoods + prior.log_prob(layers).sum(axis=1)
    assert log_joints[0] >= log_joints.max() - 1e-5
    weight_space_log_probs = ks.predict_episodes(X, Y, QUERIES, prior, ks.Map(weight_space=True))
    np.testing.assert_allclose(np.exp(weight_space_log_probs[0]), model.predict_proba(QUERIES[0]), atol=1e-3)


@pytest.mark.parametrize(("shots", "variance"), [(1, 0.04), (3, 1.0), (2, 100.0), (20, 1.0)])
def test_map_matches_scikit_learn(blobs, shots, variance):
    x = blobs(4, 3 * (shots + 2))[0].reshape(4, 3, shots + 2, -1).swapaxes(0, 1)
    support = x[:, :, :shots].reshape(3, 4 * shots, -1)
    queries = x[:, :, shots:].reshape(3, 8, -1)
    labels = np.tile(np.repeat(np.arange(4), shots), (3, 1))
    log_probs = ks.predict_episodes(support, labels, queries, prior=ks.isotropic_prior(variance), inference="map")
    chex.assert_shape(log_probs, (3, 8, 4))
    for episode in range(3):
        reference = LogisticRegression(alpha=1 / variance, fit_intercept=False, tol=1e-10, solver="newton-cg")
        expected = reference.fit(append_ones(support[episode]), labels[0]).predict_proba(append_ones(queries[episode]))
        np.testing.assert_allclose(np.exp(log_probs[episode]), expected, atol=1e-3)
        classifier = ks.KShotClassifier(ks.isotropic_prior(variance)).fit(support[episode], labels[0])
        np.testing.assert_allclose(classifier.predict_proba(queries[episode]), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["gaussian", "student"])
def test_predict_episodes_accepts_a_rank_deficient_support_set(name):
    x = np.array([[[1.0, 2, 0, 0, 0], [1, 2, 0, 0, 0], [0, 0, 0, 0, 0]]])
    probabilities = np.exp(ks.predict_episodes(x, Y, QUERIES, PRIORS[name]))
    np.testing.assert_allclose(probabilities[..., 0], probabilities[..., 1], atol=1e-4)


def test_solve_tasks_learns_xor_with_a_hidden_layer():
    corners = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1]], np.float32)
    tasks = Tasks(np.tile(corners, (1, 5, 1)), np.tile([0, 0, 1, 1], (1, 5)), corners[None], 2)
    log_probs, _ = solve_tasks(tasks, [ks.isotropic_prior(9.0), ks.isotropic_prior(9.0)], ks.Adam(), hidden=(6,))
    assert np.exp(log_probs[0, range(4), [0, 0, 1, 1]]).min() > 0.8


def test_predict_episodes_needs_only_log_prob_and_traces_it_once_per_shape():
    traced_shapes = []

    @pytree
    class Quartic(Prior):
        scale: np.ndarray

        def log_prob(self, rows):
            traced_shapes.append(rows.shape)
            return -((rows / self.scale) ** 4).sum(axis=-1)

    log_probs = ks.predict_episodes(X, Y, QUERIES, Quartic(*float32(1)))
    traced_shapes.clear()
    ks.predict_episodes(2 * X, Y, QUERIES, Quartic(*float32(2)), seed=5)
    assert not traced_shapes

    def loss(flat):
        return np.sum(flat**4) - np.trace(special.log_softmax(flat.reshape(3, -1) @ append_ones(X[0]).T, axis=0))

    rows = optimize.minimize(loss, np.zeros(3 * FEATURE_COUNT + 3)).x.reshape(3, -1)
    expected = special.softmax(append_ones(QUERIES[0]) @ rows.T, axis=1)
    np.testing.assert_allclose(np.exp(log_probs[0]), expected, atol=0.01)


def test_predict_episodes_draws_depend_on_seed_and_episode_but_not_on_chunk_size(monkeypatch):
    def predict(seed=0):
        arrays = (np.repeat(array, 5, axis=0) for array in (X, Y, QUERIES))
        return np.exp(ks.predict_episodes(*arrays, ks.isotropic_prior(1.0), ks.Advi(steps=200), seed=seed))

    probabilities = predict()
    assert np.abs(probabilities[0] - probabilities[1]).max() > 1e-3
    assert np.abs(probabilities - predict(seed=-1)).max() > 1e-3
    monkeypatch.setattr(batched, "_CPU_FLOATS_PER_CHUNK", 1)
    np.testing.assert_allclose(predict(), probabilities, atol=1e-4)


def test_predict_episodes_warns_about_an_unconverged_fit():
    with pytest.warns(RuntimeWarning, match="1 of 1 episodes did not converge"):
        log_probs = ks.predict_episodes(X, Y, QUERIES, ks.isotropic_prior(100.0), ks.Map(max_steps=1))
    assert np.isfinite(log_probs).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"support_x": X * np.nan}, "NaN"),
        ({"support_x": X[0]}, "shape"),
        ({"query_x": QUERIES[..., :3]}, "query_x"),
        ({"support_y": Y * 0}, "class"),
        ({"support_y": Y[:, :2]}, "one label"),
        ({"prior": Gaussian(*float32(np.zeros(9), 1))}, "5 features"),
        ({"prior": WithBias(WEIGHT_PRIORS["student"], BIAS), "inference": "hmc"}, "choose from"),
        ({"prior": 0.04}, "isotropic_prior"),
    ],
)
def test_predict_episodes_rejects_invalid_input(arguments, message):
    with warnings.catch_warnings(action="error"), pytest.raises(ks.InputError, match=message):
        ks.predict_episodes(**{"support_x": X, "support_y": Y, "query_x": QUERIES} | arguments)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only jaxlib's CPU kernels can deadlock")
@pytest.mark.parametrize(
    ("name", "method"), [("gaussian", ks.Advi(full_rank=True)), ("student", ks.Map()), ("mixture", ks.Nuts())]
)
def test_solve_chunk_makes_no_batched_lapack_call(name, method):
    shared = ((PRIORS[name],), None, np.uint32(0))
    items = (np.arange(7, dtype=np.uint32), *(array.repeat(7, axis=0) for array in (X, Y, QUERIES)))
    program = jax.jit(batched._solve_chunk, static_argnums=0).lower((method, (), 3), shared, items).as_text()
    operand_shapes = re.findall(r"custom_call @lapack.* : \(tensor<((?:\d+x)+)", program)
    assert operand_shapes
    assert {shape.count("x") for shape in operand_shapes} == {2}


def test_solve_tasks_reruns_only_poorly_mixed_tasks_at_the_maximum_depth():
    tasks = Tasks(np.concatenate([0.01 * X, 100 * X]), np.tile(Y, (2, 1)), np.tile(QUERIES, (2, 1, 1)), 3)
    _, diagnostics = solve_tasks(tasks, [ks.isotropic_prior(1.0)], ks.Nuts())
    max_truncated_steps = 4 * 500 * (3 + 7)
    assert diagnostics.steps[0] <= max_truncated_steps < diagnostics.steps[1]
    assert diagnostics.converged.all()


@pytest.mark.parametrize(("root_shape", "expected_depth"), [((FEATURE_COUNT,), 3), ((FEATURE_COUNT,) * 2, 5)])
def test_solve_tasks_starts_deeper_under_full_covariances(monkeypatch, root_shape, expected_depth):
    map_chunks = mock.Mock(side_effect=StopIteration)
    monkeypatch.setattr(batched, "map_chunks", map_chunks)
    prior = Mixture(*float32([0], np.zeros((1, FEATURE_COUNT)), np.ones((1, *root_shape))))
    tasks = Tasks(np.tile(X, (2, 1, 1)), np.tile(Y, (2, 1)), None, 3)
    with pytest.raises(StopIteration):
        solve_tasks(tasks, [with_bias(prior, BIAS, FEATURE_COUNT)], ks.Nuts())
    method, *_ = map_chunks.call_args.args[1]
    assert method.tree_depth == expected_depth


def test_solve_tasks_mixes_between_components_that_do_not_overlap():
    """The modes are 40 standard deviations apart, so only the Gibbs step can change a row's component."""
    means = np.zeros((2, FEATURE_COUNT))
    means[:, 0] = (-20, 20)
    x = X * [0.03, 1, 1, 1, 1]
    prior = with_bias(Mixture(*float32(np.log([0.4, 0.6]), means, np.ones_like(means))), BIAS, FEATURE_COUNT)
    (draws,), diagnostics = solve_tasks(Tasks(x, Y, None, 3), [prior], ks.Nuts(draws=4000))
    roots = np.tile(np.eye(FEATURE_COUNT), (2, 1, 1))
    layers, likelihoods = draw_importance_sample(lambda rng: draw_mixture(rng, means, roots), x[0])
    expected = np.average(layers[..., 0] > 0, axis=0, weights=likelihoods)
    fractions_by_chain = np.mean(draws[0, :, :, 0].reshape(4, -1, 3) > 0, axis=1)
    np.testing.assert_allclose(fractions_by_chain, np.tile(expected, (4, 1)), atol=0.08)
    assert diagnostics.r_hat <= 1.05


def test_solve_tasks_pads_a_small_batch_to_one_shape_for_all_shot_counts(monkeypatch):
    signatures = set()

    def record_signature(function, settings, shared, items, *_, **__):
        signatures.add((settings, str(jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), items))))
        raise StopIteration

    monkeypatch.setattr(batched, "map_chunks", record_signature)
    for support_size in (5, 25, 50):
        tasks = Tasks(np.zeros((4, support_size, 3)), np.zeros((4, support_size), int), np.zeros((4, 9, 3)), 5)
        with pytest.raises(StopIteration):
            solve_tasks(tasks, [ks.isotropic_prior(1.0)], ks.Nuts())
    assert len(signatures) == 1
