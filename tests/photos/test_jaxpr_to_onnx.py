import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import kshot_jax as ks
from kshot_jax.backbones.convolution import convolve_in_tiles
from kshot_jax.backbones.resnet import ResNet
from kshot_jax.photos import jaxpr_to_onnx

INPUT = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
MATRIX = np.random.default_rng(1).normal(size=(5, 4)).astype(np.float32)
FUNCTIONS = {
    "arithmetic": lambda x: -x / (2 + abs(x)) ** 3 + jnp.square(x) * jnp.sign(x) + (1 + x * x) ** -2 + abs(x) ** 0.3,
    "transcendental": lambda x: jnp.expm1(x) + jnp.log1p(abs(x)) + jnp.tanh(x) + jax.lax.rsqrt(1 + x * x),
    "activations": lambda x: jax.nn.gelu(x, approximate=False) + jax.nn.elu(x) + jax.nn.relu(x) + jax.nn.sigmoid(x),
    "comparisons": lambda x: jnp.where((x > 1) | ~(x >= -1) & (x != 0), x, jnp.clip(x, 0, 0.5)) + (x <= 0),
    "reductions": lambda x: jax.nn.logsumexp(x, axis=(0, 2)) + x.min() + x.argmax(axis=0).mean(axis=1),
    "shapes": lambda x: jnp.stack([x, x[::-1]], axis=1).transpose(3, 0, 2, 1)[1::2, :, None, 1:],
    "padding": lambda x: jnp.concatenate([jnp.pad(x, [(0, 0), (0, 0), (1, 2)], constant_values=7), x], axis=2),
    "constant_indices": lambda x: x[:, np.array([2, 0, 2])],
    "computed_indices": lambda x: jnp.take_along_axis(x, x.argmin(axis=1, keepdims=True), axis=1),
    "constant_product": lambda x: jnp.einsum("oi,abi->bao", jnp.exp(MATRIX), x),
    "batched_product": lambda x: jnp.einsum("abi,acj,ack->bijk", x, x, x),
    "vector_product": lambda x: x[0, 0] @ x[1, 1],
    "empty_product": lambda x: x[..., :0] @ MATRIX[:0] + x,
}


def convert_function(function, array):
    return jaxpr_to_onnx.convert_to_onnx(
        lambda x: [function(x)], "x", jax.ShapeDtypeStruct(array.shape, array.dtype), ["y"]
    )


def assert_conversion_matches(function, array):
    model = convert_function(function, array)
    onnx.checker.check_model(model, full_check=True)
    (result,) = ReferenceEvaluator(model).run(None, {"x": array})
    np.testing.assert_allclose(result, jax.jit(function)(array), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_convert_to_onnx_matches_jax(name):
    assert_conversion_matches(FUNCTIONS[name], INPUT)


def test_convert_to_onnx_matches_resnet():
    rng = np.random.default_rng(0)
    module = ResNet(stem_width=4, widths=(8, 16), depths=(1, 1))
    images = rng.normal(size=(1, 17, 17, 3)).astype(np.float32)
    shapes = jax.eval_shape(module.init, jax.random.key(0), images)
    variables = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), shapes)
    assert_conversion_matches(lambda x: module.apply(variables, x), images)


def test_convert_to_onnx_drops_unused_weights():
    model = convert_function(lambda x: (x @ MATRIX.T, -x)[1], INPUT)
    assert len(model.graph.initializer) == 0


def test_convert_to_onnx_names_unsupported_primitive():
    with pytest.raises(NotImplementedError, match="primitive sort"):
        convert_function(jnp.sort, INPUT)


def test_convert_to_onnx_rejects_oversized_weights(monkeypatch):
    monkeypatch.setattr(jaxpr_to_onnx, "_MAX_WEIGHT_BYTES", MATRIX.nbytes - 1)
    with pytest.raises(ks.InputError, match="at most 2 GB"):
        convert_function(lambda x: x @ MATRIX.T, INPUT)


def test_convert_to_onnx_replaces_a_winograd_convolution_with_one_conv_node():
    kernel = np.random.default_rng(2).normal(size=(3, 3, 4, 2)).astype(np.float32)

    def convolve(x):
        return convolve_in_tiles(x, kernel)

    assert_conversion_matches(convolve, INPUT[None])
    operators = [node.op_type for node in convert_function(convolve, INPUT[None]).graph.node]
    assert operators.count("Conv") == 1
    assert "MatMul" not in operators
