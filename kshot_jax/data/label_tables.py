"""Label tables: reading the labels that people entered, and writing tables for them to fill in."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from kshot_jax.data.class_names import compute_spelling_key, is_reserved_name, match_class_names, normalize_class_name
from kshot_jax.data.regions import FileItem, get_box, get_path
from kshot_jax.data.table_items import report_problems, resolve_records
from kshot_jax.data.tables.reader import TABLE_EXTENSIONS, read_records
from kshot_jax.data.tables.records import (
    DEFAULT_TABLE_OPTIONS,
    FORMULA_PREFIXES,
    LabelRecord,
    MissingLabelsError,
    TableOptions,
)
from kshot_jax.errors import InputError
from kshot_jax.io.atomic import write_text
from kshot_jax.io.paths import PathLike
from kshot_jax.progress import Notify, format_list

_MISSING_VALUE = re.compile(r"\?+|(?i:#?n/a|nan|null|<na>)|NA")
_FORMULA_ERRORS = {"#name?", "#ref!", "#value!", "#div/0!", "#num!", "#null!", "#spill!", "#error!"}


def is_table(path: PathLike) -> bool:
    """Return True if `path` has the extension of a label table and is not a directory."""
    return Path(path).suffix.lower() in TABLE_EXTENSIONS and not Path(path).is_dir()


def _clean_label(record: LabelRecord, table: Path, classes: set[str]) -> str:
    """Return the record's label with normalized spacing and Unicode, or an empty string for a missing value."""
    label = normalize_class_name(" ".join(record.label.split()))
    if label.casefold() in _FORMULA_ERRORS:
        raise InputError(f"{table}: {record.location}: the label is a spreadsheet error, {label}. Type it again.")
    if any(unicodedata.category(character) == "Cc" for character in label):
        raise InputError(f"{table}: {record.location}: the label {label} holds a control character. Type it again.")
    if label in classes:
        return label
    if _MISSING_VALUE.fullmatch(label):
        return ""
    return label[:-2] if re.fullmatch(r"-?\d+\.0", label) else label  # pandas writes integers beside NaN as floats.


def _normalize_labels(
    records: list[LabelRecord], table: Path, classes: Sequence[str], notify: Notify
) -> list[LabelRecord]:
    """Spell the labels as in `classes`, and split a cell such as `cat;dog` if each part is a class."""
    known = set(classes)
    ancestors_by_label = defaultdict(set)
    for record in records:
        ancestors_by_label[record.label].add(record.ancestors)
    # A taxonomy's leaf is the class, unless it occurs on several branches.
    records = [
        record._replace(label="/".join([*record.ancestors, record.label]))
        if len(ancestors_by_label[record.label]) > 1
        else record
        for record in records
    ]
    first_records = {record.label: record for record in reversed(records)}
    cleaned = {label: _clean_label(record, table, known) for label, record in reversed(first_records.items())}
    spellings = match_class_names(filter(None, (cleaned[record.label] for record in records)), classes)
    if changes := [f"'{label}' as '{name}'" for label, name in spellings.items() if label != name]:
        notify(f"Read {format_list(changes, 100)}.")
    names = {compute_spelling_key(name): name for name in (*spellings.values(), *classes)}
    labels = {"": [""]}
    for label, name in spellings.items():
        parts = [compute_spelling_key(part) for part in re.split(r"[;|,]", name)]
        is_list = name not in known and len(parts) > 1 and all(part in names for part in parts)
        labels[label] = [names[part] for part in parts] if is_list else [name]
    return [
        record if label == record.label else record._replace(label=label)
        for record in records
        for label in labels[cleaned[record.label]]
    ]


def read_label_rows(table: PathLike, notify: Notify, classes: Sequence[str] = ()) -> list[LabelRecord]:
    """Return a record for every row of `table`, with its path unresolved and its label spelt as in `classes`.

    The label is empty if the row has none, or if it has several, which is reported through `notify`.
    """
    records = _normalize_labels(read_records(Path(table), notify), Path(table), classes, notify)
    rows = []
    for location, group in itertools.groupby(records, key=lambda record: record.location):
        first, *others = group
        if any(other.label != first.label for other in others):
            notify(f"{table}, {location}: it has several labels, so it counts as unlabelled.")
            first = first._replace(label="")
        rows.append(first)
    return rows


