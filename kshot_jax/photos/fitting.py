"""Creation and update of models and priors from labelled photos, class names and unlabelled photos."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from kshot_jax.backbones.registry import DEFAULT_BACKBONE, Backbone, load_backbone
from kshot_jax.data.class_names import normalize_class_name
from kshot_jax.data.regions import Region, get_frame_key, get_path, parse_item, split_fragment
from kshot_jax.data.sources import Source, compute_content_hash, is_single_source
from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.errors import InputError
from kshot_jax.io.formats.models import Example, Photo, PhotoModel
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.backbone_identity import get_backbone_identity, load_matching_backbone
from kshot_jax.photos.collection_parser import Collection, parse_collection
from kshot_jax.photos.examples import (
    apply_crop,
    calibrate_backbone,
    embed_labelled_photos,
    embed_unlabelled_photos,
    sample_unlabelled_sources,
)
from kshot_jax.photos.label_sources import TRAINING_SPLITS, TableOptions, list_items, read_labelled_photos
from kshot_jax.photos.model import (
    MAX_PHOTOS,
    Edit,
    EditResult,
    apply_edits,
    check_class_count,
    check_photo_count,
    check_photo_model,
    create_empty_model,
    find_class,
    match_labels,
    resolve_class_mapping,
)
from kshot_jax.photos.model_store import embed_missing_views
from kshot_jax.photos.stored_examples import (
    create_stored_model,
    find_example_embeddings,
    read_stored_examples,
    read_stored_unlabelled,
)
from kshot_jax.progress import Notify, format_list, log_message

type Names = str | Iterable[str] | Mapping[str, str]  # a mapping holds each name's description
type Crop = str | Sequence[float]

_MIN_HASH_LENGTH = 8
_PHOTO_HINT = "`kshot info --photos` lists the model's photos, each with a name and a hash."
_DEEP_IMAGE_EXTENSIONS = (".png", ".tif", ".tiff", ".pgm", ".ppm", ".pnm")


def photo_prior(
    folder: object,
    validation: object = None,
    backbone: PathLike = DEFAULT_BACKBONE,
    notify: Notify = log_message,
    *,
    crop: Crop | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    images: PathLike | None = None,
    box_format: str | None = None,
    box_units: str | None = None,
    min_confidence: float | None = None,
) -> LearnedPrior:
    """Learn a prior from labelled photos of other classes in the same domain.

    Parameters
    ----------
    folder : path, sequence or mapping
        Labelled photos of at least four classes, in any form that `fit_photos` takes.
    validation : path, sequence or mapping, optional
        Labelled photos of further classes, on which the prior is selected. The default is cross-validation.
    backbone : str or PathLike
        The name or path of the backbone.
    notify : callable
        Receives a message for everything that is left out.
    crop, path_column, label_column, images, box_format, box_units, min_confidence : optional
        As for `fit_photos`.

    Returns
    -------
    LearnedPrior
        A prior that records its backbone, for `fit_photos` and `save_prior`.

    Raises
    ------
    InputError
        If the photos cannot be read or have too few classes.
    """
    from kshot_jax.discriminant.prior_fitting import learn_prior  # Imports much of SciPy.

    options = TableOptions(path_column, label_column, images, box_format, box_units, min_confidence)
    splits = [read_labelled_photos(folder, notify, options=options)]
    if validation is not None:
        splits.append(read_labelled_photos(validation, notify, None, (), ("validation", *TRAINING_SPLITS), options))
    check_photo_count(max(map(len, splits)))
    sources = [source for split in splits for source in split]
    loaded = calibrate_backbone(apply_crop(load_backbone(os.fspath(backbone)), crop, sources, notify), sources)
    datasets = []
    for split in splits:
        labels, photos = embed_labelled_photos(split, loaded, notify, all_views=False)
        check_class_count(labels.values())
        datasets.append((np.stack([photo.features for photo in photos.values()]), list(labels.values())))
    return dataclasses.replace(learn_prior(*datasets[0], *datasets[1:]), backbone=get_backbone_identity(loaded))


def _parse_names(names: Names, classes: Iterable[str], use_names: bool | None) -> dict[str, str | None]:
    """Return the description, or None, of each name, spelled as in `classes` where one matches."""
    texts = dict(names) if isinstance(names, Mapping) else dict.fromkeys([names] if isinstance(names, str) else names)
    if texts and use_names is False:
        raise InputError("names and descriptions cannot be given while class names are turned off.")
    for name, text in texts.items():
        if not isinstance(text, str | None):
            raise InputError(f"The description of '{name}' must be a string, got {text!r}.")
    matches = match_labels(texts, classes)
    return {matches[name]: text or None for name, text in texts.items()}


def _parse_descriptions(
    descriptions: Mapping[str, str] | None, classes: Sequence[str], use_names: bool | None
) -> dict[str, str]:
    """Return `descriptions` by class. An empty text removes a description."""
    texts = _parse_names(descriptions or {}, classes, use_names)
    return {find_class(name, set(classes)): text or "" for name, text in texts.items()}


def _check_text_tower(backbone: Backbone) -> None:
    if backbone.embed_names is None:
        raise InputError(
            f"The backbone {backbone.name} cannot read names or descriptions, so each class needs photos. "
            "The default backbone can."
        )


def _parse_unlabelled(
    unlabelled: object, options: TableOptions, notify: Notify
) -> tuple[list[Source] | None, Collection | None]:
    """Return the sampled images of the collection `unlabelled`, or else the collection if it has stored rows."""
    if unlabelled is None:
        return None, None
    options = options._replace(path_column=None, label_column=None, images=None)  # They describe the labelled table.
    collection = parse_collection(unlabelled, notify, detects_lists=False, allows_empty=True, table_options=options)
    return (None, collection) if collection.stored else (sample_unlabelled_sources(collection.images, notify), None)


def fit_photos(
    photos: object = (),
    prior: LearnedPrior | Iterable[str] | None = None,
    backbone: PathLike | None = None,
    notify: Notify = log_message,
    *,
    labels: object = None,
    names: Names = (),
    descriptions: Mapping[str, str] | None = None,
    use_names: bool = True,
    unlabelled: object = None,
    embeddings: object = None,
    crop: Crop | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    images: PathLike | None = None,
    box_format: str | None = None,
    box_units: str | None = None,
    min_confidence: float | None = None,
) -> PhotoModel:
    """Create a model from labelled photos, class names, or both.

    Parameters
    ----------
    photos : path, sequence or mapping
        A directory of class directories, a label table, (image, label) pairs, `{path: label}`, `{label: images}`, or
        images whose classes are in `labels`. An image is a path, a `Region`, bytes, a binary file, a PIL image or an
        array. Each box of a table or of a MegaDetector file is an example.
    prior : LearnedPrior, optional
        From `photo_prior` or `load_prior`. A sequence in this position is taken for `labels`.
    backbone : str or PathLike, optional
        The name or path of the backbone. The default is the prior's, or else the default backbone.
    notify : callable
        Receives a message for everything that is left out or respelled.
    labels : str or sequence, optional
        One class for all of `photos`, or one for each.
    names : sequence of str or mapping, optional
        Classes that need no photo. A mapping gives their descriptions.
    descriptions : mapping of str to str, optional
        A description of a class's appearance, which is embedded with its name.
    use_names : bool
        Whether class names are used as evidence, if the backbone has a text tower.
    unlabelled : path or sequence, optional
        Unlabelled photos like those that will be predicted. At most 10,000 are kept.
    embeddings : path or sequence of paths, optional
        Files from `kshot embed`, or `.npy` or `.npz` embeddings, whose rows the table `photos` labels by path or by
        id. No photo is read. An `.npz` file that holds its own labels may be given as `photos` instead.
    crop : sequence of four numbers or str, optional
        Left, top, right and bottom of the part of every photo that the model uses from now on: fractions if none
        exceeds 1, and otherwise pixels of the upright photos. It does not apply to a region.
    path_column, label_column : str, optional
        The columns of a table that hold the paths and the labels.
    images : str or PathLike, optional
        The directory that holds a table's photos.
    box_format : {"xyxy", "xywh", "cxcywh", "none"}, optional
        The order of a box's coordinates, by default from the column titles. "none" labels the whole photos.
    box_units : {"pixels", "fractions", "percent"}, optional
        The unit of a box's coordinates, by default from their values.
    min_confidence : float, optional
        The confidence from which MegaDetector's detections are used. The default is the file's typical threshold.

    Returns
    -------
    PhotoModel
        A model of at least two classes.

    Raises
    ------
    InputError
        If the input is ambiguous or unreadable, has fewer than two classes, or has more than 100,000 photos.
    """
    if labels is None and not isinstance(prior, LearnedPrior | None) and not is_single_source(prior):
        labels = prior
        prior = None
    if not isinstance(prior, LearnedPrior | None):
        raise InputError(f"prior must come from photo_prior or load_prior, got a {type(prior).__name__}.")
    named = _parse_names(names, (), use_names)
    options = TableOptions(path_column, label_column, images, box_format, box_units, min_confidence)
    if stored := find_example_embeddings(photos, embeddings, options, notify):
        empty = create_stored_model(dataclasses.replace(stored, crop=crop), prior, backbone, use_names)
        request = UpdateRequest(photos, labels, names, descriptions, unlabelled=unlabelled, backbone=backbone)
        request = dataclasses.replace(request, table_options=options, embeddings=stored)
        return apply_update(empty, request, notify).model
    labelled = read_labelled_photos(() if photos is None else photos, notify, labels, list(named), options=options)
    check_photo_count(len(labelled))
    check_class_count([*labelled.values(), *named])
    texts = _parse_descriptions(descriptions, [*labelled.values(), *named], use_names)
    unlabelled_sources, stored_unlabelled = _parse_unlabelled(unlabelled, options, notify)
    if prior and prior.backbone:  # The prior's views, including their intensity range, define its features.
        loaded = load_matching_backbone(prior.backbone, "prior", backbone)
    else:
        loaded = load_backbone(os.fspath(backbone or DEFAULT_BACKBONE))
    if named or texts:
        _check_text_tower(loaded)
    loaded = apply_crop(loaded, crop, [*labelled, *(unlabelled_sources or ())], notify)
    loaded = calibrate_backbone(loaded, [*labelled, *(unlabelled_sources or ())])

    labels_by_hash, photos_by_hash = embed_labelled_photos(labelled, loaded, notify)
    if labelled and not labels_by_hash:
        raise InputError("There is no usable photo to fit.")
    classes = {*labels_by_hash.values(), *named}
    check_class_count(classes)
    edit = Edit(
        classes=named | {name: text for name, text in texts.items() if name in classes},
        labels=labels_by_hash,
        photos=photos_by_hash,
        unlabelled=None if unlabelled_sources is None else embed_unlabelled_photos(unlabelled_sources, loaded, notify),
    )
    model = apply_edits(create_empty_model(loaded, use_names), edit, loaded).model
    if prior and prior.feature_count != model.features.shape[-1]:
        raise InputError(
            f"The prior has {prior.feature_count} features, but {loaded.name} has {model.features.shape[-1]}."
        )
    if stored_unlabelled:
        model = dataclasses.replace(
            model, unlabelled=read_stored_unlabelled(stored_unlabelled, model, backbone, notify)
        )
    return dataclasses.replace(model, prior=prior)


def resolve_image_hash(examples: Sequence[Example], photo: PathLike | Region) -> str:
    """Return the content hash of the example that `photo` identifies: by its file, its name or a prefix of its hash.

    A file or a name without a box also identifies the only region of that file.
    """
    text = str(photo) if isinstance(photo, Region) else os.fspath(photo)
    item = parse_item(text)
    if os.path.isfile(get_path(item)):
        try:
            sha256 = compute_content_hash(item)
        except InputError as error:
            raise InputError(f"Cannot read {text}: {error}.") from error
        matches = [example for example in examples if example.sha256 == sha256]
        if not matches and isinstance(item, Path):
            matches = [example for example in examples if get_frame_key(example.sha256) == get_frame_key(sha256)]
        if not matches:
            raise InputError(f"The file {text} is not in the model, or has changed since it was added. {_PHOTO_HINT}")
    else:
        suffix = "/" + normalize_class_name(Path(text).as_posix())
        matches = [
            example
            for example in examples
            if any(f"/{name}".endswith(suffix) for name in (example.name, split_fragment(example.name)[0]))
            or (len(text) >= _MIN_HASH_LENGTH and example.sha256.startswith(text))
        ]
    if len(matches) == 1:
        return matches[0].sha256
    if any(example.box for example in matches):
        names = format_list((example.name for example in matches), 5)
        raise InputError(f"The model has {len(matches)} regions of {text}; name one of {names}.")
    raise InputError(f"{len(matches) or 'No'} photos of the model are named '{text}'. {_PHOTO_HINT}")


def _check_total_photo_count(hashes: set[str], sources: Sequence[Source]) -> None:
    """Raise InputError before embedding if `hashes` and the distinct new `sources` exceed a model's limit."""
    check_photo_count(len(sources))
    if len(hashes) + len(sources) > MAX_PHOTOS:
        for source in sources:
            with contextlib.suppress(InputError):  # An unreadable photo is reported when it is embedded.
                hashes.add(compute_content_hash(source))
            check_photo_count(len(hashes))


