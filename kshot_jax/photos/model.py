"""Edits of a photo model. `kshot fit`, `kshot add` and the labelling page all go through `apply_edits`."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kshot_jax.data.class_names import match_class_name, match_class_names, normalize_class_name
from kshot_jax.errors import InputError
from kshot_jax.io.formats.models import ClassName, Example, Photo, PhotoModel
from kshot_jax.io.formats.pending_labels import ModelDelta
from kshot_jax.photos.changes import Change, ChangeKind
from kshot_jax.progress import format_list

if TYPE_CHECKING:  # Importing it loads JAX, which most edits do not need.
    from kshot_jax.backbones.registry import Backbone

type LazyBackbone = Backbone | Callable[[], Backbone]

MAX_PHOTOS = 100_000
# Unless class names are embedded, these changes leave every probability as it is.
_NOMINAL_CHANGES = {"class_added", "class_removed", "class_renamed"}


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """A request to change a model. Class names are matched by spelling, so `Cat` refers to an existing `cat`.

    `rename` and `remove_classes` are applied first. A class that loses its last photo is kept.
    """

    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)  # an existing target merges the classes
    remove_classes: Sequence[str] = ()  # their photos lose their labels
    classes: Mapping[str, str | None] = dataclasses.field(default_factory=dict)  # descriptions; None keeps the text
    labels: Mapping[str, str | None] = dataclasses.field(default_factory=dict)  # by content hash; None removes
    photos: Mapping[str, Photo] = dataclasses.field(default_factory=dict)  # by content hash; new or replaced
    use_names: bool | None = None  # None keeps the model's setting
    unlabelled: np.ndarray | None = None  # [m, d]; replaces the model's, and is not undone


class EditResult(NamedTuple):
    """The result of `apply_edits`."""

    model: PhotoModel
    changes: tuple[Change, ...]
    applied: ModelDelta  # the entries that changed, with the class names as the model spells them
    undo: ModelDelta


def validate_label(label: object) -> str:
    """Return `label` as a normalized class name."""
    if not isinstance(label, str | Integral) or not str(label).strip():
        raise InputError(f"A class name must be a nonempty string or an integer, got {label!r}.")
    return normalize_class_name(str(label))


def find_class(name: object, classes: Iterable[str]) -> str:
    """Return the one of `classes` that `name` refers to, or raise InputError."""
    classes = list(classes)
    label = match_class_name(validate_label(name), classes)
    if label not in classes:
        raise InputError(f"The model has no class '{label}'; it has {format_list(sorted(classes))}.")
    return label


def check_photo_model(model: object) -> None:
    """Raise InputError unless `model` is a PhotoModel."""
    if not isinstance(model, PhotoModel):
        raise InputError(
            f"model must be a PhotoModel, from fit_photos or load_model of a `kshot fit` file, got a "
            f"{type(model).__name__}."
        )


def check_photo_count(photo_count: int) -> None:
    """Raise InputError if a model cannot hold `photo_count` labelled photos."""
    if photo_count > MAX_PHOTOS:
        raise InputError(f"A model's limit is {MAX_PHOTOS:,} labelled photos, got {photo_count:,}.")


def check_class_count(classes: Iterable[str]) -> None:
    """Raise InputError unless there are two distinct `classes`, as prediction and a model's file require."""
    distinct = set(classes)
    if len(distinct) < 2:
        actual = f"only the class '{distinct.pop()}'" if distinct else "no class with a usable photo"
        raise InputError(f"A model needs at least two classes, got {actual}.")


def create_empty_model(backbone: "Backbone", use_names: bool = True) -> PhotoModel:
    """Return a model without classes. It embeds class names if `use_names` holds and `backbone` has a text tower."""
    from kshot_jax.photos.backbone_identity import get_backbone_identity

    features = np.zeros((0, len(backbone.views), 0), np.float32)
    embeds_names = use_names and backbone.embed_names is not None
    return PhotoModel(get_backbone_identity(backbone), (), features, embeds_names=embeds_names)


def match_labels(labels: Iterable[str], classes: Iterable[str]) -> dict[str, str]:
    """Map each of the raw `labels` to an existing class or a new one."""
    labels = list(labels)
    validated = {label: validate_label(label) for label in set(labels)}
    matches = match_class_names((validated[label] for label in labels), classes)
    return {label: matches[name] for label, name in validated.items()}


def resolve_class_mapping(classes: Iterable[str], edit: Edit) -> dict[str, str]:
    """Map each class that `edit` does not remove to its new name."""
    classes = list(classes)
    removed = {find_class(name, classes) for name in edit.remove_classes}
    targets = {find_class(name, classes): target for name, target in edit.rename.items()}
    unchanged = [name for name in classes if name not in removed and name not in targets]
    matches = match_labels(targets.values(), unchanged)
    renamed = {name: matches[target] for name, target in targets.items() if name not in removed}
    return {name: name for name in unchanged} | renamed


