"""Audits of photo collections: the table that a person fills in, and the stored audit that it belongs to."""

import dataclasses
import functools
import glob
import math
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kshot_jax.collection.audit import (
    Answers,
    AuditReport,
    draw_sample,
    find_errors,
    plan_audit,
    score_audit,
    select_threshold,
)
from kshot_jax.collection.posterior import CollectionPosterior
from kshot_jax.data.frames import decode_area
from kshot_jax.data.label_tables import is_table, read_label_rows
from kshot_jax.data.regions import FileItem, format_fragment, get_box, get_path, parse_item
from kshot_jax.data.tables.records import LabelRecord
from kshot_jax.errors import InputError
from kshot_jax.io.formats.audit import AUDIT_SUFFIX, StoredAudit, load_audit, save_audit
from kshot_jax.io.formats.container import get_frame_crop
from kshot_jax.io.formats.models import AcceptanceThreshold, PhotoModel
from kshot_jax.io.formats.sort_record import RECORD_NAME
from kshot_jax.io.paths import PathLike, compute_hash
from kshot_jax.photos.collection_features import embed_collection, hash_images, index_photos, list_stored_hashes
from kshot_jax.photos.collection_index import CollectionIndex
from kshot_jax.photos.collection_parser import Collection
from kshot_jax.photos.item_tables import write_item_table
from kshot_jax.photos.prediction import predict_collection
from kshot_jax.photos.row_hashes import compute_row_hashes
from kshot_jax.photos.stored_items import try_content_hash
from kshot_jax.progress import Notify, format_count, format_list


class PhotoAudit(NamedTuple):
    """A stored audit, scored on the answers in its table."""

    table: Path
    stored: StoredAudit
    report: AuditReport


def order_originals_first(collection: Collection) -> Collection:
    """Put the images in a sort's output directory last, so that an original represents its copies."""

    @functools.cache
    def is_sorted(directory: Path) -> bool:
        return any(os.path.exists(parent / RECORD_NAME) for parent in (directory, *directory.parents))

    images = sorted(collection.images, key=lambda item: isinstance(item, FileItem) and is_sorted(get_path(item).parent))
    return dataclasses.replace(collection, images=images)


def compute_model_hash(model: PhotoModel) -> str:
    """Hash the labels, names and unlabelled photos on which the predictions of `model` depend."""
    labels = [(example.sha256, example.label) for example in model.examples]
    return compute_hash(model.backbone["fingerprint"], labels, model.classes, model.class_vectors, model.unlabelled)


def create_audit(
    model: PhotoModel, posterior: CollectionPosterior, hashes: Sequence[str], sample_size: int, seed: int
) -> StoredAudit:
    """Freeze the predictions of `model` for the photos with `hashes`, and draw a random sample."""
    return StoredAudit(plan_audit(posterior, sample_size, seed), list(hashes), model_hash=compute_model_hash(model))


def enlarge_audit(stored: StoredAudit, sample_size: int) -> StoredAudit:
    """Add random rows to the sample until it has `sample_size`, or holds every unlabelled row."""
    audit = stored.audit
    if sample_size <= len(audit.rows):
        raise InputError(f"sample_size (-n) must be above the audit's present {len(audit.rows)}, got {sample_size}.")
    order = draw_sample(audit.label_indices, len(audit.label_indices), audit.seed)
    unchecked_rows = order[audit.is_unchecked[order]]
    rows = np.concatenate([audit.rows, unchecked_rows])[:sample_size]
    return stored._replace(audit=dataclasses.replace(audit, rows=rows))


def _format_record(record: LabelRecord) -> str:
    """Return the path cell of a table's row, followed by its box if it has one."""
    return record.path + format_fragment(record.get_pixel_box())


def write_audit(table: Path, stored: StoredAudit, row_items: Sequence, answers: Answers) -> None:
    """Write the table, with `answers` filled in, and the stored audit beside it. Predictions would bias the answers."""
    rows = stored.audit.rows.tolist()
    write_item_table(table, [row_items[row] for row in rows], {"label": [str(answers.get(row, "")) for row in rows]})
    # Store the cells as the reader returns them, which can differ for a name with outer spaces or undecodable bytes.
    table_paths = tuple(map(_format_record, read_label_rows(table, lambda _: None)))
    save_audit(stored._replace(table_paths=table_paths), table.with_suffix(AUDIT_SUFFIX))


