"""The neighbours' score, for multimodal classes: how much nearer a query is to some example than to the average one."""

from typing import NamedTuple

import numpy as np

from kshot_jax.array_ops import Array, Scalar, squared_norms, sum_by_class
from kshot_jax.discriminant.hyperparameters import Hyperparameters
from kshot_jax.discriminant.support import Support

# Added to every relative distance, so that float32 represents the kernel's negative powers.
_DISTANCE_OFFSET = 0.02
# The distance, in standard coordinates, that stands for no neighbour at all.
MAX_DISTANCE = 100.0


class NeighborIndex(NamedTuple):
    """The examples, augmented so that one matrix product gives their distances from queries."""

    rows: Array  # [n, d + 2]: z, |z|^2 / 2 and 1
    class_sums: Array  # [classes, d + 2]: their weighted sums
    exponent: Scalar  # of the soft minimum; an integer


class Distances(NamedTuple):
    """Half squared distances D between examples and queries, held as `D * scale + offset`."""

    relative: Array  # [n, queries]
    queries: Array  # [queries, d + 2]: their product with a row of the index is `relative`
    scale: Array  # [queries]: the inverse of the expected D

    def to_relative(self, distance: Scalar) -> Array:
        """Convert `distance` to each query's relative units."""
        return distance * self.scale + _DISTANCE_OFFSET

    def find_nearest(self, min_distance: Scalar | None = None) -> Array:
        """Return each query's D from its nearest example, among those beyond `min_distance`."""
        xp = self.relative.__array_namespace__()
        relative = self.relative
        if min_distance is not None:
            relative = xp.where(relative > self.to_relative(min_distance), relative, self.to_relative(MAX_DISTANCE))
        return xp.minimum(xp.maximum(relative.min(axis=0) - _DISTANCE_OFFSET, 0) / self.scale, MAX_DISTANCE)


def build_neighbor_index(hyperparameters: Hyperparameters, support: Support) -> NeighborIndex:
    """Index the examples. One of weight zero is moved out of range."""
    xp = support.z.__array_namespace__()
    half_norms = (squared_norms(support.z) / 2 + MAX_DISTANCE * (support.weights == 0).astype(support.z.dtype))[:, None]
    rows = xp.concatenate([support.z, half_norms, xp.ones_like(half_norms)], axis=1)
    class_sums = sum_by_class(rows, support.y, support.weights, len(support.counts))
    return NeighborIndex(rows, class_sums, hyperparameters.kernel_exponent())


def compute_distances(index: NeighborIndex, z: Array) -> Distances:
    """Return the distances of the standardised queries `z[queries, d]` from the examples."""
    xp = z.__array_namespace__()
    half_norms = squared_norms(z)[:, None] / 2
    scale = 1 / (0.5 + half_norms)
    queries = xp.concatenate([z * -scale, scale, half_norms * scale + _DISTANCE_OFFSET], axis=1)
    return Distances(index.rows @ queries.T, queries, scale[:, 0])


def _compute_kernel(distances: Array, exponent: Scalar) -> Array:
    """Return `distances ** -exponent`. In NumPy, repeated squaring in place is several times as fast as exp and log."""
    if not isinstance(distances, np.ndarray):
        xp = distances.__array_namespace__()
        return xp.exp(-exponent * xp.log(distances))
    kernel = 1 / distances
    for bit in f"{round(float(exponent)):b}"[1:]:
        np.square(kernel, out=kernel)
        if bit == "1":
            kernel /= distances
    return kernel


def compute_neighbor_scores(
    hyperparameters: Hyperparameters,
    support: Support,
    index: NeighborIndex,
    distances: Distances,
    counts: Array,
    labels: Array | None,
) -> Array:
    """Return `[queries, classes]`: the log ratio of the mean distance from a class's examples to its soft minimum.

    With `labels`, the queries are examples, and they and their duplicates are left out.
    """
    xp = distances.relative.__array_namespace__()
    kernel = _compute_kernel(distances.relative, index.exponent)
    if labels is not None:
        is_distinct = distances.relative > distances.to_relative(support.duplicate_radius)
        kernel = kernel * ((support.y[:, None] != labels) | is_distinct)
    kernel_sums = sum_by_class(kernel, support.y, support.weights, len(support.counts)).T + 1e-20
    totals = xp.maximum(counts, 1e-6)
    class_totals = xp.maximum(
        (index.class_sums @ distances.queries.T).T - _DISTANCE_OFFSET * index.class_sums[:, -1], 0
    )
    scores = xp.log(kernel_sums / totals) / index.exponent + xp.log(class_totals / totals + _DISTANCE_OFFSET)
    # The nearest of many examples is nearer by chance.
    penalty = hyperparameters.neighbor_count_penalty() * xp.log(xp.maximum(counts, 1))
    return (counts > 1e-3) * (kernel_sums > 1e-19) * (scores - penalty)
