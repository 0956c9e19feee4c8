"""Selects the photos of a collection that are worth labelling."""

from typing import NamedTuple

from kshot_jax.data.regions import FileItem
from kshot_jax.errors import check_positive_integer
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.collection_fit import fit_candidates
from kshot_jax.photos.collection_parser import parse_collection
from kshot_jax.photos.examples import report_unreadable
from kshot_jax.progress import Notify, log_message


class Suggestion(NamedTuple):
    """A photo to label.

    Attributes
    ----------
    path : Path, Region or str
        The photo, the box in a photo, or the id of an embedding that has no photo.
    guess : str or None
        The predicted class. It is None without a model, and for a photo that is probably of an unknown class.
    """

    path: FileItem | str
    guess: str | None


def suggest_photos(
    pile: object,
    count: int = 20,
    model: PhotoModel | None = None,
    backbone: PathLike | None = None,
    notify: Notify = log_message,
    *,
    exact: bool = False,
    crop: object = None,
) -> list[Suggestion]:
    """Select the photos of a collection that are most worth labelling.

    Parameters
    ----------
    pile : path or iterable of paths
        The collection: images, directories, a text file of paths, a table of boxes, files from `kshot embed`, or
        `.npy` or `.npz` files of embeddings.
    count : int
        How many photos to select.
    model : PhotoModel, optional
        A model of the labels so far.
    backbone : path, optional
        Without a model, the backbone to use. With one, where its backbone has moved to.
    notify : callable
        Receives a message about each file that is left out.
    exact : bool
        Whether to embed every photo with the whole backbone. By default, a large collection uses the cascade.
    crop : sequence of four numbers, optional
        Without a model, the left, top, right and bottom of the part of every photo to use, in pixels or fractions.

    Returns
    -------
    list of Suggestion
        At most `count` photos, the most useful first. None is a copy of another, or of one that `model` holds.

    Raises
    ------
    InputError
        If `count` is not a positive integer, the collection has no readable image, or its stored features are not
        those of the backbone.
    """
    check_positive_integer(count, "count")
    collection = parse_collection(pile, notify, crop=crop)
    index, candidates, posterior = fit_candidates(collection, model, backbone, notify, exact)
    report_unreadable(index.unreadable, notify)
    rows = posterior.suggest_rows(count)
    class_indices = zip(posterior.predicted_indices[rows], posterior.is_unknown[rows], strict=True)
    guesses = [None if is_unknown else str(posterior.classes[guess]) for guess, is_unknown in class_indices]
    return [Suggestion(index.row_items[row], guess) for row, guess in zip(candidates[rows], guesses, strict=True)]