def _check_no_class_emptied(
    old: PhotoModel, new: PhotoModel, class_mapping: Mapping[str, str], named: Iterable[str]
) -> None:
    """Raise InputError if a class lost its last evidence without being removed or named in the same update."""
    kept = {example.label for example in new.examples}.union(named)
    if new.uses_names:
        kept.update(class_mapping.get(name, "") for name in old.classes_without_photos)
    if emptied := sorted({class_mapping[name] for name in old.classes if name in class_mapping} - kept):
        alternative = ", or keep it by its name, with --names" if new.uses_names else ""
        raise InputError(
            f"This would leave the class '{emptied[0]}' with no photo, so nothing was changed. Remove the class in "
            f"the same command, with --remove{alternative}."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class UpdateRequest:
    """The parameters of `update_model`."""

    photos: object = ()
    label: object = None
    names: Names = ()
    descriptions: Mapping[str, str] | None = None
    use_names: bool | None = None
    unlabelled: object = None
    rename: Mapping[str, str] | None = None
    remove: Iterable[str] = ()
    move: Mapping[PathLike | Region, str] | None = None
    drop: Iterable[PathLike | Region] = ()
    backbone: PathLike | None = None
    table_options: TableOptions = TableOptions()
    embeddings: object = None


def apply_update(model: PhotoModel, request: UpdateRequest, notify: Notify) -> EditResult:
    """Read and embed the photos of `request`, and apply it as one edit."""
    check_photo_model(model)
    load: Callable[[], Backbone] = functools.cache(
        lambda: load_matching_backbone(model.backbone, "model", request.backbone)
    )
    edit = Edit(rename=request.rename or {}, remove_classes=list(map(str, list_items(request.remove))))
    class_mapping = resolve_class_mapping(model.descriptions, edit)
    named = _parse_names(request.names, class_mapping.values(), request.use_names)
    classes = [*class_mapping.values(), *named]
    labels: dict[str, str | None] = {
        resolve_image_hash(model.examples, photo): label for photo, label in (request.move or {}).items()
    }
    labels |= {resolve_image_hash(model.examples, str(photo)): None for photo in list_items(request.drop)}
    photos = request.photos if isinstance(request.photos, Mapping) else list_items(request.photos)
    labelled = {}
    photos_by_hash: dict[str, Photo] = {}
    if stored := find_example_embeddings(photos, request.embeddings, request.table_options, notify):
        if request.label is not None:
            raise InputError("A label cannot be given for stored embeddings; put the ids and the labels in a table.")
        stored_labels, photos_by_hash = read_stored_examples(
            photos, stored, model, request.table_options, classes, notify
        )
        labels |= stored_labels
        photos = []
    elif photos:
        labelled = read_labelled_photos(photos, notify, request.label, classes, options=request.table_options)
    kept_hashes = {
        example.sha256 for example in model.examples if labels.get(example.sha256, class_mapping.get(example.label))
    }
    _check_total_photo_count(kept_hashes, list(labelled))
    moved_classes = match_labels(filter(None, labels.values()), classes).values()
    texts = _parse_descriptions(request.descriptions, [*classes, *moved_classes, *labelled.values()], request.use_names)
    use_names = True if named or texts else request.use_names
    if use_names:
        _check_text_tower(load())

    photos_by_hash |= embed_missing_views(model, load).photos
    unlabelled_sources, stored_unlabelled = _parse_unlabelled(request.unlabelled, request.table_options, notify)
    unlabelled = None
    if stored_unlabelled:
        unlabelled = read_stored_unlabelled(stored_unlabelled, model, request.backbone, notify)
    if photos or unlabelled_sources is not None:
        loaded = load()
        # A new intensity range would invalidate the features of stored images of more than 8 bits.
        if model.unlabelled is None and not any(map(_may_be_deep_image, model.examples)):
            loaded = calibrate_backbone(loaded, [*labelled, *(unlabelled_sources or ())])
            views = get_backbone_identity(loaded)["views"]
            model = dataclasses.replace(model, backbone={**model.backbone, "views": views})
        new_labels, new_photos = embed_labelled_photos(labelled, loaded, notify)
        if photos and not new_labels:
            raise InputError("There is no usable photo to add.")
        labels |= new_labels
        photos_by_hash |= new_photos
        if unlabelled_sources is not None:
            unlabelled = embed_unlabelled_photos(unlabelled_sources, loaded, notify)
    usable = {*classes, *moved_classes, *labels.values()}
    edit = dataclasses.replace(
        edit,
        classes=named | {name: text for name, text in texts.items() if name in usable},
        labels=labels,
        photos=photos_by_hash,
        use_names=use_names,
        unlabelled=unlabelled,
    )
    result = apply_edits(model, edit, load)
    _check_no_class_emptied(model, result.model, class_mapping, named)
    check_class_count(result.model.classes)
    return result


def _may_be_deep_image(example: Example) -> bool:
    """Return True unless the example's name shows an 8-bit format. An image from memory has no extension."""
    return Path(split_fragment(example.name)[0]).suffix.lower() in ("", *_DEEP_IMAGE_EXTENSIONS)


def update_model(
    model: PhotoModel,
    photos: object = (),
    label: object = None,
    *,
    names: Names = (),
    descriptions: Mapping[str, str] | None = None,
    use_names: bool | None = None,
    unlabelled: object = None,
    embeddings: object = None,
    rename: Mapping[str, str] | None = None,
    remove: Iterable[str] = (),
    move: Mapping[PathLike | Region, str] | None = None,
    drop: Iterable[PathLike | Region] = (),
    backbone: PathLike | None = None,
    notify: Notify = log_message,
    path_column: str | None = None,
    label_column: str | None = None,
    images: PathLike | None = None,
    box_format: str | None = None,
    box_units: str | None = None,
    min_confidence: float | None = None,
) -> PhotoModel:
    """Return an edited model, equal to one fitted on the resulting photos. The model's old photos are not needed.

    Class names are matched by spelling, so `Cat` refers to an existing class `cat`.

    Parameters
    ----------
    model : PhotoModel
        The model to start from. It is not modified.
    photos : path, sequence or mapping
        Labelled photos, as for `fit_photos`. A photo that the model holds under another class is corrected.
    label : str or sequence, optional
        One class for all of `photos`, or one for each.
    names, descriptions : optional
        As for `fit_photos`. Either turns class names on. An empty description removes the old one.
    use_names : bool, optional
        Whether class names are used as evidence. The default keeps the model's setting.
    unlabelled : path or sequence, optional
        Unlabelled photos that replace the model's.
    embeddings : path or sequence of paths, optional
        As for `fit_photos`.
    rename : mapping of str to str, optional
        New class names; an existing name merges the classes. `rename` and `remove` are applied first.
    remove : str or sequence of str
        Classes to remove, with their photos.
    move : mapping, optional
        The new class of each photo, which is identified by its file or region, its name or a prefix of its hash.
    drop : path or sequence
        Photos to remove, identified as for `move`.
    backbone : str or PathLike, optional
        The location of the model's backbone, if it has moved.
    notify : callable
        Receives a message for everything that is left out or respelled.
    path_column, label_column, images, box_format, box_units, min_confidence : optional
        As for `fit_photos`.

    Returns
    -------
    PhotoModel
        The new model. It has no acceptance threshold if its predictions can differ.

    Raises
    ------
    InputError
        If a class or photo is unknown, a class would lose its last photo without being in `remove` or `names`, or the
        result would have fewer than two classes or more than 100,000 photos.
    """
    request = UpdateRequest(
        photos=photos,
        label=label,
        names=names,
        descriptions=descriptions,
        use_names=use_names,
        unlabelled=unlabelled,
        embeddings=embeddings,
        rename=rename,
        remove=remove,
        move=move,
        drop=drop,
        backbone=backbone,
        table_options=TableOptions(path_column, label_column, images, box_format, box_units, min_confidence),
    )
    return apply_update(model, request, notify).model
