import csv
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kshot_jax.data.label_tables import format_path_cell, format_table, read_label_rows, write_table
from kshot_jax.errors import InputError

CLEAN = "path,label\nimg/a.jpg,tea\nimg/b 2.jpg,crème brûlée\nimg/c.jpg,tea\nimg/d.jpg,\n"
LABELS = {"img/a.jpg": "tea", "img/b 2.jpg": "crème brûlée", "img/c.jpg": "tea"}


@pytest.fixture(autouse=True)
def image_files(project):
    project.create_files(*LABELS, "img/d.jpg")


VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "other standard titles": CLEAN.replace("path,label", "File Name,CLASS"),
    "unknown titles": CLEAN.replace("path,label", "Bild,Art"),
    "unknown titles below a title": "Photo list, May\n" + CLEAN.replace("path,label", "Bild,Art").replace(",", ";"),
    "no header": CLEAN.replace("path,label\n", ""),
    "spaces": CLEAN.replace(",", " , ").replace("crème ", "crème\xa0 "),
    "empty rows": CLEAN.replace("\n", "\n,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "title": "Labels, by Monday\n\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "case": CLEAN.replace("img/c.jpg,tea", "IMG/C.JPG,Tea"),
    "decomposed accents": CLEAN.replace("è", "e\u0300"),
    "full width": CLEAN.replace("a.jpg,tea", "a.jpg,ｔｅａ."),
    "concatenated": CLEAN + CLEAN,
    "long cell": CLEAN.replace("label", "label,notes").replace("a.jpg,tea", "a.jpg,tea," + "x" * 200_000),
    **{value: CLEAN.replace("d.jpg,", f"d.jpg,{value}") for value in ("N/A", "NA", "nan", "?", "_unknown", "no_label")},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_read_label_table_gives_clean_result_for_variant(project, variant):
    assert project.read_labels(VARIANTS[variant]) == LABELS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "line 3: the text is not UTF-8"),
        (CLEAN.replace("crème ", "crème, "), "row 3: it has more cells"),
        (CLEAN.replace("crème", '"crème'), "line 3: a quotation mark"),
        (CLEAN.replace("tea", "#REF!"), "row 2: the label is a spreadsheet error"),
        (CLEAN.replace("tea", "t\x07ea"), "row 2: .* control character"),
        (CLEAN.replace("path,label", "path,label,Label"), "two columns are called 'label'"),
        (CLEAN.replace("img", "gone"), "row 2: there is no file .* --images"),
        ("path,label,guess\nimg/a.jpg,,tea\n", "No row"),
        ("", "'path' and 'label'"),
        ("class,count\ntea,2\n", "found 'class', 'count'"),
    ],
)
def test_read_label_table_names_cause_of_rejection(project, content, message):
    with pytest.raises(InputError, match=message):
        project.read_labels(content)


def test_read_label_table_reports_and_skips_bad_rows(project):
    labels = project.read_labels(CLEAN + "img/z.jpg,tea\nimg/../img/a.jpg,milk\nimg/d.jpg,tea; milk\n,tea\n")
    assert set(labels) == {"img/b 2.jpg", "img/c.jpg"}
    assert "row 6: there is no file" in project.log
    assert "is 'milk', but 'tea' in row 2" in project.log
    assert "several labels, 'tea' and 'milk'" in project.log
    assert "row 9: it has a label but no path" in project.log


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["1", "1.0"], [], ["1", "1"]),
        (["1.0", "2.0"], [], ["1", "2"]),
        (["7", "NA"], ["007", "NA"], ["007", "NA"]),
        (["[cat]", "salt; pepper"], [], ["[cat]", "salt; pepper"]),
        (["['cat']", "Green_Tea"], ["green tea"], ["cat", "green tea"]),
    ],
)
def test_read_label_table_normalizes_labels(project, labels, classes, expected):
    content = f"path,label\nimg/a.jpg,{labels[0]}\nimg/c.jpg,{labels[1]}"
    assert list(project.read_labels(content, classes=classes).values()) == expected


def test_read_label_rows_keeps_unlabelled_rows_and_unresolved_paths(project):
    table = project.write_file("audit.csv", "path,label,note\ngone.jpg,Tea,ok\nrow 5,?,\nb.jpg,tea|milk,\n")
    rows = read_label_rows(table, project.messages.append, ["tea", "milk"])
    assert [(row.path, row.label) for row in rows] == [("gone.jpg", "tea"), ("row 5", ""), ("b.jpg", "")]
    assert rows[0].cells["note"] == "ok"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None, derandomize=True)
@given(st.text(" =+-@,;\"'éb", min_size=1).map(lambda text: " ".join(text.split()).lstrip("' ")).filter(bool))
def test_write_table_round_trips_and_escapes_formulas(project, label):
    write_table(project.root / "out.csv", ["path", "label"], [["img/a.jpg", label]])
    assert project.read_labels(name="out.csv") == {"img/a.jpg": label}
    with (project.root / "out.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["label"][0] not in "=+-@"


def test_format_table_starts_with_byte_order_mark():
    assert format_table(["thé"], [[1 / 3]]) == '\ufeff"thé"\r\n0.333333\r\n'


def test_format_table_can_keep_all_digits():
    assert format_table(["p"], [[1 / 3]], decimals=None).split()[1] == repr(1 / 3)


def test_format_path_cell_is_relative_to_table(project, monkeypatch):
    monkeypatch.chdir(project.root)
    assert format_path_cell("img/a.jpg", "todo.csv") == "img/a.jpg"
    assert format_path_cell("img/a.jpg", "other/todo.csv") == "../img/a.jpg"


def test_format_path_cell_is_absolute_across_drives(project, monkeypatch):
    def raise_mount_error(path, start):
        raise ValueError("path is on mount 'C:', start on mount 'D:'")

    monkeypatch.chdir(project.root)
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", raise_mount_error)
        cell = format_path_cell("img/a.jpg", "other/todo.csv")
    assert Path(cell) == project.root / "img/a.jpg"
