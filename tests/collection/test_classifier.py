import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from kshot_jax.collection.calibration import (
    calibrate,
    compute_calibration_inputs,
    compute_class_references,
    compute_collection_statistics,
    compute_row_statistics,
)
from kshot_jax.collection.classifier import evaluate_classifier, fit_classifier, solve_dual
from kshot_jax.collection.graph import build_graph
from kshot_jax.collection.hyperparameters import load_collection_hyperparameters
from kshot_jax.collection.name_scores import compute_name_scores
from kshot_jax.collection.row_scores import score_rows
from kshot_jax.collection.task import encode_task

HYPERPARAMETERS = load_collection_hyperparameters()


def make_task(make_collection, prior=None, feature_count=4):
    x, y, means = make_collection([40, 25, 15], feature_count, noise=1.2)
    graph = build_graph(x.astype(np.float32))
    labels = {row: y[row] for row in range(0, 80, 2)}
    return graph, encode_task(x.shape, 0, labels, (), dict(enumerate(means)), prior)[1]


def read_name_scores(graph, task):
    return compute_name_scores(graph, task.class_vectors, HYPERPARAMETERS.classifier.name_centering).read_rows(
        slice(None)
    )


def test_compute_name_scores_matches_the_definition(make_collection):
    x, _, means = make_collection([1500, 700, 300], 8)
    vectors = means / np.linalg.norm(means, axis=1, keepdims=True) * [[1], [1], [0]]
    similarities = (x + 3) @ vectors[:2].T
    named = (similarities - 0.4 * similarities.mean(axis=0)) / np.sqrt(similarities.var(axis=0).mean())
    scores = compute_name_scores(build_graph(x + 3), vectors, 0.4).read_rows(slice(None))
    np.testing.assert_allclose(scores, np.column_stack([named, named.mean(axis=1)]), atol=2e-3)


def test_solve_dual_matches_scikit_learn(make_collection):
    x, y, _ = make_collection([20, 12, 8], 10, noise=2)
    zeros = np.zeros((40, 3))
    _, logits = solve_dual(x, np.eye(3)[y], zeros, zeros)
    expected = LogisticRegression(fit_intercept=False, tol=1e-10).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(softmax(logits, axis=1), expected, atol=0.01)


@pytest.mark.parametrize("seed", [1, 2, 9])
def test_solve_dual_converges_where_a_full_newton_step_overshoots(seed):
    rng = np.random.default_rng(seed)
    frequencies = 1 / np.arange(1, 41)
    y = rng.choice(40, 100, p=frequencies / frequencies.sum())
    x = rng.normal(size=(40, 50))[y] + rng.normal(size=(100, 50))
    targets = np.eye(40)[y]
    dual, logits = solve_dual(x, targets, 0 * targets, 0 * targets)
    np.testing.assert_allclose(dual, targets - softmax(logits, axis=1), atol=0.02)


def test_fit_classifier_agrees_with_nuts(make_collection):
    graph, task = make_task(make_collection)
    prior = HYPERPARAMETERS.classifier
    fit, fitted_logits, *_ = score_rows(prior, graph, task)
    name_scores = read_name_scores(graph, task)
    fractions = np.array([prior.smoothed_odds, 1]) / (prior.smoothed_odds + 1)
    variances = prior.weight_variance * np.append(
        fractions * fit.block_variances @ graph.block_masks, prior.intercept_variance
    )
    design = np.column_stack([graph.embedding, np.ones(80)]) * np.sqrt(variances)

    def model():
        weights = numpyro.sample("weights", dist.Normal().expand([design.shape[1], 3]))
        name_weight = numpyro.sample("name_weight", dist.Normal(prior.name_weight_mean, prior.name_weight_scale))
        logits = numpyro.deterministic("logits", design @ weights + name_weight * name_scores)
        numpyro.sample("labels", dist.Categorical(logits=logits[task.rows]), obs=task.targets.argmax(axis=1))

    sampler = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=200, num_samples=1000, progress_bar=False)
    sampler.run(jax.random.key(0))
    draws = sampler.get_samples()
    expected = softmax(draws["logits"], axis=2).mean(axis=0)
    assert np.abs(softmax(fitted_logits, axis=1) - expected).mean() < 0.02
    assert np.mean(fitted_logits.argmax(axis=1) == expected.argmax(axis=1)) > 0.97
    assert fit.name_weight == pytest.approx(
        float(draws["name_weight"].mean()), abs=float(draws["name_weight"].std()) / 2
    )


def test_fit_classifier_coverage_matches_refitting_without_each_label(make_collection):
    graph, task = make_task(make_collection)
    fit = score_rows(HYPERPARAMETERS.classifier, graph, task).fit
    others = task._replace(rows=task.rows[1:], targets=task.targets[1:])
    expected = score_rows(HYPERPARAMETERS.classifier, graph, others).row_statistics[task.rows[0], -1]
    assert fit.label_coverage[0] == pytest.approx(expected, abs=1e-3)


class CalibrateTest(chex.TestCase):
    @pytest.fixture(autouse=True)
    def set_task(self, make_collection, learned):
        self.graph, self.task = make_task(make_collection, learned, feature_count=12)

    @chex.variants(with_jit=True)
    def test_calibrate_matches_numpy_in_jax(self):
        def predict(masks, transitions, task, inputs):
            label_inputs = [values[task.rows] for values in inputs]
            fit = fit_classifier(HYPERPARAMETERS.classifier, masks, task, *label_inputs)
            logits, coverage = evaluate_classifier(fit, *inputs)
            references = compute_class_references(task.targets, logits[task.rows], label_inputs[1], inputs[1].mean(0))
            statistics, sums = compute_row_statistics(references, logits, coverage, inputs[1], np.ones(80, bool))
            shared = compute_collection_statistics(task, fit, 80, sums)
            return calibrate(
                HYPERPARAMETERS.calibration, compute_calibration_inputs(logits, statistics, transitions, shared)
            )

        graph, task = self.graph, self.task
        (batch,) = graph.batches
        inputs = (graph.embedding, read_name_scores(graph, task), (graph.features - graph.center) / graph.radius)
        arguments = (graph.block_masks, batch.transitions.toarray(), task, inputs)
        result = self.variant(predict)(*jax.tree.map(jnp.asarray, arguments))
        scores = score_rows(HYPERPARAMETERS.classifier, graph, task)
        expected = calibrate(HYPERPARAMETERS.calibration, scores.get_calibration_inputs(batch))
        chex.assert_trees_all_close(result, expected, atol=0.03)
