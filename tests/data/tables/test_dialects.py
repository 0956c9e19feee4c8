import json

import pytest

from kshot_jax import InputError
from kshot_jax.data.tables.reader import read_records

LABELS = {"img/a.jpg": "cat", "img/b.jpg": "dog"}
CVAT_XML = """<?xml version="1.0" encoding="utf-8"?>
<annotations><version>1.1</version><meta><task><labels><label><name>cat</name></label></labels></task></meta>
<image id="0" name="a.jpg"><tag label="cat" source="manual"/><box label="ear" xtl="0" ytl="0" xbr="1" ybr="1"/></image>
<image id="1" name="b.jpg"><box label="dog" xtl="1" ytl="2" xbr="4" ybr="6"/></image>
<image id="2" name="c.jpg"/></annotations>"""
COCO_JSON = json.dumps(
    {
        "images": [{"id": index, "file_name": f"{name}.jpg"} for index, name in enumerate("abc")],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [{"image_id": 0, "category_id": 1}, {"image_id": 1, "category_id": 2, "bbox": [1, 2, 3, 4]}],
    }
)
OBJECTS_JSONL = """{"file_name": "img/a.jpg", "objects": {"bbox": [], "categories": ["cat"]}}
{"file_name": "img/b.jpg", "objects": {"bbox": [[1, 2, 3, 4]], "categories": ["dog"]}}"""
BOX_TABLES = [
    ("a.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,9,9,cat,,,,\nb.jpg,9,9,dog,1,2,4,6"),
    ("a.csv", "filename,species,x,y,w,h\na.jpg,cat,,,,\nb.jpg,dog,1,2,3,4\nb.jpg,dog,0,0,1,1"),
    ("annotations.xml", CVAT_XML),
    ("instances.json", COCO_JSON),
    ("metadata.jsonl", OBJECTS_JSONL),
]


@pytest.fixture(autouse=True)
def image_files(project):
    project.create_files(*LABELS, "img/c.jpg")


@pytest.mark.parametrize(
    "content",
    [
        "file_name,breed\nimg/a.jpg,cat\nimg/b.jpg,dog",
        ",id,file_name,breed,weight,notes\n0,7,img/a.jpg,cat,3.5,hm\n1,8,img/b.jpg,dog,9.25,",
        "path,label,class\nimg/a.jpg,,cat\nimg/b.jpg,,dog",
        "path,label,guess,quality\nimg/a.jpg,cat,dog,sharp\nimg/b.jpg,dog,cat,blurry",
        "path,filename,label\nimg,a.jpg,cat\nimg/,b.jpg,dog",
        "image,file,label\n1,img/a.jpg,cat\n2,img/b.jpg,dog",
        "id,breed\na,cat\nb,dog",
        "image_id,cat,dog\na,1.0,0.0\nb,0.0,1.0",
        "filename, cat, dog, Unlabeled\na.jpg, 1, 0, 0\nb.jpg, 0, 1, 0\nc.jpg, 0, 0, 1",
        "filename,cat,dog\na.jpg,1,0\nb.jpg,0,1\nc.jpg,1,1",
        "filename,cat,dog\na.jpg,1.00E+00,NaN\nb.jpg,,1\nTotal,12,30",
        "RootFolder,File,RelativePath,DateTime,DeleteFlag,Species,Sex\nr,a.jpg,img,2026,false,cat,f\nr,b.jpg,img,,,dog,m",
        "File,RelativePath,DeleteFlag,Animal,Count\na.jpg,img,false,cat,1\nb.jpg,img,false,dog,2",
    ],
)
def test_read_label_table_finds_columns(project, content):
    assert project.read_labels(content) == LABELS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,breed,color\nimg/a.jpg,cat,red", "'breed', 'color'; choose one with --label-column"),
        ("file,label,corrected label\nimg/a.jpg,cat,fox", "'label', 'corrected label'"),
        ("file,label,Anna\nimg/a.jpg,cat,dog\nimg/b.jpg,dog,", "'label', 'Anna'"),
        ("before,after,label\nimg/a.jpg,img/b.jpg,cat", "'before', 'after' all hold paths"),
        ("file_name,text\nimg/a.jpg,a cat on a mat", "no column holds labels; found 'file_name', 'text'"),
        ("id,cat,dog\na,0.5,0.5", "no column holds labels"),
    ],
)
def test_read_label_table_lists_columns_if_ambiguous(project, content, message):
    with pytest.raises(InputError, match=message):
        project.read_labels(content)


