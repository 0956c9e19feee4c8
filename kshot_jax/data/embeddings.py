"""Embeddings files: labelled features in `.npz` format."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from kshot_jax.data.dataset import Dataset
from kshot_jax.data.splits import SourceSplit, infer_source_split
from kshot_jax.data.validation import as_features, encode_labels
from kshot_jax.errors import InputError
from kshot_jax.io.archive import load_arrays, save_arrays
from kshot_jax.io.paths import ASSETS_DIRECTORY, PathLike

PACKAGED_FEATURES = ASSETS_DIRECTORY / "cifar100-features.npz"
PART_BY_PREFIX = {"train": "train", "val": "validation", "validation": "validation", "test": "test"}


def convert_to_text(values: np.ndarray) -> np.ndarray:
    """Return `values` as strings. Floats that are all integers have no decimal point."""
    if values.dtype.kind == "f" and np.array_equal(values, np.round(values)):
        values = values.astype(int)
    return np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values.astype(str, copy=False)


def _get_class_indices(arrays: dict[str, np.ndarray], key: str, class_names: np.ndarray) -> np.ndarray:
    """Return the indices of the classes in `arrays[key]`, in which numbers are indices if `class_names` is stored."""
    values = np.ravel(arrays.get(key, np.zeros(0, int)))
    if "class_names" in arrays and values.dtype.kind in "iuf":
        indices = np.where(np.isin(values, np.arange(len(class_names))), values, -1).astype(int)
    else:
        index_by_name = {name: index for index, name in enumerate(class_names)}
        indices = np.array([index_by_name.get(name, -1) for name in convert_to_text(values)], int)
    if (indices < 0).any():
        raise InputError(f"{key} holds {values[indices < 0][0]}, which is none of the {len(class_names)} classes.")
    return indices


def get_feature_constants(arrays: dict[str, np.ndarray], key: str, feature_count: int, default: float) -> np.ndarray:
    """Return an optional array that holds one number, or one for each feature."""
    values = as_features(np.ravel(arrays.get(key, default)), key, ("numbers",))
    if len(values) not in (1, feature_count):
        raise InputError(f"{key} must hold 1 or {feature_count} numbers, got {len(values)}.")
    return values


def _read_features(arrays: dict[str, np.ndarray], prefixes: list[str]) -> np.ndarray:
    """Return the dequantized features of all parts, after validating each part's shapes."""
    parts = [as_features(arrays[f"{prefix}_x"], f"{prefix}_x") for prefix in prefixes]
    feature_count = parts[0].shape[1]
    for prefix, x in zip(prefixes, parts, strict=True):
        encode_labels(arrays[f"{prefix}_y"], f"{prefix}_y", x.shape[:1])
        if x.shape[1] != feature_count:
            raise InputError(f"{prefix}_x has {x.shape[1]} features, and train_x has {feature_count}.")
    scale = get_feature_constants(arrays, "x_scale", feature_count, 1)
    return np.concatenate(parts) * scale + get_feature_constants(arrays, "x_offset", feature_count, 0)


def _read_class_names(arrays: dict[str, np.ndarray], prefixes: list[str]) -> np.ndarray:
    """Return `class_names`, or else the distinct labels of all parts in sorted order."""
    if "class_names" in arrays:
        names = convert_to_text(arrays["class_names"].ravel())
        if len(set(names)) < len(names):
            raise InputError("class_names holds a name twice.")
        return names
    labels = [np.unique(arrays[f"{prefix}_y"]) for prefix in prefixes]
    if any(part.dtype.kind in "SU" for part in labels):
        labels = [convert_to_text(part) for part in labels]
    return convert_to_text(np.unique(np.concatenate(labels)))


def _read_head(arrays: dict[str, np.ndarray], feature_count: int) -> np.ndarray | None:
    if "head_weights" not in arrays:
        return None
    weights = as_features(arrays["head_weights"], "head_weights", ("classes", "features"))
    bias = as_features(arrays.get("head_bias", np.zeros(len(weights))), "head_bias", ("classes",))
    if weights.shape != (len(bias), feature_count):
        raise InputError(
            f"head_weights must be [classes, {feature_count}] and head_bias [classes], "
            f"got {list(weights.shape)} and {list(bias.shape)}."
        )
    return np.column_stack([weights, bias])


