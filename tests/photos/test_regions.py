"""Models of boxes and of a fixed crop, through the commands and the Python API."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kshot_jax as ks
from kshot_jax.data.label_tables import write_table as write_csv
from kshot_jax.data.regions import Region
from kshot_jax.data.sources import compute_content_hash
from kshot_jax.io.archive import load_header
from kshot_jax.io.formats.models import Example, PhotoModel
from kshot_jax.photos.evaluation import compute_accuracy_interval
from kshot_jax.photos.thumbnails import encode_thumbnail

CLASSES = ["fox", "hare"]
BOXES = [(10, 20, 58, 60), (200, 150, 248, 190), (100, 100, 148, 140)]
CROP = "10,20,58,60"
BACKBONE = "--backbone=cifar100-cnn"


def write_table(path, rows):
    lines = [f"{name},{label},{','.join(map(str, box))}" for name, label, box in rows]
    Path(path).write_text("\n".join(["path,label,xmin,ymin,xmax,ymax", *lines]))


def list_rows(indices):
    """Frame i has class i % 2 in its first and third box, and the other class in its second."""
    return [(f"{i}.png", CLASSES[(i + slot) % 2], box) for i in indices for slot, box in enumerate(BOXES)]


@pytest.fixture(scope="module")
def frame_directory(tmp_path_factory, write_photos):
    objects = write_photos(tmp_path_factory.mktemp("objects"), CLASSES, 24)
    directory = tmp_path_factory.mktemp("frames")
    for index in range(8):
        background = np.random.default_rng(index).integers(0, 256, (6, 8, 3), np.uint8)
        frame = Image.fromarray(background).resize((320, 240))
        for slot, (_, label, box) in enumerate(list_rows([index])):
            frame.paste(Image.open(objects / label / f"0-{3 * index + slot}.png"), box)
        frame.save(directory / f"{index}.png")
    write_table(directory / "train.csv", list_rows(range(4)))
    ks.save_model(ks.fit_photos(directory / "train.csv", backbone="cifar100-cnn"), directory / "boxes.kshot")
    return directory


@pytest.fixture(autouse=True)
def working_directory(kshot, frame_directory, tmp_path):
    shutil.copytree(frame_directory, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def crop_model(kshot):
    Path("frames.csv").write_text("path,label\n" + "\n".join(f"{i}.png,{CLASSES[i % 2]}" for i in range(4)))
    kshot("fit", "frames.csv", "--crop", CROP, "-o", "crop.kshot", BACKBONE)
    return ks.load_model("crop.kshot")


def test_fit_learns_each_box_and_writes_version_3(kshot):
    assert "12 regions of 4 photos (6 per class)" in kshot("info", "boxes.kshot")
    assert "0.png#xywh=10,20,48,40" in kshot("info", "boxes.kshot", "--photos")
    assert load_header("boxes.kshot")["version"] == 3
    rows = list_rows([6, 7])
    predictions = ks.predict_photos(ks.load_model("boxes.kshot"), [Region(name, box) for name, _, box in rows])
    assert [record["label"] for record in predictions] == [label for _, label, _ in rows]


def test_fit_with_box_format_none_labels_whole_photos(kshot):
    write_table("one.csv", [row for row in list_rows(range(4)) if row[2] == BOXES[0]])
    assert "4 photos (2 per class)" in kshot("fit", "one.csv", "--box-format=none", "-o", "whole.kshot", BACKBONE)
    assert load_header("whole.kshot")["version"] == 2


def test_add_edits_single_regions(kshot):
    detections = [{"category": "1", "conf": 0.9, "bbox": [0.5, 0.5, 0.25, 0.25]}]
    Path("md.json").write_text(json.dumps({"images": [{"file": "5.png", "detections": detections}]}))
    kshot("add", "boxes.kshot", "md.json", "--label", "owl", "--move", "0.png#xywh=10,20,48,40", "owl")
    owls = [example.box for example in ks.load_model("boxes.kshot").examples if example.label == "owl"]
    assert sorted(owls) == [BOXES[0], (160, 120, 240, 180)]
    assert "3 regions of 0.png; name one of" in kshot("add", "boxes.kshot", "--drop", "0.png", status=2)
    assert "12 regions of 4 photos" in kshot("add", "boxes.kshot", "--drop", "5.png")


def test_predictions_of_boxes_are_corrected_and_added(kshot):
    detections = [{"category": "1", "conf": conf, "bbox": [0.1, conf / 2, 0.2, 0.2]} for conf in (0.9, 0.5, 0.3)]
    Path("md.json").write_text(json.dumps({"images": [{"file": "5.png", "detections": detections}]}))
    kshot("predict", "boxes.kshot", "md.json", "--min-confidence=0.4", "-o", "out.csv")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2
    write_csv("out.csv", list(rows[0]), [list((rows[0] | {"label": "owl"}).values()), list(rows[1].values())])
    output = kshot("add", "boxes.kshot", "out.csv", "--unlabelled", "md.json", "--min-confidence=0.4")
    assert "13 regions of 5 photos (1 to 6 per class), 2 unlabelled" in output
    owl = next(example for example in ks.load_model("boxes.kshot").examples if example.label == "owl")
    assert owl.sha256 == compute_content_hash(Region("5.png", (32, 108, 96, 156)))


def test_evaluate_counts_each_box_and_excludes_training_frames():
    Image.open("1.png").resize((640, 480)).save("copy.jpg", quality=95)
    Image.open("6.png").save("repeat.jpg", quality=95)
    new_box = (60, 180, 108, 220)
    leaks = [("0.png", "fox", new_box), ("copy.jpg", "fox", new_box), ("copy.jpg", "owl", BOXES[0])]
    write_table("test.csv", [*list_rows([5, 6, 7]), *leaks, ("repeat.jpg", "fox", BOXES[0])])
    messages = []
    result = ks.evaluate_photos(ks.load_model("boxes.kshot"), "test.csv", notify=messages.append)
    assert (result["photos"], result["untaught_photos"], result["accuracy"]) == (9, 0, 1)
    assert "Boxes in the frames of the model's examples, or in copies of those, left out: 3" in "".join(messages)
    assert result["accuracy_interval"] == compute_accuracy_interval(np.ones(9), np.arange(9) // 3)


def test_evaluate_warns_of_whole_photos_for_model_of_boxes():
    messages = []
    ks.evaluate_photos(ks.load_model("boxes.kshot"), {"7.png": "fox"}, notify=messages.append)
    assert "learned from boxes" in messages[0]


@pytest.mark.parametrize("shares_frame", [True, False])
def test_check_model_holds_out_whole_frame(shares_frame):
    """Six examples of one class have the other's label, and a shared offset by which they confirm each other."""
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 1], [20, 20, 6])
    features = rng.normal(size=(46, 1, 32)) + 5 * np.eye(32)[np.repeat([0, 1, 0], [20, 20, 6]), None] + 2
    features[40:, 0, 2] += 8
    frames = np.minimum(np.arange(46), 40 if shares_frame else 46)
    examples = tuple(Example(CLASSES[labels[row]], f"{row:032}{frames[row]:032}", str(row)) for row in range(46))
    suspects = ks.check_model(PhotoModel({}, examples, features.astype(np.float32)), 46).suspects
    doubt = np.mean([suspect.doubt for suspect in suspects if int(suspect.example.name) >= 40])
    assert doubt > 0.5 if shares_frame else doubt < 0.1


