"""Phase 1: converts images to features, with a pretrained backbone or a network trained on the base classes."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from kshot_jax.backbones.embedding import embed
from kshot_jax.backbones.network import Network, load_network
from kshot_jax.backbones.recipes import Recipe
from kshot_jax.backbones.registry import Backbone, create_network_backbone
from kshot_jax.backbones.text import embed_names
from kshot_jax.backbones.training import train_network
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.images import read_image
from kshot_jax.data.intensity_calibration import calibrate_views
from kshot_jax.data.splits import ClassSplit
from kshot_jax.data.views import Preprocessing
from kshot_jax.errors import InputError
from kshot_jax.experiment.cache import Arrays, StageCache, name_by_index
from kshot_jax.experiment.config.settings import needs_class_vectors
from kshot_jax.experiment.stages.finetune import finetune_network
from kshot_jax.experiment.stages.networks import find_packaged_network, load_or_train_network, select_training_data
from kshot_jax.experiment.stages.sources import load_configured_backbone
from kshot_jax.io.paths import compute_hash
from kshot_jax.parallel import count_usable_cores
from kshot_jax.progress import create_progress_bar

_PIXELS_PER_CACHE_ENTRY = 2**24


def _load_pixels(images: np.ndarray, view: Preprocessing) -> np.ndarray:
    """Convert image paths `[n]` or pixels `[n, height, width, 3]` to pixels `[n, crop, crop, 3]`."""
    if images.shape[1:3] == (view.crop, view.crop):
        return images
    if images.ndim == 4 and images.shape[1] == images.shape[2] < view.resize == view.crop:
        # PyTorch's bicubic upsampling is sharper than Pillow's on such small images.
        shape = (len(images), view.crop, view.crop, 3)
        upsampled = jax.image.resize(images.astype(np.float32), shape, "bicubic-pytorch", antialias=False)
        return np.asarray(upsampled).round().clip(0, 255).astype(np.uint8)
    if images.ndim == 1:
        (view,) = calibrate_views([view], images.tolist())

    def load_image(image: np.ndarray) -> np.ndarray:
        try:
            return read_image(image if image.ndim else str(image), view)
        except InputError as error:
            raise InputError(f"Cannot read {image}: {error}.") from error

    with ThreadPoolExecutor(count_usable_cores()) as pool:
        return np.stack(list(pool.map(load_image, images)))


def _embed_pixels(pixels: np.ndarray, backbone: Backbone, cache: StageCache) -> np.ndarray:
    def embed_chunk(chunk: np.ndarray) -> Arrays:
        return {"x": backbone.features(_load_pixels(chunk, backbone.preprocessing))}

    chunk_size = max(_PIXELS_PER_CACHE_ENTRY // backbone.preprocessing.crop**2, 1)
    features = []
    with create_progress_bar("Embedding", len(pixels), "image") as bar:
        for chunk in np.split(pixels, range(chunk_size, len(pixels), chunk_size)):
            inputs = [backbone.fingerprint, backbone.precision, backbone.preprocessing, compute_hash(chunk)]
            features.append(cache.get_or_compute("features", inputs, functools.partial(embed_chunk, chunk))["x"])
            bar.update(len(chunk))
    return np.concatenate(features)


def _apply_backbone(backbone: Backbone, data: Dataset, cache: StageCache) -> Dataset:
    if data.x.ndim == 1:
        x = embed(data.x, backbone._replace(views=calibrate_views(backbone.views, data.x.tolist())))
    else:
        x = _embed_pixels(data.x, backbone, cache)
    return dataclasses.replace(data, x=x, trained_classes=backbone.trained_classes, head=backbone.head)


def _apply_new_top(
    config: ConfigDict, network: Network, data: Dataset, split: ClassSplit, cache: StageCache
) -> Dataset:
    """Train new dense layers on the outputs of the frozen convolutions, and return their features."""
    backbone = create_network_backbone("", network)
    embed_trunk = functools.partial(network.embed, trunk_only=True)
    trunk = backbone._replace(fingerprint=f"{backbone.fingerprint} trunk", features=embed_trunk)
    outputs = dataclasses.replace(data, x=_embed_pixels(data.x, trunk, cache))
    base = select_training_data(config, outputs, split)

    def train_top() -> Arrays:
        recipe = Recipe(config.top.epochs, "adam", learning_rate=5e-4, dropout_rate=config.top.dropout)
        architecture = dataclasses.replace(network.architecture, dense_widths=config.top.dense)
        top = train_network(base, architecture, recipe, config.network.seed)
        return {"x": top.embed(outputs.x), "head": top.head}

    settings = [network.architecture.activation, config.top.to_dict(), config.network.seed]
    arrays = cache.get_or_compute("top", [compute_hash(outputs.x, base.x, base.y), *settings], train_top)
    return dataclasses.replace(data, x=arrays["x"], head=arrays["head"], trained_classes=base.class_names)


def _load_or_finetune(config: ConfigDict, network: Network, base: Dataset, cache: StageCache) -> Network:
    leaves, structure = jax.tree.flatten(network.params)
    settings = (config.finetune.episodes, config.finetune.learning_rate, config.network.seed)
    arrays = cache.get_or_compute(
        "finetune",
        [compute_hash(*leaves, base.x, base.y), settings],
        lambda: name_by_index(*jax.tree.leaves(finetune_network(network, base, *settings).params)),
    )
    return dataclasses.replace(network, params=jax.tree.unflatten(structure, arrays.values()))


def _embed_images(config: ConfigDict, data: Dataset, split: ClassSplit, cache: StageCache) -> tuple[Dataset, str]:
    """Return the features, and a description of the model that computed them."""
    if backbone := load_configured_backbone(config):
        name = Path(backbone.name).name if Path(backbone.name).exists() else backbone.name
        if backbone.embed_names and (needs_class_vectors(config) or config.data.save_features):
            data = dataclasses.replace(data, class_vectors=embed_names(data.class_names, backbone))
        return _apply_backbone(backbone, data, cache), f"{name} at {backbone.preprocessing.crop} pixels"
    size = config.data.image_size
    data = dataclasses.replace(data, x=_load_pixels(data.x, Preprocessing(size, size)))
    if path := find_packaged_network(config, data, split):
        network = load_network(path)
        name = f"the packaged network of the '{config.network.recipe}' recipe"
    else:
        network = load_or_train_network(config, data, split)
        name = f"a '{config.network.architecture}' network trained on the base classes"
    if config.finetune.episodes:
        network = _load_or_finetune(config, network, select_training_data(config, data, split), cache)
        backbone = create_network_backbone(name, network)._replace(head=None)
        return _apply_backbone(backbone, data, cache), f"{name}, fine-tuned through the classifier"
    if config.top.dense:
        return _apply_new_top(config, network, data, split, cache), f"new layers on the convolutions of {name}"
    return _apply_backbone(create_network_backbone(name, network), data, cache), name


def extract_features(config: ConfigDict, data: Dataset, split: ClassSplit, cache: StageCache) -> Dataset:
    """Return `data` as features, multiplied by `data.feature_scale`."""
    if not data.is_features:
        data, name = _embed_images(config, data, split, cache)
        data = dataclasses.replace(data, description=f"{data.description} through {name}")
    scale = np.float32(config.data.feature_scale)
    if scale == 1:
        return data
    head = None if data.head is None else np.column_stack([data.head[:, :-1] / scale, data.head[:, -1]])
    return dataclasses.replace(data, x=scale * data.x, head=head, description=f"{data.description}, times {scale:g}")
