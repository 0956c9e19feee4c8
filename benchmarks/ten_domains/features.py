"""Computes the domains' features, and reads their file.

The keys are DOMAIN/class_names, DOMAIN/{train,test}_y and, for each block of the backbone's feature vector,
DOMAIN/BLOCK/{train_x,test_x,class_vectors}. train_x is [n, views, d] or [n, d]; class_vectors is optional.
"""

from typing import NamedTuple

import numpy as np

from kshot_jax.array_ops import l2_normalize
from kshot_jax.backbones import ensemble
from kshot_jax.backbones.embedding import embed_files, raise_if_unreadable
from kshot_jax.backbones.text import embed_names
from kshot_jax.errors import InputError
from kshot_jax.io.archive import load_arrays

PHOTOS_PER_CLASS = {"train": 8, "test": 10}
ENSEMBLE_COLUMNS = {"siglip2": slice(0, 768), "dinov2": slice(768, 1152), "colour": slice(1152, None)}


class Domain(NamedTuple):
    class_names: list[str]
    train: np.ndarray  # [n, views, d]
    train_y: np.ndarray
    test: np.ndarray  # [m, d]
    test_y: np.ndarray
    names: np.ndarray  # Text embeddings [classes, d]; zeros if the backbone has no text encoder.


def embed_domains(directory, backbone):
    """Return the file's arrays for `directory`/DOMAIN/{train,test}/CLASS/."""
    arrays = {}
    blocks = ENSEMBLE_COLUMNS if backbone.name == ensemble.NAME else {"features": slice(None)}
    for domain in sorted(path.parent for path in directory.glob("*/train")):
        class_names = sorted(path.name for path in (domain / "train").iterdir() if path.is_dir())
        arrays[f"{domain.name}/class_names"] = np.array(class_names)
        embeddings = {}
        for split, count in PHOTOS_PER_CLASS.items():
            labels = {
                path: index
                for index, name in enumerate(class_names)
                for path in sorted((domain / split / name).iterdir())[:count]
            }
            result = embed_files(list(labels), backbone, all_views=split == "train")
            raise_if_unreadable(result.unreadable, len(labels))
            arrays[f"{domain.name}/{split}_y"] = np.array(list(labels.values()))
            embeddings[f"{split}_x"] = result.features
        if backbone.embed_names:
            embeddings["class_vectors"] = embed_names(class_names, backbone)
        arrays |= {
            f"{domain.name}/{block}/{key}": vectors[..., columns]
            for block, columns in blocks.items()
            for key, vectors in embeddings.items()
            if key != "class_vectors" or vectors[..., columns].any()
        }
    if not arrays:
        raise InputError(f"{directory} contains no DOMAIN/train/CLASS directories.")
    return arrays


def read_block(arrays, domain, block):
    train, test = (np.float32(arrays[f"{domain}/{block}/{split}_x"]) for split in PHOTOS_PER_CLASS)
    class_names = arrays[f"{domain}/class_names"].tolist()
    feature_count = test.shape[1]
    class_vectors = arrays.get(f"{domain}/{block}/class_vectors", np.zeros((len(class_names), feature_count)))
    return Domain(
        class_names,
        train.reshape(len(train), -1, feature_count),
        arrays[f"{domain}/train_y"],
        test,
        arrays[f"{domain}/test_y"],
        l2_normalize(np.float32(class_vectors)),
    )


def concatenate_blocks(blocks, dinov2_norm):
    """Scale and join the blocks as the default backbone does, so a file of unnormalized features works too."""
    fields = {}
    for field in ("train", "test", "names"):
        siglip, dinov2, *color = (getattr(block, field) for block in blocks)
        fields[field] = np.concatenate([l2_normalize(siglip), dinov2_norm * l2_normalize(dinov2), *color], axis=-1)
    return blocks[0]._replace(**fields)


def read_domains(source, load_backbone, dinov2_norm=ensemble.BLOCKS[1].norm, with_color=True):
    """Return the domains by name, from a features file or a directory. Only a directory calls `load_backbone`."""
    arrays = embed_domains(source, load_backbone()) if source.is_dir() else load_arrays(source)[0]
    domains = {}
    for name in sorted(key.split("/")[0] for key in arrays if key.endswith("/class_names")):
        block_names = [block for block in (*ENSEMBLE_COLUMNS, "features") if f"{name}/{block}/train_x" in arrays]
        blocks = [read_block(arrays, name, block) for block in block_names if with_color or block != "colour"]
        domains[name] = concatenate_blocks(blocks, dinov2_norm) if len(blocks) > 1 else blocks[0]
    if len(domains) < 2:
        raise InputError(f"{source} must contain at least 2 domains for leave-one-out tuning, got {len(domains)}.")
    return domains
