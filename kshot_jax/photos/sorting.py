"""Sorts a collection into a directory for each class, with the doubtful and the unknown photos set apart."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kshot_jax.collection.accuracy_estimate import Interval
from kshot_jax.collection.audit import DEFAULT_MAX_ERROR_RATE
from kshot_jax.data.directories import find_images
from kshot_jax.data.regions import FileItem, Region, get_path, parse_item
from kshot_jax.data.tables.records import DEFAULT_TABLE_OPTIONS, TableOptions
from kshot_jax.errors import InputError
from kshot_jax.io.formats.image_folder import is_sort_metadata
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.formats.sort_record import TRANSFER_MODES, Transfer, TransferMode, load_sort_record
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.audit import PhotoAudit, match_audited_collection, read_audit
from kshot_jax.photos.collection_features import EmbeddedCollection, embed_collection, hash_images
from kshot_jax.photos.collection_fit import fit_parsed_collection
from kshot_jax.photos.collection_parser import Collection, is_listing, parse_collection
from kshot_jax.photos.examples import report_whole_photos
from kshot_jax.photos.file_operations import TransferRequest, transfer_files
from kshot_jax.photos.model import check_photo_model
from kshot_jax.photos.prediction import predict_collection
from kshot_jax.photos.sidecars import find_sidecars
from kshot_jax.photos.sort_plan import (
    DEFAULT_CONFIDENCE,
    DOUBTFUL,
    UNKNOWN,
    Decision,
    SortPlan,
    assign_class_directories,
    decide_predictions,
    get_label_decisions,
    get_subdirectory,
    infer_decision,
    merge_decisions,
    plan_by_audit,
    plan_by_confidence,
)
from kshot_jax.photos.sorted_files import locate_files
from kshot_jax.photos.training_metadata import check_sort_metadata, write_sort_metadata
from kshot_jax.progress import Notify, format_count, format_list, log_message

type CollectionPaths = PathLike | Region | Iterable[PathLike | Region]


class SortResult(NamedTuple):
    """The outcome of a sort.

    Attributes
    ----------
    counts : dict of str to int
        The number of photos in each class's directory.
    doubtful, unknown : int
        The numbers of photos in `_doubtful` and in `_unknown`.
    pinned : int
        The number of photos that were left where a person had moved them, against the prediction.
    accuracy : Interval or None
        The model's own 90% interval for the accuracy of the accepted predictions. None with an audit or a kept
        threshold, or if no prediction is accepted.
    assurance : str
        What is known about the accepted labels, in a sentence.
    failures : dict of Path to str
        The files that could not be read or transferred, with the cause.
    """

    counts: dict[str, int]
    doubtful: int
    unknown: int
    pinned: int
    accuracy: Interval | None
    assurance: str
    failures: dict[Path, str]


class CollectionFiles(NamedTuple):
    """The photos that a sort acts on."""

    paths: list[Path]
    roots: list[Path]  # the directories among the collection's paths
    moved: dict[Path, Transfer]  # those of `paths` that an earlier run moved into the output directory
    collection: Collection  # its images are `paths`, or their regions


def _list_items(collection: CollectionPaths) -> list[FileItem]:
    """Return one path or region, or several, as a list."""
    items = [collection] if isinstance(collection, str | os.PathLike | Region) else collection
    return [item if isinstance(item, Region) else parse_item(item) for item in items]


def _resolve_parents(paths: Iterable[Path]) -> dict[Path, Path]:
    """Return each path with its parents resolved. A symbolic link to a file stays itself."""
    paths = list(paths)
    parents = {parent: parent.resolve() for parent in {path.parent for path in paths}}
    return {path: parents[path.parent] / path.name for path in paths}


def _split_paths(paths: Iterable[Path], roots: Sequence[Path]) -> dict[Path, tuple[Path, Path]]:
    """Split each path into its resolved root and the rest. Paths below none of `roots` get their common directory."""
    resolved_roots = {root: root.resolve() for root in roots}
    splits = {}
    rootless = defaultdict[str, dict[Path, Path]](dict)
    for path, real_path in _resolve_parents(paths).items():
        root = next((parent for parent in path.parents if parent in resolved_roots), None)
        if root is None or ".." in path.parts[len(root.parts) :]:
            rootless[real_path.anchor][path] = real_path
        else:
            splits[path] = resolved_roots[root], Path(*path.parts[len(root.parts) :])
    for real_paths in rootless.values():
        root = Path(os.path.commonpath({real_path.parent for real_path in real_paths.values()}))
        splits |= {path: (root, real_path.relative_to(root)) for path, real_path in real_paths.items()}
    return splits


def _find_sorted_copies(images: Mapping[Path, Path]) -> set[Path]:
    """Return the copies and links of `images` that sorts into other directories have made among them."""
    copies = set()
    for directory in {
        parent for image_directory in {path.parent for path in images} for parent in image_directory.parents
    }:
        with contextlib.suppress(InputError, OSError):
            copies |= {photo.target for photo in load_sort_record(directory) if photo.source in images}
    return copies


def _find_unsorted_files(sources: Iterable[Path], output_directory: Path, notify: Notify) -> list[Path]:
    """Return the images of `sources`, each once, without the sorted ones. Either directory may contain the other."""
    output_directory = output_directory.resolve()
    sorted_paths = {photo.target for photo in load_sort_record(output_directory)}
    images: dict[Path, Path] = {}
    for source in sources:
        root = source.resolve()
        is_in_output = root.is_relative_to(output_directory)
        for path, real_path in _resolve_parents(find_images(source, notify, find_sidecars=find_sidecars)).items():
            if real_path in sorted_paths or (not is_in_output and output_directory in real_path.parents):
                continue
            # Of several paths to one file, keep the one that passes through no symbolic link.
            if real_path not in images or root / path.relative_to(source) == real_path:
                images[real_path] = path
    copies = _find_sorted_copies(images)
    return [path for real_path, path in images.items() if real_path not in copies]


def _group_by_path(items: Iterable[FileItem]) -> dict[Path, list[FileItem]]:
    groups = defaultdict[Path, list[FileItem]](list)
    for item in dict.fromkeys(items):
        groups[get_path(item)].append(item)
    return groups


def find_unsorted_images(collection: CollectionPaths, output_directory: Path, notify: Notify) -> list[FileItem]:
    """Return the items of directories, images and regions, each once, without those of sorted files."""
    groups = _group_by_path(_list_items(collection))
    return [
        item for path in _find_unsorted_files(groups, output_directory, notify) for item in groups.get(path, [path])
    ]


def _expand_listings(
    collection: CollectionPaths, options: TableOptions, has_moved_photos: bool, notify: Notify
) -> tuple[list[FileItem], Collection]:
    """Replace each list, table and embedding file by its items. Also return the collection of those files."""
    arguments = _list_items(collection)
    listings = {item: None for item in arguments if isinstance(item, Path) and is_listing(item)}
    others = [item for item in arguments if item not in listings]
    listed = parse_collection(listings, notify, table_options=options, allows_empty=has_moved_photos or bool(others))
    listed.check_photos("kshot sort")
    items = list(listed.items)
    if others and listed.stored:  # The photos have been moved to `others`, and are matched by content.
        present = [item for item in items if isinstance(item, Region) or os.path.lexists(item)]
        if absent_count := len(items) - len(present):
            notify(f"Embedded photos that are not at their recorded paths, and are sought by content: {absent_count:,}")
        items = present
    return others + items, listed


def find_collection_files(
    collection: CollectionPaths,
    output_directory: Path,
    mode: TransferMode,
    notify: Notify,
    table_options: TableOptions = DEFAULT_TABLE_OPTIONS,
) -> CollectionFiles:
    """Return the unsorted images of the collection, and those that an earlier run moved out of it."""
    output_directory = output_directory.resolve()
    photos = load_sort_record(output_directory)
    items, listed = _expand_listings(collection, table_options, any(p.mode == "move" for p in photos), notify)
    items_by_path = _group_by_path(items)
    if any(isinstance(item, Region) for item in items):
        if mode == "move":
            raise InputError(
                "A collection of boxes cannot be moved, which would invalidate its table; copy or link it."
            )
        photos = []  # The boxes of photos that were moved earlier are unknown.
    sources = list(items_by_path)
    real_sources = {source.resolve() for source in sources}
    if any(photo.mode == "move" for photo in photos):
        locate_files(output_directory, photos)
    moved = {
        photo.location: photo
        for photo in photos
        if photo.mode == "move" and photo.location and not photo.location.is_symlink()
        if not photo.root.path.is_dir() or real_sources & {photo.source, *photo.source.parents, output_directory}
    }
    emptied = {path for photo in moved.values() for path in (photo.source, photo.root.path)}
    sources = [source for source in sources if source.exists() or source.resolve() not in emptied]
    roots = [source for source in sources if source.is_dir()]
    real_paths = _resolve_parents(_find_unsorted_files(sources, output_directory, notify))
    paths = [path for path, real_path in real_paths.items() if real_path not in moved]
    if mode == "move":
        splits = _split_paths(paths, roots)
        linked = {path: None for path in paths if path.is_symlink() or Path(*splits[path]) != real_paths[path]}
        if linked:
            notify(f"A move does not follow symbolic links, so these are left out: {format_list(linked)}")
        paths = [path for path in paths if path not in linked]
    if not paths and not moved:
        raise InputError(f"No image files to sort in {format_list(sources) or listed.name}.")
    paths += moved
    images = [item for path in paths for item in items_by_path.get(path, [path])]
    return CollectionFiles(paths, roots, moved, listed.select_images(images))


def _plan_whole_files(plan: SortPlan, items: Mapping[Any, str]) -> tuple[SortPlan, Mapping[Path, str]]:
    """Return the plan for whole files, whose boxes' decisions are merged, and the content hash of each file."""
    if not any(isinstance(item, Region) for item in items):
        return plan, items
    paths = list(_group_by_path(items))
    files = dict(zip(paths, hash_images(paths), strict=True))
    groups = defaultdict[str, list[Decision]](list)
    for item, key in items.items():
        groups[files[get_path(item)]].append(plan.decisions[key])
    return plan._replace(decisions={key: merge_decisions(group) for key, group in groups.items()}), files


