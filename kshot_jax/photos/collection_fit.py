"""From a parsed collection to its posterior, for `suggest`, `sort`, `audit` and `count`."""

from typing import NamedTuple

import numpy as np

from kshot_jax.collection.posterior import CollectionPosterior
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.cascade import fit_with_cascade
from kshot_jax.photos.collection import fit_candidate_photos, fit_photo_collection
from kshot_jax.photos.collection_backbone import load_collection_backbone
from kshot_jax.photos.collection_features import check_readable, embed_collection
from kshot_jax.photos.collection_index import CollectionIndex, index_files
from kshot_jax.photos.collection_parser import Collection
from kshot_jax.progress import Notify, log_message


class FittedCollection(NamedTuple):
    """A collection's posterior, whose rows are those of `index`."""

    index: CollectionIndex  # type: ignore[assignment]
    posterior: CollectionPosterior


def fit_parsed_collection(
    collection: Collection,
    model: PhotoModel | None = None,
    backbone: PathLike | None = None,
    notify: Notify = log_message,
    exact: bool = True,
) -> FittedCollection:
    """Embed `collection` and fit its posterior. Unless `exact` is set, a collection of images uses the cascade."""
    if exact or collection.stored:
        index, features = embed_collection(collection, model, backbone, notify)
        check_readable(index)
        return FittedCollection(index, fit_photo_collection(model, features, index.hashes))
    loaded = load_collection_backbone(collection, model, backbone, notify)
    fit = fit_with_cascade(model, collection.images, loaded, notify=notify)
    return FittedCollection(index_files(fit.files, fit.hashes, collection.unreadable | fit.unreadable), fit.posterior)


def fit_candidates(
    collection: Collection, model: PhotoModel | None, backbone: PathLike | None, notify: Notify, exact: bool
) -> tuple[CollectionIndex, np.ndarray, CollectionPosterior]:
    """Return the index of `collection`, the rows from which to suggest, and the posterior of those rows."""
    if not (exact or collection.stored):
        index, posterior = fit_parsed_collection(collection, model, backbone, notify, exact)
        return index, np.arange(len(index.hashes)), posterior
    index, features = embed_collection(collection, model, backbone, notify)
    check_readable(index)
    return index, *fit_candidate_photos(model, features, index.hashes)
