"""Detection of copies of an image that were resized, recompressed or converted to another format.

A hash has a coarse part, which finds candidates, and a detail grid, which verifies them. Recompression adds noise
throughout the grid, whereas a scratch or a small animal in a fixed camera's frame changes a few cells by much more.
Model files store the grid only modulo 32 gray levels: that preserves small differences and omits the thumbnail.
"""

import base64
import hashlib
import itertools
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image

from kshot_jax.data.images import read_exif

_COARSE_SIDE = 16
_COLOR_SIDE = 4
_DETAIL_SIDE = 32
_PROJECTION_COUNT = 47
# The layout of a hash: the contrast, the projections, two digests (0 if unknown) and the detail grid.
_COARSE_LENGTH = 1 + _PROJECTION_COUNT
_PROJECTIONS = slice(1, _COARSE_LENGTH)
_CAPTURE_DIGEST = _COARSE_LENGTH
_ENCODING_DIGEST = _COARSE_LENGTH + 1
_DETAIL = slice(_COARSE_LENGTH + 2, None)
HASH_LENGTH = _DETAIL.start + _DETAIL_SIDE**2

_DETAIL_STEP = 1 / 8  # in gray levels; exact in float16 below 256
_DETAIL_MODULUS = 256 * _DETAIL_STEP
_MAX_CANDIDATE_COUNT = 32


def _make_projection_matrix() -> np.ndarray:
    """Derive random signs from SHAKE-256, because hashes are stored and NumPy's random streams may change."""
    input_count = _COARSE_SIDE**2 + 2 * _COLOR_SIDE**2
    digest = hashlib.shake_256(b"kshot_jax sketch").digest(input_count * _PROJECTION_COUNT)
    bits = np.frombuffer(digest, np.uint8).reshape(input_count, _PROJECTION_COUNT) & 1
    return (2.0 * bits - 1) / np.sqrt(_PROJECTION_COUNT)


_PROJECTION_MATRIX = _make_projection_matrix()


def _compute_digest(value: object) -> int:
    """Return an integer in 1..2047, which float16 holds exactly, or 0 if `value` is None."""
    return 0 if value is None else zlib.crc32(repr(value).encode()) % 2047 + 1


def _compute_detail_grid(image: Image.Image) -> np.ndarray:
    """Return the quantized mean luma of each cell, without the padding of a JPEG that was decoded at a reduced size."""
    left, top, right, bottom = image.info.get("margins", (0, 0, 0, 0))
    box = (left, top, image.width - right, image.height - bottom)
    grid = image.convert("F").resize((_DETAIL_SIDE, _DETAIL_SIDE), Image.Resampling.BILINEAR, box)
    return np.round(np.asarray(grid) / _DETAIL_STEP) * _DETAIL_STEP


