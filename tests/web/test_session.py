"""The page on each kind of collection."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kshot_jax as ks
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.cli.main import main
from kshot_jax.io.formats.pending_labels import read_pending_labels
from kshot_jax.photos import cascade

LEFT_BOX = (0, 0, 8, 8)
RIGHT_BOX = (8, 0, 16, 8)


@pytest.fixture
def frames(workspace):
    """Four frames with a red left half and a blue right half, and `boxes.csv` with a row for each half."""
    Path("frames").mkdir()
    rows = ["path,xmin,ymin,xmax,ymax"]
    for index, paths in enumerate(
        zip(*(sorted(Path("photos", n).iterdir())[:4] for n in ("red", "blue")), strict=True)
    ):
        Image.fromarray(np.hstack([np.asarray(Image.open(path)) for path in paths])).save(f"frames/{index}.png")
        rows += [f"frames/{index}.png,{','.join(map(str, box))}" for box in (LEFT_BOX, RIGHT_BOX)]
    Path("boxes.csv").write_text("\n".join(rows))
    return workspace


def find_region(app, index, box):
    return app.snapshot.collection.hash_by_path[ks.Region(f"frames/{index}.png", box)]


def fetch_dominant_channel(app, key):
    pixels = np.asarray(Image.open(io.BytesIO(app.get(f"images/{key}/small").data)))
    assert pixels.shape == (8, 8, 3)
    return "RGB"[pixels.mean(axis=(0, 1)).argmax()]


def test_open_session_takes_a_list_of_paths(workspace):
    Path("paths.txt").write_text("".join(f"{path}\n" for path in Path("photos/red").iterdir()))
    app = workspace.start("paths.txt", "photos/green")
    assert {app.get_true_class(key) for key in app.snapshot.collection.hashes} == {"red", "green"}
    assert app.get_summary()["file_count"] == 24


def test_open_session_embeds_only_the_photos_that_an_embedding_file_lacks(workspace, monkeypatch):
    main(["embed", "photos", "-o", "photos.npz"])
    Image.new("RGB", (8, 8)).save("photos/red/0.png")
    embedded_paths = []
    embed_files = cascade.embed_files
    monkeypatch.setattr(
        cascade, "embed_files", lambda paths, *rest: embedded_paths.extend(paths) or embed_files(paths, *rest)
    )
    collection = workspace.start("photos.npz").snapshot.collection
    assert [path.name for path in embedded_paths] == ["0.png"]
    expected = embed_files([collection.path_by_hash[key] for key in collection.hashes], workspace.backbone).features
    np.testing.assert_allclose(collection.features, expected, atol=1e-3)


def test_open_session_refuses_an_embedding_file_of_another_backbone(workspace):
    main(["embed", "photos", "-o", "photos.npz"])
    workspace.backbone = workspace.backbone._replace(fingerprint="other")
    with pytest.raises(ks.InputError, match="fingerprint"):
        workspace.start("photos.npz")


def test_open_session_refuses_embeddings_without_photos(workspace):
    np.save("rows.npy", np.eye(4))
    with pytest.raises(ks.InputError, match="needs photos"):
        workspace.start("rows.npy")


def test_page_shows_a_region_and_keeps_its_pending_label(frames):
    app = frames.start("boxes.csv")
    keys = [find_region(app, 0, box) for box in (LEFT_BOX, RIGHT_BOX)]
    assert [fetch_dominant_channel(app, key) for key in keys] == ["R", "B"]
    app.set_labels({keys[1]: "blue"})
    photo = read_pending_labels(app.model_path).delta.photos[keys[1]]
    assert photo.unviewed_path == ks.Region(Path("frames/0.png").absolute(), RIGHT_BOX)


def test_page_exports_regions_that_refit_the_same_model(frames):
    frames.backbone = load_backbone("cifar100-cnn")
    app = frames.start("boxes.csv")
    app.set_labels({find_region(app, 0, LEFT_BOX): "red", find_region(app, 1, RIGHT_BOX): "blue"})
    Path("labels.csv").write_bytes(app.post("csv", allows_partial=False).data)
    app.post("sort", allows_partial=False)
    app.stop()
    with open("labels.csv", encoding="utf-8-sig") as file:
        assert [(row["xmin"], row["label"]) for row in csv.DictReader(file)] == [("0", "red"), ("8", "blue")] * 4
    assert len(list(Path("m-sorted").rglob("*.png"))) == 4
    model = ks.load_model(app.model_path)
    refitted = ks.fit_photos("labels.csv", backbone="cifar100-cnn")
    assert model.examples == refitted.examples
    np.testing.assert_allclose(model.features, refitted.features, atol=1e-5)


def test_page_shows_the_crop_that_its_model_keeps(frames):
    app = frames.start("frames", crop="8,0,16,8")
    key = app.snapshot.collection.hashes[0]
    app.set_labels({key: "blue"})
    app.stop()
    assert fetch_dominant_channel(app.start("frames"), key) == "B"
    app.stop()
    with pytest.raises(ks.InputError, match="stored crop"):
        app.start("frames", crop="0,0,8,8")
