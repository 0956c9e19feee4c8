import numpy as np
import pytest

from kshot_jax.inference.diagnostics import compute_diagnostics
from kshot_jax.inference.target import InferenceResult


def test_compute_diagnostics_flags_only_chains_that_disagree_or_are_stuck():
    positions = np.random.default_rng(0).normal(size=(4, 4, 500, 3))
    positions[1, ..., 0] = 7  # One constant quantity is not a failure.
    positions[2, 0, :, 1] += 2
    positions[3] = 0
    diagnostics = compute_diagnostics(InferenceResult(positions, np.ones(4, bool), np.ones(4, int)))
    assert diagnostics.converged.tolist() == [True, True, False, False]
    assert diagnostics.ess[0] == pytest.approx(2000, rel=0.2)
