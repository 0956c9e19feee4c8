"""Fits the coefficients that do not affect the class probabilities: open-set prediction and the draws' variance."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from scipy import stats
from scipy.optimize import least_squares
from sklearn.linear_model import LogisticRegression

import kshot_jax as ks
from kshot_jax.discriminant.hyperparameters import COEFFICIENT_NAMES, Hyperparameters
from kshot_jax.discriminant.posterior import DiscriminantPosterior, measure_queries
from kshot_jax.discriminant.predictive_samples import compute_mutual_information
from kshot_jax.discriminant.scores import compute_query_scores
from tools.hyperparameter_fit.datasets import FeatureSet
from tools.hyperparameter_fit.episodes import (
    FEW_SHOT,
    ONE_SHOT,
    draw_class_vectors,
    draw_feature_set,
    draw_task,
    get_other_domains,
)
from tools.hyperparameter_fit.optimizer import KEYS, Values

# The threshold for "unknown" gives this false positive rate in the worst photo domain.
_FALSE_UNKNOWN_RATE = 0.03
_QUERIES_PER_CASE = 16
_KNOWN, _NOVEL, _UNRELATED = range(3)


def _get_keys(quantity: str) -> list[str]:
    return [key for key in KEYS if key.partition("/")[0] == quantity]


def _draw_open_set_episode(
    rng: Generator, feature_sets: list[FeatureSet], hyperparameters: Hyperparameters
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the covariates, cases and photo domain of known, novel and unrelated queries."""
    shape = (ONE_SHOT, FEW_SHOT)[rng.integers(2)]
    features = draw_feature_set(rng, feature_sets, shape._replace(kinds={"photos": 1, "large": 1, "table": 0.1}))
    has_names = features.class_vectors is not None and rng.random() < 0.75
    shape = shape._replace(class_count=max(min(shape.class_count, features.class_count * 3 // 4), 2))
    task = draw_task(rng, features, shape, rng.choice([0, 0.4, 1], p=[0.8, 0.1, 0.1]) if has_names else 0)
    named_sets = [s for s in feature_sets if s.class_vectors is not None]
    vectors = draw_class_vectors(rng, task, named_sets) if has_names else None
    posterior = ks.fit_posterior(None, task.x, task.y, len(task.classes), vectors, hyperparameters=hyperparameters)
    groups = [task.queries, features.query_x[~np.isin(features.query_y, task.classes)]]
    if others := get_other_domains(features, feature_sets):
        groups.append(np.stack([rng.choice(others[i]) for i in rng.integers(len(others), size=_QUERIES_PER_CASE)]))
    groups = [rng.permutation(group)[:_QUERIES_PER_CASE] for group in groups]
    sources = posterior.sources
    scores = compute_query_scores(sources, posterior.means, np.concatenate(groups))
    statistics = measure_queries(posterior, scores)
    covariates = np.broadcast_arrays(
        *statistics, sources.statistics.names.trust, sources.statistics.support.inverse_shots
    )
    assert len(covariates) + 1 == len(COEFFICIENT_NAMES["unrelated_odds"])
    cases = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return np.column_stack(covariates), cases, np.full(len(cases), features.domain if features.kind == "photos" else "")


def fit_open_set(feature_sets: list[FeatureSet], hyperparameters: Hyperparameters, episode_count: int) -> Values:
    """Fit the log odds of a novel and of an unrelated query by logistic regression, and the "unknown" threshold."""
    rng = np.random.default_rng(0)
    episodes = [_draw_open_set_episode(rng, feature_sets, hyperparameters) for _ in range(episode_count)]
    x, cases, domains = map(np.concatenate, zip(*episodes, strict=True))
    is_used = {"novel_class_odds": cases != _UNRELATED, "unrelated_odds": (cases != _NOVEL) & (domains != "")}
    values = {}
    for quantity, rows in is_used.items():
        regression = LogisticRegression(max_iter=1000).fit(x[rows], cases[rows] != _KNOWN)
        values |= dict(zip(_get_keys(quantity), [*regression.intercept_, *regression.coef_[0]], strict=True))
    unrelated_log_odds = regression.decision_function(x)
    thresholds = [
        np.quantile(unrelated_log_odds[(domains == domain) & (cases == _KNOWN)], 1 - _FALSE_UNKNOWN_RATE)
        for domain in set(domains) - {""}
    ]
    return values | {"unknown_threshold": max(thresholds)}


def resample_supports(
    rng: Generator, features: FeatureSet, ways: int, shots: int, hyperparameters: Hyperparameters
) -> tuple[DiscriminantPosterior, np.ndarray, np.ndarray]:
    """Fit 12 supports of the same classes; return one posterior, 40 queries, and their variation between supports."""
    classes = rng.permutation(features.class_count)[:ways]
    queries = rng.permutation(features.query_x[np.isin(features.query_y, classes)])[:40]
    y = np.repeat(np.arange(ways), shots)
    supports = [np.concatenate([rng.permutation(features.groups[c])[:shots] for c in classes]) for _ in range(12)]
    posteriors = [ks.fit_posterior(None, features.x[rows, 0], y, hyperparameters=hyperparameters) for rows in supports]
    variation = compute_mutual_information(np.array([posterior.predict_log_probs(queries) for posterior in posteriors]))
    # Bessel's correction, and the finite population correction for supports that overlap.
    population_factor = 1 - shots / np.mean([len(features.groups[c]) for c in classes])
    return posteriors[0], queries, variation * len(supports) / (len(supports) - 1) / population_factor


def _draw_variation_tasks(
    feature_sets: list[FeatureSet], hyperparameters: Hyperparameters
) -> Iterator[tuple[DiscriminantPosterior, np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    for features in feature_sets:
        for shots in (1, 2, 5, 15) * {"large": 4, "photos": 1}.get(features.kind, 0):
            if 2 * shots <= min(map(len, features.groups)):
                ways = min(features.class_count, rng.choice([3, 5, 5, 10]))
                yield resample_supports(rng, features, ways, shots, hyperparameters)


def fit_logit_variance(feature_sets: list[FeatureSet], hyperparameters: Hyperparameters) -> Values:
    """Match the draws' mutual information to the variation between supports, in its pattern and its mean."""
    tasks = list(_draw_variation_tasks(feature_sets, hyperparameters))

    def compute_residuals(vector: np.ndarray) -> np.ndarray:
        quantity = dataclasses.replace(
            hyperparameters.logit_variance_scale, intercept=vector[0], slopes=tuple(vector[1:])
        )
        trial = dataclasses.replace(hyperparameters, logit_variance_scale=quantity)
        residuals = []
        for posterior, queries, variation in tasks:
            posterior = posterior._replace(sources=posterior.sources._replace(hyperparameters=trial))
            estimate = posterior.summarize_draws(compute_mutual_information, queries, 48, 0, joint=False)
            pattern = stats.zscore(estimate + 1e-9 * np.arange(len(queries))) - stats.zscore(variation)
            log_ratio = np.log((estimate.mean() + 0.003) / (variation.mean() + 0.003))
            residuals += [pattern / len(queries) ** 0.5, [log_ratio]]
        return np.concatenate(residuals)

    keys = _get_keys("logit_variance_scale")
    result = least_squares(compute_residuals, np.full(len(keys), 0.1), diff_step=0.02, ftol=3e-3)
    return dict(zip(keys, result.x, strict=True))
