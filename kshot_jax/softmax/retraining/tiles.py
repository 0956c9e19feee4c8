"""The class-major data layout of multi-set retraining.

A tile pairs a block of one class's examples with the sets that contain that class. Each matrix product is then wide,
and no set's examples are gathered.
"""

import math
from typing import NamedTuple

import numpy as np

from kshot_jax.array_ops import Array

_MAX_BLOCK_SIZE = 512
_MAX_TILE_ROWS = 384


class Tiles(NamedTuple):
    """Index arrays that define the tiles."""

    block_indices: Array  # [tiles]
    set_indices: Array  # [tiles, slots]; an out-of-bounds index marks an empty slot
    labels: Array  # [tiles, slots]: the index of the block's class within each set


def build_class_blocks(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `x[n, d]` into zero-padded single-class blocks `[blocks, size, d + 1]`; also return each block's class."""
    class_sizes = np.bincount(y)
    mean_size = math.ceil(class_sizes[class_sizes > 0].mean())
    block_size = math.ceil(mean_size / math.ceil(mean_size / _MAX_BLOCK_SIZE))
    block_counts = np.ceil(class_sizes / block_size).astype(int)
    index_in_class = np.arange(len(y)) - np.repeat(np.cumsum(class_sizes) - class_sizes, class_sizes)
    destinations = np.repeat((np.cumsum(block_counts) - block_counts) * block_size, class_sizes) + index_in_class
    blocks = np.zeros((block_counts.sum() * block_size, x.shape[1] + 1), np.float32)
    blocks[destinations, :-1] = x[np.argsort(y, kind="stable")]
    blocks[destinations, -1] = 1
    return blocks.reshape(-1, block_size, x.shape[1] + 1), np.repeat(np.arange(len(class_sizes)), block_counts)


def build_tiles(chunks: np.ndarray, block_classes: np.ndarray, row_count: int, group_size: int) -> Tiles:
    """Tile each chunk of `chunks[chunks, sets, l]`, for heads whose first layer has `row_count` rows; -1 is padding.

    The result has the leading axes `[chunks, tiles]`, or `[chunks, groups, group_size]` if `group_size > 1`.
    """
    sets_per_class = np.concatenate([np.bincount(chunk[chunk >= 0]) for chunk in chunks])
    typical_set_count = math.ceil(np.quantile(sets_per_class[sets_per_class > 0], 0.9, method="higher"))
    slot_count = math.ceil(typical_set_count / math.ceil(typical_set_count * row_count / _MAX_TILE_ROWS))
    tiles_by_chunk = []
    for chunk in chunks:
        occurrences = {label: np.argwhere(chunk == label) for label in np.unique(chunk)}
        tiles_by_chunk.append(
            [
                (block_index, occurrences[label][start : start + slot_count])
                for block_index, label in enumerate(block_classes)
                for start in range(0, len(occurrences.get(label, ())), slot_count)
            ]
        )
    # Empty tiles are skipped, so a coarse count costs nothing and lets different draws of sets share one program.
    tile_count = (max(map(len, tiles_by_chunk)) // len(block_classes) + 1) * len(block_classes)
    shape = (len(chunks), math.ceil(tile_count / group_size) * group_size, slot_count)
    block_indices = np.zeros(shape[:2], np.int32)
    set_indices = np.full(shape, chunks.shape[1], np.int32)
    labels = np.zeros(shape, np.int32)
    for chunk_index, tiles in enumerate(tiles_by_chunk):
        for tile_index, (block_index, slots) in enumerate(tiles):
            block_indices[chunk_index, tile_index] = block_index
            set_indices[chunk_index, tile_index, : len(slots)] = slots[:, 0]
            labels[chunk_index, tile_index, : len(slots)] = slots[:, 1]
    leading_shape = (len(chunks), -1, group_size) if group_size > 1 else shape[:2]
    return Tiles(*(leaf.reshape(*leading_shape, *leaf.shape[2:]) for leaf in (block_indices, set_indices, labels)))
