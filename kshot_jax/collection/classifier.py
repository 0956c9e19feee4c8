"""The Bayesian softmax over a collection's known classes, with the names as its prior mean.

These are pure functions of arrays. They are annotated for NumPy, and also run on JAX arrays and under `jit`.
"""

from typing import NamedTuple

import chex
import numpy as np

from kshot_jax.array_ops import TINY, get_namespace, invert_positive_definite, iterate, softmax, squared_norms
from kshot_jax.collection.hyperparameters import ClassifierHyperparameters

# The blocks' variances and the coverage are inferred from the first so many labels, since their cost is cubic.
MAX_EVIDENCE_LABELS = 384
_MAX_STEPS = 60
_LINE_SEARCH_STEPS = 2
_TOLERANCE = 1e-4  # on the squared norm of the whitened gradient, per label


class CollectionTask(NamedTuple):
    """What is known about a collection's classes."""

    rows: np.ndarray  # [m]: indices into the graph, with the classes interleaved so that any prefix is balanced
    targets: np.ndarray  # [m, C]: one-hot labels
    class_vectors: np.ndarray | None = None  # [C, d]: unit vectors, or zeros for a class without a name
    metric: np.ndarray | None = None  # [d, d]: a root of the weights' covariance among the base classes


class ClassifierFit(NamedTuple):
    """The softmax at its posterior mode, and a Gaussian process that is 1 on the labelled rows."""

    embedding_weights: np.ndarray  # [2 r, C]
    feature_weights: np.ndarray | None  # [d, C]: on the standardized features, from the base classes' metric
    intercepts: np.ndarray  # [C]
    coverage_weights: np.ndarray  # [r]: the process's posterior mean is linear in the smoothed embedding
    label_coverage: np.ndarray  # [labels]: the coverage of each of the first labelled rows, left out in turn
    label_logits: np.ndarray  # [labels, C]: their leave-one-out logits, by one Newton step
    name_weight: np.ndarray  # []
    block_variances: np.ndarray  # [blocks]: relative to their prior means; the base classes' metric is last


class _SolverState(NamedTuple):
    dual: np.ndarray
    logits: np.ndarray
    direction: np.ndarray
    logit_direction: np.ndarray
    residual: np.ndarray
    squared_norm: np.ndarray


def _center_classes(scores: np.ndarray) -> np.ndarray:
    """Subtract each row's mean from `scores[n, C]`. A product sums short rows faster than `mean` does."""
    class_count = scores.shape[1]
    return scores - (scores @ get_namespace(scores).ones(class_count, scores.dtype) / class_count)[:, None]


