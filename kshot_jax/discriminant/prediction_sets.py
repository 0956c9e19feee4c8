"""Sets of classes that hold a query's true class with a requested probability."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from kshot_jax.array_ops import Array
from kshot_jax.discriminant.posterior import DiscriminantPosterior, average_softmax, compute_open_set, map_queries
from kshot_jax.discriminant.scores import Scores

_MIN_TAIL_PROBABILITY = 1e-6


class SetPrediction(NamedTuple):
    """The fields of an `OpenSetPrediction`, and each query's prediction set."""

    log_probs: Array
    familiarity: Array
    unknown: Array
    is_candidate: np.ndarray  # [queries, classes]


def compute_prediction_sets(probabilities: np.ndarray, coverage: float, at_least: bool = False) -> np.ndarray:
    """Return a mask `[n, classes]` of each row's most probable classes, whose total is nearest to `coverage`.

    With `at_least`, each set is instead the smallest whose total reaches `coverage`.
    """
    order = np.argsort(-probabilities, axis=1, kind="stable")
    ranked = np.take_along_axis(probabilities, order, axis=1)
    is_included = ranked.cumsum(axis=1) - (ranked if at_least else ranked / 2) < coverage
    is_included[:, 0] = True
    return np.take_along_axis(is_included, order.argsort(axis=1), axis=1)


def predict_sets(posterior: DiscriminantPosterior, queries: np.ndarray, coverage: float) -> SetPrediction:
    """Predict `queries`, with prediction sets that allow for the uncertain temperature of the task.

    All queries of a task share its temperature, so the posterior predictive's sets have their coverage only on average
    over tasks. A class is therefore also kept unless the best class beats it with the probability `coverage`, at the
    inverse temperature that a fraction `coverage` of tasks exceeds. Comparing pairs keeps the many implausible classes
    of a large task out, although they hold much of the total probability at that temperature.
    """
    tail = min(max(1 - coverage, _MIN_TAIL_PROBABILITY), 1 - _MIN_TAIL_PROBABILITY)
    node = NormalDist().inv_cdf(tail)

    def predict_chunk(posterior: DiscriminantPosterior, scores: Scores) -> SetPrediction:
        open_set = compute_open_set(posterior, scores)
        conservative = np.asarray(average_softmax(posterior, scores, (node,), (1.0,)))
        is_plausible = conservative - conservative.max(axis=1, keepdims=True) > math.log(tail / (1 - tail))
        is_covered = compute_prediction_sets(np.exp(open_set.log_probs), coverage, at_least=True)
        return SetPrediction(*open_set, is_plausible | is_covered)

    return map_queries(predict_chunk, posterior, queries)
