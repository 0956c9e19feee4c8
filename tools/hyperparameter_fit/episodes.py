"""Random tasks of every kind that the model meets, padded to a few shapes so that few programs are compiled."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from kshot_jax.data.task_data import TaskData
from kshot_jax.discriminant.hyperparameters import Hyperparameters
from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.discriminant.prior_fitting import learn_prior
from tools.hyperparameter_fit.datasets import FeatureSet, build_feature_set

QUERY_COUNT = 48
POOL_SIZE = 120
BASE_MEAN_COUNT = 64
POOL_KINDS = {"balanced": 0.45, "skewed": 0.3, "three classes": 0.1, "out of distribution": 0.15}


class Shape(NamedTuple):
    """The padded size of an episode, and the relative frequency of each kind of feature set in it."""

    class_count: int
    example_count: int
    feature_count: int  # 0: that of the widest feature set
    kinds: dict[str, float]


ONE_SHOT = Shape(30, 32, 0, {"photos": 1, "large": 2, "table": 0.6})
FEW_SHOT = Shape(16, 80, 0, {"photos": 1, "large": 2})
TABLE = Shape(10, 200, 64, {"table": 1})
MANY_SHOT = Shape(77, 400, 384, {"large": 1})


class Task(NamedTuple):
    """A task before padding."""

    features: FeatureSet
    classes: np.ndarray  # the feature set's labels
    rows: np.ndarray
    x: np.ndarray
    y: np.ndarray
    queries: np.ndarray
    labels: np.ndarray


class Episode(NamedTuple):
    """A padded task. `data.class_frequencies` is one for a real class and zero for padding."""

    prior: LearnedPrior | None
    data: TaskData
    queries: np.ndarray
    labels: np.ndarray


def _pad(array: np.ndarray, *shape: int) -> np.ndarray:
    return np.pad(array.astype(np.float32), [(0, n - size) for n, size in zip(shape, array.shape, strict=True)])


def draw_feature_set(rng: Generator, feature_sets: list[FeatureSet], shape: Shape) -> FeatureSet:
    """Draw a feature set that fits `shape`."""
    max_width = shape.feature_count or np.inf
    weights = np.array([shape.kinds.get(s.kind, 0) if s.x.shape[-1] <= max_width else 0 for s in feature_sets], float)
    return feature_sets[rng.choice(len(feature_sets), p=weights / weights.sum())]


def _draw_counts(rng: Generator, features: FeatureSet, shape: Shape) -> np.ndarray:
    """Draw the number of examples of each class: mostly equal, and sometimes imbalanced."""
    max_ways = min(features.class_count, shape.class_count)
    ways = max_ways if rng.random() < 0.6 and features.kind != "large" else rng.integers(2, max_ways + 1)
    variant = rng.random()
    if shape.example_count < 50:
        return np.full(ways, 2 if variant > 0.7 else 1) if variant < 0.8 else rng.choice([1, 1, 2, 5], ways)
    if shape.example_count < 100:
        if variant < 0.5:
            return np.full(ways, rng.choice([2, 3, 5, 5, 5, 8]))
        return rng.choice([1, 2, 5, 8], ways) if variant < 0.85 else np.append(1, np.full(ways - 1, 5))
    shots = int((shape.example_count / ways + 0.5) ** rng.uniform(0.3 if features.kind == "table" else 0, 1))
    return np.full(ways, shots) if variant < 0.7 else rng.choice([1, 5, 10, 20, 70], ways)


def draw_task(rng: Generator, features: FeatureSet, shape: Shape, zero_shot_fraction: float = 0.0) -> Task:
    """Draw a task in which about `zero_shot_fraction` of the classes have no example."""
    counts = _draw_counts(rng, features, shape)
    while counts.sum() > shape.example_count:
        counts = _draw_counts(rng, features, shape)
    classes = rng.permutation(features.class_count)[: len(counts)]
    counts = np.where(rng.random(len(counts)) < zero_shot_fraction, 0, counts)
    rows = np.concatenate([rng.permutation(features.groups[c])[:n] for c, n in zip(classes, counts, strict=True)])
    if features.kind == "table" and len(rows) > 40 and rng.random() < 0.5:  # At the classes' natural frequencies.
        rows = rng.permutation(len(features.y))[: len(rows)]
        classes = np.unique(features.y[rows])
    class_indices = np.full(features.class_count, -1)
    class_indices[classes] = np.arange(len(classes))
    x = features.x[rows]
    y = class_indices[features.y[rows]]
    if features.kind != "table" and 0 < len(rows) < shape.example_count and rng.random() < 0.12:  # Near-duplicates.
        repeated = rng.choice(len(rows), min(shape.example_count - len(rows), 2 * len(rows)))
        first, second = features.x[rng.integers(len(features.x), size=(2, len(repeated)))]
        x = np.concatenate([x, x[repeated] + rng.uniform(0, 0.2) * (first - second)])
        y = np.append(y, y[repeated])
    query_rows = np.flatnonzero(class_indices[features.query_y] >= 0)
    query_rows = rng.choice(query_rows, QUERY_COUNT, replace=len(query_rows) < QUERY_COUNT)
    return Task(
        features, classes, rows, x, y, features.query_x[query_rows], class_indices[features.query_y[query_rows]]
    )


def add_outlier(rng: Generator, task: Task) -> Task:
    """Displace one example by 1 to 30 times the examples' standard deviation, in a random direction."""
    x = task.x.copy()
    distance = np.exp(rng.uniform(0, np.log(30))) * np.sqrt(x.var(axis=0).mean())
    x[rng.integers(len(x))] += distance * rng.normal(size=x.shape[-1])
    return task._replace(x=x)


