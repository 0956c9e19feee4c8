"""Conversion of a label cell, which may be a nested or serialized structure, to records."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from kshot_jax.data.tables.boxes import enclose_points, make_box, make_size, rotate_box
from kshot_jax.data.tables.records import LabelRecord, Row, TableBox, format_cell

# The keys that hold class names in Label Studio's results and Hugging Face's `objects`, besides `*labels`.
_LABEL_KEYS = ("choices", "label", "category", "categories", "class", "name")


def _make_label_studio_box(value: Mapping[str, Any], location: str) -> TableBox | None:
    """Return the box of a rectangle or a polygon, which Label Studio gives in percent of the upright image."""
    if "polygonlabels" in value and (points := value.get("points")):
        return enclose_points([(float(x), float(y)) for x, y in points], "percent")
    if not {"x", "y", "width", "height"} <= value.keys() or "keypointlabels" in value:
        return None
    box = make_box([value[key] for key in ("x", "y", "width", "height")], "xywh", location, "percent")
    width, height = make_size(value.get("original_width"), value.get("original_height")) or (1, 1)
    return box and rotate_box(box, float(value.get("rotation") or 0), about_center=False, aspect_ratio=width / height)


def deserialize_cell(value: object) -> object:
    """Return the list or dictionary that `value` holds as JSON or as a Python literal, or else `value`."""
    if isinstance(value, str) and (text := value.strip()).startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    return value


def _extract_labels(value: object, record: LabelRecord) -> Iterator[LabelRecord]:
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from _extract_labels(item, record)
    elif isinstance(value, Mapping):
        record = record._replace(box=_make_label_studio_box(value, record.location) or record.box)
        for key, item in value.items():
            if key == "taxonomy" and isinstance(item, list):
                for branch in filter(None, item):
                    *ancestors, leaf = map(format_cell, branch if isinstance(branch, list) else [branch])
                    yield record._replace(label=leaf, ancestors=tuple(ancestors))
            elif key in _LABEL_KEYS or str(key).endswith("labels"):
                yield from _extract_labels(item, record)
    elif label := format_cell(value):
        yield record._replace(label=label)


def make_records(row: Row, path: str, value: object, box: TableBox | None = None) -> list[LabelRecord]:
    """Return a record for each label in `value`, or one record with an empty label."""
    value = deserialize_cell(value)
    if isinstance(value, str):
        return [LabelRecord(row.location, path, format_cell(value), row.cells, box)]
    record = LabelRecord(row.location, path, "", row.cells, box)
    return list(_extract_labels(value, record)) or [record]
