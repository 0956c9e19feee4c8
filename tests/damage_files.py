"""Corrupt each stored format in many ways, open it under a memory limit, and print every unexpected exception.

This is a script, so that the limit does not apply to other tests: python damage_files.py SCRATCH_DIRECTORY
"""

import copy
import functools
import io
import operator
import resource
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np

import kshot_jax as ks
from kshot_jax.backbones.network import PACKAGED_NETWORK
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.data.cifar100 import read_archive
from kshot_jax.data.embeddings import load_embeddings
from kshot_jax.io.archive import load_arrays, save_arrays
from kshot_jax.photos.prediction import predict_features

FIXTURES = Path(__file__).parent / "fixtures"
RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 12))
Y = np.arange(12) % 3
REMOVED = object()
HEADER_VALUES = (None, "x", -1, 10**12, [], REMOVED)
ARRAY_CORRUPTIONS = {
    "empty": lambda array: np.zeros(0),
    "scalar": lambda array: np.array(1.5),
    "shorter": lambda array: np.atleast_1d(array)[:-1],
    "narrower": lambda array: np.atleast_1d(array)[..., :-1],
    "extra axis": lambda array: np.stack([array, array]),
    "text": lambda array: np.full(array.shape, "x"),
    "complex": lambda array: np.full(array.shape, 1j),
    "NaN": lambda array: np.full(array.shape, np.nan),
}


def iterate_corrupt_headers(header, *key_path):
    """Yield copies of `header` with one value, at any depth, replaced or removed."""
    node = functools.reduce(operator.getitem, key_path, header)
    if not isinstance(node, dict | list):
        return
    for key in list(node) if isinstance(node, dict) else range(min(len(node), 1)):
        for value in HEADER_VALUES:
            corrupt = copy.deepcopy(header)
            parent = functools.reduce(operator.getitem, key_path, corrupt)
            if value is REMOVED:
                del parent[key]
            else:
                parent[key] = value
            yield f"{[*key_path, key]} = {value}", corrupt
        yield from iterate_corrupt_headers(header, *key_path, key)


def write_corrupt_bytes(content, target):
    """Write a corruption of `content` to `target` before each yield of its description."""
    for offset in RNG.integers(len(content), size=40):
        target.write_bytes(content[:offset])
        yield f"truncated at {offset}"
        target.write_bytes(content[:offset] + b"\xff\xfe" + content[offset + 2 :])
        yield f"overwritten at {offset}"


def write_corrupt_archives(source, target):
    """Like `write_corrupt_bytes`, and also with corrupt arrays and headers under valid checksums."""
    yield from write_corrupt_bytes(source.read_bytes(), target)
    arrays, header = load_arrays(source)
    names = list(arrays)
    for name in dict.fromkeys(names[:10] + names[-10:]):
        save_arrays(target, {key: array for key, array in arrays.items() if key != name}, header)
        yield f"{name} missing"
        for description, corrupt in ARRAY_CORRUPTIONS.items():
            save_arrays(target, arrays | {name: corrupt(arrays[name])}, header)
            yield f"{name} {description}"
    for description, corrupt_header in iterate_corrupt_headers(header):
        save_arrays(target, arrays, corrupt_header)
        yield description
    with zipfile.ZipFile(target, "w") as archive, archive.open(f"{names[-1]}.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**6,) * 2})
    yield "an array whose header declares terabytes"


def use_model(path):
    return predict_features(ks.load_model(path), X).log_probs


def use_pending_labels(path):
    return ks.load_model(path.with_suffix("")).features


def use_embeddings(path):
    dataset = load_embeddings(path)
    assert dataset.x.shape == (len(dataset.y), 12)
    assert dataset.y.max() < len(dataset.class_names)
    return dataset.x if dataset.head is None else np.append(dataset.x, dataset.head)


def use_network(path):
    backbone = load_backbone(str(path))
    assert all(isinstance(name, str) for name in backbone.trained_classes)
    side = backbone.views[0].crop
    return np.append(backbone.features(np.zeros((1, side, side, 3), np.uint8)), backbone.head)


def write_embeddings(path):
    arrays = {"train_x": X, "train_y": Y, "test_x": X, "test_y": Y, "class_names": list("abc"), "base_classes": [0, 1]}
    arrays |= {"head_weights": X[:2], "head_bias": X[0, :2], "x_scale": X[0], "x_offset": X[1]}
    save_arrays(path, arrays, {"description": "test embeddings"})


def check_corruptions(name, descriptions, use_file, target):
    """Print each corruption that raises another exception than InputError, or gives a result that is not finite."""
    rejected_count = 0
    for description in descriptions:
        try:
            assert np.isfinite(use_file(target)).all(), "not finite"
        except ks.InputError:
            rejected_count += 1
        except Exception as error:
            print(f"{name}, {description}: {error!r}"[:200])
    assert rejected_count > 50, name


def main(scratch_directory):
    target = scratch_directory / "page.kshot.pending"
    shutil.copy(FIXTURES / "release-0.2.0/page.kshot", scratch_directory)
    embeddings_path = scratch_directory / "embeddings.npz"
    write_embeddings(embeddings_path)
    tar_content = io.BytesIO()
    with tarfile.open(fileobj=tar_content, mode="w:gz") as tar:
        tar.add(embeddings_path, "train.bin")
    use_network(PACKAGED_NETWORK)  # JAX reserves its threads' memory before the limit applies.
    virtual_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (virtual_bytes + 2**30,) * 2)
    readers = {
        FIXTURES / "version-1.kshot": use_model,
        FIXTURES / "version-2.kshot": use_model,
        FIXTURES / "version-2-estimator.kshot": lambda path: ks.load_model(path).predict_proba(X),
        FIXTURES / "version-1.prior": lambda path: ks.KShotClassifier(ks.load_prior(path)).fit(X, Y).predict_proba(X),
        FIXTURES / "release-0.2.0/page.kshot.pending": use_pending_labels,
        embeddings_path: use_embeddings,
        PACKAGED_NETWORK: use_network,
    }
    for source, use_file in readers.items():
        check_corruptions(source.name, write_corrupt_archives(source, target), use_file, target)
    check_corruptions("tar", write_corrupt_bytes(tar_content.getvalue(), target), read_archive, target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
