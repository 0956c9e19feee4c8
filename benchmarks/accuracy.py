"""The default model and scikit-learn's logistic regression, on the same episodes.

    python benchmarks/accuracy.py safety DINOV2.npz [--cnn CNN.npz] [--omniglot DIRECTORY] [--validation]
    python benchmarks/accuracy.py many DINOV2.npz        hundreds of examples per class, against a tuned penalty
    python benchmarks/accuracy.py cifar-fs DINOV2.npz    the CIFAR-FS benchmark

DINOV2.npz holds CIFAR-100 embeddings with class names. --validation uses no test classes.
"""

import argparse
from pathlib import Path

import numpy as np
from common import draw_episode_arrays, run_scikit_learn_loop
from PIL import Image
from results import save_table
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegressionCV

import kshot_jax as ks
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.directories import load_directory
from kshot_jax.data.embeddings import PACKAGED_FEATURES, load_embeddings
from kshot_jax.data.splits import split_classes
from kshot_jax.evaluation.metrics import compute_half_width, compute_scores
from kshot_jax.report.tables import Number, Table

CIFAR_FS_EPISODE_COUNT = 2000
# (ways, shots)
SHAPES = ((2, 1), (5, 1), (20, 1), (50, 1), (2, 5), (5, 5), (50, 5), (20, 10), (2, 15), (5, 80), (2, 100), (10, 100))


def build_dataset(x, y):
    return Dataset(np.float32(x), y, np.zeros(len(y), bool), tuple(map(str, range(y.max() + 1))), "")


def learn_split_prior(data, split_name, use_validation):
    """Return a prior from the split's base classes, and the classes to score."""
    split = split_classes(split_name, data.class_names, 0, data.trained_classes)
    base = data.select_classes(split.base, "train")
    validation = data.select_classes(split.validation)
    if use_validation:
        return ks.learn_prior(base.x, base.y), validation
    validation_pair = (validation.x, validation.y) if len(validation.y) else None
    return ks.learn_prior(base.x, base.y, validation_pair), data.select_classes(split.new)


def load_pixels(directory, image_size):
    data = load_directory(directory)
    pixels = [Image.open(path).convert("L").resize((image_size, image_size), Image.Resampling.BOX) for path in data.x]
    return build_dataset(1 - np.array(pixels).reshape(len(pixels), -1) / 255, data.y)


def generate_scenarios(arguments):
    """Yield each scenario's title, prior and data."""
    dinov2 = load_embeddings(arguments.dinov2)
    prior, data = learn_split_prior(dinov2, "cifar_fs", arguments.validation)
    yield "DINOv2, CIFAR-FS", prior, data
    yield "DINOv2, no prior", None, data
    if arguments.omniglot:
        background = load_pixels(arguments.omniglot / "images_background", 20)
        base = background.select_classes(np.arange(800))
        if arguments.validation:
            novel = background.select_classes(np.arange(800, 964))
        else:
            novel = load_pixels(arguments.omniglot / "images_evaluation", 20)
        yield "Omniglot pixels", ks.learn_prior(base.x, base.y), novel
        yield "Omniglot pixels, no prior", None, novel
        yield "DINOv2, prior from Omniglot pixels", ks.learn_prior(base.x[:, 8:-8], base.y), data
    if arguments.validation:
        return
    yield "DINOv2, FC100", *learn_split_prior(dinov2, "fc100", False)
    prior, data = learn_split_prior(load_embeddings(arguments.cnn), "default", False)
    yield "CNN, prior from its training classes", prior, data
    yield "CNN, no prior", None, data
    digits = build_dataset(*load_digits(return_X_y=True))
    yield "Digits, no prior", None, digits
    if arguments.omniglot:
        small = load_pixels(arguments.omniglot / "images_background", 8)
        yield "Digits, prior from Omniglot", ks.learn_prior(16 * small.x, small.y), digits


