"""A command replaces a file only if nothing that a person put in it would be lost."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.io.formats.models import AcceptanceThreshold
from kshot_jax.photos import fitting, model_store
from kshot_jax.photos.model import Edit, apply_edits

CNN = "--backbone=cifar100-cnn"


def assert_refused(kshot, path, *command):
    """Check that `command` refuses to replace `path`, and return its message."""
    content = Path(path).read_bytes()
    output = kshot(*command, "-o", path, status=2)
    assert "--force" in output
    assert Path(path).read_bytes() == content
    return output


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (["new"], "6 labelled photos"),
        (["--move", "crème/0-0.png", "=1+1"], "the labels of 1 photo: crème/0-0.png ('=1+1', not 'crème')"),
        (["--rename", "crème", "Crème"], "the labels of 3 photos"),
        (["--rename", "crème", "=1+1"], "the labels of 3 photos"),
        (["--drop", "crème/0-0.png"], "the removal of 1 photo"),
        (["--remove", "crème"], "the removal of 3 photos"),
        (["--unlabelled", "new"], "its 6 unlabelled photos"),
    ],
)
def test_fit_refuses_to_lose_edit(kshot, model_path, edit, message):
    original = ks.load_model(model_path)
    kshot("add", model_path, *edit)
    assert message in assert_refused(kshot, model_path, "fit", "photos", CNN)
    kshot("fit", "photos", CNN, "-o", model_path, "--force")
    assert ks.load_model(model_path).examples == original.examples


def test_fit_replaces_model_with_superset(kshot, model_path, write_photos):
    kshot("fit", "photos", "--unlabelled", "new", "-o", model_path, CNN)
    write_photos(Path("photos"), ["jam"], 1)
    write_photos(Path("new"), ["jam"], 1, seed=1)
    assert "10 photos (1 to 3 per class), 7 unlab" in kshot(
        "fit", "photos", "--unlabelled", "new", "-o", model_path, CNN
    )
    assert "unlabelled photos" in assert_refused(kshot, model_path, "fit", "photos", "--unlabelled", "photos", CNN)


def test_fit_refuses_to_lose_acceptance_threshold(kshot, model_path):
    threshold = AcceptanceThreshold(0.9, 0.05, 100)
    ks.save_model(dataclasses.replace(ks.load_model(model_path), acceptance_threshold=threshold), model_path)
    assert "acceptance threshold" in assert_refused(kshot, model_path, "fit", "photos", CNN)


def test_fit_refuses_to_lose_pending_labels(kshot, model_path):
    model = ks.load_model(model_path)
    model_store.append_pending(model_path, apply_edits(model, Edit(rename={"crème": "milk"}), None))
    assert "'milk', not 'crème'" in assert_refused(kshot, model_path, "fit", "photos", CNN)
    kshot("fit", "photos", CNN, "-o", model_path, "--force")
    assert ks.load_model(model_path).classes == model.classes


def test_add_output_replaces_only_its_own_result(kshot, model_path):
    for _ in range(2):
        kshot("add", model_path, "--remove", "crème", "-o", "smaller.kshot")
    kshot("add", "smaller.kshot", "--rename", "=1+1", "two")
    assert_refused(kshot, "smaller.kshot", "add", model_path, "--remove", "crème")


def test_add_repeats_update_after_concurrent_write(kshot, model_path, write_photos, monkeypatch):
    def update_during_page_edit(model, request, notify):
        monkeypatch.setattr(fitting, "apply_update", apply_update)
        if "crème" in model.classes:
            model_store.append_pending(model_path, apply_edits(model, Edit(rename={"crème": "milk"}), None))
        return apply_update(model, request, notify)

    apply_update = fitting.apply_update
    monkeypatch.setattr(fitting, "apply_update", update_during_page_edit)
    kshot("add", model_path, write_photos(Path("more"), ["jam"], 1))
    assert ks.load_model(model_path).classes == ["<b>tea", "=1+1", "jam", "milk"]


def test_read_only_model_needs_force(kshot, model_path):
    model_path.chmod(0o444)
    assert "read-only" in assert_refused(kshot, model_path, "fit", "photos", CNN)
    assert "read-only" in kshot("add", model_path, "new", status=2)
    with pytest.raises(ks.InputError, match="read-only"):
        ks.save_model(ks.load_model(model_path), model_path)
    kshot("add", model_path, "new", "--force")
    assert len(ks.load_model(model_path).examples) == 15
    assert model_path.stat().st_mode & 0o777 == 0o444


def test_fit_refuses_to_replace_photo_or_estimator(kshot, model_path, blobs):
    ks.save_model(ks.KShotClassifier().fit(*blobs(3, 2)), "estimator.kshot")
    for path in ("new/crème/1-0.png", "estimator.kshot"):
        assert "another kind of file" in assert_refused(kshot, path, "fit", "photos", CNN)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["embed", "new", CNN], "out.npz"),
        *((["predict", "shop.kshot", "new"], f"out.{extension}") for extension in ("csv", "json", "html")),
        *((["evaluate", "shop.kshot", "new"], f"out.{extension}") for extension in ("json", "html")),
    ],
)
def test_command_replaces_only_its_unedited_output(kshot, model_path, command, name):
    for content in (model_path.read_bytes(), b'[{"data": {"image": "a.jpg"}}]', b"path,label\na.jpg,tea\n", b"{}"):
        Path(name).write_bytes(content)
        assert_refused(kshot, name, *command)
    kshot(*command, "-o", name, "--force")
    kshot(*command, "-o", shutil.copy(name, f"copy-{name}"))  # The copy has no recorded checksum.
    kshot(*command, "-o", name)
    Path(name).write_bytes(Path(name).read_bytes() + b"\n")
    assert_refused(kshot, name, *command)


def write_rows(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def test_predict_refuses_csv_with_any_edit(kshot, model_path):
    command = ["predict", model_path, "new"]
    kshot(*command, "-o", "out.csv")
    header, first, *rest = csv.reader(Path("out.csv").read_text(encoding="utf-8-sig").splitlines())
    write_rows("out.csv", [header, *rest])
    assert_refused(kshot, "out.csv", *command)
    # Without a checksum, as for a file from another machine, the fields must agree with each other.
    for column in range(1, len(header)):
        write_rows(
            "other.csv", [header, [*first[:column], "crème" if column < 8 else 0.5, *first[column + 1 :]], *rest]
        )
        assert_refused(kshot, "other.csv", *command)
    for rows in ([[*header, "notes"], [*first, "0"]], [header, [*first, "blurry"]]):
        write_rows("other.csv", rows)
        assert_refused(kshot, "other.csv", *command)


@pytest.mark.parametrize("change", [{"label": "crème"}, {"note": "blurry"}, {"probability": 1.5}])
def test_predict_refuses_edited_json_without_checksum(kshot, model_path, change):
    first, *rest = ks.predict_photos(ks.load_model(model_path), "new")
    Path("out.json").write_text(json.dumps([first | change, *rest]))
    assert_refused(kshot, "out.json", "predict", model_path, "new")


def test_embed_refuses_file_with_added_array(kshot, model_path):
    np.savez("out.npz", features=np.ones((1, 2)), paths=["a.jpg"], labels=["tea"])
    assert_refused(kshot, "out.npz", "embed", "new", CNN)
