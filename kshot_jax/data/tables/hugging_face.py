"""Hugging Face's ImageFolder: `metadata.csv` or `metadata.jsonl`, with `file_name` relative to that file."""

from collections.abc import Iterator, Mapping

from kshot_jax.data.tables.annotations import deserialize_cell, make_records
from kshot_jax.data.tables.boxes import make_box, read_boxes
from kshot_jax.data.tables.columns import LABEL_NAMES, find_label_column
from kshot_jax.data.tables.records import LabelRecord, Table
from kshot_jax.progress import Notify

FILE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def matches_table(table: Table) -> bool:
    """Return True for a metadata file with a `file_name` column, unless another path column is requested."""
    return table.path.name in FILE_NAMES and "file_name" in table.columns and not table.path_column


def parse_table(table: Table, notify: Notify) -> Iterator[LabelRecord]:
    """Yield each image's label, or the category and COCO-style box of each of its `objects`."""
    label_column = find_label_column(table, "file_name", notify, (*LABEL_NAMES, "objects"))
    for row, row_box in zip(table.rows, read_boxes(table), strict=True):
        value = deserialize_cell(row.cells.get(label_column))
        records = make_records(row, row.get_text("file_name"), value, row_box)
        boxes = value.get("bbox") if isinstance(value, Mapping) else None
        if isinstance(boxes, list) and len(boxes) == len(records) and all(isinstance(box, list) for box in boxes):
            records = [
                record._replace(box=make_box(box, "xywh", row.location))
                for record, box in zip(records, boxes, strict=True)
            ]
        yield from records
