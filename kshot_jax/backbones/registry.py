"""Loads a backbone by name: the default ensemble, a pretrained checkpoint, or a network that this project trained."""

import functools
import os
import threading
from pathlib import Path

import jax

from kshot_jax.backbones import ensemble
from kshot_jax.backbones.backbone import Backbone, create_training_views
from kshot_jax.backbones.execution import BatchRunner, select_precision
from kshot_jax.backbones.network import PACKAGED_NETWORK, Network, load_network
from kshot_jax.backbones.pretrained import ImageEncoder, PretrainedModel
from kshot_jax.data.views import Preprocessing
from kshot_jax.io.paths import PathLike, compute_hash

DEFAULT_BACKBONE = ensemble.NAME
_load_lock = threading.Lock()  # Concurrent requests must not each convert the same weights.
_load_ensemble = functools.lru_cache(maxsize=2)(ensemble.load_ensemble)


def create_network_backbone(name: str, network: Network) -> Backbone:
    return Backbone(
        name,
        compute_hash(*jax.tree.leaves(network.params), network.mirror),
        tuple(Preprocessing(round(zoom * network.image_size), network.image_size) for zoom in (1, 1.25)),
        features=network.embed,
        apply=network.apply,
        head=network.head,
        trained_classes=network.trained_classes,
    )


@functools.lru_cache(maxsize=2)
def _load_checkpoint(name: str, commit: str | None, _cache_key: str) -> Backbone:
    model = PretrainedModel(name, commit=commit)
    params, fingerprint = model.load_image_weights()
    return Backbone(
        name,
        fingerprint,
        create_training_views(model.image_size, model.bilinear),
        features=BatchRunner(ImageEncoder.apply, model.tuned_encoder, params),
        apply=functools.partial(model.encoder.apply, params),
        head=params.get("softmax_rows"),
        embed_names=model.embed_texts if model.architecture.text else None,
        crop_sizes=range(32, max(model.image_size, 224) + 1),
        commit=commit,
    )


def load_backbone(source: PathLike | Backbone, precision: str | None = None, commit: str | None = None) -> Backbone:
    """Load the default, `cifar100-cnn`, a network file, a checkpoint directory, or a hub repository at `commit`.

    `precision` applies only to the default, which otherwise uses the fastest one. All others run in float32.
    """
    if isinstance(source, Backbone):
        return source
    name = os.fspath(source)
    if name == "cifar100-cnn":
        return create_network_backbone(name, load_network(PACKAGED_NETWORK))
    if name == ensemble.NAME:
        with _load_lock:
            return _load_ensemble(precision or select_precision())
    name = str(Path(name).resolve()) if Path(name).exists() else name
    if Path(name).is_file():
        return create_network_backbone(name, load_network(name))
    with _load_lock:
        model = PretrainedModel(name, commit=commit)
        return _load_checkpoint(name, model.checkpoint.commit, model.get_cache_key())
