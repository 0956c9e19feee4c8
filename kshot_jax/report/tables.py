"""Tables with typed cells, and their text form. This module imports no numerical library."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tabulate import tabulate

from kshot_jax.errors import escape_control_characters


@dataclass(frozen=True)
class Number:
    """A value that is rounded for display only, with the half-width of its 95% interval if it has one."""

    value: float
    format_spec: str = ".1f"
    half_width: float | None = None

    def __str__(self) -> str:
        text = format(self.value, self.format_spec)
        return text if self.half_width is None else f"{text} ± {self.half_width:{self.format_spec.lstrip('+')}}"


type Cell = str | int | Number


class Table(NamedTuple):
    """A table for the terminal, a page or a file."""

    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    bold_cells: frozenset[tuple[int, int]] = frozenset()  # (row, column) indices

    def wrap_headers(self) -> list[str]:
        """Return the column names, each wrapped to the width of its cells."""
        widths = (max([11, *(len(str(row[index])) for row in self.rows)]) for index in range(len(self.columns)))
        return [
            textwrap.fill(escape_control_characters(name), width, break_long_words=False, break_on_hyphens=False)
            for name, width in zip(self.columns, widths, strict=True)
        ]

    def text(self, left_columns: int = 1) -> str:
        """Format the table as plain text, with the first `left_columns` columns aligned left."""
        rows = [list(map(escape_control_characters, row)) for row in self.rows]
        alignment = ["left" if index < left_columns else "right" for index in range(len(self.columns))]
        table = tabulate(rows, self.columns, disable_numparse=True, colalign=alignment if rows else None)
        return f"{escape_control_characters(self.title)}\n{table}" if self.title else table
