"""Predictions as text, CSV, JSON and HTML."""

import csv
import io
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kshot_jax.array_ops import softmax
from kshot_jax.collection.accuracy_estimate import format_interval
from kshot_jax.data.label_tables import escape_cell, format_table
from kshot_jax.data.regions import BOX_COLUMNS, FrameCrop, Region
from kshot_jax.errors import escape_control_characters
from kshot_jax.io.atomic import atomic_write
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.collection import fit_photo_collection
from kshot_jax.photos.collection_features import EmbeddedCollection
from kshot_jax.photos.collection_index import RowId
from kshot_jax.photos.item_tables import ItemCells
from kshot_jax.photos.prediction import CHUNK_ROWS, PredictionRecord, Predictions
from kshot_jax.photos.thumbnails import encode_thumbnail_uri
from kshot_jax.progress import format_count, format_list
from kshot_jax.report.tables import Table

MAX_CARDS = 2000
_MAX_ALIGNED_ROWS = 20_000
_DECIMALS = 6
_SHOWN_CANDIDATE_COUNT = 4
_CANDIDATE_SEPARATOR = " | "
_CSV_COLUMNS = ["path", "label", "probability", "unknown", "familiarity", "candidates", "predicted", "confirmed"]
_PAGE_TITLE = "Labels"


def _format_candidates(record: PredictionRecord) -> str:
    return format_list(record["candidates"], _SHOWN_CANDIDATE_COUNT)


def _format_label(record: PredictionRecord) -> str:
    return "unknown" if record["unknown"] else f"{record['label']} ({record['probability']:.0%})"


def _format_item(record: PredictionRecord) -> str:
    return str(Region(record["path"], record["box"])) if "box" in record else record["path"]


def format_prediction_lines(predictions: Predictions) -> Iterator[str]:
    """Yield a text table with a row for each photo. A very long one is separated by tabs, and not aligned."""
    columns = ["Photo", "Label", f"Candidates ({predictions.coverage:.0%})"]
    columns += [] if predictions.accepted is None else ["Accepted"]
    rows = (
        [
            _format_item(record),
            _format_label(record),
            "" if record["unknown"] else _format_candidates(record),
            "yes" if record.get("accepted") else "no",
        ][: len(columns)]
        for record in predictions
    )
    if len(predictions) <= _MAX_ALIGNED_ROWS:
        yield Table("", "", columns, list(rows)).text(len(columns))
    else:
        yield from ("\t".join(map(escape_control_characters, row)) for row in itertools.chain([columns], rows))


def format_collection_summary(model: PhotoModel, embedded: EmbeddedCollection) -> str:
    """Return the class counts and the accuracy interval under the posterior of all the photos together."""
    posterior = fit_photo_collection(model, embedded.features, embedded.index.hashes)
    inverse = embedded.index.rows
    is_unknown = posterior.is_unknown[inverse]
    counts = np.bincount(posterior.predicted_indices[inverse][~is_unknown], minlength=len(posterior.classes))
    order = np.argsort(-counts, kind="stable")
    table_rows = [[str(posterior.classes[index]), f"{counts[index]:,}"] for index in order if counts[index]]
    if is_unknown.any():
        table_rows.append(["(unknown)", f"{is_unknown.sum():,}"])
    lines = [
        Table("Counts, with the photos taken together as a collection", "", ["Class", "Photos"], table_rows).text()
    ]
    if unlabelled_count := int(np.sum(posterior.label_indices[inverse] < 0)):
        accuracy = format_interval(posterior.estimate_accuracy(), "90%")
        lines.append(f"Estimated accuracy on the {format_count(unlabelled_count, 'unlabelled photo')}: {accuracy}.")
    return "\n".join(lines)


def format_acceptance(predictions: Predictions) -> str:
    """Return a line about the model's acceptance threshold, or an empty string if it has none."""
    if predictions.accepted is None or predictions.acceptance_threshold is None:
        return ""
    return (
        f"Accepted by the audit's threshold for at most {100 * predictions.acceptance_threshold.max_error_rate:g}% "
        f"errors: {predictions.accepted.sum():,} of {len(predictions):,}.\n"
    )


def _format_probability_cells(units: np.ndarray) -> list[str]:
    """Join each row of probabilities, in units of the last decimal. Each distinct value is formatted once."""
    texts = np.empty(10**_DECIMALS + 1 if units.size else 0, object)
    values = np.flatnonzero(np.bincount(units.ravel()))
    texts[values] = [repr(value / 10**_DECIMALS) for value in values.tolist()]
    return list(map(",".join, texts[units].tolist()))


def _format_csv_rows(predictions: Predictions, indices: range, cells: ItemCells) -> str:
    """Return the lines of the photos at `indices`. `predicted` repeats the label, so that a reader can tell edits."""
    rows = predictions.index.rows[indices.start : indices.stop]
    log_probs, familiarity, unknown = (values[rows] for values in predictions.row_predictions)
    probabilities = softmax(np.asarray(log_probs, float))
    units = np.rint(probabilities * 10**_DECIMALS).astype(np.int32)
    counts = predictions.row_candidates[rows].sum(axis=1)
    ranks = np.argsort(-probabilities, axis=1, kind="stable")
    names = np.array(predictions.classes, object)
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="")
    for offset, (index, line) in enumerate(zip(indices, _format_probability_cells(units), strict=True)):
        item = predictions.index.items[index]
        candidates = names[ranks[offset, : counts[offset]]]
        fields = [
            cells.format_path(item),
            candidates[0],
            int(units[offset, ranks[offset, 0]]) / 10**_DECIMALS,
            str(bool(unknown[offset])).lower(),
            float(familiarity[offset]),
            _CANDIDATE_SEPARATOR.join(candidates),
            candidates[0],
            "",
            *([] if predictions.accepted is None else [str(bool(predictions.accepted[index])).lower()]),
            *cells.format_box(item),
        ]
        writer.writerow([escape_cell(field, _DECIMALS) for field in fields])
        text.write(f",{line}\r\n")
    return text.getvalue()


