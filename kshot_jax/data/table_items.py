"""The items that the rows of a table refer to: image files, and regions of them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kshot_jax.data.regions import FileItem
from kshot_jax.data.table_boxes import locate_items
from kshot_jax.data.tables.paths import resolve_paths
from kshot_jax.data.tables.reader import read_records
from kshot_jax.data.tables.records import DEFAULT_TABLE_OPTIONS, LabelRecord, TableOptions
from kshot_jax.errors import InputError
from kshot_jax.io.paths import PathLike
from kshot_jax.progress import Notify

_MAX_REPORTED_ROWS = 10


class ResolvedRecords(NamedTuple):
    """The records that refer to an item, and a message for each of the others."""

    items: list[tuple[LabelRecord, FileItem]]
    problems: list[str]


def resolve_records(
    records: Sequence[LabelRecord], table: Path, options: TableOptions, notify: Notify, other_paths: Iterable[str] = ()
) -> ResolvedRecords:
    """Find the item of each record. `other_paths` are further evidence of the directory that `table` describes."""
    images = None if options.images is None else Path(options.images)
    paths = resolve_paths([*(record.path for record in records), *other_paths], table, images)
    found = [record for record in records if record.path in paths.found]
    missing = [record for record in records if record.path not in paths.found]
    result = ResolvedRecords([], [f"{table}, {record.location}: {paths.problems[record.path]}" for record in missing])
    if not found:
        cause = result.problems[0] if records else f"{table} has no row with a path"
        raise InputError(
            f"{cause}. No row can be used. Paths are relative to the table; --images names another directory."
        )
    try:
        items = list(locate_items(found, paths.found, options, lambda message: notify(f"{table}: {message}")))
    except InputError as error:
        raise InputError(f"{table}: {error}") from error
    for record, item in zip(found, items, strict=True):
        if isinstance(item, InputError):
            result.problems.append(f"{table}, {record.location}: {item}")
        else:
            result.items.append((record, item))
    return result


def report_problems(problems: Sequence[str], has_usable_rows: bool, notify: Notify) -> None:
    """Report the first of the rows that are left out, or raise InputError if no row is usable."""
    if not has_usable_rows:
        raise InputError(f"{problems[0]}. No row can be used.")
    problems = list(dict.fromkeys(problems))
    for problem in problems[:_MAX_REPORTED_ROWS]:
        notify(f"{problem}; left out.")
    if len(problems) > _MAX_REPORTED_ROWS:
        notify(f"More such rows, left out: {len(problems) - _MAX_REPORTED_ROWS:,}")


def read_table_items(path: PathLike, notify: Notify, options: TableOptions = DEFAULT_TABLE_OPTIONS) -> list[FileItem]:
    """Return the distinct items of a table or a MegaDetector file, in order. Labels are ignored and may be absent.

    Skipped rows are reported through `notify`; `InputError` is raised if no row is usable.
    """
    records = [record for record in read_records(Path(path), notify, options, needs_labels=False) if record.path]
    resolved = resolve_records(records, Path(path), options, notify)
    report_problems(resolved.problems, bool(resolved.items), notify)
    return list(dict.fromkeys(item for _, item in resolved.items))
