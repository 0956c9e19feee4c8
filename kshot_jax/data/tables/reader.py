"""Reads a file of any supported dialect into records."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kshot_jax.data.tables import (
    coco,
    cvat,
    hugging_face,
    kaggle,
    label_studio,
    megadetector,
    plain,
    predictions,
    roboflow,
    timelapse,
)
from kshot_jax.data.tables.columns import is_image_path
from kshot_jax.data.tables.grids import read_delimited, read_workbook
from kshot_jax.data.tables.records import (
    DEFAULT_TABLE_OPTIONS,
    LabelRecord,
    MissingLabelsError,
    MissingPathsError,
    Row,
    Table,
    TableOptions,
)
from kshot_jax.errors import InputError
from kshot_jax.progress import Notify

_WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_EXTENSIONS = (".json", ".jsonl")
TABLE_EXTENSIONS = (".csv", ".tsv", ".txt", ".xml", *_JSON_EXTENSIONS, *_WORKBOOK_EXTENSIONS)
MAX_BYTES = 2**30
# The first dialect that matches parses the table.
_DIALECTS = (predictions, label_studio, kaggle, timelapse, roboflow, hugging_face)
# The dialects whose paths or boxes differ from a plain table's.
_ITEM_DIALECTS = (label_studio, kaggle, timelapse, hugging_face)


def _decode_text(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = len(content[: error.start + 1].splitlines())
        raise InputError(f"line {line}: the text is not UTF-8. Save the table as 'CSV UTF-8' or as .xlsx.") from error


def _parse_table(table: Table, notify: Notify) -> Iterable[LabelRecord]:
    if table.needs_labels:
        return next((dialect for dialect in _DIALECTS if dialect.matches_table(table)), plain).parse_table(
            table, notify
        )
    dialect = next((dialect for dialect in _ITEM_DIALECTS if dialect.matches_table(table)), plain)
    try:
        return list(dialect.parse_table(table, lambda _: None))
    except MissingLabelsError:
        return plain.parse_table(table, notify)


def _parse_json(table: Table, text: str, notify: Notify, min_confidence: float | None) -> list[LabelRecord]:
    """Parse a JSON or JSON Lines file. `table` holds only the path and the requested columns."""
    try:
        document: Any
        if table.path.suffix.lower() == ".jsonl":
            document = [json.loads(line) for line in text.split("\n") if line.strip()]
        else:
            document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the JSON is malformed ({error}).") from error
    try:
        if coco.matches_document(document):
            return list(coco.parse_document(document))
        if megadetector.matches_document(document):
            return megadetector.parse_document(document, table, notify, min_confidence)
        if isinstance(document, dict):
            is_mapping = any(map(is_image_path, document))
            document = (
                [{"path": path, "label": label} for path, label in document.items()] if is_mapping else [document]
            )
        table = table.replace_rows([Row(f"entry {number}", entry) for number, entry in enumerate(document, 1)])
        if label_studio.has_tasks(table):
            return list(label_studio.parse_tasks(table, notify))
        # Label Studio's import format has `data` without annotations.
        if all(isinstance(row.cells.get("data"), dict) for row in table.rows):
            table = label_studio.extract_data(table)
        return list(_parse_table(table, notify))
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        if megadetector.matches_document(document):
            raise InputError(f"the MegaDetector file has a missing or malformed field ({error}).") from error
        raise InputError("the JSON must be a list of objects, a Label Studio export or a COCO file.") from error


def _parse_workbook(template: Table, notify: Notify) -> list[LabelRecord]:
    """Parse every visible sheet. A sheet without paths or labels is skipped if another one has them."""
    records: list[LabelRecord] = []
    errors = {}
    for name, table in read_workbook(template.path, template.path_column, notify).items():
        try:
            records += _parse_table(template._replace(columns=table.columns, rows=table.rows), notify)
        except (MissingPathsError, MissingLabelsError) as error:
            errors[name] = error
    if errors and not records:
        # A sheet that has paths is more likely to be the intended one.
        raise min(errors.values(), key=lambda error: isinstance(error, MissingPathsError))
    for name, cause in errors.items():
        notify(f"{template.path}: the sheet '{name}' is skipped: {cause}")
    return records


def _parse_file(template: Table, notify: Notify, min_confidence: float | None) -> list[LabelRecord]:
    """Parse the file of `template`, a table with the requested options and no rows."""
    extension = template.path.suffix.lower()
    if extension == ".parquet":
        raise MissingLabelsError("Parquet is not supported; convert it to CSV or JSON Lines.")
    if extension in _WORKBOOK_EXTENSIONS:
        return _parse_workbook(template, notify)
    if extension == ".xml":
        return list(cvat.parse_xml(template.path.read_bytes()))
    text = _decode_text(template.path.read_bytes())
    if extension in _JSON_EXTENSIONS:
        return _parse_json(template, text, notify, min_confidence)
    table = read_delimited(template.path, text, template.path_column)
    return list(_parse_table(template._replace(columns=table.columns, rows=table.rows), notify))


def read_records(
    path: Path,
    notify: Notify,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    needs_labels: bool = True,
) -> list[LabelRecord]:
    """Return a record for each label in the file, and one with an empty label for each row that has none.

    Without `needs_labels`, only the records' paths and boxes are meaningful.
    """
    options.check_values()
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"A table must be at most {MAX_BYTES >> 30} GiB; {path} has {size:,} bytes.")
    reads_boxes = options.box_format != "none"
    template = Table(path, [], [], options.path_column, options.label_column, reads_boxes, needs_labels)
    try:
        records = _parse_file(template, notify, options.min_confidence)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    return records if reads_boxes else [record._replace(box=None) for record in records]
