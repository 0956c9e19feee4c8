"""Measure how often the perceptual hash takes copies, and frames with a small change, for duplicates.

python benchmarks/duplicates.py DIRECTORY... [--count 300]
"""

import argparse
import io
from collections import defaultdict

import numpy as np
from PIL import Image, ImageDraw
from results import save_table

from kshot_jax.data.directories import find_images
from kshot_jax.data.images import decode_image
from kshot_jax.data.perceptual_hash import (
    compute_perceptual_hash,
    decode_perceptual_hash,
    encode_perceptual_hash,
    has_duplicate_in,
)
from kshot_jax.report.tables import Number, Table

DECODE_SIZES = (45, 314)  # of the packaged network and of the default backbone


def encode_image(image, image_format="JPEG", quality=92):
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=quality)
    return buffer.getvalue()


def resize_image(image, factor):
    return image.resize((round(factor * image.width), round(factor * image.height)))


def draw_mark(image, rng, shape):
    """Return a copy with a line 1 pixel wide, or an ellipse 3% of the width, 70 gray levels from its background."""
    marked = image.copy()
    left, top = (rng.uniform(0.1, 0.8, 2) * image.size).astype(int).tolist()
    background = image.convert("L").getpixel((left, top))
    color = (background + 70 if background < 128 else background - 70,) * 3
    if shape == "line":
        ImageDraw.Draw(marked).line((left, top, left + 0.1 * image.width, top + 0.05 * image.height), color)
    else:
        ImageDraw.Draw(marked).ellipse((left, top, left + 0.03 * image.width, top + 0.02 * image.height), color)
    return marked


def add_noise(image, rng):
    noise = rng.normal(0, 3, (image.height, image.width, 1))
    return Image.fromarray(np.round(np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def make_variants(original, rng):
    image = Image.open(io.BytesIO(original))
    return {
        "Copy: JPEG at the same quality": encode_image(image),
        "Copy: JPEG at quality 40": encode_image(image, quality=40),
        "Copy: PNG": encode_image(image, "PNG"),
        "Copy: WebP": encode_image(image, "WEBP", 80),
        "Copy: resized to 70%": encode_image(resize_image(image, 0.7), quality=85),
        "Copy: resized to 25%": encode_image(resize_image(image, 0.25), quality=75),
        "Another frame: a scratch": encode_image(draw_mark(image, rng, "line")),
        "Another frame: a small object": encode_image(draw_mark(image, rng, "ellipse")),
        "Another frame: a scratch, at another quality": encode_image(draw_mark(image, rng, "line"), quality=75),
        "Another frame: sensor noise only": encode_image(add_noise(image, rng)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+")
    parser.add_argument("--count", type=int, default=300)
    arguments = parser.parse_args()
    rng = np.random.default_rng(1)
    results = defaultdict(list)
    for index, path in enumerate(rng.choice(find_images(arguments.directories), arguments.count, replace=False)):
        size = DECODE_SIZES[index % 2]
        original = encode_image(decode_image(path, 1000))
        stored = decode_perceptual_hash(encode_perceptual_hash(compute_perceptual_hash(decode_image(original, size))))
        for name, variant in make_variants(original, rng).items():
            variant_hash = compute_perceptual_hash(decode_image(variant, size))
            results[name].append(has_duplicate_in(variant_hash[None], stored[None])[0])
    rows = [[name, Number(np.mean(is_duplicate), ".1%")] for name, is_duplicate in results.items()]
    caption = (
        f"Each of {arguments.count} photos is compared with its variants by the perceptual hash of `kshot evaluate`. A "
        "scratch is 1 pixel wide, and a small object is 3% of the photo's width."
    )
    save_table("duplicates", "variants", Table("Duplicate detection", caption, ["Variant", "Counted as a copy"], rows))


if __name__ == "__main__":
    main()
