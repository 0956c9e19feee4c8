"""Builds the image and text encoders of a Hugging Face checkpoint."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import numpy as np
from flax.errors import FlaxError
from PIL import Image

from kshot_jax.backbones import dinov2, resnet, siglip
from kshot_jax.backbones.architecture import IMAGENET_PROCESSOR, Params, Tower
from kshot_jax.backbones.checkpoint import CONFIG_FILE, Checkpoint, JsonObject, read_rows, read_tensors
from kshot_jax.backbones.execution import BatchRunner, is_convolution_faster
from kshot_jax.backbones.tokenizer import TOKENIZER_CONFIG_FILE, VOCABULARY_FILE, load_tokenizer
from kshot_jax.backbones.transformer import TransformerConfig, cast_kernels
from kshot_jax.backbones.weight_cache import Weights, load_cached_weights
from kshot_jax.errors import InputError
from kshot_jax.io.paths import compute_hash

# By the `model_type` in config.json.
_ARCHITECTURES = {
    "dinov2": dinov2.ARCHITECTURE,
    "dinov2_with_registers": dinov2.ARCHITECTURE,
    "resnet": resnet.ARCHITECTURE,
    "siglip": siglip.ARCHITECTURE,
}
# The files that can hold the image processor's configuration, and its key in each. transformers 5 writes the second.
_PROCESSOR_FILES = {"preprocessor_config.json": None, "processor_config.json": "image_processor"}
_TEXT_BATCH_SIZE = 128


def _apply_module(module: nn.Module, params: Params, inputs: jax.Array) -> jax.Array:
    return cast(jax.Array, module.apply({"params": params}, inputs))


def _tune_module(module: nn.Module) -> nn.Module:
    """Return the fastest equivalent of `module` on this machine. An export uses the untuned one."""
    config = getattr(module, "config", None)
    if isinstance(config, TransformerConfig) and config.dtype == "float32" and is_convolution_faster():
        return module.clone(config=config._replace(use_convolution=True))
    return module


class ImageEncoder(NamedTuple):
    """A network with its input normalization. It is hashable, for use as a static argument."""

    module: nn.Module
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def apply(self, params: Params, pixels: jax.Array) -> jax.Array:
        """Map pixels `[n, side, side, 3]` in 0..255 to features `[n, d]`."""
        mean = 255 * np.array(self.mean, np.float32)
        std = 255 * np.array(self.std, np.float32)
        return _apply_module(self.module, params, (pixels - mean) / std)


class PretrainedModel:
    """The constructor reads only configuration files, so it rejects an unsupported checkpoint before a download."""

    def __init__(self, name: str, precision: str = "float32", commit: str | None = None) -> None:
        self.checkpoint = Checkpoint(name, commit)
        self._precision = precision
        self._config = self.checkpoint.read_json(CONFIG_FILE)
        model_type = self._config.get("model_type")
        if not isinstance(model_type, str) or model_type not in _ARCHITECTURES:
            raise InputError(
                f"The backbone {name} must be a transformers checkpoint whose model_type is one of "
                f"{list(_ARCHITECTURES)}, got {model_type!r}. SigLIP 2 is supported at its fixed resolutions."
            )
        self.architecture = _ARCHITECTURES[model_type]
        with self.checkpoint.wrap_parse_errors():
            module = self.architecture.image.build_module(self._config, precision)
            processor = self._read_processor_config()
            size = processor.get("crop_size") or processor["size"]
            self.image_size = int(size.get("height") or size["shortest_edge"]) if isinstance(size, dict) else int(size)
            self.bilinear = processor.get("resample") == Image.Resampling.BILINEAR
            self.encoder = ImageEncoder(
                module, tuple(map(float, processor["image_mean"])), tuple(map(float, processor["image_std"]))
            )
        self.tuned_encoder = self.encoder._replace(module=_tune_module(module))

    def _read_processor_config(self) -> JsonObject:
        checkpoint = self.checkpoint
        defaults = self.architecture.default_processor or {}
        lookups = [checkpoint.get_local_path]
        # Local weights and the architecture's defaults suffice, so such a checkpoint needs no network request.
        if not (defaults and checkpoint.has_local_weights()):
            lookups.append(checkpoint.fetch_optional_file)
        for find_file, (filename, key) in itertools.product(lookups, _PROCESSOR_FILES.items()):
            config = checkpoint.read_json(filename) if find_file(filename) else {}
            if config := config.get(key, {}) if key else config:
                return defaults | config
        if not defaults:
            raise InputError(f"The checkpoint {checkpoint.name} has no {' or '.join(_PROCESSOR_FILES)} for images.")
        return defaults

    @functools.cached_property
    def _weight_paths(self) -> list[Path]:
        tokenizer_files = (VOCABULARY_FILE, TOKENIZER_CONFIG_FILE) if self.architecture.text else ()
        return self.checkpoint.fetch_weight_files(tokenizer_files)

    def get_cache_key(self) -> str:
        """Return a key that changes when the checkpoint's files do, without reading the weights."""
        stats = {str(path): path.stat() for path in self._weight_paths}
        versions = {path: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()}
        return compute_hash(versions, self._config, self.encoder.mean, self.encoder.std, self.image_size, self.bilinear)

    def _load_weights(self, tower: Tower, module: nn.Module, input_shape: tuple[int, ...]) -> Weights:
        checkpoint = self.checkpoint

        def is_selected(name: str) -> bool:
            return name.startswith(tower.prefix) and name != self.architecture.token_table

        def convert_weights() -> Weights:
            with checkpoint.wrap_parse_errors():
                tensors = read_tensors(self._weight_paths, is_selected)
                unprefixed = {name.removeprefix(tower.prefix): tensor for name, tensor in tensors.items()}
                params = cast_kernels(tower.convert_params(module, unprefixed), self._precision)
            try:
                jax.eval_shape(functools.partial(_apply_module, module), params, np.zeros(input_shape, np.float32))
            except FlaxError as error:
                raise InputError(f"The weights of {checkpoint.name} do not match its {CONFIG_FILE}.") from error
            return Weights(params, compute_hash(*tensors.values()))

        entry_name = compute_hash(checkpoint.name, checkpoint.commit, tower.prefix, self._precision)
        return load_cached_weights(entry_name, self.get_cache_key(), convert_weights)

    def load_image_weights(self) -> Weights:
        """Return the image tower's weights. The fingerprint covers a normalization other than ImageNet's."""
        input_shape = (1, self.image_size, self.image_size, 3)
        weights = self._load_weights(self.architecture.image, self.encoder.module, input_shape)
        normalization = [list(self.encoder.mean), list(self.encoder.std)]
        if normalization == [IMAGENET_PROCESSOR["image_mean"], IMAGENET_PROCESSOR["image_std"]]:
            return weights
        return weights._replace(fingerprint=compute_hash(weights.fingerprint, normalization))

    @functools.cached_property
    def _text_encoder(self) -> tuple[Callable[[str], list[int]], BatchRunner]:
        tower = self.architecture.text
        assert tower
        with self.checkpoint.wrap_parse_errors():
            module = tower.build_module(self._config, self._precision)
        tokenize = load_tokenizer(self.checkpoint, module.length)
        weights = self._load_weights(tower, module, (1, module.length, module.config.width))
        return tokenize, BatchRunner(_apply_module, _tune_module(module), weights.params)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return features `[n, d]`. The texts are lowercased, as they were in training."""
        tokenize, apply_tower = self._text_encoder
        batches = []
        for batch in itertools.batched(texts, _TEXT_BATCH_SIZE):
            token_ids = np.array([tokenize(text.lower()) for text in batch])
            unique_ids, inverse = np.unique(token_ids, return_inverse=True)
            with self.checkpoint.wrap_parse_errors():
                embeddings = read_rows(self._weight_paths, self.architecture.token_table, unique_ids.tolist())
            batches.append(apply_tower(embeddings[inverse.reshape(token_ids.shape)]))
        return np.concatenate(batches)
