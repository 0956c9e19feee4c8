"""Embeddings without photos, through the whole loop: suggest, fit, add, predict, audit and count."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.data.embeddings import load_embeddings, save_embeddings
from kshot_jax.data.label_tables import write_table
from kshot_jax.io import stored_arrays
from kshot_jax.photos import collection_parser, outputs, prediction
from kshot_jax.photos.collection_features import embed_collection
from kshot_jax.photos.collection_parser import parse_collection

RNG = np.random.default_rng(0)
LABELS = np.array(["ant", "bee", "cod"])[np.arange(90) % 3]
FEATURES = (4 * np.eye(20)[np.arange(90) % 3] + RNG.normal(0, 0.3, (90, 20))).astype(np.float16).astype(np.float32)
IDS = np.array([f"-row {index}" for index in range(90)])


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill_table(path, labels):
    cells = [row["path"].removeprefix("'") for row in read_rows(path)]
    write_table(path, ["path", "label"], ([cell, labels[cell]] for cell in cells))
    return cells


@pytest.fixture
def plain_model(kshot):
    np.save("rows.npy", FEATURES)
    write_table("picks.csv", ["path", "label"], ([row, LABELS[row]] for row in range(9)))
    kshot("fit", "picks.csv", "--images", "rows.npy", "-o", "m.kshot")
    return ks.load_model("m.kshot")


@pytest.mark.parametrize("layout", ["numbers", "ids", "parts"])
def test_commands_label_embeddings_without_photos(kshot, layout):
    np.save("rows.npy", FEATURES)
    np.savez("rows.npz", embeddings=FEATURES, ids=IDS)
    np.save("a.npy", FEATURES[:50])
    np.save("b.npy", FEATURES[50:])
    files, ids = {
        "numbers": (["rows.npy"], list(map(str, range(90)))),
        "ids": (["rows.npz"], IDS.tolist()),
        "parts": (["a.npy", "b.npy"], [f"a.npy#{row}" for row in range(50)] + [f"b.npy#{row}" for row in range(40)]),
    }[layout]
    labels = dict(zip(ids, LABELS.tolist(), strict=True))
    assert f"--embeddings {' '.join(files)}" in kshot("suggest", *files, "-n", 6, "-o", "first.csv")
    first = fill_table("first.csv", labels)
    assert first == [ids[row] for row in ks.fit_collection(FEATURES).suggest_rows(6)]
    kshot("fit", "first.csv", "-o", "m.kshot", "--embeddings", *files)

    kshot("suggest", *files, "--model", "m.kshot", "-n", 6, "-o", "second.csv")
    second = fill_table("second.csv", labels)
    posterior = ks.fit_collection(FEATURES, {ids.index(cell): labels[cell] for cell in first})
    assert second == [ids[row] for row in posterior.suggest_rows(6)]
    kshot("add", "m.kshot", "second.csv", "--embeddings", *files)
    assert sorted(example.name for example in ks.load_model("m.kshot").examples) == sorted(first + second)

    kshot("predict", "m.kshot", *files, "-o", "out.csv")
    assert {row["path"].removeprefix("'"): row["label"] for row in read_rows("out.csv")} == labels
    kshot("audit", "m.kshot", *files, "-n", 30, "-o", "audit.csv")
    assert not set(fill_table("audit.csv", labels)) & {*first, *second}
    assert "from 30 checks: 100" in kshot("audit", "m.kshot", *files, "--audit", "audit.csv")
    kshot("count", "m.kshot", *files, "--audit", "audit.csv", "-o", "counts.csv")
    assert [float(row["estimate"]) for row in read_rows("counts.csv")] == pytest.approx([30] * 3, abs=1)


def test_embed_collection_reads_every_layout_alike(kshot, monkeypatch):
    monkeypatch.setattr(stored_arrays, "_CHUNK_BYTES", 1000)
    for name, array in {"half": FEATURES.astype("f2"), "big": FEATURES.astype(">f8"), "f": FEATURES.copy("F")}.items():
        np.save(f"{name}.npy", array)
    np.savez("unnamed.npz", FEATURES)
    np.savez_compressed("compressed.npz", x=FEATURES.copy("F"), other=np.eye(2))
    np.savez("splits.npz", train_x=FEATURES[:60], train_y=LABELS[:60], test_x=FEATURES[60:], test_y=LABELS[60:])
    hashes = set()
    for path in Path().glob("*.np?"):
        index, features = embed_collection(parse_collection(path, print))
        np.testing.assert_array_equal(features, FEATURES, err_msg=path.name)
        assert list(index.hashes) == [index.hashes[row] for row in range(90)]
        hashes.add(tuple(index.hashes))
    assert len(hashes) == 1
    assert isinstance(embed_collection(parse_collection("half.npy", print)).features.base, np.memmap)

    save_embeddings("quantised.npz", load_embeddings("splits.npz"), quantise=True)
    features = embed_collection(parse_collection("quantised.npz", print)).features
    np.testing.assert_array_equal(features, load_embeddings("quantised.npz").x)


def test_fit_reads_the_labels_in_an_embeddings_file(kshot):
    np.savez("splits.npz", train_x=FEATURES[:9], train_y=LABELS[:9], test_x=FEATURES[9:], test_y=LABELS[9:])
    np.savez("flat.npz", features=FEATURES, labels=np.where(np.arange(90) < 9, LABELS, ""))
    first, second = (ks.fit_photos(name, unlabelled="flat.npz") for name in ("splits.npz", "flat.npz"))
    assert [example.label for example in first.examples] == sorted(LABELS[:9])
    assert first.examples == second.examples
    np.testing.assert_array_equal(first.unlabelled, FEATURES)


def test_predict_gives_the_same_files_in_chunks(kshot, plain_model, monkeypatch):
    kshot("predict", "m.kshot", "rows.npy", "--sort", "uncertainty", "-o", "whole.json")
    monkeypatch.setattr(prediction, "CHUNK_ROWS", 32)
    monkeypatch.setattr(outputs, "CHUNK_ROWS", 32)
    kshot("predict", "m.kshot", "rows.npy", "--sort", "uncertainty", "-o", "chunks.csv")
    records = {record["path"]: record for record in json.loads(Path("whole.json").read_text())}
    rows = read_rows("chunks.csv")
    assert len(rows) == 90
    for row in rows:
        assert row["candidates"].split(" | ") == records[row["path"]]["candidates"]
        assert float(row["p(bee)"]) == pytest.approx(records[row["path"]]["probabilities"]["bee"], abs=1e-5)
    assert outputs.is_unedited_predictions(Path("chunks.csv"))
    monkeypatch.setattr(outputs, "_MAX_ALIGNED_ROWS", 10)
    assert "\n89\tcod (" in kshot("predict", "m.kshot", "rows.npy")


def test_count_includes_identical_embeddings(kshot, plain_model):
    np.save("twice.npy", np.tile(FEATURES, (2, 1)))
    assert "The counts of 180 photos" in kshot("count", "m.kshot", "twice.npy")


def test_commands_refuse_unusable_embeddings(kshot, plain_model, write_photos, monkeypatch):
    write_photos(Path("photos"), ["ant"], 1)
    np.save("narrow.npy", FEATURES[:, :5])
    np.save("vector.npy", FEATURES[0])
    np.save("reversed.npy", FEATURES[::-1])
    np.save("nan.npy", np.where(np.arange(90)[:, None] == 7, np.nan, FEATURES.astype(float)))
    np.savez("repeated.npz", features=FEATURES, ids=LABELS)
    np.savez("pickled.npz", features=FEATURES, ids=IDS.astype(object))
    np.savez("two.npz", a=FEATURES, b=FEATURES)
    Path("cut.npy").write_bytes(Path("rows.npy").read_bytes()[:-4])
    Path("other.csv").write_text("path,label\n90,ant\n")
    kshot("audit", "m.kshot", "rows.npy", "-n", 5, "-o", "audit.csv")
    messages = {
        "predict m.kshot narrow.npy": "narrow.npy has 5 features, and the model 20",
        "predict m.kshot vector.npy": "must hold numbers of shape [rows, features]",
        "predict m.kshot nan.npy": "Row 7 of nan.npy holds NaN",
        "predict m.kshot repeated.npz": "'ant' occurs twice",
        "predict m.kshot pickled.npz": "pickled Python objects",
        "predict m.kshot two.npz": "needs an array named 'features'",
        "predict m.kshot cut.npy": "cut.npy is damaged",
        "predict m.kshot rows.npy photos": "cannot be mixed with photos",
        "predict m.kshot photos": "cannot read photos",
        "predict m.kshot rows.npy -o metadata.csv": "needs photos",
        "sort m.kshot rows.npy -o sorted": "needs photos",
        "count m.kshot reversed.npy --audit audit.csv": "drawn for another collection",
        "fit rows.npy -o n.kshot": "holds no labels",
        "add m.kshot other.csv --embeddings rows.npy": "rows.npy has no row '90'",
    }
    for command, message in messages.items():
        assert message in kshot(*command.split(), status=2)
    monkeypatch.setattr(collection_parser, "MAX_ARRAY_BYTES", FEATURES.nbytes - 1)
    assert "got 90 rows of 20" in kshot("suggest", "rows.npy", status=2)


def test_fit_learns_from_an_embed_file_whose_photos_are_absent(kshot, model_path):
    kshot("embed", "new", "--backbone", "cifar100-cnn", "-o", "gpu/new.npz")
    Path("new").rename("elsewhere")
    kshot("suggest", "gpu/new.npz", "-n", 6, "-o", "tables/picks.csv")
    fill_table("tables/picks.csv", {row["path"]: row["path"].split("/")[-2] for row in read_rows("tables/picks.csv")})
    kshot("fit", "tables/picks.csv", "--embeddings", "gpu/new.npz", "-o", "stored.kshot")
    model = ks.load_model("stored.kshot")
    assert model.backbone == ks.load_model(model_path).backbone
    records = list(ks.predict_photos(model, "photos"))
    assert [record["label"] for record in records] == [Path(record["path"]).parent.name for record in records]
