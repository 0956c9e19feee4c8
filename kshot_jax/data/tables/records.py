"""The types that all dialects share, and the conversion of cells to text."""

import os
import re
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from kshot_jax.data.regions import Box, round_box
from kshot_jax.errors import InputError

BOX_FORMATS = ("xyxy", "xywh", "cxcywh", "none")
BOX_UNITS = ("pixels", "fractions", "percent")
FORMULA_PREFIXES = ("=", "+", "-", "@")
_INVISIBLE_CHARACTERS = re.compile("[\ufeff\u200b\u200e\u200f\u2060]")


class MissingLabelsError(InputError):
    """A table has no labels, or no column that is certain to hold them."""


class MissingPathsError(InputError):
    """A table has no column of image paths."""


class TableOptions(NamedTuple):
    """How to read a table whose columns, paths or boxes are ambiguous. None is inferred from the table."""

    path_column: str | None = None
    label_column: str | None = None
    images: str | os.PathLike[str] | None = None
    box_format: str | None = None  # one of `BOX_FORMATS`
    box_units: str | None = None  # one of `BOX_UNITS`
    min_confidence: float | None = None  # of MegaDetector's detections

    def check_values(self) -> None:
        """Raise InputError for a value that no table allows."""
        for name, choices in (("box_format", BOX_FORMATS), ("box_units", BOX_UNITS)):
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}.")
        confidence = self.min_confidence
        if confidence is not None and not (isinstance(confidence, Real) and 0 <= confidence <= 1):
            raise InputError(f"min_confidence must be a number from 0 to 1, got {confidence!r}.")


DEFAULT_TABLE_OPTIONS = TableOptions()


class TableBox(NamedTuple):
    """A bounding box as a table states it."""

    values: tuple[float, float, float, float]
    layout: str | None  # one of `BOX_FORMATS`; "xy" for xywh or cxcywh; None for any
    unit: str | None = None  # one of `BOX_UNITS`, if the dialect fixes it
    frame_size: tuple[float, float] | None = None  # the declared size of the image

    def compute_corners(self) -> tuple[float, float, float, float]:
        """Return left, top, right and bottom."""
        if self.layout == "xyxy":
            return self.values
        x, y, width, height = self.values
        if self.layout == "cxcywh":
            return x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return x, y, x + width, y + height


class LabelRecord(NamedTuple):
    """One label of one image. A row with several labels gives several records with the same `location`."""

    location: str  # for messages, such as "row 7"
    path: str  # as written in the table
    label: str  # empty if the row has none
    cells: Mapping[str, Any] = {}  # the row, by column title
    box: TableBox | None = None
    ancestors: tuple[str, ...] = ()  # the levels of a taxonomy above `label`
    is_prediction: bool = False  # a model's label that nobody changed or confirmed

    def get_pixel_box(self) -> Box | None:
        """Return the box of a table that kshot wrote, which is in pixels of the upright image."""
        return round_box(self.box.compute_corners()) if self.box else None


class Row(NamedTuple):
    """A row of a table. Cells from JSON may hold lists and dictionaries."""

    location: str
    cells: dict[str, Any]

    def get_text(self, column: str | None) -> str:
        """Return the cell in `column` as text, which is empty if the row has no such cell."""
        return "" if column is None else format_cell(self.cells.get(column))


class Table(NamedTuple):
    """A text file, a sheet or a JSON list, with the columns that the user selected."""

    path: Path
    columns: list[str]  # titles, which may repeat
    rows: list[Row]
    path_column: str | None = None
    label_column: str | None = None
    reads_boxes: bool = True
    needs_labels: bool = True

    def find_columns(self, *names: str) -> list[str]:
        """Return the titles that normalize to one of `names`, in the order of `names`."""
        return [title for name in names for title in self.columns if normalize_title(title) == name]

    def find_column(self, *names: str) -> str | None:
        """Return the title for the first of `names` that is present."""
        return next(iter(self.find_columns(*names)), None)

    def replace_rows(self, rows: list[Row]) -> "Table":
        """Return a table of `rows`, with all of their keys as columns."""
        return self._replace(columns=list({title: None for row in rows for title, _ in row.cells.items()}), rows=rows)

    def get_values(self, column: str) -> list[str]:
        """Return the non-empty cells of `column` as text."""
        return [text for row in self.rows if (text := row.get_text(column))]


def normalize_title(title: object) -> str:
    """Return a column title in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", str(title)).casefold()


def format_cell(value: object) -> str:
    """Return a cell as text, without surrounding spaces, invisible characters or the quote that escapes a formula."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None else str(value)
    text = (text if text.isascii() else _INVISIBLE_CHARACTERS.sub("", text)).strip()
    return text[1:].lstrip() if text.startswith("'") and text[1:].lstrip().startswith(FORMULA_PREFIXES) else text
