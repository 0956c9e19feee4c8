import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from kshot_jax import InputError
from kshot_jax.data.directories import load_directory, scan_classes
from kshot_jax.data.regions import get_box
from kshot_jax.data.table_items import read_table_items
from kshot_jax.data.tables.records import TableOptions

# Two boxes in a frame of 400 x 300 pixels: 40,30,200,150 and 240,180,360,270.
EXPECTED = {"a.jpg#xywh=40,30,160,120": "cat", "a.jpg#xywh=240,180,120,90": "dog"}
RECTANGLES = [
    {"x": 10, "y": 10, "width": 40, "height": 40, "rectanglelabels": ["cat"]},
    {"x": 60, "y": 60, "width": 30, "height": 30, "rectanglelabels": ["dog"]},
]
BOXES = [[40, 30, 160, 120], [240, 180, 120, 90]]


def format_csv(titles, first, second):
    return f"path,label,{titles}\na.jpg,cat,{first}\na.jpg,dog,{second}"


def format_coco(width, height, boxes, **fields):
    return json.dumps(
        {
            "images": [{"id": 0, "file_name": "a.jpg", "width": width, "height": height}],
            "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
            "annotations": [{"image_id": 0, "category_id": index, "bbox": box} for index, box in enumerate(boxes)],
        }
        | fields
    )


def format_label_studio(values):
    results = [
        {"from_name": "label", "original_width": 400, "original_height": 300, "value": value} for value in values
    ]
    return json.dumps([{"data": {"image": "a.jpg"}, "annotations": [{"result": results}]}])


def format_cvat(shapes):
    return f'<annotations><image name="a.jpg" width="400" height="300">{shapes}</image></annotations>'


def create_detection(confidence=0.9, category="1", box=(0.1, 0.1, 0.4, 0.4), **fields):
    return {"category": category, "conf": confidence, "bbox": box} | fields


def format_megadetector(detections, other_images=(), **fields):
    images = [{"file": "a.jpg", "detections": detections}, *other_images]
    return json.dumps({"detection_categories": {"1": "animal", "2": "person"}, "images": images} | fields)


TABLES = {
    "corners.csv": format_csv("xmin,ymin,xmax,ymax", "40,30,200,150", "240,180,360,270"),
    "fractions.csv": format_csv("XMin,XMax,YMin,YMax", ".1,.5,.1,.5", ".6,.9,.6,.9"),
    "percent.csv": format_csv("x (%),y (%),w (%),h (%)", "10,10,40,40", "60,60,30,30"),
    "percent-cells.csv": format_csv("x1,y1,x2,y2", "10%,10%,50%,50%", "60%,60%,90%,90%"),
    "sizes.csv": format_csv("x,y,width,height", "40,30,160,120", "240,180,120,90"),
    "origin.csv": format_csv("xmin,ymin,w,h", "40.2,29.9,160,120", "240,180,120,90"),
    "yolo.csv": format_csv("x_centre,y_centre,width,height", ".3,.3,.4,.4", ".75,.75,.3,.3"),
    "makesense.csv": format_csv(
        "bbox_x,bbox_y,bbox_width,bbox_height,width,height", "40,30,160,120,400,300", "240,180,120,90,400,300"
    ),
    "roboflow.csv": format_csv("width,height,xmin,ymin,xmax,ymax", "800,600,80,60,400,300", "400,300,240,180,360,270"),
    "lists.csv": format_csv("xyxy", '"[40, 30, 200, 150]"', "[240 180 360 270]"),
    "decimal-comma.csv": "path;label;x1;y1;x2;y2\na.jpg;cat;0,1;0,1;0,5;0,5\na.jpg;dog;0,600;0,6;0,9;0,9",
    "one-hot.csv": "path,cat,dog,cx,cy,w,h\na.jpg,1,0,120,90,160,120\na.jpg,0,1,300,225,120,90",
    "metadata.csv": format_csv("x,y,w,h", "40,30,160,120", "240,180,120,90").replace("path", "file_name"),
    "metadata.jsonl": json.dumps({"file_name": "a.jpg", "objects": {"bbox": BOXES, "categories": ["cat", "dog"]}}),
    "coco.json": format_coco(400, 300, BOXES),
    "label-studio.json": format_label_studio(RECTANGLES),
    "label-studio-min.json": json.dumps([{"image": "a.jpg", "annotation_id": 1, "label": RECTANGLES}]),
    "label-studio-shapes.json": format_label_studio(
        [
            {"x": 50, "y": 10, "width": 30, "height": 160 / 3, "rotation": 90, "rectanglelabels": ["cat"]},
            {"points": [[60, 70], [90, 60], [70, 90]], "polygonlabels": ["dog"]},
        ]
    ),
    "cvat.xml": format_cvat(
        '<box label="cat" xtl="60" ytl="10" xbr="180" ybr="170" rotation="90"/>'
        '<polygon label="dog" points="240,200;360,180;300,270"/>'
    ),
    "megadetector.json": format_megadetector(
        [
            create_detection(classifications=[["0", 0.9], ["1", 0.1]]),
            create_detection(box=[0.6, 0.6, 0.3, 0.3], classifications=[["1", 0.8]]),
        ],
        classification_categories={"0": "cat", "1": "dog"},
    ),
}


