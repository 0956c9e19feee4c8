"""Scores `kshot` and the baselines on the same episodes. Every choice is made with the scored domain left out."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score

from kshot_jax.array_ops import l2_normalize
from kshot_jax.discriminant.hyperparameters import load_hyperparameters
from kshot_jax.discriminant.prediction_sets import compute_prediction_sets
from kshot_jax.io.formats.models import ClassName, Example, PhotoModel
from kshot_jax.photos.classifier import PhotoClassifier


class Episode(NamedTuple):
    support_rows: np.ndarray  # Indices of training photos.
    known_classes: np.ndarray  # Three quarters of the classes, for the open-set test.
    known_rows: np.ndarray  # The support rows of those classes.


def draw_episodes(domain, shots, episode_count):
    class_count = len(domain.class_names)
    for seed in range(episode_count):
        rng = np.random.default_rng([seed, class_count])
        class_rows = (np.flatnonzero(domain.train_y == label) for label in range(class_count))
        rows = np.concatenate([rng.permutation(indices)[:shots] for indices in class_rows])
        known_classes = np.sort(rng.permutation(class_count)[max(round(class_count / 4), 1) :])
        yield Episode(rows, known_classes, rows[np.isin(domain.train_y[rows], known_classes)])


def compute_metrics(domain, episode, log_probs, familiarity, prediction_sets=None):
    """`familiarity` is that of a model fitted to `episode.known_classes` only."""
    probabilities = np.exp(log_probs)
    if prediction_sets is None:
        prediction_sets = compute_prediction_sets(probabilities, 0.9)
    rows = np.arange(len(log_probs))
    return {
        "log loss": -log_probs[rows, domain.test_y].mean(),
        "accuracy": np.mean(log_probs.argmax(axis=1) == domain.test_y),
        "confidence": probabilities.max(axis=1).mean(),
        "coverage": prediction_sets[rows, domain.test_y].mean(),
        "set size": prediction_sets.sum(axis=1).mean(),
        "auroc": roc_auc_score(np.isin(domain.test_y, episode.known_classes), familiarity),
    }


def average_metrics(records):
    return {key: np.mean([record[key] for record in records]) for key in records[0]}


def fit_classifier(domain, rows, classes, hyperparameters=None):
    """Fit as `kshot fit` does. The classes are named by number, so that they sort in the domain's order."""
    examples = tuple(Example(f"{domain.train_y[row]:04}", f"{row:064}", str(row)) for row in rows)
    names = tuple(ClassName(f"{label:04}", domain.names[label]) for label in classes if domain.names.any())
    model = PhotoModel({"name": "benchmark"}, examples, domain.train[rows], names=names)
    return PhotoClassifier(model, hyperparameters)


def score_kshot(domains, shots, episode_count, left_out_directory=None):
    """Return each domain's metrics. The out-of-distribution photos are every tenth test photo of the other domains.

    `left_out_directory` contains DOMAIN.json: the hyperparameters fitted without that domain.
    """
    results = {}
    for name, domain in domains.items():
        ood_features = np.concatenate([other.test[::10] for other in domains.values() if other is not domain])
        hyperparameters = left_out_directory and load_hyperparameters(left_out_directory / f"{name}.json")
        records = []
        for episode in draw_episodes(domain, shots, episode_count):
            classifier = fit_classifier(domain, episode.support_rows, range(len(domain.names)), hyperparameters)
            partial_classifier = fit_classifier(domain, episode.known_rows, episode.known_classes, hyperparameters)
            prediction = classifier.predict_sets(domain.test, 0.9)
            familiarity = partial_classifier.predict_open_set(domain.test).familiarity
            metrics = compute_metrics(domain, episode, prediction.log_probs, familiarity, prediction.is_candidate)
            metrics["false unknown rate"] = prediction.unknown.mean()
            metrics["ood recall"] = classifier.predict_open_set(ood_features).unknown.mean()
            records.append(metrics)
        results[name] = average_metrics(records)
    return results


def _compute_grid_scores(baseline, domain, rows, classes):
    """Return scores `[grid points, queries, classes]`."""
    targets = (domain.train_y[rows, None] == classes).astype(float)
    support = l2_normalize(domain.train[rows, 0])
    return np.stack(list(baseline(support, targets, l2_normalize(domain.test), domain.names[classes])))


def _fit_inverse_temperature(domain_scores, domain_labels):
    """Return the factor on the scores that minimizes the log loss, averaged over domains."""

    def compute_loss(log_factor):
        return -np.mean(
            [
                log_softmax(np.exp(log_factor) * scores, axis=-1)[:, np.arange(len(labels)), labels].mean()
                for scores, labels in zip(domain_scores, domain_labels, strict=True)
            ]
        )

    return np.exp(minimize_scalar(compute_loss, bounds=(-6, 8), options={"xatol": 0.01}).x)


def score_baseline(baseline, domains, shots, episode_count):
    """Choose the grid point and the temperature on the other domains. The familiarity is the maximum score."""
    episodes = {}
    scores = {}
    accuracies = {}
    for name, domain in domains.items():
        episodes[name] = list(draw_episodes(domain, shots, episode_count))
        classes = np.arange(len(domain.names))
        scores[name] = np.stack(
            [_compute_grid_scores(baseline, domain, episode.support_rows, classes) for episode in episodes[name]],
            axis=1,
        )
        accuracies[name] = (scores[name].argmax(axis=-1) == domain.test_y).mean(axis=(1, 2))
    results = {}
    for name, domain in domains.items():
        others = [other for other in domains if other != name]
        best_index = np.argmax(sum(accuracies[other] for other in others))
        inverse_temperature = _fit_inverse_temperature(
            [scores[other][best_index] for other in others], [domains[other].test_y for other in others]
        )
        records = []
        for episode, episode_scores in zip(episodes[name], scores[name][best_index], strict=True):
            known_scores = _compute_grid_scores(baseline, domain, episode.known_rows, episode.known_classes)
            log_probs = log_softmax(inverse_temperature * episode_scores, axis=1)
            records.append(compute_metrics(domain, episode, log_probs, known_scores[best_index].max(axis=1)))
        results[name] = average_metrics(records)
    return results
