import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from kshot_jax import InputError
from kshot_jax.data.frames import decode_area
from kshot_jax.data.images import read_frame
from kshot_jax.data.regions import Box, FrameCrop, Region, get_frame_key, parse_crop, parse_item
from kshot_jax.data.sources import compute_content_hash
from kshot_jax.data.views import Preprocessing, extract_region_view


def encode_image(image, image_format, orientation=1, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    buffer = io.BytesIO()
    image.save(buffer, image_format, exif=exif, **options)
    return buffer.getvalue()


@given(st.text("ab#=,1 ", min_size=1), st.lists(st.integers(2, 9999), min_size=4, max_size=4))
def test_parse_item_inverts_str(name, values):
    left, top, width, height = values
    region = Region(name, (left, top, left + width, top + height))
    assert parse_item(str(region)) == region


def test_parse_item_prefers_existing_file(tmp_path):
    path = tmp_path / "a.jpg#xywh=1,2,3,4"
    path.touch()
    assert parse_item(path) == path


def test_region_rounds_box_and_sorts_after_its_file():
    region = Region("a.jpg", np.array([-3, 0.5, 9.4, 9.6], np.float32))
    assert region.box == (0, 1, 9, 10)
    assert sorted([Path("b.jpg"), region, Path("a.jpg")]) == [Path("a.jpg"), region, Path("b.jpg")]


@pytest.mark.parametrize("box", [(0.1, 0.1, 0.9, 0.9), (5, 5, 1, 9), (1, 2, 3), (0, 0, np.nan, 5), None, "abcd"])
def test_region_rejects_invalid_box(box):
    with pytest.raises(InputError, match="box must be"):
        Region("a.jpg", box)


def test_compute_content_hash_distinguishes_boxes_and_shares_frame_key(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, content in zip(paths, [b"same", b"same", b"other"], strict=True):
        path.write_bytes(content)
    items = [paths[0], Region(paths[0], (0, 0, 5, 5)), Region(paths[0], (0, 0, 5, 6)), Region(paths[2], (0, 0, 5, 5))]
    hashes = list(map(compute_content_hash, items))
    assert len({key[:8] for key in hashes}) == 4
    assert [get_frame_key(key) == get_frame_key(hashes[0]) for key in hashes] == [True, True, True, False]
    assert compute_content_hash(Region(paths[1], (0, 0, 5, 5))) == hashes[1]


@pytest.mark.parametrize(
    ("value", "expected"),
    [("10, 20,30,40", (10, 20, 30, 40, 0, 0)), ([0, 0.25, 1, 0.5], (0, 0.25, 1, 0.5, 1, 1))],
)
def test_parse_crop_infers_unit(value, expected):
    assert parse_crop(value) == expected


@pytest.mark.parametrize("value", ["1,2,3", "30,20,10,40", "-1,0,5,5", "0.5,0.5,100,100", "0,0,inf,5", "100x50+1+1", 5])
def test_parse_crop_rejects_invalid_value(value):
    with pytest.raises(InputError, match="crop must"):
        parse_crop(value)


def test_frame_crop_scales_with_same_aspect_ratio_only():
    crop = FrameCrop(10, 20, 50, 60, 100, 80)
    assert crop.compute_box((200, 160)) == (20, 40, 100, 120)
    with pytest.raises(InputError, match="80 x 100 pixels, does not fit the crop 10,20,50,60"):
        crop.compute_box((80, 100))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_read_frame_returns_upright_size(image_format, orientation):
    content = encode_image(Image.new("RGB", (30, 20)), image_format, orientation)
    assert read_frame(content).size == ((20, 30) if orientation == 6 else (30, 20))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_area_locates_box_in_reduced_jpeg(orientation):
    rows, columns = np.mgrid[:243, :325]
    pixels = np.dstack([rows, columns * 0.7, rows * 0]).astype(np.uint8)
    content = encode_image(Image.fromarray(pixels), "JPEG", orientation, quality=95)
    box = Box(40, 64, 168, 192)
    actual = decode_area(content, box, 30)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).crop(box).reduce(4)
    assert actual.size == (32, 32)
    assert np.abs(np.asarray(actual, float) - expected).mean() < 2


def test_decode_area_keeps_resolution_of_small_box():
    content = encode_image(Image.new("RGB", (1600, 1200)), "JPEG")
    assert decode_area(content, Box(800, 600, 830, 620), 32).size == (30, 20)


@pytest.mark.parametrize("view", [Preprocessing(16, 16), Preprocessing(20, 16), Preprocessing(16, 16, whole=True)])
def test_extract_region_view_keeps_ends_of_elongated_region(view):
    pixels = np.zeros((10, 200, 3), np.uint8)
    pixels[:, :18, 0] = pixels[:, -18:, 1] = 255
    result = extract_region_view(Image.fromarray(pixels), view)
    assert result.shape == (16, 16, 3)
    assert min(result[8, 0, 0], result[8, -1, 1]) > 200
