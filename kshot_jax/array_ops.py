"""Array operations that are written once for NumPy and JAX."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kshot_jax.cpu import count_usable_cores
from kshot_jax.parallel import sequential_vmap

type Array = np.ndarray | jax.Array
# Outside JAX a scalar is a Python float, which does not promote a float32 array.
type Scalar = float | Array

TINY = 1e-30
# Added to a sum of weights before dividing by it. A gradient divides by its square, which float32 must represent.
WEIGHT_EPSILON = 1e-12
# Added to a count of examples or of degrees of freedom that may be zero.
COUNT_EPSILON = 1e-3
# The logit of an impossible class. It is finite, so that gradients are too.
MASKED_LOGIT = -1e4
# Up to this many classes, a product with one-hot labels is the fastest sum by class.
_MAX_DENSE_CLASS_COUNT = 48
_MAX_DIRECT_INVERSE_SIZE = 48
_MAX_THREAD_COUNT = 8


def get_namespace(*trees: object) -> ModuleType:
    """Return `jax.numpy` if any leaf of `trees` is a JAX array or tracer, and otherwise `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def as_key(seed: Array | np.integer) -> Array:
    """Return the PRNG key of an integer `seed`; a key is returned unchanged."""
    is_integer = not seed.ndim and jnp.issubdtype(seed.dtype, jnp.integer)
    return jax.random.key(seed) if is_integer else jnp.asarray(seed)


def scalar_exp(x: Scalar) -> Scalar:
    """Return exp(x), saturating outside JAX instead of overflowing."""
    return jnp.exp(x) if isinstance(x, jax.Array) else math.exp(min(float(x), 700))


def scalar_log(x: Scalar) -> Scalar:
    """Return log(x)."""
    return jnp.log(x) if isinstance(x, jax.Array) else math.log(x)


def scalar_sigmoid(x: Scalar) -> Scalar:
    """Return 1 / (1 + exp(-x))."""
    return 1 / (1 + scalar_exp(-x))


def scalar_max(x: Scalar, lower_bound: float) -> Scalar:
    """Return max(x, lower_bound)."""
    return jnp.maximum(x, lower_bound) if isinstance(x, jax.Array) else max(float(x), lower_bound)


def squared_norms[A: Array](x: A) -> A:
    """Return the squared L2 norms over the last axis."""
    return x.__array_namespace__().vecdot(x, x) if isinstance(x, np.ndarray) else (x * x).sum(axis=-1)  # type: ignore


def l2_normalize[A: Array](x: A) -> A:
    """Scale each row to unit L2 norm; a zero row stays zero."""
    xp = x.__array_namespace__()
    squared = squared_norms(x)[..., None]
    return x / xp.sqrt(squared + (squared == 0))


def log_sum_exp[A: Array](x: A, axis: int = -1) -> A:
    """Return log(sum(exp(x))) over `axis`, which is kept. SciPy's argument checks take longer than a small fit."""
    xp = x.__array_namespace__()
    maximum = x.max(axis=axis, keepdims=True)
    return maximum + xp.log(xp.exp(x - maximum).sum(axis=axis, keepdims=True))


def log_softmax[A: Array](logits: A) -> A:
    """Return the log of the softmax over the last axis."""
    xp = logits.__array_namespace__()
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))


def softmax[A: Array](logits: A) -> A:
    """Return the softmax over the last axis."""
    weights = logits.__array_namespace__().exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def sigmoid[A: Array](x: A) -> A:
    """Return the elementwise logistic function."""
    return 0.5 + 0.5 * x.__array_namespace__().tanh(0.5 * x)


def sum_by_class[A: Array](values: A, y: Array, weights: Array, class_count: int) -> A:
    """Return `[class_count, k]`, the weighted sum of each class's rows of `values[n, k]`."""
    xp = values.__array_namespace__()
    if class_count <= _MAX_DENSE_CLASS_COUNT:
        return ((xp.arange(class_count)[:, None] == y) * weights) @ values
    if xp is not np:
        return xp.zeros((class_count, values.shape[1]), values.dtype).at[y].add(weights[:, None] * values)
    from scipy.sparse import csr_array

    return csr_array((weights, (y, np.arange(len(y)))), (class_count, len(y))) @ values


def count_by_class(y: Array, weights: Array, class_count: int) -> Array:
    """Return `[class_count]`, the sum of each class's `weights[n]`."""
    if isinstance(weights, np.ndarray) and isinstance(y, np.ndarray):
        return np.bincount(y, weights, class_count).astype(weights.dtype)
    return jax.ops.segment_sum(weights, y, class_count)


@jax.custom_jvp
def _invert_traced(matrix: jax.Array) -> jax.Array:
    return sequential_vmap(jnp.linalg.inv)(matrix)


_invert_traced.defjvps(lambda tangent, inverse, _: -inverse @ tangent @ inverse)


def invert_positive_definite(matrix: Array) -> Array:
    """Return the inverse of a symmetric positive definite `matrix`."""
    if isinstance(matrix, jax.Array):
        return _invert_traced(matrix)
    if len(matrix) <= _MAX_DIRECT_INVERSE_SIZE:
        return np.linalg.inv(matrix)
    # Block inversion by the Schur complement: `np.linalg.inv` exploits neither symmetry nor float32.
    half = len(matrix) // 2
    top_inverse = invert_positive_definite(matrix[:half, :half])
    gain = top_inverse @ matrix[:half, half:]
    schur_inverse = invert_positive_definite(matrix[half:, half:] - matrix[half:, :half] @ gain)
    cross = -gain @ schur_inverse
    result = np.empty_like(matrix)
    result[:half, :half] = top_inverse - cross @ gain.T
    result[:half, half:] = cross
    result[half:, :half] = cross.T
    result[half:, half:] = schur_inverse
    return result


def iterate[State](
    step: Callable[[State], State], state: State, step_count: int, is_done: Callable[[State], object] = lambda _: False
) -> State:
    """Apply `step` `step_count` times. NumPy stops at `is_done`; JAX never stops early, so the loop has a gradient."""
    if get_namespace(state) is jnp:
        return jax.lax.scan(lambda state, _: (step(state), None), state, length=step_count)[0]
    for _ in range(step_count):
        state = step(state)
        if is_done(state):
            break
    return state


def list_chunks(count: int, chunk_size: int) -> list[slice]:
    """Return the slices that split `count` rows into chunks of at most `chunk_size`."""
    return [slice(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size)]


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply a NumPy `function` to each of `items`, on one thread per core."""
    if len(items) <= 1:
        return list(map(function, items))
    from kshot_jax.blas import limit_blas_threads

    with limit_blas_threads(), ThreadPoolExecutor(min(count_usable_cores(), _MAX_THREAD_COUNT)) as executor:
        return list(executor.map(function, items))


def apply_in_chunks[Result](
    function: Callable[[Any], Result], rows: Array, chunk_size: int, threaded: bool = False
) -> Result:
    """Apply `function` to `chunk_size` rows at a time, and concatenate each array of its results.

    With `threaded`, NumPy chunks run on one thread per core.
    """
    if len(rows) <= chunk_size:
        return function(rows)
    if isinstance(rows, jax.Array):
        return jax.lax.map(lambda row: jax.tree.map(lambda a: a[0], function(row[None])), rows, batch_size=chunk_size)
    chunks = [rows[chunk] for chunk in list_chunks(len(rows), chunk_size)]
    results = map_in_threads(function, chunks) if threaded else map(function, chunks)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *results)
