"""The record by which a model, a prior or an embedding file refers to its backbone."""

from typing import Any, NotRequired, TypedDict


class BackboneIdentity(TypedDict):
    """A JSON object; the field names are file keys."""

    name: str  # A built-in name, a Hugging Face repository or a path.
    fingerprint: str  # A hash of the weights and of the constants that affect the features.
    views: list[list[Any]]  # The fields of each `Preprocessing`; the last is the crop or None.
    commit: NotRequired[str]  # The hub commit, if `name` is a repository.
