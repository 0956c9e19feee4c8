"""Roboflow's `_classes.csv` and other one-hot tables: a column for each class, with 1 where the class applies."""

import functools
from collections.abc import Iterator

from kshot_jax.data.tables.boxes import read_boxes
from kshot_jax.data.tables.columns import LABEL_NAMES, find_label_candidates, find_path_column, is_image_path
from kshot_jax.data.tables.records import LabelRecord, Row, Table
from kshot_jax.progress import Notify

_FLAGS = {
    **dict.fromkeys(("true", "x", "yes"), True),
    **dict.fromkeys(("", "false", "no", "nan", "n/a", "na"), False),
}


@functools.lru_cache(maxsize=64)
def _parse_flag(text: str) -> bool | None:
    """Return the truth value of a cell, or None if it is not binary."""
    if text.casefold() in _FLAGS:
        return _FLAGS[text.casefold()]
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return None


def _find_class_columns(table: Table, path_column: str) -> list[str]:
    """Return the columns that are binary in the rows of images, which excludes a row of totals."""
    rows = [row for row in table.rows if is_image_path(row.get_text(path_column))] or table.rows
    return [
        column
        for column in table.columns
        if column != path_column and all(_parse_flag(row.get_text(column)) is not None for row in rows)
    ]


def _get_labels(row: Row, class_columns: list[str]) -> list[str]:
    return [column for column in class_columns if _parse_flag(row.get_text(column))]


def matches_table(table: Table) -> bool:
    """Return True if all columns that could hold labels are binary, and most labelled rows have exactly one 1."""
    if table.label_column:
        return False
    if table.path.name == "_classes.csv":
        return True
    if table.find_column(*LABEL_NAMES, "target"):
        return False
    path_column = find_path_column(table)
    candidates = find_label_candidates(table, path_column)
    if len(candidates) < 2 or not set(candidates) <= set(_find_class_columns(table, path_column)):
        return False
    label_counts = [len(_get_labels(row, candidates)) for row in table.rows]
    return label_counts.count(1) > sum(count > 1 for count in label_counts)


def parse_table(table: Table, notify: Notify) -> Iterator[LabelRecord]:
    """Yield a record for each 1, labelled with its column's title."""
    path_column = find_path_column(table)
    candidates = find_label_candidates(table, path_column)
    # A title such as `date` or `camera` is a class too if it is the only label of the rows that it marks.
    class_columns = [
        column
        for column in _find_class_columns(table, path_column)
        if column in candidates
        or not any(_get_labels(row, [column]) and _get_labels(row, candidates) for row in table.rows)
    ]
    for row, box in zip(table.rows, read_boxes(table), strict=True):
        for label in _get_labels(row, class_columns) or [""]:
            yield LabelRecord(row.location, row.get_text(path_column), label, row.cells, box)