def write_frame(project, name="a.jpg", size=(400, 300), orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", size).save(project.write_file(name, b""), exif=exif)


def read_items(project, content, name="items.csv", **options):
    items = read_table_items(project.write_file(name, content), project.messages.append, TableOptions(**options))
    return [str(item).removeprefix(f"{project.root}/") for item in items]


@pytest.fixture(autouse=True)
def frame(project):
    write_frame(project)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("orientation", [1, 6])
def test_read_label_table_converts_boxes_to_upright_pixels(project, name, orientation):
    write_frame(project, size=(400, 300) if orientation == 1 else (300, 400), orientation=orientation)
    assert project.read_labels(TABLES[name], name) == EXPECTED
    assert read_items(project, TABLES[name], name) == list(EXPECTED)


def test_read_label_table_takes_one_hot_directions_for_classes(project):
    write_frame(project, "b.jpg")
    content = "filename,left,top,right,bottom\na.jpg,1,0,0,0\nb.jpg,0,0,1,0"
    assert project.read_labels(content) == {"a.jpg": "left", "b.jpg": "right"}


def test_read_table_items_needs_no_labels(project):
    content = "file,x1,y1,x2,y2\na.jpg,40,30,200,150\na.jpg,,,,\na.jpg,40,30,200,150"
    assert read_items(project, content) == ["a.jpg#xywh=40,30,160,120", "a.jpg"]


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (format_csv("x,y,w,h", "120,90,160,120", "300,225,120,90"), "or cxcywh", {"box_format": "cxcywh"}),
        (format_csv("x,y,w,h", "10.01,10,40,40", "60,60,30,30"), "pixels or percentages", {"box_units": "percent"}),
    ],
)
def test_read_label_table_needs_option_for_ambiguous_boxes(project, content, message, options):
    with pytest.raises(InputError, match=message):
        project.read_labels(content)
    assert project.read_labels(content, **options) == EXPECTED


def test_read_table_items_needs_format_for_list_that_fits_several_layouts(project):
    content = 'path,bbox\na.jpg,"40,30,200,150"'
    with pytest.raises(InputError, match=r"may be xyxy .* or xywh"):
        read_items(project, content)
    assert read_items(project, content, box_format="xyxy") == ["a.jpg#xywh=40,30,160,120"]


