"""The map from a collection's items to the rows of its features and of its posterior."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kshot_jax.errors import InputError
from kshot_jax.progress import format_list


class RowId(str):
    """The item of an embedding that has no photo: its id, or else its row number."""

    __slots__ = ()


class LazySequence[T](Sequence[T]):
    """A sequence that creates each element on access, so that a million rows need no million objects."""

    def __init__(self, length: int, get_element: Callable[[int], T]) -> None:
        self._indices = range(length)
        self._get_element = get_element

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._get_element, self._indices[index]))
        return self._get_element(self._indices[index])

    def __iter__(self) -> Iterator[T]:
        return map(self._get_element, self._indices)


def select_elements[T](elements: Sequence[T], indices: np.ndarray) -> Sequence[T]:
    """Return `elements` at `indices`: a list for a list, and otherwise a lazy sequence."""
    if isinstance(elements, list):
        return [elements[index] for index in indices.tolist()]
    return LazySequence(len(indices), lambda index: elements[indices[index]])


def concatenate_sequences[T](sequences: Sequence[Sequence[T]]) -> Sequence[T]:
    """Concatenate `sequences` without creating the elements of the lazy ones."""
    if len(sequences) == 1:
        return sequences[0]
    starts = np.cumsum([0, *map(len, sequences)])

    def get_element(index: int) -> T:
        part = int(starts.searchsorted(index, "right")) - 1
        return sequences[part][index - starts[part]]

    return LazySequence(starts[-1], get_element)


@dataclass(frozen=True, eq=False)
class CollectionIndex:
    """The n readable items of a collection, and its m rows.

    Identical photos share a row, and rows are ordered by content hash, so that no rename changes a result. Each
    embedding without a photo has its own row, in the order of the input.
    """

    items: Sequence  # [n]: a `Source`, or a `RowId`
    rows: np.ndarray  # [n]: the row of each item
    hashes: Sequence[str]  # [m]: the content hash of each row
    unreadable: dict  # the cause for each other item

    @functools.cached_property
    def row_items(self) -> Sequence:
        """The first item of each row."""
        return select_elements(self.items, np.unique(self.rows, return_index=True)[1])

    @functools.cached_property
    def files(self) -> dict:
        """The content hash of each item."""
        return dict(zip(self.items, select_elements(self.hashes, self.rows), strict=True))


def create_unreadable_error(unreadable: Mapping) -> InputError:
    """Return the error for a collection without a readable item, given the cause for each item."""
    causes = format_list((f"{item}: {cause}" for item, cause in unreadable.items()), 3)
    return InputError(f"The collection has no readable image. {causes}")


def index_files(files: Mapping, hashes: Sequence[str], unreadable: dict) -> CollectionIndex:
    """Return the index whose rows have `hashes`, given the content hash of each item in `files`."""
    row_by_hash = {key: row for row, key in enumerate(hashes)}
    return CollectionIndex(list(files), np.array([row_by_hash[key] for key in files.values()], int), hashes, unreadable)