def _select_labelled(records: list[LabelRecord], table: Path, notify: Notify) -> list[LabelRecord]:
    """Return the records that a person labelled, and report the number of others."""
    labelled = [record for record in records if record.label and not is_reserved_name(record.label)]
    selected = [record for record in labelled if not record.is_prediction]
    if not labelled:
        raise MissingLabelsError(f"No row of {table} has a label; fill in its column 'label'.")
    if not selected:
        raise InputError(
            f"{table} holds only the model's own predictions. Correct a row's label, or put an x under 'confirmed'."
        )
    if prediction_count := len(labelled) - len(selected):
        notify(f"Rows that nobody changed or confirmed, left out: {prediction_count:,}")
    if unlabelled_count := len(records) - len(labelled):
        notify(f"Rows without a label, left out: {unlabelled_count:,}")
    return selected


def read_labelled_records(
    table: PathLike, notify: Notify, classes: Sequence[str] = (), options: TableOptions = DEFAULT_TABLE_OPTIONS
) -> list[LabelRecord]:
    """Return the labelled records of `table`, with paths unresolved and labels spelt as in `classes`."""
    records = _normalize_labels(read_records(Path(table), notify, options), Path(table), classes, notify)
    return _select_labelled(records, Path(table), notify)


def read_label_table(
    path: PathLike,
    notify: Notify,
    classes: Sequence[str] = (),
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
) -> dict[FileItem, str]:
    """Return each image file or region that is labelled in the table at `path`, with its class.

    Labels are spelt as in `classes`. Skipped rows are reported through `notify`; `InputError` is raised if no row is
    usable.
    """
    table = Path(path)
    records = _normalize_labels(read_records(table, notify, options), table, classes, notify)
    labelled = _select_labelled(records, table, notify)
    # The first rows are evidence of which directory the table describes, even if they have no label.
    items, problems = resolve_records(labelled, table, options, notify, (record.path for record in records[:1000]))
    records_by_item = defaultdict(list)
    for record, item in items:
        records_by_item[os.path.abspath(get_path(item)), get_box(item)].append((record, item))
    labels = {}
    for (first, item), *others in records_by_item.values():
        conflict = next((other for other, _ in others if other.label != first.label), None)
        # A record with a box gives a whole file only if that is unreadable, which is reported on embedding.
        if conflict is None or (first.box and isinstance(item, Path)):
            labels[item] = first.label
        elif conflict.location == first.location:
            problems.append(
                f"{table}, {first.location}: {item} has several labels, '{first.label}' and '{conflict.label}'"
            )
        else:
            problems.append(
                f"{table}, {conflict.location}: {item} is '{conflict.label}', but '{first.label}' in {first.location}"
            )
    report_problems(problems, bool(labels), notify)
    return labels


def format_path_cell(image: PathLike, table: PathLike) -> str:
    """Return the cell by which `table` refers to `image`: relative to the table, unless `image` is absolute."""
    image = Path(image)
    directory = Path(table).parent.resolve()
    if image.is_absolute() or directory == Path.cwd():
        return image.as_posix()
    absolute_path = image.parent.resolve() / image.name
    try:
        return Path(os.path.relpath(absolute_path, directory)).as_posix()
    except ValueError:  # There is no relative path between two Windows drives.
        return absolute_path.as_posix()


def escape_cell(cell: str | float, decimals: int | None) -> str | float:
    """Round a number, and put a quote before text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return cell if decimals is None else round(cell, decimals)
    return f"'{cell}" if cell.startswith(("\t", "\r")) or cell.lstrip().startswith(FORMULA_PREFIXES) else cell


def format_table(columns: Sequence[str], rows: Iterable[Sequence[str | float]], decimals: int | None = 6) -> str:
    """Return CSV text that starts with a byte order mark, without which Excel does not decode it as UTF-8."""
    text = io.StringIO()
    text.write("\ufeff")
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([escape_cell(cell, decimals) for cell in row] for row in itertools.chain([columns], rows))
    return text.getvalue()


def write_table(
    path: PathLike, columns: Sequence[str], rows: Iterable[Sequence[str | float]], decimals: int | None = 6
) -> None:
    """Write `format_table`'s CSV to `path` atomically."""
    write_text(path, format_table(columns, rows, decimals))
