"""The feature sets on which the hyperparameters are fitted and scored. None holds a test class of CIFAR-FS."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image
from sklearn import datasets as sklearn_datasets

from kshot_jax.array_ops import l2_normalize
from kshot_jax.backbones.ensemble import BLOCKS
from kshot_jax.data.cifar100_classes import CIFAR_FS_TEST
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.embeddings import PACKAGED_FEATURES, load_embeddings
from kshot_jax.data.episodes import group_indices_by_class

FOLD_COUNT = 5

# photos: few examples of a real domain. large: many classes. table: few features.
# novel: classes that are new to the network that embedded them.
type Kind = Literal["photos", "large", "table", "novel"]


class FeatureSet(NamedTuple):
    """One domain under one backbone, split into examples and queries."""

    domain: str
    backbone: str
    kind: Kind
    x: np.ndarray  # [n, views, d]
    y: np.ndarray
    query_x: np.ndarray  # [m, d]
    query_y: np.ndarray
    groups: list[np.ndarray]  # each class's rows of `x`
    class_vectors: np.ndarray | None = None
    trained_classes: Dataset | None = None  # of a "novel" set: the classes that the network was trained on

    @property
    def class_count(self) -> int:
        return len(self.groups)

    def merge_splits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and labels of the examples and the queries together."""
        return np.concatenate([self.x[:, 0], self.query_x]), np.append(self.y, self.query_y)


def build_feature_set(
    domain: str,
    backbone: str,
    kind: Kind,
    examples: tuple[np.ndarray, np.ndarray],
    queries: tuple[np.ndarray, np.ndarray],
    class_vectors: np.ndarray | None = None,
) -> FeatureSet:
    """Build a feature set from (features, labels) pairs."""
    x = examples[0].astype(np.float32).reshape(len(examples[0]), -1, examples[0].shape[-1])
    y = examples[1].astype(int)
    vectors = None if class_vectors is None else class_vectors.astype(np.float32)
    groups = group_indices_by_class(y, y.max() + 1)
    return FeatureSet(
        domain, backbone, kind, x, y, queries[0].astype(np.float32), queries[1].astype(int), groups, vectors
    )


def split_feature_set(
    domain: str, backbone: str, kind: Kind, x: np.ndarray, y: np.ndarray, seed: int = 0
) -> FeatureSet:
    """Build a feature set in which a random quarter of each class are the queries."""
    y = np.unique(y, return_inverse=True)[1]
    is_query = np.zeros(len(y), bool)
    for group in group_indices_by_class(y, y.max() + 1):
        is_query[np.random.default_rng(seed).permutation(group)[::4]] = True
    return build_feature_set(domain, backbone, kind, (x[~is_query], y[~is_query]), (x[is_query], y[is_query]))


def _join_blocks(blocks: dict[str, FeatureSet]) -> FeatureSet:
    """Concatenate the blocks as the default backbone does."""
    siglip = blocks["siglip2"]
    joined = {}
    for field in ("x", "query_x"):
        parts = {name: getattr(block, field) for name, block in blocks.items()}
        towers = [l2_normalize(parts.pop("siglip2")), BLOCKS[1].norm * l2_normalize(parts.pop("dinov2"))]
        joined[field] = np.concatenate([*towers, *parts.values()], axis=-1)
    padding = ((0, 0), (0, joined["x"].shape[-1] - siglip.x.shape[-1]))
    return siglip._replace(
        backbone="default", class_vectors=np.pad(l2_normalize(siglip.class_vectors), padding), **joined
    )


def load_domains(path: Path) -> Iterator[FeatureSet]:
    """Read a file of `benchmarks/domains.py embed`. Each tower is a feature set, and so is the default backbone."""
    arrays = np.load(path)
    prefixes = sorted(key.split("/")[:2] for key in arrays if key.endswith("/train_x"))
    for domain in dict.fromkeys(domain for domain, _ in prefixes):
        blocks = {}
        for block in (block for owner, block in prefixes if owner == domain):
            splits = [(arrays[f"{domain}/{block}/{s}_x"], arrays[f"{domain}/{s}_y"]) for s in ("train", "test")]
            vectors = arrays.get(f"{domain}/{block}/class_vectors")
            blocks[block] = build_feature_set(
                domain, path.stem if block == "features" else block, "photos", *splits, vectors
            )
        if blocks.keys() >= {"siglip2", "dinov2"}:
            yield _join_blocks(blocks)
        yield from (features for block, features in blocks.items() if block != "colour")


def _exclude_test_classes(data: Dataset) -> Dataset:
    return data.select_classes(np.flatnonzero(~np.isin(data.class_names, CIFAR_FS_TEST)))


