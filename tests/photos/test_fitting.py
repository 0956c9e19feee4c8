"""`kshot fit`, `add`, `prior` and `embed`, and the functions behind them."""

import csv
import dataclasses
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kshot_jax as ks
from kshot_jax.backbones.network import PACKAGED_NETWORK, load_network, save_network
from kshot_jax.io.archive import load_arrays, save_arrays
from kshot_jax.photos import examples, fitting
from kshot_jax.photos import model as model_module

CNN = "--backbone=cifar100-cnn"


def test_fit_reports_what_it_leaves_out(kshot, model_path):
    Path("photos/empty").mkdir()
    shutil.copy("photos/crème/0-0.png", "photos/=1+1/copy.png")
    output = kshot("fit", "photos", "-o", "other.kshot", CNN)
    assert "left out: empty" in output
    assert "under several classes, left out: photos/=1+1/copy.png" in output
    assert "8 photos" in output


def test_fit_rejects_single_class(kshot, write_photos):
    write_photos(Path("photos"), ["tea"], 2)
    assert "only the class 'tea'" in kshot("fit", "photos", "-o", "model.kshot", CNN, status=2)


def test_fit_photos_joins_spellings_of_one_class(model_path):
    labels = dict(zip(sorted(Path("photos").rglob("*.png")), ["cat", "Cat", "cat", "dog"], strict=False))
    assert ks.fit_photos(labels, backbone="cifar100-cnn").classes == ["cat", "dog"]


def test_add_equals_fit_without_old_photos(kshot, model_path, write_photos):
    shutil.move("photos", "all")
    write_photos(Path("more"), ["milk", "crème", "jam"], 2, seed=2)
    kshot("add", model_path, "more", "--rename", "<b>tea", "tea", "--drop", "crème/0-0.png")
    kshot("add", model_path, "--label", "tea", "more/milk/2-0.png")
    kshot("add", model_path, "--remove", "jam", "--move", "=1+1/0-1.png", "milk")
    shutil.copytree("more", "all", dirs_exist_ok=True)
    shutil.rmtree("all/jam")
    Path("all/crème/0-0.png").unlink()
    for old, new in [("<b>tea", "tea"), ("milk/2-0.png", "tea/2-0.png"), ("=1+1/0-1.png", "milk/0-1.png")]:
        Path("all", old).rename(Path("all", new))
    expected = ks.predict_photos(ks.fit_photos("all", backbone="cifar100-cnn"), "new")
    assert list(ks.predict_photos(ks.load_model(model_path), "new")) == list(expected)


def test_add_prints_every_change(kshot, model_path):
    edits = ["--rename", "<b>tea", "tea", "--move", "crème/0-0.png", "TEA"]
    lines = kshot("add", model_path, "--label", "Tea", "new/<b>tea", *edits).splitlines()
    assert lines[:3] == [
        "Renamed '<b>tea' to 'tea'.",
        "Added 2 photos to 'tea': <b>tea/1-0.png, <b>tea/1-1.png",
        "Corrected 1 photo from 'crème' to 'tea': crème/0-0.png",
    ]
    assert "Read 'Tea' as 'tea'." in lines
    assert "Nothing changed" in kshot("add", model_path, "--label", "tea", "new/<b>tea")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--label", "=1+1", "photos/crème"], "'crème' with no photo"),
        (["--remove", "milk"], "no class 'milk'"),
        (["--remove", "crème", "--remove", "=1+1"], "at least two"),
        (["--drop", "0-0.png"], "3 photos"),
        (["--drop", "gone/crème/0-0.png"], "No photos"),
        (["new/crème/1-0.png"], "--label"),
        (["missing"], "missing"),
        ([], "Give photos"),
    ],
)
def test_add_leaves_model_unchanged_on_error(kshot, model_path, arguments, message):
    content = model_path.read_bytes()
    assert message in kshot("add", model_path, *arguments, status=2)
    assert model_path.read_bytes() == content


