import chex
import jax
import numpy as np
import pytest

from kshot_jax.backbones.convolution import convolve_on_cpu


def convolve_with_xla(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


@pytest.mark.parametrize(
    ("size", "height", "width", "channel_count"),
    [(3, 8, 12, 32), (3, 2, 2, 33), (3, 8, 8, 3), (3, 7, 5, 32), (5, 8, 8, 32)],
)
def test_convolve_on_cpu_matches_xla_in_value_and_gradient(size, height, width, channel_count):
    rng = np.random.default_rng(0)
    shapes = (2, height, width, channel_count), (size, size, channel_count, 4), (2, height, width, 4)
    x, kernel, cotangent = (np.float32(rng.normal(size=shape)) for shape in shapes)

    def differentiate(convolve):
        output, pullback = jax.vjp(convolve, x, kernel)
        return output, *pullback(cotangent)

    actual, expected = jax.jit(lambda: (differentiate(convolve_on_cpu), differentiate(convolve_with_xla)))()
    chex.assert_trees_all_close(actual, expected, atol=2e-4)


def test_convolve_on_cpu_takes_fewer_operations_than_xla():
    arrays = np.zeros((16, 16, 16, 64), "float32"), np.zeros((3, 3, 64, 64), "float32")

    def count_flops(convolve):
        return jax.jit(convolve).lower(*arrays).cost_analysis()["flops"]

    assert count_flops(convolve_on_cpu) < 0.45 * count_flops(convolve_with_xla)