def _resolve_edit(model: PhotoModel, edit: Edit, class_mapping: Mapping[str, str]) -> ModelDelta:
    """Convert `edit` to the entries that it sets."""
    old_descriptions = model.descriptions
    descriptions: dict[str, str] = {}
    # Unchanged classes come first in `class_mapping`, so the target of a merge keeps its own description.
    for old_name, new_name in class_mapping.items():
        descriptions[new_name] = descriptions.get(new_name) or old_descriptions[old_name]
    requested = [label for label in edit.labels.values() if label is not None]
    matches = match_labels([*edit.classes, *requested], descriptions)
    for label in matches.values():
        descriptions.setdefault(label, "")
    descriptions |= {matches[name]: text.strip() for name, text in edit.classes.items() if text is not None}
    if any(edit.classes.values()) and not (model.uses_names if edit.use_names is None else edit.use_names):
        raise InputError("A class cannot be described while class names are turned off.")

    labels = {
        example.sha256: class_mapping.get(example.label)
        for example in model.examples
        if class_mapping.get(example.label) != example.label
    }
    labels |= {key: None if label is None else matches[label] for key, label in edit.labels.items()}
    available = {example.sha256 for example in model.examples}.union(edit.photos)
    if missing := [key for key, label in labels.items() if label is not None and key not in available]:
        raise InputError(f"edit.photos must hold the features of each new photo; missing {format_list(missing)}.")
    classes: dict[str, str | None] = dict.fromkeys(old_descriptions)
    return ModelDelta(labels, classes | descriptions, dict(edit.photos), (), edit.use_names)


def _update_names(
    candidates: Iterable[ClassName], descriptions: Mapping[str, str], backbone: LazyBackbone
) -> tuple[ClassName, ...]:
    """Return a text embedding for each class, without loading the backbone if `candidates` cover them all."""
    names = {name.label: name for name in candidates if descriptions.get(name.label) == name.description}
    if len(names) == len(descriptions):
        return tuple(names[label] for label in descriptions)
    from kshot_jax.backbones.text import embed_names

    # All names are embedded together, because the cleaning of one depends on the others.
    vectors = embed_names(descriptions, backbone() if callable(backbone) else backbone)
    return tuple(ClassName(label, row, text) for (label, text), row in zip(descriptions.items(), vectors, strict=True))


def _list_new_names(names: Iterable[ClassName], others: Iterable[ClassName]) -> tuple[ClassName, ...]:
    """Return the `names` that are not among `others`."""
    existing = {(name.label, name.description, name.vector.tobytes()) for name in others}
    return tuple(name for name in names if (name.label, name.description, name.vector.tobytes()) not in existing)


def _diff_entries(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str | None]:
    """Return the entries that turn `old` into `new`."""
    return {key: new.get(key) for key in {**old, **new} if old.get(key) != new.get(key)}


def _apply_delta(model: PhotoModel, delta: ModelDelta, backbone: LazyBackbone) -> EditResult:
    """Apply `delta`. The result lists no changes."""
    examples = {example.sha256: example for example in model.examples}
    features = dict(zip(examples, model.features, strict=True))
    unviewed_paths = dict(model.unviewed_paths)
    applied = ModelDelta({}, {}, {})
    undo = ModelDelta({}, {}, {})
    for key in {**delta.labels, **delta.photos}:
        old = examples.pop(key, None)
        old_label = old.label if old else None
        old_photo = Photo(old.name, features[key], old.sketch, unviewed_paths.pop(key, None)) if old else None
        photo = delta.photos.get(key, old_photo)
        label = delta.labels.get(key, old_label) if photo else None
        if label != old_label:
            applied.labels[key] = label
            undo.labels[key] = old_label
        if old_photo and (label is None or photo is not old_photo):
            # A view of `model.features` would keep the whole array alive in the undo history.
            undo.photos[key] = old_photo._replace(features=old_photo.features.copy())
        if photo is None or label is None:
            continue
        examples[key] = Example(label, key, photo.name, photo.sketch)
        features[key] = photo.features
        if photo.unviewed_path:
            unviewed_paths[key] = photo.unviewed_path
        if photo is not old_photo:
            applied.photos[key] = photo
    check_photo_count(len(examples))

    use_names = model.uses_names if delta.use_names is None else delta.use_names
    labelled_classes = {example.label for example in examples.values()}
    declared = {name: text for name, text in {**model.descriptions, **delta.classes}.items() if text is not None}
    descriptions = {
        name: declared.get(name, "") if use_names else "" for name in sorted({*declared, *labelled_classes})
    }
    names = _update_names(model.names + delta.names, descriptions, backbone) if use_names else ()

    # Sorting makes the model independent of the order of its edits.
    sorted_examples = tuple(sorted(examples.values()))
    rows = [features[example.sha256] for example in sorted_examples]
    empty_shape = (0, model.features.shape[1], len(names[0].vector) if names else model.features.shape[2])
    removed_hashes = {key for key, label in applied.labels.items() if label is None}
    new_model = dataclasses.replace(
        model,
        examples=sorted_examples,
        features=np.stack(rows) if rows else np.zeros(empty_shape, np.float32),
        names=names,
        empty_classes=() if use_names else tuple(name for name in descriptions if name not in labelled_classes),
        embeds_names=use_names,
        dropped_hashes=model.dropped_hashes.difference(applied.labels) | removed_hashes,
        unviewed_paths=unviewed_paths,
    )
    applied = applied._replace(
        classes=_diff_entries(model.descriptions, descriptions),
        names=_list_new_names(names, model.names),
        use_names=use_names,
    )
    undo = undo._replace(
        classes=_diff_entries(descriptions, model.descriptions),
        names=_list_new_names(model.names, names),
        use_names=model.uses_names,
    )
    return EditResult(new_model, (), applied, undo)


