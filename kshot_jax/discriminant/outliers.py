"""Removes the influence of gross outliers, such as a row of missing-value codes, before anything is estimated."""

import numpy as np

from kshot_jax.array_ops import WEIGHT_EPSILON, Array, Scalar, count_by_class, squared_norms, sum_by_class

# The centre and the radius are estimated from this fraction of the weight, so a quarter may be outliers.
_CORE_FRACTION = 0.74
# A class is remote if at least this fraction of its weight is beyond the limit.
_REMOTE_FRACTION = 0.9
# A squared residual below this fraction of the squared distance is rounding error.
_ROUNDING_TOLERANCE = 1e-10


def _compute_core_quantile(values: Array, weights: Array) -> Array:
    order = values.argsort()
    totals = weights[order].cumsum()
    return values[order[(totals < _CORE_FRACTION * totals[-1]).sum()]]


def suppress_outliers(radius: Scalar, x: Array, y: Array, weights: Array, class_count: int) -> tuple[Array, Array]:
    """Return `x[n, d]` and `weights[n]`, with rows beyond `radius` times the core's radius clipped and down-weighted.

    The core is the rows nearest to a trimmed mean, with classes weighted equally. A class that lies wholly beyond the
    limit keeps its weight; it is also not clipped if it has distinct examples, since they corroborate each other.
    """
    xp = x.__array_namespace__()
    bound = float(xp.finfo(x.dtype).max) ** 0.4  # Sums of squares must not overflow.
    if xp is not np or max(x.max(), -x.min()) > bound:
        x = x.clip(-bound, bound)
    counts = count_by_class(y, weights, class_count) + WEIGHT_EPSILON
    balanced = weights / counts[y]
    distances = squared_norms(x - balanced @ x / (balanced.sum() + WEIGHT_EPSILON))
    core = balanced * (distances <= _compute_core_quantile(distances, balanced))
    centre = core @ x / (core.sum() + WEIGHT_EPSILON)
    offsets = x - centre
    distances = squared_norms(offsets)
    limit = radius**2 * _compute_core_quantile(distances, balanced)
    if xp is np and (distances.max() <= limit or not limit):
        return x, weights
    # If the core is a single point, it gives no scale and no row is an outlier.
    limit = xp.where(limit > 0, limit, distances.max() + 1)
    outlyingness = xp.minimum(xp.maximum(distances - limit, 0), limit) / limit
    is_remote = (count_by_class(y, balanced * outlyingness, class_count) > _REMOTE_FRACTION)[y]
    residuals = squared_norms(offsets - sum_by_class(offsets, y, balanced, class_count)[y])
    has_distinct_rows = count_by_class(y, balanced * (residuals > _ROUNDING_TOLERANCE * distances), class_count)[y] > 0
    is_clipped = (distances > limit) & ~(is_remote & has_distinct_rows)
    clipped = centre + offsets * (xp.sqrt(limit) / xp.sqrt(xp.maximum(distances, limit)))[:, None]
    return xp.where(is_clipped[:, None], clipped, x), weights * xp.where(is_remote, 1, 1 - outlyingness)
