"""The box columns of a table: which they are, their layout and their unit."""

import itertools
import math
import re
import unicodedata
from collections.abc import Sequence

from kshot_jax.data.tables.records import Row, Table, TableBox, format_cell, normalize_title
from kshot_jax.errors import InputError

# Titles after `_normalize_box_title`. The layout None is left open by the titles.
_LAYOUTS = (
    *(
        (names, "xyxy")
        for names in (
            ("xmin", "ymin", "xmax", "ymax"),
            ("minx", "miny", "maxx", "maxy"),
            ("x1", "y1", "x2", "y2"),
            ("x0", "y0", "x1", "y1"),
            ("xtl", "ytl", "xbr", "ybr"),
            ("left", "top", "right", "bottom"),
        )
    ),
    *(
        ((*origin, *size), layout)
        for layout, origins in (
            ("cxcywh", ("xcenter ycenter", "centerx centery", "cx cy", "xc yc", "xmid ymid")),
            ("xywh", ("xmin ymin", "left top", "x1 y1", "x0 y0")),
            (None, ("x y",)),
        )
        for origin in map(str.split, origins)
        for size in (("w", "h"), ("width", "height"))
    ),
)
_LIST_TITLES = ("bbox", "box", "boundingbox", "xyxy", "xywh")
_BOX_PREFIX = re.compile(r"^(boundingbox|bbox|box|roi)(?=.)")
_UNIT_SUFFIX = re.compile(r"(?<=.)(px|pixels?|norm|normali[sz]ed|rel|relative|pct|percent)$")
_MISSING_CELLS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "-", "[]"}
_FLAGS = {"", "0", "1", "true", "false", "x", "yes", "no"}
IGNORE_ADVICE = "--box-format none ignores the boxes."


def _normalize_box_title(title: str) -> str:
    """Return `xcenter` for titles such as `bbox_x_centre` and `X center (px)`."""
    return _UNIT_SUFFIX.sub("", _BOX_PREFIX.sub("", normalize_title(title))).replace("centre", "center")


def _parse_number(cell: object) -> float:
    """Return a coordinate, with a decimal point or a decimal comma. Raise ValueError for anything else."""
    text = unicodedata.normalize("NFKC", format_cell(cell)).removesuffix("px").replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise InputError(f"the comma in {text} may separate thousands or decimals. Write it without a comma.")
    number = float(
        re.sub(r"(?<=\d)[\s'](?=\d{3})", "", text if "." in text else text.replace(",", ".")).replace(",", "")
    )
    if not abs(number) < 1e9:
        raise ValueError(text)
    return number


def make_box(cells: Sequence[object], layout: str | None, location: str, unit: str | None = None) -> TableBox | None:
    """Return the box with the four coordinates in `cells`, or None if all are missing."""
    if all(format_cell(cell).casefold() in _MISSING_CELLS for cell in cells):
        return None
    if all(isinstance(cell, str) and cell.rstrip().endswith("%") for cell in cells):
        return make_box([str(cell).rstrip(" %") for cell in cells], layout, location, "percent")
    try:
        first, second, third, fourth = map(_parse_number, cells)
    except InputError as error:
        raise InputError(f"{location}: {error}") from error
    except ValueError as error:
        texts = list(map(format_cell, cells))
        raise InputError(f"{location}: a box must be four numbers, got {texts}. {IGNORE_ADVICE}") from error
    return TableBox((first, second, third, fourth), layout, unit)


def make_size(width: object, height: object) -> tuple[float, float] | None:
    """Return the image size that a table declares, or None unless it is two positive numbers."""
    try:
        size = (_parse_number(width), _parse_number(height))
    except ValueError:
        return None
    return size if min(size) > 0 else None


def enclose_points(points: Sequence[tuple[float, float]], unit: str) -> TableBox:
    """Return the smallest upright box that holds `points`."""
    x, y = zip(*points, strict=True)
    return TableBox((min(x), min(y), max(x), max(y)), "xyxy", unit)


