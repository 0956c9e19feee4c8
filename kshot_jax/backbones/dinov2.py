"""DINOv2 (Oquab et al. 2023), with or without registers (Darcet et al. 2024)."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from kshot_jax.backbones import transformer
from kshot_jax.backbones.architecture import IMAGENET_PROCESSOR, Architecture, Params, Tensors, Tower
from kshot_jax.backbones.checkpoint import JsonObject
from kshot_jax.errors import InputError

_BLOCK_LAYERS = {
    "norm1": "norm1",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "output": "attention.output.dense",
    "norm2": "norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}


class Dinov2(nn.Module):
    """Maps normalized pixels to the class token after the final layer norm."""

    config: transformer.TransformerConfig
    patch_size: int
    grid_size: int
    register_count: int = 0
    antialias: bool = False

    @nn.compact
    def __call__(self, images: Array) -> Array:
        embed = transformer.PatchEmbedding(self.config, self.patch_size, self.grid_size, self.antialias, name="patches")
        shape = (1 + self.register_count, self.config.width)
        prefix_tokens = self.param("prefix_tokens", transformer.INITIALIZER, shape)
        tokens = jnp.concatenate([jnp.broadcast_to(prefix_tokens, (len(images), *shape)), embed(images)], axis=1)
        return transformer.apply_encoder(tokens, self.config, output_index=0)[:, 0]


def _build_module(config: JsonObject, dtype: str) -> Dinov2:
    if config.get("use_swiglu_ffn"):
        raise InputError("DINOv2 with SwiGLU layers (giant) is not supported; use small, base or large.")
    mlp_width = config["hidden_size"] * config.get("mlp_ratio", 4)
    has_registers = config["model_type"] == "dinov2_with_registers"
    return Dinov2(
        transformer.parse_config({"hidden_act": "gelu", **config}, mlp_width, dtype),
        patch_size=config["patch_size"],
        grid_size=config["image_size"] // config["patch_size"],
        register_count=config["num_register_tokens"] if has_registers else 0,
        antialias=has_registers,
    )


def _convert_block(tensors: Tensors, prefix: str) -> Params:
    """Fold each LayerScale into the linear layer before it."""
    params = transformer.convert_layers(tensors, _BLOCK_LAYERS, prefix)
    for name, source in {"output": "layer_scale1", "fc2": "layer_scale2"}.items():
        scale = tensors[f"{prefix}{source}.lambda1"]
        params[name] = {"kernel": params[name]["kernel"] * scale[:, None], "bias": params[name]["bias"] * scale}
    return params


def _convert_params(module: Dinov2, tensors: Tensors) -> Params:
    tensors = {
        name.removeprefix("dinov2.").removeprefix("dinov2_with_registers."): tensor for name, tensor in tensors.items()
    }
    positions = tensors["embeddings.position_embeddings"][0]
    registers = tensors["embeddings.register_tokens"][0] if module.register_count else []
    return {
        "patches": {
            **transformer.convert_layers(tensors, {"projection": "embeddings.patch_embeddings.projection"}),
            "positions": positions[1:].reshape(module.grid_size, module.grid_size, -1),
        },
        "prefix_tokens": np.stack([tensors["embeddings.cls_token"][0, 0] + positions[0], *registers]),
        **{f"block{index}": _convert_block(tensors, f"encoder.layer.{index}.") for index in range(module.config.depth)},
        **transformer.convert_layers(tensors, {"norm": "layernorm"}),
    }


ARCHITECTURE = Architecture(Tower(_build_module, _convert_params), default_processor=IMAGENET_PROCESSOR)