def _list_class_changes(result: EditResult, renamed: Mapping[str, str], merged: Iterable[str]) -> Iterable[Change]:
    """Yield the changes to classes, given the `renamed` classes and the targets of merges."""
    for old_name, new_name in renamed.items():
        yield Change("class_merged" if new_name in merged else "class_renamed", new_name, old_name)
    inherited = {(target, result.undo.classes.get(name)) for name, target in renamed.items()}
    for name, text in result.applied.classes.items():
        old_text = result.undo.classes[name]
        if text is None and name not in renamed:
            yield Change("class_removed", name)
        if old_text is None and name not in renamed.values():
            yield Change("class_added", name)
        if text is not None and text != (old_text or "") and (name, text) not in inherited:
            yield Change("class_described", name, description=text)
    if result.applied.use_names != result.undo.use_names:
        yield Change("names_enabled" if result.applied.use_names else "names_disabled")


def _list_photo_changes(result: EditResult, renamed: Mapping[str, str]) -> Iterable[Change]:
    """Yield the changes to labels that do not follow from the `renamed` classes, grouped by class."""
    names = {example.sha256: example.name for example in result.model.examples}
    groups: dict[tuple[ChangeKind, str, str], list[str]] = defaultdict(list)
    for key, label in result.applied.labels.items():
        old_label = result.undo.labels[key]
        if label is None:
            groups["photos_dropped", "", old_label or ""].append(result.undo.photos[key].name)
        elif old_label is None:
            groups["photos_added", label, ""].append(names[key])
        elif label != renamed.get(old_label):
            groups["photos_corrected", label, old_label].append(names[key])
    for (kind, label, old_label), photo_names in sorted(groups.items()):
        yield Change(kind, label, old_label, tuple(sorted(photo_names)))


def apply_edits(model: PhotoModel, edit: Edit | ModelDelta, backbone: LazyBackbone) -> EditResult:
    """Return the edited model, the list of changes, and the deltas that repeat and undo them.

    The model may have any number of classes. `backbone`, or a function that loads it, is used only to embed a new
    class name or description. No image is embedded, and `model` is not modified.
    """
    if isinstance(edit, ModelDelta):
        class_mapping = {}
        result = _apply_delta(model, edit, backbone)
    else:
        class_mapping = resolve_class_mapping(model.descriptions, edit)
        result = _apply_delta(model, _resolve_edit(model, edit, class_mapping), backbone)
    renamed = {old_name: new_name for old_name, new_name in class_mapping.items() if old_name != new_name}
    merged = {name for name, count in Counter(class_mapping.values()).items() if count > 1}
    changes = [*_list_class_changes(result, renamed, merged), *_list_photo_changes(result, renamed)]

    new_model = result.model
    unlabelled = edit.unlabelled if isinstance(edit, Edit) else None
    if unlabelled is not None and (model.unlabelled is None or not np.array_equal(unlabelled, model.unlabelled)):
        new_model = dataclasses.replace(new_model, unlabelled=unlabelled)
        changes.append(Change("unlabelled_replaced", unlabelled_count=len(unlabelled)))
    changes_predictions = any(model.uses_names or change.kind not in _NOMINAL_CHANGES for change in changes)
    changes_features = any(
        not np.array_equal(photo.features, result.undo.photos[key].features)
        for key, photo in result.applied.photos.items()
        if key in result.undo.photos
    )
    if model.acceptance_threshold and (changes_predictions or changes_features):
        new_model = dataclasses.replace(new_model, acceptance_threshold=None)
        changes.append(Change("threshold_cleared"))
    return result._replace(model=new_model, changes=tuple(changes))
