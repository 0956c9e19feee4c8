"""Retraining the head on many sets of classes (section 4.2.1), as one batched optimization."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import numpy as np
from numpy.typing import ArrayLike

from kshot_jax.blas import limit_blas_threads
from kshot_jax.data.episodes import group_indices_by_class
from kshot_jax.data.validation import as_features, encode_labels
from kshot_jax.errors import InputError
from kshot_jax.inference import Map
from kshot_jax.parallel import check_not_forked, count_workers, is_cpu_backend, map_chunks
from kshot_jax.priors.base import Prior, check_prior
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.softmax.batched import Tasks, solve_tasks
from kshot_jax.softmax.heads import Head
from kshot_jax.softmax.retraining.preconditioning import compute_principal_axes
from kshot_jax.softmax.retraining.solver import retrain_chunk
from kshot_jax.softmax.retraining.tiles import build_class_blocks, build_tiles

# A linear head needs a few dozen steps, but a hidden layer under 80 classes needs thousands.
_LINEAR_METHOD = Map(tolerance=5e-4, max_steps=2000)
_NONLINEAR_METHOD = Map(tolerance=5e-4, max_steps=20_000)
_CPU_WEIGHTS_PER_CHUNK = 400_000
_ACCELERATOR_WEIGHTS_PER_CHUNK = 25_600_000
_ACCELERATOR_TILES_PER_GROUP = 128


class RetrainingResult(NamedTuple):
    """The MAP head of each set, and the solver's statistics."""

    layers: tuple[np.ndarray, ...]  # each [sets, outputs, inputs + 1]
    converged: np.ndarray  # [sets]
    steps: np.ndarray  # [sets]


def draw_sets(rng: np.random.Generator, classes: np.ndarray, count: int, size: int) -> np.ndarray:
    """Draw `count` sets of `size` classes by splitting permutations, so that all classes occur about equally often."""
    sets_per_permutation = len(classes) // size
    permutation_count = math.ceil(count / sets_per_permutation)
    permutations = [rng.permutation(classes)[: sets_per_permutation * size] for _ in range(permutation_count)]
    return np.concatenate(permutations).reshape(-1, size)[:count]


def _retrain_as_tasks(
    x: np.ndarray, y: np.ndarray, sets: np.ndarray, prior: Gaussian, method: Map, description: str | None
) -> RetrainingResult:
    """Solve each set as a k-shot task in its examples' span, which is faster with fewer examples than features."""
    class_sizes = np.bincount(y)[sets]
    indices_by_class = group_indices_by_class(y, y.max() + 1)
    support = np.zeros((len(sets), class_sizes.sum(axis=1).max()), np.int32)
    labels = np.full_like(support, -1)
    for index, sizes in enumerate(class_sizes):
        support[index, : sizes.sum()] = np.concatenate([indices_by_class[label] for label in sets[index]])
        labels[index, : sizes.sum()] = np.repeat(np.arange(len(sizes)), sizes)
    tasks = Tasks(support, labels, None, sets.shape[1], x)
    (rows,), diagnostics = solve_tasks(tasks, [prior], method, description=description)
    return RetrainingResult((rows[:, 0],), diagnostics.converged, diagnostics.steps)


def retrain_heads(
    x: np.ndarray,
    y: np.ndarray,
    sets: np.ndarray,
    priors: Sequence[Prior],
    hidden: tuple[int, ...] = (),
    method: Map | None = None,
    seed: int = 0,
    description: str | None = None,
) -> RetrainingResult:
    """Fit the MAP head of each of `sets[m, l]` to its classes' rows of `x[n, d]`. `y[n]` holds class indices."""
    check_not_forked()
    chex.assert_shape(x, (len(y), None))
    set_count, set_size = sets.shape
    method = method or (_NONLINEAR_METHOD if hidden else _LINEAR_METHOD)
    if isinstance(priors[0], Gaussian) and not hidden and np.bincount(y)[sets].sum(axis=1).max() <= x.shape[1]:
        return _retrain_as_tasks(x, y, sets, priors[0], method, description)
    row_count = (*hidden, set_size)[0]
    blocks, block_classes = build_class_blocks(x, y)
    with limit_blas_threads():  # Idle BLAS threads would spin on the cores that the compiler needs next.
        spectrum = compute_principal_axes(priors[0], blocks)
    weights_per_chunk = _CPU_WEIGHTS_PER_CHUNK if is_cpu_backend() else _ACCELERATOR_WEIGHTS_PER_CHUNK
    max_chunk_size = weights_per_chunk // (row_count * blocks.shape[-1]) + 1
    worker_count = min(count_workers(), set_count)
    chunk_count = min(math.ceil(set_count / (max_chunk_size * worker_count)) * worker_count, set_count)
    set_indices = np.arange(chunk_count * math.ceil(set_count / chunk_count)).reshape(chunk_count, -1)
    chunks = np.pad(sets, ((0, set_indices.size - set_count), (0, 0)), constant_values=-1)[set_indices]
    group_size = 1 if is_cpu_backend() else _ACCELERATOR_TILES_PER_GROUP
    items = (build_tiles(chunks, block_classes, row_count, group_size), set_indices)
    shared = (tuple(priors), blocks, spectrum, np.uint32(int(seed) % 2**32))
    result: tuple = map_chunks(retrain_chunk, (Head(set_size, hidden), method), shared, items, 1, description)
    return RetrainingResult(*jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:set_count], result))


def retrain_sets(x: ArrayLike, y: ArrayLike, sets: ArrayLike, prior: Prior) -> np.ndarray:
    """Fit a softmax layer to each set of classes, by MAP on all examples of those classes.

    Parameters
    ----------
    x : array_like of shape [n, d]
        Features.
    y : array_like of shape [n]
        Labels. Classes may differ in size.
    sets : array_like of shape [m, l]
        Each set's `l >= 2` distinct labels, all of which occur in `y`.
    prior : Prior
        Density over rows of length `d + 1`, such as `isotropic_prior(variance)`.

    Returns
    -------
    numpy.ndarray of shape [m, l, d + 1]
        One row per class of each set, in the order of `sets`, with the bias last.

    Raises
    ------
    InputError
        If a shape is wrong, `x` is not finite, a set has a repeated or unknown label, or `prior` has another width.

    Warns
    -----
    RuntimeWarning
        If a fit did not converge.
    """
    features = as_features(x, "x")
    classes, class_indices = encode_labels(y, "y", features.shape[:1])
    try:
        set_labels = np.asarray(sets)
    except ValueError as error:
        raise InputError("sets must have the shape [m, l], got sets of different sizes.") from error
    if set_labels.ndim != 2 or not len(set_labels) or set_labels.shape[1] < 2:
        raise InputError(f"sets must have the shape [m, l] with m >= 1 and l >= 2, got {list(set_labels.shape)}.")
    unknown_labels = set_labels[~np.isin(set_labels, classes)]
    if len(unknown_labels):
        raise InputError(f"sets must contain only labels of y, got the class {unknown_labels[0]}.")
    set_classes = np.searchsorted(classes, set_labels)
    has_duplicate = (np.diff(np.sort(set_classes), axis=1) == 0).any(axis=1)
    if has_duplicate.any():
        index = has_duplicate.argmax()
        raise InputError(f"sets[{index}] must not contain a class twice, got {set_labels[index].tolist()}.")
    check_prior(prior, features.shape[1])
    result = retrain_heads(features, class_indices, set_classes, [prior], description="Retraining sets")
    if not result.converged.all():
        message = f"{np.sum(~result.converged)} of {len(set_classes)} sets did not converge."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result.layers[0]
