"""Finds the network that a config describes in the package or the cache, or trains it."""

import contextlib
import dataclasses
from pathlib import Path

import jax
import numpy as np
from filelock import FileLock
from ml_collections import ConfigDict

from kshot_jax.backbones.network import PACKAGED_NETWORK, THESIS_RECIPE_NETWORK, Network, load_network, save_network
from kshot_jax.backbones.training import train_network
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.splits import ClassSplit
from kshot_jax.errors import InputError
from kshot_jax.experiment.config.defaults import THESIS_NETWORK, make_config
from kshot_jax.experiment.config.settings import resolve_network
from kshot_jax.io.paths import compute_hash, get_cache_directory
from kshot_jax.parallel import all_processes_agree
from kshot_jax.progress import log_message

# Increment this when a change to training alters its result, so that cached networks are not reused.
_TRAINING_VERSION = 4
_TRAINING_FLOPS_ON_TWO_CORES = 200e9


def select_training_data(config: ConfigDict, data: Dataset, split: ClassSplit) -> Dataset:
    """Return the base examples that a network is trained on."""
    return data.select_classes(split.base, "all" if config.network.use_test_images else "train")


def _describe_network(config: ConfigDict) -> tuple[object, ...]:
    """Return every setting that determines a trained network's features."""
    network = config.network
    return *resolve_network(network), network.mirror, network.use_test_images, network.seed, config.data.image_size


def find_packaged_network(config: ConfigDict, data: Dataset, split: ClassSplit) -> Path | None:
    """Return the packaged file of the network that this config would train, if there is one."""
    if config.data.source != "cifar100" or config.data.only_test:
        return None
    base_classes = tuple(data.class_names[index] for index in split.base)
    for path, fields in ((PACKAGED_NETWORK, {}), (THESIS_RECIPE_NETWORK, THESIS_NETWORK)):
        is_same = _describe_network(config) == _describe_network(make_config("", fields))
        if is_same and base_classes == load_network(path).trained_classes:
            return path
    return None


def describe_training(config: ConfigDict, data: Dataset, split: ClassSplit) -> str | None:
    """Describe the training that this config needs, or return None if it needs none."""
    if data.is_features or config.data.backbone or find_packaged_network(config, data, split):
        return None
    architecture, recipe = resolve_network(config.network)
    image_count = recipe.epochs * len(select_training_data(config, data, split).y)
    minutes = 3 * image_count * architecture.count_flops(config.data.image_size) / _TRAINING_FLOPS_ON_TWO_CORES / 60
    return (
        f"Needs a '{config.network.architecture}' network with {architecture.feature_count} features, trained for "
        f"{recipe.epochs:g} epochs on {len(split.base)} classes: about {max(minutes, 1):.0f} min on 2 CPU cores, "
        f"unless it is in {get_cache_directory('networks')} already."
    )


def load_or_train_network(config: ConfigDict, data: Dataset, split: ClassSplit) -> Network:
    """Load the network from the user's cache, which all configs and workdirs share, or train and store it."""
    architecture, recipe = resolve_network(config.network)
    base = select_training_data(config, data, split)
    settings = [_TRAINING_VERSION, dataclasses.astuple(architecture), dataclasses.astuple(recipe), config.network.seed]
    path = get_cache_directory("networks") / f"{compute_hash(settings, base.class_names, base.x, base.y)}.npz"
    checkpoint_path = path.with_suffix(".checkpoint")
    is_writer = jax.process_index() == 0
    # A second run that needs the same network waits for the first.
    with FileLock(path.with_suffix(".lock")) if is_writer else contextlib.nullcontext():
        network = None
        with contextlib.suppress(InputError):
            network = load_network(path)
        if not all_processes_agree(network is not None) or network is None:
            network = train_network(base, architecture, recipe, config.network.seed, checkpoint_path)
            if is_writer:
                save_network(path, network)
                checkpoint_path.unlink(missing_ok=True)
    log_message(f"Network: {path}")
    # Round as the file does, so that a run that trains the network equals one that loads it.
    params = jax.tree.map(lambda leaf: leaf.astype(np.float16).astype(np.float32), network.params)
    return dataclasses.replace(network, params=params, mirror=config.network.mirror)
