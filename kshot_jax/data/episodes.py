"""Sampling of k-shot episodes, as indices into a data set."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.data.dataset import Dataset
from kshot_jax.data.validation import encode_labels
from kshot_jax.errors import InputError

# Independent random streams under one seed.
_CLASS_STREAM = 2
_EXAMPLE_STREAM = 3


class Episodes(NamedTuple):
    """Row indices of a batch of episodes, ordered by class, with equally many for each class.

    Attributes
    ----------
    support : ndarray of int, shape (episodes, ways * shots)
        The labelled examples of each episode.
    query : ndarray of int, shape (episodes, ways * queries)
        The examples to classify.
    ways : int
        The number of classes in an episode.
    first : int
        The index of the first episode, from which its random key is derived.
    """

    support: np.ndarray
    query: np.ndarray
    ways: int
    first: int = 0

    @property
    def support_labels(self) -> np.ndarray:
        """The labels of `support` in every episode, from 0 to `ways` - 1, with shape (ways * shots,)."""
        return np.repeat(np.arange(self.ways), self.support.shape[1] // self.ways)

    @property
    def query_labels(self) -> np.ndarray:
        """The labels of `query` in every episode, from 0 to `ways` - 1, with shape (ways * queries,)."""
        return np.repeat(np.arange(self.ways), self.query.shape[1] // self.ways)


class EpisodePlan(NamedTuple):
    """The shape of an episode, and where its examples come from."""

    ways: int
    shots: int
    queries: int = 0  # per class; 0 takes the largest number that every class has
    restarts: int = 1  # the number of consecutive episodes that share their classes
    from_test: bool = False  # the support comes from the training examples and the queries from the test examples


def group_indices_by_class(y: np.ndarray, class_count: int, mask: np.ndarray | None = None) -> list[np.ndarray]:
    """Return the row indices of each class in ascending order, restricted to `mask` if it is given."""
    order = np.argsort(y, kind="stable")
    if mask is not None:
        order = order[mask[order]]
    return np.split(order, np.cumsum(np.bincount(y[order], minlength=class_count))[:-1])


def count_queries_per_class(data: Dataset, plan: EpisodePlan) -> int:
    """Return the number of queries per class, or raise an `InputError` that names a class with too few examples."""
    class_count = len(data.class_names)
    if plan.ways > class_count:
        raise InputError(
            f"{plan.ways}-way episodes need {plan.ways} classes, but there are {class_count} to draw from."
        )
    min_queries = max(plan.queries, 1)
    if plan.from_test:
        requirements = [(~data.is_test, plan.shots, "training examples"), (data.is_test, min_queries, "test examples")]
    else:
        requirements = [(np.ones_like(data.is_test), plan.shots + min_queries, "examples")]
    for mask, required, noun in requirements:
        counts = np.bincount(data.y[mask], minlength=class_count)
        if counts.min() < required:
            name = data.class_names[counts.argmin()]
            raise InputError(
                f"The class '{name}' has {counts.min()} {noun}; {plan.shots}-shot episodes need {required}."
            )
    return plan.queries or int(counts.min()) - (0 if plan.from_test else plan.shots)


def draw_episode_classes(class_count: int, plan: EpisodePlan, seed: int, episode_index: int) -> np.ndarray:
    """Return the classes of one episode."""
    rng = np.random.default_rng([seed, _CLASS_STREAM, episode_index // plan.restarts])
    return rng.choice(class_count, plan.ways, replace=False)


def draw_episodes(data: Dataset, plan: EpisodePlan, seed: int, stop: int, start: int = 0) -> Episodes:
    """Return episodes `start:stop`. Each depends only on `seed` and its index; more shots extend a support."""
    query_count = count_queries_per_class(data, plan)
    class_count = len(data.class_names)
    support_rows = group_indices_by_class(data.y, class_count, ~data.is_test if plan.from_test else None)
    test_rows = group_indices_by_class(data.y, class_count, data.is_test)
    support = np.empty((stop - start, plan.ways, plan.shots), np.int32)
    query = np.empty((stop - start, plan.ways, query_count), np.int32)
    for row, episode_index in enumerate(range(start, stop)):
        rng = np.random.default_rng([seed, _EXAMPLE_STREAM, episode_index])
        for way, label in enumerate(draw_episode_classes(class_count, plan, seed, episode_index)):
            shuffled = rng.permutation(support_rows[label])
            support[row, way] = shuffled[: plan.shots]
            query[row, way] = (rng.permutation(test_rows[label]) if plan.from_test else shuffled)[-query_count:]
    return Episodes(support.reshape(len(support), -1), query.reshape(len(query), -1), plan.ways, start)


def sample_episodes(
    y: ArrayLike,
    ways: int = 5,
    shots: int = 1,
    queries: int = 15,
    episodes: int = 1000,
    *,
    seed: int = 0,
    is_test: ArrayLike | None = None,
    restarts: int = 1,
) -> Episodes:
    """Sample few-shot episodes as row indices into labelled examples.

    An experiment draws the same episodes from the same classes with the same seed.

    Parameters
    ----------
    y : array_like, shape (n,)
        The label of each example: integers or strings.
    ways : int, default 5
        The number of classes in an episode, at least 2.
    shots : int, default 1
        The number of support examples per class.
    queries : int, default 15
        The number of query examples per class. 0 takes the largest number that every class has.
    episodes : int, default 1000
        The number of episodes.
    seed : int, default 0
        The random seed. An episode depends only on the seed and on its index.
    is_test : array_like of bool, shape (n,), optional
        If given, the queries come from the rows that it marks, and the support from the others.
    restarts : int, default 1
        The number of consecutive episodes that share their classes.

    Returns
    -------
    Episodes
        `support` with shape (episodes, ways * shots) and `query` with shape (episodes, ways * queries). Their labels,
        `support_labels` and `query_labels`, run from 0 to `ways` - 1 and are the same in every episode.

    Raises
    ------
    InputError
        If a count is out of range, a shape is wrong, or there are too few classes or examples.
    """
    for name, value, minimum in (
        ("ways", ways, 2),
        ("shots", shots, 1),
        ("queries", queries, 0),
        ("episodes", episodes, 1),
        ("restarts", restarts, 1),
        ("seed", seed, 0),
    ):
        if not isinstance(value, int | np.integer) or value < minimum:
            raise InputError(f"{name} must be an integer >= {minimum}, got {value!r}.")
    classes, labels = encode_labels(y, "y", np.shape(y)[:1] or (1,))
    test_mask = np.zeros(len(labels), bool) if is_test is None else np.asarray(is_test, bool)
    if test_mask.shape != labels.shape:
        raise InputError(f"is_test must have the shape {list(labels.shape)}, like y, got {list(test_mask.shape)}.")
    data = Dataset(labels, labels, test_mask, tuple(map(str, classes)), "")
    return draw_episodes(data, EpisodePlan(ways, shots, queries, restarts, is_test is not None), seed, episodes)


def make_feasible_plan(data: Dataset, ways: int, shots: int, queries: int) -> EpisodePlan:
    """Return the plan nearest to the requested one that the smallest class allows."""
    min_class_size = int(np.bincount(data.y).min())
    shots = max(min(shots, min_class_size - min(queries, min_class_size // 2)), 1)
    return EpisodePlan(min(ways, len(data.class_names)), shots, max(min(queries, min_class_size - shots), 1))
