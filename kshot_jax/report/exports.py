"""Tables as CSV and LaTeX."""

import re

from kshot_jax.data.label_tables import format_table
from kshot_jax.errors import escape_control_characters
from kshot_jax.report.tables import Number, Table

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # After \\, either would be parsed as its argument.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "λ": r"$\lambda$"}
)


def slugify(*words: str) -> str:
    """Join words into a file name without an extension."""
    return "-".join(re.findall(r"[^\W_]+", " ".join(words).lower()))[:80]


def format_csv(table: Table) -> str:
    """Format a table as CSV, with unrounded numbers and a separate column for each interval."""
    headers = []
    columns: list[list[str | float]] = []
    for header, cells in zip(table.columns, zip(*table.rows, strict=True), strict=False):
        headers.append(header)
        columns.append([cell.value if isinstance(cell, Number) else cell for cell in cells])
        half_widths = [cell.half_width if isinstance(cell, Number) else None for cell in cells]
        if any(half_width is not None for half_width in half_widths):
            headers.append(f"{header}, half of its 95% interval")
            columns.append(["" if half_width is None else half_width for half_width in half_widths])
    return format_table(headers, zip(*columns, strict=True), decimals=None)


def _escape_latex(text: str) -> str:
    return escape_control_characters(text).translate(_LATEX_ESCAPES)


def format_latex(table: Table) -> str:
    """Format a table as a LaTeX `table` environment, which needs the packages booktabs and adjustbox."""

    def format_cell(row: int, column: int) -> str:
        cell = table.rows[row][column]
        text = _escape_latex(cell) if isinstance(cell, str) else f"${cell}$".replace("±", r"\pm")
        return rf"{{\bfseries\boldmath {text}}}" if (row, column) in table.bold_cells else text

    columns = range(len(table.columns))
    headers = [r"\shortstack{" + r"\\".join(map(_escape_latex, h.splitlines())) + "}" for h in table.wrap_headers()]
    lines = [
        r"% Needs \usepackage{booktabs,adjustbox}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape_latex(table.title.rstrip('.?'))}. {_escape_latex(table.caption)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}",
        r"\toprule",
        " & ".join(headers) + r" \\",
        r"\midrule",
        *(" & ".join(format_cell(row, column) for column in columns) + r" \\" for row in range(len(table.rows))),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
