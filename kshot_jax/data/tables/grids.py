"""Delimited text and workbooks: finds the delimiter and the header, and yields the rows below it."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kshot_jax.data.tables.columns import ID_NAMES, LABEL_NAMES, PATH_NAMES, is_image_path
from kshot_jax.data.tables.records import Row, Table, format_cell, normalize_title
from kshot_jax.errors import InputError
from kshot_jax.progress import Notify

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

type Line = Sequence[object]

_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 100
_PROBABILITY_TITLE = re.compile(r"p\(.*\)", re.DOTALL)  # `kshot predict` writes one for each class.


class _Header(NamedTuple):
    score: tuple[int, ...]  # compares the candidates, also between delimiters
    line_count: int  # the number of lines above the first row
    titles: list[str]


def _find_header(lines: Iterable[Line], path_column: str | None) -> _Header:
    """Return the line above the first image path that best resembles a header."""
    path_names = {normalize_title(path_column)} if path_column else {*PATH_NAMES, *ID_NAMES}
    preamble = []
    first_row: list[str] = []
    for line in itertools.islice(lines, _MAX_PREAMBLE_LINES):
        cells = [format_cell(cell) for cell in line]
        if any(map(is_image_path, cells)):
            first_row = cells
            break
        preamble.append(cells)
    # A table of only paths and labels needs no header.
    titles = ["path" if is_image_path(cell) else "label" for cell in first_row]
    best = _Header((0, 0, 0, 0), len(preamble), titles if sorted(titles) == ["label", "path"] else [])
    for number, cells in enumerate(preamble, 1):
        names = {normalize_title(cell) for cell in cells if cell}
        has_path = not names.isdisjoint(path_names)
        if has_path or (len(cells) > 1 and len(names) > (cells[0] != "")):
            has_label = not names.isdisjoint(LABEL_NAMES)
            # Among equal candidates, the header is directly above the image paths, or else it comes first.
            score = (
                len(cells) > 1,
                has_path + has_label,
                len(first_row) == len(cells),
                number if first_row else -number,
            )
            best = max(best, _Header((1 + score[0], *score[1:]), number, cells))
    return best if best.titles else _Header((-1,), 0, [])


def _read_rows(path: Path, lines: Iterable[Line], header: _Header, prefix: str = "") -> Table:
    """Return the rows below `header`, without empty rows and repetitions of the header."""
    titles = {
        index: title or f"column {index + 1}"
        for index, title in enumerate(header.titles)
        if not _PROBABILITY_TITLE.fullmatch(title)
    }
    rows = []
    for number, line in itertools.islice(enumerate(lines, 1), header.line_count, None):
        if any(map(format_cell, line[len(header.titles) :])):
            raise InputError(f"row {number}: it has more cells than the header. Put a label with a comma in quotes.")
        is_header = all(
            format_cell(cell).lower() == title.lower() for cell, title in zip(line, header.titles, strict=False)
        )
        if any(map(format_cell, line)) and not is_header:
            cells = {title: line[index] for index, title in titles.items() if index < len(line)}
            rows.append(Row(f"{prefix}row {number}", cells))
    return Table(path, list(titles.values()), rows)


def _split_lines(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    """Parse CSV leniently, but raise if an unclosed quotation mark has absorbed the following rows."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    for cells in reader:
        if reader.line_num > start + 1 and delimiter in cells[-1]:
            try:
                list(csv.reader(lines[start : reader.line_num], delimiter=delimiter, strict=True))
            except csv.Error as error:
                raise InputError(f"line {start + 1}: a quotation mark is opened and not closed.") from error
        yield cells
        start = reader.line_num


def read_delimited(path: Path, text: str, path_column: str | None) -> Table:
    """Parse `text` with the delimiter that gives the best header."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline="").readlines()
    headers = {
        delimiter: _find_header(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), path_column)
        for delimiter in _DELIMITERS
    }
    delimiter = max(headers, key=lambda delimiter: (headers[delimiter].score, len(headers[delimiter].titles)))
    if not headers[delimiter].titles:
        return Table(path, [], [])
    return _read_rows(path, _split_lines(lines, delimiter), headers[delimiter])


def _read_sheet_lines(sheet: "CalamineSheet", has_merged_cells: bool) -> list[list[object]]:
    """Return the cells of `sheet`, with errors as text and a vertically merged cell repeated in each of its rows."""
    from python_calamine import CellError

    lines: list[list[object]] = [
        [cell.value if isinstance(cell, CellError) else cell for cell in line]
        for line in sheet.to_python(skip_empty_area=False, preserve_errors=True)
    ]
    for (top, left), (bottom, _) in (sheet.merged_cell_ranges if has_merged_cells else None) or ():
        for line in lines[top + 1 : bottom + 1]:
            line[left : left + 1] = lines[top][left : left + 1]
    return lines


def read_workbook(path: Path, path_column: str | None, notify: Notify) -> dict[str, Table]:
    """Return the table on each visible sheet that is not empty, by the sheet's name."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    has_merged_cells = path.suffix.lower() != ".ods"  # calamine does not read them from OpenDocument files.
    sheets = {}
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:  # Detects the format.
            for metadata in workbook.sheets_metadata:
                if metadata.visible != SheetVisibleEnum.Visible:
                    notify(f"{path}: the sheet '{metadata.name}' is hidden; skipped.")
                elif metadata.typ == SheetTypeEnum.WorkSheet:
                    sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=has_merged_cells)
                    if lines := _read_sheet_lines(sheet, has_merged_cells):
                        sheets[metadata.name] = lines
    except CalamineError as error:
        raise InputError(f"the workbook cannot be opened ({error}).") from error
    tables = {}
    for name, lines in sheets.items():
        header = _find_header(lines, path_column)
        prefix = f"sheet '{name}', " if len(sheets) > 1 else ""
        tables[name] = _read_rows(path, lines if header.titles else [], header, prefix)
    return tables
