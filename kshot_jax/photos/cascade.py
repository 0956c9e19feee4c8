"""Embeds a large collection with the backbone's cheap member, and only some photos with its costly one.

The features that this module returns may be approximate. They must not be stored in a model, a cache or a file.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kshot_jax.backbones.backbone import Backbone
from kshot_jax.backbones.embedding import embed_files, read_cached_features
from kshot_jax.collection.cascade import CascadeReport, impute_features, rank_rows, run_cascade
from kshot_jax.collection.posterior import CollectionPosterior
from kshot_jax.data.sources import Source
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.parallel import is_cpu_backend
from kshot_jax.photos.collection import fit_photo_collection
from kshot_jax.photos.collection_index import create_unreadable_error
from kshot_jax.progress import Notify, log_message

MIN_PHOTO_COUNT = 300


class AddedPhotos(NamedTuple):
    """The readable sources with their content hashes, in order, and the errors of the others."""

    paths: list
    hashes: list[str]
    unreadable: dict


class CascadeFit(NamedTuple):
    """The result of `fit_with_cascade`."""

    posterior: CollectionPosterior
    hashes: list[str]  # of the posterior's rows: distinct and sorted, so that no rename changes the result
    files: dict  # the content hash of each readable source, in order
    unreadable: dict  # the error message of each other source
    is_exact: np.ndarray  # [rows]: whether a row's features are exact


class PhotoCascade:
    """The features of a collection's photos, by content hash. Only one thread at a time may use it.

    It embeds every photo exactly if `exact` is set, the backbone has no cheap member, `photo_count` is small, or the
    backbone runs on an accelerator, where a second decoding costs more than the costly member does.
    """

    def __init__(self, backbone: Backbone, photo_count: int, exact: bool = False) -> None:
        self._backbone = backbone
        self.is_enabled = not exact and bool(backbone.members) and photo_count >= MIN_PHOTO_COUNT and is_cpu_backend()
        self._sources: dict[str, Source] = {}
        self._features: dict[str, np.ndarray] = {}  # The costly block is NaN until it is computed.
        self._failed: set[str] = set()

    def add_photos(self, sources: Sequence[Source]) -> AddedPhotos:
        """Embed `sources` with the cheap member, and read the costly features that are in the cache."""
        embedded = embed_files(sources, self._backbone.members[1] if self.is_enabled else self._backbone)
        features = embedded.features
        cached = {}
        if self.is_enabled:
            costly_member = self._backbone.members[0]
            features = np.pad(features, ((0, 0), (costly_member.feature_count, 0)), constant_values=np.nan)
            cached = read_cached_features(embedded.hashes, costly_member)
        self._sources.update(zip(embedded.hashes, embedded.paths, strict=True))
        self._failed.difference_update(embedded.hashes)
        for key, row in zip(embedded.hashes, features, strict=True):
            self._features.setdefault(key, row)
        self._set_costly_features(cached.items())
        return AddedPhotos(embedded.paths, embedded.hashes, embedded.unreadable)

    def add_features(self, hashes: Sequence[str], features: np.ndarray) -> None:
        """Add photos whose exact `features[n, d]` are known."""
        self._features.update(zip(hashes, np.array(features, np.float32), strict=True))

    def _set_costly_features(self, entries: Iterable[tuple[str, np.ndarray]]) -> None:
        for key, block in entries:
            if key in self._features:  # A file that has changed since it was added has another hash.
                self._features[key][: len(block)] = block

    def embed_exactly(self, hashes: Sequence[str]) -> None:
        """Compute the costly features of added photos. A file that has since changed or gone stays approximate."""
        pending = [key for key, is_exact in zip(hashes, self.get_exact_mask(hashes), strict=True) if not is_exact]
        if not pending:
            return
        embedded = embed_files([self._sources[key] for key in pending], self._backbone.members[0])
        self._set_costly_features(zip(embedded.hashes, embedded.features, strict=True))
        self._failed.update(set(pending).difference(embedded.hashes))

    def get_exact_mask(self, hashes: Sequence[str]) -> np.ndarray:
        """Return whether each of these added photos has exact features."""
        first_values = [self._features[key][0] for key in hashes]
        return ~np.isnan(first_values)

    def _stack_features(self, hashes: Sequence[str], model: PhotoModel | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the incomplete features of `hashes`, and the exact features of the model's other photos."""
        references = []
        if self.is_enabled and model is not None:
            present = set(hashes)
            for example, row in zip(model.examples, model.features[:, 0], strict=True):
                if example.sha256 not in present:
                    references.append(row)
                elif np.isnan(self._features[example.sha256][0]):
                    self._features[example.sha256][:] = row
        features = np.stack([self._features[key] for key in hashes])
        return features, np.array(references, np.float32).reshape(-1, features.shape[1])

    def estimate_features(self, hashes: Sequence[str], model: PhotoModel | None = None) -> np.ndarray:
        """Return a new array `[n, d]` for one or more added photos. The photos that `model` holds become exact."""
        return impute_features(*self._stack_features(hashes, model))

    def rank_pending(self, hashes: Sequence[str], posterior: CollectionPosterior) -> list[str]:
        """Return the approximate photos among the rows `hashes` of `posterior`, in the best order to embed them."""
        rows = rank_rows(posterior, self.get_exact_mask(hashes))
        return [hashes[row] for row in rows if hashes[row] not in self._failed]

    def fit_posterior(
        self, hashes: Sequence[str], model: PhotoModel | None
    ) -> tuple[CollectionPosterior, CascadeReport | None]:
        """Embed photos exactly until the estimated loss of accuracy is small. Without classes, none needs it."""
        if model is None or not model.classes:
            return fit_photo_collection(model, self.estimate_features(hashes, model), hashes), None

        def embed_rows(rows: np.ndarray) -> np.ndarray:
            requested = [hashes[row] for row in rows]
            self.embed_exactly(requested)
            return np.stack([self._features[key] for key in requested])

        def fit_rows(features: np.ndarray, rows: np.ndarray) -> CollectionPosterior:
            return fit_photo_collection(model, features, [hashes[row] for row in rows])

        return run_cascade(*self._stack_features(hashes, model), embed_rows, fit_rows)


def format_cascade_summary(is_exact: np.ndarray, report: CascadeReport | None) -> str:
    """Describe what was embedded, and what the control sample measured."""
    summary = f"Embedded {np.sum(~is_exact):,} of {len(is_exact):,} photos with the small encoder only."
    if report:
        loss = max(report.predicted_loss, report.control_loss)
        summary += (
            f" In a random control sample of such photos, the whole backbone changed {report.disagreement_count:,} of "
            f"{report.control_count:,} predictions. The estimated loss of accuracy is {100 * loss:.1f} points."
        )
    return f"{summary} With --exact, every photo gets the whole backbone."


def fit_with_cascade(
    model: PhotoModel | None, sources: Sequence[Source], backbone: Backbone, notify: Notify = log_message
) -> CascadeFit:
    """Embed `sources` and fit their posterior. `notify` receives a summary if any features are approximate."""
    cascade = PhotoCascade(backbone, len(sources))
    added = cascade.add_photos(sources)
    if not added.paths:
        raise create_unreadable_error(added.unreadable)
    hashes = sorted(set(added.hashes))
    posterior, report = cascade.fit_posterior(hashes, model)
    is_exact = cascade.get_exact_mask(hashes)
    if not is_exact.all():
        notify(format_cascade_summary(is_exact, report))
    files = dict(zip(added.paths, added.hashes, strict=True))
    return CascadeFit(posterior, hashes, files, added.unreadable, is_exact)