def pad_task(
    task: Task,
    shape: Shape,
    max_width: int,
    view_count: int = 1,
    vectors: np.ndarray | None = None,
    pool: np.ndarray | None = None,
    prior: LearnedPrior | None = None,
) -> Episode:
    """Pad with examples of weight zero, features of value zero and classes of frequency zero."""
    width = shape.feature_count or max_width
    data = TaskData(
        _pad(task.x[:, :view_count], shape.example_count, view_count, width),
        _pad(task.y, shape.example_count).astype(np.int32),
        _pad(np.ones(len(task.y)), shape.example_count),
        None if vectors is None else _pad(vectors, shape.class_count, width),
        None if pool is None else _pad(pool, POOL_SIZE, width),
        _pad(np.ones(len(task.classes)), shape.class_count),
    )
    return Episode(prior, data, _pad(task.queries, QUERY_COUNT, width), task.labels)


def draw_class_vectors(rng: Generator, task: Task, named_sets: list[FeatureSet]) -> np.ndarray:
    """Return the right names or, sometimes, shuffled ones, another domain's, noisy ones, or only some."""
    vectors = task.features.class_vectors[task.classes]
    variant = rng.random()
    if variant < 0.2 and len(np.unique(task.y)) == len(vectors):
        others = [
            s.class_vectors for s in named_sets if s.backbone == task.features.backbone and s is not task.features
        ]
        if variant < 0.08 and sum(map(len, others)) >= len(vectors):
            return rng.permutation(np.concatenate(others))[: len(vectors)]
        return rng.permutation(vectors)
    if 0.2 <= variant < 0.35 and len(task.y):
        angle = rng.uniform(0.6, 1.4)
        centre = vectors.mean(axis=0)
        return centre + np.cos(angle) * (vectors - centre) + np.sin(angle) * rng.permutation(vectors - centre)
    is_unnamed = (variant > 0.95) & (rng.random(len(vectors)) < 0.4) & np.isin(np.arange(len(vectors)), task.y)
    return np.where(is_unnamed[:, None], 0, vectors)


