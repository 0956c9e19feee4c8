"""Prediction of photos. A model's classifier and backbone are created once and shared between threads."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NotRequired, Self, TypedDict

import numpy as np
from scipy.special import entr

from kshot_jax.api import OpenSetPrediction
from kshot_jax.array_ops import Array, softmax
from kshot_jax.backbones.embedding import EmbeddingResult, raise_if_unreadable
from kshot_jax.blas import limit_blas_threads
from kshot_jax.data.regions import Region
from kshot_jax.data.sources import InMemoryImage, Source
from kshot_jax.discriminant.prediction_sets import SetPrediction
from kshot_jax.errors import InputError
from kshot_jax.io.formats.models import AcceptanceThreshold, PhotoModel
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.classifier import PhotoClassifier
from kshot_jax.photos.collection_features import EmbeddedCollection, embed_collection
from kshot_jax.photos.collection_index import CollectionIndex, select_elements
from kshot_jax.photos.collection_parser import parse_collection
from kshot_jax.photos.model import check_photo_model
from kshot_jax.photos.model_cache import get_backbone as get_backbone
from kshot_jax.photos.model_cache import get_cached
from kshot_jax.progress import Notify, create_progress_bar, log_message

CHUNK_ROWS = 8192


class PredictionRecord(TypedDict):
    """The prediction of one photo. The field names are the keys of `kshot predict`'s JSON file.

    Attributes
    ----------
    path : str
        The photo's path, `image N` for the image in memory at index N, or the id of an embedding without a photo.
    box : list of int
        The left, top, right and bottom of a region, in pixels; absent for a whole photo.
    label : str
        The most probable class, also if the photo is unknown.
    probability : float
        The probability of `label`.
    probabilities : dict of str to float
        The probability of each class.
    candidates : list of str
        The most probable classes that reach the coverage, and any that is plausible at a conservative temperature.
    unknown : bool
        Whether the photo is likely unrelated to the model's classes.
    familiarity : float
        The probability that the photo belongs to one of the model's classes.
    accepted : bool
        Whether the prediction passes the model's acceptance threshold; absent if the model has none.
    """

    path: str
    box: NotRequired[list[int]]
    label: str
    probability: float
    probabilities: dict[str, float]
    candidates: list[str]
    unknown: bool
    familiarity: float
    accepted: NotRequired[bool]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """The result of `predict_photos`: a sequence with a `PredictionRecord` for each readable photo.

    Attributes
    ----------
    classes : list of str
        The model's classes.
    index : CollectionIndex
        The n photos, and the row of each. Identical photos share one of the m rows.
    row_features : ndarray of shape (m, d)
    row_predictions : OpenSetPrediction
    row_candidates : bool ndarray of shape (m, classes)
        The values of `features`, `open_set` and `is_candidate` for each row.
    coverage : float
        The requested probability of each record's `candidates`.
    acceptance_threshold : AcceptanceThreshold or None
        The model's threshold.
    """

    classes: list[str]
    index: CollectionIndex
    row_features: np.ndarray
    row_predictions: OpenSetPrediction
    row_candidates: np.ndarray
    coverage: float
    acceptance_threshold: AcceptanceThreshold | None = None

    @functools.cached_property
    def paths(self) -> list:
        """The path, region, image in memory or row id of each of the n photos."""
        return list(self.index.items)

    @functools.cached_property
    def hashes(self) -> list[str]:
        """The content hash of each file."""
        return list(select_elements(list(self.index.hashes), self.index.rows))

    @property
    def unreadable(self) -> dict:
        """The files that were skipped, with the causes."""
        return self.index.unreadable

    @functools.cached_property
    def features(self) -> np.ndarray:
        """The photos' embeddings, of shape (n, d)."""
        return self.row_features[self.index.rows]

    @functools.cached_property
    def open_set(self) -> OpenSetPrediction:
        """The arrays `log_probs` (n, classes), `familiarity` (n,) and `unknown` (n,)."""
        return OpenSetPrediction(*(values[self.index.rows] for values in self.row_predictions))

    @functools.cached_property
    def is_candidate(self) -> np.ndarray:
        """Whether each class is among each record's `candidates`, of shape (n, classes)."""
        return self.row_candidates[self.index.rows]

    def _compute_probabilities(self, rows: np.ndarray | slice) -> np.ndarray:
        return softmax(np.asarray(self.row_predictions.log_probs[rows], float))

    def _reduce_probabilities(self, reduce: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return a value `[n]` of each photo's probabilities, without holding them all in double precision."""
        starts = range(0, len(self.row_features) or 1, CHUNK_ROWS)
        chunks = [reduce(self._compute_probabilities(slice(start, start + CHUNK_ROWS))) for start in starts]
        return np.concatenate(chunks)[self.index.rows]

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        """The class probabilities, of shape (n, classes)."""
        return self._compute_probabilities(self.index.rows)

    @functools.cached_property
    def is_unknown(self) -> np.ndarray:
        """Which photos seem unrelated to the model's classes, of shape (n,)."""
        return np.asarray(self.row_predictions.unknown)[self.index.rows]

    @functools.cached_property
    def predicted_indices(self) -> np.ndarray:
        """The index in `classes` of each photo's most probable class, of shape (n,)."""
        return np.argmax(self.row_predictions.log_probs, axis=1)[self.index.rows]

    @functools.cached_property
    def confidence(self) -> np.ndarray:
        """The probability of each photo's most probable class, of shape (n,)."""
        return self._reduce_probabilities(lambda probabilities: probabilities.max(axis=1))

    @functools.cached_property
    def accepted(self) -> np.ndarray | None:
        """Which predictions pass the acceptance threshold, of shape (n,); None without a threshold."""
        if self.acceptance_threshold is None:
            return None
        return ~self.is_unknown & (self.confidence >= self.acceptance_threshold.min_probability)

    @property
    def expected_errors(self) -> float:
        """The expected number of errors among the photos that are not unknown, if the classes cover them all."""
        return float((1 - self.confidence[~self.is_unknown]).sum())

    def __len__(self) -> int:
        """Return the number of readable photos."""
        return len(self.index.rows)

    def __getitem__(self, index: int) -> PredictionRecord:
        """Return the record of the photo at `index`."""
        row = self.index.rows[index]
        item = self.index.items[index]
        probabilities = self._compute_probabilities(slice(row, row + 1))[0]
        candidate_count = self.row_candidates[row].sum()
        candidates = [self.classes[rank] for rank in np.argsort(-probabilities, kind="stable")[:candidate_count]]
        record = PredictionRecord(
            path=str(item.path if isinstance(item, Region) else item),
            label=candidates[0],
            probability=float(probabilities.max()),
            probabilities=dict(zip(self.classes, probabilities.tolist(), strict=True)),
            candidates=candidates,
            unknown=bool(self.row_predictions.unknown[row]),
            familiarity=float(self.row_predictions.familiarity[row]),
        )
        if isinstance(item, Region):
            record["box"] = list(item.box)
        if self.accepted is not None:
            record["accepted"] = bool(self.accepted[index])
        return record

    def __iter__(self) -> Iterator[PredictionRecord]:
        """Iterate over the records."""
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        """Summarize the predictions without their arrays."""
        return f"Predictions({len(self)} photos, {len(self.classes)} classes)"

    def sort_by_uncertainty(self) -> Self:
        """Reorder the photos.

        Returns
        -------
        Predictions
            The unknown photos first, and then the others, each by decreasing entropy.
        """
        entropy = self._reduce_probabilities(lambda probabilities: entr(probabilities).sum(axis=1))
        order = np.lexsort((-entropy, ~self.is_unknown))
        items = select_elements(self.index.items, order)
        return dataclasses.replace(
            self, index=dataclasses.replace(self.index, items=items, rows=self.index.rows[order])
        )


def get_classifier(model: PhotoModel) -> PhotoClassifier:
    """Return the model's classifier, which is fitted on first use."""

    def fit_classifier() -> PhotoClassifier:
        with limit_blas_threads(wait=True):
            return PhotoClassifier(model)

    return get_cached(model, PhotoClassifier, fit_classifier)


def predict_features(model: PhotoModel, features: np.ndarray, coverage: float = 0.9) -> SetPrediction:
    """Predict the photos with these `features[n, d]`."""
    if not len(features):
        log_probs = np.zeros((0, len(model.classes)))
        return SetPrediction(log_probs, np.zeros(0), np.zeros(0, bool), log_probs.astype(bool))
    if features.shape[1] != model.features.shape[-1]:
        raise InputError(
            f"The model is damaged: it has {model.features.shape[-1]} features, and its backbone {features.shape[1]}."
        )
    classifier = get_classifier(model)
    with limit_blas_threads():
        return classifier.predict_sets(features, coverage)


def _predict_chunk(model: PhotoModel, features: np.ndarray, coverage: float, start: int) -> tuple[Array, ...]:
    """Return the fields of a `SetPrediction` for the rows from `start` on."""
    chunk = np.asarray(features[start : start + CHUNK_ROWS], np.float32)
    if not (is_finite := np.isfinite(chunk).all(axis=1)).all():
        raise InputError(f"Row {start + is_finite.argmin()} of the features holds NaN or infinity.")
    return predict_features(model, chunk, coverage)


def predict_collection(model: PhotoModel, embedded: EmbeddedCollection, coverage: float = 0.9) -> Predictions:
    """Predict each row of a collection, in chunks."""
    index, features = embedded
    arrays = _predict_chunk(model, features, coverage, 0)
    if len(features) > CHUNK_ROWS:
        chunks = arrays
        arrays = tuple(np.empty((len(features), *array.shape[1:]), array.dtype) for array in arrays)
        with create_progress_bar("Predicting", len(features), "row") as progress_bar:
            for start in range(0, len(features), CHUNK_ROWS):
                chunks = _predict_chunk(model, features, coverage, start) if start else chunks
                for array, chunk in zip(arrays, chunks, strict=True):
                    array[start : start + CHUNK_ROWS] = chunk
                progress_bar.update(len(chunks[0]))
    open_set = OpenSetPrediction(*arrays[:-1])
    candidates = np.asarray(arrays[-1])
    return Predictions(model.classes, index, features, open_set, candidates, coverage, model.acceptance_threshold)


def predict_embedded(model: PhotoModel, embedded: EmbeddingResult, coverage: float = 0.9) -> Predictions:
    """Predict photos that are already embedded, each in a row of its own."""
    index = CollectionIndex(embedded.paths, np.arange(len(embedded.paths)), embedded.hashes, embedded.unreadable)
    return predict_collection(model, EmbeddedCollection(index, embedded.features), coverage)


def check_coverage(coverage: float) -> None:
    """Raise InputError unless `coverage` is a positive probability."""
    if not 0 < coverage <= 1:
        raise InputError(f"coverage must be above 0 and at most 1, such as 0.9; got {coverage}.")


def predict_photos(
    model: PhotoModel,
    paths: object,
    coverage: float = 0.9,
    backbone: PathLike | None = None,
    notify: Notify = log_message,
) -> Predictions:
    """Predict the class of each photo, independently of the other photos.

    Parameters
    ----------
    model : PhotoModel
        From `fit_photos` or `load_model`.
    paths : image or sequence of images
        Paths of files or directories, regions, bytes, binary files, PIL images or arrays. A path may also be a `.txt`
        list of paths, a table of boxes, a file from `kshot embed`, or an `.npy` or `.npz` file of embeddings.
    coverage : float
        The probability, in (0, 1], that a photo's `candidates` should hold its class.
    backbone : str or PathLike, optional
        The location of the model's backbone, if it has moved.
    notify : callable
        Receives a message about the files in directories that are not images.

    Returns
    -------
    Predictions
        A record for each readable photo, in order. Unreadable files are listed in `unreadable`.

    Raises
    ------
    InputError
        If there is no image, if stored features are not those of the model's backbone, or if an image in memory is
        unreadable, so that records always align with such images.
    """
    check_photo_model(model)
    check_coverage(coverage)
    # A service's temporary file has no extension, and its content must not name other files.
    collection = parse_collection(paths, notify, detects_lists=False)
    embedded = embed_collection(collection, model, backbone, notify)
    unreadable = embedded.index.unreadable
    in_memory: dict[Source, str] = {item: unreadable[item] for item in unreadable if isinstance(item, InMemoryImage)}
    raise_if_unreadable(in_memory, len(collection.images))
    return predict_collection(model, embedded, coverage)
