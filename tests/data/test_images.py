"""Files as microscopes, editors and phones write them decode like their clean copies."""

import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from kshot_jax import InputError
from kshot_jax.data import images
from kshot_jax.data.images import decode_image, read_exif, read_image
from kshot_jax.data.intensity_calibration import calibrate_views
from kshot_jax.data.sources import InMemoryImage
from kshot_jax.data.views import Preprocessing

pytestmark = pytest.mark.filterwarnings("error")
GRAY = np.add.outer(np.arange(48) * 4, np.arange(64)).astype(np.uint8)
COLOR = np.stack([GRAY, GRAY[::-1], 255 - GRAY], axis=-1)
VIEW = Preprocessing(32, 32)
HEIC_PATH = Path(__file__).parents[1] / "fixtures/gradient.heic"
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
BGR_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, image_format, **options)
    return buffer.getvalue()


def compute_error(source, expected):
    return np.abs(np.asarray(decode_image(source, 1000), float) - np.atleast_3d(expected)).mean()


def make_png_chunk(chunk_type, body):
    return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))


def encode_16_bit_color_png(samples):
    """Pillow cannot write this format."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    header = make_png_chunk(b"IHDR", struct.pack(">IIBBBBB", samples.shape[1], len(samples), 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + make_png_chunk(b"IDAT", zlib.compress(rows)) + make_png_chunk(b"IEND", b"")


def scale_to_depth(samples, bit_depth):
    return np.round(samples / 255 * (2**bit_depth - 1)).astype(np.uint16)


def make_exif(*entries):
    body = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + body + bytes(4)


ROTATED_EXIF = make_exif((274, 3, 1, b"\x06"))


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        *((image_format, "RGB") for image_format in ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM")),
        ("JPEG", "CMYK"),
        *(("PNG", mode) for mode in "PL1"),
    ],
)
def test_decode_image_reads_format(image_format, mode):
    image = Image.fromarray(COLOR).convert(mode)
    assert compute_error(encode_image(image, image_format), np.asarray(image.convert("RGB"))) < 4


def test_decode_image_reads_heic():
    pytest.importorskip("pillow_heif")
    gray = np.add.outer(np.arange(64) * 3, np.arange(64))
    assert compute_error(HEIC_PATH, np.stack([gray, gray.T, 255 - gray], axis=-1)) < 4


def test_decode_image_names_missing_heic_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    images._register_heic_decoder.cache_clear()
    with pytest.raises(InputError, match="pip install pillow-heif"):
        decode_image(HEIC_PATH, 32)


def test_decode_image_rejects_raw_file(tmp_path):
    (tmp_path / "camera.NEF").write_bytes(encode_image(COLOR, "TIFF"))
    with pytest.raises(InputError, match="RAW"):
        decode_image(tmp_path / "camera.NEF", 8)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_decode_image_infers_bit_depth(bit_depth):
    assert compute_error(encode_image(scale_to_depth(GRAY, bit_depth), "PNG"), GRAY) < 0.5
    assert compute_error(encode_image(scale_to_depth(GRAY, bit_depth), "TIFF"), GRAY) < 0.5
    assert compute_error(encode_16_bit_color_png(scale_to_depth(COLOR, bit_depth)), COLOR) < 0.5


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("compression", [1, 8])
def test_decode_image_reads_12_bit_color_tiff(byte_order, compression):
    pixels = scale_to_depth(COLOR, 12).astype(f"{byte_order}u2").tobytes()
    pixels = zlib.compress(pixels) if compression == 8 else pixels
    tags = {256: 64, 257: 48, 258: 16, 259: compression, 262: 2, 273: 200, 277: 3, 278: 48, 279: len(pixels)}
    entries = b"".join(struct.pack(f"{byte_order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HIH", 42, 8, len(tags)) + entries
    assert compute_error(header.ljust(200, b"\0") + pixels, COLOR) < 0.5


def test_decode_image_keeps_upscaled_dark_image_dark():
    assert compute_error(encode_image(GRAY // 5 * np.uint16(257)), GRAY // 5) < 0.5


@pytest.mark.parametrize(
    "samples",
    [
        *(GRAY.astype(np.int32) * factor for factor in (1, 16, 2**20)),
        GRAY.astype(np.int32) * 8 - 1000,
        *(GRAY / np.float32(divisor) for divisor in (1, 250, 255, 1e6)),
    ],
)
def test_decode_image_scales_integer_and_float_tiff(samples):
    if samples.dtype.kind == "f":
        samples = samples.copy()
        samples[0, :3] = np.nan, np.inf, -np.inf
    assert compute_error(encode_image(samples, "TIFF"), GRAY) < 3


def make_frame(peak, dtype=np.uint16):
    return (GRAY / GRAY.max() * peak).astype(dtype)


@pytest.mark.parametrize(
    "encode",
    [
        encode_image,
        lambda frame: encode_image(frame, "TIFF"),
        lambda frame: encode_16_bit_color_png(np.dstack([frame] * 3)),
    ],
)
def test_calibrate_views_gives_frames_one_scale(tmp_path, encode):
    peaks = [200, 1000, 1030, 4000]
    paths = [tmp_path / f"frame{peak}" for peak in peaks]
    for path, peak in zip(paths, peaks, strict=True):
        path.write_bytes(encode(make_frame(peak)))
    (view,) = calibrate_views([VIEW], paths[1:3])
    brightest = [np.asarray(decode_image(path, 32, view.intensity_range)).max() for path in paths]
    assert brightest == [12, 62, 64, 249]


def test_calibrate_views_keeps_existing_levels():
    views = (VIEW._replace(white_level=1023),)
    assert calibrate_views(views, [InMemoryImage("frame", make_frame(60000))]) == views


def test_calibrate_views_ignores_8_bit_and_unreadable_images(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_image(COLOR))
    (tmp_path / "b.png").write_bytes(b"corrupt")
    assert calibrate_views([VIEW], [*tmp_path.iterdir(), tmp_path / "missing.png"]) == (VIEW,)


def test_calibrate_views_gives_float_frames_one_scale():
    frames = [make_frame(peak, np.float32) for peak in (0.04, 0.8)]
    (view,) = calibrate_views([VIEW], [InMemoryImage("frame", frame) for frame in frames])
    assert [np.asarray(decode_image(frame, 32, view.intensity_range)).max() for frame in frames] == [10, 204]


@pytest.mark.parametrize(("samples", "white_level"), [(GRAY, 4095), (GRAY / 255, 4095), (GRAY.astype(int), 1)])
def test_read_image_ignores_levels_of_other_sample_type(samples, white_level):
    np.testing.assert_array_equal(read_image(samples, VIEW._replace(white_level=white_level)), read_image(GRAY, VIEW))


@pytest.mark.parametrize(
    "content",
    [
        encode_image(COLOR[..., ::-1], "JPEG", icc_profile=BGR_PROFILE),
        encode_image(COLOR[..., ::-1], "TIFF", icc_profile=BGR_PROFILE),
        encode_image(np.dstack([COLOR[..., ::-1], np.full_like(GRAY, 255)]), icc_profile=BGR_PROFILE),
        encode_image(COLOR[..., ::-1], icc_profile=BGR_PROFILE + bytes(2**21)),
    ],
    ids=["jpeg", "tiff", "png with alpha", "png with a 2 MB profile"],
)
def test_decode_image_applies_color_profile(content):
    assert compute_error(content, COLOR) < 2


@pytest.mark.parametrize(
    ("pixels", "profile"),
    [(COLOR, SRGB_PROFILE), (COLOR, b"corrupt"), (GRAY, BGR_PROFILE)],
    ids=["srgb", "corrupt", "mode"],
)
def test_decode_image_ignores_inapplicable_profile(pixels, profile):
    assert compute_error(encode_image(pixels, icc_profile=profile), pixels) == 0


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_decode_image_applies_orientation(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert compute_error(encode_image(np.rot90(COLOR), image_format, exif=exif), COLOR) < 4


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "tag", [(282, 2, 3, b"72"), (282, 1, 1, b"H"), (282, 2, 2, b"7"), (34665, 2, 3, b"no"), (271, 5, 9, b"\xff" * 4)]
)
def test_decode_image_applies_orientation_beside_mistyped_tag(image_format, tag):
    exif = make_exif((274, 3, 1, b"\x06"), (296, 3, 1, b"\x02"), tag)
    assert compute_error(encode_image(np.rot90(COLOR), image_format, exif=exif), COLOR) < 3


def test_decode_image_skips_oversized_or_corrupt_metadata():
    text = PngImagePlugin.PngInfo()
    text.add_text("history", "x" * 2**21, zip=True)
    png = encode_image(COLOR)
    jpeg = encode_image(COLOR, "JPEG")
    for content in (
        encode_image(np.rot90(COLOR), pnginfo=text, exif=ROTATED_EXIF),
        png[:-12] + make_png_chunk(b"zTXt", b"history\0\0" + zlib.compress(bytes(2**21))) + png[-12:],
        png[:33] + make_png_chunk(b"tEXt", b"a\0b")[:-1] + b"?" + png[33:],
        png[:33] + make_png_chunk(b"pHYs", b"\0") + png[33:],
        encode_image(COLOR, exif=b"garbage"),
        jpeg[:2] + b"\xff\xe2\x00\x0eICC_PROFILE\0" + jpeg[2:],
        jpeg[:2] + b"\xff\xed\x00\x16Photoshop 3.0\08BIM\x04\x04" + jpeg[2:],
    ):
        assert compute_error(content, COLOR) < 2


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_decode_image_reads_jpeg_without_end_marker(options):
    content = encode_image(np.rot90(COLOR), "JPEG", exif=ROTATED_EXIF, **options)
    assert compute_error(content[:-2], np.asarray(decode_image(content, 1000))) == 0


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("length", [0, 10, -100, -40])
def test_decode_image_rejects_truncated_file(image_format, length):
    with pytest.raises(InputError):
        decode_image(encode_image(COLOR, image_format)[:length], 32)


def test_decode_image_composites_transparency_on_white():
    assert compute_error(encode_image(np.dstack([COLOR, np.zeros_like(GRAY)])), 255) == 0
    assert compute_error(encode_image(Image.new("P", (9, 9)), "GIF", transparency=0), 255) == 0


def test_read_image_equals_resizing_then_cropping():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 131, 3), np.uint8))
    expected = np.asarray(image.resize((69, 40), Image.Resampling.BICUBIC), int)[4:36, 18:50]
    assert np.abs(read_image(image, Preprocessing(40, 32)) - expected).max() <= 1


def test_read_image_accepts_200_megapixels():
    assert (read_image(encode_image(Image.new("L", (16320, 12240), 90), "JPEG"), VIEW) == 90).all()


def test_read_image_rejects_decompression_bomb():
    content = encode_image(COLOR)
    header = make_png_chunk(b"IHDR", struct.pack(">II", 60000, 60000) + content[24:29])
    with pytest.raises(InputError, match="over the limit"):
        read_image(content[:8] + header + content[33:], VIEW)


def test_read_exif_merges_directories(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "Trailcam"
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2026:05:01 12:00:00"
    (tmp_path / "a.jpg").write_bytes(encode_image(COLOR, "JPEG", exif=exif))
    tags = read_exif(tmp_path / "a.jpg")
    assert (tags[ExifTags.Base.Make], tags[ExifTags.Base.DateTimeOriginal]) == ("Trailcam", "2026:05:01 12:00:00")