def _apply_stated_split(arrays: dict[str, np.ndarray], split: SourceSplit, class_names: np.ndarray) -> SourceSplit:
    """Return `split` with the file's `validation_classes` and `test_classes`, if it has them."""
    validation, test = (
        tuple(class_names[_get_class_indices(arrays, key, class_names)].tolist())
        for key in ("validation_classes", "test_classes")
    )
    if not (validation or test):
        return split
    if not test or set(validation) & set(test) or len({*validation, *test}) == len(class_names):
        raise InputError(
            "test_classes must be non-empty, disjoint from validation_classes and leave base classes; "
            f"got {len(test)} and {len(validation)} of {len(class_names)} classes."
        )
    return SourceSplit(split.is_test, validation, test)


def load_embeddings(path: PathLike) -> Dataset:
    """Read `train_x`, `train_y` and the optional arrays that docs/file-formats.md lists."""
    arrays, header = load_arrays(path)
    prefixes = [key for key in PART_BY_PREFIX if key == "train" or f"{key}_x" in arrays or f"{key}_y" in arrays]
    if missing := [f"{prefix}_{axis}" for prefix in prefixes for axis in "xy" if f"{prefix}_{axis}" not in arrays]:
        raise InputError(f"{path} has no array named {missing[0]}; it holds {', '.join(arrays) or 'none'}.")
    x = _read_features(arrays, prefixes)
    names = _read_class_names(arrays, prefixes)
    labels = [_get_class_indices(arrays, f"{prefix}_y", names) for prefix in prefixes]
    parts = np.repeat([PART_BY_PREFIX[prefix] for prefix in prefixes], list(map(len, labels)))
    split = _apply_stated_split(arrays, infer_source_split(np.concatenate(labels), parts, names.tolist()), names)
    # Classes without examples are dropped, since a split could select them.
    used_classes, y = np.unique(np.concatenate(labels), return_inverse=True)
    vectors = None
    if "class_vectors" in arrays:
        vectors = as_features(arrays["class_vectors"], "class_vectors", ("classes", "features"))
        if vectors.shape != (len(names), x.shape[1]):
            raise InputError(f"class_vectors must be [{len(names)}, {x.shape[1]}], got {list(vectors.shape)}.")
        vectors = vectors[used_classes]
    return Dataset(
        x,
        y,
        split.is_test,
        class_names=tuple(names[used_classes].tolist()),
        description=str(header.get("description", f"the embeddings in {Path(path).name}")),
        trained_classes=tuple(names[_get_class_indices(arrays, "base_classes", names)].tolist()),
        head=_read_head(arrays, x.shape[1]),
        class_vectors=vectors,
        validation_classes=split.validation_classes,
        test_classes=split.test_classes,
    )


def make_embedding_arrays(data: Dataset) -> dict[str, np.ndarray]:
    """Return the arrays of the embeddings file for `data`."""
    arrays = {"class_names": np.array(data.class_names)}
    for prefix, mask in (("train", ~data.is_test), ("test", data.is_test)):
        if mask.any():
            arrays |= {f"{prefix}_x": data.x[mask], f"{prefix}_y": data.y[mask].astype(np.int32)}
    class_lists = {
        "base_classes": data.trained_classes,
        "validation_classes": data.validation_classes,
        "test_classes": data.test_classes,
    }
    for key, names in class_lists.items():
        if present := [name for name in names if name in data.class_names]:
            arrays[key] = np.array(present)
    if data.class_vectors is not None:
        arrays["class_vectors"] = data.class_vectors
    if data.head is not None:
        arrays |= {"head_weights": data.head[:, :-1], "head_bias": data.head[:, -1]}
    return arrays


def save_embeddings(path: PathLike, data: Dataset, quantise: bool = False) -> None:
    """Write `data` as an embeddings file. `quantise` stores each feature in one byte, between its own extremes."""
    scaling = {}
    if quantise:
        offset = data.x.min(axis=0)
        scale = np.maximum(np.ptp(data.x, axis=0), 1e-12) / 255
        scaling = {"x_offset": offset, "x_scale": scale}
        data = replace(data, x=np.round((data.x - offset) / scale).astype(np.uint8))
    save_arrays(path, make_embedding_arrays(data) | scaling, {"description": data.description}, compress=quantise)
