"""Objects that are created once for each model, and shared between threads."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import cast

from kshot_jax.backbones.backbone import Backbone
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.backbone_identity import load_matching_backbone

# The caches are outside the models, so that a model stays plain data that can be sent to another process.
_model_caches = weakref.WeakKeyDictionary[PhotoModel, tuple[threading.Lock, dict[Hashable, object]]]()
_model_caches_lock = threading.Lock()


def get_cached[T](model: PhotoModel, key: Hashable, create: Callable[[], T]) -> T:
    """Return `create()`, which is called once for each model and `key`."""
    with _model_caches_lock:
        lock, cache = _model_caches.setdefault(model, (threading.Lock(), {}))
    with lock:
        if key not in cache:
            cache[key] = create()
        return cast(T, cache[key])


def get_backbone(model: PhotoModel, location: PathLike | None = None) -> Backbone:
    """Return the model's backbone, which is loaded on first use, from `location` if it has moved."""
    key = None if location is None else os.fspath(location)
    return get_cached(model, key, lambda: load_matching_backbone(model.backbone, "model", location))
