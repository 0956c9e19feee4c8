"""The default model's posterior: the fitted sources, their weights, and the predictions from them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from kshot_jax.array_ops import (
    MASKED_LOGIT,
    TINY,
    Array,
    Scalar,
    apply_in_chunks,
    get_namespace,
    l2_normalize,
    log_softmax,
    scalar_exp,
)
from kshot_jax.data.task_data import TaskData, check_queries
from kshot_jax.discriminant.class_means import ClassMeans
from kshot_jax.discriminant.hyperparameters import Hyperparameters
from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.discriminant.open_set import (
    OpenSetPrediction,
    OpenSetReference,
    classify_open_set,
    compute_query_statistics,
    fit_open_set_reference,
)
from kshot_jax.discriminant.predictive_samples import compute_logit_variances, draw_logits
from kshot_jax.discriminant.scores import (
    NEIGHBORS_INDEX,
    Scores,
    Sources,
    compute_loo_scores,
    compute_query_scores,
    fit_sources,
)
from kshot_jax.discriminant.semi_supervised import Pool, refine_means
from kshot_jax.discriminant.stacking import StackingObjective, find_mode
from kshot_jax.discriminant.task_statistics import QueryStatistics
from kshot_jax.inference.target import InferenceResult

# The number of elements of a chunk's largest arrays.
_SCORE_CHUNK_SIZE = 2**20
_DRAW_CHUNK_SIZE = 2**17
# Three-point Gauss-Hermite quadrature of a standard normal, for the log inverse temperature.
_TEMPERATURE_NODES = (-(3**0.5), 0.0, 3**0.5)
_TEMPERATURE_WEIGHTS = (1 / 6, 2 / 3, 1 / 6)


class DiscriminantPosterior(NamedTuple):
    """The default model's posterior, a pytree. Its methods are those of `api.Posterior`."""

    sources: Sources
    means: ClassMeans  # `sources.means`, refined by the unlabelled examples
    open_set_reference: OpenSetReference
    log_frequencies: Array  # [classes]
    temperature_spread: Scalar  # the standard deviation of the log inverse temperature
    log_weights: Array  # [draws, sources]
    run: InferenceResult

    @property
    def prior_trust(self) -> float | None:
        """The probability that the task is of the learned prior's domain; None without one."""
        return float(self.sources.statistics.prior.trust) if self.sources.transform else None

    @property
    def name_trust(self) -> float | None:
        """The probability that the class vectors are informative; None without them."""
        return float(self.sources.statistics.names.trust) if self.sources.text_prior else None

    def predict_log_probs(self, queries: Array) -> Array:
        """Return the log-probabilities `[queries, classes]` of `queries[queries, d]`."""
        return map_queries(compute_log_probs, self, queries)

    def predict_open_set(self, queries: Array) -> OpenSetPrediction:
        """Return the log-probabilities, familiarity and unknown flag of `queries[queries, d]`."""
        return map_queries(compute_open_set, self, queries)

    def predict_familiarity(self, queries: Array) -> Array:
        """Return the familiarity of `predict_open_set` alone, which is faster."""
        return map_queries(_compute_familiarity, self, queries, with_neighbors=False)

    def summarize_draws(
        self, summarize: Callable[[np.ndarray], np.ndarray], x: np.ndarray, draw_count: int, seed: int, joint: bool
    ) -> np.ndarray:
        """Apply `summarize` to drawn logits `[draws, chunk, classes]`; with `joint`, similar queries are correlated."""
        rng = np.random.default_rng(seed)
        dtype = self.sources.x.dtype
        class_count = len(self.log_frequencies)
        quantiles = ((rng.permutation(draw_count) + rng.random(draw_count)) / draw_count).astype(dtype)
        shared_noise = rng.standard_normal((draw_count, 1, class_count), dtype)
        means_weight = np.exp(self.log_weights[:, 0].mean())

        def summarize_queries(queries: np.ndarray) -> np.ndarray:
            log_probs, z = map(np.asarray, map_queries(_compute_log_probs_and_coordinates, self, queries))
            variances = (means_weight * compute_logit_variances(self.sources, self.means, z)).astype(dtype)
            noise = np.broadcast_to(shared_noise, (draw_count, *variances.shape))
            if joint:  # One draw at a time, since all the means' noise would take draws x d x classes numbers.
                directions = l2_normalize(z)
                noise = np.stack(
                    [directions @ rng.standard_normal((z.shape[1], class_count), dtype) for _ in quantiles]
                )

            def summarize_rows(rows: np.ndarray) -> np.ndarray:
                chunk = slice(rows[0], rows[-1] + 1)  # A slice makes no copy of the noise.
                return summarize(draw_logits(log_probs[chunk], variances[chunk], noise[:, chunk], quantiles))

            return apply_in_chunks(
                summarize_rows, np.arange(len(z)), _DRAW_CHUNK_SIZE // (draw_count * class_count) + 1
            )

        return summarize_queries(x) if joint else apply_in_chunks(summarize_queries, x, _get_chunk_size(self))

    def get_draws(self, classes: Array | None) -> tuple[dict[str, tuple[tuple[str, ...], Array]], dict[str, object]]:
        """Return the sampled variables, each with its axes' names, and the coordinates of the named axes."""
        *batch_shape, _, source_count = self.log_weights.shape
        by_chain = self.log_weights.reshape(*batch_shape, max(len(self.run.positions), 1), -1, source_count)
        return {"log_weight": (("chain", "draw", "source"), by_chain)}, {"source": self.sources.names}


