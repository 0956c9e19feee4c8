"""`kshot check` and `check_model`."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.io.formats.models import Example, PhotoModel
from kshot_jax.photos import label_noise

CNN = "--backbone=cifar100-cnn"


def make_model(true_classes, labels, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(max(true_classes) + 1, 32))[true_classes] + 0.8 * rng.normal(size=(len(true_classes), 32))
    examples = tuple(Example(f"c{label}", str(row), str(row)) for row, label in enumerate(labels))
    return PhotoModel({"name": "none"}, examples, x[:, None].astype(np.float32))


@pytest.mark.parametrize("support_size", [2000, 30])
def test_check_model_lists_wrong_labels_with_true_classes(support_size, monkeypatch):
    monkeypatch.setattr(label_noise, "_MAX_SUPPORT_SIZE", support_size)
    true_classes = np.repeat(np.arange(6), 8)
    assert ks.check_model(make_model(true_classes, true_classes)) == ([], [])
    labels = true_classes.copy()
    labels[[0, 20, 47]] = 3
    model = make_model(true_classes, labels)
    suspects, twins = ks.check_model(model)
    assert {suspect.example.name: suspect.likelier for suspect in suspects} == {"0": "c0", "20": "c2", "47": "c5"}
    assert twins == []
    assert len(ks.check_model(model, 10).suspects) == 10


def test_check_model_finds_two_identical_errors():
    true_classes = np.repeat(np.arange(6), 6)
    labels = true_classes.copy()
    labels[[0, 1]] = 3
    results = [ks.check_model(make_model(true_classes, labels, seed), 2).suspects for seed in range(5)]
    assert [{suspect.example.name for suspect in suspects} for suspects in results] == [{"0", "1"}] * 5
    assert np.median([suspects[1].doubt for suspects in results]) > 0.9


def test_check_model_skips_only_photo_of_class():
    true_classes = [*np.repeat(np.arange(3), 5), 3]
    assert ks.check_model(make_model(true_classes, true_classes)) == ([], [])


def test_check_model_reports_duplicate_class_as_pair():
    true_classes = np.repeat(np.arange(4), 12)
    labels = true_classes.copy()
    labels[:6] = 9
    assert ks.check_model(make_model(true_classes, labels)) == ([], [("c0", "c9")])


@pytest.mark.parametrize("count", [0, 2.5, True])
def test_check_model_rejects_invalid_count(count):
    with pytest.raises(ks.InputError, match="count must be an integer >= 1"):
        ks.check_model(make_model([0, 1], [0, 1]), count)


def test_fit_warns_of_wrong_label_and_check_lists_it(kshot, write_photos):
    write_photos(Path("photos"), ["tea", "milk", "juice"], 6)
    assert "kshot check" not in kshot("fit", "photos", "-o", "clean.kshot", CNN)
    assert "None of the 18 labels" in kshot("check", "clean.kshot")
    shutil.move("photos/tea/0-0.png", "photos/milk/wrong.png")
    assert "milk/wrong.png is labelled 'milk' but looks like 'tea'" in kshot("fit", "photos", "-o", "noisy.kshot", CNN)
    assert kshot("check", "noisy.kshot").splitlines()[2].split()[:3] == ["milk/wrong.png", "milk", "tea"]


def fill_in_labels(table):
    """Label each row by its directory, and return the paths."""
    paths = [row["path"] for row in csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())]
    table.write_text("Path;Label\n" + "".join(f"{path};{Path(path).parent.name}\n" for path in paths))
    return set(paths)


def test_suggest_fit_and_add_label_collection_through_tables(kshot, write_photos):
    write_photos(Path("collection"), ["tea", "milk", "juice"], 3)
    kshot("suggest", "collection", "-n", 3, "-o", "tables/1.csv", CNN)
    first_paths = fill_in_labels(Path("tables/1.csv"))
    assert "--force" in kshot("suggest", "collection", "-o", "tables/1.csv", status=2)
    assert "3 classes, 3 photos" in kshot("fit", "tables/1.csv", "-o", "model.kshot", CNN)
    kshot("suggest", "collection", "--model", "model.kshot", "-o", "tables/2.csv")
    assert first_paths.isdisjoint(fill_in_labels(Path("tables/2.csv")))
    assert "3 classes, 9 photos" in kshot("add", "model.kshot", "tables/2.csv")
    assert "nothing to suggest" in kshot("suggest", "collection", "--model", "model.kshot")