def load_large(path: Path) -> FeatureSet:
    """Read an embeddings file of many classes."""
    data = load_embeddings(path)
    if data.class_vectors is not None:
        splits = [(data.x[rows], data.y[rows]) for rows in (~data.is_test, data.is_test)]
        return build_feature_set(path.stem, path.stem, "large", *splits, data.class_vectors)
    # A network's own training images would be too easy.
    data = _exclude_test_classes(data.subset(data.is_test) if data.trained_classes else data)
    return split_feature_set(path.stem, path.stem, "large", data.x, data.y)


def load_network(path: Path) -> FeatureSet:
    """Read an experiment's features.npz, whose network was trained on some of the classes."""
    data = load_embeddings(path)
    trained_names = data.trained_classes
    data = _exclude_test_classes(data.subset(data.is_test))
    is_trained = np.isin(data.class_names, trained_names)
    novel = data.select_classes(np.flatnonzero(~is_trained))
    name = path.resolve().parent.name
    features = split_feature_set(name, name, "novel", novel.x, novel.y)
    return features._replace(trained_classes=data.select_classes(np.flatnonzero(is_trained)))


def load_omniglot(
    directory: Path, pattern: str = "images_background", characters: slice = slice(0, None, 8)
) -> FeatureSet:
    """Read some of Omniglot's characters as 16 x 16 pixels, an example of poor features."""
    directories = sorted(directory.glob(f"{pattern}/*/*"))[characters]
    labels = {path: label for label, parent in enumerate(directories) for path in sorted(parent.iterdir())}
    pixels = [Image.open(path).convert("L").resize((16, 16), Image.Resampling.BOX) for path in labels]
    x = 1 - np.array(pixels).reshape(len(labels), -1) / 255
    return split_feature_set("omniglot", "pixels", "large", x, np.array(list(labels.values())))


def load_tables() -> list[FeatureSet]:
    """Return scikit-learn's small tables, and eight synthetic ones."""
    names = ("iris", "wine", "breast_cancer", "digits")
    tables = {name: getattr(sklearn_datasets, f"load_{name}")(return_X_y=True) for name in names}
    x, y = sklearn_datasets.load_diabetes(return_X_y=True)
    tables["diabetes"] = x, np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))
    for seed, (width, informative) in enumerate([(5, 3), (12, 4), (20, 8), (40, 20)]):
        weights = [0.6, 0.2, 0.1, 0.1] if seed % 2 else None
        tables[f"synthetic {seed}"] = sklearn_datasets.make_classification(
            1500,
            width,
            n_informative=informative,
            n_classes=4,
            n_clusters_per_class=1,
            weights=weights,
            random_state=seed,
        )
    for seed, (width, deviation) in enumerate([(2, 2), (3, 1), (6, 3), (16, 6)]):
        tables[f"blobs {seed}"] = sklearn_datasets.make_blobs(
            900, width, centers=5, cluster_std=deviation, random_state=seed
        )
    return [split_feature_set(name, name, "table", x, y) for name, (x, y) in tables.items()]


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that name the input files."""
    parser.add_argument("--domains", type=Path, nargs="*", default=[], help="files from benchmarks/domains.py embed")
    parser.add_argument("--embeddings", type=Path, nargs="*", default=[], help="embeddings files of many classes")
    parser.add_argument("--networks", type=Path, nargs="*", default=[], help="experiments' features.npz files")
    parser.add_argument("--omniglot", type=Path, help="the directory that holds images_background")
    parser.add_argument(
        "--input-directory",
        type=Path,
        default=Path("runs/hyperparameters"),
        help="where inputs are built, without --domains",
    )


def load_feature_sets(arguments: argparse.Namespace) -> list[FeatureSet]:
    """Load the files that the flags name or, without `--domains`, build and load all inputs."""
    if not arguments.domains:
        from tools.hyperparameter_fit.inputs import build_inputs

        vars(arguments).update(build_inputs(arguments.input_directory))
    return [
        *(features for path in arguments.domains for features in load_domains(path)),
        *map(load_large, [*arguments.embeddings, PACKAGED_FEATURES]),
        *load_tables(),
        *map(load_network, arguments.networks),
        *map(load_omniglot, [arguments.omniglot] if arguments.omniglot else []),
    ]


def assign_folds(feature_sets: list[FeatureSet]) -> dict[str, int]:
    """Return each domain's fold, assigned round-robin within each kind."""
    domains = dict.fromkeys(features.domain for features in sorted(feature_sets, key=lambda s: (s.kind, s.domain)))
    return {domain: index % FOLD_COUNT for index, domain in enumerate(domains)}
