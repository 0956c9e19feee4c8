"""The means' score: Gaussian classes with a shared covariance, with the means and the noise scale integrated out."""

from typing import NamedTuple

from kshot_jax.array_ops import COUNT_EPSILON, Array, Scalar, invert_positive_definite, squared_norms
from kshot_jax.discriminant.hyperparameters import Hyperparameters
from kshot_jax.discriminant.support import Support
from kshot_jax.discriminant.task_statistics import TaskStatistics


class Precision(NamedTuple):
    """The inverse of `I + rows.T @ rows`, the covariance's posterior mean under an inverse-Wishart prior."""

    matrix: Array  # that inverse; with `rows`, the inverse of the smaller `I + rows @ rows.T` (Woodbury)
    rows: Array | None = None

    def __call__(self, z: Array) -> Array:
        """Multiply `z[n, d]` by the precision."""
        return z @ self.matrix if self.rows is None else z - (z @ self.rows.T) @ self.matrix @ self.rows

    def compute_squared_norms(self, z: Array) -> Array:
        """Return the squared Mahalanobis norms of `z[n, d]`."""
        xp = z.__array_namespace__()
        if self.rows is None:
            return xp.vecdot(z, z @ self.matrix)
        projected = z @ self.rows.T
        return squared_norms(z) - xp.vecdot(projected, projected @ self.matrix)


def _fit_precision(rows: Array) -> Precision:
    xp = rows.__array_namespace__()
    identity = xp.eye(min(rows.shape), dtype=rows.dtype)
    if rows.shape[0] >= rows.shape[1]:
        return Precision(invert_positive_definite(rows.T @ rows + identity))
    return Precision(invert_positive_definite(rows @ rows.T + identity), rows)


class StudentPredictive(NamedTuple):
    """The Student-t density of a new example of a class, given the mean of its other examples."""

    between_fraction: Scalar  # r
    typical_norm: Scalar  # the squared Mahalanobis norm of a typical true class mean
    mean_norm_exponent: Scalar  # 0 uses only a mean's direction, and 1 its whole norm
    query_norm_exponent: Scalar
    norm_penalty: Scalar  # kappa
    degrees_of_freedom: Scalar  # nu

    def compute_reliability(self, counts: Array) -> Array:
        """Return rho, the fraction of the variance of a mean of `counts` examples that is due to its class."""
        return counts * self.between_fraction / (counts * self.between_fraction + 1 - self.between_fraction)

    def compute_scores(self, query_norms: Array, products: Array, mean_norms: Array, counts: Array) -> Array:
        """Return the log density ratio to a class without examples, from squared norms and inner products."""
        xp = products.__array_namespace__()
        reliability = self.compute_reliability(counts) + 1e-9
        query_norms = xp.maximum(query_norms, 1e-6 * self.typical_norm)
        mean_norms = xp.maximum(mean_norms, 1e-6 * self.typical_norm)
        mean_factor = (mean_norms * reliability / self.typical_norm) ** (self.mean_norm_exponent / 2)
        a = xp.sqrt(reliability * self.between_fraction) * mean_factor
        q = (query_norms * self.between_fraction / self.typical_norm) ** (self.query_norm_exponent / 2)
        cosines = xp.minimum(xp.maximum(products * (1 / xp.sqrt(query_norms)) * (1 / xp.sqrt(mean_norms)), -1), 1)
        change = (self.norm_penalty * a - 2 * q * cosines) * a / (self.degrees_of_freedom + q**2)
        return -(1 + self.degrees_of_freedom) / 2 * xp.log(1 + change)  # NumPy's `log1p` is three times as slow.


class ClassMeans(NamedTuple):
    """The fitted means and covariance."""

    precision: Precision
    ridge: Scalar
    predictive: StudentPredictive
    weighted_means: Array  # [classes, d]: the means times the precision
    mean_norms: Array  # [classes]: their squared Mahalanobis norms
    counts: Array  # [classes]: the effective number of examples behind each

    def compute_scores(self, z: Array) -> Array:
        """Return the scores `[queries, classes]` of standardised queries."""
        query_norms = self.precision.compute_squared_norms(z)[:, None]
        products = (self.weighted_means @ z.T).T  # In column-major order, reductions over the classes are vectorized.
        return self.predictive.compute_scores(query_norms, products, self.mean_norms, self.counts)


