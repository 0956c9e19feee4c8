"""MegaDetector's batch output, as specified at https://lila.science/megadetector-output-format.

Each image has detections with a category, a confidence and a box of left, top, width and height in fractions of the
upright image. A species classifier may have added classifications to a detection.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from kshot_jax.data.tables.boxes import make_box
from kshot_jax.data.tables.columns import find_requested_column
from kshot_jax.data.tables.records import LabelRecord, MissingLabelsError, Table, format_cell
from kshot_jax.errors import InputError
from kshot_jax.progress import Notify, format_count, format_list

_DEFAULT_CATEGORIES = {"1": "animal", "2": "person", "3": "vehicle"}
# The typical thresholds that MegaDetector writes, for files that have none.
_VERSION_4_THRESHOLD = 0.8
_DETECTION_THRESHOLD = 0.2
_CLASSIFICATION_THRESHOLD = 0.75
_VIDEO_EXTENSIONS = (".mp4", ".avi", ".mov", ".mkv", ".mpg", ".mpeg", ".m4v", ".wmv", ".flv")


def matches_document(document: object) -> bool:
    """Return True if `document` has a list of images with detections."""
    if not (isinstance(document, dict) and isinstance(images := document.get("images"), list)):
        return False
    return "detection_categories" in document or any(isinstance(item, dict) and "detections" in item for item in images)


def _get_typical_threshold(info: dict[str, Any]) -> float:
    metadata = info.get("detector_metadata") or {}
    if (threshold := metadata.get("typical_detection_threshold")) is not None:
        if not 0 <= float(threshold) <= 1:
            raise InputError(
                f"typical_detection_threshold must be from 0 to 1, got {threshold}. Give --min-confidence."
            )
        return float(threshold)
    # Only early files of version 4 do not name their detector.
    default = "v4" if str(info.get("format_version")) in ("1.0", "1.1") else ""
    detector = str(metadata.get("megadetector_version") or info.get("detector") or default)
    return _VERSION_4_THRESHOLD if re.search(r"v[234](?!\d)", detector) else _DETECTION_THRESHOLD


def _get_species(detection: dict[str, Any], names: dict[str, str], threshold: float) -> str:
    """Return the most probable classification, or an empty string if it is below `threshold`."""
    pairs = [(float(item[1]), format_cell(item[0])) for item in detection.get("classifications") or ()]
    confidence, category = max(pairs, default=(-1, ""))
    return format_cell(names.get(category, category)) if confidence >= threshold else ""


def _select_images(document: dict[str, Any], table: Table, notify: Notify) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number and the entry of each still image that the detector processed, and report the others."""
    failures = []
    videos = []
    for number, image in enumerate(document["images"], 1):
        name = format_cell(image["file"])
        if image.get("failure") or image.get("detections") is None:
            failures.append(f"{name} ({image.get('failure') or 'no result'})")
        elif "frame_rate" in image or name.lower().endswith(_VIDEO_EXTENSIONS):
            videos.append(name)
        else:
            yield number, image
    if failures:
        notify(f"{table.path}: files on which the detector failed, left out: {format_list(failures, 5)}")
    if videos:
        notify(f"{table.path}: videos, left out: {format_list(videos, 5)}")


def parse_document(
    document: dict[str, Any], table: Table, notify: Notify, min_confidence: float | None = None
) -> list[LabelRecord]:
    """Return a record for each detection with at least `min_confidence`, by default the file's typical threshold.

    The label is the classification for the categories that a classifier was applied to, and otherwise the category.
    """
    info = document.get("info") or {}
    threshold = _get_typical_threshold(info) if min_confidence is None else min_confidence
    species_threshold = (info.get("classifier_metadata") or {}).get("typical_classification_threshold")
    species_threshold = float(_CLASSIFICATION_THRESHOLD if species_threshold is None else species_threshold)
    species_names = document.get("classification_categories") or {}
    categories = document.get("detection_categories") or _DEFAULT_CATEGORIES
    images = list(_select_images(document, table, notify))
    field = find_requested_column(
        ["category", "classifications"], table.label_column or "classifications", "--label-column", MissingLabelsError
    )
    classified_categories = {
        format_cell(detection["category"])
        for _, image in images
        for detection in image["detections"]
        if field == "classifications" and detection.get("classifications")
    }
    records: list[LabelRecord] = []
    counts: Counter[str] = Counter()
    empty_count = 0
    unlisted = set()
    for number, image in images:
        previous_count = len(records)
        for index, detection in enumerate(image["detections"], 1):
            category = format_cell(detection["category"])
            if not float(detection["conf"]) >= threshold:  # MegaDetector's removal of repeats negates `conf`.
                continue
            if category not in categories:  # The specification treats it as no detection.
                unlisted.add(category)
                continue
            label = format_cell(categories[category])
            counts[label] += 1
            if category in classified_categories:
                label = _get_species(detection, species_names, species_threshold)
            location = f"image {number}, detection {index}"
            box = make_box(detection["bbox"], "xywh", location, "fractions")
            records.append(LabelRecord(location, format_cell(image["file"]), label, box=box))
        empty_count += len(records) == previous_count
    if unlisted:
        notify(f"{table.path}: categories not in detection_categories, left out: {format_list(sorted(unlisted))}")
    if not records:
        raise InputError(f"no detection has a confidence of at least {threshold:g}; --min-confidence changes that.")
    sizes = format_list(f"{count:,} {name}" for name, count in counts.most_common())
    notify(
        f"{table.path}: {format_count(len(records), 'detection')} with confidence >= {threshold:g} ({sizes})."
        + (f" Frames without one, left out: {empty_count:,}" if empty_count else "")
    )
    if table.needs_labels:
        origin = "classifications" if classified_categories else "categories"
        notify(f"{table.path}: the labels are a model's {origin}, which no person has checked.")
    return records
