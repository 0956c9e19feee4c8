"""A table with a column of paths and a column of labels, and optionally a directory and a bounding box."""

from collections.abc import Iterator

from kshot_jax.data.tables.annotations import make_records
from kshot_jax.data.tables.boxes import read_boxes
from kshot_jax.data.tables.columns import DIRECTORY_NAMES, find_label_column, find_path_column, is_image_path
from kshot_jax.data.tables.records import LabelRecord, Table
from kshot_jax.progress import Notify


def read_columns(
    table: Table, path_column: str, label_column: str | None, directory_column: str | None = None
) -> Iterator[LabelRecord]:
    """Yield the records of the given columns, with a box if the table has box columns."""
    for row, box in zip(table.rows, read_boxes(table), strict=True):
        path = row.get_text(path_column)
        if path and (directory := row.get_text(directory_column).rstrip("/\\")):
            path = f"{directory}/{path}"
        yield from make_records(row, path, row.cells.get(label_column) if label_column else None, box)


def _find_directory_column(table: Table, path_column: str) -> str | None:
    """Return the column of directories, if `path_column` holds bare file names that are not beside the table."""
    columns = [column for column in table.find_columns(*DIRECTORY_NAMES) if column != path_column]
    if not columns or any(map(is_image_path, table.get_values(columns[0]))):
        return None
    names = table.get_values(path_column)
    is_complete = any("/" in name or "\\" in name for name in names) or all(
        (table.path.parent / name).is_file() for name in names[:10]
    )
    return None if is_complete else columns[0]


def parse_table(table: Table, notify: Notify) -> Iterator[LabelRecord]:
    """Yield the records of any table that no other dialect matches."""
    path_column = find_path_column(table)
    label_column = find_label_column(table, path_column, notify) if table.needs_labels else None
    return read_columns(table, path_column, label_column, _find_directory_column(table, path_column))
