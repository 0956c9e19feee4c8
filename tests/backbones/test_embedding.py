import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import kshot_jax as ks
from kshot_jax.backbones import embedding
from kshot_jax.backbones.backbone import Backbone
from kshot_jax.backbones.embedding import embed_files
from kshot_jax.data.regions import FrameCrop, Region
from kshot_jax.data.sources import compute_content_hash
from kshot_jax.data.views import Preprocessing
from kshot_jax.io.paths import get_cache_directory


@pytest.fixture
def backbone(tmp_path, monkeypatch):
    """Its features are an image's mean color, and its cache is empty."""
    monkeypatch.setenv("KSHOT_CACHE_DIR", str(tmp_path / "cache"))
    features = mock.Mock(side_effect=lambda pixels: pixels.mean(axis=(1, 2), dtype=np.float32))
    return Backbone("mean color", "fingerprint", (Preprocessing(8, 8), Preprocessing(16, 8)), features)


@pytest.fixture
def paths(tmp_path, write_photos):
    return sorted(write_photos(tmp_path / "photos", "ab", 1).rglob("*.png"))


@pytest.fixture
def deep_paths(tmp_path):
    """Uniform 16-bit images on either side of the 10-bit maximum."""
    for value in (1000, 1030):
        Image.fromarray(np.full((8, 8), value, np.uint16)).save(tmp_path / f"{value}.png")
    return [tmp_path / "1000.png", tmp_path / "1030.png"]


def count_embedded_images(backbone):
    return sum(len(call.args[0]) for call in backbone.features.call_args_list)


def test_embed_caches_by_content(backbone, paths):
    expected = ks.embed([*paths, paths[0]], backbone)
    shutil.copy(paths[1], paths[0])
    np.testing.assert_array_equal(ks.embed(paths[0], backbone)[0], expected[1])
    assert count_embedded_images(backbone) == 2


@pytest.mark.parametrize("changes", [{"fingerprint": "other"}, {"precision": "bfloat16"}])
def test_embed_separates_caches_of_backbones(backbone, paths, changes):
    ks.embed(paths, backbone)
    ks.embed(paths, backbone._replace(**changes))
    assert count_embedded_images(backbone) == 4


def test_embed_rebuilds_corrupt_cache(backbone, paths):
    expected = ks.embed(paths, backbone)
    for database in get_cache_directory("embeddings").iterdir():
        database.write_bytes(b"junk" * 500)
    for _ in range(2):
        np.testing.assert_array_equal(ks.embed(paths, backbone), expected)
    assert count_embedded_images(backbone) == 4


def test_embed_files_returns_equal_results_from_cache(backbone, paths):
    computed = embed_files(paths, backbone, all_views=True, with_perceptual_hashes=True)
    cached = embed_files(paths, backbone, all_views=True, with_perceptual_hashes=True)
    assert cached.features.shape == (2, 2, 3)
    np.testing.assert_array_equal(cached.features, computed.features)
    np.testing.assert_array_equal(cached.perceptual_hashes, computed.perceptual_hashes, strict=True)


def test_embed_gives_16_bit_images_one_scale(backbone, deep_paths):
    darker, brighter = ks.embed(deep_paths, backbone)[:, 0]
    assert brighter / darker == pytest.approx(1.03, abs=0.02)


def test_embed_applies_white_level(backbone, deep_paths):
    np.testing.assert_allclose(ks.embed(deep_paths[0], backbone, white_level=2000), 127.5, atol=1)
    np.testing.assert_allclose(ks.embed(deep_paths[0], backbone, white_level=4000), 63.75, atol=1)


@pytest.mark.parametrize("white_level", [0, -1, np.nan, "4095"])
def test_embed_rejects_invalid_white_level(backbone, paths, white_level):
    with pytest.raises(ks.InputError, match="white_level must be a positive number"):
        ks.embed(paths, backbone, white_level=white_level)


def test_embed_names_unreadable_files(backbone, tmp_path):
    (tmp_path / "a.jpg").write_text("no")
    with pytest.raises(ks.InputError, match="2 of 2 images.*a.jpg: .*image.*b.jpg: .*no such file"):
        ks.embed([tmp_path / "a.jpg", tmp_path / "b.jpg"], backbone)


@pytest.fixture
def frames(tmp_path):
    """Two JPEGs of noise, large enough to be decoded at a reduced size as whole images."""
    for seed in range(2):
        pixels = np.random.default_rng(seed).integers(0, 256, (200, 300, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{seed}.jpg")
    return [tmp_path / "0.jpg", tmp_path / "1.jpg"]


def test_embed_files_decodes_frame_once_at_full_resolution(backbone, frames):
    # The boxes of the two files alternate, and fill more than one batch.
    regions = [
        Region(path, (left, top, left + 8, top + 8)) for left in range(135) for top in (0, 99) for path in frames
    ]
    with mock.patch.object(embedding, "decode_image", wraps=embedding.decode_image) as decode_image:
        result = embed_files(regions, backbone)
        embed_files(regions[::-1], backbone)
    assert decode_image.call_count == 2
    assert result.paths == regions
    images = {path: Image.open(path) for path in frames}
    expected = [np.asarray(images[region.path].crop(region.box)).mean(axis=(0, 1)) for region in regions]
    np.testing.assert_allclose(result.features, expected, atol=1e-3)


def test_embed_files_reports_unusable_regions_and_keeps_others(backbone, frames):
    box = (290, 190, 999, 999)
    sources = [Region(frames[0], (300, 0, 310, 9)), frames[0], Region("missing.jpg", box), Region(frames[0], box)]
    result = embed_files(sources, backbone)
    assert list(result.unreadable.values()) == [
        "the box is outside the image of 300 x 200 pixels",
        "there is no such file",
    ]
    assert result.hashes == [compute_content_hash(sources[1]), compute_content_hash(sources[3])]
    np.testing.assert_array_equal(result.features, ks.embed(result.paths, backbone))


def test_embed_files_crops_whole_images_only(backbone, paths):
    whole = embed_files(paths[:1], backbone).features
    crop = FrameCrop(0, 0, 0.25, 0.2, 1, 1)
    cropped = backbone.with_views(view._replace(frame_crop=crop) for view in backbone.views)
    regions = [Region(paths[0], (0, 0, 12, 8)), Region(paths[0], (30, 30, 40, 40))]
    actual = embed_files([paths[0], regions[1]], cropped).features
    np.testing.assert_array_equal(actual, embed_files(regions, backbone).features)
    assert not np.allclose(actual[0], whole[0])


def test_read_cached_features_returns_only_embedded_items(backbone, paths):
    result = embed_files(paths[:1], backbone)
    cached = embedding.read_cached_features([*map(str, range(2000)), *result.hashes], backbone)
    assert list(cached) == result.hashes
    np.testing.assert_array_equal(cached[result.hashes[0]], result.features[0])


@pytest.mark.parametrize(
    ("value", "pixel_count", "is_readable"), [(1030, 10000, True), (60000, 5, True), (3000, 200, False)]
)
def test_embed_files_rejects_image_beyond_intensity_range(backbone, tmp_path, value, pixel_count, is_readable):
    samples = np.full((100, 100), 500, np.uint16)
    samples.flat[:pixel_count] = value
    path = tmp_path / "bright.png"
    Image.fromarray(samples).save(path)
    ks.embed(path, backbone, white_level=1023)  # Clips on request, which must not fill the cache for the next call.
    result = embed_files([path], backbone.with_views(view._replace(white_level=1023.0) for view in backbone.views))
    assert bool(result.paths) == is_readable
    assert all("reach 3000, and would be clipped" in cause for cause in result.unreadable.values())
