"""The output of `kshot predict` and of the labelling page, in which a label is a prediction until it is edited."""

from collections.abc import Iterator

from kshot_jax.data.class_names import compute_spelling_key
from kshot_jax.data.tables.boxes import read_boxes
from kshot_jax.data.tables.columns import LABEL_NAMES, find_label_column, find_path_column
from kshot_jax.data.tables.records import LabelRecord, Row, Table, format_cell, normalize_title
from kshot_jax.errors import InputError
from kshot_jax.progress import Notify

_TRUE_VALUES = {"x", "y", "yes", "true", "1", "1.0", "ok", "confirmed", "✓", "✔", "☑", "✅"}
_FALSE_VALUES = {"", "n", "no", "false", "0", "0.0", "-", "☐"}
_SIGNATURES = (("predicted", "confirmed"), ("familiarity",), ("probability", "unknown"))


def matches_table(table: Table) -> bool:
    """Return True if the table has kshot's columns, unless a column that was added beside `label` is requested."""
    requested = normalize_title(table.label_column or "label")
    if requested != "label" and table.find_column("label"):
        return False
    return any(len(table.find_columns(*names)) >= len(names) for names in _SIGNATURES)


def _get_first_candidate(row: Row, column: str | None) -> str:
    candidates = row.cells.get(column or "")
    if isinstance(candidates, list):
        return format_cell(candidates[0] if candidates else "")
    return row.get_text(column).split(" | ")[0]


def parse_table(table: Table, notify: Notify) -> Iterator[LabelRecord]:
    """Yield records, marking those whose label equals the prediction and is not confirmed."""
    path_column = find_path_column(table)
    predicted_column, confirmed_column, candidates_column = map(
        table.find_column, ("predicted", "confirmed", "candidates")
    )
    if not (predicted_column or candidates_column):
        raise InputError("without the column 'predicted', corrections cannot be told from predictions.")
    if not (table.label_column or table.find_column(*LABEL_NAMES)):
        raise InputError("the column 'label' is missing; if it was renamed, give --label-column.")
    label_column = find_label_column(table, path_column, notify)
    for row, box in zip(table.rows, read_boxes(table), strict=True):
        if box and box.layout is None:  # The `box` of kshot's JSON.
            box = box._replace(layout="xyxy")  # noqa: PLW2901
        label = row.get_text(label_column)
        mark = row.get_text(confirmed_column)
        if mark.casefold() not in _TRUE_VALUES | _FALSE_VALUES:
            raise InputError(f"{row.location}: 'confirmed' must be x, yes or empty, got '{mark}'.")
        first_candidate = _get_first_candidate(row, candidates_column)  # The prediction, also in files from 0.1.0.
        predicted = row.get_text(predicted_column) if predicted_column else first_candidate
        is_unchanged = label == predicted or compute_spelling_key(label) == compute_spelling_key(predicted)
        if label and label == first_candidate and not is_unchanged:
            notify(f"{table.path}, {row.location}: 'predicted' was edited instead of 'label'; skipped.")
            label = ""
        is_prediction = is_unchanged and mark.casefold() in _FALSE_VALUES
        yield LabelRecord(row.location, row.get_text(path_column), label, row.cells, box, is_prediction=is_prediction)
