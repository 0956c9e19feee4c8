"""What `learn_prior` returns: a Gaussian over a class's weights, and the statistics of the base classes."""

import dataclasses
from typing import Any, NamedTuple, override

import jax
import numpy as np

from kshot_jax.array_ops import TINY, Array, Scalar, l2_normalize, squared_norms
from kshot_jax.backbones.identity import BackboneIdentity
from kshot_jax.priors.base import float32
from kshot_jax.priors.gaussian import Gaussian


class DomainStatistics(NamedTuple):
    """The statistics of held-out base classes, against which a task's domain shift is measured."""

    whitening: Array  # [d, d]: of the base examples' directions
    mean: Array  # [3]: of `compute_shift_statistics` over held-out classes
    deviation: Array  # [3]: between those classes
    class_count: Scalar = 1.0  # of base classes
    unvalidated: Scalar = 0.0  # 1 if the backbone may have been trained on those classes


def compute_shift_statistics(centred: Array, under_metric: Array, whitening: Array) -> Array:
    """Return `[n, 3]`: logs of the squared norm, and of the direction's Mahalanobis norm and prior variance."""
    xp = centred.__array_namespace__()
    norms = squared_norms(centred)
    ratios = [squared_norms(z) / (norms + (norms == 0)) for z in (centred @ whitening, under_metric)]
    return xp.log(xp.stack([norms, *ratios], axis=1) + TINY)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LearnedPrior(Gaussian):
    """A prior learned from base classes, which selects the default model.

    It is also the density N(mean, root @ root.T) over a row of weights on the raw features, with the bias last.

    Attributes
    ----------
    centre : array of shape (d,)
        The mean of the base examples.
    metric : array of shape (d, d)
        The symmetric root of the weights' covariance, scaled to a mean squared eigenvalue of one.
    domain : DomainStatistics
        The reference for a task's domain shift.
    base_means : array of shape (k, d)
        The base classes' means under the metric, of unit norm.
    adjustment : array of shape (2, 2)
        Corrections to the log weights of the means' and the base classes' scores: a constant, and a multiple of
        1 / shots.
    backbone : dict or None
        The identity of the backbone, if the prior was learned from photos.
    summary : dict
        The selected covariance estimator, and each candidate's held-out log loss.
    """

    centre: Array
    metric: Array
    domain: DomainStatistics
    base_means: Array
    adjustment: Array
    backbone: BackboneIdentity | None = None
    summary: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def feature_count(self) -> int:
        """The number of features, d."""
        return len(self.centre)

    @override
    def scaled(self, factor: Scalar) -> Gaussian:  # type: ignore[override]
        """Return the density of the rows times a positive `factor`.

        The default model infers the weights' scale from each task, so the result is a plain `Gaussian`, which selects
        the papers' softmax.
        """
        return Gaussian(self.mean, self.root).scaled(factor)

    def __repr__(self) -> str:
        """Return a summary without the arrays."""
        return f"LearnedPrior(family={self.summary.get('family')!r}, features={self.feature_count})"


# The metadata are dropped under `jit` and `vmap`, so that priors that differ only in them share compiled programs.
jax.tree_util.register_dataclass(
    LearnedPrior,
    ("mean", "root", "centre", "metric", "domain", "base_means", "adjustment"),
    (),
    ("backbone", "summary"),
)


def compute_metric(root: np.ndarray) -> np.ndarray:
    """Return the symmetric root of `root @ root.T`, scaled to a mean squared eigenvalue of one."""
    covariance = root.astype(float) @ root.T
    values, vectors = np.linalg.eigh(covariance * len(root) / np.trace(covariance))
    return ((vectors * np.sqrt(np.maximum(values, 1e-8))) @ vectors.T).astype(np.float32)


def build_prior(
    centre: np.ndarray,
    metric: np.ndarray,
    domain: DomainStatistics,
    base_means: np.ndarray,
    adjustment: np.ndarray,
    **metadata: Any,
) -> LearnedPrior:
    """Return the prior with these fields. Under its density, a held-out example's logit has the variance sqrt(d)."""
    feature_count = len(centre)
    triangular = np.linalg.qr(metric.astype(float), "r").T
    triangular *= np.exp(-(domain.mean[0] + domain.mean[2]) / 2) * feature_count**0.25
    triangular *= np.where(np.diagonal(triangular) < 0, -1, 1)
    root = np.block([[triangular, np.zeros((feature_count, 1))], [-centre @ triangular, 1]])
    mean, root = float32(np.zeros(feature_count + 1), root)
    return LearnedPrior(mean, root, centre, metric, domain, base_means, adjustment, **metadata)


def build_prior_from_root(
    centre: np.ndarray,
    root: np.ndarray,
    domain: DomainStatistics,
    base_means: np.ndarray,
    adjustment: np.ndarray,
    **metadata: Any,
) -> LearnedPrior:
    """Return the prior for any `root[d, r]` of the weights' covariance, and centred raw `base_means`."""
    metric = compute_metric(root)
    unit_means = l2_normalize(base_means @ metric).astype(np.float32)
    return build_prior(centre, metric, domain, unit_means, adjustment, **metadata)
