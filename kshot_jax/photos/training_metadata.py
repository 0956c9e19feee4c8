"""Writes the labels of `predict` and `sort` as the `metadata.csv` of a Hugging Face ImageFolder."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kshot_jax.data.label_tables import format_table
from kshot_jax.data.regions import BOX_COLUMNS, FileItem, Region, get_box, get_path
from kshot_jax.data.tables.records import FORMULA_PREFIXES
from kshot_jax.errors import InputError
from kshot_jax.io.atomic import write_text
from kshot_jax.io.formats.image_folder import (
    METADATA_COLUMNS,
    METADATA_NAME,
    get_checksum_path,
    is_sort_metadata,
    read_metadata_rows,
)
from kshot_jax.photos.sort_plan import Decision
from kshot_jax.progress import Notify, format_list

type _Row = list[str | float]

_LABEL_SOURCES = ("person", "audit", "model")
# ImageFolder takes a file or directory with one of these words in its name for a split.
_SPLIT_NAME = re.compile(
    r"(^|[-/._ 0-9])(train|training|validation|valid|dev|val|test|testing|eval|evaluation)[-/._ 0-9]"
)
# ImageFolder parses the file with pandas, to which these cells are missing values even in quotes.
_MISSING_VALUES = {"None", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null"}


def format_file_name(item: FileItem, directory: Path) -> str:
    """Return the path of `item` below `directory`. ImageFolder refuses any other."""
    path = get_path(item)
    for normalize in (os.path.abspath, os.path.realpath):
        absolute_path = Path(normalize(path.parent), path.name)
        if absolute_path.is_relative_to(normalize(directory)):
            name = absolute_path.relative_to(normalize(directory)).as_posix()
            # A spreadsheet's escape character would become a part of the name.
            return f"./{name}" if name.lstrip().startswith(FORMULA_PREFIXES) else name
    raise InputError(f"{METADATA_NAME} must be in a directory that holds the photos, and {directory} lacks {path}.")


def _create_rows(decisions: Mapping[FileItem, Decision], directory: Path) -> list[_Row]:
    """Return a row for each item that has an accepted label."""
    return [
        [format_file_name(item, directory), label, status, float(confidence), *(get_box(item) or ())]
        for item, (label, status, confidence) in decisions.items()
        if status in _LABEL_SOURCES
    ]


def _report_pitfalls(rows: Sequence[_Row], directory: Path, notify: Notify) -> None:
    if name := next((row[0] for row in rows if _SPLIT_NAME.search(str(row[0]))), None):
        notify(
            f"ImageFolder would take {name} for a part of a split. Load it with "
            f"data_files={str(directory / '**')!r} in place of data_dir."
        )
    if labels := _MISSING_VALUES.intersection(row[1] for row in rows):
        notify(f"ImageFolder reads these labels as missing values; rename the classes: {format_list(sorted(labels))}")


def write_metadata(decisions: Mapping[FileItem, Decision], path: Path, notify: Notify) -> int:
    """Write the items that have an accepted label to `path`, and return their number."""
    rows = _create_rows(decisions, path.parent)
    columns = METADATA_COLUMNS + list(BOX_COLUMNS if any(isinstance(item, Region) for item in decisions) else ())
    write_text(path, format_table(columns, (row + [""] * (len(columns) - len(row)) for row in rows)))
    _report_pitfalls(rows, path.parent, notify)
    return len(rows)


def check_sort_metadata(directory: Path) -> None:
    """Raise InputError if writing the metadata of a sort into `directory` would lose a person's work."""
    if os.path.lexists(directory / METADATA_NAME) and not is_sort_metadata(directory):
        raise InputError(f"{directory / METADATA_NAME} was not written by a sort, or was edited since. Move it away.")


def _read_earlier_rows(directory: Path, targets: Iterable[Path]) -> list[_Row]:
    """Return the rows of photos from other collections, which an earlier sort put into `directory`."""
    replaced = set(targets)
    return [
        [name, label, source, float(probability)]
        for name, label, source, probability in (read_metadata_rows(directory) if is_sort_metadata(directory) else ())
        if directory / name not in replaced and (directory / name).exists()
    ]


def write_sort_metadata(decisions: Mapping[Path, Decision], directory: Path, notify: Notify) -> None:
    """Write or revise the `metadata.csv` of the resolved `directory`, given the decision for each sorted file."""
    check_sort_metadata(directory)
    rows = _read_earlier_rows(directory, decisions) + _create_rows(dict(decisions.items()), directory)
    rows.sort()
    text = format_table(METADATA_COLUMNS, rows)
    path = directory / METADATA_NAME
    # The old checksum stays valid too, in case the process is killed between the two writes.
    contents = [text.encode(errors="backslashreplace"), *([path.read_bytes()] if path.exists() else [])]
    write_text(get_checksum_path(directory), "\n".join(hashlib.sha256(content).hexdigest() for content in contents))
    write_text(path, text)
    _report_pitfalls(rows, directory, notify)