def solve_dual(
    design: np.ndarray, targets: np.ndarray, prior_logits: np.ndarray, name_term: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the mode of a softmax with the logits `prior_logits + design @ W + b * name_term`, W and b ~ N(0, I).

    This is nonlinear conjugate gradients on the dual variables A `[m, C]`, where W = design.T @ A and
    b = <name_term, A>, with a Newton line search. It returns A and the logits.
    """
    xp = get_namespace(design, targets)
    tolerance = _TOLERANCE * len(targets)
    # In column-major order, NumPy vectorizes the reductions over the classes.
    targets, prior_logits, name_term = (values.T.copy().T for values in (targets, prior_logits, name_term))

    def take_step(state: _SolverState) -> _SolverState:
        probabilities = softmax(state.logits)
        offsets = targets - state.dual
        residual = offsets - probabilities
        gradient = (residual.T @ design @ design.T).T + name_term * xp.sum(name_term * residual)
        squared_norm = xp.sum(residual * gradient)
        momentum = xp.maximum((squared_norm - xp.sum(state.residual * gradient)) / (state.squared_norm + TINY), 0)
        direction = residual + momentum * state.direction
        logit_direction = gradient + momentum * state.logit_direction
        prior_curvature = xp.sum(direction * logit_direction)
        logit_change = xp.abs(logit_direction).max(initial=TINY)
        length = 0 * squared_norm
        for step in range(_LINE_SEARCH_STEPS):
            if step:
                probabilities = softmax(state.logits + length * logit_direction)
            deviations = logit_direction - xp.sum(probabilities * logit_direction, axis=1, keepdims=True)
            slope = xp.sum((offsets - probabilities) * logit_direction) - length * prior_curvature
            newton_step = slope / xp.maximum(xp.sum(probabilities * deviations**2) + prior_curvature, TINY)
            # The curvature can grow exponentially with the change of the logits, so a full Newton step may overshoot.
            length = length + xp.sign(newton_step) * xp.log1p(xp.abs(newton_step) * logit_change) / logit_change
        length = xp.where(squared_norm > tolerance, length, 0)
        dual = state.dual + length * direction
        logits = state.logits + length * logit_direction
        return _SolverState(dual, logits, direction, logit_direction, residual, squared_norm)

    zeros = xp.zeros_like(targets)
    start = _SolverState(zeros, prior_logits, zeros, zeros, zeros, xp.ones((), targets.dtype))
    result = iterate(take_step, start, _MAX_STEPS, lambda state: state.squared_norm <= tolerance)
    return result.dual, result.logits


def fit_classifier(
    hyperparameters: ClassifierHyperparameters,
    masks: np.ndarray,
    task: CollectionTask,
    design: np.ndarray,
    name_scores: np.ndarray | None,
    standardized: np.ndarray | None,
) -> ClassifierFit:
    """Infer the weights, the weight of the names and the variance of each block that `masks[blocks, 2 r]` marks.

    The labelled rows have the embedding `design[m, 2 r]`, `name_scores[m, C]` if the task has names, and the features
    `standardized[m, d]` if it has a metric.
    """
    chex.assert_shape(task.targets, (len(task.rows), None))
    xp = get_namespace(design, task)
    label_count, embedding_width = design.shape
    rank = embedding_width // 2
    relative_scores = xp.zeros_like(task.targets) if name_scores is None else _center_classes(name_scores)
    prior_logits = hyperparameters.name_weight_mean * relative_scores
    name_term = hyperparameters.name_weight_scale * relative_scores

    odds = xp.where(xp.arange(embedding_width) < rank, hyperparameters.smoothed_odds, 1.0)
    total_odds = hyperparameters.smoothed_odds + 1
    if task.metric is not None:
        assert standardized is not None
        mapped = (standardized @ task.metric).astype(xp.float32)
        mapped_norm = xp.sqrt(squared_norms(mapped).sum() / max(label_count, 1) + TINY)
        design = xp.concatenate([design, mapped / mapped_norm], axis=1)
        masks = xp.pad(masks, ((0, 0), (0, mapped.shape[1])))
        masks = xp.concatenate([masks, 1 - masks.sum(axis=0, keepdims=True)])
        odds = xp.concatenate([odds, xp.ones(mapped.shape[1])])
        total_odds += 1
    design = xp.concatenate([design, xp.ones((label_count, 1), xp.float32)], axis=1)
    masks = xp.pad(masks, ((0, 0), (0, 1)))
    variances = hyperparameters.weight_variance * xp.append(odds / total_odds, hyperparameters.intercept_variance)
    variances = variances.astype(xp.float32)

    # MacKay's update of each block's variance, under a Laplace approximation with one curvature per label.
    prefix = slice(MAX_EVIDENCE_LABELS)
    scaled = design[prefix] * xp.sqrt(variances)
    identity = xp.eye(len(scaled), dtype=xp.float32)
    dual, logits = solve_dual(scaled, task.targets[prefix], prior_logits[prefix], name_term[prefix])
    root_curvatures = xp.sqrt(xp.maximum(1 - squared_norms(softmax(logits)), 0))
    weighted = root_curvatures[:, None] * scaled
    precision = invert_positive_definite(identity + weighted @ weighted.T)
    gain = precision @ weighted
    degrees_of_freedom = masks @ xp.sum(weighted * gain, axis=0)
    explained_variances = xp.sum((weighted @ scaled.T) * (gain @ scaled.T), axis=0)
    cavity_variances = (squared_norms(scaled) - explained_variances) / precision.diagonal()
    label_logits = logits - cavity_variances[:, None] * dual
    squared_weights = masks @ squared_norms(scaled.T @ dual)
    prior_count = hyperparameters.block_prior_count
    pooled_variance = (squared_weights.sum() + TINY) / (degrees_of_freedom.sum() + TINY)
    block_variances = (squared_weights / pooled_variance + prior_count) / (degrees_of_freedom + prior_count)
    variances = variances * (1 + (block_variances - 1) @ masks)

    dual, _ = solve_dual(design * xp.sqrt(variances), task.targets, prior_logits, name_term)
    name_weight = hyperparameters.name_weight_mean + hyperparameters.name_weight_scale * xp.sum(name_term * dual)
    weights = variances[:, None] * (design.T @ dual)

    smoothed = design[prefix, :rank]
    coverage_precision = invert_positive_definite(smoothed @ smoothed.T + hyperparameters.coverage_noise * identity)
    coverage_dual = xp.sum(coverage_precision, axis=1)
    feature_weights = None
    if task.metric is not None:
        feature_weights = (task.metric @ weights[embedding_width:-1] / mapped_norm).astype(xp.float32)
    return ClassifierFit(
        weights[:embedding_width],
        feature_weights,
        weights[-1],
        smoothed.T @ coverage_dual,
        1 - coverage_dual / xp.diagonal(coverage_precision),
        label_logits,
        name_weight,
        block_variances,
    )


def evaluate_classifier(
    fit: ClassifierFit, embedding: np.ndarray, name_scores: np.ndarray | None, standardized: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centered logits `[n, C]` and the coverage `[n]` of rows, given as for `fit_classifier`."""
    logits = embedding @ fit.embedding_weights
    logits += fit.intercepts
    if name_scores is not None:
        logits += fit.name_weight * name_scores
    if standardized is not None and fit.feature_weights is not None:
        logits += standardized @ fit.feature_weights
    return _center_classes(logits), embedding[:, : len(fit.coverage_weights)] @ fit.coverage_weights
