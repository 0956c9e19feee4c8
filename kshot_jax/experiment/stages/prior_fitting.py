"""Phase 2: scores each prior family on held-out classes, and fits the priors.

The rows of one softmax sum to zero, so a training row from a set that contains a held-out class leaks that class's
direction. The leak-free scores retrain the training classes and the held-out classes separately. There are three:

  inner   leak-free, on a second split within the training classes; it selects the hyperparameters for `log_prob`
  clean   leak-free, on the held-out classes
  thesis  the rows of the single retraining, partitioned by class
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from kshot_jax.data.cifar100_classes import SUPERCLASSES
from kshot_jax.errors import InputError
from kshot_jax.evaluation.metrics import summarize_mean
from kshot_jax.experiment.cache import Arrays
from kshot_jax.experiment.concurrency import ProgressCallback, run_concurrently
from kshot_jax.experiment.config.plugins import load_plugins
from kshot_jax.experiment.config.settings import JOINT_PRIOR, list_prior_names, resolve_family
from kshot_jax.experiment.stages.weights import BaseWeights
from kshot_jax.priors.base import Prior
from kshot_jax.priors.family import Rows
from kshot_jax.priors.selection import compute_held_out_log_prob, fit_row_prior
from kshot_jax.progress import create_progress_bar
from kshot_jax.report.records import Record
from kshot_jax.softmax.log_joint import JointHeadPrior
from kshot_jax.softmax.retraining.multiset import draw_sets

type _Partition = dict[str, tuple[Rows, Rows]]  # For each layer, the training rows and the held-out rows.

_SUPERCLASS_INDICES = {name: index for index, names in enumerate(SUPERCLASSES.values()) for name in names}


def count_held_out_classes(config: ConfigDict, class_count: int) -> int:
    """Return `concept.held_out`, reduced if there are few classes. Raise if too few rows remain to fit or score."""
    multiset = config.multiset
    set_size = multiset.set_size or class_count
    is_single_head = set_size == class_count and multiset.num_sets == 1
    limit = class_count if is_single_head else (class_count - set_size) // 2
    count = min(config.concept.held_out, class_count // 4, limit)
    if count < 1 or (multiset.hidden and count < set_size):
        raise InputError(
            f"{class_count} base classes are too few to hold some out with sets of {set_size}; lower multiset.set_size."
        )
    training_set_count = multiset.num_sets * (class_count - count) // class_count
    row_count = class_count - 2 * count if is_single_head else training_set_count * set_size
    for name in list_prior_names(config):
        min_rows = resolve_family(config, name).min_rows
        if row_count < min_rows:
            raise InputError(f"The prior '{name}' needs at least {min_rows} rows of weights, got {row_count}.")
    if not is_single_head and multiset.num_sets * set_size < class_count:
        raise InputError(
            f"multiset.num_sets must be >= {-(-class_count // set_size)} for every class to be in a set, "
            f"got {multiset.num_sets}."
        )
    return count


class PriorFittingStage:
    """Selects and fits the priors of one variant. The thesis calls this phase concept learning."""

    def __init__(self, weights: BaseWeights) -> None:
        self.weights = weights
        self.context = weights.context
        self.has_hidden_layer = bool(weights.settings.hidden)
        config = self.context.config
        class_names = self.context.base.class_names if weights.settings.retrain else self.context.data.trained_classes
        superclasses = [_SUPERCLASS_INDICES[name] for name in class_names if name in _SUPERCLASS_INDICES]
        has_superclasses = len(superclasses) == weights.class_count and not self.has_hidden_layer
        self.superclasses = np.array(superclasses) if has_superclasses else None
        self.families = {name: resolve_family(config, name) for name in list_prior_names(config)}
        self.names = [name for name, f in self.families.items() if has_superclasses or not f.needs_superclasses]
        self.skipped_names = [name for name in self.families if name not in self.names]
        self.custom_names = set(load_plugins(config).families)
        self.cache_key = [weights.cache_key, config.concept.held_out]

    def get_title(self, name: str) -> str:
        """Return a prior's name in reports."""
        return "Joint Gaussian over both layers" if name == JOINT_PRIOR else self.families[name].title

    def list_layers(self, name: str) -> tuple[str, ...]:
        """Return the layers that a prior models separately."""
        if name == JOINT_PRIOR:
            return (JOINT_PRIOR,)
        return ("hidden", "softmax") if self.has_hidden_layer else ("softmax",)

    def _select_rows(self, layers: Sequence[np.ndarray], sets: np.ndarray, mask: np.ndarray) -> dict[str, Rows]:
        """Select rows by `mask[sets, set_size]`. Hidden rows have no class, so they are selected by whole sets."""
        rows = {"softmax": Rows(layers[-1][mask], None if self.superclasses is None else self.superclasses[sets[mask]])}
        if self.has_hidden_layer:
            heads = [layer[mask.all(axis=1)] for layer in layers]
            rows["hidden"] = Rows(heads[0].reshape(-1, heads[0].shape[-1]))
            rows[JOINT_PRIOR] = Rows(np.hstack([layer.reshape(len(layer), -1) for layer in heads]))
        return rows

    def _partition_rows(
        self, layers: Sequence[np.ndarray], sets: np.ndarray, is_training: np.ndarray, is_held_out: np.ndarray
    ) -> _Partition:
        training = self._select_rows(layers, sets, is_training)
        held_out = self._select_rows(layers, sets, is_held_out)
        return {layer: (training[layer], held_out[layer]) for layer in training}

    def partition_by_class(self, training: np.ndarray, held_out: np.ndarray, rng: np.random.Generator) -> _Partition:
        """Partition the rows of the single retraining, as the thesis does."""
        sets = self.weights.sets
        layers = self.weights.heads.layers
        if not self.has_hidden_layer:
            return self._partition_rows(layers, sets, np.isin(sets, training), np.isin(sets, held_out))
        is_held_out = np.broadcast_to(rng.permutation(len(sets))[:, None] % 8 == 0, sets.shape)
        return self._partition_rows(layers, sets, ~is_held_out, is_held_out)

    def partition_without_leak(
        self, training: np.ndarray, held_out: np.ndarray, rng: np.random.Generator
    ) -> _Partition:
        """Take as many training rows as the thesis's protocol has, from sets that contain no held-out class."""
        set_count, set_size = self.weights.sets.shape
        if set_count == 1:  # One softmax over all the classes leaks almost nothing.
            return self.partition_by_class(training, held_out, rng)
        held_out_count = -(-set_count * len(held_out) // self.weights.class_count)
        training_count = set_count - held_out_count
        held_out_sets = draw_sets(rng, held_out, held_out_count, min(set_size, len(held_out)))
        if set_size > len(held_out):
            padding = draw_sets(rng, training, held_out_count, set_size - len(held_out))
            held_out_sets = np.hstack([held_out_sets, padding])
        pool_sets, pool_layers = self.pool
        reused = np.flatnonzero(np.isin(pool_sets, training).all(axis=1))[:training_count]
        if len(reused) == training_count:
            order = np.arange(set_count)
            sets = np.vstack([pool_sets[reused], held_out_sets])
            held_out_layers = self.weights.fit_sets(held_out_sets).layers
            layers = [np.concatenate([a[reused], b]) for a, b in zip(pool_layers, held_out_layers, strict=True)]
        else:
            # Interleave the two kinds of set, so that every chunk of the retraining has the same shape.
            positions = [np.arange(count) / count for count in (training_count, held_out_count)]
            order = np.argsort(np.concatenate(positions), kind="stable")
            sets = np.vstack([draw_sets(rng, training, training_count, set_size), held_out_sets])[order]
            layers = list(self.weights.fit_sets(sets).layers)
        is_training = np.broadcast_to(order[:, None] < training_count, sets.shape)
        return self._partition_rows(layers, sets, is_training, np.isin(sets, held_out))

    @functools.cached_property
    def pool(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Random sets and their layers, from which each split takes the sets that contain none of its held-out classes.

        The pool is as large as an inner split needs on average, unless retraining every split would be cheaper.
        """
        set_count, set_size = self.weights.sets.shape
        if set_count == 1:
            return self.weights.fit_pool(1)
        class_count = self.weights.class_count
        count = count_held_out_classes(self.context.config, class_count)
        usable_fraction = math.comb(class_count - 2 * count, set_size) / math.comb(class_count, set_size)
        required_batches = (1 - count / class_count) / max(usable_fraction, 1e-9)
        is_cheaper = required_batches <= self.context.config.concept.splits
        return self.weights.fit_pool(math.ceil(required_batches) if is_cheaper else 1)

    def _make_partitions(self, split_index: int) -> dict[str, _Partition]:
        rng = self.context.make_rng(12, split_index)
        count = count_held_out_classes(self.context.config, self.weights.class_count)
        held_out, inner, remaining = np.split(rng.permutation(self.weights.class_count), [count, 2 * count])
        training = np.append(inner, remaining)
        partitions = {
            "inner": self.partition_without_leak(remaining, inner, rng),
            "clean": self.partition_without_leak(training, held_out, rng),
        }
        if len(self.weights.sets) > 1:
            partitions["thesis"] = self.partition_by_class(training, held_out, rng)
        return partitions

    def _score_family(self, name: str, layer: str, get_partitions: Callable[[], dict[str, _Partition]]) -> Arrays:
        partitions = get_partitions().items()
        return {kind: compute_held_out_log_prob(self.families[name], *rows[layer]) for kind, rows in partitions}

    @functools.cached_property
    def scores(self) -> dict[tuple[str, str], Arrays]:
        """For each prior and layer, the three held-out scores `[splits, candidates]`."""
        split_count = self.context.config.concept.splits
        keys = [(name, layer) for name in self.names for layer in self.list_layers(name)]

        def score_split(split_index: int, on_progress: ProgressCallback) -> list[Arrays]:
            get_partitions = functools.cache(lambda: self._make_partitions(split_index))
            scores = []
            for name, layer in keys:
                inputs = [self.cache_key, split_index, name, layer]
                compute = functools.partial(self._score_family, name, layer, get_partitions)
                persist = name not in self.custom_names
                scores.append(self.context.cache.get_or_compute("concept", inputs, compute, "held-out scores", persist))
                on_progress(1)
            return scores

        self.pool  # noqa: B018  # The threads share it, so it is computed first.
        with create_progress_bar("Held-out scores", split_count * len(keys), "fit") as bar:
            by_key = zip(*run_concurrently(score_split, range(split_count), bar.update), strict=True)
        return {
            key: {kind: np.stack([scores[kind] for scores in by_split]) for kind in by_split[0]}
            for key, by_split in zip(keys, by_key, strict=True)
        }

    def select_hyperparameters(self, name: str, layer: str) -> dict[str, float]:
        """Return the candidate with the best mean leak-free score."""
        return self.families[name].candidates[int(self.scores[name, layer]["clean"].mean(axis=0).argmax())]

    @functools.cached_property
    def all_rows(self) -> dict[str, Rows]:
        """Each layer's rows from all sets."""
        return self._select_rows(self.weights.heads.layers, self.weights.sets, np.ones(self.weights.sets.shape, bool))

    def fit_priors(self, name: str) -> list[Prior]:
        """Fit a prior for each layer to the rows of all base classes."""
        priors = [
            fit_row_prior(self.families[name], self.all_rows[layer], self.select_hyperparameters(name, layer))
            for layer in self.list_layers(name)
        ]
        return [JointHeadPrior(priors[0])] if name == JOINT_PRIOR else priors

    def build_records(self) -> list[Record]:
        """Return the `concept` records of `results.json`."""
        records = []
        references: dict[str, Arrays] = {}
        for (name, layer), scores in self.scores.items():
            clean = scores["clean"]
            leaky = scores.get("thesis", clean)
            by_split = {
                "log_prob": clean[np.arange(len(clean)), scores["inner"].argmax(axis=1)],
                "log_prob_tuned": clean[:, clean.mean(axis=0).argmax()],
                "log_prob_thesis": leaky[:, leaky.mean(axis=0).argmax()],
            }
            # Splits differ far more than priors do, so each prior is also paired with the layer's first.
            reference = references.setdefault(layer, by_split)
            record: Record = {"prior": name, "title": self.get_title(name), "layer": layer, "splits": len(clean)}
            record["thesis_leaks"] = "thesis" in scores
            for key, values in by_split.items():
                record |= summarize_mean(key, values) | summarize_mean(f"{key}_lead", values - reference[key])
            records.append(record | {"hyperparameters": self.select_hyperparameters(name, layer)})
        return records
