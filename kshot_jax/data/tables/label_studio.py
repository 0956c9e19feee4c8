"""Label Studio's JSON, JSON-MIN and CSV exports.

A task has `data`, which was imported, and annotations, each with results for the named controls of the labelling
interface. Only a control holds a person's label. JSON keeps the two apart; JSON-MIN and CSV have a row for each
annotation, in which data and controls are columns alike.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kshot_jax.data.tables.annotations import deserialize_cell, make_records
from kshot_jax.data.tables.columns import (
    LABEL_NAMES,
    choose_label_column,
    find_label_candidates,
    find_path_column,
    find_requested_column,
    format_columns,
)
from kshot_jax.data.tables.records import LabelRecord, MissingLabelsError, Row, Table
from kshot_jax.progress import Notify

_BOOKKEEPING_NAMES = ("annotationid", "annotator", "leadtime", "agreement", "history")
_DEFAULT_CONTROL = "choice"
_RENAMED_DATA_PREFIX = "_data_"  # The CSV converter prepends it to a data key that is also a control's name.


def _choose_control(table: Table, controls: list[str], notify: Notify) -> str:
    if table.label_column:
        return find_requested_column(controls, table.label_column, "--label-column", MissingLabelsError)
    if not controls:
        raise MissingLabelsError("no task has an annotation with a label.")
    return choose_label_column(table._replace(columns=controls), controls, notify)


def has_tasks(table: Table) -> bool:
    """Return True for the full JSON export, in which each task lists its annotations."""
    return "data" in table.columns and ("annotations" in table.columns or "completions" in table.columns)


def extract_data(table: Table) -> Table:
    """Return the table of the tasks' `data`."""
    return table.replace_rows([Row(row.location, row.cells["data"]) for row in table.rows])


def _get_annotations(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the submitted annotations of `task`, or only its ground truth. Predictions and drafts are ignored."""
    annotations = task.get("annotations", task.get("completions")) or []
    submitted = [item for item in annotations if not (item.get("was_cancelled") or item.get("skipped"))]
    return [item for item in submitted if item.get("ground_truth")] or submitted


def parse_tasks(table: Table, notify: Notify) -> Iterator[LabelRecord]:
    """Yield the records of the full JSON export, from one control."""
    data = extract_data(table)
    path_column = data.columns[0] if len(data.columns) == 1 else find_path_column(data)
    records_by_control: dict[str, dict[str, list[LabelRecord]]] = defaultdict(lambda: defaultdict(list))
    for task, row in zip(table.rows, data.rows, strict=True):
        for annotation in _get_annotations(task.cells):
            for result in annotation.get("result") or []:
                size = {key: result.get(key) for key in ("original_width", "original_height")}
                records = make_records(row, row.get_text(path_column), size | (result.get("value") or {}))
                if records[0].label:
                    records_by_control[result.get("from_name", _DEFAULT_CONTROL)][row.location] += records
    controls = list(records_by_control)
    if not table.needs_labels:  # Any control with boxes defines the items.
        boxed = (name for name in controls if any(item[0].box for item in records_by_control[name].values()))
        controls = [next(boxed, _DEFAULT_CONTROL)]
    records_by_row = records_by_control[_choose_control(table, controls, notify)]
    for row in data.rows:
        yield from records_by_row[row.location] or make_records(row, row.get_text(path_column), None)


def matches_table(table: Table) -> bool:
    """Return True for JSON-MIN and CSV exports."""
    return len(table.find_columns("annotator", "leadtime")) == 2 or (
        # COCO-style tables have `annotation_id` too, but they refer to images by `image_id` or `file_name`.
        table.find_column("annotationid") is not None and not table.find_column("imageid", "categoryid")
    )


def _find_controls(table: Table, path_column: str, notify: Notify) -> list[str]:
    """Return the columns that can be controls, narrowed to those that are known to be if there are any."""
    bookkeeping = table.find_columns(*_BOOKKEEPING_NAMES)
    id_column = table.find_column("annotationid")
    annotated = [row for row in table.rows if row.get_text(id_column)]
    # A task without an annotation has a row too, in which only data columns have values.
    unannotated = [row for row in table.rows if not row.get_text(id_column)] if annotated else []
    candidates = [
        column
        for column in find_label_candidates(table, path_column)
        if column not in bookkeeping
        and not column.startswith(_RENAMED_DATA_PREFIX)
        and not any(row.get_text(column) for row in unannotated)
    ]
    if id_column and not annotated:
        return []
    # Any other column with a plain value may be data or a second control, so it leaves the choice open.
    controls = [
        column
        for column in candidates
        if column == _DEFAULT_CONTROL
        or _RENAMED_DATA_PREFIX + column in table.columns
        or any(isinstance(deserialize_cell(row.cells.get(column)), list | dict) for row in table.rows)
    ]
    imported = table.find_columns(*LABEL_NAMES) if controls else []
    remaining = []
    for column in candidates:
        has_label = any(make_records(row, "", row.cells.get(column))[0].label for row in table.rows)
        if has_label and (column in controls or column not in imported):
            remaining.append(column)
    if ignored := [column for column in candidates if column not in remaining]:
        notify(f"{table.path}: {format_columns(ignored)} is not an annotator's choice of class; ignored.")
    return remaining


def parse_table(table: Table, notify: Notify) -> Iterator[LabelRecord]:
    """Yield the records of a JSON-MIN or CSV export, from one control."""
    path_column = find_path_column(table)
    controls = table.columns if table.label_column else _find_controls(table, path_column, notify)
    control = _choose_control(table, controls, notify)
    for row in table.rows:
        yield from make_records(row, row.get_text(path_column), row.cells.get(control))
