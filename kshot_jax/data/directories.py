"""Directory scanning: finds images, their classes and their train, validation and test parts."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kshot_jax.data.class_names import is_reserved_name, match_class_names, normalize_class_name
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.images import is_image
from kshot_jax.data.label_tables import is_table, read_label_table
from kshot_jax.data.regions import Box, FileItem, Region, get_box, get_path
from kshot_jax.data.splits import infer_source_split, parse_split_name
from kshot_jax.data.tables import hugging_face
from kshot_jax.data.tables.records import DEFAULT_TABLE_OPTIONS, MissingLabelsError, TableOptions
from kshot_jax.errors import InputError
from kshot_jax.io.paths import PathLike
from kshot_jax.progress import Notify, format_count, format_list, log_message

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", ".git", ".ipynb_checkpoints"}
# The tables that Hugging Face, Roboflow and CVAT put beside the images, in order of precedence.
_TABLE_NAMES = (
    *hugging_face.FILE_NAMES,
    "_classes.csv",
    "_annotations.csv",
    "_annotations.coco.json",
    "annotations.xml",
)


class _Listing(NamedTuple):
    directory: Path
    images: list[Path]
    other_files: list[Path]
    hidden: list[Path]  # directories and images
    subdirectories: list[Path]


class LabelledImages(NamedTuple):
    """Parallel lists with an entry for each image or region."""

    paths: list[FileItem]
    labels: list[str]
    parts: list[str]  # "train", "validation" or "test"; empty strings if the directory is not divided


class _Placement(NamedTuple):
    """What a directory's path below the root says about its images."""

    part_directory: str  # such as "val"; empty if there is none
    label: str

    @property
    def part(self) -> str:
        return parse_split_name(self.part_directory) or ""


class _Entry(NamedTuple):
    listing: _Listing
    placement: _Placement
    items: list[tuple[FileItem, str]]  # of `listing.images`, with their labels, which may be empty


class _TableLabels(NamedTuple):
    """The contents of the tables inside a directory tree."""

    labels: dict[str, dict[Box | None, str]]  # by the image's absolute path and the box
    directories: set[Path]  # those with a usable table
    messages: dict[Path, list[str]]  # by directory, held back until its part is selected
    errors: list[MissingLabelsError]


def _is_hidden(entry: Path) -> bool:
    """A dot before a digit is a decimal point, as in `.22 calibre`."""
    return entry.name.startswith(".") and not entry.name[1:2].isdigit()


def is_system_file(entry: Path) -> bool:
    if entry.name.lower() in _SYSTEM_FILES or entry.name.startswith("._"):
        return True
    return entry.name.startswith(".") and not (entry.is_dir() or is_image(entry))