def sort_predictions(
    plan: SortPlan,
    files: Mapping[Any, str],
    output_directory: Path,
    mode: TransferMode = "copy",
    *,
    roots: Sequence[Path] = (),
    moved: Mapping[Path, Transfer] | None = None,
    keep_paths: bool = False,
    metadata: bool = False,
    notify: Notify = log_message,
) -> SortResult:
    """Transfer `files`, which maps paths or regions to content hashes, into the directories that `plan` implies.

    `roots` and `moved` are as in `CollectionFiles`. `keep_paths` repeats a photo's subdirectories below its class.
    `metadata` writes `metadata.csv`; one from an earlier sort is always revised.
    """
    moved = moved or {}
    plan, files = _plan_whole_files(plan, files)
    output_directory = output_directory.resolve()
    class_directories = assign_class_directories(plan.classes)
    splits = _split_paths((path for path in files if path not in moved), roots)
    splits |= {path: (photo.root.path, photo.source.relative_to(photo.root.path)) for path, photo in moved.items()}
    has_several_roots = len({root for root, _ in splits.values()}) > 1
    requests = []
    for path, sha256 in files.items():
        root, relative_path = splits[path]
        subdirectory = get_subdirectory(plan.decisions[sha256], class_directories)
        if keep_paths:
            subdirectory = Path(subdirectory, root.name if has_several_roots else "", relative_path.parent)
        requests.append(TransferRequest(path if path in moved else root / relative_path, sha256, subdirectory, root))
    targets, failures = transfer_files(output_directory, requests, mode)

    class_counts = Counter(dict.fromkeys(plan.classes, 0))
    rejected_counts = Counter[str]()
    pinned_count = 0
    decisions = {}
    for target, request in {targets[r.path]: r for r in requests if r.path in targets}.items():
        decision = plan.decisions[request.sha256]
        if target.parent != output_directory / request.subdirectory:
            decision = infer_decision(target.parent.relative_to(output_directory), class_directories)
            pinned_count += 1
        decisions[target] = decision
        if decision.status in ("doubtful", "unknown"):
            rejected_counts[decision.status] += 1
        else:
            class_counts[decision.label] += 1
    if metadata or is_sort_metadata(output_directory):
        write_sort_metadata(decisions, output_directory, notify)
    return SortResult(
        counts=dict(class_counts),
        doubtful=rejected_counts["doubtful"],
        unknown=rejected_counts["unknown"],
        pinned=pinned_count,
        accuracy=plan.accuracy,
        assurance=plan.assurance,
        failures=failures,
    )


