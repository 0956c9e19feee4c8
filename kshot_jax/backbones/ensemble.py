"""The default backbone: SigLIP 2 for semantics and text, DINOv2 for shape and texture, and the mean chromaticity."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kshot_jax.array_ops import Array, l2_normalize
from kshot_jax.backbones.architecture import Params
from kshot_jax.backbones.backbone import Backbone, create_training_views
from kshot_jax.backbones.execution import BatchRunner
from kshot_jax.backbones.pretrained import ImageEncoder, PretrainedModel
from kshot_jax.io.paths import compute_hash

NAME = "siglip2+dinov2"
CHECKPOINTS = ("google/siglip2-base-patch16-224", "facebook/dinov2-small")


class FeatureBlock(NamedTuple):
    image_size: int  # The input size of its network.
    norm: float  # The L2 norm of its part of the feature vector.


# The fingerprint covers these four constants. `python benchmarks/domains.py balance` compares other values.
BLOCKS = (FeatureBlock(224, 1.0), FeatureBlock(154, 0.3))
# Both networks were trained to be invariant to color. A classifier that rescales each feature would give 3 features
# among 1,000 almost no weight, so the chromaticity is repeated.
COLOR_REPEATS = 8
COLOR_SCALE = 2.0


def compute_color_features(pixels: Array) -> Array:
    """Return the mean color's deviation from gray, which is independent of brightness, as `[n, 3 * COLOR_REPEATS]`."""
    mean_color = pixels.astype(np.float32).mean(axis=(1, 2)) + 1
    chromaticity = mean_color / mean_color.sum(axis=1, keepdims=True) - 1 / 3
    return chromaticity @ np.tile(np.eye(3, dtype=np.float32) * COLOR_SCALE / COLOR_REPEATS**0.5, COLOR_REPEATS)


class _MemberEncoder(NamedTuple):
    encoder: ImageEncoder
    block: FeatureBlock
    has_color: bool

    def apply(self, params: Params, pixels: jax.Array) -> jax.Array:
        size = self.block.image_size
        resized = jax.image.resize(pixels.astype(np.float32), (len(pixels), size, size, 3), "bicubic")
        features = self.block.norm * l2_normalize(self.encoder.apply(params, resized))
        return jnp.concatenate([features, compute_color_features(pixels)] if self.has_color else [features], axis=1)


def load_ensemble(precision: str) -> Backbone:
    """Return the default backbone. Its `members` are SigLIP 2, then the much cheaper DINOv2 with the color features."""
    siglip, dinov2 = (PretrainedModel(name, precision) for name in CHECKPOINTS)
    views = create_training_views(BLOCKS[0].image_size, siglip.bilinear)
    members = []
    apply_functions = []
    weight_fingerprints = []
    for model, block in zip((siglip, dinov2), BLOCKS, strict=True):
        params, fingerprint = model.load_image_weights()
        encoder = _MemberEncoder(model.encoder, block, has_color=model is dinov2)
        weight_fingerprints.append(fingerprint)
        apply_functions.append(functools.partial(encoder.apply, params))
        members.append(
            Backbone(
                f"{NAME} ({model.checkpoint.name})",
                compute_hash(fingerprint, block, encoder.has_color, COLOR_REPEATS, COLOR_SCALE),
                views,
                features=BatchRunner(_MemberEncoder.apply, encoder._replace(encoder=model.tuned_encoder), params),
                apply=apply_functions[-1],
                precision=precision,
                feature_count=model.encoder.module.config.width + (3 * COLOR_REPEATS if encoder.has_color else 0),
            )
        )

    def embed_texts(texts: Sequence[str]) -> np.ndarray:
        """Pad SigLIP 2's text features with zeros for the other member."""
        return np.pad(siglip.embed_texts(texts), ((0, 0), (0, members[1].feature_count)))

    return Backbone(
        NAME,
        compute_hash(weight_fingerprints, BLOCKS, COLOR_REPEATS, COLOR_SCALE),
        views,
        features=lambda pixels: np.concatenate([member.features(pixels) for member in members], axis=1),
        apply=lambda pixels: jnp.concatenate([apply(pixels) for apply in apply_functions], axis=1),
        embed_names=embed_texts,
        precision=precision,
        members=tuple(members),
    )
