"""Phase 1: trains a CNN on the base classes. An interrupted run resumes from its checkpoint to the same result."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.experimental import multihost_utils

from kshot_jax.backbones.cnn import Architecture, Cnn, Params, fold_batch_norm
from kshot_jax.backbones.network import Network
from kshot_jax.backbones.recipes import Recipe, augment_images, make_optimizer
from kshot_jax.data.dataset import Dataset
from kshot_jax.errors import InputError
from kshot_jax.io.archive import load_arrays, save_arrays
from kshot_jax.parallel import create_sharding, is_cpu_backend, pad_rows, to_devices
from kshot_jax.priors.gaussian import isotropic_prior
from kshot_jax.progress import create_progress_bar

CHECKPOINT_SECONDS = 30.0
# A CPU accumulates the gradient over micro-batches that fit in its caches, each with its own batch statistics.
_MICRO_BATCH_SIZE = 16
_MICRO_BATCH_IMAGE_SIZE = 32  # Images of half this side take four times as many to a micro-batch.
# Reading the loss waits for the device, so an accelerator's loss is read only once in this many steps.
_ACCELERATOR_LOG_INTERVAL = 100


class TrainState(NamedTuple):
    step: Array
    params: Params
    batch_stats: Params
    optimizer_state: optax.OptState


class _Task(NamedTuple):
    """The static arguments of the compiled functions."""

    module: Cnn
    recipe: Recipe
    step_count: int
    example_count: int


class _BatchResult(NamedTuple):
    gradient: Params  # Of the negative log joint per example.
    batch_stats: Params
    nll: Array


type _StepFunction = Callable[[TrainState, np.ndarray], tuple[TrainState, Array]]


def _compute_gradient(task: _Task, state: TrainState, key: Array, x: Array, y: Array) -> _BatchResult:
    """Augment a batch and differentiate its loss."""
    augmentation_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
    if x.ndim == 4:
        x = augment_images(augmentation_key, x, task.recipe)

    def compute_loss(params: Params) -> tuple[Array, tuple[Params, Array]]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        rngs = {"dropout": dropout_key}
        (_, logits), updated = task.module.apply(variables, x, True, rngs=rngs, mutable=["batch_stats"])
        nll = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        log_prior = isotropic_prior(task.recipe.head_variance).log_prob(params["head"]["layers"][0]).sum()
        return nll - log_prior / task.example_count, (updated["batch_stats"], nll)

    gradient, auxiliary = jax.grad(compute_loss, has_aux=True)(state.params)
    return _BatchResult(gradient, *auxiliary)


def _apply_gradient(task: _Task, state: TrainState, result: _BatchResult) -> TrainState:
    optimizer = make_optimizer(task.recipe, task.step_count)
    updates, optimizer_state = optimizer.update(result.gradient, state.optimizer_state, state.params)
    return TrainState(state.step + 1, optax.apply_updates(state.params, updates), result.batch_stats, optimizer_state)


@functools.partial(jax.jit, static_argnames="task", donate_argnames="state")
def _run_full_batch_step(
    task: _Task, state: TrainState, key: Array, examples: tuple[Array, Array], indices: Array
) -> tuple[TrainState, Array]:
    """Gather, augment and fit one batch on the devices, with statistics over the whole batch."""
    batch = jax.lax.with_sharding_constraint([array[indices] for array in examples], create_sharding(True))
    result = _compute_gradient(task, state, key, *batch)
    return jax.lax.with_sharding_constraint((_apply_gradient(task, state, result), result.nll), create_sharding(False))


def _make_full_batch_step(task: _Task, data: Dataset, key: Array) -> _StepFunction:
    examples = to_devices((data.x, data.y.astype(np.int32)), create_sharding(False))
    return lambda state, indices: _run_full_batch_step(task, state, key, examples, indices)


@functools.partial(jax.jit, static_argnames="task", donate_argnames="totals")
def _accumulate_gradient(
    task: _Task, state: TrainState, key: Array, totals: _BatchResult, micro_batches: tuple[Array, ...]
) -> _BatchResult:
    """Add one weighted micro-batch per device to `totals`, whose leading axis is over devices."""

    def accumulate(state: TrainState, key: Array, totals: _BatchResult, shard: tuple[Array, ...]) -> _BatchResult:
        x, y, index, weight = (array[0] for array in shard)
        result = _compute_gradient(task, state, jax.random.fold_in(key, index), x, y)
        return jax.tree.map(lambda total, value: total + weight * value, totals, result)

    sharded = create_sharding(True)
    in_specs = (jax.P(), jax.P(), sharded.spec, sharded.spec)
    mapped = jax.shard_map(accumulate, mesh=sharded.mesh, in_specs=in_specs, out_specs=sharded.spec, check_vma=False)
    return mapped(state, key, totals, micro_batches)


@functools.partial(jax.jit, static_argnames="task")
def _apply_totals(task: _Task, state: TrainState, totals: _BatchResult) -> tuple[TrainState, Array]:
    result = jax.tree.map(lambda leaf: leaf.sum(axis=0), totals)
    return jax.lax.with_sharding_constraint((_apply_gradient(task, state, result), result.nll), create_sharding(False))


def _make_micro_batch_step(task: _Task, data: Dataset, key: Array) -> _StepFunction:
    """Build the CPU's step, whose result does not depend on the number of devices."""
    multiple = max(_MICRO_BATCH_IMAGE_SIZE // data.x.shape[1], 1) ** 2
    count = task.recipe.batch_size // math.gcd(task.recipe.batch_size, multiple * _MICRO_BATCH_SIZE)
    device_count = jax.device_count()
    positions = np.arange(count + -count % device_count)
    weights = np.where(positions < count, 1 / count, 0).astype(np.float32)
    sharded = create_sharding(True)

    def run_step(state: TrainState, indices: np.ndarray) -> tuple[TrainState, Array]:
        indices = pad_rows(indices.reshape(count, -1), len(positions))
        arrays = (data.x[indices], data.y[indices], positions, weights)
        template = _BatchResult(state.params, state.batch_stats, jnp.zeros(()))
        totals = to_devices(jax.tree.map(lambda leaf: np.zeros((device_count, *leaf.shape), "f4"), template), sharded)
        # The loop is in Python because XLA's convolution gradients are much slower inside `lax.scan` on a CPU.
        for start in range(0, len(positions), device_count):
            micro_batches = to_devices(tuple(array[start : start + device_count] for array in arrays), sharded)
            totals = _accumulate_gradient(task, state, key, totals, micro_batches)
        return _apply_totals(task, state, totals)

    return run_step


@functools.partial(jax.jit, static_argnames="task")
def _initialize_state(task: _Task, key: Array, x: Array) -> TrainState:
    variables = task.module.init(key, x)
    optimizer_state = make_optimizer(task.recipe, task.step_count).init(variables["params"])
    return TrainState(jnp.zeros((), int), variables["params"], variables.get("batch_stats", {}), optimizer_state)


@functools.lru_cache(maxsize=1)
def _draw_permutation(seed: int, epoch: int, example_count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(example_count).astype(np.int32)


def _get_batch_indices(seed: int, step: int, example_count: int, batch_size: int) -> np.ndarray:
    """Return a step's examples. They depend only on the arguments, so a resumed run sees the same batches."""
    epoch, position = divmod(step, max(example_count // batch_size, 1))
    positions = np.arange(position * batch_size, (position + 1) * batch_size)
    return _draw_permutation(seed, epoch, example_count).take(positions, mode="wrap")


def train_network(
    data: Dataset, architecture: Architecture, recipe: Recipe, seed: int, checkpoint_path: Path | None = None
) -> Network:
    """Train a network on every image of `data`, or only its dense layers if `data` holds trunk outputs.

    An accelerator holds the whole data set, and computes in bfloat16. `checkpoint_path` must be unique to the other
    arguments.
    """
    on_cpu = is_cpu_backend()
    dtype = jnp.float32 if on_cpu else jnp.bfloat16
    module = Cnn(architecture, len(data.class_names), recipe.batch_norm, recipe.dropout_rate, dtype)
    task = _Task(module, recipe, math.ceil(recipe.epochs * len(data.y) / recipe.batch_size), len(data.y))
    seed %= 2**32
    initial_key, training_key = jax.random.split(jax.random.key(seed))
    # Trunk outputs are small enough for a CPU to take a whole batch.
    make_step = _make_micro_batch_step if on_cpu and not data.is_features else _make_full_batch_step
    run_step = make_step(task, data, training_key)

    state = _initialize_state(task, initial_key, data.x[:1])
    if checkpoint_path:
        with contextlib.suppress(InputError):  # Training restarts if the checkpoint is missing or corrupt.
            state = jax.tree.unflatten(jax.tree.structure(state), list(load_arrays(checkpoint_path)[0].values()))
    first_step = int(state.step)
    if jax.process_count() > 1:
        multihost_utils.assert_equal(first_step, "The processes read different checkpoints; share KSHOT_CACHE_DIR.")
    state = to_devices(state, create_sharding(False))

    checkpoint_time = time.monotonic()
    with create_progress_bar("Training the network", task.step_count, "step", first_step) as bar:
        for step in range(first_step, task.step_count):
            state, nll = run_step(state, _get_batch_indices(seed, step, len(data.y), recipe.batch_size))
            if on_cpu or (task.step_count - 1 - step) % _ACCELERATOR_LOG_INTERVAL == 0:
                if not math.isfinite(nll):
                    raise InputError(f"Training diverged; lower network.learning_rate from {recipe.learning_rate:g}.")
                bar.set_postfix(loss=f"{nll:.2f}", refresh=False)
            bar.update()
            if checkpoint_path and jax.process_index() == 0 and time.monotonic() - checkpoint_time > CHECKPOINT_SECONDS:
                save_arrays(checkpoint_path, {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(state))})
                checkpoint_time = time.monotonic()
    params = fold_batch_norm(*jax.device_get((state.params, state.batch_stats)))
    return Network(architecture, params, data.class_names, data.x.shape[1])
