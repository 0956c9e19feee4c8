"""Each listed file format, as an independent library writes it."""

import openpyxl
import pandas as pd
import pytest
import xlwt
from odf import opendocument, style, table, text

from kshot_jax import InputError

LABELS = {"a.jpg": "thé", "b.jpg": "7", "c.jpg": "thé"}
FRAME = pd.DataFrame({"path": list(LABELS), "label": ["thé", 7, "thé"]})
# The name, whether the sheet is hidden, and the rows.
SHEETS = [
    ("old", True, [["path", "label"], ["a.jpg", "coffee"]]),
    ("summary", False, [["class", "count"], ["thé", 2]]),
    ("Monday", False, [["My photos"], [], ["Label", "Path"], ["thé", "a.jpg"], [7, "b.jpg"]]),
    ("Tuesday", False, [["file", "class"], ["c.jpg", "thé"]]),
]


@pytest.fixture(autouse=True)
def image_files(project):
    project.create_files(*LABELS)


def write_xlsx(path, sheets):
    workbook = openpyxl.Workbook()
    for name, is_hidden, rows in sheets:
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if is_hidden else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(path)


def write_xls(path, sheets):
    workbook = xlwt.Workbook()
    for name, is_hidden, rows in sheets:
        sheet = workbook.add_sheet(name)
        sheet.visibility = int(is_hidden)
        for row_index, row in enumerate(rows):
            for column_index, value in enumerate(row):
                sheet.write(row_index, column_index, value)
    workbook.save(path)


def write_ods(path, sheets):
    document = opendocument.OpenDocumentSpreadsheet()
    for name, is_hidden, rows in sheets:
        sheet_style = style.Style(name=f"style{name}", family="table")
        sheet_style.addElement(style.TableProperties(display=str(not is_hidden).lower()))
        document.automaticstyles.addElement(sheet_style)
        sheet = table.Table(name=name, stylename=sheet_style)
        for row in rows:
            table_row = table.TableRow()
            for value in row or [""]:
                cell = table.TableCell(valuetype="string")
                cell.addElement(text.P(text=str(value)))
                table_row.addElement(cell)
            sheet.addElement(table_row)
        document.spreadsheet.addElement(sheet)
    document.save(path)


WRITERS = {
    "csv": FRAME.to_csv,
    "tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "txt": lambda path: FRAME.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "json": lambda path: FRAME.to_json(path, orient="records"),
    "jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "xlsx": FRAME.to_excel,
    "xlsm": lambda path: FRAME.to_excel(path, engine="openpyxl"),
    "ods": lambda path: FRAME.to_excel(path, engine="odf"),
    "xls": lambda path: FRAME.to_excel(path, engine="openpyxl"),  # The extension is wrong.
}


@pytest.mark.parametrize("extension", WRITERS)
def test_read_label_table_reads_pandas_output(project, extension):
    WRITERS[extension](project.root / f"labels.{extension}")
    assert project.read_labels(name=f"labels.{extension}") == LABELS


def test_read_label_table_reads_json_mapping(project):
    assert project.read_labels(FRAME.set_index("path")["label"].to_json(), "labels.json") == LABELS


@pytest.mark.parametrize(("name", "write"), [("a.xlsx", write_xlsx), ("a.xls", write_xls), ("a.ods", write_ods)])
def test_read_workbook_reads_all_visible_sheets(project, name, write):
    write(str(project.root / name), SHEETS)
    assert project.read_labels(name=name) == LABELS
    assert "'old' is hidden" in project.log
    assert "'summary' is skipped" in project.log


def test_read_workbook_repeats_merged_cells(project):
    workbook = openpyxl.Workbook()
    for row in (["path", "label"], ["a.jpg", "thé"], ["c.jpg"], ["b.jpg", 7]):
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B3")
    workbook.save(project.root / "a.xlsx")
    assert project.read_labels(name="a.xlsx") == LABELS


def test_read_workbook_rejects_error_cell(project):
    write_xlsx(project.root / "a.xlsx", [("labels", False, [["path", "label"], ["a.jpg", "#REF!"]])])
    with pytest.raises(InputError, match="row 2: the label is a spreadsheet error"):
        project.read_labels(name="a.xlsx")


@pytest.mark.parametrize("extension", ["xlsx", "xls", "ods", "json", "jsonl", "xml"])
def test_read_label_table_rejects_corrupt_file(project, extension):
    with pytest.raises(InputError, match="cannot be opened|malformed"):
        project.read_labels("not a table", f"a.{extension}")
