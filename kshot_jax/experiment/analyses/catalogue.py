"""The papers' additional analyses. Each returns a table, a plot or both, or None if it does not apply."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.array_ops import l2_normalize
from kshot_jax.data.cifar100_classes import SUPERCLASSES
from kshot_jax.evaluation.benchmark import build_record
from kshot_jax.evaluation.metrics import summarize_mean
from kshot_jax.experiment.analyses.head_extension import compare_head_extensions
from kshot_jax.experiment.cache import Arrays
from kshot_jax.experiment.stages.kshot import EpisodeStage
from kshot_jax.experiment.stages.methods import MethodFactory
from kshot_jax.experiment.stages.prior_fitting import PriorFittingStage
from kshot_jax.experiment.stages.weights import fit_heads, score_heads, tune_variance
from kshot_jax.priors.gaussian import RIDGES
from kshot_jax.priors.selection import fit_row_prior, select_modeled_columns
from kshot_jax.report.records import Record
from kshot_jax.softmax.retraining.multiset import draw_sets


def _make_series(label: str, x: ArrayLike, y: ArrayLike) -> Record:
    return {"label": label, "x": np.asarray(x, float).tolist(), "y": np.asarray(y, float).tolist()}


def _get_class_rows(priors: PriorFittingStage) -> tuple[np.ndarray, np.ndarray]:
    """Return the softmax weights without biases, and each row's class."""
    return priors.all_rows["softmax"].weights[:, :-1], priors.weights.sets.ravel()