def fit_means(
    hyperparameters: Hyperparameters,
    statistics: TaskStatistics,
    support: Support,
    view_residuals: Array | None,
    pool_rows: Array | None,
) -> ClassMeans:
    """Fit the means. The standardised `view_residuals[n, views - 1, d]` and `pool_rows[m, d]` add to the scatter."""
    xp = support.z.__array_namespace__()
    predictive = StudentPredictive(
        between_fraction=hyperparameters.between_fraction(statistics),
        typical_norm=1.0,
        mean_norm_exponent=hyperparameters.mean_norm_exponent(statistics),
        query_norm_exponent=hyperparameters.query_norm_exponent(statistics),
        norm_penalty=1 + hyperparameters.mean_norm_penalty(statistics),
        degrees_of_freedom=hyperparameters.degrees_of_freedom(statistics),
    )
    ridge = hyperparameters.ridge(statistics)
    row_scales = xp.sqrt(support.weights / ridge + 1e-20)[:, None]
    rows = row_scales * (support.z - support.means[support.y])
    if view_residuals is not None:
        view_rows = hyperparameters.view_scatter_scale() * row_scales[..., None] * view_residuals
        rows = xp.concatenate([rows, view_rows.reshape(-1, rows.shape[1])])
    precision = _fit_precision(rows if pool_rows is None else xp.concatenate([rows, pool_rows]))
    weighted_means = precision(support.means)
    mean_norms = xp.vecdot(weighted_means, support.means)
    total = predictive.compute_reliability(support.counts) @ mean_norms + COUNT_EPSILON * predictive.between_fraction
    predictive = predictive._replace(typical_norm=total / (xp.minimum(support.counts, 1).sum() + COUNT_EPSILON))
    return ClassMeans(precision, ridge, predictive, weighted_means, mean_norms, support.counts)


def compute_loo_mean_scores(means: ClassMeans, support: Support, rows: Array, one_hot: Array, counts: Array) -> Array:
    """Return the leave-one-out scores `[rows, classes]`. `counts[rows, classes]` exclude each row and its duplicates.

    Removing an example moves its class's mean, the centre and the scatter, all along that example's residual.
    """
    xp = support.z.__array_namespace__()
    group_weights = support.group_weights[rows, None]
    peer_counts = (counts * one_hot).sum(axis=1, keepdims=True)
    leverage = (peer_counts > 0.5) * group_weights / xp.maximum(peer_counts, 0.5)
    own_means = support.means[support.y[rows]]
    residuals = support.z[rows] - own_means
    # Mahalanobis inner products, before and after the Sherman-Morrison downdate of the scatter by the residual.
    residual_mean = residuals @ means.weighted_means.T
    residual_norms = means.precision.compute_squared_norms(residuals)[:, None]
    downdate = (peer_counts > 0.5) * group_weights * (1 + leverage) / means.ridge
    gain = 1 / xp.maximum(1 - downdate * residual_norms, 1e-4)
    residual_own = gain * (residual_mean * one_hot).sum(axis=1, keepdims=True)
    own_mean_products = own_means @ means.weighted_means.T + downdate * residual_own * residual_mean
    mean_norms = means.mean_norms + downdate * gain * residual_mean**2
    residual_mean = gain * residual_mean
    residual_norms = gain * residual_norms
    # The example is its class's mean plus `step` residuals, and each mean has moved by `shift` residuals.
    step = 1 + leverage / support.centre_count
    shift = step - 1 - one_hot * leverage
    query_norms = (mean_norms * one_hot).sum(axis=1, keepdims=True) + step * (2 * residual_own + step * residual_norms)
    products = own_mean_products + shift * residual_own + step * (residual_mean + shift * residual_norms)
    mean_norms = mean_norms + shift * (2 * residual_mean + shift * residual_norms)
    return means.predictive.compute_scores(query_norms, products, mean_norms, counts)
