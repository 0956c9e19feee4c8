"""The collection posterior of a photo model, which `suggest`, `sort`, `count`, `predict` and the page share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kshot_jax.collection.graph import CollectionGraph
from kshot_jax.collection.posterior import CollectionPosterior, fit_collection
from kshot_jax.collection.suggestion import fit_candidate_rows
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.photos.row_hashes import RowHashes


def _list_evidence(model: PhotoModel | None, hashes: Sequence[str]) -> dict[str, Any]:
    """Return the arguments of `fit_collection` that `model` supplies for the rows with these content `hashes`."""
    if model is None:
        return {}
    label_by_hash = {example.sha256: example.label for example in model.examples}
    rows = hashes.find_candidates(model.features[:, 0]) if isinstance(hashes, RowHashes) else range(len(hashes))
    labels = {row: label_by_hash[key] for row in rows if (key := hashes[row]) in label_by_hash}
    present = {hashes[row] for row in labels}
    outside = [index for index, example in enumerate(model.examples) if example.sha256 not in present]
    outside.sort(key=lambda index: model.examples[index].sha256)  # Relabelling must not invalidate the graph.
    examples = (model.features[outside, 0], [model.examples[index].label for index in outside]) if outside else None
    class_vectors = {name.label: name.vector for name in model.names}
    return {"labels": labels, "class_vectors": class_vectors, "prior": model.prior, "examples": examples}


def fit_photo_collection(
    model: PhotoModel | None, features: np.ndarray | CollectionGraph, hashes: Sequence[str]
) -> CollectionPosterior:
    """Fit the posterior of the photos with these `features[n, d]` and content `hashes[n]`.

    A photo that `model` holds is a labelled row. The model's other photos are examples from outside the collection.
    The posterior's classes equal `model.classes`, which may be fewer than two. For a quick update, pass the
    previous posterior's `graph` as `features`.
    """
    return fit_collection(features, **_list_evidence(model, hashes))


def fit_candidate_photos(
    model: PhotoModel | None, features: np.ndarray, hashes: Sequence[str]
) -> tuple[np.ndarray, CollectionPosterior]:
    """Return the rows that suggestions are drawn from, a sample if there are very many, and their posterior."""
    return fit_candidate_rows(features, **_list_evidence(model, hashes))
