"""Renders docs/benchmarks.md and the README's headline figures from docs/results/benchmarks."""

import json
from pathlib import Path

import jinja2

from benchmarks.results import RESULTS_DIRECTORY, ROOT, StoredTable, load_tables
from tools.manual.markdown import format_table, join_blocks


def format_stored_table(stored: StoredTable) -> str:
    """Format a table with its caption, command, hardware and version."""
    table = stored.table
    rows = [
        [f"**{cell}**" if (row, column) in table.bold_cells else cell for column, cell in enumerate(cells)]
        for row, cells in enumerate(table.rows)
    ]
    origin = f"Measured with `{stored.command}` on {stored.hardware}, version {stored.version}."
    return join_blocks([f"### {table.title}", table.caption, format_table(table.columns, rows), origin])


def _render_template(name: str, **variables: object) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    return environment.get_template(name).render(variables)


def render_page(directory: Path = RESULTS_DIRECTORY) -> str:
    """Return the text of docs/benchmarks.md. Each stored table appears once."""
    remaining = {path.stem: path for path in sorted(directory.glob("*.json"))}

    def format_tables(*patterns: str) -> str:
        """Format the tables of the files that match `patterns` and that no earlier call has formatted."""
        blocks: list[str] = []
        for pattern in patterns:
            for name in [name for name in remaining if Path(name).match(pattern)]:
                del remaining[name]
                blocks += map(format_stored_table, load_tables(name, directory).values())
        return join_blocks(blocks)

    domains = json.loads((ROOT / "benchmarks/ten_domains/sources.json").read_bytes())
    return _render_template("benchmarks.md.jinja", format_tables=format_tables, domains=domains)


def render_headlines() -> str:
    """Return the README's headline figures."""

    def get_cell(name: str, key: str, row_prefix: tuple[object, ...], column: str) -> object:
        """Return the cell in `column` of the first row that starts with the cells `row_prefix`."""
        table = load_tables(name, RESULTS_DIRECTORY)[key].table
        row = next(row for row in table.rows if list(map(str, row[: len(row_prefix)])) == list(map(str, row_prefix)))
        return row[list(table.columns).index(column)]

    return _render_template("headlines.md.jinja", get_cell=get_cell)
