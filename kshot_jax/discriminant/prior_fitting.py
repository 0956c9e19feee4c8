"""Learns a prior from base classes, selecting its covariance by the log loss on episodes of held-out classes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.array_ops import MASKED_LOGIT, apply_in_chunks, l2_normalize
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.episodes import draw_episodes, group_indices_by_class, make_feasible_plan
from kshot_jax.data.task_data import TaskData
from kshot_jax.data.validation import as_features, encode_labels
from kshot_jax.discriminant.covariances import (
    DEFAULT_CANDIDATES,
    BaseClasses,
    Candidate,
    compute_ridge_whitening,
    find_candidate,
)
from kshot_jax.discriminant.hyperparameters import Hyperparameters, load_hyperparameters
from kshot_jax.discriminant.learned_prior import (
    DomainStatistics,
    LearnedPrior,
    build_prior_from_root,
    compute_metric,
    compute_shift_statistics,
)
from kshot_jax.discriminant.outliers import suppress_outliers
from kshot_jax.discriminant.posterior import fit_mode
from kshot_jax.discriminant.scores import compute_query_scores
from kshot_jax.discriminant.stacking import StackingObjective, find_mode
from kshot_jax.errors import InputError
from kshot_jax.progress import create_progress_bar

MIN_CLASSES = 4
MAX_FEATURES = 8192
_MAX_FOLD_COUNT = 4
_MAX_BASE_MEANS = 256
_MAX_HELD_OUT_CLASSES = 100
_MAX_HELD_OUT_EXAMPLES = 4000
# For each number of shots, the (ways, episode count) pairs on which the sources' weights are adjusted.
_ADJUSTMENT_EPISODES = {1: ((5, 120), (10, 40)), 5: ((5, 40), (10, 12))}
_MAX_ADJUSTMENT_WAYS = 10


class _Fold(NamedTuple):
    base: BaseClasses
    held_out: Dataset


class _SearchResult(NamedTuple):
    nll: float
    parameters: dict[str, float]
    roots: list[np.ndarray]  # one per fold


def _summarize_classes(x: np.ndarray, y: np.ndarray) -> BaseClasses:
    centre = x.mean(axis=0, dtype=np.float64)
    directions = apply_in_chunks(lambda chunk: l2_normalize(chunk - centre).astype(np.float32), x, 8192)
    return BaseClasses(centre, directions, np.unique(y, return_inverse=True)[1])


def _sample_held_out(x: np.ndarray, y: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> Dataset:
    """Sample from `classes`. The smallest are dropped, so that they do not limit every episode's shots."""
    all_groups = group_indices_by_class(y, y.max() + 1)
    groups = [all_groups[label] for label in classes if len(all_groups[label]) > 1]
    if len(groups) < 2:
        raise InputError(f"validation needs at least 2 classes with two or more examples each, got {len(groups)}.")
    min_size = min(np.quantile([len(group) for group in groups], 0.34, method="lower"), 15)
    groups = [groups[i] for i in rng.permutation(len(groups)) if len(groups[i]) >= min_size][:_MAX_HELD_OUT_CLASSES]
    groups = [rng.permutation(group)[: _MAX_HELD_OUT_EXAMPLES // max(len(groups), 40)] for group in groups]
    labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    names = tuple(map(str, range(len(groups))))
    return Dataset(x[np.concatenate(groups)].astype(np.float64), labels, np.zeros(len(labels), bool), names, "held out")


def _split_folds(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> list[_Fold]:
    usable = rng.permutation(np.flatnonzero(np.bincount(y) > 1))
    if len(usable) < MIN_CLASSES:
        raise InputError(
            f"learn_prior needs at least {MIN_CLASSES} classes with two or more examples each, got {len(usable)}. "
            "Without base classes, use KShotClassifier() alone."
        )
    splits = np.array_split(usable, min(max(len(usable) // 5, 2), _MAX_FOLD_COUNT))
    folds = []
    # With hundreds of classes, one fold already holds out as many as are sampled.
    for classes in splits[: -(-_MAX_HELD_OUT_CLASSES // len(splits[0]))]:
        is_base = ~np.isin(y, classes)
        folds.append(_Fold(_summarize_classes(x[is_base], y[is_base]), _sample_held_out(x, y, classes, rng)))
    return folds


def _compute_tempered_nll(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the log loss of `scores[episodes, queries, classes]` at the best temperature."""
    flat = scores.reshape(1, -1, scores.shape[-1])
    targets = np.eye(flat.shape[-1], dtype=flat.dtype)[np.tile(labels, len(scores))]
    objective = StackingObjective(flat, 0, targets, np.full(1, 2, flat.dtype), np.ones(1, flat.dtype))
    return -float(objective.log_prob(find_mode(objective).log_weights)) / len(targets)


def _build_root_scorer(folds: Sequence[_Fold], seed: int) -> Callable[[Sequence[np.ndarray]], float]:
    """Return a fast proxy of the model's log loss under one root per fold: cosines to class means at 1 and 5 shots."""
    fold_episodes = [
        [draw_episodes(data, make_feasible_plan(data, 10, shots, 6), seed, 240 // len(folds)) for shots in (1, 5)]
        for _, data in folds
    ]

    def score_roots(roots: Sequence[np.ndarray]) -> float:
        nlls = []
        for fold, root, episode_sets in zip(folds, roots, fold_episodes, strict=True):
            z = l2_normalize(l2_normalize(fold.held_out.x - fold.base.centre).astype(np.float32) @ root)
            for episodes in episode_sets:
                sums = z[episodes.support].reshape(len(episodes.support), episodes.ways, -1, z.shape[1]).sum(axis=2)
                nlls.append(_compute_tempered_nll(z[episodes.query] @ l2_normalize(sums).mT, episodes.query_labels))
        return float(np.mean(nlls))

    return score_roots


def _search_parameters(
    candidate: Candidate, folds: Sequence[_Fold], score_roots: Callable[[Sequence[np.ndarray]], float]
) -> _SearchResult:
    """Run two sweeps of coordinate descent over the candidate's grid."""
    estimators = [candidate.prepare(fold.base) for fold in folds]
    compute_nll = functools.cache(lambda **parameters: score_roots([estimate(**parameters) for estimate in estimators]))
    best = {name: values[0] for name, values in candidate.grid.items()}
    for name in 2 * list(candidate.grid):
        best = min((best | {name: value} for value in candidate.grid[name]), key=lambda trial: compute_nll(**trial))
    return _SearchResult(compute_nll(**best), best, [estimate(**best) for estimate in estimators])


def _fit_adjustment(
    hyperparameters: Hyperparameters, folds: Sequence[_Fold], priors: Sequence[LearnedPrior], seed: int
) -> np.ndarray:
    """Fit `LearnedPrior.adjustment` on episodes of the held-out classes.

    Episodes reuse the held-out examples, so together their queries get at most the weight of those examples.
    """
    example_count = sum(len(fold.held_out.y) for fold in folds)
    precision = np.array([hyperparameters.means_weight_spread(), hyperparameters.other_weights_spread()]) ** -2
    modes = []
    for shots, shapes in _ADJUSTMENT_EPISODES.items():
        terms = []
        labels = []
        for ((_, data), prior), (ways, count) in itertools.product(zip(folds, priors, strict=True), shapes):
            plan = make_feasible_plan(data, ways, shots, 8)
            episodes = draw_episodes(data, plan, seed + 1, -(-count // len(folds)))
            for support, query in zip(episodes.support, episodes.query, strict=True):
                task = TaskData(data.x[support, None], episodes.support_labels, np.ones(len(support)))
                posterior, objective = fit_mode(hyperparameters, prior, task, plan.ways)
                scores = compute_query_scores(posterior.sources, posterior.means, data.x[query]).values
                padding = ((0, 0), (0, 0), (0, _MAX_ADJUSTMENT_WAYS - plan.ways))
                terms.append(np.pad(np.exp(objective.prior_mean)[:, None, None] * scores, padding))
                terms[-1][1, :, plan.ways :] = MASKED_LOGIT
                labels.append(episodes.query_labels)
        targets = np.eye(_MAX_ADJUSTMENT_WAYS)[np.concatenate(labels)]
        targets *= min(example_count / len(targets), 1)
        means, neighbors, base = np.concatenate(terms, axis=1)
        objective = StackingObjective(np.stack([means, base]), neighbors, targets, np.zeros(2), precision)
        modes.append(find_mode(objective).log_weights)
    return np.linalg.solve([[1, 1 / shots] for shots in _ADJUSTMENT_EPISODES], np.array(modes)).T


def _compute_whitening(base: BaseClasses) -> np.ndarray:
    count, feature_count = base.directions.shape
    # With few classes or examples much of the space is unobserved, so the ridge grows.
    ridge = 0.1 + 5 / len(base.means) + feature_count / count
    return compute_ridge_whitening(base.directions.T @ base.directions, ridge).astype(np.float32)


def _measure_domains(folds: Sequence[_Fold], roots: Sequence[np.ndarray], unvalidated: bool) -> list[DomainStatistics]:
    """Return each fold's own whitening, with the statistics of all folds' held-out classes."""
    whitenings = [_compute_whitening(fold.base) for fold in folds]
    by_class = []
    for (base, data), root, whitening in zip(folds, roots, whitenings, strict=True):
        centred = (data.x - base.centre).astype(np.float32)
        statistics = compute_shift_statistics(centred, centred @ compute_metric(root), whitening)
        by_class += [statistics[rows] for rows in group_indices_by_class(data.y, len(data.class_names))]
    means = np.array([rows.mean(axis=0) for rows in by_class])
    within = np.mean([rows.var(axis=0) for rows in by_class], axis=0)
    deviation = np.sqrt(means.var(axis=0, ddof=1) + within / len(means) + 1e-4)
    return [DomainStatistics(w, means.mean(axis=0), deviation, unvalidated=float(unvalidated)) for w in whitenings]


def _build_unadjusted_prior(base: BaseClasses, root: np.ndarray, domain: DomainStatistics) -> LearnedPrior:
    base_means = base.means[:: -(-len(base.means) // _MAX_BASE_MEANS)]
    domain = domain._replace(class_count=float(len(base.means)))
    return build_prior_from_root(base.centre, root, domain, base_means, np.zeros((2, 2)))


def _check_examples(x: ArrayLike, y: ArrayLike, prefix: str, outlier_radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return validated features and class indices, without gross outliers."""
    features = as_features(x, f"{prefix}x", keep_double=True)
    classes, labels = encode_labels(y, f"{prefix}y", features.shape[:1])
    clipped, weights = suppress_outliers(
        outlier_radius, features, labels, np.ones(len(labels), features.dtype), len(classes)
    )
    return np.asarray(clipped[weights > 0]), labels[weights > 0]


def learn_prior(
    x: ArrayLike,
    y: ArrayLike,
    validation: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    candidates: Sequence[str] = DEFAULT_CANDIDATES,
    seed: int = 0,
    hyperparameters: Hyperparameters | None = None,
) -> LearnedPrior:
    """Learn a prior for the default model from base classes.

    Parameters
    ----------
    x : array-like of shape (n, d)
        Embeddings of the base classes, with d at most 8,192.
    y : array-like of shape (n,)
        Their labels. At least 4 classes need two or more examples.
    validation : tuple of (x, y), optional
        Examples of other classes on which to select the covariance, ideally classes that the backbone was not trained
        on. By default the base classes are cross-validated. The final covariance is estimated from both.
    candidates : sequence of str
        The covariance estimators to select among: "isotropic", "base_weights", "class_statistics", or any of the
        papers' families, such as "student_t" or "gmm3_full".
    seed : int
        The seed of the folds and the episodes.
    hyperparameters : Hyperparameters, optional
        A replacement for the packaged hyperparameters.

    Returns
    -------
    LearnedPrior
        The prior. Its `summary` holds the selected estimator and each candidate's log loss.

    Raises
    ------
    InputError
        If an array is not finite or has the wrong shape, there are too few classes, or a candidate is unknown.
    """
    rng = np.random.default_rng(seed)
    hyperparameters = hyperparameters or load_hyperparameters()
    named = {name: find_candidate(name) for name in ([candidates] if isinstance(candidates, str) else candidates)}
    if not named:
        raise InputError(f"candidates must name at least one estimator, got {candidates!r}.")
    features, labels = _check_examples(x, y, "", hyperparameters.outlier_radius())
    if features.shape[1] > MAX_FEATURES:
        raise InputError(f"x must have at most {MAX_FEATURES} features, got {features.shape[1]}.")
    if validation is None:
        folds = _split_folds(features, labels, rng)
    else:
        if len(validation) != 2:
            raise InputError(f"validation must be a pair (x, y), got {len(validation)} items.")
        validation_x, validation_y = _check_examples(*validation, "validation ", hyperparameters.outlier_radius())
        if validation_x.shape[1] != features.shape[1]:
            raise InputError(f"validation x has {validation_x.shape[1]} features, but x has {features.shape[1]}.")
        held_out = _sample_held_out(validation_x, validation_y, np.unique(validation_y), rng)
        folds = [_Fold(_summarize_classes(features, labels), held_out)]
        features = np.concatenate([features, validation_x])
        labels = np.concatenate([labels, validation_y + labels.max() + 1])

    with create_progress_bar("Learning the prior", len(named) + 2, "step") as bar:
        score_roots = _build_root_scorer(folds, seed)
        results = {}
        for name, candidate in named.items():
            results[name] = _search_parameters(candidate, folds, score_roots)
            bar.update()
        family = min(results, key=lambda name: results[name].nll)
        _, parameters, roots = results[family]
        domains = _measure_domains(folds, roots, unvalidated=validation is None)
        fold_priors = list(map(_build_unadjusted_prior, [fold.base for fold in folds], roots, domains))
        adjustment = _fit_adjustment(hyperparameters, folds, fold_priors, seed)
        bar.update()
        base = _summarize_classes(features, labels)
        domain = domains[0]._replace(whitening=_compute_whitening(base))
        prior = _build_unadjusted_prior(base, named[family].prepare(base)(**parameters), domain)
    nlls = {name: result.nll for name, result in results.items()}
    summary = {"family": family, **parameters, "classes": len(base.means), "nll": nlls}
    return dataclasses.replace(prior, adjustment=adjustment, summary=summary)
