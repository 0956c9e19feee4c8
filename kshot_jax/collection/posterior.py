"""One posterior over the classes of all rows of a collection."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.array_ops import TINY, l2_normalize
from kshot_jax.collection.accuracy_estimate import Interval, compute_accuracy_interval, sample_counts
from kshot_jax.collection.active_learning import select_rows
from kshot_jax.collection.graph import CollectionGraph, parse_features, update_graph
from kshot_jax.collection.hyperparameters import CollectionHyperparameters, load_collection_hyperparameters
from kshot_jax.collection.matrices import map_rows
from kshot_jax.collection.row_scores import calibrate_rows, score_rows
from kshot_jax.collection.task import encode_task, parse_seed
from kshot_jax.collection.unknown_groups import cluster_rows
from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.errors import InputError, check_positive_integer


def _compute_margins(probabilities: np.ndarray) -> np.ndarray:
    """Return the difference between the two largest of each row's `probabilities[n, C]`. A missing one is 0."""
    if not probabilities.shape[1]:
        return np.zeros(len(probabilities))
    rows = np.arange(len(probabilities))
    others = probabilities.copy()
    best = others.argmax(axis=1)  # Two passes of `argmax` are faster than one of `partition` or `max`.
    others[rows, best] = 0
    return probabilities[rows, best] - others[rows, others.argmax(axis=1)]


