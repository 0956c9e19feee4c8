"""The layers that all transformer towers share, and the conversion of their weights from a checkpoint.

The linear layers multiply in `TransformerConfig.dtype` and accumulate in float32. Everything else is float32.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import path_aware_map
from jax import Array

from kshot_jax.backbones.architecture import Params, Tensors
from kshot_jax.backbones.checkpoint import JsonObject
from kshot_jax.errors import InputError

# By the `hidden_act` in config.json. JAX's GELU defaults to the tanh approximation.
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_pytorch_tanh": nn.gelu,
}
# Weights always come from a checkpoint. Flax traces each initializer to check shapes, and this one is the cheapest.
INITIALIZER = nn.initializers.zeros


class TransformerConfig(NamedTuple):
    width: int
    depth: int
    head_count: int
    mlp_width: int
    epsilon: float
    activation: str
    dtype: str = "float32"
    use_convolution: bool = False  # Whether the linear layers are computed by `_multiply_by_convolution`.


def parse_config(config: JsonObject, mlp_width: int, dtype: str) -> TransformerConfig:
    activation = config["hidden_act"]
    if activation not in _ACTIVATIONS:
        raise InputError(f"hidden_act in config.json must be one of {list(_ACTIVATIONS)}, got {activation!r}.")
    return TransformerConfig(
        width=int(config["hidden_size"]),
        depth=int(config["num_hidden_layers"]),
        head_count=int(config["num_attention_heads"]),
        mlp_width=int(mlp_width),
        epsilon=float(config["layer_norm_eps"]),
        activation=activation,
        dtype=dtype,
    )


def _multiply_by_convolution(x: Array, kernel: Array) -> Array:
    """Return `x @ kernel.T` as a pointwise convolution, with the kernel as its image and the tokens as its filters.

    On a CPU, XLA compiles this to a different matrix product routine than a dot, and does not transpose the kernel.
    """
    filters = x.reshape(-1, x.shape[-1], 1)
    product = jax.lax.conv_general_dilated(kernel[None], filters, (1,), "VALID", None, None, ("NWC", "OIW", "NCW"))
    return product.reshape(*x.shape[:-1], len(kernel))


class Linear(nn.Module):
    """A linear layer whose kernel has the checkpoint's layout `[out, in]`, the faster one on a CPU."""

    width: int
    config: TransformerConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", INITIALIZER, (self.width, x.shape[-1]))
        bias = self.param("bias", INITIALIZER, (self.width,))
        if self.config.use_convolution:
            return _multiply_by_convolution(x, kernel) + bias
        dtype = self.config.dtype
        precision = None if dtype == "float32" else "default"  # "highest" would convert back to float32.
        operands = (x.astype(dtype), kernel.astype(dtype))
        return jnp.einsum("...i,oi->...o", *operands, precision=precision, preferred_element_type=jnp.float32) + bias


def apply_linear(name: str, x: Array, width: int, config: TransformerConfig) -> Array:
    return Linear(width, config, name=name)(x)


def apply_layer_norm(name: str, x: Array, config: TransformerConfig) -> Array:
    return nn.LayerNorm(config.epsilon, use_fast_variance=False, name=name)(x)


def apply_attention(queries: Array, tokens: Array, config: TransformerConfig) -> Array:
    """Attend from `queries` `[n, q, width]` to `tokens` `[n, t, width]`."""

    def project_heads(name: str, x: Array) -> Array:
        return apply_linear(name, x, config.width, config).reshape(*x.shape[:2], config.head_count, -1)

    heads = nn.dot_product_attention(
        project_heads("query", queries), project_heads("key", tokens), project_heads("value", tokens)
    )
    return apply_linear("output", heads.reshape(queries.shape), config.width, config)


def apply_residual_mlp(x: Array, config: TransformerConfig) -> Array:
    hidden = apply_linear("fc1", apply_layer_norm("norm2", x, config), config.mlp_width, config)
    return x + apply_linear("fc2", _ACTIVATIONS[config.activation](hidden), config.width, config)


@nn.jit  # A stack of equal blocks is then traced once.
class Block(nn.Module):
    """A pre-norm transformer block. With `output_index`, it computes only the token at that index."""

    config: TransformerConfig
    output_index: int | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        outputs = slice(None) if self.output_index is None else slice(self.output_index, self.output_index + 1)
        normalized = apply_layer_norm("norm1", x, self.config)
        x = x[:, outputs] + apply_attention(normalized[:, outputs], normalized, self.config)
        return apply_residual_mlp(x, self.config)


def apply_encoder(x: Array, config: TransformerConfig, output_index: int | None = None) -> Array:
    """Apply all blocks and the final layer norm. With `output_index`, return only that token, as `[n, 1, width]`."""
    for index in range(config.depth):
        x = Block(config, output_index if index == config.depth - 1 else None, name=f"block{index}")(x)
    return apply_layer_norm("norm", x, config)


class PatchEmbedding(nn.Module):
    """Maps images to tokens. The position embeddings are resampled from `grid_size` patches per side."""

    config: TransformerConfig
    patch_size: int
    grid_size: int
    antialias: bool = False

    @nn.compact
    def __call__(self, images: Array) -> Array:
        width = self.config.width
        side = images.shape[1] // self.patch_size
        images = images[:, : side * self.patch_size, : side * self.patch_size]
        patches = images.reshape(len(images), side, self.patch_size, side, self.patch_size, 3).swapaxes(2, 3)
        positions = self.param("positions", INITIALIZER, (self.grid_size, self.grid_size, width))
        method = "bicubic" if self.antialias else "bicubic-pytorch"
        positions = jax.image.resize(positions, (side, side, width), method, antialias=self.antialias)
        tokens = apply_linear("projection", patches.reshape(len(images), side**2, -1), width, self.config)
        return tokens + positions.reshape(-1, width)


def convert_layers(tensors: Tensors, sources: Mapping[str, str], prefix: str = "") -> Params:
    """Convert layer norms and linear layers. `sources` maps each Flax name to its checkpoint name after `prefix`."""
    params = {}
    for name, source in sources.items():
        weight = tensors[f"{prefix}{source}.weight"]
        # A convolution over non-overlapping patches, [out, 3, height, width], is a linear layer too.
        layer = (
            {"scale": weight} if weight.ndim == 1 else {"kernel": np.moveaxis(weight, 1, -1).reshape(len(weight), -1)}
        )
        params[name] = layer | {"bias": tensors[f"{prefix}{source}.bias"]}
    return params


def cast_kernels(params: Params, dtype: str) -> Params:
    """Store the kernels in the dtype of their products, so that they are not converted on every call."""
    return dict(
        path_aware_map(lambda path, leaf: leaf.astype(dtype, copy=False) if path[-1] == "kernel" else leaf, params)
    )
