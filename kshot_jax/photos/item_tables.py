"""Tables that refer to items, written so that they can be read back."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kshot_jax.data.label_tables import format_path_cell, format_table, read_label_rows, write_table
from kshot_jax.data.regions import BOX_COLUMNS, FileItem, Region, get_box, get_path
from kshot_jax.errors import InputError
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.sort_plan import Decision

DECISION_COLUMNS = ("path", "label", "confirmed", "predicted", "probability", "unknown", "status")


class ItemCells:
    """Formats `items` for the table at `table`: a path or a row id, and the corners if any item is a region.

    Without `table`, paths are absolute.
    """

    def __init__(self, items: Iterable[object], table: PathLike | None) -> None:
        has_boxes = any(isinstance(item, Region) for item in items)
        self.box_columns = list(BOX_COLUMNS) if has_boxes else []

        def format_prefix(directory: Path) -> str:
            path = directory / "_"
            return (str(path.absolute()) if table is None else format_path_cell(path, table))[:-1]

        self._get_prefix = functools.cache(format_prefix)

    def format_path(self, item: object) -> str:
        """Return the cell of the column `path`."""
        if not isinstance(item, FileItem):
            return str(item)
        path = get_path(item)
        return self._get_prefix(path.parent) + path.name

    def format_box(self, item: object) -> list[str | float]:
        """Return the cells of `box_columns`, which are empty for a whole photo."""
        return list(get_box(item) or [""] * len(self.box_columns))


def write_item_table(path: Path, items: Sequence[object], columns: Mapping[str, Sequence[str | float]]) -> None:
    """Write a table to fill in: `path`, then `label`, which is empty unless `columns` has it, then `columns`."""
    columns = {"label": [""] * len(items), **columns}
    cells = ItemCells(items, path)
    rows = (
        [cells.format_path(item), *values, *cells.format_box(item)]
        for item, *values in zip(items, *columns.values(), strict=True)
    )
    write_table(path, ["path", *columns, *cells.box_columns], rows)


def is_unfilled_table(path: Path, own_columns: Iterable[str] = ()) -> bool:
    """Return True if `path` is a table of items to which nobody has added anything outside `own_columns`."""
    try:
        rows = read_label_rows(path, lambda message: None)
    except InputError:
        return False
    columns = {"path", *own_columns, *BOX_COLUMNS}
    return not any(value for row in rows for column, value in row.cells.items() if column not in columns)


def format_decision_table(decisions: Mapping[FileItem, Decision]) -> str:
    """Return a label table with absolute paths, in which only a person's labels are confirmed."""
    cells = ItemCells(decisions, None)
    rows: list[list[str | float]] = []
    for item, (label, status, confidence) in decisions.items():
        confirmed = "x" if status == "person" else ""
        unknown = str(status == "unknown").lower()
        rows.append(
            [cells.format_path(item), label, confirmed, label, confidence, unknown, status, *cells.format_box(item)]
        )
    return format_table([*DECISION_COLUMNS, *cells.box_columns], rows)
