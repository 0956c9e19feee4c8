"""Regenerates the packaged networks and features: `python -m kshot_jax.experiment.package DIRECTORY`."""

import dataclasses
import sys
from pathlib import Path

import numpy as np

from kshot_jax.api import predict_tasks
from kshot_jax.backbones.network import PACKAGED_NETWORK, THESIS_RECIPE_NETWORK, save_network
from kshot_jax.data.cifar100 import load_cifar100
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.embeddings import PACKAGED_FEATURES, load_embeddings, save_embeddings
from kshot_jax.data.episodes import EpisodePlan, draw_episodes
from kshot_jax.data.splits import ClassSplit, split_classes
from kshot_jax.errors import exit_on_error
from kshot_jax.evaluation.benchmark import as_tasks
from kshot_jax.evaluation.metrics import compute_head_accuracy, compute_scores
from kshot_jax.experiment.config.defaults import THESIS_NETWORK, make_config
from kshot_jax.experiment.stages.networks import load_or_train_network
from kshot_jax.priors.gaussian import isotropic_prior
from kshot_jax.report.tables import Number, Table
from kshot_jax.runtime import configure_process


def _compute_accuracies(data: Dataset, head: np.ndarray, split: ClassSplit) -> dict[str, float]:
    test = data.select_classes(split.base, "test")
    new = data.select_classes(split.new)
    accuracies = {"80-way": compute_head_accuracy(head, test.x, test.y)}
    for shots in (1, 5, 10):
        episodes = draw_episodes(new, EpisodePlan(5, shots, from_test=True), 0, 1000)
        for name, prior in (("isotropic prior", isotropic_prior(0.01)), ("no prior", None)):
            log_probs, _ = predict_tasks(as_tasks(episodes, new.x), prior, None)
            accuracies[f"{shots}-shot, {name}"] = compute_scores(log_probs, episodes.query_labels).accuracy.mean()
    return accuracies


def write_assets(directory: Path) -> Table:
    """Write both networks and the features, and return the accuracies before and after quantization."""
    data = load_cifar100()
    split = split_classes("default", data.class_names)
    network = load_or_train_network(make_config("", {}), data, split)
    save_network(directory / PACKAGED_NETWORK.name, network)
    thesis_network = load_or_train_network(make_config("", THESIS_NETWORK), data, split)
    save_network(directory / THESIS_RECIPE_NETWORK.name, thesis_network)
    features = dataclasses.replace(
        data,
        x=network.embed(data.x, "Embedding"),
        description="the packaged CIFAR-100 features (cifar100-features), from Table 3.1's network",
        trained_classes=network.trained_classes,
        head=network.head,
    )
    save_embeddings(directory / PACKAGED_FEATURES.name, features, quantise=True)
    exact = _compute_accuracies(features, network.head, split)
    quantized = _compute_accuracies(load_embeddings(directory / PACKAGED_FEATURES.name), network.head, split)
    rows = [(name, Number(100 * exact[name], ".2f"), Number(100 * quantized[name], ".2f")) for name in exact]
    return Table("Accuracy (%)", "", ["", "Exact", "Quantized"], rows)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with exit_on_error():
        configure_process()
        print(write_assets(Path(sys.argv[1])).text())
