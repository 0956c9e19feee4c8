"""The options that say how to read a table's paths, labels and boxes, and `--crop`."""

import argparse
from collections.abc import Callable
from pathlib import Path

from kshot_jax.data.tables.records import BOX_FORMATS, BOX_UNITS, TableOptions


def add_table_options(add: Callable[..., object], takes_labels: bool = True) -> None:
    """Declare the fields of `TableOptions`."""
    add("--path-column", metavar="NAME", help="the column of a table that holds the photos' paths")
    if takes_labels:
        add("--label-column", metavar="NAME", help="the column or Label Studio control that holds the labels")
    add("--images", dest="image_directory", type=Path, metavar="DIR", help="the directory that holds a table's photos")
    add(
        "--box-format",
        choices=BOX_FORMATS,
        help="the order of a box's coordinates (default: by the column titles); none uses whole photos",
    )
    add("--box-units", choices=BOX_UNITS, help="the unit of a box's coordinates (default: by their values)")
    add(
        "--min-confidence",
        type=float,
        metavar="P",
        help="use MegaDetector's detections from this confidence (default: the file's typical threshold)",
    )


def get_table_options(arguments: argparse.Namespace) -> TableOptions:
    """Return the values of the options that `add_table_options` declared."""
    return TableOptions(
        arguments.path_column,
        getattr(arguments, "label_column", None),
        arguments.image_directory,
        arguments.box_format,
        arguments.box_units,
        arguments.min_confidence,
    )


def add_crop_option(add: Callable[..., object]) -> None:
    """Declare `--crop`, whose text `photos.examples.apply_crop` takes."""
    add(
        "--crop",
        metavar="LEFT,TOP,RIGHT,BOTTOM",
        help="use only this part of every photo, in pixels or in fractions from 0 to 1; a model keeps it",
    )
