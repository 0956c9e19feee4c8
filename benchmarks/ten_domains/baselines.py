"""Baseline classifiers. Each yields its scores `[queries, classes]` for every point of a hyperparameter grid.

The features and the text embeddings `names` are unit vectors; `targets` is one-hot.
"""

from itertools import product

import numpy as np
from sklearn.linear_model import LogisticRegression

_LOGIT_SCALE = 100  # As in CLIP.


def _project_to_span(support, queries):
    """Project to the span of the support set, which leaves a linear method's scores unchanged and is faster."""
    basis = np.linalg.qr(support.T)[0]
    return support @ basis, queries @ basis


def _compute_rbf_kernel(left, right, beta):
    return np.exp(-beta * (1 - left @ right.T))


def score_logistic_regression(support, targets, queries, _names):
    support, queries = _project_to_span(support, queries)
    for c in (1, 10, 100, 1000, 10_000):
        yield LogisticRegression(alpha=1 / c).fit(support, targets.argmax(axis=1)).predict_log_proba(queries)


def score_zero_shot(_support, _targets, queries, names):
    yield queries @ names.T


def score_tip_adapter(support, targets, queries, names):
    """Zhang et al. 2022, without training."""
    for beta in (0.5, 1, 2, 4, 8, 16):
        cache = _compute_rbf_kernel(queries, support, beta) @ targets
        yield from (_LOGIT_SCALE * queries @ names.T + alpha * cache for alpha in 2.0 ** np.arange(9))


def score_gda(support, targets, queries, names):
    """Wang et al. 2024: a linear discriminant with a shrunk covariance, added to the names' logits."""
    zero_shot = _LOGIT_SCALE * queries @ names.T
    support, queries = _project_to_span(support, queries)
    means = targets.T @ support / targets.sum(axis=0)[:, None]
    residuals = support - targets @ means
    for ridge in (0.03, 0.1, 0.3, 1, 3):
        weights = ridge * np.linalg.solve(residuals.T @ residuals + ridge * np.eye(support.shape[1]), means.T)
        scores = queries @ weights - (means.T * weights).sum(axis=0) / 2
        yield from (zero_shot + alpha * scores for alpha in 2.0 ** np.arange(2, 11))


def score_proker(support, targets, queries, names):
    """Bendou et al. 2025: kernel ridge regression on the residuals of the zero-shot scores."""
    for beta, ridge in product((0.125, 0.25, 0.5, 1, 2, 4), (0.003, 0.01, 0.03, 0.1, 0.3, 1)):
        gram = _compute_rbf_kernel(support, support, beta) + ridge * np.eye(len(support))
        smoother = np.linalg.solve(gram, _compute_rbf_kernel(support, queries, beta)).T
        label_scores = smoother @ targets
        name_residuals = queries @ names.T - smoother @ (support @ names.T)
        yield from (label_scores + scale * name_residuals for scale in (1, 2, 3, 4, 6, 8, 12, 16))


BASELINES = {
    "Logistic regression": score_logistic_regression,
    "Names alone": score_zero_shot,
    "Tip-Adapter": score_tip_adapter,
    "GDA": score_gda,
    "ProKeR": score_proker,
}