def rotate_box(box: TableBox, degrees: float, about_center: bool, aspect_ratio: float = 1) -> TableBox:
    """Return the upright box around `box` after a clockwise rotation about its center or its top left corner.

    `aspect_ratio` is the length of a horizontal unit in vertical units.
    """
    if not degrees:
        return box
    left, top, right, bottom = box.compute_corners()
    pivot = complex((left + right) / 2, (top + bottom) / 2) if about_center else complex(left, top)
    rotation = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    offsets = [
        complex((x - pivot.real) * aspect_ratio, y - pivot.imag) * rotation
        for x, y in itertools.product((left, right), (top, bottom))
    ]
    points = [(pivot.real + offset.real / aspect_ratio, pivot.imag + offset.imag) for offset in offsets]
    return box._replace(values=enclose_points(points, "").values, layout="xyxy")


def _index_titles(table: Table) -> dict[str, str]:
    """Return the columns by normalized title. `bbox_width` takes precedence over `width`, which is then the image's."""
    titles = sorted(table.columns, key=lambda title: _BOX_PREFIX.match(normalize_title(title)) is not None)
    return {_normalize_box_title(title): title for title in titles}


def find_box_columns(table: Table) -> tuple[list[str], str | None]:
    """Return the four columns and the first layout that `table` has, or else a column of lists, or none."""
    titles = _index_titles(table)
    for names, layout in _LAYOUTS:
        columns = [titles[name] for name in names if name in titles]
        # `left`, `top`, `right` and `bottom` may also be the classes of a one-hot table.
        if len(columns) == 4 and any(
            row.get_text(key).casefold() not in _FLAGS for row in table.rows for key in columns
        ):
            return columns, layout or "xy"
    for name in _LIST_TITLES:
        column = table.find_column(name)
        # `box` may also be the number of a crate or of a nest box.
        if column and any(len(_split_list(row.cells.get(column))) == 4 for row in table.rows):
            return [column], name if name.startswith("x") else None
    return [], None


def _check_no_partial_box(table: Table) -> None:
    titles = _index_titles(table)
    for names, _ in _LAYOUTS[:2]:
        if len(missing := [name for name in names if name not in titles]) == 1:
            raise InputError(
                f"a box needs the columns {', '.join(names)}, but {missing[0]} is missing. {IGNORE_ADVICE}"
            )


def _check_no_thousands_points(table: Table, columns: Sequence[str]) -> None:
    """Raise if the only coordinates that are not integers look like `1.240`, and none of the others reaches 1,000."""
    example = ""
    for row in table.rows:
        for cell in (row.cells.get(column) for column in columns):
            text = format_cell(cell)
            if isinstance(cell, str) and re.fullmatch(r"[1-9]\d?\.\d{3}", text):
                example = example or f"{row.location}: the point in {text}"
            elif not re.fullmatch(r"-?\d{0,3}(,\d*)?", text):
                return
    if example:
        raise InputError(f"{example} may separate thousands or decimals. Write it as a whole number of pixels.")


def _split_list(cell: object) -> list[object]:
    if isinstance(cell, list | tuple):
        return list(cell)
    text = format_cell(cell).strip("[]() ")
    return list(re.split(r"\s*;\s*" if ";" in text else r"\s*,\s*|\s+", text))


def read_boxes(table: Table) -> list[TableBox | None]:
    """Return the box of each row, which is None for empty cells and in a table without box columns."""
    columns, layout = find_box_columns(table)
    if table.reads_boxes and not columns:
        _check_no_partial_box(table)
    if not (table.reads_boxes and columns):
        return [None] * len(table.rows)
    _check_no_thousands_points(table, columns)
    unit = "percent" if all(re.search(r"%|pct|percent", title, re.IGNORECASE) for title in columns) else None
    size_columns = [
        next((column for column in table.find_columns(*names) if column not in columns), None)
        for side in ("width", "height")
        for names in [[prefix + side for prefix in ("image", "img", "original", "")]]
    ]

    def read_box(row: Row) -> TableBox | None:
        cells = [row.cells.get(column) for column in columns]
        box = make_box(cells if len(cells) == 4 else _split_list(cells[0]), layout, row.location, unit)
        return box and box._replace(frame_size=make_size(*map(row.get_text, size_columns)))

    return list(map(read_box, table.rows))