def compare_shape(prior, data, ways, shots):
    """Return the gain in accuracy over the baseline, its half-width, and the fall in log loss."""
    episode_count = int(np.clip(1200 // (ways * shots**0.75), 4, 500))
    *arrays, labels = draw_episode_arrays(data, ways, shots, episode_count, min(15, np.bincount(data.y).min() - shots))
    scores = compute_scores(ks.predict_episodes(*arrays, prior), labels)
    baseline = compute_scores(run_scikit_learn_loop(*arrays), labels)
    gains = 100 * (scores.accuracy - baseline.accuracy)
    return gains.mean(), compute_half_width(gains), np.mean(np.minimum(baseline.nll, 20) - scores.nll)


def run_safety(arguments):
    rows = []
    for title, prior, data in generate_scenarios(arguments):
        max_shots = np.bincount(data.y).min() - 5
        shapes = sorted({(min(ways, len(data.class_names)), shots) for ways, shots in SHAPES if shots <= max_shots})
        accuracy, half_width, nll = np.transpose([compare_shape(prior, data, *shape) for shape in shapes])
        worst = accuracy.argmin()
        accuracy_cells = Number(accuracy.mean(), "+.1f"), Number(accuracy[worst], "+.1f", half_width[worst])
        nll_cells = Number(nll.mean(), "+.3f"), Number(nll.min(), "+.3f")
        rows.append([title, len(shapes), *accuracy_cells, "{} x {}".format(*shapes[worst]), *nll_cells])
    caption = (
        "The default model is compared with `LogisticRegression()` on the same episodes, from 2 to 50 ways and from 1 "
        "to 100 shots. A positive gain favors the default model."
    )
    columns = [
        "Scenario",
        "Shapes",
        "Mean gain in accuracy",
        "Least gain",
        "At ways x shots",
        "Mean gain in NLL",
        "Least",
    ]
    return Table("Task shapes", caption, columns, rows)


def run_cifar_fs(arguments):
    prior, data = learn_split_prior(load_embeddings(arguments.dinov2), "cifar_fs", arguments.validation)
    methods = {
        "Learned prior": lambda *arrays: ks.predict_episodes(*arrays, prior),
        "Learned prior, with the queries as a pool": lambda *arrays: ks.predict_episodes(
            *arrays, prior, unlabelled=arrays[2]
        ),
        "No prior": ks.predict_episodes,
        "`LogisticRegression()`": run_scikit_learn_loop,
    }
    rows = [[title] for title in methods]
    for shots in (1, 5):
        *arrays, labels = draw_episode_arrays(data, 5, shots, CIFAR_FS_EPISODE_COUNT)
        for row, predict in zip(rows, methods.values(), strict=True):
            summary = compute_scores(predict(*arrays), labels).summary()
            row.append(Number(100 * summary["accuracy"], ".1f", 100 * summary["accuracy_ci95"]))
            row += [Number(summary["nll"], ".3f"), Number(100 * summary["ece"])]
    caption = (
        f"These are {CIFAR_FS_EPISODE_COUNT:,} episodes of 5 of the 20 test classes, with 15 queries per class, on "
        "DINOv2-small's embeddings of CIFAR-100's test images at 112 pixels. The prior is learned from the 80 other "
        "classes. `--config=configs/cifar_fs.py:dinov2` writes such embeddings, and scores tuned baselines too."
    )
    columns = [f"{shots}-shot {score}" for shots in (1, 5) for score in ("accuracy (%)", "NLL", "ECE (%)")]
    return Table("CIFAR-FS", caption, ["Method", *columns], rows)


def run_many(arguments):
    rows = []
    for name, path, shots in (
        ("CNN", arguments.cnn, 100),
        ("CNN", arguments.cnn, 400),
        ("DINOv2", arguments.dinov2, 80),
    ):
        data = load_embeddings(path)
        novel = data.select_classes(split_classes("default", data.class_names).new)
        support, support_labels, queries, labels = draw_episode_arrays(novel, 5, shots, 6, queries=0)
        model = LogisticRegressionCV(Cs=np.logspace(-4, 0, 9), scoring="neg_log_loss")
        baseline = [model.fit(x, support_labels[0]).predict_log_proba(q) for x, q in zip(support, queries, strict=True)]
        predictions = (ks.predict_episodes(support, support_labels, queries), np.stack(baseline))
        scores = [compute_scores(log_probs, labels) for log_probs in predictions]
        accuracies = [Number(score.accuracy.mean(), ".1%") for score in scores]
        rows.append([name, shots, *accuracies, *(Number(score.nll.mean(), ".3f") for score in scores)])
    caption = "These are 6 episodes of 5 CIFAR-100 classes, without a prior. The baseline is `LogisticRegressionCV`."
    columns = ["Features", "Shots", "Accuracy", "The baseline's", "NLL", "The baseline's"]
    return Table("Many examples per class", caption, columns, rows)


if __name__ == "__main__":
    jobs = {"cifar-fs": run_cifar_fs, "safety": run_safety, "many": run_many}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("dinov2", type=Path)
    parser.add_argument("--cnn", type=Path, default=PACKAGED_FEATURES)
    parser.add_argument("--omniglot", type=Path)
    parser.add_argument("--validation", action="store_true")
    parsed = parser.parse_args()
    save_table("accuracy", parsed.job, jobs[parsed.job](parsed))
