"""Selection of the path and label columns of a table whose dialect does not fix them."""

import itertools
import re
from collections.abc import Sequence

from kshot_jax.data.images import IMAGE_EXTENSIONS
from kshot_jax.data.tables.boxes import find_box_columns
from kshot_jax.data.tables.records import MissingLabelsError, MissingPathsError, Table, normalize_title
from kshot_jax.errors import InputError
from kshot_jax.progress import Notify, format_list

# Normalized titles, in order of precedence.
PATH_NAMES = ("path", "filepath", "imagepath", "image", "filename", "imagename", "file", "photo", "img", "imageurl")
LABEL_NAMES = ("label", "class", "choice", "classname", "category", "labels")
ID_NAMES = ("imageid", "imgid", "fileid", "photoid", "idcode", "id")
DIRECTORY_NAMES = ("relativepath", "folder", "directory", "dir", "subfolder", "path")
# Titles of columns that are a label only on request.
_METADATA_TITLE = re.compile(
    r"(image|img|file|photo|row|original)?(id|index|number|no|width|height|size|url|hash|md5|sha256)?|(column|unnamed)\d+"
    r"|notes?|comments?|remarks?|captions?|text|description|prompt|split|subset|set|fold|usage|count|date|time"
    r"|datetime|timestamp|(created|updated)at|author|photographer|annotator|labell?er|licen[cs]e|source|camera\w*"
    r"|[xy](min|max|[12])?|[wh]|bbox\w*|lat(itude)?|lon(gitude)?|confirmed|checked|done|" + "|".join(DIRECTORY_NAMES)
)
_PREDICTION_TITLE = re.compile(r"guess|^pred|predict|candidate|suggest|confidence|probabilit|score|^(old|orig|prev)")
_IMAGE_PATH = re.compile(rf"[^\s/\\.] ?\.({'|'.join(e[1:] for e in IMAGE_EXTENSIONS)})([?&].*)?[\"']?$", re.IGNORECASE)


def is_image_path(text: str) -> bool:
    """Return True if `text` is a path or URL with an image extension."""
    return _IMAGE_PATH.search(text) is not None


def format_columns(columns: Sequence[str]) -> str:
    """Return quoted column titles for a message."""
    return format_list((f"'{title}'" for title in columns), 30) or "none"


def find_requested_column(columns: Sequence[str], title: str, option: str, error: type[InputError]) -> str:
    """Return the column that the user named with `option`: the exact title, or else the one that normalizes alike."""
    matches = [column for column in columns if column == title] or [
        column for column in columns if normalize_title(column) == normalize_title(title)
    ]
    if len(matches) != 1:
        raise error(f"{option} must name one of the columns {format_columns(columns)}, got '{title}'.")
    return matches[0]


def check_unique_title(table: Table, column: str) -> str:
    """Return `column`, or raise if another column has an equivalent title."""
    if len(table.find_columns(normalize_title(column))) > 1:
        raise InputError(f"two columns are called '{column}'; rename or remove one.")
    return column


def find_image_columns(table: Table) -> list[str]:
    """Return the columns in which most of the first values have an image extension."""
    image_columns = []
    for column in dict.fromkeys(table.columns):
        values = list(itertools.islice(filter(None, (row.get_text(column) for row in table.rows)), 50))
        if 2 * sum(map(is_image_path, values)) > len(values):
            image_columns.append(column)
    return image_columns


def find_path_column(table: Table) -> str:
    """Return the requested path column, the one that holds image paths, or the one with a standard title."""
    if table.path_column:
        return find_requested_column(table.columns, table.path_column, "--path-column", MissingPathsError)
    standard = table.find_columns(*PATH_NAMES)
    image_columns = find_image_columns(table)
    preferred = [column for column in standard if column in image_columns]
    if not preferred and len(image_columns) > 1:
        raise InputError(f"the columns {format_columns(image_columns)} all hold paths; choose one with --path-column.")
    if candidates := preferred or image_columns or standard:
        return check_unique_title(table, candidates[0])
    raise MissingPathsError(
        f"no column holds image paths; found {format_columns(table.columns)}. The first row should name the columns "
        "'path' and 'label', or give --path-column and --label-column."
    )


def _is_fraction(text: str) -> bool:
    try:
        return not float(text.replace(",", ".")).is_integer()
    except ValueError:
        return False


def find_label_candidates(table: Table, path_column: str) -> list[str]:
    """Return the non-empty columns that are not paths, boxes, metadata, predictions or fractional numbers."""
    excluded = {path_column, *find_image_columns(table), *find_box_columns(table)[0]}
    return [
        column
        for column in dict.fromkeys(table.columns)
        if column not in excluded
        and not is_metadata_title(column)
        and not _PREDICTION_TITLE.search(normalize_title(column))
        and (values := table.get_values(column))
        and 2 * sum(map(_is_fraction, values)) <= len(values)
    ]


def is_metadata_title(title: str) -> bool:
    """Return True for a title such as `id`, `notes` or `xmin`."""
    return _METADATA_TITLE.fullmatch(normalize_title(title)) is not None


def _is_competing_column(table: Table, label_column: str, column: str) -> bool:
    """Return True if `column` uses the classes of `label_column` and disagrees with it, as corrections would."""
    pairs = {(row.get_text(label_column).casefold(), row.get_text(column).casefold()) for row in table.rows}
    classes = {label for label, _ in pairs if label}
    values = {value for _, value in pairs if value}
    if re.search(r"correct|fixed|final|true|revised|^new", normalize_title(column)) and re.search(
        "label|class", normalize_title(column)
    ):
        return any(value and value != label for label, value in pairs)
    shared = {value for value in values & classes if not value.isdecimal()}  # Counts overlap with numeric labels.
    return 2 * len(shared) >= len(values) and any(value and value != label for label, value in pairs)


def choose_label_column(table: Table, candidates: Sequence[str], notify: Notify) -> str:
    """Return the only candidate, or raise an error that lists the columns."""
    if len(candidates) > 1:
        raise MissingLabelsError(
            f"the labels could be in any of {format_columns(candidates)}; choose one with --label-column."
        )
    if not candidates:
        raise MissingLabelsError(
            f"no column holds labels; found {format_columns(table.columns)}. Add the column 'label', or give "
            "--label-column."
        )
    if normalize_title(candidates[0]) not in LABEL_NAMES:
        notify(f"{table.path}: the labels are read from '{candidates[0]}'.")
    return check_unique_title(table, candidates[0])


def find_label_column(table: Table, path_column: str, notify: Notify, names: Sequence[str] = LABEL_NAMES) -> str:
    """Return the requested label column, the first non-empty one titled as in `names`, or the only candidate."""
    if table.label_column:
        return find_requested_column(table.columns, table.label_column, "--label-column", MissingLabelsError)
    candidates = find_label_candidates(table, path_column)
    if standard := table.find_columns(*names):
        column = check_unique_title(table, next(filter(table.get_values, standard), standard[0]))
        competing = [other for other in candidates if other != column and _is_competing_column(table, column, other)]
        candidates = [column, *competing]
    return choose_label_column(table, candidates, notify)
