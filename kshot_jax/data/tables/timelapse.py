"""Timelapse, for camera traps: an image is `RelativePath` joined with `File`, and the template names the rest."""

from collections.abc import Iterator

from kshot_jax.data.tables.columns import LABEL_NAMES, find_label_column, find_path_column
from kshot_jax.data.tables.plain import read_columns
from kshot_jax.data.tables.records import LabelRecord, Table
from kshot_jax.progress import Notify

_BUILT_IN_NAMES = ("rootfolder", "deleteflag", "imagequality", "utcoffset", "dark")


def matches_table(table: Table) -> bool:
    """Return True if the table has the two columns that every Timelapse export has, and they are not overridden."""
    columns = table.find_columns("file", "relativepath")
    return len(columns) == 2 and find_path_column(table) == columns[0]


def parse_table(table: Table, notify: Notify) -> Iterator[LabelRecord]:
    """Yield records labelled by `Species`, or by the template's only other field."""
    path_column, directory_column = table.find_columns("file", "relativepath")
    built_in = table.find_columns(*_BUILT_IN_NAMES)
    fields = table._replace(columns=[column for column in table.columns if column not in built_in])
    label_column = (
        find_label_column(fields, path_column, notify, ("species", *LABEL_NAMES)) if table.needs_labels else None
    )
    return read_columns(table, path_column, label_column, directory_column)
