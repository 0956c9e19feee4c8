"""The interface that a module implements to add a pretrained architecture."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

from kshot_jax.backbones.checkpoint import JsonObject

type Params = dict[str, Any]  # A Flax parameter tree.
type Tensors = Mapping[str, np.ndarray]  # A checkpoint's tensors, by name.

IMAGENET_PROCESSOR: JsonObject = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "size": 224}


class Tower[Module: nn.Module](NamedTuple):
    """The image encoder or the text encoder of a checkpoint."""

    # From config.json and the dtype of the matrix products. Raises InputError for an unsupported variant.
    build_module: Callable[[JsonObject, str], Module]
    convert_params: Callable[[Module, Tensors], Params]
    prefix: str = ""  # Only the tensors whose names have this prefix are read.


class Architecture(NamedTuple):
    image: Tower  # Normalized pixels [n, side, side, 3] -> [n, d].
    text: Tower | None = None  # Token embeddings [n, module.length, module.config.width] -> [n, d].
    token_table: str = ""  # The name of the token embedding tensor.
    default_processor: JsonObject | None = None  # Used if the checkpoint has no image processor configuration.
