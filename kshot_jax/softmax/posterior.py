"""Posterior draws of the head for one task, and predictions from them (phases 3 and 4 of the thesis)."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

from kshot_jax.array_ops import Array
from kshot_jax.inference import Map, Method
from kshot_jax.inference.target import InferenceResult, to_philox_key
from kshot_jax.parallel import check_not_forked
from kshot_jax.priors.base import Prior
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.softmax.heads import Layers, compute_logits
from kshot_jax.softmax.implicit_diff import attach_implicit_derivative, forbid_derivative
from kshot_jax.softmax.likelihood import compute_softmax_terms, reduce_classes
from kshot_jax.softmax.log_joint import JointHeadPrior, LogJoint, build_log_joint
from kshot_jax.softmax.newton_cg import solve_gaussian_map

_MONITORED_LOGIT_COUNT = 15
_MAX_LOGITS_PER_CHUNK = 2**14


def _run_inference(
    key: jax.Array, priors: Sequence[Prior], hidden: tuple[int, ...], method: Method, x: jax.Array, targets: jax.Array
) -> tuple[LogJoint, jax.Array, InferenceResult]:
    """Return the log joint, draws `[draws, p]`, and a result whose positions are the quantities to diagnose."""
    joint = build_log_joint(priors, hidden, x, targets, method.total_draws > 1, method.weight_space)
    run = method.run(key, joint.target)
    monitored = jnp.zeros(0)
    if run.log_probs is not None:
        last_index = jnp.max(jnp.arange(len(x)) * targets.any(axis=-1))  # Later examples are padding.
        columns = np.arange(_MONITORED_LOGIT_COUNT)
        indices = last_index * columns // columns[-1]
        logits = jax.vmap(jax.vmap(lambda z: joint.compute_support_logits(z, indices).T, out_axes=1), out_axes=1)(
            run.positions
        )
        contrasts = np.eye(len(logits), dtype=np.float32)[:, columns % len(logits)] - 1 / len(logits)
        centered_logits = reduce_classes(jnp.add, logits * contrasts[:, None, None])
        monitored = jnp.concatenate([centered_logits, run.log_probs[..., None]], axis=-1)
    draws = jnp.reshape(run.positions, (method.total_draws, -1))
    return joint, draws, run._replace(positions=monitored, log_probs=None)


def fit_layers(
    key: jax.Array, priors: Sequence[Prior], hidden: tuple[int, ...], method: Method, x: Array, targets: Array
) -> tuple[Layers, InferenceResult]:
    """Infer a head from `x[n, d]` and `targets[n, classes]`, which is one-hot times each example's weight.

    Returns layers `[draws, outputs, inputs + 1]`, with the chains concatenated, and the input of
    `compute_diagnostics`. Under `Map`, the layers are differentiable with respect to `priors`, `x` and `targets`.
    """
    check_not_forked()
    chex.assert_rank([x, targets], 2)
    chex.assert_equal_shape_prefix([x, targets], 1)
    task = (tuple(priors), jnp.asarray(x), jnp.asarray(targets))
    is_differentiable = isinstance(method, Map) and not isinstance(priors[0], JointHeadPrior)
    priors, x, targets = jax.lax.stop_gradient(task) if is_differentiable else forbid_derivative(task)
    with jax.default_matmul_precision("highest"):
        if isinstance(method, Map) and isinstance(priors[0], Gaussian) and not (hidden or method.weight_space):
            result = solve_gaussian_map(priors[0], x, targets, method)
            layers: Layers = (result.position[None],)
            run = InferenceResult(jnp.zeros(0), result.converged, result.steps)
        else:
            method_key, complement_key = jax.random.split(to_philox_key(key))
            joint, z, run = _run_inference(method_key, priors, hidden, method, x, targets)
            layers = joint.to_layers(complement_key, z)
    if is_differentiable:
        layers = tuple(rows[None] for rows in attach_implicit_derivative(tuple(rows[0] for rows in layers), *task))
    return layers, run


def fit_and_predict(
    key: jax.Array,
    priors: Sequence[Prior],
    hidden: tuple[int, ...],
    method: Method,
    x: jax.Array,
    targets: jax.Array,
    queries: jax.Array,
) -> tuple[jax.Array, InferenceResult]:
    """Apply `compute_predictive_log_probs` to `fit_layers`, without materializing weights if the prior allows it."""
    chex.assert_shape(queries, (None, x.shape[-1]))
    if method.total_draws == 1:
        layers, run = fit_layers(key, priors, hidden, method, x, targets)
        return compute_predictive_log_probs(layers, queries), run
    method_key, complement_key = jax.random.split(to_philox_key(key))
    joint, z, run = _run_inference(method_key, priors, hidden, method, x, targets)
    if joint.project is None:
        return compute_predictive_log_probs(joint.to_layers(complement_key, z), queries), run
    return compute_predictive_log_probs(*joint.project(complement_key, z, queries)), run


def compute_predictive_log_probs(layers: Layers, queries: Array, offset: Array | None = None) -> jax.Array:
    """Compute eq. 3.6, the log of the mean softmax over draws of `layers`, with the shape `[queries, classes]`."""
    chex.assert_rank(layers, 3)
    chex.assert_shape(queries, (None, layers[0].shape[-1] - (offset is None)))
    draw_count, class_count = layers[-1].shape[:2]
    if draw_count == 1:
        return jax.nn.log_softmax(compute_logits([rows[0] for rows in layers], queries, offset))
    max_chunk_size = max(_MAX_LOGITS_PER_CHUNK // max(class_count * len(queries), 1), 1)
    chunk_size = max(size for size in range(1, min(max_chunk_size, draw_count) + 1) if draw_count % size == 0)
    chunks = [rows.reshape(-1, chunk_size, *rows.shape[1:]) for rows in layers]

    def accumulate(total: jax.Array, chunk: list[Array]) -> tuple[jax.Array, None]:
        logits = jax.vmap(lambda head: compute_logits(head, queries, offset).T, out_axes=1)(chunk)
        _, exponentials, normalizers = compute_softmax_terms(logits)
        return total + exponentials / normalizers, None

    total, _ = jax.lax.scan(accumulate, jnp.zeros((class_count, chunk_size, len(queries))), chunks)
    return jnp.log(jnp.maximum(total.sum(axis=1).T / draw_count, jnp.finfo(jnp.float32).tiny))
