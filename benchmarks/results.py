"""Stores the benchmarks' tables in docs/results/benchmarks/NAME.json, from which docs/benchmarks.md is generated.

Set KSHOT_BENCHMARK_RESULTS to another directory for a run whose results should not replace the committed ones.
"""

import json
import numbers
import os
import platform
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import kshot_jax
from kshot_jax.cpu import count_usable_cores
from kshot_jax.io.atomic import lock_file, write_text
from kshot_jax.report.tables import Number, Table

ROOT = Path(__file__).resolve().parents[1]
RESULTS_DIRECTORY = ROOT / "docs/results/benchmarks"


class StoredTable(NamedTuple):
    """A table, with the command, the hardware and the package version that produced it."""

    table: Table
    command: str
    hardware: str
    version: str


def describe_hardware():
    """Return the core count, the processor's name and its widest vector extension."""
    path = Path("/proc/cpuinfo")
    cpu_info = path.read_text() if path.exists() else ""
    name = re.search(r"model name\s*: (.*)", cpu_info)
    extension = " with AVX-512" if " avx512f" in cpu_info else " with AVX2" if " avx2" in cpu_info else ""
    return f"{count_usable_cores()} cores of {name[1].strip() if name else platform.machine()}{extension}"


def describe_command():
    """Return this process's command line, with each path outside the repository reduced to its last component."""

    def shorten_path(argument):
        flag, separator, value = argument.rpartition("=")
        path = Path(value)
        if not path.is_absolute():
            return argument
        return flag + separator + (path.relative_to(ROOT).as_posix() if path.is_relative_to(ROOT) else path.name)

    return shlex.join(["python", *map(shorten_path, sys.orig_argv[1:])])


def _encode_cell(cell):
    if isinstance(cell, Number):
        fields = {"value": float(cell.value), "format_spec": cell.format_spec}
        return fields if cell.half_width is None else fields | {"half_width": float(cell.half_width)}
    if isinstance(cell, numbers.Integral):
        return int(cell)
    if isinstance(cell, numbers.Real):
        return _encode_cell(Number(cell, ".3g"))
    return "" if cell is None else str(cell)


def _encode_table(stored):
    table = stored.table._asdict() | {
        "columns": list(stored.table.columns),
        "rows": [list(map(_encode_cell, row)) for row in stored.table.rows],
        "bold_cells": sorted([int(row), int(column)] for row, column in stored.table.bold_cells),
    }
    return {"command": stored.command, "hardware": stored.hardware, "version": stored.version} | table


def _decode_table(record):
    rows = [[Number(**cell) if isinstance(cell, dict) else cell for cell in row] for row in record["rows"]]
    table = Table(
        record["title"], record["caption"], record["columns"], rows, frozenset(map(tuple, record["bold_cells"]))
    )
    return StoredTable(table, record["command"], record["hardware"], record["version"])


def _get_path(name, directory):
    return Path(directory or os.environ.get("KSHOT_BENCHMARK_RESULTS") or RESULTS_DIRECTORY, f"{name}.json")


def load_tables(name, directory=None):
    """Return the `StoredTable`s of benchmark `name` by key, in the order in which they were first saved."""
    path = _get_path(name, directory)
    records = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return {key: _decode_table(record) for key, record in records.items()}


def save_table(name, key, table, *, command=None, hardware=None, version=None, merge_rows=False):
    """Print `table`, and store it under `key` in the file of benchmark `name`, keeping the file's other tables.

    A cell is a string, an integer, a `Number`, a float (shown with 3 significant digits) or None (empty).
    With `merge_rows`, the stored rows whose first cell is not in `table` are kept, provided that the stored table
    has the same columns, hardware and version.
    """
    if any(len(row) != len(table.columns) for row in table.rows):
        raise ValueError(f"Each row of table {key!r} must have {len(table.columns)} cells.")
    stored = StoredTable(
        table, command or describe_command(), hardware or describe_hardware(), version or kshot_jax.__version__
    )
    stored = _decode_table(_encode_table(stored))
    print(f"\n{stored.table.text()}", flush=True)
    path = _get_path(name, None)
    with lock_file(path):
        tables = load_tables(name)
        tables[key] = _merge_rows(tables[key], stored) if merge_rows and key in tables else stored
        records = {table_key: _encode_table(value) for table_key, value in tables.items()}
        write_text(path, json.dumps(records, indent=1, ensure_ascii=False) + "\n")


def _merge_rows(old, new):
    if (old.table.columns, old.hardware, old.version) != (new.table.columns, new.hardware, new.version):
        return new
    rows = {row[0]: row for row in [*old.table.rows, *new.table.rows]}
    return new._replace(table=new.table._replace(rows=list(rows.values()), bold_cells=frozenset()))
