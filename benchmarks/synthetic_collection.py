"""Writes a long-tailed synthetic collection in the layout of the default backbone's 1,176 features.

    python benchmarks/synthetic_collection.py million.npy

It also writes each row's class index to million-labels.npy, and a vector for each class's name to million-names.npy.
"""

import argparse
from pathlib import Path

import numpy as np

BLOCKS = ((768, 1.0), (408, 0.3))  # The width and the norm of each block of features.
LATENT_DIMENSION = 256
MODES_PER_CLASS = 4
MODE_SCALE = 0.7
NOISE_SCALE = 2.0
CHUNK_SIZE = 4096


def write_collection(path, row_count=1_000_000, class_count=300, dtype="float32", seed=0):
    """Write Gaussian mixtures with a power-law spectrum. The k-th class's frequency is proportional to k^-1.3."""
    rng = np.random.default_rng(seed)
    frequencies = np.arange(1, class_count + 1) ** -1.3
    labels = rng.choice(class_count, row_count, p=frequencies / frequencies.sum())
    means = rng.standard_normal((class_count, LATENT_DIMENSION), np.float32)
    modes = means[:, None] + MODE_SCALE * rng.standard_normal(
        (class_count, MODES_PER_CLASS, LATENT_DIMENSION), np.float32
    )
    feature_count = sum(width for width, _ in BLOCKS)
    spectrum = (8 + np.arange(LATENT_DIMENSION, dtype=np.float32)) ** -0.5
    mixing = spectrum[:, None] * rng.standard_normal((LATENT_DIMENSION, feature_count), np.float32)
    offset = 3 * rng.standard_normal(feature_count, np.float32)
    with path.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (row_count, feature_count)}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, row_count, CHUNK_SIZE):
            chunk = labels[start : start + CHUNK_SIZE]
            latent = modes[chunk, rng.integers(MODES_PER_CLASS, size=len(chunk))]
            rows = (latent + NOISE_SCALE * rng.standard_normal(latent.shape, np.float32)) @ mixing + offset
            for block, (_, norm) in zip(np.hsplit(rows, [BLOCKS[0][0]]), BLOCKS, strict=True):
                block *= norm / np.sqrt(np.vecdot(block, block))[:, None]
            rows.astype(dtype, copy=False).tofile(file)
    names = (means + NOISE_SCALE * rng.standard_normal(means.shape, np.float32)) @ mixing
    names[:, BLOCKS[0][0] :] = 0  # Only the first block has a text encoder.
    np.save(path.with_stem(f"{path.stem}-labels"), labels)
    np.save(path.with_stem(f"{path.stem}-names"), names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--classes", type=int, default=300)
    parser.add_argument("--dtype", choices=["float32", "float16"], default="float32")
    arguments = parser.parse_args()
    write_collection(arguments.output, arguments.rows, arguments.classes, arguments.dtype)
