"""Inference and prediction for many tasks, vmapped in one compiled program."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from kshot_jax.inference import Map, Method, Nuts
from kshot_jax.inference.diagnostics import Diagnostics, compute_diagnostics
from kshot_jax.inference.target import InferenceResult
from kshot_jax.parallel import count_workers, is_cpu_backend, map_chunks, pad_rows
from kshot_jax.priors.base import Prior
from kshot_jax.priors.bias import WithBias
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.priors.mixture import Mixture
from kshot_jax.priors.student import StudentT
from kshot_jax.softmax.heads import Layers
from kshot_jax.softmax.posterior import fit_and_predict, fit_layers

_CPU_FLOATS_PER_CHUNK = 2**21
_ACCELERATOR_FLOATS_PER_CHUNK = 2**28  # 1 GiB
_CPU_TASKS_PER_CHUNK = 128
_CPU_NUTS_EXAMPLES_PER_CHUNK = 400
_PADDED_SUPPORT_SIZE = 50
_MAX_PADDED_COST = 500_000
# The 7 leapfrog steps of such a tree cover half an orbit of a nearly Gaussian, whitened posterior.
_FIRST_TREE_DEPTH = 3
# No whitening suits components with different full covariances, so their leapfrog steps are several times shorter.
_FULL_MIXTURE_TREE_DEPTH = 5
_MIN_ESS_FRACTION = 0.075


class Tasks(NamedTuple):
    """A batch of tasks. `support` and `query` are features `[episodes, n, d]`, or indices `[episodes, n]` of rows."""

    support: np.ndarray
    labels: np.ndarray  # [episodes, n]; -1 marks padding
    query: np.ndarray | None
    ways: int
    table: np.ndarray | None = None  # [rows, d]: the features that indices refer to
    first: int = 0  # index of the first episode, from which each episode's PRNG key is derived


def _solve_chunk(
    settings: tuple[Method, tuple[int, ...], int], shared: tuple, items: tuple
) -> tuple[jax.Array | Layers, InferenceResult]:
    method, hidden, ways = settings
    priors, table, seed = shared

    def solve_task(
        index: jax.Array, support: jax.Array, labels: jax.Array, query: jax.Array | None
    ) -> tuple[jax.Array | Layers, InferenceResult]:
        key = jax.random.fold_in(jax.random.key(seed), index)
        x = support if table is None else table[support]
        targets = jax.nn.one_hot(labels, ways)
        if query is None:
            return fit_layers(key, priors, hidden, method, x, targets)
        # Draws of the weights would take gigabytes over many episodes, so they are reduced to predictions here.
        return fit_and_predict(key, priors, hidden, method, x, targets, query if table is None else table[query])

    return jax.vmap(solve_task)(*items)


def _pad_support(tasks: Tasks, prior: Prior, method: Method, feature_count: int) -> Tasks:
    """Pad small support sets to one size, so that all shot counts share a program, if that is cheaper than compiling.

    Gathered features are not padded for Newton-CG, which takes less time than copying them.
    """
    task_count, support_size = tasks.labels.shape
    is_newton_cg = isinstance(method, Map) and isinstance(prior, Gaussian) and tasks.table is None
    component_count = len(prior.log_weights) if isinstance(prior, Mixture) else 1
    steps_per_draw = 2**_FIRST_TREE_DEPTH if isinstance(method, Nuts) else 1
    cost = task_count * (feature_count + method.total_draws * steps_per_draw * component_count)
    if is_newton_cg or support_size >= _PADDED_SUPPORT_SIZE or cost > _MAX_PADDED_COST:
        return tasks
    padding = ((0, 0), (0, _PADDED_SUPPORT_SIZE - support_size), (0, 0))
    labels = np.pad(tasks.labels.astype(np.int32), padding[:2], constant_values=-1)
    return tasks._replace(support=np.pad(tasks.support, padding[: tasks.support.ndim]), labels=labels)


def _choose_chunk_size(tasks: Tasks, prior: Prior, method: Method, row_count: int, feature_count: int) -> int:
    """Choose how many tasks to vmap. All wait for the slowest, so a CPU gets only enough to amortize dispatch."""
    support_size = tasks.labels.shape[1]
    query_count = 0 if tasks.query is None else tasks.query.shape[1]
    predicts_in_span = isinstance(prior, Gaussian | StudentT) and query_count and not method.weight_space
    row_width = min(support_size, feature_count) if predicts_in_span else feature_count
    draw_floats = method.total_draws * (row_width + 2)
    row_floats = max(draw_floats // 4 if is_cpu_backend() else draw_floats, 16 * feature_count)
    task_floats = feature_count * (support_size + query_count) + row_count * row_floats
    if not is_cpu_backend():
        return _ACCELERATOR_FLOATS_PER_CHUNK // task_floats
    limit = _CPU_NUTS_EXAMPLES_PER_CHUNK // max(support_size, 1) if isinstance(method, Nuts) else _CPU_TASKS_PER_CHUNK
    return min(_CPU_FLOATS_PER_CHUNK // task_floats, limit)


def solve_tasks(
    tasks: Tasks,
    priors: Sequence[Prior],
    method: Method,
    hidden: tuple[int, ...] = (),
    seed: int = 0,
    description: str | None = None,
) -> tuple[Any, Diagnostics]:
    """Infer each task's head under one prior per layer.

    Returns log-probabilities `[episodes, queries, ways]` or, if `tasks.query` is None, a tuple of each layer's draws
    `[episodes, draws, outputs, inputs + 1]`; and the diagnostics.
    """
    chex.assert_equal_shape_prefix([tasks.support, tasks.labels], 2)
    task_count = len(tasks.labels)
    feature_count = (tasks.support if tasks.table is None else tasks.table).shape[-1]
    weight_prior = priors[0].weights if isinstance(priors[0], WithBias) else priors[0]
    tasks = _pad_support(tasks, weight_prior, method, feature_count)
    shared = (tuple(priors), tasks.table, np.uint32(int(seed) % 2**32))
    task_indices = np.arange(tasks.first, tasks.first + task_count, dtype=np.uint32)
    items = (task_indices, tasks.support, tasks.labels.astype(np.int32, copy=False), tasks.query)

    def solve_items(method: Method, items: tuple, chunk_size: int) -> tuple[Any, Diagnostics]:
        return map_chunks(
            _solve_chunk,
            (method, hidden, tasks.ways),
            shared,
            items,
            chunk_size,
            description,
            lambda result: (result[0], compute_diagnostics(result[1])),
            is_fast_compile=isinstance(method, Nuts),
        )

    # A hidden layer's posterior is far from Gaussian, so shallow trees would only add a run.
    if isinstance(method, Nuts) and method.first_tree_depth is None and task_count > 1 and not hidden:
        is_full_mixture = isinstance(weight_prior, Mixture) and weight_prior.roots.ndim == 3
        depth = _FULL_MIXTURE_TREE_DEPTH if is_full_mixture else _FIRST_TREE_DEPTH
        method = dataclasses.replace(method, first_tree_depth=depth)
    chunk_size = _choose_chunk_size(tasks, weight_prior, method, (*hidden, tasks.ways)[0], feature_count)
    results = solve_items(method, items, chunk_size)
    if not isinstance(method, Nuts) or method.tree_depth == method.max_tree_depth:
        return results
    diagnostics = results[1]
    rerun_indices = np.flatnonzero(~diagnostics.converged | (diagnostics.ess < _MIN_ESS_FRACTION * method.total_draws))
    if not len(rerun_indices):
        return results
    # Padding to whole rounds of a fixed chunk size lets any number of reruns share one compiled program.
    chunk_size = 1 if is_cpu_backend() else min(chunk_size, 16)
    round_size = max(chunk_size, 1) * count_workers()
    padded_indices = pad_rows(rerun_indices, len(rerun_indices) + -len(rerun_indices) % round_size)
    rerun_items = jax.tree.map(lambda leaf: leaf[padded_indices], items)
    reruns = solve_items(dataclasses.replace(method, first_tree_depth=None), rerun_items, chunk_size)
    results = jax.tree.map(np.array, results)
    for result, rerun in zip(jax.tree.leaves(results), jax.tree.leaves(reruns), strict=True):
        result[rerun_indices] = rerun[: len(rerun_indices)]
    return results
