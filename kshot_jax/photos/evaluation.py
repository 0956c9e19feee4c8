"""Accuracy and calibration of a model on labelled photos that are not among its examples."""

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NotRequired, TypedDict, cast

import numpy as np

from kshot_jax.array_ops import l2_normalize
from kshot_jax.backbones.embedding import EmbeddingResult, embed_files
from kshot_jax.data.class_names import compute_spelling_key, normalize_class_name
from kshot_jax.data.perceptual_hash import decode_perceptual_hash, find_original_indices, has_duplicate_in
from kshot_jax.data.regions import FileItem, Region, get_frame_key, get_path, split_fragment
from kshot_jax.data.sources import Source, compute_content_hash
from kshot_jax.errors import InputError
from kshot_jax.evaluation.metrics import compute_scores, summarize_scores
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.examples import report_unreadable, report_whole_photos
from kshot_jax.photos.label_sources import TEST_SPLITS, TableOptions, read_labelled_photos
from kshot_jax.photos.model import check_photo_model
from kshot_jax.photos.prediction import check_coverage, get_backbone, predict_embedded
from kshot_jax.progress import Notify, format_count, format_list, log_message

_CONFIDENCE_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_DISTANCE_SAMPLE_SIZE = 1024


class SubsetAccuracy(TypedDict):
    """The number of `photos` of a class or group, and their `accuracy`."""

    photos: int
    accuracy: float


class Confusion(TypedDict):
    """The number of `photos` of the class `label` that were `predicted` as another."""

    label: str
    predicted: str
    photos: int


class Mistake(TypedDict):
    """A photo of the class `label` that was `predicted` as another, with that `probability`."""

    path: str
    label: str
    predicted: str
    probability: float


class SelectiveAccuracy(SubsetAccuracy):
    """The predictions with at least this `confidence`, which are the fraction `kept` of all."""

    confidence: float
    kept: float


class Evaluation(TypedDict):
    """The result of `evaluate_photos`. The field names are the keys of `kshot evaluate`'s JSON file.

    Attributes
    ----------
    photos : int
        The number of distinct photos of the model's classes that were scored.
    accuracy, nll, ece, confidence : float
        Their accuracy, mean negative log-likelihood, expected calibration error and mean confidence.
    accuracy_interval : list of float
        A 95% Wilson interval. With `group_by`, it treats the groups as the independent units. Otherwise, the boxes
        of one frame form a unit.
    calibration : dict of str to list
        The `count`, `confidence` and `accuracy` of each confidence bin.
    coverage, covered, list_length : float
        The requested and the actual coverage of the candidate lists, and their mean length.
    wrongly_unknown : float
        The fraction of the scored photos that were marked unknown.
    untaught_photos, untaught_unknown : int
        The number of photos of other classes, and how many of them were marked unknown.
    classes : dict of str to SubsetAccuracy
        The accuracy of each class.
    confusions : list of Confusion
        By decreasing frequency.
    mistakes : list of Mistake
        By decreasing probability.
    by_confidence : list of SelectiveAccuracy
        The accuracy above each of several confidence thresholds.
    groups : dict of str to SubsetAccuracy
        With `group_by`, the accuracy of each group.
    shared_groups : list of str
        With `group_by`, the groups that also hold examples of the model.
    """

    photos: int
    accuracy: float
    nll: float
    ece: float
    confidence: float
    accuracy_interval: list[float]
    calibration: dict[str, list[float]]
    coverage: float
    covered: float
    list_length: float
    wrongly_unknown: float
    untaught_photos: int
    untaught_unknown: int
    classes: dict[str, SubsetAccuracy]
    confusions: list[Confusion]
    mistakes: list[Mistake]
    by_confidence: list[SelectiveAccuracy]
    groups: NotRequired[dict[str, SubsetAccuracy]]
    shared_groups: NotRequired[list[str]]