def compute_perceptual_hash(image: Image.Image) -> np.ndarray:
    """Return the float16 hash `[HASH_LENGTH]` of an image from `decode_image`."""
    thumbnail = image.resize((_COARSE_SIDE, _COARSE_SIDE), Image.Resampling.BILINEAR, reducing_gap=3).convert("YCbCr")
    luma = np.asarray(thumbnail, float)[..., 0] - 128
    chroma = np.asarray(thumbnail.reduce(_COARSE_SIDE // _COLOR_SIDE), float)[..., 1:] - 128
    # Scaled so that distances are RMS differences in gray levels. JPEG preserves chroma less well, so it counts half.
    projections = np.concatenate([luma.ravel() / _COARSE_SIDE, chroma.ravel() / _COLOR_SIDE / 2]) @ _PROJECTION_MATRIX
    capture_time = read_exif(image).get(ExifTags.Base.DateTimeOriginal) if "exif" in image.info else None
    digests = [_compute_digest(capture_time), _compute_digest(image.info.get("encoding"))]
    return np.concatenate([[luma.std()], projections, digests, _compute_detail_grid(image).ravel()]).astype(np.float16)


def encode_perceptual_hash(perceptual_hash: np.ndarray) -> str:
    """Return the coarse part in hexadecimal, a colon, and the digests and the detail grid's residues in base64."""
    values = perceptual_hash.astype("<f2")
    residues = (values[_DETAIL] % _DETAIL_MODULUS / _DETAIL_STEP).astype(np.uint8)
    detail = base64.b64encode(values[_COARSE_LENGTH : _DETAIL.start].tobytes() + residues.tobytes())
    return f"{values[:_COARSE_LENGTH].tobytes().hex()}:{detail.decode()}"


def decode_perceptual_hash(text: str) -> np.ndarray:
    """Invert `encode_perceptual_hash`. Hashes from version 0.2.0 have only the coarse part; the rest is then NaN."""
    coarse_text, _, detail_text = text.partition(":")
    coarse = np.frombuffer(bytes.fromhex(coarse_text), "<f2")
    if coarse.shape != (_COARSE_LENGTH,) or not np.isfinite(coarse).all():
        raise ValueError(f"a perceptual hash must start with {_COARSE_LENGTH} finite numbers")
    perceptual_hash = np.full(HASH_LENGTH, np.nan, np.float16)
    perceptual_hash[:_COARSE_LENGTH] = coarse
    if detail_text:
        detail = base64.b64decode(detail_text)
        perceptual_hash[_COARSE_LENGTH : _DETAIL.start] = np.frombuffer(detail, "<f2", count=2)
        perceptual_hash[_DETAIL] = np.frombuffer(detail, np.uint8, offset=4) * _DETAIL_STEP
    return perceptual_hash


def _verify_candidates(perceptual_hash: np.ndarray, candidates: np.ndarray, is_distant: np.ndarray) -> np.ndarray:
    """Return which `candidates` differ from a computed (not decoded) hash only by resampling and compression noise."""
    from scipy.ndimage import morphological_gradient

    detail = perceptual_hash[_DETAIL].astype(np.float32)
    residuals = candidates[:, _DETAIL] - detail
    residuals -= _DETAIL_MODULUS * np.round(residuals / _DETAIL_MODULUS)
    deviations = np.abs(residuals - np.median(residuals, axis=1, keepdims=True))
    # Resampling errors grow with the local gradient. benchmarks/duplicates.py measures the effect of these constants.
    weights = 1 + morphological_gradient(detail.reshape(_DETAIL_SIDE, _DETAIL_SIDE), size=3).ravel() / 100
    noise_levels = np.quantile(deviations / weights, 0.9, axis=1, keepdims=True)
    has_local_change = (deviations > 1 + 6 * noise_levels * weights).any(axis=1)
    # Above this noise level the test accepts almost any residue, so the coarse distance alone must suffice.
    is_other_scene = is_distant & ~(noise_levels[:, 0] <= 1.5)
    # Saving again at the same size and quality is almost lossless, so sensor noise reveals another exposure.
    has_same_encoding = (candidates[:, _ENCODING_DIGEST] == perceptual_hash[_ENCODING_DIGEST]) & (
        perceptual_hash[_ENCODING_DIGEST] > 0
    )
    has_sensor_noise = has_same_encoding & (np.mean(deviations > 0, axis=1) > 2 / 3)
    capture_digests = candidates[:, _CAPTURE_DIGEST]
    has_other_capture_time = (np.minimum(capture_digests, perceptual_hash[_CAPTURE_DIGEST]) > 0) & (
        capture_digests != perceptual_hash[_CAPTURE_DIGEST]
    )
    # Every comparison with NaN is False, so a hash without a detail grid is accepted unless it is distant.
    return ~(has_local_change | is_other_scene | has_sensor_noise | has_other_capture_time)


def _compare_hashes(
    hashes: np.ndarray, others: np.ndarray, labels: Sequence[object] | None, other_labels: Sequence[object] | None
) -> list[dict[int, bool]]:
    """Return, for each row of `hashes`, its candidates in `others`, nearest first, and whether each is a copy."""
    from scipy.spatial import KDTree

    # Saving again moves the coarse part by about one gray level, and another scene by five or more. Images with low
    # contrast are closer to each other, so their tolerance is smaller. Candidates may be three times as distant.
    tolerances = np.clip(hashes[:, 0].astype(float) / 8, 0.5, 3)
    distances, neighbors = KDTree(others[:, _PROJECTIONS].astype(float)).query(
        hashes[:, _PROJECTIONS].astype(float), _MAX_CANDIDATE_COUNT, distance_upper_bound=3 * tolerances.max()
    )
    results = []
    for row, tolerance in enumerate(tolerances):
        is_candidate = distances[row] <= 3 * tolerance
        if others is hashes:
            is_candidate &= neighbors[row] != row
        if labels is not None and other_labels is not None:
            is_candidate[is_candidate] = [other_labels[index] == labels[row] for index in neighbors[row, is_candidate]]
        candidates = neighbors[row, is_candidate]
        is_distant = distances[row, is_candidate] > tolerance
        is_copy = _verify_candidates(hashes[row], others[candidates], is_distant).tolist() if len(candidates) else []
        results.append(dict(zip(candidates.tolist(), is_copy, strict=True)))
    return results


def has_duplicate_in(
    hashes: np.ndarray,
    stored_hashes: np.ndarray,
    labels: Sequence[object] | None = None,
    stored_labels: Sequence[object] | None = None,
) -> np.ndarray:
    """Return which `hashes` are copies of a row of `stored_hashes`. Images with different labels are never copies."""
    return np.array([any(row.values()) for row in _compare_hashes(hashes, stored_hashes, labels, stored_labels)])


def find_original_indices(hashes: np.ndarray, labels: Sequence[object] | None = None) -> np.ndarray:
    """Return the first of each row and its copies. Images with different labels are never copies."""
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(range(len(hashes)))
    is_copy = _compare_hashes(hashes, hashes, labels, labels)
    for row, candidates in enumerate(is_copy):
        for other in (other for other in candidates if candidates[other] and not groups.connected(row, other)):
            # A heavily compressed copy can match several frames, and must not join those that differ from each other.
            pairs = itertools.product(groups.subset(row), groups.subset(other))
            if all(is_copy[first].get(second, True) for first, second in pairs):
                groups.merge(row, other)
    originals = np.arange(len(hashes))
    for group in groups.subsets():
        originals[list(group)] = min(group)
    return originals
