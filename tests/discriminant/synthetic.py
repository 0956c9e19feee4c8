"""Synthetic tasks, and measurements on them."""

import dataclasses

import numpy as np

import kshot_jax as ks
from kshot_jax.discriminant.hyperparameters import load_hyperparameters

FEATURE_COUNT = 96


def make_synthetic_task(class_count=6, seed=0, spread=0.45, feature_count=FEATURE_COUNT):
    """Return class means, and a function that draws examples under noise that is larger in a few directions."""
    rng = np.random.default_rng(seed)
    means = spread * rng.normal(size=(class_count, feature_count))
    nuisance = 0.25 * rng.normal(size=(6, feature_count))

    def draw(counts):
        y = np.repeat(np.arange(class_count), counts)
        return means[y] + rng.normal(size=(len(y), feature_count)) + rng.normal(size=(len(y), 6)) @ nuisance, y

    return means, draw


def average_over_tasks(measure, task_count=25, **options):
    return np.mean([measure(*make_synthetic_task(seed=seed, **options)) for seed in range(task_count)], axis=0)


def fit_and_predict(x, y, queries, class_count=None, prior=None, **evidence):
    return ks.predict_log_probs(ks.fit_posterior(prior, x, y, class_count, **evidence), queries)


def compute_accuracy(log_probs, labels):
    return np.mean(log_probs.argmax(axis=-1) == labels)


def compute_confidence(log_probs):
    return np.exp(log_probs.max(axis=-1)).mean()


def override_intercepts(**intercepts):
    """Return the packaged hyperparameters, with some quantities set to a constant on their link's scale."""
    packaged = load_hyperparameters()
    quantities = {
        name: dataclasses.replace(getattr(packaged, name), intercept=value, slopes=(), covariates=())
        for name, value in intercepts.items()
    }
    return dataclasses.replace(packaged, **quantities)


def draw_episodes(blobs, shots, count=80, ways=5):
    """Return the support, its labels and six queries per class."""
    x = blobs(count * ways, shots + 6, seed=1)[0].reshape(count, ways, shots + 6, -1)
    labels = np.tile(np.repeat(np.arange(ways), shots), (count, 1))
    return x[:, :, :shots].reshape(count, ways * shots, -1), labels, x[:, :, shots:].reshape(count, ways * 6, -1)


def score_episodes(log_probs):
    """Return the accuracy and confidence on the queries of `draw_episodes`."""
    return compute_accuracy(log_probs, np.repeat(np.arange(log_probs.shape[-1]), 6)), compute_confidence(log_probs)