def test_resolve_image_hash_identifies_file_by_content(kshot, model_path):
    Path("new/crème/1-0.png").rename("new/crème/0-0.png")
    assert "not in the model" in kshot("add", model_path, "--drop", "new/crème/0-0.png", status=2)
    shutil.copy("photos/crème/0-1.png", "copy.png")
    assert "Dropped 1 photo from 'crème': crème/0-1.png" in kshot("add", model_path, "--drop", "copy.png")


def test_photo_limit_is_checked_before_embedding(kshot, model_path, monkeypatch):
    for module in (fitting, model_module):
        monkeypatch.setattr(module, "MAX_PHOTOS", 10)
    assert "Nothing changed" in kshot("add", model_path, "photos")
    monkeypatch.setattr(examples, "embed_files", lambda *arguments, **options: pytest.fail("photos were embedded"))
    assert "limit is 10" in kshot("add", model_path, "new", status=2)
    shutil.copytree("new", "photos", dirs_exist_ok=True)
    assert "limit is 10" in kshot("fit", "photos", "-o", "other.kshot", CNN, status=2)
    assert "limit is 10" in kshot("prior", "photos", "-o", "other.prior", CNN, status=2)


def test_table_options_reach_every_command(kshot, model_path, write_photos):
    write_photos(Path("base"), list("abcde"), 4)
    Path("tables").mkdir()
    for name in ("photos", "new", "base"):
        rows = [f"{path.relative_to(name)},other.png,{path.parent.name},good" for path in Path(name).rglob("*.png")]
        Path(f"tables/{name}.csv").write_text("\n".join(["shot,path,kind,label", *rows]), encoding="utf-8")
    options = ["--path-column", "shot", "--label-column", "kind", "--images"]
    kshot("fit", "tables/photos.csv", "-o", "table.kshot", CNN, *options, "photos")
    assert ks.load_model("table.kshot").examples == ks.load_model(model_path).examples
    assert "on 6 photos" in kshot("evaluate", model_path, "tables/new.csv", *options, "new")
    assert "15 photos" in kshot("add", model_path, "tables/new.csv", *options, "new")
    assert "from 5 classes" in kshot("prior", "tables/base.csv", "-o", "base.prior", CNN, *options, "base")


def test_add_reads_only_edited_rows_of_prediction_csv(kshot, model_path):
    table = Path("out/labels.csv")
    kshot("predict", model_path, "new", "-o", table)
    kshot("add", model_path, table, status=2)
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    rows[0]["label"] = "jam"
    rows[2]["confirmed"] = "x"
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    output = kshot("add", model_path, table)
    assert "Added 1 photo to 'jam'" in output
    assert "Added 1 photo to '=1+1'" in output
    assert "11 photos" in output


def test_commands_select_splits_of_directory(kshot, write_photos):
    for seed, split in enumerate(("train", "val", "test")):
        write_photos(Path("data", split), ["cat", "dog"], 3 - seed, seed)
    assert "2 classes, 6 photos" in kshot("fit", "data", "-o", "model.kshot", CNN)
    assert "on 2 photos" in kshot("evaluate", "model.kshot", "data")
    kshot("embed", "data", "-o", "features.npz", CNN)
    assert [len(np.load("features.npz")[name]) for name in ("train_x", "test_x")] == [10, 2]
    shutil.move("data/test/cat/2-0.png", "data/test/loose.png")
    assert "no labels are stored" in kshot("embed", "data", "-o", "features.npz", CNN)
    assert len(np.load("features.npz")["paths"]) == 12


@pytest.mark.parametrize(
    "command",
    [
        ["predict", "shop.kshot", "new"],
        ["embed", "new", "-o", "features.npz", CNN],
        ["embed", "new/crème", "-o", "features.npz", CNN],
        ["evaluate", "shop.kshot", "new"],
        ["add", "shop.kshot", "--label", "crème", "new/crème"],
    ],
)
def test_command_reports_skipped_file_once(kshot, model_path, command):
    Path("new/crème/clip.mov").write_text("video")
    assert kshot(*command).count("clip.mov") == 1