def get_other_domains(features: FeatureSet, feature_sets: list[FeatureSet]) -> list[np.ndarray]:
    """Return the queries of the other domains under the same backbone."""
    return [s.query_x for s in feature_sets if s.backbone == features.backbone and s.domain != features.domain]


def draw_pool(rng: Generator, task: Task, feature_sets: list[FeatureSet]) -> np.ndarray:
    """Draw unlabelled examples of one of `POOL_KINDS` from the rows that the task does not use."""
    features = task.features
    ways = len(task.classes)
    kind = rng.choice(list(POOL_KINDS), p=list(POOL_KINDS.values()))
    unused_rows = np.setdiff1d(np.arange(len(features.y)), task.rows)
    query_rows = np.arange(len(features.query_y))
    if rng.random() < 0.7:  # Otherwise the pool may contain the queries.
        query_rows = np.flatnonzero(~np.isin(features.query_x.sum(axis=1), task.queries.sum(axis=1)))
    x = np.concatenate([features.x[unused_rows, 0], features.query_x[query_rows]])
    y = np.append(features.y[unused_rows], features.query_y[query_rows])
    rates = np.zeros(features.class_count)
    rates[task.classes] = {"skewed": np.geomspace(1, 0.1, ways), "three classes": np.arange(ways) < 3}.get(kind, 1)
    pool = rng.permutation(x[rng.random(len(y)) < rates[y]])[: min(POOL_SIZE, ways * rng.choice([7, 15, 30]))]
    other_domains = get_other_domains(features, feature_sets)
    options = [x[rates[y] == 0], other_domains[rng.integers(len(other_domains))] if other_domains else x[:0]]
    options = [option for option in options if len(option)]
    if kind == "out of distribution" and options:
        replacements = rng.permutation(options[rng.integers(len(options))])[: len(pool) // rng.integers(1, 3)]
        pool[: len(replacements)] = replacements
    return pool


def _select_classes(features: FeatureSet, classes: np.ndarray) -> FeatureSet:
    splits = [
        (x[np.isin(y, classes)], np.searchsorted(classes, y[np.isin(y, classes)]))
        for x, y in ((features.x, features.y), (features.query_x, features.query_y))
    ]
    return build_feature_set(features.domain, features.backbone, features.kind, *splits)


def learn_priors(features: FeatureSet, hyperparameters: Hyperparameters) -> Iterator[tuple[FeatureSet, LearnedPrior]]:
    """Yield some of the classes, each time with a prior that is learned from the others."""
    if features.trained_classes is not None:
        yield (
            features,
            learn_prior(features.trained_classes.x, features.trained_classes.y, hyperparameters=hyperparameters),
        )
        return
    for seed in range(2):
        order = np.random.default_rng(seed).permutation(features.class_count)
        bounds = [max(features.class_count // 4, 5), features.class_count * 9 // 20 + 1]
        novel, held_out, base = map(np.sort, np.split(order, bounds))
        splits = [base, held_out] if seed and len(held_out) >= 5 else [np.union1d(base, held_out)]
        examples, *validation = (_select_classes(features, classes).merge_splits() for classes in splits)
        yield _select_classes(features, novel), learn_prior(*examples, *validation, hyperparameters=hyperparameters)


def pad_prior(prior: LearnedPrior, width: int) -> LearnedPrior:
    """Pad `prior` to `width` features and `BASE_MEAN_COUNT` base classes, and drop its density."""
    domain = type(prior.domain)(_pad(prior.domain.whitening, width, width), *map(np.float32, prior.domain[1:]))
    base_means = prior.base_means[np.arange(BASE_MEAN_COUNT) % len(prior.base_means)]
    return dataclasses.replace(
        prior,
        mean=0.0,
        root=1.0,
        centre=_pad(prior.centre, width),
        metric=_pad(prior.metric, width, width),
        domain=domain,
        base_means=_pad(base_means, BASE_MEAN_COUNT, width),
        adjustment=np.float32(prior.adjustment),
    )