def test_encode_thumbnail_shows_box_or_crop(crop_model):
    assert Image.open(io.BytesIO(encode_thumbnail(Path("0.png"), 100, crop=crop_model.crop))).size == (48, 40)
    region = Region("0.png", (0, 0, 30, 20))
    assert Image.open(io.BytesIO(encode_thumbnail(region, 100, crop=crop_model.crop))).size == (30, 20)


def test_crop_is_stored_and_applied_by_later_commands(kshot, crop_model):
    assert "crop 10,20,58,60 (pixels of 320 x 240)" in kshot("info", "crop.kshot")
    assert load_header("crop.kshot")["version"] == 3
    kshot("add", "crop.kshot", "4.png", "--label", "fox")
    model = ks.load_model("crop.kshot")
    row = next(row for row, example in enumerate(model.examples) if example.name == "4.png")
    np.testing.assert_allclose(
        model.features[row, 0], ks.embed(Region("4.png", BOXES[0]), "cifar100-cnn")[0], atol=1e-4
    )
    assert "its crop" in kshot("fit", "frames.csv", "-o", "crop.kshot", BACKBONE, status=2)


def test_crop_scales_to_other_resolution_and_rejects_other_aspect_ratio(crop_model):
    Image.open("7.png").resize((1280, 960)).save("large.jpg")
    Image.open("7.png").resize((320, 320)).save("square.png")
    predictions = ks.predict_photos(crop_model, ["6.png", "7.png", "large.jpg", "square.png"])
    assert [record["label"] for record in predictions] == ["fox", "hare", "hare"]
    assert "320 x 320 pixels, does not fit the crop" in predictions.unreadable[Path("square.png")]


@pytest.mark.parametrize(
    ("size", "crop", "message"), [((320, 240), "0,0,400,9", "inside the photos"), ((640, 480), CROP, "of one size")]
)
def test_fit_photos_rejects_crop_that_does_not_suit_photos(size, crop, message):
    with pytest.raises(ks.InputError, match=message):
        ks.fit_photos([("0.png", "fox"), (Image.new("RGB", size), "hare")], crop=crop, backbone="cifar100-cnn")


def test_export_applies_crop(kshot, crop_model):
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    kshot("export", "crop.kshot", "-o", "crop.onnx")
    session = onnxruntime.InferenceSession("crop.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["crop"])["right"] == 58
    images = [np.asarray(Image.open("6.png")), np.asarray(Image.open("7.png").resize((500, 375)))]
    for image, record in zip(images, ks.predict_photos(crop_model, images), strict=True):
        probabilities, familiarity, _ = session.run(None, {"image": image})
        np.testing.assert_allclose(probabilities, list(record["probabilities"].values()), atol=0.01)
        assert familiarity == pytest.approx(record["familiarity"], abs=0.02)
