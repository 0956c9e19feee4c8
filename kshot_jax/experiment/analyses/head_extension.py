"""Base and new classes in one softmax: compares `extend_head` with weight imprinting and logistic regression."""

import functools
from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp

from kshot_jax.array_ops import l2_normalize
from kshot_jax.data.episodes import draw_episodes
from kshot_jax.discriminant.extend_head import compute_new_rows, summarize_base_classes
from kshot_jax.evaluation.metrics import summarize_mean
from kshot_jax.experiment.cache import Arrays
from kshot_jax.experiment.stages.kshot import EpisodeStage
from kshot_jax.experiment.stages.prior_fitting import PriorFittingStage
from kshot_jax.experiment.stages.weights import fit_heads, tune_variance
from kshot_jax.inference import Map
from kshot_jax.report.records import Record
from kshot_jax.softmax.heads import append_ones
from kshot_jax.softmax.newton_cg import solve_softmax_map

_EPISODE_COUNT = 100
_SHOTS = 5
_REPLAY_COUNT = 400


def _make_methods(head: np.ndarray, base_x: np.ndarray, variance: float) -> dict[str, Callable[..., np.ndarray]]:
    """Return functions from a support `(x, y)` to the new classes' rows `[ways, d + 1]`."""

    def imprint_weights(x: np.ndarray, y: np.ndarray, center: np.ndarray | int = 0) -> np.ndarray:
        """Use the mean of the unit features, scaled to the base rows' norm (Qi et al. 2018)."""
        means = l2_normalize(np.stack([l2_normalize(x[y == label] - center).mean(axis=0) for label in np.unique(y)]))
        weights = means * np.linalg.norm(head[:, :-1], axis=1).mean()
        return np.column_stack([weights, head[:, -1].mean() - np.sum(weights * center, axis=1)])

    def fit_logistic(x: np.ndarray, y: np.ndarray, replay_count: int = 0) -> np.ndarray:
        """Fit the new rows under the base rows' weight decay. Class 0 represents all base classes."""
        replayed = base_x[np.linspace(0, len(base_x) - 1, replay_count).astype(int)]
        inputs = append_ones(np.vstack([x, replayed], dtype=float))
        labels = np.append(y + 1, np.zeros(replay_count, int))
        offset = np.zeros((y.max() + 2, len(labels)))
        offset[0] = logsumexp(inputs @ head.T, axis=1)
        example_weights = np.where(labels > 0, max(replay_count / len(y), 1), 1.0)
        targets = np.where(np.arange(len(offset))[:, None] == labels, example_weights, 0)
        rows = variance**0.5 * solve_softmax_map(variance**0.5 * inputs, targets, Map(1e-3), offset).position
        return rows[1:] - rows[0]

    return {
        "extend_head": functools.partial(compute_new_rows, summarize_base_classes(head, base_x)),
        "Weight imprinting": imprint_weights,
        "Weight imprinting, centred": functools.partial(imprint_weights, center=base_x.mean(axis=0)),
        "Logistic regression on the new rows": fit_logistic,
        "The same, with old examples in balance": functools.partial(fit_logistic, replay_count=_REPLAY_COUNT),
    }


def compare_head_extensions(priors: PriorFittingStage, stage: EpisodeStage) -> Record | None:
    """Score each way of adding new classes to a head, on the base classes and on the new ones."""
    if not stage.plans:
        return None
    context = priors.context
    class_count = len(context.split.base)
    plan = min(stage.plans, key=lambda plan: abs(plan.shots - _SHOTS))
    episode_count = min(_EPISODE_COUNT, context.config.kshot.episodes)
    variance = tune_variance(context, class_count, 0)

    def compute_accuracies() -> Arrays:
        training, held_out = context.base_holdout
        head = fit_heads(training, np.arange(class_count)[None], variance, 0, 0).layers[0][0].astype(float)
        # The methods may use one half of the held-out base examples; the other half scores them.
        is_test = held_out.compute_class_ranks() % 2 == 1
        methods = _make_methods(head, held_out.x[~is_test], variance)
        base_inputs = append_ones(held_out.x[is_test])
        base_logits = base_inputs @ head.T
        was_correct = base_logits.argmax(axis=1) == held_out.y[is_test]
        max_logits = base_logits.max(axis=1)
        episodes = draw_episodes(stage.pool, plan, context.config.seed, episode_count)
        accuracies = {name: np.empty((episode_count, 2)) for name in methods}
        for index, (support, query) in enumerate(zip(episodes.support, episodes.query, strict=True)):
            for name, method in methods.items():
                new_rows = method(stage.pool.x[support], episodes.support_labels)
                predicted = (append_ones(stage.pool.x[query]) @ np.vstack([head, new_rows]).T).argmax(axis=1)
                base_accuracy = np.mean(was_correct & ((base_inputs @ new_rows.T).max(axis=1) < max_logits))
                new_accuracy = np.mean(predicted == class_count + episodes.query_labels)
                accuracies[name][index] = 100 * base_accuracy, 100 * new_accuracy
        return accuracies

    inputs = [context.cache_key, variance, plan, context.config.kshot.classes, episode_count]
    accuracies = context.cache.get_or_compute("extension", inputs, compute_accuracies, "old and new")
    harmonic_means = {name: 2 * a.prod(axis=1) / np.maximum(a.sum(axis=1), 1e-9) for name, a in accuracies.items()}
    rows = []
    for name, harmonic_mean in harmonic_means.items():
        means = accuracies[name].mean(axis=0)
        overall = float(np.average(means, weights=(class_count, plan.ways)))
        difference = summarize_mean("value", harmonic_mean - harmonic_means["extend_head"])
        rows.append([name, *means.tolist(), overall, float(harmonic_mean.mean()), difference])
    return {
        "title": f"{class_count} old classes and {plan.ways} new ones together, at {plan.shots} shots",
        "caption": "Accuracy in %. The old rows are unchanged, and every class has the same weight.",
        "columns": [
            *("New rows by", "Old classes", "New classes", "All classes"),
            *("Harmonic mean of old and new", "Harmonic mean minus extend_head's"),
        ],
        "rows": rows,
    }
