"""SigLIP (Zhai et al. 2023) and SigLIP 2 at a fixed resolution (Tschannen et al. 2025): an image and a text tower."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from kshot_jax.backbones import transformer
from kshot_jax.backbones.architecture import Architecture, Params, Tensors, Tower
from kshot_jax.backbones.checkpoint import JsonObject
from kshot_jax.backbones.transformer import TransformerConfig, convert_layers
from kshot_jax.errors import InputError

# config.json omits the values that equal those of the base model.
_DEFAULT_CONFIG: JsonObject = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
    "image_size": 224,
    "patch_size": 16,
    "max_position_embeddings": 64,
}
_MLP_LAYERS = {"fc1": "mlp.fc1", "fc2": "mlp.fc2"}
_BLOCK_LAYERS = {
    "norm1": "layer_norm1",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.out_proj",
    "norm2": "layer_norm2",
    **_MLP_LAYERS,
}


class ImageTower(nn.Module):
    """Maps normalized pixels to their tokens' attention pooling, whose query is a learned probe."""

    config: TransformerConfig
    patch_size: int
    grid_size: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        config = self.config
        tokens = transformer.PatchEmbedding(config, self.patch_size, self.grid_size, name="patches")(images)
        tokens = transformer.apply_encoder(tokens, config)
        probe = self.param("probe", transformer.INITIALIZER, (config.width,))
        pooled = transformer.apply_attention(jnp.broadcast_to(probe, (len(images), 1, config.width)), tokens, config)
        return transformer.apply_residual_mlp(pooled, config)[:, 0]


class TextTower(nn.Module):
    """Maps token embeddings, padded to `length`, to the projection of the last token."""

    config: TransformerConfig
    length: int
    feature_count: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        tokens = tokens + self.param("positions", transformer.INITIALIZER, (self.length, self.config.width))
        pooled = transformer.apply_encoder(tokens, self.config, output_index=self.length - 1)[:, 0]
        return transformer.apply_linear("head", pooled, self.feature_count, self.config)


def _build_image_module(config: JsonObject, dtype: str) -> ImageTower:
    vision_config = _DEFAULT_CONFIG | config.get("vision_config", {})
    if not vision_config.get("vision_use_head", True):
        raise InputError("SigLIP without its pooling head (vision_use_head) is not supported.")
    return ImageTower(
        transformer.parse_config(vision_config, vision_config["intermediate_size"], dtype),
        patch_size=vision_config["patch_size"],
        grid_size=vision_config["image_size"] // vision_config["patch_size"],
    )


def _build_text_module(config: JsonObject, dtype: str) -> TextTower:
    text_config = _DEFAULT_CONFIG | config.get("text_config", {})
    return TextTower(
        transformer.parse_config(text_config, text_config["intermediate_size"], dtype),
        length=text_config["max_position_embeddings"],
        feature_count=text_config.get("projection_size") or text_config["hidden_size"],
    )


def _convert_blocks(tensors: Tensors, depth: int) -> Params:
    return {
        f"block{index}": convert_layers(tensors, _BLOCK_LAYERS, f"encoder.layers.{index}.") for index in range(depth)
    }


def _convert_image_params(module: ImageTower, tensors: Tensors) -> Params:
    positions = tensors["embeddings.position_embedding.weight"]
    # The pooling head stores its three input projections as one.
    kernels = np.split(tensors["head.attention.in_proj_weight"], 3)
    biases = np.split(tensors["head.attention.in_proj_bias"], 3)
    projections = zip(("query", "key", "value"), kernels, biases, strict=True)
    return {
        "patches": {
            **convert_layers(tensors, {"projection": "embeddings.patch_embedding"}),
            "positions": positions.reshape(module.grid_size, module.grid_size, -1),
        },
        **_convert_blocks(tensors, module.config.depth),
        **convert_layers(tensors, {"norm": "post_layernorm"}),
        "probe": tensors["head.probe"][0, 0],
        **{name: {"kernel": kernel, "bias": bias} for name, kernel, bias in projections},
        **convert_layers(tensors, {"output": "attention.out_proj", "norm2": "layernorm", **_MLP_LAYERS}, "head."),
    }


def _convert_text_params(module: TextTower, tensors: Tensors) -> Params:
    return {
        "positions": tensors["embeddings.position_embedding.weight"],
        **_convert_blocks(tensors, module.config.depth),
        **convert_layers(tensors, {"norm": "final_layer_norm", "head": "head"}),
    }


ARCHITECTURE = Architecture(
    Tower(_build_image_module, _convert_image_params, "vision_model."),
    Tower(_build_text_module, _convert_text_params, "text_model."),
    token_table="text_model.embeddings.token_embedding.weight",
)