def test_read_label_table_infers_layout_that_alone_fits(project):
    content = format_csv("bbox", '"[40, 30, 30, 120]"', '"[0, 180, 120, 90]"') + '\na.jpg,cat,"[0, 30, 30, 20]"'
    assert next(iter(project.read_labels(content))) == "a.jpg#xywh=40,30,30,120"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_csv("x1,y1,x2,y2", "1,2,3,", "1,2,3,4"), "row 2: a box must be four numbers"),
        (format_csv("x1,y1,x2,y2", "1,2,30,40", '1,2,"1,234",4'), "row 3: the comma in 1,234"),
        (format_csv("x,y,width,height", "50,60,400,300", "90,70,400,300"), "are the image's, not a box's"),
        (format_csv("x1,y1,x2,y2", "1,2,30,40", "1,2,1.240,4"), "row 3: the point in 1.240"),
        (format_csv("xmin,ymin,xmax,bottom", "1,2,3,4", "1,2,3,4"), "ymax is missing"),
        (format_csv("x1,y1,x2,y2", "9,9,3,4", "9,9,3,4"), "negative width.*No row can be used"),
    ],
)
def test_read_label_table_names_cause_of_invalid_boxes(project, content, message):
    with pytest.raises(InputError, match=message):
        project.read_labels(content)


def test_read_label_table_clips_overhang_and_reports_unusable_boxes(project):
    rows = ["cat,-9,250,50,350", "cat,5,5,5,50", "cat,0,0,1,1", "cat,500,0,600,50", "cat,1,1,9,9", "dog,1,1,9,9"]
    content = "\na.jpg,".join(["path,label,xmin,ymin,xmax,ymax", *rows])
    assert project.read_labels(content) == {"a.jpg#xywh=0,250,50,50": "cat"}
    causes = ["under 2 pixels", "under 2 pixels", "outside the image of 400 x 300", "is 'dog', but 'cat' in row 6"]
    assert [cause in message for cause, message in zip(causes, project.messages, strict=True)] == [True] * 4


def test_read_label_table_returns_unreadable_file_whole(project):
    project.create_files("a.jpg")
    assert list(project.read_labels(TABLES["corners.csv"])) == ["a.jpg"]


def test_read_label_table_rejects_boxes_of_other_aspect_ratio(project):
    with pytest.raises(InputError, match="drawn on 640 x 640 pixels, not on the image of 400 x 300"):
        project.read_labels(format_coco(640, 640, BOXES), "coco.json")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_read_table_items_rotates_boxes_of_declared_stored_size(project, orientation):
    write_frame(project, orientation=orientation)
    mask = Image.new("L", (400, 300))
    mask.paste(255, (40, 30, 200, 120))
    mask.getexif()[0x0112] = orientation
    table = project.write_file("coco.json", format_coco(400, 300, [[40, 30, 160, 90]]))
    assert get_box(read_table_items(table, print)[0]) == ImageOps.exif_transpose(mask).getbbox()


def test_read_label_table_ignores_size_in_coco_from_label_studio(project):
    write_frame(project, size=(300, 400), orientation=6)
    content = format_coco(300, 400, BOXES, info={"contributor": "Label Studio"})
    assert project.read_labels(content, "result.json") == EXPECTED


def test_read_label_table_rejects_boxes_that_fit_only_stored_orientation(project):
    write_frame(project, orientation=6)
    with pytest.raises(InputError, match="only without their EXIF rotation"):
        project.read_labels(TABLES["corners.csv"])


@pytest.mark.parametrize("options", [{"box_format": "yolo"}, {"box_units": "mm"}, {"min_confidence": 20}])
def test_read_table_items_rejects_invalid_option(project, options):
    with pytest.raises(InputError, match=f"{next(iter(options))} must be"):
        read_items(project, TABLES["corners.csv"], **options)


def test_scan_classes_reads_boxes_and_load_directory_keeps_frames_whole(project):
    write_frame(project, "b.jpg")
    project.write_file("_annotations.csv", TABLES["corners.csv"].replace("a.jpg,dog", "b.jpg,dog"))
    assert list(map(get_box, scan_classes(project.root).paths)) == [(40, 30, 200, 150), (240, 180, 360, 270)]
    np.testing.assert_array_equal(load_directory(project.root).x, [f"{project.root}/{name}.jpg" for name in "ab"])


