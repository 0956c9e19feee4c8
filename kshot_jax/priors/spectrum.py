"""The eigendecomposition of a scatter matrix, from which a Gaussian density follows at every ridge."""

from typing import NamedTuple

import numpy as np


class Spectrum(NamedTuple):
    """The matrix `basis.T @ diag(values) @ basis`, or `diag(values)` if `basis` is None."""

    values: np.ndarray  # [r]
    basis: np.ndarray | None = None  # [r, d], with orthonormal rows

    def root(self, ridge: float) -> np.ndarray:
        """Return the Cholesky factor `[d, d]` of the matrix plus `ridge * I`, or its diagonal `[d]` without a basis."""
        if self.basis is None:
            return np.sqrt(self.values + ridge)
        basis = self.basis.astype(np.float64)
        return np.linalg.cholesky((basis.T * self.values) @ basis + ridge * np.eye(basis.shape[1]))

    def compute_distances(self, centered: np.ndarray, ridges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute squared Mahalanobis distances `[n, ridges]` of `centered[n, d]`, and log-determinants `[ridges]`."""
        squares = (centered if self.basis is None else centered @ self.basis.T) ** 2
        variances = self.values[:, None] + ridges
        squared_distances = squares @ (1 / variances).astype(squares.dtype)
        log_dets = np.log(variances).sum(axis=0)
        nullity = centered.shape[1] - len(self.values)
        if nullity:
            null_squares = np.vecdot(centered, centered) - squares.sum(axis=1)
            return squared_distances + null_squares[:, None] / ridges, log_dets + nullity * np.log(ridges)
        return squared_distances, log_dets

    def compute_gaussian_log_prob(self, centered: np.ndarray, ridges: np.ndarray) -> np.ndarray:
        """Compute the log-density `[n, ridges]` of `centered[n, d]` under N(0, matrix + ridge * I)."""
        squared_distances, log_dets = self.compute_distances(centered, ridges)
        return -0.5 * (squared_distances + log_dets + centered.shape[1] * np.log(2 * np.pi))


def compute_scatter_spectrum(rows: np.ndarray) -> Spectrum:
    """Decompose `rows.T @ rows`, using the smaller of the two Gram matrices of `rows[n, d]`."""
    if len(rows) >= rows.shape[1]:
        values, vectors = np.linalg.eigh(rows.T @ rows)
        return Spectrum(np.maximum(values, 0), vectors.T)
    double_rows = rows.astype(np.float64)
    values, vectors = np.linalg.eigh(double_rows @ double_rows.T)
    is_nonzero = values > 1e-10 * values.max(initial=0)
    basis = (vectors[:, is_nonzero] / np.sqrt(values[is_nonzero])).T @ double_rows
    return Spectrum(values[is_nonzero], basis.astype(rows.dtype))
