"""Chooses the learning rate, augmentation and duration of the thesis's recipe on held-out training images.

    python launch/select_recipe.py [--epochs=96] [--shifts 0 2 4] [--downsample=1] [--jobs=N] [--output=FILE]

Each candidate is trained on nine tenths of the base classes' training images and scored on the other tenth. No test
image is used. The rates are compared at a sixth of --epochs. The augmentations are then compared at the best rate and
the full duration, beside the second best rate, since short runs favour high rates. The defaults need a GPU.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import operator
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from kshot_jax.backbones.training import train_network
from kshot_jax.cpu import count_usable_cores
from kshot_jax.data.cifar100 import load_cifar100
from kshot_jax.data.splits import split_classes
from kshot_jax.evaluation.metrics import compute_head_accuracy
from kshot_jax.experiment.config.defaults import THESIS_NETWORK, make_config
from kshot_jax.experiment.config.settings import resolve_network
from kshot_jax.io.atomic import write_text
from kshot_jax.runtime import configure_process

LEARNING_RATES = (2.5e-4, 5e-4, 1e-3, 2e-3)
get_accuracy = operator.itemgetter("accuracy")


def score_candidate(downsample, candidate):
    """Return `candidate`, which overrides fields of the recipe, with its held-out accuracy."""
    configure_process()
    data = load_cifar100()
    base = data.select_classes(split_classes("default", data.class_names).base, "train")
    base = dataclasses.replace(base, x=np.stack([Image.fromarray(image).reduce(downsample) for image in base.x]))
    is_held_out = base.compute_class_ranks() % 10 == 0
    architecture, recipe = resolve_network(make_config("", THESIS_NETWORK).network)
    recipe = dataclasses.replace(recipe, **candidate | {"shift": candidate["shift"] // downsample})
    network = train_network(base.subset(~is_held_out), architecture, recipe, 0)
    held_out = base.subset(is_held_out)
    record = candidate | {"accuracy": compute_head_accuracy(network.head, network.embed(held_out.x), held_out.y)}
    print(record, flush=True)
    return record


def search_recipes(score_all, epochs, shifts):
    """Return the records of both rounds. `score_all` maps candidates to records; a shift of 0 also disables flips."""

    def make_candidate(shift, learning_rate, epochs):
        return {"flip": shift > 0, "shift": shift, "learning_rate": learning_rate, "epochs": epochs}

    records = list(score_all([make_candidate(max(shifts), rate, epochs / 6) for rate in LEARNING_RATES]))
    *_, second_rate, best_rate = (record["learning_rate"] for record in sorted(records, key=get_accuracy))
    candidates = [make_candidate(shift, best_rate, epochs) for shift in shifts]
    return [*records, *score_all([*candidates, make_candidate(max(shifts), second_rate, epochs)])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=float, default=96.0, help="the longest duration")
    parser.add_argument("--shifts", type=int, nargs="+", default=[0, 2, 4], help="in pixels of the original images")
    parser.add_argument("--downsample", type=int, choices=(1, 2), default=1, help="divides the images' side")
    parser.add_argument("--jobs", type=int, default=1, help="the number of candidates to train concurrently")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/results/recipe-selection.json")
    arguments = parser.parse_args()
    if arguments.jobs < 1 or arguments.epochs <= 0 or min(arguments.shifts) < 0:
        parser.error("--jobs and --epochs must be positive, and --shifts must not be negative")
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(max(count_usable_cores() // arguments.jobs, 1)))
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        score_all = functools.partial(pool.map, functools.partial(score_candidate, arguments.downsample))
        records = search_recipes(score_all, arguments.epochs, arguments.shifts)
    write_text(arguments.output, json.dumps({"downsample": arguments.downsample, "records": records}, indent=1) + "\n")
    print("Best:", max(records, key=get_accuracy))


if __name__ == "__main__":
    main()