def _write_csv(predictions: Predictions, path: PathLike) -> None:
    """Write a label table in chunks."""
    cells = ItemCells(predictions.index.items, path)
    optional_columns = ([] if predictions.accepted is None else ["accepted"]) + cells.box_columns
    columns = [*_CSV_COLUMNS, *optional_columns, *(f"p({name})" for name in predictions.classes)]
    indices = range(len(predictions))
    with atomic_write(path) as file:
        file.write(format_table(columns, ()).encode(errors="backslashreplace"))
        for start in indices[::CHUNK_ROWS]:
            text = _format_csv_rows(predictions, indices[start : start + CHUNK_ROWS], cells)
            file.write(text.encode(errors="backslashreplace"))


def _write_json(predictions: Predictions, path: PathLike) -> None:
    with atomic_write(path) as file:
        file.write(b"[")
        for index, record in enumerate(predictions):
            file.write((b",\n " if index else b"\n ") + json.dumps(record).encode())
        file.write(b"\n]\n")


def _create_card(record: PredictionRecord, item: object, crop: FrameCrop | None) -> dict[str, object]:
    lines = [_format_item(record)]
    if len(record["candidates"]) > 1 and not record["unknown"]:
        lines.append(f"Candidates: {_format_candidates(record)}")
    if "accepted" in record:
        lines.append("Accepted" if record["accepted"] else "Not accepted")
    image = None if isinstance(item, RowId) else encode_thumbnail_uri(str(item), crop)
    return {"image": image, "title": _format_label(record), "unknown": record["unknown"], "lines": lines}


def _create_page_blocks(predictions: Predictions, crop: FrameCrop | None) -> Iterator[Table | dict[str, object]]:
    if len(predictions) > MAX_CARDS:
        yield {"paragraph": f"The first {MAX_CARDS:,} of {len(predictions):,} photos. CSV and JSON hold them all."}
    items = predictions.index.items[:MAX_CARDS]
    yield {"cards": [_create_card(record, item, crop) for record, item in zip(predictions, items, strict=False)]}
    if predictions.unreadable:
        rows = [[str(path), cause] for path, cause in predictions.unreadable.items()]
        yield Table("Unreadable", "", ["File", "Cause"], rows)


def save_predictions(predictions: Predictions, path: PathLike, crop: FrameCrop | None = None) -> None:
    """Write CSV, JSON or an HTML contact sheet with thumbnails of `crop`, according to the extension of `path`."""
    match Path(path).suffix.lower():
        case ".csv":
            _write_csv(predictions, path)
        case ".json":
            _write_json(predictions, path)
        case _:
            from kshot_jax.report.page import write_page

            write_page(path, _PAGE_TITLE, _create_page_blocks(predictions, crop))


def _is_consistent(label: str, probability: float, candidates: Sequence[str], probabilities: dict[str, float]) -> bool:
    """Return True if the fields of a record follow from its `probabilities`, up to the CSV's rounding."""
    ranked = sorted(probabilities.values(), reverse=True)
    return (
        candidates[0] == label
        and probability == ranked[0]
        and [probabilities[name] for name in candidates] == ranked[: len(candidates)]
        and math.isclose(sum(ranked), 1, abs_tol=1e-6 * len(ranked))
    )


def _is_unedited_csv_row(row: dict[str, str]) -> bool:
    fields = {column: row.pop(column) for column in _CSV_COLUMNS}
    flags = {fields["unknown"], row.pop("accepted", "true")}
    row = {column: cell for column, cell in row.items() if column not in BOX_COLUMNS}
    if not all(column and column.startswith("p(") for column in row):  # The column of surplus cells is None.
        return False
    probabilities = {column[2:-1]: float(cell) for column, cell in row.items()}
    # A cell that starts like a formula has a leading quote.
    names_by_cell = {prefix + name: name for prefix in ("'", "") for name in probabilities}
    label = names_by_cell[fields["label"]]
    # A class name that contains the separator makes the split ambiguous, and then only the label is checked.
    is_ambiguous = any(_CANDIDATE_SEPARATOR in name for name in probabilities)
    first, *others = [fields["label"]] if is_ambiguous else fields["candidates"].split(_CANDIDATE_SEPARATOR)
    return (
        fields["predicted"] == fields["label"]
        and not fields["confirmed"]
        and flags <= {"true", "false"}
        and 0 <= float(fields["familiarity"]) <= 1
        and _is_consistent(label, float(fields["probability"]), [names_by_cell[first], *others], probabilities)
    )


def _is_unedited_json_record(record: PredictionRecord) -> bool:
    return record.keys() | {"accepted", "box"} == PredictionRecord.__annotations__.keys() and _is_consistent(
        record["label"], record["probability"], record["candidates"], record["probabilities"]
    )


def is_unedited_predictions(path: Path) -> bool:
    """Return True if `path` has the structure that `save_predictions` writes, and its fields agree with each other."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            match path.suffix.lower():
                case ".csv":
                    reader = csv.DictReader(file)
                    columns = list(reader.fieldnames or ())
                    return columns[: len(_CSV_COLUMNS)] == _CSV_COLUMNS and all(map(_is_unedited_csv_row, reader))
                case ".json":
                    records = json.load(file)
                    return bool(records) and all(map(_is_unedited_json_record, records))
                case _:
                    return f"<title>{_PAGE_TITLE}</title>" in file.read(2000)
    except (csv.Error, LookupError, TypeError, ValueError, AttributeError):
        return False
