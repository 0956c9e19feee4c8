"""Fits the default model to one task or to a batch of tasks, under any inference method."""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from kshot_jax.array_ops import Array, as_key
from kshot_jax.data.task_data import TaskData
from kshot_jax.discriminant.hyperparameters import Hyperparameters
from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.discriminant.posterior import DiscriminantPosterior, fit_mode
from kshot_jax.discriminant.stacking import StackingObjective
from kshot_jax.errors import InputError
from kshot_jax.inference import Map, Method, Nuts
from kshot_jax.inference.diagnostics import Diagnostics, compute_diagnostics
from kshot_jax.inference.target import InferenceResult, Target
from kshot_jax.parallel import check_not_forked, is_cpu_backend, map_chunks
from kshot_jax.softmax.batched import Tasks

_CHUNK_FLOAT_COUNT = 2**20
# On a CPU, NumPy finishes fewer tasks than this before JAX has compiled their program.
_MIN_COMPILED_TASK_COUNT = 3000


class DiscriminantModel(NamedTuple):
    """The default model. Its methods are those of `api.Model`."""

    hyperparameters: Hyperparameters
    prior: LearnedPrior | None

    def fit(self, data: TaskData, class_count: int, method: Method, seed: Array | np.integer) -> DiscriminantPosterior:
        """Fit one task. The class means are integrated out, so `method` infers only the sources' weights."""
        self._check_feature_count(data.x.shape[-1])
        fit = _fit_task if isinstance(data.x, np.ndarray) else _fit_traced_task
        return fit(self, data, class_count, method, seed)

    def predict_tasks(
        self,
        tasks: Tasks,
        method: Method,
        seed: int,
        description: str | None,
        class_vectors: np.ndarray | None,
        unlabelled: np.ndarray | None,
    ) -> tuple[np.ndarray, Diagnostics]:
        """Return the log-probabilities `[tasks, queries, ways]` and each task's diagnostics."""
        assert tasks.query is not None
        task_count, example_count = tasks.labels.shape
        features = tasks.support if tasks.table is None else tasks.table
        self._check_feature_count(features.shape[-1])
        vectors = None if class_vectors is None else class_vectors.astype(features.dtype)
        indices = np.arange(tasks.first, tasks.first + task_count, dtype=np.uint32)
        items = (indices, tasks.support, tasks.labels, tasks.query, vectors, unlabelled)
        static = (method, tasks.ways)
        shared = (self, tasks.table, np.uint32(seed % 2**32))
        if isinstance(method, Map) and task_count < _MIN_COMPILED_TASK_COUNT and is_cpu_backend():
            rows = (tuple(None if part is None else part[index] for part in items) for index in range(task_count))
            log_probs, runs = zip(*(_predict_task(static, shared, row) for row in rows), strict=True)
            stacked_runs = jax.tree.map(lambda *leaves: np.array(leaves), *runs)
            return np.array(log_probs, np.float32), compute_diagnostics(stacked_runs)
        row_count = example_count + tasks.query.shape[1] + (0 if unlabelled is None else unlabelled.shape[1])
        float_count = row_count * (features.shape[-1] + min(example_count, 256) + tasks.ways * method.total_draws)
        chunk_size = max(_CHUNK_FLOAT_COUNT // float_count, 1) * (1 if is_cpu_backend() else 64)
        return map_chunks(
            _predict_chunk, static, shared, items, chunk_size, description, lambda r: (r[0], compute_diagnostics(r[1]))
        )

    def _check_feature_count(self, feature_count: int) -> None:
        if self.prior is not None and self.prior.feature_count != feature_count:
            raise InputError(
                f"The prior was learned on {self.prior.feature_count} features, but the examples have {feature_count}."
            )


@functools.partial(jax.jit, static_argnums=0)
def _sample_weights(
    method: Method, seed: jax.Array, objective: StackingObjective, mode: jax.Array
) -> tuple[jax.Array, InferenceResult]:
    scale = jnp.asarray(objective.prior_precision) ** -0.5
    target = Target(
        lambda log_weights: jnp.asarray(objective.log_prob(log_weights)),
        lambda key: mode + scale * jax.random.normal(key, mode.shape) / 2,
        scale,
    )
    run = method.run(cast(jax.Array, as_key(seed)), target)
    monitored = run.positions if isinstance(method, Nuts) else jnp.zeros(0)
    return jnp.reshape(run.positions, (-1, len(mode))), run._replace(positions=monitored)


def _fit_task(
    model: DiscriminantModel, data: TaskData, class_count: int, method: Method, seed: Array | np.integer
) -> DiscriminantPosterior:
    posterior, objective = fit_mode(model.hyperparameters, model.prior, data, class_count)
    if isinstance(method, Map):
        return posterior
    check_not_forked()
    result = _sample_weights(method, seed, objective, posterior.log_weights[0])
    log_weights, run = jax.device_get(result) if isinstance(data.x, np.ndarray) else result
    return posterior._replace(log_weights=log_weights.astype(data.x.dtype), run=run)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _fit_traced_task(
    model: DiscriminantModel, data: TaskData, class_count: int, method: Method, seed: jax.Array
) -> DiscriminantPosterior:
    with jax.default_matmul_precision("highest"):
        return _fit_task(model, data, class_count, method, seed)


def _predict_task(static: tuple[Method, int], shared: tuple, item: tuple) -> tuple[Array, InferenceResult]:
    method, class_count = static
    model, table, seed = shared
    index, support, y, query, vectors, pool = item
    x, query, pool = (part if table is None or part is None else table[part] for part in (support, query, pool))
    data = TaskData(x[:, None], y, x.__array_namespace__().ones(len(x), x.dtype), vectors, pool)
    key = seed if isinstance(method, Map) else jax.random.fold_in(as_key(seed), index)
    posterior = _fit_task(model, data, class_count, method, key)
    return posterior.predict_log_probs(query), posterior.run


def _predict_chunk(static: tuple[Method, int], shared: tuple, items: tuple) -> tuple[Array, InferenceResult]:
    return jax.vmap(functools.partial(_predict_task, static, shared))(items)