def _plan_by_threshold(model: PhotoModel, embedded: EmbeddedCollection) -> SortPlan:
    """Accept the per-photo predictions that pass the model's kept threshold."""
    threshold = model.acceptance_threshold
    assert threshold is not None
    predictions = predict_collection(model, embedded)
    assurance = (
        f"Accepted by the model's kept threshold of {threshold.min_probability:.3f}, which was set for an error rate "
        f"of {100 * threshold.max_error_rate:g}% and applies only to photos from the audited source."
    )
    decisions = dict(zip(predictions.hashes, decide_predictions(model, predictions), strict=True))
    return SortPlan(predictions.classes, decisions, assurance=assurance)


def sort_photos(
    model: PhotoModel,
    collection: CollectionPaths,
    output_directory: PathLike,
    how: TransferMode = "copy",
    confidence: float | None = None,
    backbone: PathLike | None = None,
    notify: Notify = log_message,
    *,
    audit: PathLike | PhotoAudit | None = None,
    max_error_rate: float = DEFAULT_MAX_ERROR_RATE,
    keep_paths: bool = False,
    metadata: bool = False,
    exact: bool = False,
    table_options: TableOptions = DEFAULT_TABLE_OPTIONS,
) -> SortResult:
    """Copy, link or move the photos of a collection, with their sidecar files, into a directory for each class.

    Predictions that are not accepted go to `_doubtful/CLASS` or `_unknown`. Sorting again revises the earlier result,
    except for the photos that a person has moved. `kshot sort --undo` reverses it.

    Parameters
    ----------
    model : PhotoModel
        A photo that it holds is sorted by its label.
    collection : path or iterable of paths
        Images, directories, a text file of paths, a table of boxes, or files from `kshot embed`. A photo that has
        changed since it was embedded is embedded again. A photo whose boxes have different classes is doubtful.
    output_directory : path
    how : {"copy", "link", "move"}
    confidence : float, optional
        The lowest probability to accept, under the collection posterior. The default is the model's kept threshold
        if it has one, and otherwise 0.8.
    backbone : path, optional
        The location of the model's backbone, if it has moved.
    notify : callable
        Receives a message for each kind of file that is left out.
    audit : path, optional
        The filled-in table of `kshot audit`, whose frozen predictions are then accepted by `max_error_rate`.
    max_error_rate : float
        The bound on the expected fraction of wrong labels among those that `audit` accepts.
    keep_paths : bool
        Whether to repeat each photo's subdirectories below its class directory.
    metadata : bool
        Whether to write `metadata.csv`, with which Hugging Face's ImageFolder loads the accepted photos.
    exact : bool
        Whether to embed every photo with the whole backbone. By default, a large collection uses the cascade.
    table_options : TableOptions
        How to read a table or a MegaDetector file in `collection`.

    Returns
    -------
    SortResult

    Raises
    ------
    InputError
        If an argument is invalid, there is no image, or `audit` was drawn for another collection.
    """
    check_photo_model(model)
    if confidence is not None and not 0 <= confidence <= 1:
        raise InputError(f"confidence must be from 0 to 1, such as {DEFAULT_CONFIDENCE}, got {confidence!r}.")
    if confidence is not None and audit is not None:
        raise InputError("confidence cannot be combined with audit, which sets the threshold from the error rate.")
    if how not in TRANSFER_MODES:
        raise InputError(f"how must be one of {TRANSFER_MODES}, got {how!r}.")
    output_directory = Path(output_directory)
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"output_directory must be a directory, got the file {output_directory}.")
    if metadata:
        check_sort_metadata(output_directory)
    _, roots, moved, photos = find_collection_files(collection, output_directory, how, notify, table_options)
    report_whole_photos(model, photos.images, notify)
    if audit is not None:
        audit = audit if isinstance(audit, PhotoAudit) else read_audit(Path(audit), model, max_error_rate, notify)
        index = match_audited_collection(audit, photos, model)
        plan = plan_by_audit(audit.report, audit.stored.hashes, get_label_decisions(model))
    elif confidence is None and model.acceptance_threshold:
        embedded = embed_collection(photos, model, backbone, notify)
        index = embedded.index
        plan = _plan_by_threshold(model, embedded)
    else:
        index, posterior = fit_parsed_collection(photos, model, backbone, notify, exact)
        plan = plan_by_confidence(posterior, index.hashes, DEFAULT_CONFIDENCE if confidence is None else confidence)
    result = sort_predictions(
        plan,
        index.files,
        output_directory,
        how,
        roots=roots,
        moved=moved,
        keep_paths=keep_paths,
        metadata=metadata,
        notify=notify,
    )
    return result._replace(failures=index.unreadable | result.failures)


def format_sort_summary(result: SortResult, output_directory: Path) -> str:
    """Describe where the photos went, and how far their labels can be trusted."""
    sentences = [
        f"Sorted into {output_directory}: {sum(result.counts.values()):,} in class directories, "
        f"{result.doubtful:,} in {DOUBTFUL}, {result.unknown:,} in {UNKNOWN}.",
        f"Left {format_count(result.pinned, 'photo')} where you moved them." if result.pinned else "",
        result.assurance,
    ]
    return " ".join(filter(None, sentences))
