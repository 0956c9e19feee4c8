"""Bottleneck ResNets (He et al. 2016) in Linen, with the weights of a Hugging Face checkpoint."""

import flax.linen as nn
import numpy as np
from jax import Array

from kshot_jax.backbones.architecture import IMAGENET_PROCESSOR, Architecture, Params, Tensors, Tower
from kshot_jax.backbones.checkpoint import JsonObject
from kshot_jax.errors import InputError

_BATCH_NORM_EPSILON = 1e-5


def _apply_convolution(name: str, x: Array, width: int, kernel_size: int = 1, stride: int = 1) -> Array:
    if kernel_size == 1:
        return nn.Dense(width, name=name)(x[:, ::stride, ::stride])
    return nn.Conv(width, (kernel_size, kernel_size), stride, padding=kernel_size // 2, name=name)(x)


class ResNet(nn.Module):
    """Maps normalized pixels to the last stage's spatial mean. Batch normalization is folded into the convolutions."""

    stem_width: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(_apply_convolution("embedder.embedder", x, self.stem_width, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            for index in range(depth):
                name = f"encoder.stages.{stage}.layers.{index}"
                stride = 2 if stage > 0 and index == 0 else 1
                hidden = nn.relu(_apply_convolution(f"{name}.layer.0", x, width // 4))
                hidden = nn.relu(_apply_convolution(f"{name}.layer.1", hidden, width // 4, 3, stride))
                if stride > 1 or x.shape[-1] != width:
                    x = _apply_convolution(f"{name}.shortcut", x, width, 1, stride)
                x = nn.relu(x + _apply_convolution(f"{name}.layer.2", hidden, width))
        return x.mean(axis=(1, 2))


def _build_module(config: JsonObject, _dtype: str) -> ResNet:
    is_variant = config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck")
    if config["layer_type"] != "bottleneck" or is_variant:
        raise InputError("Only ResNets with the layout of microsoft/resnet-50 (50, 101 or 152 layers) are supported.")
    return ResNet(config["embedding_size"], tuple(config["hidden_sizes"]), tuple(config["depths"]))


def _convert_params(_module: ResNet, tensors: Tensors) -> Params:
    params: Params = {}
    for name in [name.removesuffix(".convolution.weight") for name in tensors if name.endswith(".convolution.weight")]:
        norm = f"{name}.normalization"
        scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + _BATCH_NORM_EPSILON)
        kernel = tensors[f"{name}.convolution.weight"].transpose(2, 3, 1, 0) * scale
        params[name.removeprefix("resnet.")] = {
            "kernel": kernel[0, 0] if len(kernel) == 1 else kernel,
            "bias": tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale,
        }
    if "classifier.1.weight" in tensors:
        params["softmax_rows"] = np.column_stack([tensors["classifier.1.weight"], tensors["classifier.1.bias"]])
    return params


ARCHITECTURE = Architecture(Tower(_build_module, _convert_params), default_processor=IMAGENET_PROCESSOR)
