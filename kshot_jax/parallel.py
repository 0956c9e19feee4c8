"""Chunked execution of a batched function over the available devices or CPU cores."""

import functools
import math
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.custom_batching
import numpy as np
from chex import ArrayTree
from jax.extend.backend import get_backend
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kshot_jax.cpu import count_usable_cores
from kshot_jax.progress import create_progress_bar

_BATCH_AXIS = "batch"
_OPTIMIZATION_LEVEL = "xla_backend_optimization_level"
# Tracing holds the GIL. If threads take turns, each starts to compile earlier, and compilation releases the GIL.
_tracing_lock = threading.RLock()
_is_forked_from_jax = False


def _record_fork() -> None:
    global _is_forked_from_jax
    # Calling `get_backend` would initialize JAX; its cache shows whether the parent process already did.
    _is_forked_from_jax = get_backend.cache_info().misses > 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def check_not_forked() -> None:
    """Raise RuntimeError in a forked child, where JAX's thread pools have no threads and would deadlock."""
    if _is_forked_from_jax:
        raise RuntimeError(
            "This process was forked after JAX was initialized, so JAX would deadlock. Start workers with 'spawn', as "
            "in ProcessPoolExecutor(mp_context=multiprocessing.get_context('spawn'))."
        )


def is_cpu_backend() -> bool:
    """Return True if JAX's default backend is the CPU."""
    return jax.default_backend() == "cpu"


def count_workers() -> int:
    """Count the chunks that `map_chunks` runs concurrently."""
    return count_usable_cores() if jax.device_count() == 1 and is_cpu_backend() else jax.device_count()


def all_processes_agree(flag: bool) -> bool:
    """Return True if `flag` is True in every process. Processes that branch differently deadlock in a collective."""
    if jax.process_count() == 1:
        return flag
    from jax.experimental import multihost_utils

    return bool(multihost_utils.process_allgather(np.array(flag)).all())


def create_sharding(split: bool) -> NamedSharding:
    """Create a sharding that partitions the leading axis over all devices if `split`, and replicates otherwise."""
    mesh = Mesh(np.array(jax.devices()), (_BATCH_AXIS,))
    return NamedSharding(mesh, PartitionSpec(_BATCH_AXIS) if split else PartitionSpec())


def to_devices[Tree](tree: Tree, sharding: NamedSharding) -> Tree:
    """Transfer a pytree that every process holds; each process supplies the shards of its own devices."""

    def transfer_leaf(leaf: np.ndarray) -> jax.Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    return jax.device_put(tree, sharding) if jax.process_count() == 1 else jax.tree.map(transfer_leaf, tree)


def sequential_vmap[Result](factorize: Callable[..., Result]) -> Callable[..., Result]:
    """Make `vmap` loop over a matrix factorization on the CPU backend.

    jaxlib submits a batched LAPACK call to its thread pool and blocks. If every pool thread runs a chunk that does the
    same, no thread is left for the submitted work, and the process deadlocks.
    """
    if not is_cpu_backend():
        return factorize
    looped = jax.custom_jvp(jax.custom_batching.sequential_vmap(factorize))
    # `jax.custom_batching` has no reverse mode, so derivatives use the unwrapped function.
    looped.defjvp(lambda primals, tangents: jax.jvp(factorize, primals, tangents))
    return looped


def round_to_bucket(size: int, smallest: int = 8) -> int:
    """Round `size` up to 2^k or 3 * 2^k, so that nearby sizes share one compiled program."""
    size = max(size, smallest)
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= size else power


def pad_rows(array: np.ndarray, size: int) -> np.ndarray:
    """Pad `array` to `size` rows by repeating its last row, which unlike zeros is a valid input."""
    missing_count = size - len(array)
    return np.concatenate([array, np.repeat(array[-1:], missing_count, axis=0)]) if missing_count else array


@functools.cache
def _jit_chunk_function(function: Callable, settings: Hashable, device_count: int, is_fast_compile: bool) -> Callable:
    def run(shared: ArrayTree, items: ArrayTree) -> ArrayTree:
        with _tracing_lock, jax.default_matmul_precision("highest"):
            return function(settings, shared, items)

    is_level_set = _OPTIMIZATION_LEVEL in os.environ.get("XLA_FLAGS", "")
    options = {_OPTIMIZATION_LEVEL: 1} if is_fast_compile and not is_level_set else None
    if device_count == 1:
        return jax.jit(run, compiler_options=options)
    partitioned = create_sharding(split=True)
    replicated = create_sharding(split=False)
    # With shard_map, each device leaves its loops as soon as its own items have converged.
    sharded_run = jax.shard_map(
        run,
        mesh=partitioned.mesh,
        in_specs=(replicated.spec, partitioned.spec),
        out_specs=partitioned.spec,
        check_vma=False,
    )
    return jax.jit(
        sharded_run, out_shardings=replicated if jax.process_count() > 1 else partitioned, compiler_options=options
    )


def map_chunks[Settings: Hashable, Shared, Result](
    function: Callable[[Settings, Shared, Any], object],
    settings: Settings,
    shared: Shared,
    items: object,
    chunk_size: int,
    description: str | None = None,
    postprocess: Callable[..., Result] = lambda result: result,
    is_fast_compile: bool = False,
) -> Result:
    """Apply `function(settings, shared, chunk)` along the leading axis of `items`, and return NumPy arrays.

    `function` is compiled once per value of `settings` and receives at most `chunk_size` items. Chunks are distributed
    over the devices, or over threads if there is one CPU device. `postprocess` reduces each chunk's result on the host.
    `is_fast_compile` lowers the CPU backend's optimization level, which suits a program of many small kernels.
    """
    check_not_forked()
    items = jax.tree.map(np.asarray, items)
    item_count = len(jax.tree.leaves(items)[0])
    device_count = jax.device_count() if item_count > 1 else 1
    worker_count = count_workers() if item_count > 1 else 1
    round_count = math.ceil(item_count / (max(chunk_size, 1) * worker_count))
    batch_size = math.ceil(item_count / (round_count * worker_count)) * device_count
    jitted = _jit_chunk_function(function, settings, device_count, is_fast_compile and is_cpu_backend())
    if device_count > 1:
        shared = to_devices(shared, create_sharding(split=False))
    elif item_count > batch_size:
        shared = jax.device_put(shared)

    def run_batch(start: int) -> Result:
        batch = jax.tree.map(lambda leaf: pad_rows(leaf[start : start + batch_size], batch_size), items)
        result = jitted(shared, to_devices(batch, create_sharding(split=True)) if device_count > 1 else batch)
        return postprocess(jax.tree.map(lambda leaf: np.asarray(leaf)[: item_count - start], result))

    if item_count <= batch_size:
        return run_batch(0)
    # A second batch in flight keeps the devices busy during host work, but processes must launch in the same order.
    batches_in_flight = 2 if jax.process_count() == 1 else 1
    pool = ThreadPoolExecutor(worker_count if device_count == 1 else batches_in_flight)
    starts = range(0, item_count, batch_size)
    try:
        with create_progress_bar(description, item_count, "item") as progress_bar:
            for start, result in zip(starts, pool.map(run_batch, starts), strict=True):
                if start == 0:
                    outputs = jax.tree.map(lambda leaf: np.empty((item_count, *leaf.shape[1:]), leaf.dtype), result)
                for output, leaf in zip(jax.tree.leaves(outputs), jax.tree.leaves(result), strict=True):
                    output[start : start + batch_size] = leaf
                progress_bar.update(min(batch_size, item_count - start))
    finally:
        pool.shutdown(cancel_futures=True)
    return outputs
