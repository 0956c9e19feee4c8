import chex
import jax
import numpy as np
import pytest

from kshot_jax.backbones.cnn import ARCHITECTURES, Architecture, Cnn, fold_batch_norm


def get_param_shapes(module):
    return jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.uint8))["params"]


def test_thesis_architecture_matches_table_3_1():
    params = get_param_shapes(Cnn(ARCHITECTURES["thesis"], 80))
    assert params.pop("head")["layers"][0].shape == (80, 129)
    shapes = [layer["kernel"].shape for layer in params.values()]
    assert [shape[-1] for shape in shapes] == [64, 64, 64, 64, 128, 128, 128, 128, 256, 128]
    assert shapes[0][:2] == (3, 3)
    assert shapes[8][0] == 2 * 2 * 128


def test_resnet12_has_its_published_parameter_count():
    params = get_param_shapes(Cnn(ARCHITECTURES["resnet12"], 64, batch_norm=True))
    assert params.pop("head")["layers"][0].shape == (64, 641)
    assert round(sum(leaf.size for leaf in jax.tree.leaves(params)) / 1e6, 1) == 12.4


@pytest.mark.parametrize(
    "architecture", [Architecture(((6,), (8,)), (12,)), Architecture(((6, 6),), (), 3, "leaky_relu", residual=True)]
)
def test_fold_batch_norm_preserves_the_function(architecture):
    module = Cnn(architecture, 2, batch_norm=True)
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    variables = jax.device_get(jax.jit(module.init)(jax.random.key(0), pixels))
    variables = jax.tree.map(lambda leaf: leaf + rng.uniform(0, 0.3, leaf.shape), variables)
    params = fold_batch_norm(variables["params"], variables["batch_stats"])
    actual = jax.jit(Cnn(architecture, 2).apply)({"params": params}, pixels)
    chex.assert_trees_all_close(actual, jax.jit(module.apply)(variables, pixels), rtol=1e-4, atol=1e-4)
