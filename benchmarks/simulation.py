"""Simulated labelling of collections, with the true labels standing in for the person."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import kshot_jax as ks
from kshot_jax.array_ops import l2_normalize
from kshot_jax.backbones.ensemble import BLOCKS
from kshot_jax.collection.graph import build_graph
from kshot_jax.collection.hyperparameters import CollectionHyperparameters

LABEL_TOTALS = (5, 10, 15, 20, 30, 40, 50, 60, 80, 100, 120, 140, 170, 200, 240, 280, 320, 360)
KEPT_FRACTION = 0.9


class Collection(NamedTuple):
    """Features `[n, d]`, class indices `[n]` and, if the classes have names, their vectors `[C, d]`."""

    x: np.ndarray
    y: np.ndarray
    class_vectors: np.ndarray | None

    def select_rows(self, rows: np.ndarray) -> "Collection":
        return self._replace(x=self.x[rows], y=self.y[rows])

    def subsample(self, seed: int) -> "Collection":
        return self.select_rows(
            np.random.default_rng(seed).permutation(len(self.y))[: int(KEPT_FRACTION * len(self.y))]
        )

    def make_long_tailed(self, class_count: int, smallest: int, seed: int) -> "Collection":
        """Keep `class_count` random classes, whose sizes fall geometrically from all rows to `smallest`."""
        rng = np.random.default_rng(seed)
        classes = rng.permutation(np.unique(self.y))[:class_count]
        sizes = np.geomspace(np.bincount(self.y).max(), smallest, len(classes)).round().astype(int)
        members = [np.flatnonzero(self.y == label)[:size] for label, size in zip(classes, sizes, strict=True)]
        return self.select_rows(rng.permutation(np.concatenate(members)))

    def make_dominated(self, seed: int) -> "Collection":
        """Keep the largest class, and a random eighth of the other rows."""
        is_kept = np.random.default_rng(seed).random(len(self.y)) < 1 / 8
        return self.select_rows(np.flatnonzero(is_kept | (self.y == np.bincount(self.y).argmax())))

    def make_weak(self, seed: int, feature_count: int = 24) -> "Collection":
        """Drop the names and keep a random projection of the features, as a poor backbone would."""
        projection = np.random.default_rng(seed).standard_normal((self.x.shape[1], feature_count), np.float32)
        return Collection(self.x @ projection, self.y, None)

    def get_names(self, classes: Sequence[int]) -> dict[int, np.ndarray]:
        return {} if self.class_vectors is None else {label: self.class_vectors[label] for label in classes}

    def draw_examples(self, class_count: int, shots: int, rng: np.random.Generator) -> tuple[list[int], dict[int, int]]:
        """Draw `class_count` known classes, and the labels of `shots` random rows of each."""
        classes = rng.permutation(np.unique(self.y))[:class_count].tolist()
        labels = {row: label for label in classes for row in rng.permutation(np.flatnonzero(self.y == label))[:shots]}
        return classes, labels


def read_collections(path: Path) -> dict[str, Collection]:
    """Read a file with the keys `NAME/x`, `NAME/y` and optionally `NAME/class_vectors`."""
    with np.load(path) as arrays:
        names = [key.removesuffix("/y") for key in arrays if key.endswith("/y")]
        return {
            name: Collection(
                arrays[f"{name}/x"].astype(np.float32),
                arrays[f"{name}/y"].astype(int),
                arrays.get(f"{name}/class_vectors"),
            )
            for name in names
        }


def read_domains(path: Path) -> dict[str, Collection]:
    """Read the features of `domains.py embed` as small long-tailed collections."""
    collections = {}
    with np.load(path) as arrays:
        for name in (key.removesuffix("/class_names") for key in arrays if key.endswith("/class_names")):
            blocks = []
            for encoder, block in zip(("siglip2", "dinov2"), BLOCKS, strict=True):
                parts = [arrays[f"{name}/{encoder}/{part}_x"] for part in ("train", "test")]
                rows = np.concatenate([part[:, 0] if part.ndim == 3 else part for part in parts]).astype(np.float32)
                blocks.append(block.norm * l2_normalize(rows))
            y = np.append(arrays[f"{name}/train_y"], arrays[f"{name}/test_y"]).astype(int)
            vectors = np.pad(arrays[f"{name}/siglip2/class_vectors"], ((0, 0), (0, blocks[1].shape[1])))
            collections[name] = Collection(np.hstack(blocks), y, vectors).make_long_tailed(y.max() + 1, 4, seed=0)
    return collections


def simulate_labelling(
    collection: Collection,
    hyperparameters: CollectionHyperparameters,
    answers: np.ndarray | None = None,
    suggest: Callable[[ks.CollectionPosterior, int], np.ndarray] = ks.CollectionPosterior.suggest_rows,
) -> Iterator[tuple[dict[int, int], ks.CollectionPosterior]]:
    """Yield the labels and the posterior after each batch. A class and its name become known with its first label."""
    answers = collection.y if answers is None else answers
    graph = build_graph(collection.x, None, hyperparameters.graph)
    labels: dict[int, int] = {}
    posterior = ks.fit_collection(graph, labels, hyperparameters=hyperparameters)
    for total in LABEL_TOTALS:
        if total >= len(answers):
            return
        labels = labels | {row: answers[row] for row in suggest(posterior, total - len(labels)).tolist()}
        names = collection.get_names(sorted(set(labels.values())))
        posterior = ks.fit_collection(graph, labels, names, hyperparameters=hyperparameters)
        yield labels, posterior


def mark_correct(posterior: ks.CollectionPosterior, y: np.ndarray) -> np.ndarray:
    """Return whether each row's label, or else its most probable class, is its true class."""
    return posterior.classes[posterior.predicted_indices] == y


def interpolate_label_count(accuracies: Sequence[float], goal: float) -> float:
    """Return the number of labels at which the accuracy first reaches `goal`, or the largest total if it never does."""
    totals = (0, *LABEL_TOTALS)
    curve = (0.0, *accuracies)
    for step in range(1, len(curve)):
        if curve[step] >= goal:
            return float(np.interp(goal, curve[step - 1 : step + 1], totals[step - 1 : step + 1]))
    return float(LABEL_TOTALS[-1])