def test_embed_command_equals_embed_function(kshot, model_path):
    kshot("embed", "photos", "-o", "features.npz", CNN)
    np.testing.assert_array_equal(np.load("features.npz")["train_x"], ks.embed("photos", "cifar100-cnn"))


def test_fit_stores_one_intensity_range_for_16_bit_images(kshot):
    rng = np.random.default_rng(0)
    for label, brightness in {"dark": 250, "bright": 1000}.items():
        for index in range(6):
            path = Path("train" if index < 3 else "test", label, f"{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, brightness + 30 * (index % 2), (32, 32), np.uint16)).save(path)
    kshot("fit", "train", "-o", "model.kshot", CNN)
    assert ks.load_model("model.kshot").backbone["views"][0][6] >= 1029
    assert "Accuracy 100.0% on 6 photos" in kshot("evaluate", "model.kshot", "test")


def test_fit_with_prior_equals_fit_with_base(kshot, model_path, write_photos):
    write_photos(Path("base"), [f"other {index}" for index in range(12)], 4)
    kshot("prior", "base", "-o", "shop.prior", CNN)
    assert "128 features" in kshot("info", "shop.prior")
    assert "prior is in use" in kshot("fit", "photos", "-o", "a.kshot", "--prior", "shop.prior")
    assert "prior is in use" in kshot("info", "a.kshot")
    kshot("fit", "photos", "-o", "b.kshot", "--base", "base", CNN)
    records = list(ks.predict_photos(ks.load_model("a.kshot"), "new"))
    assert records == list(ks.predict_photos(ks.load_model("b.kshot"), "new"))
    assert [record["label"] for record in records] == [Path(record["path"]).parent.name for record in records]

    kshot("fit", "photos", "-o", "b.kshot", "--prior", "shop.prior")
    assert "would lose its prior" in kshot("fit", "photos", "-o", "a.kshot", CNN, status=2)
    assert "is a prior" in kshot("predict", "shop.prior", "new", status=2)
    save_network("other.npz", dataclasses.replace(load_network(PACKAGED_NETWORK), mirror=True))
    for command in (["fit", "photos", "-o", "c.kshot", "--prior", "shop.prior"], ["predict", model_path, "new"]):
        assert "other weights" in kshot(*command, "--backbone", "other.npz", status=2)


def test_stored_files_omit_private_directories(kshot, tmp_path, write_photos, monkeypatch):
    home = tmp_path / "private"
    monkeypatch.setenv("HOME", str(home))
    write_photos(home / "photos", list("abcde"), 4)
    network_path = shutil.copy(PACKAGED_NETWORK, home / "network.npz")
    kshot("prior", home / "photos", "-o", "a.prior", "--backbone", network_path)
    kshot("fit", home / "photos", "-o", "a.kshot", "--prior", "a.prior")
    write_photos(Path("new"), "a", 1, seed=1)
    kshot("add", "a.kshot", "--label", "a", shutil.copy("new/a/1-0.png", home))
    arrays, header = load_arrays("a.kshot")
    save_arrays("old.kshot", arrays, header | {"backbone": header["backbone"] | {"name": str(network_path)}})
    kshot("add", "old.kshot", "--remove", "e")
    for name in ("a.prior", "a.kshot", "old.kshot"):
        assert b"private" not in zipfile.ZipFile(name).read("header.json")

    monkeypatch.setenv("KSHOT_CACHE_DIR", str(tmp_path / "another cache"))
    assert "--backbone" in kshot("predict", "a.kshot", "new", status=2)
    kshot("predict", shutil.copy("a.kshot", home), "new")
    kshot("predict", "a.kshot", "new")  # The cache now records the backbone's path.
