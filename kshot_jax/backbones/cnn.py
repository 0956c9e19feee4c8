"""The convolutional networks that the project trains. Their layer names are keys in network files."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from kshot_jax.backbones.convolution import convolve_on_cpu
from kshot_jax.parallel import is_cpu_backend
from kshot_jax.softmax.heads import Head

type Params = dict[str, Any]  # A Flax variable collection, by layer name.

_BATCH_NORM_EPSILON = 1e-5
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "elu": nn.elu,
    "relu": nn.relu,
    "leaky_relu": functools.partial(nn.leaky_relu, negative_slope=0.1),
}


@dataclass(frozen=True)
class Architecture:
    """The layer sizes of a `Cnn`."""

    blocks: tuple[tuple[int, ...], ...]  # Convolution widths; each block ends in a 2 x 2 max pool.
    dense_widths: tuple[int, ...]  # If empty, the features are the last block's spatial mean.
    kernel_size: int = 3
    activation: str = "elu"
    residual: bool = False  # Each block adds a 1 x 1 convolution of its input before its last activation.

    @property
    def feature_count(self) -> int:
        return (self.dense_widths or self.blocks[-1])[-1]

    def count_flops(self, image_size: int) -> int:
        """Count the floating-point operations of the convolutions in one image's forward pass."""
        layers = [(image_size >> index, width) for index, block in enumerate(self.blocks) for width in block]
        input_widths = [3, *(width for _, width in layers[:-1])]
        return sum(
            2 * (side * self.kernel_size) ** 2 * input_width * width
            for (side, width), input_width in zip(layers, input_widths, strict=True)
        )


ARCHITECTURES = {
    "thesis": Architecture(((64, 64), (64, 64), (128, 128), (128, 128)), (256, 128)),  # Table 3.1
    "quick": Architecture(((32,), (32,), (64,)), (64,), kernel_size=5, activation="relu"),  # Burgess et al.
    "wide": Architecture(((32, 48), (96, 96), (192, 192), (256, 384)), (), activation="relu"),
    "resnet12": Architecture(tuple((width,) * 3 for width in (64, 160, 320, 640)), (), 3, "leaky_relu", True),
}


def _max_pool(x: Array) -> Array:
    """Pool 2 x 2 windows with a reshape, whose gradient is much cheaper on a CPU than that of `nn.max_pool`."""
    image_count, height, width, channel_count = x.shape
    cropped = x[:, : height // 2 * 2, : width // 2 * 2]
    return cropped.reshape(image_count, height // 2, 2, width // 2, 2, channel_count).max(axis=(2, 4))


class Cnn(nn.Module):
    """Maps uint8 pixels `[n, height, width, 3]`, or trunk outputs `[n, d]`, to features and logits.

    The trunk consists of the convolutional layers.
    """

    architecture: Architecture
    class_count: int
    batch_norm: bool = False
    dropout_rate: float = 0.0
    dtype: DTypeLike = jnp.float32
    trunk_only: bool = False  # Return the trunk's outputs as the features, and no logits.

    def _apply_convolution(self, x: Array, width: int, size: int, suffix: str, training: bool, pool: bool) -> Array:
        x = nn.Conv(
            width,
            (size, size),
            use_bias=not self.batch_norm,
            dtype=self.dtype,
            conv_general_dilated=convolve_on_cpu if is_cpu_backend() else None,
            name=f"conv{suffix}",
        )(x)
        if pool:
            x = _max_pool(x)
        if not self.batch_norm:
            return x
        return nn.BatchNorm(
            use_running_average=not training,
            momentum=0.8,
            epsilon=_BATCH_NORM_EPSILON,
            # A learned scale could become negative, and could then not be folded back through the pool.
            use_scale=self.architecture.residual,
            dtype=self.dtype,
            name=f"norm{suffix}",
        )(x)

    def _apply_trunk(self, pixels: Array, training: bool) -> Array:
        architecture = self.architecture
        activation = ACTIVATIONS[architecture.activation]
        convolve = functools.partial(self._apply_convolution, training=training, pool=False)
        size = architecture.kernel_size
        x = (pixels.astype(self.dtype) - 127.5) / 64
        for block, (*widths, last_width) in enumerate(architecture.blocks):
            block_input = x
            for index, width in enumerate(widths):
                x = activation(convolve(x, width, size, f"{block}_{index}"))
            # Pooling commutes with the increasing functions after it, which then process a quarter of the values.
            x = convolve(x, last_width, size, f"{block}_{len(widths)}", pool=not architecture.residual)
            if architecture.residual:
                x = _max_pool(x + convolve(block_input, last_width, 1, f"{block}_skip"))
            x = activation(x)
        return x.reshape(len(x), -1) if architecture.dense_widths else x.mean(axis=(1, 2))

    @nn.compact
    def __call__(self, x: Array, training: bool = False) -> tuple[Array, Array]:
        if x.ndim == 4:
            x = self._apply_trunk(x, training)
        if self.trunk_only:
            return x, x[:, :0]
        for index, width in enumerate(self.architecture.dense_widths):
            x = nn.Dropout(self.dropout_rate if index < 2 else 0.0, deterministic=not training)(x)
            x = nn.Dense(width, dtype=self.dtype, name=f"dense{index}")(x)
            # The ReLU network of Burgess et al. has no activation between its last two layers.
            if self.architecture.activation == "elu":
                x = nn.elu(x)
        features = x.astype(jnp.float32)
        return features, Head(self.class_count, name="head")(features)


def fold_batch_norm(params: Params, batch_stats: Params) -> Params:
    """Return the parameters with which `Cnn(batch_norm=False)` computes the same function."""
    folded = {name: layer for name, layer in params.items() if name not in batch_stats}
    for norm_name, moments in batch_stats.items():
        conv_name = norm_name.replace("norm", "conv")
        scale = params[norm_name].get("scale", 1) / (moments["var"] + _BATCH_NORM_EPSILON) ** 0.5
        folded[conv_name] = {
            "kernel": params[conv_name]["kernel"] * scale,
            "bias": params[norm_name]["bias"] - moments["mean"] * scale,
        }
    return folded