def _walk_directory(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[_Listing]:
    """Yield each visible directory in sorted order, following symbolic links except those that form a cycle."""
    real_path = directory.resolve()
    if real_path in ancestors:
        return
    try:
        entries = sorted(entry for entry in directory.iterdir() if not is_system_file(entry))
    except OSError as error:
        raise InputError(f"Cannot read the directory {directory}: {error.strerror}.") from error
    listing = _Listing(directory, [], [], [], [])
    for entry in entries:
        if _is_hidden(entry):
            listing.hidden.append(entry)
        elif entry.is_dir():
            listing.subdirectories.append(entry)
        else:
            (listing.images if is_image(entry) else listing.other_files).append(entry)
    yield listing
    for subdirectory in listing.subdirectories:
        yield from _walk_directory(subdirectory, (*ancestors, real_path))


def _report_skipped_files(root: Path, listings: Sequence[_Listing], notify: Notify) -> None:
    if files := [path.relative_to(root) for listing in listings for path in listing.other_files]:
        extensions = Counter(path.suffix.lower() or "without an extension" for path in files).most_common()
        counts = format_list((f"{count:,} {extension}" for extension, count in extensions), 5)
        notify(f"Not images, left out: {format_list(files)} ({format_count(len(files), 'file')} in {root}: {counts})")
    if hidden := [path.relative_to(root) for listing in listings for path in listing.hidden]:
        notify(f"Hidden by a leading dot, left out: {format_list(hidden)}")


def _ignore_message(message: str) -> None:
    pass


def find_images(
    paths: PathLike | Iterable[PathLike],
    notify: Notify = _ignore_message,
    find_sidecars: Callable[[list[Path]], Mapping[Path, list[Path]]] | None = None,
) -> list[Path]:
    """Return `paths` with each directory replaced by the images below it.

    Other files are reported through `notify`, except those that `find_sidecars` assigns to an image.
    """
    images = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if path.is_dir():
            listings = list(_walk_directory(path))
            for listing in listings:
                if find_sidecars and listing.other_files:
                    sidecars = {file for files in find_sidecars(listing.images).values() for file in files}
                    listing.other_files[:] = [file for file in listing.other_files if file not in sidecars]
            _report_skipped_files(path, listings, notify)
            images += [image for listing in listings for image in listing.images]
        else:
            images.append(path)
    return images


def _find_part_depth(image_directories: Sequence[tuple[str, ...]], has_tables: bool) -> int | None:
    """Return the index of the path component that names a part, or None. `train` beside `car` is a class."""
    top_level = {path[0] for path in image_directories}
    parts = set(filter(parse_split_name, top_level))
    has_classes = has_tables or any(len(path) > 1 and path[0] in parts for path in image_directories)
    if parts and has_classes and (len(parts) > 1 or parts == top_level):
        return 0
    # Deeper parts, as in `dataset/train/cat` and `cat/train`, must account for every image.
    for depth in range(1, min(map(len, image_directories), default=0)):
        names = {parse_split_name(path[depth]) for path in image_directories}
        if None not in names and len(names) > 1:
            return depth
    return None


def _place_directories(root: Path, listings: Sequence[_Listing], has_tables: bool) -> list[_Placement]:
    """Return the part and the class of each listing."""
    paths = [listing.directory.relative_to(root).parts for listing in listings]
    image_directories = [path for path, listing in zip(paths, listings, strict=True) if path and listing.images]
    depth = _find_part_depth(image_directories, has_tables)
    if depth is None:
        return [_Placement("", normalize_class_name("/".join(path))) for path in paths]
    wrapper_depth = len(os.path.commonprefix([path[:depth] for path in image_directories]))
    placements = []
    for path in paths:
        part_directory = "".join(path[depth : depth + 1])
        # Archives often repeat the part's directory, as in `train/train/cat`.
        is_repeated = path[depth + 1 : depth + 2] == (part_directory,) and all(
            other[depth + 1 : depth + 2] == (part_directory,)
            for other in image_directories
            if other[depth] == part_directory
        )
        label = "/".join(path[wrapper_depth:depth] + path[depth + 1 + is_repeated :]) if part_directory else ""
        placements.append(_Placement(part_directory, normalize_class_name(label)))
    return placements


def _find_table(listing: _Listing) -> Path | None:
    files = {path.name: path for path in listing.other_files}
    return next((files[name] for name in _TABLE_NAMES if name in files), None)


def _select_parts(root: Path, entries: list[_Entry], prefer: Sequence[str], notify: Notify) -> list[_Entry]:
    """Return the entries of the first part in `prefer` that has labels, or else of all parts that have."""
    available = {entry.placement.part for entry in entries if any(label for _, label in entry.items)} - {""}
    if not available:
        return entries
    parts = [part for part in prefer if part in available][:1] or available
    counts = Counter(entry.placement.part_directory for entry in entries for _ in entry.listing.images)
    sizes = {name: f"{name}/ ({format_count(count, 'photo')})" for name, count in counts.items() if name}
    used = format_list(size for name, size in sizes.items() if parse_split_name(name) in parts)
    skipped = format_list(size for name, size in sizes.items() if parse_split_name(name) not in parts)
    notify(f"{root} is divided into parts. Took {used}" + (f"; left out {skipped}." if skipped else "."))
    return [entry for entry in entries if not entry.placement.part_directory or entry.placement.part in parts]


def _check_class_names(root: Path, labels: set[str], tables: list[str]) -> None:
    """Raise if the directories that would be the classes only group the images, as in a Kaggle download."""
    are_groups = all(parse_split_name(label) or label.lower() == "images" for label in labels)
    if not labels or (are_groups and (tables or len(labels) > 1)):
        found = f", only {format_list(f'{label}/' for label in sorted(labels))}" if labels else ""
        advice = f"If the labels are in {format_list(tables)}, give that table." if tables else ""
        raise InputError(
            f"{root} has no class directories with images{found}; it should hold one directory of photos per class. "
            f"{advice}".strip()
        )


def _read_tables(listings: Sequence[_Listing], options: TableOptions) -> _TableLabels:
    """Read the table in each listing that has one, and remove it from the listing's other files."""
    result = _TableLabels({}, set(), defaultdict(list), [])
    for listing in listings:
        if (table := _find_table(listing)) is None:
            continue
        notify = result.messages[listing.directory].append
        try:
            labels = read_label_table(table, notify, options=options._replace(images=None))
        except MissingLabelsError as error:  # A table of captions, for example, leaves the classes to the directories.
            result.errors.append(error)
            notify(f"Not used: {error}")
        else:
            listing.other_files.remove(table)
            result.directories.add(listing.directory)
            for item, label in labels.items():
                result.labels.setdefault(os.path.abspath(get_path(item)), {})[get_box(item)] = label
    # Each table may spell a class differently.
    spellings = match_class_names(label for boxes in result.labels.values() for label in boxes.values())
    for boxes in result.labels.values():
        boxes.update({box: spellings[label] for box, label in boxes.items()})
    return result


def _get_labels(listing: _Listing, placement: _Placement, tables: _TableLabels) -> list[tuple[FileItem, str]]:
    """Return each image in `listing`, or its regions, with the label, which is empty if there is none."""
    if tables.directories.isdisjoint([listing.directory, *listing.directory.parents]):
        return [(path, placement.label) for path in listing.images]
    return [
        (Region(path, box) if box else path, label)
        for path in listing.images
        for box, label in tables.labels.get(os.path.abspath(path), {None: ""}).items()
    ]


def scan_classes(
    root: PathLike,
    notify: Notify = _ignore_message,
    prefer: Sequence[str] = (),
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
) -> LabelledImages:
    """Return the labelled images below `root`, and report all other files through `notify`.

    An image's class is its directory's path below `root`, such as `fruit/apple`. A table such as `metadata.csv`, read
    with `options`, takes precedence for the images in and below its directory. If `root` is
    divided into parts such as `train/` and `test/`, the first of `prefer` that has labels is read, or else all parts.
    """
    root = Path(root)
    listings = list(_walk_directory(root))
    root_tables = [path.name for path in listings[0].other_files if is_table(path)]
    placements = _place_directories(root, listings, has_tables=any(map(_find_table, listings)))
    tables = _read_tables(listings, options)
    entries = [
        _Entry(listing, placement, _get_labels(listing, placement, tables))
        for listing, placement in zip(listings, placements, strict=True)
    ]
    entries = _select_parts(root, entries, prefer, notify)
    scan = LabelledImages([], [], [])
    unlabelled = []
    reserved: Counter[str] = Counter()
    empty_classes = []
    for listing, placement, items in entries:
        for message in tables.messages[listing.directory]:
            notify(message)
        if placement.label and not (listing.images or listing.subdirectories or tables.directories):
            empty_classes.append(normalize_class_name(listing.directory.relative_to(root).as_posix()))
        for path, label in items:
            if not label:
                unlabelled.append(get_path(path).relative_to(root))
            elif is_reserved_name(label):
                reserved[label] += 1
            else:
                scan.paths.append(path)
                scan.labels.append(label)
                scan.parts.append(placement.part)
    _report_skipped_files(root, [entry.listing for entry in entries], notify)
    if reserved:
        sizes = (f"{label}/ ({format_count(count, 'photo')})" for label, count in reserved.items())
        notify(f"Directories of photos without a class, left out: {format_list(sizes)}")
    if tables.errors and not tables.directories and (options.label_column or len(set(scan.labels)) < 2):
        raise tables.errors[0]
    if not (tables.directories and scan.paths):
        _check_class_names(root, set(scan.labels), root_tables)
    if empty_classes:
        notify(f"Empty classes, left out: {format_list(empty_classes, 100)}")
    if unlabelled:
        reason = "without a label in the table" if tables.directories else "in no class's directory"
        notify(f"Photos {reason}, left out: {format_list(unlabelled)}")
    return scan


def load_directory(root: Path, notify: Notify = log_message) -> Dataset:
    """Return all parts of `root` as a data set of paths; see `infer_source_split` for the meaning of the parts."""
    scan = scan_classes(root, notify, options=TableOptions(box_format="none"))  # No split can divide a frame.
    parts = np.array(scan.parts)
    labels = np.array(scan.labels)
    # `test/Cat` is the class of `train/cat`, not a held-out class.
    training_classes = set(labels[parts == "train"].tolist())
    spellings = match_class_names(scan.labels, training_classes)
    labels = np.array([spellings[label] if spellings[label] in training_classes else label for label in scan.labels])
    names, y = np.unique(labels, return_inverse=True)
    class_names = tuple(names.tolist())
    split = infer_source_split(y, parts, class_names)
    if split.is_test.any() and "validation" in scan.parts:
        notify(f"The validation photos count as {'training' if 'test' in scan.parts else 'test'} photos.")
    order = np.lexsort((parts == "validation", split.is_test))
    return Dataset(
        np.array([str(path) for path in scan.paths])[order],
        y[order],
        split.is_test[order],
        class_names,
        f"the directory {root.name}",
        validation_classes=split.validation_classes,
        test_classes=split.test_classes,
    )
