"""Whether a query is of a known class, of a novel class of the same domain, or unrelated to the task."""

from typing import NamedTuple

from kshot_jax.array_ops import WEIGHT_EPSILON, Array, Scalar, get_namespace, softmax, squared_norms
from kshot_jax.discriminant.neighbors import MAX_DISTANCE, Distances
from kshot_jax.discriminant.scores import Scores, Sources
from kshot_jax.discriminant.task_statistics import QueryStatistics

# Added to a distance before its logarithm is taken.
_MIN_DISTANCE = 0.01


class OpenSetPrediction(NamedTuple):
    """A prediction that allows for classes that the model does not know.

    Attributes
    ----------
    log_probs : array of shape (queries, classes)
        Log-probabilities, given that the query is of a known class.
    familiarity : array of shape (queries,)
        The probability that the query is of a known class.
    unknown : bool array of shape (queries,)
        Whether the query is much more likely to be unrelated to the task than of a known class.
    """

    log_probs: Array
    familiarity: Array
    unknown: Array


class OpenSetReference(NamedTuple):
    """Statistics of the examples with which a query's are compared; see `QueryStatistics`."""

    typical_distance: Scalar
    variance_fraction: Scalar


def fit_open_set_reference(sources: Sources, subsample_distances: Distances) -> OpenSetReference:
    """Measure the examples, given the distances from them of the support's subsample."""
    xp = sources.x.__array_namespace__()
    support = sources.support
    nearest = subsample_distances.find_nearest(2 * support.duplicate_radius) + _MIN_DISTANCE
    sample_weights = support.subsample.weights
    typical_distance = sample_weights @ xp.log(xp.minimum(nearest, 1)) / (sample_weights.sum() + 1)
    total = support.weights.sum()
    fractions = support.weights / (total + WEIGHT_EPSILON)
    mean_square = fractions @ squared_norms(sources.x)
    mean = fractions @ sources.x / xp.sqrt(mean_square + (mean_square == 0))
    variance_fraction = xp.maximum(1 - squared_norms(mean), 0) * (mean_square > 0)
    return OpenSetReference(typical_distance, variance_fraction * total / xp.maximum(total - 1, 1))


def compute_query_statistics(
    sources: Sources, reference: OpenSetReference, scores: Scores, logits: Array
) -> QueryStatistics:
    """Return the covariates that discriminate between the three cases, given `logits[queries, classes]`."""
    xp = logits.__array_namespace__()
    odds = xp.exp(logits - logits.max(axis=1, keepdims=True))
    total_odds = odds.sum(axis=1)
    support_statistics = sources.statistics.support
    mass = odds @ xp.minimum(sources.support.counts, 1) / total_odds * (1 - support_statistics.inverse_count)
    nearest = scores.distances.find_nearest() + _MIN_DISTANCE
    statistics = QueryStatistics(
        labelled_mass=mass,
        nearest_distance=mass * xp.log(nearest),
        many_shot_nearest_distance=mass * xp.log(nearest) * (1 - support_statistics.inverse_shots),
        centre_distance=mass * xp.log(xp.minimum(squared_norms(scores.z), MAX_DISTANCE) + _MIN_DISTANCE),
        nearest_angle=mass * xp.tanh(nearest * reference.variance_fraction),
        best_mean_score=mass * scores.values[0].max(axis=1),
        typical_distance=mass * reference.typical_distance,
        variance_fraction=mass * reference.variance_fraction,
        best_log_prob=-xp.log(total_odds),
    )
    if sources.text_prior is None or scores.name_cosines is None:
        return statistics
    scaler = sources.text_prior.scaler
    trust = sources.statistics.names.trust
    name_cosine = trust * xp.log(xp.maximum(scores.name_cosines.max(axis=1), 0) + scaler.cosine_floor)
    return statistics._replace(
        relative_name_cosine=name_cosine - trust * xp.log(scaler.compute_typical_cosine(scores.name_cosines)),
        name_cosine=name_cosine,
        zero_shot_name_cosine=(1 - mass) * name_cosine,
        best_name_score=trust * scaler.standardize(scores.name_cosines).max(axis=1),
    )


def classify_open_set(sources: Sources, query_statistics: QueryStatistics) -> tuple[Array, Array]:
    """Apply the multinomial logistic regression over the three cases; return the familiarity and the unknown flag."""
    xp = get_namespace(query_statistics.best_log_prob)
    hyperparameters = sources.hyperparameters
    novel = hyperparameters.novel_class_odds.evaluate_linear(sources.statistics, **query_statistics._asdict())
    unrelated = hyperparameters.unrelated_odds.evaluate_linear(sources.statistics, **query_statistics._asdict())
    familiarity = softmax(xp.stack([0 * novel, novel, unrelated]).T)[:, 0]
    return familiarity, unrelated > hyperparameters.unknown_threshold.evaluate_linear()
