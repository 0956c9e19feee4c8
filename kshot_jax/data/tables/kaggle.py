"""Kaggle competitions: an `id` column holds file names without an extension, and the images are in `train/`."""

from collections.abc import Iterator

from kshot_jax.data.tables import plain, roboflow
from kshot_jax.data.tables.columns import ID_NAMES, PATH_NAMES, find_image_columns
from kshot_jax.data.tables.records import LabelRecord, Table
from kshot_jax.progress import Notify


def matches_table(table: Table) -> bool:
    """Return True if an id is the only reference to the images."""
    has_paths = table.path_column or table.find_column(*PATH_NAMES) or find_image_columns(table)
    return not has_paths and table.find_column(*ID_NAMES) is not None


def parse_table(table: Table, notify: Notify) -> Iterator[LabelRecord]:
    """Yield records with the ids as paths, which the resolver matches by stem. The labels may be one-hot."""
    table = table._replace(path_column=table.find_column(*ID_NAMES))
    return (roboflow if table.needs_labels and roboflow.matches_table(table) else plain).parse_table(table, notify)