@dataclass(frozen=True, eq=False, repr=False)
class CollectionPosterior:
    """The posterior over the classes of a collection's n rows, as `fit_collection` returns it.

    Attributes
    ----------
    classes : array of shape [C]
        The labelled and the named classes, sorted.
    probabilities : array of shape [n, C]
        With `unknown_probability`, each row sums to 1. A labelled row has probability 1 for its label. Above 4 million
        entries it is a read-only float32 array.
    unknown_probability : array of shape [n]
        The probability that a row is of none of `classes`.
    label_indices : array of shape [n]
        The index in `classes` of each row's label, or -1 for an unlabelled row.
    name_weight : float
        The inferred weight of the class vectors. It is near 0 if they disagree with the labels.
    block_variances : array
        The inferred variance of the weights on each block of features, relative to its prior mean: first for the
        smoothed blocks, then for the plain ones, and last for the metric of `prior`, if there is one.
    effect_scale : float
        The standard deviation of the error in log odds that all rows share, which sets the width of the intervals.
    graph : CollectionGraph
        Pass it to `fit_collection` in place of the features to update the posterior quickly.
    seed : int
    hyperparameters : CollectionHyperparameters
    """

    classes: np.ndarray
    probabilities: np.ndarray
    unknown_probability: np.ndarray
    label_indices: np.ndarray
    name_weight: float
    block_variances: np.ndarray
    effect_scale: float
    graph: CollectionGraph
    seed: int
    hyperparameters: CollectionHyperparameters

    def __repr__(self) -> str:
        """Summarize the sizes."""
        label_count = np.sum(self.label_indices >= 0)
        return f"CollectionPosterior({self.graph.row_count} rows, {label_count} labels, {len(self.classes)} classes)"

    @functools.cached_property
    def predicted_indices(self) -> np.ndarray:
        """The index `[n]` in `classes` of each row's most probable class, or -1 if there are no classes."""
        return (
            map_rows(lambda rows: rows.argmax(axis=1), self.probabilities) if len(self.classes) else self.label_indices
        )

    @property
    def confidence(self) -> np.ndarray:
        """The probability `[n]` that each row's predicted class is correct."""
        if not len(self.classes):
            return np.zeros(len(self.probabilities))
        return self.probabilities[np.arange(len(self.probabilities)), self.predicted_indices].astype(float)

    @property
    def is_unknown(self) -> np.ndarray:
        """Whether each row `[n]` is more probably of no known class than of one of them."""
        return self.unknown_probability > 0.5

    def estimate_accuracy(self, mask: ArrayLike | None = None) -> Interval:
        """Estimate the accuracy of the unlabelled rows' most probable classes. A row of an unknown class is wrong.

        Parameters
        ----------
        mask : boolean array of shape [n], optional
            The rows to consider. By default, all of them.

        Returns
        -------
        Interval
            The expected accuracy and its central 90% interval. All three are 1 if no unlabelled row is selected.

        Raises
        ------
        InputError
            If `mask` has another shape.
        """
        is_selected = self.label_indices < 0
        if mask is not None:
            is_selected &= self._check_per_row(mask, "mask", "b")
        return compute_accuracy_interval(self.confidence[is_selected], self.effect_scale, self.seed)

    def suggest_rows(self, count: int = 20, skipped: ArrayLike = ()) -> np.ndarray:
        """Select the unlabelled rows that are most worth labelling. This also works before there is any class.

        Parameters
        ----------
        count : int
            How many rows to select.
        skipped : array of row indices, optional
            Rows that the person passed over. They count as covered, so that different rows come up.

        Returns
        -------
        array of shape [at most count]
            Row indices, the most useful first. None is a duplicate of another, or of a labelled row.

        Raises
        ------
        InputError
            If `count` is not a positive integer, or `skipped` holds anything but row indices.
        """
        check_positive_integer(count, "count")
        uncertainty = (1 - map_rows(_compute_margins, self.probabilities)).clip(TINY)
        uncertainty = np.pad(uncertainty, (0, self.graph.example_count))
        covered = np.union1d(np.flatnonzero(self.label_indices >= 0), self._check_rows(skipped, "skipped"))
        covered = np.append(covered, np.arange(self.graph.row_count, len(uncertainty)))
        embedding = self.graph.embedding
        return select_rows(embedding, uncertainty, covered, count, self.hyperparameters.kernel_sharpness, self.seed)

    def group_unknown_rows(self, skipped: ArrayLike = ()) -> list[np.ndarray]:
        """Group the rows that are probably unknown, so that each group can be offered as a new class.

        Parameters
        ----------
        skipped : array of row indices, optional
            Rows to leave out.

        Returns
        -------
        list of arrays
            The row indices of each group of two or more. The largest group comes first, and within each group the
            most typical row.

        Raises
        ------
        InputError
            If `skipped` holds anything but row indices.
        """
        rows = np.setdiff1d(np.flatnonzero(self.is_unknown), self._check_rows(skipped, "skipped"))
        return cluster_rows(self.graph, rows)

    def find_nearest_labelled(self, row: int, count: int = 3) -> np.ndarray:
        """Find the labelled rows that are most similar to a row, which explain its prediction.

        Parameters
        ----------
        row : int
            A row index.
        count : int
            How many rows to return.

        Returns
        -------
        array of shape [at most count]
            Row indices other than `row`, the most similar first.

        Raises
        ------
        InputError
            If `row` is not a row index, or `count` is not a positive integer.
        """
        check_positive_integer(count, "count")
        rows = np.setdiff1d(np.flatnonzero(self.label_indices >= 0), self._check_rows([row], "row"))
        similarities = l2_normalize(self.graph.embedding[rows]) @ self.graph.embedding[row]
        return rows[np.argsort(-similarities, kind="stable")[:count]]

    def sample_class_counts(self, group_indices: ArrayLike | None = None, draw_count: int = 200) -> np.ndarray:
        """Draw the number of rows of each class, labelled rows included.

        Parameters
        ----------
        group_indices : integer array of shape [n], optional
            Each row's group, from 0. By default, all rows form one group.
        draw_count : int
            The number of draws.

        Returns
        -------
        array of shape [draw_count, groups, C + 1]
            The last column counts the rows of unknown classes. Above 100,000 rows, each count is drawn separately from
            its mean and variance, so that the counts sum to the number of rows only on average.

        Raises
        ------
        InputError
            If `group_indices` has another shape or type.
        """
        groups = np.zeros(self.graph.row_count, int) if group_indices is None else group_indices
        groups = self._check_per_row(groups, "group_indices", "iu")
        return sample_counts(
            self.probabilities, self.unknown_probability, groups, self.effect_scale, draw_count, self.seed
        )

    def _check_per_row(self, values: ArrayLike, name: str, kinds: str) -> np.ndarray:
        array = np.asarray(values)
        if array.shape != self.label_indices.shape or array.dtype.kind not in kinds:
            expected = f"{self.graph.row_count} {'booleans' if kinds == 'b' else 'integers'}"
            raise InputError(f"{name} must hold {expected}, got {array.dtype} of shape {list(array.shape)}.")
        return array

    def _check_rows(self, values: Any, name: str) -> np.ndarray:
        rows = np.array(list(values))
        if rows.size and (rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= self.graph.row_count):
            raise InputError(f"{name} must hold row indices from 0 to {self.graph.row_count - 1}, got {rows}.")
        return rows.astype(int)