def is_unfilled_audit(table: Path) -> bool:
    """Return True if `table` is an audit's with no answer, and has no namesake, such as a workbook, that has any."""
    namesakes = [path for path in table.parent.glob(f"{glob.escape(table.stem)}.*") if is_table(path)]
    try:
        is_filled = any(row.label for path in namesakes for row in read_label_rows(path, lambda _: None))
    except InputError:
        return False
    return table.with_suffix(AUDIT_SUFFIX).exists() and not is_filled


def _list_stored_audits(table: Path, model_path: Path | None) -> list[Path]:
    """Return the stored audits that `table` may belong to: its namesake, or else those beside it or the model."""
    directories = [table.parent, *([model_path.parent] if model_path else [])]
    paths = {path.resolve() for directory in directories for path in directory.glob(f"*{AUDIT_SUFFIX}")}
    namesake = table.with_suffix(AUDIT_SUFFIX)
    return [namesake] if namesake.exists() else sorted(paths)


def _normalize_cell(cell: str) -> str:
    """Return a path cell with forward slashes and composed accents."""
    return unicodedata.normalize("NFC", cell).replace("\\", "/")


def _match_table_paths(stored: StoredAudit, table: Path, cells: Sequence[str]) -> list[int | None]:
    """Return the sample row that each path cell names: by the text that was written, or by the file's content."""
    rows = stored.audit.rows.tolist()
    by_hash = {stored.hashes[row]: row for row in rows}
    by_cell = dict(zip(map(_normalize_cell, stored.table_paths), rows, strict=False))
    return [
        by_cell[cell] if cell in by_cell else by_hash.get(try_content_hash(parse_item(table.parent / cell)))
        for cell in map(_normalize_cell, cells)
    ]


def read_audit(
    table: Path, model: PhotoModel, max_error_rate: float, notify: Notify, model_path: Path | None = None
) -> PhotoAudit:
    """Find the stored audit of `table`, and score it on the table's answers."""
    if not table.is_file():
        raise InputError(f"There is no audit table {table}; `kshot audit` writes one.")
    matches = []
    problem = f"{table.with_suffix(AUDIT_SUFFIX)} is missing, and holds the predictions that it was drawn for"
    for path in _list_stored_audits(table, model_path):
        stored = load_audit(path)
        messages: list[str] = []
        table_rows = read_label_rows(table, messages.append, stored.audit.classes.tolist())
        cells = list(map(_format_record, table_rows))
        rows = _match_table_paths(stored, table, cells)
        if None in rows:
            problem = f"{cells[rows.index(None)]!r} is not in the sample of {path.name}"
        else:
            matches.append((stored, dict.fromkeys(zip(rows, (row.label for row in table_rows), strict=True)), messages))
    if len(matches) > 1:
        problem = f"it fits {len(matches)} stored audits; give it the stem of its own {AUDIT_SUFFIX} file"
    if len(matches) != 1:
        raise InputError(f"{table} is not the table of an audit: {problem}.")
    stored, labels, messages = matches[0]
    answers: dict[int, str] = {}
    for row, label in labels:
        if row is not None and label and answers.setdefault(row, label) != label:
            cell = stored.table_paths[stored.audit.rows.tolist().index(row)]
            raise InputError(f"{table} gives {cell} two labels, {answers[row]!r} and {label!r}.")
    if unanswered_count := len(stored.audit.rows) - len(answers):
        messages.append(f"Unanswered rows of {table}, which count as wrong predictions: {unanswered_count:,}")
    if new_classes := sorted(set(answers.values()) - set(stored.audit.classes.tolist())):
        messages.append(f"Answers that are no class of the audited model: {format_list(new_classes)}")
    if stored.model_hash != compute_model_hash(model):
        messages.append("The model has changed since the audit, whose frozen predictions are used.")
    for message in messages:
        notify(message)
    return PhotoAudit(table, stored, score_audit(stored.audit, answers, max_error_rate))