def _find_feature_duplicates(model: PhotoModel, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return which photos are much nearer to an example of their class than the examples are to each other.

    This serves the examples of version 1 models, which have no perceptual hash.
    """
    examples = l2_normalize(model.features[:, 0])
    sample = examples[:: math.ceil(len(examples) / _DISTANCE_SAMPLE_SIZE)]
    typical_distance = np.median(np.partition(1 - sample @ examples.T, 1, axis=1)[:, 1])
    features = l2_normalize(features)
    is_duplicate = np.zeros(len(labels), bool)
    for example, row in zip(model.examples, examples, strict=True):
        if not example.sketch:
            is_same_class = labels == example.label
            distances = 1 - features[is_same_class] @ row
            is_duplicate[is_same_class] |= distances < min(typical_distance / 4, 0.02)
    return is_duplicate


def _list_frames(hashes: Iterable[str]) -> np.ndarray:
    """Return a key for each item that the regions of one file share."""
    return np.array(list(map(get_frame_key, hashes)), str)


def _find_first_rows(frames: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted first rows of the distinct (frame, label) pairs, and each row's index among them.

    A frame's regions share its perceptual hash, so one of each label stands for the others.
    """
    first_rows: dict[tuple[str, str], int] = {}
    rows = [first_rows.setdefault(pair, row) for row, pair in enumerate(zip(frames, labels, strict=True))]
    return np.unique(rows, return_inverse=True)


def _find_training_copies(model: PhotoModel, photos: EmbeddingResult, labels: np.ndarray) -> np.ndarray:
    """Return which items are in an example's file, or in a resized or recompressed copy with the same label."""
    frames = _list_frames(photos.hashes)
    is_copy = np.isin(frames, _list_frames(example.sha256 for example in model.examples))
    sketched = [example for example in model.examples if example.sketch]
    if sketched:
        distinct = {(get_frame_key(example.sha256), example.label): example.sketch for example in sketched}
        stored = np.stack(list(map(decode_perceptual_hash, distinct.values())))
        is_copy |= has_duplicate_in(photos.perceptual_hashes, stored, labels.tolist(), [label for _, label in distinct])
    if len(sketched) < len(model.examples) > 1:
        is_copy |= _find_feature_duplicates(model, photos.features, labels)
    return np.isin(frames, frames[is_copy])


def _select_new_photos(model: PhotoModel, photos: EmbeddingResult, labels: np.ndarray, notify: Notify) -> np.ndarray:
    """Return a mask of one copy of each item that shares no frame with an example, and that has a single label."""
    is_training = _find_training_copies(model, photos, labels)
    _, first_rows, item_indices = np.unique(photos.hashes, return_index=True, return_inverse=True)
    first_labels = labels[first_rows]
    differs_from_first = labels != first_labels[item_indices]
    has_several_labels = np.isin(item_indices, item_indices[differs_from_first])
    frames = _list_frames(photos.hashes)
    rows, row_indices = _find_first_rows(frames, labels)
    originals = rows[find_original_indices(photos.perceptual_hashes[rows], labels[rows].tolist())][row_indices]
    is_whole = np.array([not isinstance(source, Region) for source in photos.paths])
    conflicting_originals = originals[has_several_labels & is_whole]
    is_conflicting = (has_several_labels | np.isin(originals, conflicting_originals)) & ~is_training
    is_repeat = (frames[originals] != frames) | (first_rows[item_indices] != np.arange(len(labels)))
    is_repeat &= ~is_training & ~is_conflicting
    is_own = is_whole | np.isin(photos.hashes, [example.sha256 for example in model.examples])
    for mask, reason in (
        (is_training & is_own, "The model's own photos and their copies, left out"),
        (is_training & ~is_own, "Boxes in the frames of the model's examples, or in copies of those, left out"),
        (is_conflicting, "Copies of one photo under several classes, left out"),
        (is_repeat, "Copies of other photos here, not counted again"),
    ):
        if mask.any():
            paths = [photos.paths[row] for row in np.flatnonzero(mask)]
            notify(f"{reason}: {format_count(len(paths), 'photo')}, {format_list(paths, 5)}")
    return ~(is_training | is_conflicting | is_repeat)


def _get_directory(source: Source) -> str:
    return os.path.normpath(get_path(source).parent) if isinstance(source, FileItem) else ""


def _has_example_file(directory: str, file_hashes: Sequence[tuple[str, str]]) -> bool:
    """Return True if `directory` holds one of these (file name, content hash) pairs."""
    for file_name, sha256 in file_hashes:
        with contextlib.suppress(InputError):
            if get_frame_key(compute_content_hash(Path(directory, file_name))) == get_frame_key(sha256):
                return True
    return False


def _find_shared_directories(model: PhotoModel, directories: Sequence[str], is_requested: bool) -> list[str]:
    """Return the `directories` that examples of the model came from.

    A model stores only the name of each example's directory. A name that is also a class, as in `train/cat` and
    `test/cat`, identifies no group, so such a directory must hold an example's file. Unless grouping `is_requested`,
    only names count, and only if the examples come from several such directories.
    """
    files_by_name = defaultdict(list)
    for example in model.examples:
        name, _, file_name = split_fragment(example.name)[0].rpartition("/")
        files_by_name[name].append((file_name, example.sha256))
    class_keys = {compute_spelling_key(name.rpartition("/")[2]) for name in model.classes}
    group_names = {name for name in files_by_name if name and compute_spelling_key(name) not in class_keys}
    if not is_requested and len(group_names) < 2:
        return []
    shared = []
    for directory in sorted(set(directories) - {""}):
        name = normalize_class_name(os.path.basename(os.path.abspath(directory)))
        if name in group_names or (
            is_requested and _has_example_file(directory, files_by_name[name] + files_by_name[""])
        ):
            shared.append(directory)
    return shared


def compute_accuracy_interval(is_correct: np.ndarray, groups: np.ndarray | None = None) -> list[float]:
    """Return a 95% Wilson interval; with `groups`, at the effective sample size of a cluster sample."""
    from scipy import stats

    accuracy = is_correct.mean()
    sample_size = float(len(is_correct))
    quantile = stats.norm.ppf(0.975)
    if groups is not None:
        residuals = np.bincount(np.unique(groups, return_inverse=True)[1], is_correct - accuracy)
        group_count = len(residuals)
        if group_count < 2:
            return [0.0, 1.0]
        variance = group_count / (group_count - 1) * np.sum(residuals**2) / sample_size**2
        if accuracy in (0, 1):  # Nothing shows how correlated errors are, so each group counts once.
            sample_size = group_count
        elif variance > 0:
            sample_size = min(sample_size, accuracy * (1 - accuracy) / variance)
        quantile = stats.t.ppf(0.975, group_count - 1)
    ratio = quantile**2 / sample_size
    half_width = np.sqrt(ratio * accuracy * (1 - accuracy) + ratio**2 / 4)
    return [float(np.clip((accuracy + ratio / 2 + sign * half_width) / (1 + ratio), 0, 1)) for sign in (-1, 1)]


def _measure_subset(is_correct: np.ndarray) -> SubsetAccuracy:
    return SubsetAccuracy(photos=len(is_correct), accuracy=float(is_correct.mean()))


def _measure_by_key(is_correct: np.ndarray, keys: np.ndarray) -> dict[str, SubsetAccuracy]:
    return {str(key): _measure_subset(is_correct[keys == key]) for key in np.unique(keys)}


def evaluate_photos(
    model: PhotoModel,
    photos: object,
    coverage: float = 0.9,
    backbone: PathLike | None = None,
    notify: Notify = log_message,
    *,
    labels: object = None,
    group_by: Literal["directory"] | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    images: PathLike | None = None,
    box_format: str | None = None,
    box_units: str | None = None,
    min_confidence: float | None = None,
) -> Evaluation:
    """Measure accuracy and calibration on labelled photos.

    Copies of a photo count once, and copies of the model's examples do not count. Each box counts as a photo, unless
    the model has an example from the same frame.

    Parameters
    ----------
    model : PhotoModel
        From `fit_photos` or `load_model`.
    photos : path, sequence or mapping
        Labelled photos, as for `fit_photos`. Of a directory with splits, `test/` is read, or else `val/`.
    coverage : float
        The requested coverage of the candidate lists, in (0, 1].
    backbone : str or PathLike, optional
        The location of the model's backbone, if it has moved.
    notify : callable
        Receives a message for everything that is left out, and a warning if photos share a directory with examples.
    labels : str or sequence, optional
        One class for all of `photos`, or one for each.
    group_by : {"directory"}, optional
        Treat the photos of a directory, such as one camera's, as correlated, and report each directory's accuracy.
    path_column, label_column, images, box_format, box_units, min_confidence : optional
        As for `fit_photos`.

    Returns
    -------
    Evaluation
        A dictionary of metrics.

    Raises
    ------
    InputError
        If an argument is invalid, or no photo is both new and of one of the model's classes.
    """
    check_photo_model(model)
    check_coverage(coverage)
    if group_by not in (None, "directory"):
        raise InputError(f"group_by must be 'directory' or None, got {group_by!r}.")
    classes = np.array(model.classes)
    options = TableOptions(path_column, label_column, images, box_format, box_units, min_confidence)
    labelled = read_labelled_photos(photos, notify, labels, model.classes, TEST_SPLITS, options)
    if other_classes := sorted(set(labelled.values()) - set(model.classes)):
        notify(f"Classes that the model does not have, left out of the accuracy: {format_list(other_classes, 100)}")
    embedded = embed_files(list(labelled), get_backbone(model, backbone), with_perceptual_hashes=True)
    report_unreadable(embedded.unreadable, notify)
    report_whole_photos(model, embedded.paths, notify)
    all_labels = np.array([labelled[source] for source in embedded.paths], str)
    is_new = _select_new_photos(model, embedded, all_labels, notify) if embedded.paths else np.zeros(0, bool)
    is_known_class = np.isin(all_labels, classes)
    rows = np.flatnonzero(is_new & is_known_class)
    if not len(rows):
        raise InputError("There is no new photo of a class that the model has, so there is nothing to measure.")

    predictions = predict_embedded(model, embedded, coverage)
    prediction = predictions.open_set
    true_labels = all_labels[rows]
    y = np.searchsorted(classes, true_labels)
    predicted = classes[predictions.predicted_indices[rows]]
    confidence = predictions.confidence[rows]
    is_correct = predicted == true_labels
    is_candidate = predictions.is_candidate[rows]
    directories = np.array([_get_directory(embedded.paths[row]) for row in rows])
    shared = _find_shared_directories(model, directories.tolist(), group_by is not None)
    if shared:
        notify(
            f"Warning: training and test photos share {format_count(len(shared), 'group')}, so the accuracy may "
            f"overstate that on a new directory: {format_list(shared)}"
        )
    frames = _list_frames(embedded.hashes)[rows]
    groups = directories if group_by else frames if len(set(frames)) < len(frames) else None
    scores = summarize_scores(compute_scores(np.asarray(prediction.log_probs)[rows][None], y))
    confusions = Counter(zip(true_labels[~is_correct].tolist(), predicted[~is_correct].tolist(), strict=True))
    result = {name: value for name, value in scores.items() if not name.endswith("ci95")} | {
        "photos": len(rows),
        "accuracy_interval": compute_accuracy_interval(is_correct, groups),
        "coverage": coverage,
        "covered": float(is_candidate[np.arange(len(y)), y].mean()),
        "list_length": float(is_candidate.sum(axis=1).mean()),
        "wrongly_unknown": float(prediction.unknown[rows].mean()),
        "untaught_photos": int(np.sum(is_new & ~is_known_class)),
        "untaught_unknown": int(np.sum(is_new & ~is_known_class & prediction.unknown)),
        "classes": _measure_by_key(is_correct, true_labels),
        "confusions": [
            Confusion(label=label, predicted=other, photos=count) for (label, other), count in confusions.most_common()
        ],
        "mistakes": [
            Mistake(
                path=str(embedded.paths[rows[index]]),
                label=str(true_labels[index]),
                predicted=str(predicted[index]),
                probability=float(confidence[index]),
            )
            for index in np.argsort(-confidence, kind="stable")
            if not is_correct[index]
        ],
        "by_confidence": [
            SelectiveAccuracy(
                confidence=threshold,
                kept=float(np.mean(confidence >= threshold)),
                **_measure_subset(is_correct[confidence >= threshold]),
            )
            for threshold in _CONFIDENCE_THRESHOLDS
            if confidence.max() >= threshold
        ],
    }
    if group_by:
        result |= {"groups": _measure_by_key(is_correct, directories), "shared_groups": shared}
    return cast(Evaluation, result)
