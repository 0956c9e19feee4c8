import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from kshot_jax.data.images import decode_image
from kshot_jax.data.perceptual_hash import (
    compute_perceptual_hash,
    decode_perceptual_hash,
    encode_perceptual_hash,
    find_original_indices,
    has_duplicate_in,
)

# The hash that version 0.2.0 stored for `make_scene(0)`.
LEGACY_HASH = (
    "5d4d7841b636000058c2533d2a42663dcec3003378c5e4c216c5e043be459a4208c5dac4703b8c43dfc166bdbbc30037"
    "46c2034470c3863c16b4733cb5c516b8be4452c8f6bc1b3d26bff6b4d7435446ab382a4278bd0340c3bde8c1e03f8640"
)


def make_scene(seed):
    pixels = np.random.default_rng(seed).integers(60, 200, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((641, 483), Image.Resampling.BICUBIC)


def hash_image(image, image_format="JPEG", decode_size=45, quality=90, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=quality, **options)
    return compute_perceptual_hash(decode_image(buffer.getvalue(), decode_size))


def store_hashes(hashes):
    return np.array([decode_perceptual_hash(encode_perceptual_hash(row)) for row in hashes])


@pytest.mark.parametrize("decode_size", [45, 314])
@pytest.mark.parametrize(
    ("size", "image_format", "quality"),
    [((641, 483), "JPEG", 40), ((160, 120), "JPEG", 75), ((800, 600), "WEBP", 80), ((320, 240), "PNG", 0)],
)
def test_has_duplicate_in_finds_recompressed_and_resized_copies(decode_size, size, image_format, quality):
    scenes = [make_scene(0), make_scene(1), make_scene(2), make_scene(0).convert("L")]
    originals = np.array([hash_image(scene, decode_size=decode_size) for scene in scenes])
    copies = np.array([hash_image(scene.resize(size), image_format, decode_size, quality) for scene in scenes])
    assert has_duplicate_in(copies, store_hashes(originals[:2])).tolist() == [True, True, False, False]
    assert find_original_indices(np.vstack([originals, copies])).tolist() == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("decode_size", [45, 314])
@pytest.mark.parametrize("shape", ["scratch", "animal", "noise"])
def test_find_original_indices_separates_frames_of_fixed_camera(decode_size, shape):
    rng = np.random.default_rng(0)
    hashes = []
    for left, top in rng.integers(0, 400, (6, 2)).tolist():
        frame = make_scene(0)
        if shape == "scratch":
            ImageDraw.Draw(frame).line((left, top, left + 40, top + 15), "white")
        elif shape == "animal":
            ImageDraw.Draw(frame).ellipse((left, top, left + 12, top + 8), "black")
        else:
            frame = Image.fromarray((np.asarray(frame) + rng.normal(0, 4, (483, 641, 1))).astype(np.uint8))
        hashes.append(hash_image(frame, decode_size=decode_size))
    hashes = np.array(hashes)
    assert find_original_indices(hashes).tolist() == list(range(6))
    assert not has_duplicate_in(hashes[3:], store_hashes(hashes[:3])).any()


def test_find_original_indices_separates_capture_times():
    hashes = [hash_image(make_scene(0))]
    for time in ("12:00:00", "12:00:01"):
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2026:05:01 {time}"
        hashes.append(hash_image(make_scene(0), exif=exif))
    # The first image has no capture time, so it matches both others, and must not join them.
    assert find_original_indices(np.array(hashes)).tolist() in ([0, 0, 2], [0, 1, 0])


def test_find_original_indices_separates_labels():
    hashes = np.tile(hash_image(make_scene(0)), (3, 1))
    assert find_original_indices(hashes, ["a", "b", "a"]).tolist() == [0, 1, 0]
    assert has_duplicate_in(hashes[:2], store_hashes(hashes[:1]), ["a", "b"], ["a"]).tolist() == [True, False]


def test_find_original_indices_groups_many_identical_copies():
    assert not find_original_indices(np.tile(hash_image(make_scene(0)), (100, 1))).any()


def test_compute_perceptual_hash_aligns_rotated_jpeg_with_padding():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = hash_image(make_scene(0).transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert np.abs(rotated - compute_perceptual_hash(make_scene(0)))[-1024:].mean() < 0.5


def test_decode_perceptual_hash_reads_version_0_2_0():
    hashes = np.array([hash_image(make_scene(seed), decode_size=314) for seed in (0, 1)])
    assert has_duplicate_in(hashes, decode_perceptual_hash(LEGACY_HASH)[None]).tolist() == [True, False]


@pytest.mark.parametrize("text", ["", "zz", LEGACY_HASH[:-4], LEGACY_HASH + ":AAAA", LEGACY_HASH + ":" + "A" * 40])
def test_decode_perceptual_hash_rejects_corrupt_text(text):
    with pytest.raises(ValueError):
        decode_perceptual_hash(text)