def _get_chunk_size(posterior: DiscriminantPosterior) -> int:
    row_size = len(posterior.sources.x) + len(posterior.log_frequencies) * len(posterior.log_weights)
    return max(_SCORE_CHUNK_SIZE // row_size, 64)


def _score_in_chunks[Result](
    function: Callable[[DiscriminantPosterior, Scores], Result],
    posterior: DiscriminantPosterior,
    x: Array,
    with_neighbors: bool = True,
) -> Result:
    def process_chunk(chunk: Array) -> Result:
        return function(posterior, compute_query_scores(posterior.sources, posterior.means, chunk, with_neighbors))

    return apply_in_chunks(process_chunk, x, _get_chunk_size(posterior), threaded=True)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _score_traced[Result](
    function: Callable[..., Result], posterior: DiscriminantPosterior, x: Array, with_neighbors: bool
) -> Result:
    with jax.default_matmul_precision("highest"):
        return _score_in_chunks(function, posterior, x, with_neighbors)


def map_queries[Result](
    function: Callable[[DiscriminantPosterior, Scores], Result],
    posterior: DiscriminantPosterior,
    queries: Array,
    with_neighbors: bool = True,
) -> Result:
    """Validate and score `queries`, and apply `function` to the scores; in JAX if either argument is traced."""
    examples = posterior.sources.x
    xp = get_namespace(examples, posterior.log_weights, queries)
    x = check_queries(xp, queries, examples.shape[1], examples.dtype)
    return (_score_in_chunks if xp is np else _score_traced)(function, posterior, x, with_neighbors)


def compute_logits(posterior: DiscriminantPosterior, scores: Scores) -> Array:
    """Return `[draws, queries, classes]`: the weighted sum of the sources' scores, with impossible classes masked."""
    values = scores.values
    weights = values.__array_namespace__().exp(posterior.log_weights)
    class_mask = posterior.log_frequencies * (posterior.log_frequencies <= MASKED_LOGIT)
    by_class = values.mT  # The scores of queries are column-major, so that this reshapes without a copy.
    return (weights @ by_class.reshape(len(values), -1)).reshape(-1, *by_class.shape[1:]).mT + class_mask


def average_softmax(
    posterior: DiscriminantPosterior, scores: Scores, nodes: tuple[float, ...], node_weights: tuple[float, ...]
) -> Array:
    """Average the softmax over the weights' draws and the standardised log inverse temperatures `nodes`."""
    logits = compute_logits(posterior, scores)
    xp = logits.__array_namespace__()
    logits = logits - logits.max(axis=-1, keepdims=True)
    probabilities = 0.0
    for node, node_weight in zip(nodes, node_weights, strict=True):
        unnormalized = xp.exp(scalar_exp(node * posterior.temperature_spread) * logits)
        probabilities = probabilities + unnormalized * (node_weight / unnormalized.sum(axis=-1, keepdims=True))
    # Bayes' rule applies the class frequencies, which do not depend on the temperature.
    return log_softmax(xp.log(xp.sum(probabilities, axis=0) + TINY) + posterior.log_frequencies)


def compute_log_probs(posterior: DiscriminantPosterior, scores: Scores) -> Array:
    """Return the log posterior predictive `[queries, classes]` (eq. 3.6)."""
    return average_softmax(posterior, scores, _TEMPERATURE_NODES, _TEMPERATURE_WEIGHTS)


def _compute_log_probs_and_coordinates(posterior: DiscriminantPosterior, scores: Scores) -> tuple[Array, Array]:
    return compute_log_probs(posterior, scores), scores.z


def measure_queries(posterior: DiscriminantPosterior, scores: Scores) -> QueryStatistics:
    """Return the open-set covariates. They use the distance to the nearest example, but not the neighbors' score."""
    xp = scores.values.__array_namespace__()
    log_weights = posterior.log_weights.mean(axis=0, keepdims=True)
    log_weights = xp.where(xp.arange(log_weights.shape[1]) == NEIGHBORS_INDEX, MASKED_LOGIT, log_weights)
    logits = compute_logits(posterior._replace(log_weights=log_weights), scores)[0] + posterior.log_frequencies
    return compute_query_statistics(posterior.sources, posterior.open_set_reference, scores, logits)


def _compute_familiarity(posterior: DiscriminantPosterior, scores: Scores) -> Array:
    return classify_open_set(posterior.sources, measure_queries(posterior, scores))[0]


def compute_open_set(posterior: DiscriminantPosterior, scores: Scores) -> OpenSetPrediction:
    """Return the log-probabilities, familiarity and unknown flag of scored queries."""
    familiarity, is_unknown = classify_open_set(posterior.sources, measure_queries(posterior, scores))
    return OpenSetPrediction(compute_log_probs(posterior, scores), familiarity, is_unknown)


def compute_loo_log_probs(posterior: DiscriminantPosterior) -> Array:
    """Return `[examples, classes]`: each example's prediction without itself and its duplicates.

    It uses the fitted temperature. The examples share one, so a high one cannot explain a single wrong label.
    """
    sources = posterior.sources
    rows = sources.x.__array_namespace__().arange(len(sources.x))

    def predict_chunk(chunk: Array) -> Array:
        return average_softmax(posterior, compute_loo_scores(sources, chunk)[0], nodes=(0.0,), node_weights=(1.0,))

    return apply_in_chunks(predict_chunk, rows, 256)


def _has_peers(sources: Sources) -> Array:
    return sources.support.counts[sources.support.y] - sources.support.group_weights > 0.5


def has_class_peers(posterior: DiscriminantPosterior) -> Array:
    """Return whether each example's class has another example that is not a duplicate of it."""
    return _has_peers(posterior.sources)


def _build_objective(sources: Sources, prior: LearnedPrior | None, scores: Scores, one_hot: Array) -> StackingObjective:
    """Build the log joint of the sources' log weights from the leave-one-out `scores` of the support's subsample."""
    xp = one_hot.__array_namespace__()
    hyperparameters = sources.hyperparameters
    statistics = sources.statistics
    inverse_shots = statistics.support.inverse_shots
    temperature_variance = hyperparameters.temperature_spread(statistics) ** 2
    prior_mean = [
        hyperparameters.means_weight.evaluate_linear(statistics),
        hyperparameters.neighbors_weight.evaluate_linear(statistics),
    ]
    if sources.text_prior:
        prior_mean.append(hyperparameters.names_weight.evaluate_linear(statistics))
    if prior:
        # The adjustment is fitted at one temperature, which is the mean of 1 / tau, not its median.
        adjustment = prior.adjustment[:, 0] + prior.adjustment[:, 1] * inverse_shots + temperature_variance / 2
        adjustment = statistics.prior.trust * adjustment
        prior_mean[0] = prior_mean[0] + hyperparameters.adjustment_fraction(statistics) * adjustment[0]
        base_mean = hyperparameters.base_weight.evaluate_linear(log_base_class_count=statistics.prior.log_class_count)
        prior_mean.append(base_mean + adjustment[1])
    spreads = [hyperparameters.means_weight_spread(), *(hyperparameters.other_weights_spread() for _ in prior_mean[1:])]
    rows, weights = sources.support.subsample
    # Leave-one-out terms are correlated; scale their weights by 1 - 1 / shots.
    weights = weights * _has_peers(sources)[rows] * (1 - inverse_shots)
    counts = sources.support.counts
    return StackingObjective(
        scores=scores.values,
        offsets=xp.where(counts > 0, xp.log(counts + hyperparameters.class_pseudocount()), MASKED_LOGIT),
        targets=weights[:, None] * one_hot,
        prior_mean=xp.asarray(prior_mean, one_hot.dtype),
        # The examples share the task's temperature, which adds its variance to that of each log weight.
        prior_precision=1 / (xp.asarray(spreads, one_hot.dtype) ** 2 + temperature_variance),
    )


def _compute_other_logits(posterior: DiscriminantPosterior, scores: Scores) -> Array:
    """Return the logits without the means' score. The pool's class frequencies are not assumed to be the queries'."""
    others = posterior._replace(log_weights=posterior.log_weights[:, 1:])
    return compute_logits(others, scores._replace(values=scores.values[1:]))[0]


def _refine_with_pool(posterior: DiscriminantPosterior, pool: Pool) -> ClassMeans:
    sources = posterior.sources
    other_logits = _score_in_chunks(_compute_other_logits, posterior, pool.x)
    means_weight = scalar_exp(posterior.log_weights[0, 0])
    pool = pool._replace(x=sources.transform(pool.x)) if sources.transform else pool
    return refine_means(
        sources.hyperparameters, sources.statistics, sources.means, sources.support, pool, means_weight, other_logits
    )


def fit_mode(
    hyperparameters: Hyperparameters, prior: LearnedPrior | None, data: TaskData, class_count: int
) -> tuple[DiscriminantPosterior, StackingObjective]:
    """Return the posterior with the sources' weights at their mode, and the weights' log joint for a sampler."""
    xp = data.x.__array_namespace__()
    sources, pool = fit_sources(hyperparameters, prior, data, class_count)
    scores, one_hot = compute_loo_scores(sources, sources.support.subsample.rows)
    objective = _build_objective(sources, prior, scores, one_hot)
    mode = find_mode(objective)
    frequencies = data.class_frequencies
    if frequencies is None:
        frequencies = sources.support.counts + hyperparameters.class_pseudocount()
    posterior = DiscriminantPosterior(
        sources=sources,
        means=sources.means,
        open_set_reference=fit_open_set_reference(sources, scores.distances),
        log_frequencies=xp.where(frequencies > 0, xp.log(frequencies + (frequencies == 0)), MASKED_LOGIT),
        temperature_spread=hyperparameters.temperature_spread(sources.statistics),
        log_weights=mode.log_weights[None],
        run=InferenceResult(mode.log_weights[:0], mode.converged, mode.step_count),
    )
    return posterior._replace(means=_refine_with_pool(posterior, pool)) if pool else posterior, objective
