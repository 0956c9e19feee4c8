"""Removal of the malformed or oversized metadata for which Pillow rejects a PNG or JPEG file with valid pixels."""

import struct
import zlib
from contextlib import suppress

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_START_OF_SCAN = 0xFFDA
_JPEG_APPLICATION_MARKERS = range(0xFFE0, 0xFFF0)
_MAX_PROFILE_BYTES = 2**26
_MAX_SEGMENT_COUNT = 2**20


def strip_png_metadata(content: bytes) -> tuple[bytes, dict[str, bytes]]:
    """Return the file without its ancillary chunks, and its EXIF block and ICC profile as `Image.info` entries."""
    chunks = [PNG_SIGNATURE]
    info = {}
    offset = len(PNG_SIGNATURE)
    for _ in range(_MAX_SEGMENT_COUNT):
        if offset + 12 > len(content):
            break
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        chunk = content[offset : offset + 12 + length]
        offset += len(chunk)
        if chunk_type[:1].isupper() or chunk_type == b"tRNS":
            chunks.append(chunk)
        elif chunk_type == b"eXIf":
            info["exif"] = chunk[8:-4]
        elif chunk_type == b"iCCP" and "icc_profile" not in info:
            compressed = chunk[8:-4].partition(b"\0")[2][1:]  # Follows the profile name and the compression method.
            with suppress(zlib.error):
                info["icc_profile"] = zlib.decompressobj().decompress(compressed, _MAX_PROFILE_BYTES)
    return b"".join(chunks), info


def strip_jpeg_metadata(content: bytes) -> tuple[bytes, dict[str, bytes]]:
    """Return the file without the application segments that do not affect color, and its EXIF block."""
    segments = [JPEG_SIGNATURE]
    info: dict[str, bytes] = {}
    offset = len(JPEG_SIGNATURE)
    for _ in range(_MAX_SEGMENT_COUNT):
        if offset + 4 > len(content):
            break
        marker, length = struct.unpack_from(">HH", content, offset)
        if marker == _JPEG_START_OF_SCAN:
            break
        segment = content[offset : offset + 2 + length]
        offset += len(segment)
        is_profile = segment.startswith(b"ICC_PROFILE\0", 4) and length > 16
        is_color_transform = segment.startswith(b"Adobe", 4) and length >= 14
        if is_profile or is_color_transform or marker not in _JPEG_APPLICATION_MARKERS:
            segments.append(segment)
        elif segment.startswith(b"Exif\0\0", 4):
            info.setdefault("exif", segment[4:])
    return b"".join([*segments, content[offset:]]), info
