"""The type of a loaded feature extractor."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from kshot_jax.data.views import Preprocessing, parse_view

_MAX_RESIZE = 4096


class Backbone(NamedTuple):
    name: str
    fingerprint: str  # A hash of the weights and of the constants that affect the features.
    views: tuple[Preprocessing, ...]  # A training example is embedded in all of them; any other image, in the first.
    features: Callable[[np.ndarray], np.ndarray]  # uint8 pixels [n, crop, crop, 3] -> [n, d].
    head: np.ndarray | None = None  # The network's own softmax weights and biases, [classes, d + 1].
    trained_classes: tuple[str, ...] = ()
    embed_names: Callable[[Sequence[str]], np.ndarray] | None = None  # Texts, without templates -> [n, d].
    precision: str = "float32"  # Of the matrix products. Features of either precision can be mixed.
    apply: Callable[[jax.Array], jax.Array] | None = None  # `features` as a function that JAX can trace.
    crop_sizes: Sequence[int] = ()  # The input sizes that it accepts besides those of `views`.
    commit: str | None = None  # The hub commit, if `name` is a repository.
    # An ensemble's features are its members' features, concatenated. Each member is embedded and cached separately.
    members: tuple["Backbone", ...] = ()
    feature_count: int = 0  # Set for the members of an ensemble.

    @property
    def preprocessing(self) -> Preprocessing:
        return self.views[0]

    def with_views(self, views: Iterable[Sequence]) -> "Backbone":
        """Return a copy with the `views` that a model or prior recorded. Raise ValueError for an unsupported view."""
        parsed_views = tuple(map(parse_view, views))
        crop_sizes = {*self.crop_sizes, *(view.crop for view in self.views)}
        for view in parsed_views:
            if view.crop not in crop_sizes or not view.crop <= view.resize <= _MAX_RESIZE:
                raise ValueError(f"The backbone {self.name} does not support the view {list(view)}.")
        members = tuple(member._replace(views=parsed_views) for member in self.members)
        return self._replace(views=parsed_views, members=members)


def create_training_views(size: int, bilinear: bool) -> tuple[Preprocessing, ...]:
    """Return the whole image and its center crop. Neither is mirrored, because orientation can define a class."""
    return Preprocessing(size, size, True, bilinear), Preprocessing(round(1.25 * size), size, False, bilinear)
