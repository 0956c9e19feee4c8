"""The baselines that priors are compared with. Their hyperparameters are tuned on episodes of other classes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kshot_jax.array_ops import l2_normalize, log_softmax, squared_norms
from kshot_jax.evaluation.benchmark import Predictions, with_trivial_diagnostics
from kshot_jax.evaluation.tuning import compute_mean_nll, fit_inverse_temperature, minimize_on_grid
from kshot_jax.inference import Map
from kshot_jax.priors.gaussian import isotropic_prior
from kshot_jax.softmax.batched import Tasks, solve_tasks

# Separable data has no maximum-likelihood estimate, so the unregularized baseline uses this C.
UNREGULARIZED_C = 1e4
# A prior's scale is a standard deviation, so this grid is as fine as that of logistic regression's C.
PRIOR_SCALES = tuple(np.logspace(-0.5, 2.5, 13))
type Scorer = Callable[[Tasks, float], Predictions]


class Baseline(NamedTuple):
    """A method with at most one hyperparameter and a temperature."""

    title: str
    compute_logits: Scorer  # Takes tasks that index a table, and a value from `grid`.
    grid: tuple[float, ...] = (0.0,)  # Sorted; the search starts from the middle.
    has_temperature: bool = False
    normalizes_features: bool = False  # Subtract the base classes' mean, and scale to unit length.


class TunedValues(NamedTuple):
    """The result of `tune_baseline`."""

    hyperparameter: float
    inverse_temperature: float


def _map_episodes(compute_logits: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Scorer:
    """Build a scorer from a function of one episode's support `[ways, shots, d]` and queries `[queries, d]`."""

    def score_tasks(tasks: Tasks, _: float) -> Predictions:
        assert tasks.table is not None
        assert tasks.query is not None
        episodes = zip(tasks.support.reshape(len(tasks.support), tasks.ways, -1), tasks.query, strict=True)
        logits = [compute_logits(tasks.table[support], tasks.table[query]) for support, query in episodes]
        return with_trivial_diagnostics(np.stack(logits))

    return score_tasks


def _score_nearest_neighbor(support: np.ndarray, query: np.ndarray) -> np.ndarray:
    return (l2_normalize(query) @ l2_normalize(support).mT).max(axis=-1).T


def _score_nearest_mean(support: np.ndarray, query: np.ndarray) -> np.ndarray:
    means = support.mean(axis=1)
    return query @ means.T - squared_norms(means) / 2


def _fit_logistic(tasks: Tasks, c: float) -> Predictions:
    return solve_tasks(tasks, [isotropic_prior(c)], Map())


def _fit_scaled_logistic(tasks: Tasks, relative_c: float) -> Predictions:
    """Fit with C relative to the features' mean squared norm."""
    assert tasks.table is not None
    sample = tasks.table[:: len(tasks.table) // 1000 + 1]
    return _fit_logistic(tasks, relative_c / max(float(squared_norms(sample).mean()), 1e-30))


BASELINES = {
    "cosine_nn": Baseline("Cosine nearest neighbour", _map_episodes(_score_nearest_neighbor), has_temperature=True),
    "class_mean": Baseline("Nearest class mean", _map_episodes(_score_nearest_mean), has_temperature=True),
    "logreg_mle": Baseline("Logistic regression (unregularised)", _fit_logistic, (UNREGULARIZED_C,)),
    "logreg_default": Baseline("Logistic regression (C = 1)", _fit_logistic, (1.0,)),
    "logreg_l2": Baseline(
        "Logistic regression (L2 of 0.001)", lambda tasks, _: _fit_logistic(tasks, 1000 / tasks.labels.shape[1])
    ),
    "logreg_tuned": Baseline("Logistic regression (tuned)", _fit_scaled_logistic, tuple(np.logspace(0, 4, 9))),
    "logreg_temperature": Baseline(
        "Logistic regression (unit vectors, temperature)",
        _fit_scaled_logistic,
        tuple(np.logspace(-1, 3, 5)),
        has_temperature=True,
        normalizes_features=True,
    ),
}


def tune_baseline(baseline: Baseline, tasks: Tasks, query_labels: np.ndarray) -> TunedValues:
    """Return the hyperparameter and the inverse temperature with the lowest NLL on `tasks`."""
    if len(baseline.grid) == 1 and not baseline.has_temperature:
        return TunedValues(baseline.grid[0], 1.0)
    labels = np.tile(query_labels, len(tasks.labels))
    middle = len(baseline.grid) // 2

    @functools.cache
    def evaluate(step: int) -> tuple[float, TunedValues]:
        hyperparameter = baseline.grid[middle + step]
        logits = baseline.compute_logits(tasks, hyperparameter)[0].reshape(len(labels), -1).astype(float)
        factor = fit_inverse_temperature(logits, labels) if baseline.has_temperature else 1.0
        return compute_mean_nll(factor * logits, labels), TunedValues(hyperparameter, factor)

    return evaluate(minimize_on_grid(lambda step: evaluate(step)[0], middle))[1]


def predict_baseline(baseline: Baseline, tuned: TunedValues, tasks: Tasks) -> Predictions:
    """Return the log-probabilities and diagnostics of `tasks` under the tuned values."""
    logits, diagnostics = baseline.compute_logits(tasks, tuned.hyperparameter)
    return (log_softmax(tuned.inverse_temperature * logits) if baseline.has_temperature else logits), diagnostics
