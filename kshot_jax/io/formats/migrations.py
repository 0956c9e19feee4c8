"""Conversion of version 1 priors, the only older format that needs more than defaults for missing keys."""

import numpy as np

from kshot_jax.discriminant.base_classes import compute_hubness_log_weight
from kshot_jax.discriminant.learned_prior import DomainStatistics, LearnedPrior, build_prior_from_root
from kshot_jax.io.archive import Arrays, get_finite_array

# Version 1's coefficients of the log inverse temperature without a prior.
_DEFAULT_COEFFICIENTS = np.array([2.69, -0.08, -1.57, 0.1, 0.4, -2.44])
# The task statistics that those coefficients multiply, for a typical one-shot task and a typical many-shot task.
_TYPICAL_STATISTICS = np.array([[1, 1, 0.2, 0.3, 0.4, 0.05], [1, 0, 0.2, 0.8, 0.85, 0.1]])
_HUBNESS_WEIGHT = 0.04


def migrate_version_1_prior(arrays: Arrays, domain: DomainStatistics, class_count: float) -> LearnedPrior:
    """Convert a triangular covariance factor, base means under it and temperature coefficients to a prior."""
    feature_count = len(domain.whitening)
    center = get_finite_array(arrays, "prior/centre", feature_count)
    scale_factor = get_finite_array(arrays, "prior/root", feature_count, feature_count).astype(float)
    neighbors = get_finite_array(arrays, "prior/neighbours", len(arrays["prior/neighbours"]), feature_count)
    base_means = np.linalg.solve(scale_factor.T, neighbors.T).T

    coefficients = get_finite_array(arrays, "prior/rule", len(_DEFAULT_COEFFICIENTS))
    one_shot_offset, many_shot_offset = _TYPICAL_STATISTICS @ (coefficients - _DEFAULT_COEFFICIENTS)
    # The base classes' weight is set so that hubness lowers a one-shot logit by as much as in version 1.
    hubness_weight = _HUBNESS_WEIGHT * max(float(get_finite_array(arrays, "prior/neighbour_weight")), 1e-3)
    hubness_log_weight = np.log(hubness_weight) + _TYPICAL_STATISTICS[0] @ coefficients
    base_offset = hubness_log_weight - compute_hubness_log_weight(class_count)
    adjustment = np.array([[many_shot_offset, one_shot_offset - many_shot_offset], [base_offset, 0]])

    # The third statistic was divided by the covariance's trace, which is now `feature_count`.
    domain = domain._replace(
        mean=domain.mean + np.array([0, 0, np.log(feature_count)]),
        unvalidated=float(get_finite_array(arrays, "prior/caution") > 0),
    )
    return build_prior_from_root(center, scale_factor, domain, base_means, adjustment)
