import chex
import jax
import numpy as np
from absl.testing import parameterized

from kshot_jax.priors.subspace import compute_span

ROWS = np.random.default_rng(0).normal(size=(6, 20))


class ComputeSpanTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(
        ("full_rank", ROWS, 6),
        ("ill_conditioned", ROWS + 1000, 6),
        ("duplicates_and_padding", ROWS[[0, 1, 1, 2, 3, 4]] * [[1], [1], [1], [1], [0], [0]], 3),
        ("zeros", np.zeros_like(ROWS), 0),
    )
    def test_compute_span_preserves_rank_and_singular_values(self, rows, rank):
        features, basis = jax.device_get(self.variant(compute_span)(np.float32(rows)))
        np.testing.assert_allclose(np.linalg.svd(basis)[1], np.arange(6) < rank, atol=1e-4)
        np.testing.assert_allclose(features @ basis, rows, atol=1e-5 * np.abs(rows).max())
        np.testing.assert_allclose(np.linalg.svd(features)[1], np.linalg.svd(rows)[1], rtol=1e-3, atol=1e-4)
