"""Measure the accuracy on small objects in large frames, from the whole frame and from the object's box.

python benchmarks/regions.py OBJECTS BACKGROUNDS [--classes 5] [--shots 2] [--queries 6] [--side 120]

OBJECTS is a directory of class directories, and BACKGROUNDS a directory of scenes.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from results import save_table

import kshot_jax as ks
from kshot_jax.backbones.registry import DEFAULT_BACKBONE
from kshot_jax.data.directories import find_images, scan_classes
from kshot_jax.data.images import decode_image
from kshot_jax.data.label_tables import write_table
from kshot_jax.data.regions import BOX_COLUMNS
from kshot_jax.report.tables import Number, Table

FRAME_SIZE = (2048, 1536)


def write_frame(object_path, background_path, side, rng, path):
    """Paste an object, with `side` pixels on its longer side, at a random position in a scene. Return its box."""
    frame = decode_image(background_path, max(FRAME_SIZE)).resize(FRAME_SIZE)
    image = decode_image(object_path, side)
    image.thumbnail((side, side))
    left, top = rng.integers(np.subtract(FRAME_SIZE, image.size)).tolist()
    frame.paste(image, (left, top))
    frame.save(path, quality=90)
    return left, top, left + image.width, top + image.height


def write_tables(arguments, directory):
    """Write frames with a scene of their own each, and list them in train.csv and test.csv."""
    rng = np.random.default_rng(0)
    scan = scan_classes(arguments.objects)
    paths_by_class = defaultdict(list)
    for path, label in zip(scan.paths, scan.labels, strict=True):
        paths_by_class[label].append(path)
    backgrounds = iter(rng.permutation(find_images(arguments.backgrounds)))
    rows = defaultdict(list)
    for class_index, label in enumerate(rng.choice(sorted(paths_by_class), arguments.classes, replace=False).tolist()):
        paths = rng.choice(paths_by_class[label], arguments.shots + arguments.queries, replace=False)
        for index, path in enumerate(paths):
            name = f"{class_index}-{index}.jpg"
            box = write_frame(path, next(backgrounds), arguments.side, rng, directory / name)
            rows["train" if index < arguments.shots else "test"].append([name, label, *box])
    for split, split_rows in rows.items():
        write_table(directory / f"{split}.csv", ["path", "label", *BOX_COLUMNS], split_rows)


def measure_condition(directory, backbone, box_format):
    model = ks.fit_photos(directory / "train.csv", backbone=backbone, use_names=False, box_format=box_format)
    result = ks.evaluate_photos(model, directory / "test.csv", box_format=box_format)
    fractions = [result["accuracy"], *result["accuracy_interval"], result["confidence"]]
    return [result["photos"], *(Number(value, ".0%") for value in fractions), Number(result["nll"], ".2f")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objects", type=Path)
    parser.add_argument("backgrounds", type=Path)
    parser.add_argument("--classes", type=int, default=5)
    parser.add_argument("--shots", type=int, default=2)
    parser.add_argument("--queries", type=int, default=6)
    parser.add_argument("--side", type=int, default=120)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_tables(arguments, Path(directory))
        rows = [
            [name, *measure_condition(Path(directory), arguments.backbone, box_format)]
            for name, box_format in (("Whole frame", "none"), ("Box", None))
        ]
    caption = (
        f"Photos from {arguments.objects.name}, reduced to {arguments.side} pixels, are pasted at random positions "
        f"into scenes from {arguments.backgrounds.name}, enlarged to {FRAME_SIZE[0]} x {FRAME_SIZE[1]} pixels. There "
        f"are {arguments.classes} random classes with {arguments.shots} examples each, and no class names. Both rows "
        f"use the same frames and the backbone {arguments.backbone}. The boxes are exact, unlike a detector's. The "
        "bounds are a 95% Wilson interval."
    )
    columns = ["Item", "Test frames", "Accuracy", "Lower bound", "Upper bound", "Mean confidence", "NLL"]
    save_table("regions", "small-objects", Table("Small objects in large frames", caption, columns, rows))


if __name__ == "__main__":
    main()