@pytest.mark.parametrize(
    ("info", "options", "expected_count"),
    [
        ({}, {}, 3),
        ({"detector": "md_v5a.0.0.pt"}, {}, 3),
        ({"detector": "md_v4.1.0.pb"}, {}, 1),
        ({"format_version": "1.0"}, {}, 1),
        ({"detector": "md_v4.1.0.pb", "detector_metadata": {"typical_detection_threshold": 0.5}}, {}, 2),
        ({"detector_metadata": {"typical_detection_threshold": 0.5}}, {"min_confidence": 0}, 4),
    ],
)
def test_megadetector_applies_confidence_threshold(project, info, options, expected_count):
    confidences = [0.9, 0.5, 0.2, 0.01, -0.9]
    detections = [create_detection(value, box=[index / 9, 0, 0.1, 0.1]) for index, value in enumerate(confidences)]
    assert len(read_items(project, format_megadetector(detections, info=info), "md.json", **options)) == expected_count


def test_megadetector_reports_files_without_items(project):
    others = [
        {"file": "empty.jpg", "detections": [], "failure": None},
        {"file": "unlisted.jpg", "detections": [create_detection(category="7")]},
        {"file": "corrupt.jpg", "failure": "Failure image access"},
        {"file": "null.jpg", "detections": None},
        {"file": "clip.mp4", "frame_rate": 20, "detections": [create_detection(frame_number=0)]},
    ]
    assert len(read_items(project, format_megadetector([create_detection()], others), "md.json")) == 1
    assert "corrupt.jpg (Failure image access), null.jpg (no result)" in project.log
    assert "detection_categories, left out: 7" in project.log
    assert "videos, left out: clip.mp4" in project.log
    assert "1 detection with confidence >= 0.2 (1 animal). Frames without one, left out: 2" in project.log


@pytest.mark.parametrize("path", ["site\\b.jpg", "D:\\traps\\site\\b.jpg", "/mnt/traps/site/b.jpg"])
def test_megadetector_resolves_paths_of_other_computers(project, path):
    write_frame(project, "site/b.jpg")
    content = format_megadetector([], [{"file": path, "detections": [create_detection()]}])
    assert read_items(project, content, "md.json") == ["site/b.jpg#xywh=40,30,160,120"]


@pytest.mark.parametrize(
    ("label_column", "expected"), [(None, ["fox", "person"]), ("category", ["animal", "animal", "animal", "person"])]
)
def test_megadetector_labels_by_confident_classification_or_category(project, label_column, expected):
    fields = [{"classifications": [["0", 0.6]]}, {"classifications": [["0", 0.4]]}, {}, {"category": "2"}]
    content = format_megadetector(
        [create_detection(box=[index / 9, 0, 0.1, 0.1], **values) for index, values in enumerate(fields)],
        classification_categories={"0": "fox"},
        info={"classifier_metadata": {"typical_classification_threshold": 0.5}},
    )
    assert list(project.read_labels(content, "md.json", label_column=label_column).values()) == expected
    assert "no person has checked" in project.log


@pytest.mark.parametrize(
    ("detection", "message"),
    [
        ({"category": "1", "conf": 0.9}, "malformed field .'bbox'"),
        (create_detection("high"), "malformed field"),
        (create_detection(box=[0.1, 0.1]), "image 1, detection 1: a box must be four numbers"),
        (create_detection(box=[40, 30, 160, 120]), "outside the image"),
        (create_detection(0.1), "--min-confidence"),
    ],
)
def test_megadetector_names_cause_of_rejection(project, detection, message):
    with pytest.raises(InputError, match=message):
        read_items(project, format_megadetector([detection]), "md.json")
