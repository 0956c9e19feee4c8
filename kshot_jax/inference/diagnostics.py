"""Convergence diagnostics, computed on the host."""

import math
from typing import NamedTuple

import numpy as np

from kshot_jax.inference.target import InferenceResult

MAX_R_HAT = 1.05


class Diagnostics(NamedTuple):
    """Convergence statistics: scalars for one fit, or arrays of shape `[episodes]` for a batch.

    Attributes
    ----------
    converged : bool or numpy.ndarray
        Whether the method met its stopping criterion; under NUTS, whether `r_hat <= 1.05`.
    steps : int or numpy.ndarray
        Number of gradient evaluations.
    divergences : int or numpy.ndarray
        Number of divergent NUTS transitions after warm-up.
    saturated : int or numpy.ndarray
        Number of NUTS transitions after warm-up whose tree reached the depth limit.
    r_hat : float or numpy.ndarray
        Largest split R-hat over the monitored quantities, which for a softmax prior are the log joint and 15 logits
        of the support set. NaN except under NUTS.
    ess : float or numpy.ndarray
        Smallest effective sample size over the same quantities. NaN except under NUTS.
    """

    converged: np.ndarray
    steps: np.ndarray
    divergences: np.ndarray
    saturated: np.ndarray
    r_hat: np.ndarray
    ess: np.ndarray


def compute_diagnostics(runs: InferenceResult) -> Diagnostics:
    """Diagnose a batch of runs, whose `positions[tasks, chains, draws, k]` are the monitored quantities or empty."""
    r_hat = np.full(np.shape(runs.converged), np.nan)
    ess = r_hat.copy()
    if runs.positions.size:
        from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

        monitored = np.moveaxis(np.asarray(runs.positions, np.float64), 0, 2)
        # A logit can be constant, but the last column (the log joint) varies unless the chain is stuck.
        monitored = np.where(np.ptp(monitored, axis=(0, 1)) > 0, monitored, monitored[..., -1:])
        with np.errstate(invalid="ignore", divide="ignore"):
            r_hat = np.nan_to_num(split_gelman_rubin(monitored), nan=np.inf, posinf=np.inf).max(axis=-1)
            ess = np.nan_to_num(effective_sample_size(monitored))
        # Strongly anticorrelated draws can make the estimate negative; count them as independent.
        ess = np.where(ess < 0, math.prod(monitored.shape[:2]), ess).min(axis=-1)
    converged = np.asarray(runs.converged) & ~(r_hat > MAX_R_HAT)
    return Diagnostics(
        converged, np.asarray(runs.steps), np.asarray(runs.divergences), np.asarray(runs.saturated), r_hat, ess
    )