def _create_mismatch_error(audit: PhotoAudit, cause: str) -> InputError:
    return InputError(f"{audit.table} was drawn for another collection: {cause}.")


def _find_audited_rows(audit: PhotoAudit, index: CollectionIndex) -> np.ndarray:
    """Return the audit's row for each item of `index`, which must have the audited photos and no other."""
    audited_rows = {key: row for row, key in enumerate(audit.stored.hashes)}
    rows = np.array([audited_rows.get(key, -1) for key in index.hashes], int)
    if (rows < 0).any():
        item = index.row_items[int(rows.argmin())]
        raise _create_mismatch_error(audit, f"{item} was not in it, or has been edited")
    if missing_count := len(audited_rows) - len(rows):
        raise _create_mismatch_error(audit, f"this one lacks {missing_count:,} of its {len(audited_rows):,} photos")
    return rows[index.rows]


def match_audited_collection(audit: PhotoAudit, collection: Collection, model: PhotoModel) -> CollectionIndex:
    """Return the index of `collection` whose rows are the audit's, without embedding. Refuse any other collection."""
    hashes = audit.stored.hashes
    if collection.is_plain:
        chunks = (chunk for file in collection.stored for _, chunk in file.iterate_features())
        if [key for chunk in chunks for key in compute_row_hashes(chunk)] != hashes:
            raise _create_mismatch_error(audit, f"{collection.name} has other rows, or has them in another order")
        return CollectionIndex(collection.items, np.arange(len(hashes)), hashes, collection.unreadable)
    audited_hashes = set(hashes)
    image_hashes = hash_images(collection.images)
    unreadable = {}
    for item, key in zip(collection.images, image_hashes, strict=True):
        if key not in audited_hashes and isinstance(item, FileItem):
            try:
                decode_area(get_path(item), get_box(item) or get_frame_crop(model.backbone), 1)
            except InputError as error:
                unreadable[item] = str(error)
            else:
                raise _create_mismatch_error(audit, f"{item} was not in it, or has been edited")
    index = index_photos(collection, image_hashes, list_stored_hashes(collection), unreadable)
    return CollectionIndex(index.items, _find_audited_rows(audit, index), hashes, index.unreadable)


def calibrate_threshold(
    report: AuditReport, labels: np.ndarray, probabilities: np.ndarray, is_unknown: np.ndarray
) -> AcceptanceThreshold:
    """Choose the threshold for another predictor's `labels[n]` and `probabilities[n]`, on the same audit sample."""
    audit = report.audit
    scores = np.where(is_unknown, -math.inf, probabilities)
    is_error = find_errors(audit.rows, labels[audit.rows], report.answers)
    threshold, _ = select_threshold(
        scores[audit.rows[is_error]], len(audit.rows), scores[audit.is_unchecked], report.max_error_rate
    )
    if threshold == math.inf:
        raise InputError(
            f"No threshold of the per-photo predictions keeps an error rate of {100 * report.max_error_rate:g}% on "
            f"{format_count(len(report.answers), 'answer')}, so none was kept. Check more photos, or allow more errors."
        )
    return AcceptanceThreshold(threshold, report.max_error_rate, len(audit.rows))


def check_audited_model(model: PhotoModel, audit: PhotoAudit) -> None:
    """Raise InputError unless `model` is the audited one. A later one may have been fitted to the answers."""
    if audit.stored.model_hash != compute_model_hash(model):
        raise InputError(f"The model has changed since {audit.table} was drawn, so a threshold needs a new audit.")


def fit_acceptance_threshold(
    model: PhotoModel, audit: PhotoAudit, collection: Collection, backbone: PathLike | None = None
) -> AcceptanceThreshold:
    """Return the threshold for later photos, which `predict` scores one by one and not by the collection posterior."""
    check_audited_model(model, audit)
    rows = match_audited_collection(audit, collection, model).rows
    predictions = predict_collection(model, embed_collection(collection, model, backbone, lambda _: None))
    items = np.unique(rows, return_index=True)[1]  # The first item of each of the audit's rows.
    labels = np.array(predictions.classes)[predictions.predicted_indices[items]]
    return calibrate_threshold(audit.report, labels, predictions.confidence[items], predictions.is_unknown[items])