def test_read_label_table_uses_requested_columns(project):
    content = "path,crop,label,my class\nimg/c.jpg,img/a.jpg,x,cat\nimg/c.jpg,img/b.jpg,y,dog"
    assert project.read_labels(content, path_column="crop", label_column="My Class") == LABELS


@pytest.mark.parametrize("option", ["path_column", "label_column"])
def test_read_label_table_rejects_unknown_column(project, option):
    with pytest.raises(InputError, match="must name one of the columns 'path', 'label', got 'x'"):
        project.read_labels("path,label\nimg/a.jpg,cat", **{option: "x"})


def test_read_label_table_accepts_one_hot_class_with_metadata_title(project):
    labels = project.read_labels("filename,fig,date,plum\na.jpg,1,0,0\nb.jpg,0,1,0\nc.jpg,0,0,1")
    assert list(labels.values()) == ["fig", "date", "plum"]


def test_read_label_table_joins_timelapse_paths(project):
    project.create_files("A/May/1.JPG", "B/1.JPG", "1.JPG")
    labels = project.read_labels("File,RelativePath,Species\n1.JPG,A\\May,fox\n1.JPG,B,deer\n1.JPG,C,owl")
    assert labels == {"A/May/1.JPG": "fox", "B/1.JPG": "deer"}


@pytest.mark.parametrize(("name", "content"), BOX_TABLES)
def test_read_label_table_ignores_boxes_on_request(project, name, content):
    assert project.read_labels(content, name, box_format="none") == LABELS
    assert read_records(project.root / name, print)[1].get_pixel_box() == (1, 2, 4, 6)


@pytest.mark.parametrize(
    "content",
    [
        "path,label,predicted,confirmed\nimg/a.jpg,cat,dog,\nimg/b.jpg,dog,dog,x\nimg/c.jpg,Dog ,dog,FALSE",
        "path,label,familiarity,candidates\nimg/a.jpg,cat,1,dog | cat\nimg/b.jpg,dog,1,cat\nimg/c.jpg,dog,1,dog | cat",
        "path,label,predicted,probability,unknown\nimg/a.jpg,cat,dog,1,\nimg/b.jpg,dog,cat,1,\nimg/c.jpg,cat,cat,1,",
        # In the last row, `predicted` was edited instead of `label`.
        "path,label,candidates,predicted,confirmed\nimg/a.jpg,cat,cat,cat,x\nimg/b.jpg,dog,cat,cat,\nimg/c.jpg,cat,cat,dog,",
    ],
)
def test_read_label_table_takes_only_edited_predictions(project, content):
    assert project.read_labels(content) == LABELS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label,predicted,confirmed\nimg/a.jpg,tea,tea,\n", "only the model's own predictions"),
        ("path,label,predicted,confirmed\nimg/a.jpg,tea,tea,maybe\n", "row 2: 'confirmed' must be .* 'maybe'"),
        ("path,unknown,predicted,confirmed\nimg/a.jpg,false,tea,x\n", "the column 'label' is missing"),
        ("path,label,familiarity\nimg/a.jpg,tea,0.5\n", "cannot be told from predictions"),
        ("path,label,predicted,confirmed,corrected label\nimg/a.jpg,tea,tea,x,milk\n", "--label-column"),
    ],
)
def test_read_label_table_rejects_unreviewed_predictions(project, content, message):
    with pytest.raises(InputError, match=message):
        project.read_labels(content)
