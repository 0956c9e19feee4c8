"""Labelled examples, as pixels, file paths or features."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np


def compute_group_ranks(groups: np.ndarray) -> np.ndarray:
    """Return each element's index among the elements of `groups[n]` that have the same value."""
    order = np.argsort(groups, kind="stable")
    return (np.arange(len(order)) - np.searchsorted(groups[order], groups[order]))[np.argsort(order)]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Examples with their labels, and what the source states about its classes."""

    x: np.ndarray  # features [n, d], pixels [n, height, width, 3] or paths [n]
    y: np.ndarray  # [n], indices into `class_names`
    is_test: np.ndarray  # [n], True for the held-out examples of a class
    class_names: tuple[str, ...]
    description: str
    trained_classes: tuple[str, ...] = ()  # the training classes of the network that computed the features
    head: np.ndarray | None = None  # [classes, d + 1], that network's softmax weights and biases
    class_vectors: np.ndarray | None = None  # [classes, d], embeddings of the class names
    validation_classes: tuple[str, ...] = ()  # the source's own class split; empty if it has none
    test_classes: tuple[str, ...] = ()

    @property
    def is_features(self) -> bool:
        """Whether `x` holds feature vectors."""
        return self.x.ndim == 2

    def subset(self, selection: np.ndarray) -> Self:
        """Return the examples selected by a boolean mask or an index array."""
        return replace(self, x=self.x[selection], y=self.y[selection], is_test=self.is_test[selection])

    def compute_class_ranks(self) -> np.ndarray:
        """Return each example's index among the examples with the same `y` and `is_test`."""
        return compute_group_ranks(2 * self.y + self.is_test)

    def select_classes(self, classes: np.ndarray, part: str = "all") -> Self:
        """Return the `train`, `test` or `all` examples of `classes`, relabelled 0, 1, ... in that order."""
        new_labels = np.full(len(self.class_names), -1)
        new_labels[classes] = np.arange(len(classes))
        mask = new_labels[self.y] >= 0
        if part != "all":
            mask &= self.is_test == (part == "test")
        names = tuple(self.class_names[index] for index in classes)
        vectors = None if self.class_vectors is None else self.class_vectors[classes]
        return replace(self.subset(mask), y=new_labels[self.y[mask]], class_names=names, class_vectors=vectors)
