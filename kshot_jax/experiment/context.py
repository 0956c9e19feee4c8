"""The inputs that the stages after feature extraction share."""

import functools
from dataclasses import dataclass

import numpy as np
from ml_collections import ConfigDict

from kshot_jax.data.dataset import Dataset
from kshot_jax.data.splits import ClassSplit
from kshot_jax.experiment.cache import StageCache
from kshot_jax.io.paths import compute_hash


@dataclass(frozen=True, eq=False)
class Context:
    """One variant's config, features, class split and cache."""

    config: ConfigDict
    data: Dataset
    split: ClassSplit
    cache: StageCache

    @functools.cached_property
    def cache_key(self) -> str:
        """A hash of the features, the split and the seed, which is an input of every cached stage."""
        data = self.data
        classes = (data.class_names, data.trained_classes, data.class_vectors)
        return compute_hash(data.x, data.y, data.is_test, *classes, *self.split, self.config.seed)

    @functools.cached_property
    def base(self) -> Dataset:
        """The base classes' training examples."""
        return self.data.select_classes(self.split.base, "train")

    @functools.cached_property
    def base_holdout(self) -> tuple[Dataset, Dataset]:
        """Base examples to fit on and to score on; the latter are the test examples, or a fifth of each class."""
        test = self.data.select_classes(self.split.base, "test")
        if len(np.unique(test.y)) == len(self.split.base):
            return self.base, test
        is_held_out = self.base.compute_class_ranks() % 5 == 1
        return self.base.subset(~is_held_out), self.base.subset(is_held_out)

    @functools.cached_property
    def tuning(self) -> Dataset:
        """The examples that methods are tuned on: the validation classes if there are any, else the base classes."""
        if len(self.split.validation):
            return self.data.select_classes(self.split.validation)
        # A network's own training images are easier for it than other images of the same classes.
        return self.base_holdout[1] if self.data.trained_classes and self.data.is_test.any() else self.base

    def make_rng(self, *stream: int) -> np.random.Generator:
        """Return the generator for a numbered stream of the run's seed."""
        return np.random.default_rng([self.config.seed, *stream])