def fit_collection(
    features: ArrayLike | CollectionGraph,
    labels: Mapping[int, Hashable] | None = None,
    class_vectors: Mapping[Any, ArrayLike] | None = None,
    prior: LearnedPrior | None = None,
    seed: int = 0,
    *,
    examples: tuple[ArrayLike, ArrayLike] | None = None,
    hyperparameters: CollectionHyperparameters | None = None,
) -> CollectionPosterior:
    """Fit one posterior over the classes of all rows of a collection.

    The classes may be unequally common, some may have neither a label nor a name, and the labelled rows need not be a
    random sample. Time and memory grow linearly with the rows.

    Parameters
    ----------
    features : array of shape [n, d], or CollectionGraph
        The embeddings of the whole collection. After new labels, pass the `graph` of the previous posterior instead,
        which skips most of the work. The graph refers to the array, so do not modify that. A large
        array or memory map, in float16 too, is read in chunks and never copied.
    labels : mapping from row index to class, optional
        The classes must be all strings or all numbers. It may be empty.
    class_vectors : mapping from class to array of shape [d], optional
        The embeddings of the classes' names. A named class needs no label.
    prior : LearnedPrior, optional
        A prior from `learn_prior`.
    seed : int
        Seeds the intervals, and the sampling of a large collection in `suggest_rows`.
    examples : tuple of arrays of shapes [e, d] and [e], optional
        The features and classes of labelled examples that are not rows of the collection.
    hyperparameters : CollectionHyperparameters, optional
        Replaces the packaged ones.

    Returns
    -------
    CollectionPosterior

    Raises
    ------
    InputError
        If an array has the wrong shape or is not finite, a key of `labels` is not a row index, the classes have mixed
        types, there are more than 5 million rows, or rows x classes exceeds 500 million.

    Examples
    --------
    >>> posterior = fit_collection([[0, 1], [1, 1], [5, 5], [5, 6]], {0: "cat", 2: "dog"})
    >>> posterior.classes[posterior.predicted_indices].tolist()
    ['cat', 'cat', 'dog', 'dog']
    """
    seed = parse_seed(seed)
    hyperparameters = hyperparameters or load_collection_hyperparameters()
    example_features, example_labels = (None, ()) if examples is None else examples
    matrix = parse_features(features, example_features)
    classes, task = encode_task(matrix.shape, len(matrix.examples), labels, example_labels, class_vectors, prior)
    graph = update_graph(features, matrix, hyperparameters.graph)
    row_count = graph.row_count
    label_indices = np.full(row_count, -1)
    if not len(classes):
        empty = np.zeros((row_count, 0))
        return CollectionPosterior(
            classes, empty, np.ones(row_count), label_indices, 0.0, np.ones(0), 0.0, graph, seed, hyperparameters
        )

    scores = score_rows(hyperparameters.classifier, graph, task)
    probabilities, unknown_probability, effect_scale = calibrate_rows(hyperparameters.calibration, graph, scores)
    probabilities = probabilities[:row_count]
    unknown_probability = unknown_probability[:row_count]
    is_inside = task.rows < row_count
    rows = task.rows[is_inside]
    label_indices[rows] = task.targets[is_inside].argmax(axis=1)
    probabilities[rows] = task.targets[is_inside]
    unknown_probability[rows] = 0
    probabilities.flags.writeable = probabilities.dtype != np.float32  # An audit shares a large array.
    return CollectionPosterior(
        classes,
        probabilities,
        unknown_probability,
        label_indices,
        0.0 if task.class_vectors is None else float(scores.fit.name_weight),
        np.asarray(scores.fit.block_variances),
        effect_scale,
        graph,
        seed,
        hyperparameters,
    )