def _compute_class_means(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.stack([x[y == label].mean(axis=0) for label in np.unique(y)])


def _make_tsne_plot(x: np.ndarray, groups: np.ndarray, group_names: Sequence[str], seed: int) -> Record:
    from sklearn.manifold import TSNE

    points = TSNE(perplexity=min(30, len(x) / 10), random_state=seed).fit_transform(x)
    series = [_make_series(group_names[group], *points[groups == group].T) for group in np.unique(groups)]
    return {"series": series, "scatter": True, "x": "t-SNE 1", "y": "t-SNE 2"}


def _plot_ridge_curves(priors: PriorFittingStage, _: EpisodeStage) -> Record | None:
    curves = {
        priors.get_title(name): scores["clean"].mean(axis=0)
        for (name, layer), scores in priors.scores.items()
        if priors.families[name].candidates is RIDGES and layer == "softmax" and not name.endswith("diag")
    }
    if not curves:
        return None
    ridges = [candidate["ridge"] for candidate in RIDGES]
    plot = {
        "series": [_make_series(title, ridges, curve) for title, curve in curves.items()],
        "log_x": True,
        "x": "Ridge, in units of the weights' variance",
        "y": "Held-out log-probability",
        "lowest": float(max(curve.max() for curve in curves.values()) - 80),
    }
    return {"title": "Held-out probability against the ridge", "caption": "Fig. 3.4, without the leak.", "plot": plot}


def _map_weights(priors: PriorFittingStage, _: EpisodeStage) -> Record | None:
    if priors.superclasses is None:
        return None
    means = _compute_class_means(*_get_class_rows(priors))
    nearest = (l2_normalize(means) @ l2_normalize(means).T - 2 * np.eye(len(means))).argmax(axis=1)
    is_same = priors.superclasses[:, None] == priors.superclasses
    chance = (is_same.sum(axis=1) - 1).mean() / (len(means) - 1)
    return {
        "title": "The base classes' weights, by superclass",
        "caption": "Fig. 3.3.",
        "plot": _make_tsne_plot(means, priors.superclasses, list(SUPERCLASSES), priors.context.config.seed),
        "columns": ["Fraction of rows nearest to one of their superclass", "Fraction by chance"],
        "rows": [[float(np.mean(priors.superclasses[nearest] == priors.superclasses)), float(chance)]],
    }


def _map_features(_: PriorFittingStage, episodes: EpisodeStage) -> Record:
    from sklearn.metrics import silhouette_score

    pool = episodes.pool
    sample = pool.subset((pool.is_test == pool.is_test.any()) & (pool.compute_class_ranks() < 50) & (pool.y < 20))
    return {
        "title": "Features of the new classes",
        "caption": "Figs. 6.2 and 6.3. The silhouette, by cosine distance, is higher if the classes are more separate.",
        "plot": _make_tsne_plot(sample.x, sample.y, pool.class_names, episodes.config.seed),
        "columns": ["Silhouette"],
        "rows": [[float(silhouette_score(sample.x - sample.x.mean(axis=0), sample.y, metric="cosine"))]],
    }


def _compute_explained_variance(priors: PriorFittingStage, _: EpisodeStage) -> Record:
    eigenvalues = np.linalg.eigvalsh(np.cov(priors.context.base.x.T))[::-1]
    fractions = eigenvalues / eigenvalues.sum()
    series = _make_series("Each component", 1 + np.arange(len(fractions)), fractions)
    return {
        "title": "Variance explained by principal components",
        "caption": "Fig. 6.1, on the base classes' features.",
        "plot": {"series": [series], "x": "Component", "y": "Fraction of the variance"},
        "columns": ["Components", "Fraction of the variance"],
        "rows": [[count, float(fractions[:count].sum())] for count in (10, 20, 40, 60) if count <= len(fractions)],
    }


def _compare_contexts(priors: PriorFittingStage, _: EpisodeStage) -> Record:
    context = priors.context
    class_count = len(context.split.base)

    def fit_weights(sets: np.ndarray) -> Arrays:
        return {"weights": fit_heads(context.base, sets, priors.weights.variance, 0, 0).layers[0][..., :-1]}

    rows = []
    images = []
    for set_size in sorted({size for size in (5, 20, 40, class_count) if size <= class_count}):
        set_count = class_count // set_size * (2 if set_size == class_count else 12)
        sets = draw_sets(context.make_rng(13, set_size), np.arange(class_count), set_count, set_size)
        inputs = [priors.weights.cache_key, set_size]
        weights = context.cache.get_or_compute("contexts", inputs, functools.partial(fit_weights, sets))["weights"]
        by_class = [weights[sets == label] for label in range(class_count)]
        variance = float(np.mean([group.var(axis=0, ddof=1).mean() for group in by_class if len(group) > 1]))
        rows.append([set_size, float(weights.var()), variance, variance / float(weights.var())])
        images.append({"label": f"Sets of {set_size} classes", "values": by_class[0].T.astype(float).round(3).tolist()})
    return {
        "title": "One class's weights across contexts",
        "caption": f"Fig. 4.2, for '{context.base.class_names[0]}'. The table averages over all classes.",
        "plot": {"images": images[:3], "x": "Set", "y": "Feature"},
        "columns": ["Classes in a set", "Variance of all weights", "Variance across sets", "Fraction due to the set"],
        "rows": rows,
    }


def _cluster_weights(priors: PriorFittingStage, _: EpisodeStage) -> Record | None:
    from sklearn.cluster import KMeans
    from sklearn.metrics import adjusted_mutual_info_score

    if priors.superclasses is None:
        return None
    weights, classes = _get_class_rows(priors)
    names = np.array(priors.context.base.class_names)
    clusters = KMeans(20, n_init=3, random_state=priors.context.config.seed).fit_predict(weights)
    modal_clusters = np.array(
        [np.bincount(clusters[classes == label]).argmax() if label in classes else -1 for label in range(len(names))]
    )
    agreement = float(adjusted_mutual_info_score(priors.superclasses[classes], clusters))
    masks = (modal_clusters == cluster for cluster in np.unique(modal_clusters[modal_clusters >= 0]))
    return {
        "title": "k-means clusters of the weights",
        "caption": f"Fig. 4.3. Adjusted mutual information with the superclasses: {agreement:.2f} (0 by chance).",
        "agreement": agreement,
        "columns": ["Classes with most of their rows in the cluster", "Superclasses among them"],
        "rows": [[", ".join(names[mask]), len(set(priors.superclasses[mask]))] for mask in masks],
    }


def _compare_with_class_means(priors: PriorFittingStage, _: EpisodeStage) -> Record | None:
    if priors.has_hidden_layer or not priors.weights.settings.retrain:
        return None
    base = priors.context.base
    weights, classes = _get_class_rows(priors)
    means = _compute_class_means(base.x, base.y)
    centered = means - means.mean(axis=0)
    set_means = means[priors.weights.sets]
    set_centered = (set_means - set_means.mean(axis=1, keepdims=True)).reshape(weights.shape)
    within = np.cov((base.x - means[base.y]).T)
    precision = np.linalg.inv(within + 0.1 * within.diagonal().mean() * np.eye(len(within)))
    directions = {
        "The class's mean, minus that of all classes": centered[classes],
        "The class's mean, minus that of its set": set_centered,
        "The latter, over the within-class covariance": set_centered @ precision,
        "Another class's mean, minus that of all classes": np.roll(centered, 1, axis=0)[classes],
    }
    return {
        "title": "Do the weights follow the class mean?",
        "caption": "Section 4.6: the mean cosine between a retrained row and each predicted direction.",
        "columns": ["Direction", "Cosine"],
        "rows": [
            [name, float(np.vecdot(l2_normalize(weights), l2_normalize(direction)).mean())]
            for name, direction in directions.items()
        ],
    }


def _compare_hidden_widths(priors: PriorFittingStage, _: EpisodeStage) -> Record:
    context = priors.context
    class_count = len(context.split.base)
    training, held_out = context.base_holdout

    def fit_and_score(sets: np.ndarray, width: int) -> Arrays:
        variance = priors.weights.variance if width else tune_variance(context, sets.shape[1], 0)
        heads = fit_heads(training, sets, variance, width, context.config.seed)
        accuracy, nll = score_heads(heads.layers, sets, held_out)
        return {"accuracy": accuracy, "nll": nll, "converged": heads.converged}

    rows = []
    series = []
    for set_size, set_count, widths in ((5, 32, (0, 1, 2, 3, 5, 10)), (class_count, 1, (0, 5, 10, 20, 40))):
        sets = draw_sets(context.make_rng(14), np.arange(class_count), set_count, set_size)
        accuracies = []
        for width in widths:
            inputs = [priors.weights.cache_key, set_size, width]
            compute = functools.partial(fit_and_score, sets, width)
            accuracy, nll, converged = context.cache.get_or_compute("hidden", inputs, compute, "hidden sizes").values()
            estimate = summarize_mean("value", 100 * accuracy)
            accuracies.append(estimate["value"])
            rows.append([set_size, width or "none", estimate, float(nll.mean()), int(np.sum(~converged))])
        series.append(_make_series(f"Sets of {set_size} classes", widths[1:], accuracies[1:]))
    return {
        "title": "Accuracy against the hidden layer's size",
        "caption": "Fig. 5.2: heads trained on all the examples of base classes, scored on held-out examples.",
        "plot": {"series": series, "x": "Hidden units", "y": "Accuracy (%)"},
        "columns": ["Classes in a set", "Hidden units", "Accuracy (%)", "NLL", "Unconverged fits"],
        "rows": rows,
    }


def _sweep_lambda(priors: PriorFittingStage, episodes: EpisodeStage) -> Record | None:
    name = "gauss_informed"
    if priors.has_hidden_layer or name not in priors.names or not episodes.plans:
        return None
    family = priors.families[name]
    base_rows = priors.all_rows["softmax"]
    variance = select_modeled_columns(family, base_rows).variance
    grid = np.logspace(-6, 1, 8)
    selected = priors.select_hyperparameters(name, "softmax")["ridge"] * variance
    plans = [episodes.plans[0], episodes.plans[-1]]

    def score_lambda(value: float) -> list[float]:
        prior = fit_row_prior(family, base_rows, {"ridge": value / variance})
        method = MethodFactory(episodes, priors).make_prior_method("lambda sweep", "", "map", value, lambda: [prior])
        records = [build_record(episodes.compute_outcomes(method, plan), plan.restarts) for plan in plans]
        return [score for record in records for score in (100 * record["accuracy"], record["nll"])]

    scores = np.array([score_lambda(value) for value in (*grid, selected)])
    labels = [*(f"{value:.2g}" for value in grid), f"{selected:.2g} (chosen)"]
    series = [_make_series(f"{plan.shots}-shot", grid, scores[:-1, 2 * index]) for index, plan in enumerate(plans)]
    return {
        "title": "The informed prior against λ",
        "caption": "Burgess et al., section 3.1, under MAP. The last λ is chosen on held-out rows.",
        "plot": {"series": series, "log_x": True, "x": "λ", "y": "Accuracy (%)"},
        "columns": ["λ", *(f"{plan.shots}-shot {score}" for plan in plans for score in ("accuracy (%)", "NLL"))],
        "rows": [[label, *row] for label, row in zip(labels, scores.tolist(), strict=True)],
    }


# The keys are the values of the config field `analyses`.
ANALYSES: dict[str, Callable[[PriorFittingStage, EpisodeStage], Record | None]] = {
    "ridge_curves": _plot_ridge_curves,
    "weight_map": _map_weights,
    "feature_map": _map_features,
    "explained_variance": _compute_explained_variance,
    "contexts": _compare_contexts,
    "clusters": _cluster_weights,
    "class_means": _compare_with_class_means,
    "hidden_sizes": _compare_hidden_widths,
    "lambda_sweep": _sweep_lambda,
    "old_and_new": compare_head_extensions,
}
