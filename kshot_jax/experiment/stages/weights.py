"""The base classes' softmax weights, which priors are fitted to."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.array_ops import squared_norms
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.episodes import group_indices_by_class
from kshot_jax.errors import InputError
from kshot_jax.evaluation.tuning import compute_mean_nll, minimize_on_grid
from kshot_jax.experiment.cache import name_by_index
from kshot_jax.experiment.context import Context
from kshot_jax.io.paths import compute_hash
from kshot_jax.priors.gaussian import isotropic_prior
from kshot_jax.report.records import Record
from kshot_jax.softmax.heads import compute_logits
from kshot_jax.softmax.retraining.multiset import RetrainingResult, draw_sets, retrain_heads

_TUNING_SET_COUNT = 32


def fit_heads(data: Dataset, sets: np.ndarray, variance: float, hidden_width: int, seed: int) -> RetrainingResult:
    """Fit the MAP head of each set of classes `[sets, set_size]` under an isotropic prior."""
    hidden = (hidden_width,) if hidden_width else ()
    return retrain_heads(data.x, data.y, sets, [isotropic_prior(variance)] * (len(hidden) + 1), hidden, seed=seed)


def score_heads(layers: tuple[np.ndarray, ...], sets: np.ndarray, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return each set's accuracy and NLL on the examples of its classes in `data`."""
    indices_by_class = group_indices_by_class(data.y, len(data.class_names))
    scores = []
    for index, classes in enumerate(sets):
        indices = [indices_by_class[label] for label in classes]
        labels = np.repeat(np.arange(len(classes)), list(map(len, indices)))
        logits = np.asarray(compute_logits([layer[index] for layer in layers], data.x[np.concatenate(indices)]))
        scores.append((np.mean(logits.argmax(axis=1) == labels), compute_mean_nll(logits, labels)))
    accuracy, nll = np.array(scores, float).T
    return accuracy, nll


def tune_variance(context: Context, set_size: int, hidden_width: int) -> float:
    """Return `multiset.variance`, or else the prior variance with the lowest NLL on held-out base examples."""
    if context.config.multiset.variance:
        return context.config.multiset.variance

    def search_grid() -> dict[str, float]:
        training, held_out = context.base_holdout
        classes = np.arange(len(context.split.base))
        sets = draw_sets(context.make_rng(10), classes, 1 if set_size == len(classes) else _TUNING_SET_COUNT, set_size)
        initial_variance = 30 / max(float(squared_norms(training.x).mean()), 1e-30)

        def compute_nll(step: int) -> float:
            heads = fit_heads(training, sets, initial_variance * 2**step, hidden_width, context.config.seed)
            return score_heads(heads.layers, sets, held_out)[1].mean()

        return {"variance": initial_variance * 2 ** minimize_on_grid(compute_nll, 8)}

    inputs = [context.cache_key, set_size, hidden_width]
    return float(context.cache.get_or_compute("decay", inputs, search_grid, "weight decay")["variance"])


class BaseWeights:
    """The heads of `multiset.num_sets` sets of classes. A class is an index into the base classes."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.settings = context.config.multiset
        self._network_head = None if self.settings.retrain else context.data.head
        if not self.settings.retrain and self._network_head is None:
            raise InputError("multiset.retrain=False needs a backbone or an embeddings file with a softmax layer.")
        self.class_count = len(context.split.base if self._network_head is None else self._network_head)
        self.set_size = self.settings.set_size or self.class_count
        self.cache_key = [context.cache_key, self.settings.to_dict(), compute_hash(self._network_head)]

    @functools.cached_property
    def variance(self) -> float:
        """The variance of the weight decay's prior."""
        return tune_variance(self.context, self.set_size, self.settings.hidden)

    @functools.cached_property
    def sets(self) -> np.ndarray:
        """The classes of each set, `[sets, set_size]`."""
        classes = np.arange(self.class_count)
        if self.set_size == self.class_count and self.settings.num_sets == 1:
            return classes[None]
        return draw_sets(self.context.make_rng(11), classes, self.settings.num_sets, self.set_size)

    def fit_sets(self, sets: np.ndarray) -> RetrainingResult:
        """Fit the heads of any sets with this stage's settings."""
        return fit_heads(self.context.base, sets, self.variance, self.settings.hidden, self.context.config.seed)

    def _load_or_fit_sets(self, sets: np.ndarray) -> RetrainingResult:
        def compute_heads() -> dict[str, ArrayLike]:
            layers, *diagnostics = self.fit_sets(sets)
            return name_by_index(*layers, *diagnostics)

        inputs = [self.cache_key, self.variance, compute_hash(sets)]
        arrays = self.context.cache.get_or_compute("weights", inputs, compute_heads, "base weights")
        *layers, converged, steps = arrays.values()
        return RetrainingResult(tuple(layers), converged, steps)

    @functools.cached_property
    def heads(self) -> RetrainingResult:
        """The head of each of `sets`."""
        if self._network_head is not None:
            return RetrainingResult((self._network_head[None],), np.ones(1, bool), np.zeros(1, int))
        return self._load_or_fit_sets(self.sets)

    def fit_pool(self, batch_count: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the classes and the layers of `batch_count` batches of random sets, the first of which is `sets`."""
        classes = np.arange(self.class_count)
        batches = [draw_sets(self.context.make_rng(11, i), classes, *self.sets.shape) for i in range(1, batch_count)]
        layers = zip(self.heads.layers, *(self._load_or_fit_sets(sets).layers for sets in batches), strict=True)
        return np.concatenate([self.sets, *batches]), list(map(np.concatenate, layers))

    def build_record(self) -> Record:
        """Return the `weights` entry of the variant's `data` record."""
        record = {
            "sets": len(self.sets),
            "set_size": self.set_size,
            "hidden": self.settings.hidden,
            "unconverged": int(np.sum(~self.heads.converged)),
            "row_variance": float(self.heads.layers[0][..., :-1].var(axis=(0, 1)).mean()),
        }
        return record | ({"variance": self.variance} if self.settings.retrain else {})
