"""`kshot evaluate` and `evaluate_photos`."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

import kshot_jax as ks
from kshot_jax.photos.evaluation import compute_accuracy_interval

CNN = "--backbone=cifar100-cnn"


def test_evaluate_excludes_training_photos(kshot, model_path):
    assert "nothing to measure" in kshot("evaluate", model_path, "photos", status=2)
    shutil.copytree("photos", "new", dirs_exist_ok=True)
    shutil.move("new/crème/0-0.png", "new/=1+1/training photo under another label.png")
    assert "on 6 photos" in kshot("evaluate", model_path, "new")


def test_evaluate_counts_copies_once(kshot, model_path):
    for path in sorted(Path("photos").rglob("*.png")):
        Path("new", path.parent.name, path.name).write_bytes(path.read_bytes() + b"\0")
    model = ks.load_model(model_path)
    unsketched_examples = tuple(example._replace(sketch="") for example in model.examples)
    assert ks.evaluate_photos(dataclasses.replace(model, examples=unsketched_examples), "new")["photos"] == 6
    for path in sorted(Path("new").rglob("*.png")):
        for quality in (80, 95):
            Image.open(path).save(path.with_suffix(f".{quality}.jpg"), quality=quality)
    output = kshot("evaluate", model_path, "new")
    assert "on 6 photos" in output
    assert "left out: 27 photos" in output
    assert "again: 12 photos" in output
    shutil.copy("new/crème/1-0.png", "new/=1+1/conflicting.png")
    assert "on 5 photos" in kshot("evaluate", model_path, "new")


def test_evaluate_keeps_frames_of_fixed_camera(kshot):
    rng = np.random.default_rng(0)
    background = np.asarray(Image.fromarray(rng.integers(60, 200, (6, 8, 3), np.uint8)).resize((320, 240)))
    for index in range(8):
        for label, color in {"scratch": 255, "stain": 0}.items():
            frame = background.copy()
            frame[25 * index + 10 : 25 * index + 18, 30 * index + 20 : 30 * index + 30] = color
            path = Path("train" if index < 2 else "test", label, f"{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(frame).save(path)
    # Identical pixels in a different file are not a copy if the label differs.
    Path("test/stain/relabelled.png").write_bytes(Path("train/scratch/0.png").read_bytes() + b"\0")
    kshot("fit", "train", "-o", "model.kshot", CNN)
    assert "on 13 photos" in kshot("evaluate", "model.kshot", "test")


def test_evaluate_matches_class_names_and_reports_mistakes(kshot, model_path, write_photos):
    shutil.move("new/crème/1-0.png", "new/=1+1/misfiled.png")
    Path("new/crème").rename("new/Crème")
    write_photos(Path("new"), ["jam"], 1)
    output = kshot("evaluate", model_path, "new", "-o", "out.json")
    for expected in ("83.3% on 6 photos", "'Crème' as 'crème'", "accuracy: jam", "misfiled.png"):
        assert expected in output
    result = json.loads(Path("out.json").read_text())
    assert result["confusions"] == [{"label": "=1+1", "predicted": "crème", "photos": 1}]
    assert [mistake["path"] for mistake in result["mistakes"]] == ["new/=1+1/misfiled.png"]
    records = [record for record in ks.predict_photos(ks.load_model(model_path), "new") if "jam" not in record["path"]]
    for row in result["by_confidence"]:
        paths = [record["path"] for record in records if record["probability"] >= row["confidence"]]
        assert row["kept"] == len(paths) / 6
        assert row["accuracy"] == np.mean(["misfiled" not in path for path in paths])
    kshot("evaluate", model_path, "new", "-o", "out.html")
    assert Path("out.html").read_text(encoding="utf-8").count("data:image/jpeg") == 1


def write_camera_table(path, cameras, seed, write_photos):
    rows = ["path,label"]
    for index, camera in enumerate(cameras):
        for source in sorted(write_photos(Path("source"), ["cat", "dog"], 1, seed + index).rglob("*.png")):
            Path(camera).mkdir(exist_ok=True)
            rows.append(f"{source.rename(f'{camera}/{source.parent.name}{source.name}')},{source.parent.name}")
    Path(path).write_text("\n".join(rows))


def test_evaluate_groups_by_directory_and_warns_of_shared_groups(kshot, write_photos):
    write_camera_table("train.csv", ["north", "south"], 0, write_photos)
    write_camera_table("test.csv", ["south", "east", "west"], 2, write_photos)
    kshot("fit", "train.csv", "-o", "model.kshot", CNN)
    assert "share 1 group" in kshot("evaluate", "model.kshot", "test.csv")
    output = kshot("evaluate", "model.kshot", "test.csv", "--group-by", "directory", "-o", "out.json")
    assert "share 1 group" in output
    assert "on the 4 photos of groups without training photos" in output
    result = json.loads(Path("out.json").read_text())
    assert {Path(name).name: group["photos"] for name, group in result["groups"].items()} == dict.fromkeys(
        ["east", "south", "west"], 2
    )
    assert [Path(name).name for name in result["shared_groups"]] == ["south"]


def test_evaluate_photos_shares_class_directory_only_if_it_holds_training_photo(model_path):
    model = ks.load_model(model_path)
    assert ks.evaluate_photos(model, "new", group_by="directory")["shared_groups"] == []
    shutil.copy("photos/crème/0-0.png", "new/crème")
    assert ks.evaluate_photos(model, "new", group_by="directory")["shared_groups"] == ["new/crème"]


@pytest.mark.parametrize("correct_count", [0, 7, 20])
def test_compute_accuracy_interval_equals_scipy(correct_count):
    expected = binomtest(correct_count, 20).proportion_ci(method="wilson")
    assert compute_accuracy_interval(np.arange(20) < correct_count) == pytest.approx(list(expected), abs=1e-12)


def test_compute_accuracy_interval_covers_under_correlated_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(10), 40)
    samples = [rng.random(len(groups)) < rng.beta(4, 1, 10)[groups] for _ in range(300)]
    grouped = np.array([compute_accuracy_interval(is_correct, groups) for is_correct in samples])
    ungrouped = np.array([compute_accuracy_interval(is_correct) for is_correct in samples])
    assert np.mean((grouped[:, 0] <= 0.8) & (grouped[:, 1] >= 0.8)) > 0.9
    assert np.mean((ungrouped[:, 0] <= 0.8) & (ungrouped[:, 1] >= 0.8)) < 0.7
