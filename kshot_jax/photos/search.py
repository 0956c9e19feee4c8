"""Ranks the photos of a collection by a text, by example photos, or by both."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kshot_jax.backbones.backbone import Backbone
from kshot_jax.backbones.embedding import embed_files, raise_if_unreadable
from kshot_jax.backbones.text import embed_names
from kshot_jax.collection.search import MAX_EXAMPLES, search_rows
from kshot_jax.data.regions import Region
from kshot_jax.data.sources import collect_sources
from kshot_jax.errors import InputError, check_positive_integer
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.collection_backbone import load_collection_backbone
from kshot_jax.photos.collection_features import check_readable, embed_collection
from kshot_jax.photos.collection_parser import parse_collection
from kshot_jax.photos.examples import report_unreadable
from kshot_jax.progress import Notify, log_message


class SearchHit(NamedTuple):
    """A photo that a search found. Its fields can also be read by key, as `hit["path"]`.

    Attributes
    ----------
    path : Path or Region
    score : float
        Higher for a better match. It is not a probability, and is comparable only within one search.
    """

    path: Path | Region
    score: float

    def __getitem__(self, key: Any) -> Any:
        """Return a field by its name or its index."""
        return self._asdict()[key] if isinstance(key, str) else tuple.__getitem__(self, key)


def embed_query(text: str, backbone: Backbone) -> np.ndarray:
    """Return the unit vector `[d]` of a search's `text`."""
    if backbone.embed_names is None:
        raise InputError(
            f"The backbone {backbone.name} has no text encoder. Search by example photos, or use the default backbone."
        )
    return embed_names(text, backbone)[0]


def search_photos(
    collection: object,
    text: str | None = None,
    images: object = None,
    count: int = 20,
    *,
    backbone: PathLike | Backbone | None = None,
    crop: object = None,
    notify: Notify = log_message,
) -> list[SearchHit]:
    """Find the photos of a collection that best match a text, example photos, or both.

    Every photo is embedded with the whole backbone, unless the cache or an embedding file has its features.

    Parameters
    ----------
    collection : path or iterable of paths
        Images, directories, text files of paths, tables of paths and boxes, or files that `kshot embed` wrote.
    text : str, optional
        What the photos show, such as "a red van".
    images : image or iterable of images, optional
        Up to 500 examples, of any type that `embed` takes. One that is in the collection is returned first.
    count : int
        How many photos to return.
    backbone : path, optional
        The backbone to use. By default it is that of the embedding files, or else the default one.
    crop : sequence of four numbers, optional
        The left, top, right and bottom of the part of every photo to use, in pixels or fractions. It applies to the
        examples too, except to a `Region`.
    notify : callable
        Receives a message about each file that is left out.

    Returns
    -------
    list of SearchHit
        At most `count` photos, the best match first. Identical files are listed once.

    Raises
    ------
    InputError
        If there is neither a text nor an example, an example is unreadable, `count` is not a positive integer, the
        backbone has no text encoder for `text`, or the collection has no readable image.
    """
    check_positive_integer(count, "count")
    if text is not None and not (isinstance(text, str) and text.strip()):
        raise InputError(f"text must be a non-empty string, got {text!r}.")
    examples = [] if images is None else collect_sources(images, notify)
    if text is None and not examples:
        raise InputError("A search needs a text or an example image, got neither.")
    if len(examples) > MAX_EXAMPLES:
        raise InputError(f"images must hold at most {MAX_EXAMPLES} examples, got {len(examples):,}.")
    parsed = parse_collection(collection, notify, crop=crop)
    parsed.check_photos("A search")

    # The query is embedded first, so that an error in it does not wait for the whole collection.
    loaded = load_collection_backbone(parsed, None, backbone, notify)
    text_vector = None if text is None else embed_query(text, loaded)
    embedded = embed_files(examples, loaded)
    raise_if_unreadable(embedded.unreadable, len(examples))
    index, features = embed_collection(parsed, None, loaded, notify)
    report_unreadable(index.unreadable, notify)
    check_readable(index)

    keys = set(embedded.hashes)
    row_by_hash = {key: row for row, key in enumerate(index.hashes) if key in keys}
    example_rows = [row_by_hash[key] for key in embedded.hashes if key in row_by_hash]
    outside = [position for position, key in enumerate(embedded.hashes) if key not in row_by_hash]
    rows, scores = search_rows(features, text_vector, example_rows, embedded.features[outside] if outside else None)
    pairs = zip(rows[:count].tolist(), scores[:count].tolist(), strict=True)
    return [SearchHit(index.row_items[row], score) for row, score in pairs]
