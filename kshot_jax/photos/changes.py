"""Records of what an edit changed, and their text."""

from typing import Literal, NamedTuple

from kshot_jax.progress import format_count, format_list

type ChangeKind = Literal[
    "class_added",
    "class_removed",
    "class_renamed",
    "class_merged",
    "class_described",
    "photos_added",
    "photos_corrected",
    "photos_dropped",
    "names_enabled",
    "names_disabled",
    "unlabelled_replaced",
    "threshold_cleared",
]

_TEMPLATES: dict[ChangeKind, str] = {
    "class_added": "Added the class '{label}'.",
    "class_removed": "Removed the class '{label}'.",
    "class_renamed": "Renamed '{previous}' to '{label}'.",
    "class_merged": "Merged '{previous}' into '{label}'.",
    "class_described": "Described '{label}': {description}",
    "photos_added": "Added {photo_count} to '{label}': {photo_names}",
    "photos_corrected": "Corrected {photo_count} from '{previous}' to '{label}': {photo_names}",
    "photos_dropped": "Dropped {photo_count} from '{previous}': {photo_names}",
    "names_enabled": "Class names are now used.",
    "names_disabled": "Class names are no longer used.",
    "unlabelled_replaced": "Stored {unlabelled_count}, replacing any earlier ones.",
    "threshold_cleared": "Cleared the acceptance threshold, because the predictions changed. Audit the model again.",
}


class Change(NamedTuple):
    """One effect of an edit."""

    kind: ChangeKind
    label: str = ""  # the class after the change
    previous: str = ""  # the class before the change
    photo_names: tuple[str, ...] = ()
    description: str = ""
    unlabelled_count: int = 0


def format_change(change: Change) -> str:
    """Return `change` as a line of text."""
    return _TEMPLATES[change.kind].format(
        label=change.label,
        previous=change.previous,
        photo_count=format_count(len(change.photo_names), "photo"),
        photo_names=format_list(change.photo_names, 5),
        description=change.description or "by its name alone",
        unlabelled_count=format_count(change.unlabelled_count, "unlabelled photo"),
    )
