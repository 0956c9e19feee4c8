import csv
import io
import json

import pytest

from kshot_jax import InputError

LABELS = {"img/a.jpg": "cat", "img/b.jpg": "dog"}
RECTANGLE = {"x": 10, "y": 20, "width": 30, "height": 40, "rotation": 0}
# A result's value in the JSON export, and the same in JSON-MIN, for each type of control.
CONTROLS = {
    "choices": lambda label: ({"choices": [label]}, label),
    "taxonomy": lambda label: ({"taxonomy": [["animal", label]]}, [{"taxonomy": [["animal", label]]}]),
    "boxes": lambda label: (RECTANGLE | {"rectanglelabels": [label]}, [RECTANGLE | {"rectanglelabels": [label]}] * 2),
}


@pytest.fixture(autouse=True)
def image_files(project):
    project.create_files(*LABELS, "img/c.jpg")


def make_annotation(**values):
    return {"result": [{"from_name": name, "to_name": "image", "value": value} for name, value in values.items()]}


def make_task(name, *annotations, **fields):
    return {
        "data": {"image": f"/data/upload/1/0a1b2c3d-{name}", "label": "imported"},
        "annotations": annotations,
    } | fields


def make_flat_row(name, annotation_id=1, **columns):
    bookkeeping = {"id": 1, "annotator": "1", "annotation_id": annotation_id, "created_at": "2026", "lead_time": 2.0}
    return {"image": f"/data/upload/1/0a1b2c3d-{name}"} | columns | bookkeeping


def format_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, sorted({key for row in rows for key in row}), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for row in rows:
        writer.writerow({key: json.dumps(v) if isinstance(v, list | dict) else v for key, v in row.items()})
    return text.getvalue()


@pytest.fixture(params=["json", "csv"])
def read_flat_export(request, project):
    serialize = json.dumps if request.param == "json" else format_csv
    return lambda rows, **options: project.read_labels(serialize(rows), f"export.{request.param}", **options)


@pytest.mark.parametrize("control", CONTROLS)
def test_parse_tasks_reads_control(project, control):
    tasks = [make_task(path[4:], make_annotation(pet=CONTROLS[control](label)[0])) for path, label in LABELS.items()]
    assert project.read_labels(json.dumps(tasks), "export.json") == LABELS


@pytest.mark.parametrize("control", CONTROLS)
def test_parse_table_reads_control(read_flat_export, control):
    rows = [make_flat_row(path[4:], pet=CONTROLS[control](label)[1]) for path, label in LABELS.items()]
    assert read_flat_export(rows) == LABELS


def test_parse_tasks_takes_only_submitted_annotations(project):
    cat, dog = (make_annotation(pet={"choices": [label]}, note={"text": ["hm"]}) for label in ("cat", "dog"))
    tasks = [
        make_task("a.jpg", cat, dog | {"was_cancelled": True}),
        make_task("b.jpg", cat, dog | {"ground_truth": True}),
        make_task("c.jpg", predictions=[cat], drafts=[dog]),
    ]
    assert project.read_labels(json.dumps(tasks), "export.json") == LABELS


def test_parse_tasks_requires_choice_between_controls(project):
    blurry = {"choices": ["blurry"]}
    tasks = [
        make_task("a.jpg", make_annotation(species={"choices": ["cat"]}, quality=blurry)),
        make_task("b.jpg", make_annotation(species={"choices": ["dog"]})),
        make_task("c.jpg", make_annotation(quality=blurry)),
    ]
    with pytest.raises(InputError, match="'species', 'quality'; choose one with --label-column"):
        project.read_labels(json.dumps(tasks), "export.json")
    assert project.read_labels(name="export.json", label_column="species") == LABELS


def test_parse_tasks_qualifies_repeated_taxonomy_leaf(project):
    branches = {"a.jpg": ["cat", "other"], "b.jpg": ["dog", "other"], "c.jpg": ["dog", "pug"]}
    tasks = [make_task(name, make_annotation(pet={"taxonomy": [branch]})) for name, branch in branches.items()]
    assert list(project.read_labels(json.dumps(tasks), "export.json").values()) == ["cat/other", "dog/other", "pug"]


@pytest.mark.parametrize(
    "rows",
    [
        [make_flat_row("a.jpg", label="dog", choice="cat"), make_flat_row("c.jpg", label="dog")],
        [make_flat_row("a.jpg", _data_label="dog", label="cat")],
        [make_flat_row("a.jpg", label="dog", pet="cat"), make_flat_row("c.jpg", None, label="dog")],
        [make_flat_row("a.jpg", label="dog", pet=[{"taxonomy": [["cat"]]}])],
    ],
)
def test_parse_table_ignores_imported_label(read_flat_export, rows):
    assert read_flat_export(rows) == {"img/a.jpg": "cat"}


@pytest.mark.parametrize("other", ["label", "quality"])
def test_parse_table_requires_choice_between_columns(read_flat_export, other):
    rows = [make_flat_row("a.jpg", pet="cat", **{other: "dog"})]
    with pytest.raises(InputError, match="--label-column"):
        read_flat_export(rows)
    assert read_flat_export(rows, label_column="pet") == {"img/a.jpg": "cat"}


def test_parse_table_rejects_export_without_annotations(read_flat_export):
    with pytest.raises(InputError, match="no task has an annotation"):
        read_flat_export([make_flat_row("a.jpg", None, label="dog")])


def test_parse_table_skips_row_with_several_choices(project, read_flat_export):
    rows = [make_flat_row("a.jpg", choice="cat"), make_flat_row("b.jpg", choice={"choices": ["cat", "dog"]})]
    assert read_flat_export(rows) == {"img/a.jpg": "cat"}
    assert "has several labels, 'cat' and 'dog'" in project.log


@pytest.mark.parametrize("document", [3, [3], [{"data": 1, "annotations": []}], [make_task("a.jpg", 3)]])
def test_parse_tasks_rejects_other_json(project, document):
    with pytest.raises(InputError, match="the JSON must be"):
        project.read_labels(json.dumps(document), "export.json")
