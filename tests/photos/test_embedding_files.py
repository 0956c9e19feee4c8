"""`kshot embed`, and its files and lists of paths as the collection of the other commands."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import kshot_jax as ks
from kshot_jax.backbones import embedding, registry
from kshot_jax.data.label_tables import read_label_rows, write_table
from kshot_jax.data.regions import Region
from kshot_jax.io.formats.embeddings import Shard, open_embedding_file
from kshot_jax.photos.shards import select_shard

EMBED = ("embed", "--backbone", "cifar100-cnn")
LAUNCHER = Path(__file__).parents[2] / "launch/embed.sh"


@pytest.fixture(autouse=True)
def share_network(monkeypatch, packaged_network):
    """Compile the network once."""
    monkeypatch.setattr(registry, "load_network", lambda path: packaged_network)


@pytest.fixture(scope="module")
def packaged_network():
    return registry.load_network(registry.PACKAGED_NETWORK)


@pytest.fixture
def shards(kshot, model_path):
    for number in range(1, 5):
        kshot(*EMBED, "new", "--shard", f"{number}/4", "-o", f"parts/{number}.npz")
    return [f"parts/{number}.npz" for number in (3, 1, 4, 2)]


def forbid_network(monkeypatch):
    monkeypatch.setattr(registry, "load_network", lambda path: pytest.fail("a network was loaded"))


def run_commands(kshot, *collection):
    kshot("audit", "shop.kshot", *collection, "-n", 3, "-o", "audit.csv")
    return [
        kshot("suggest", *collection, "--model", "shop.kshot", "-n", 3),
        kshot("predict", "shop.kshot", *collection),
        kshot("count", "shop.kshot", *collection, "--by", "directory"),
        kshot("count", "shop.kshot", *collection, "--audit", "audit.csv"),
        Path("audit.csv").read_text(),
    ]


def list_sorted(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*.png"))


def test_commands_give_the_same_result_for_every_source(kshot, shards, monkeypatch):
    expected = run_commands(kshot, "new")
    Path("list.txt").write_text("\r\n".join(map(str, sorted(Path("new").rglob("*")))), encoding="utf-16")
    assert run_commands(kshot, "list.txt") == expected
    kshot(*EMBED, "new", "-o", "labelled.npz")
    Path("parts.txt").write_text("\n".join(shards))

    forbid_network(monkeypatch)
    assert run_commands(kshot, "new", *shards) == expected
    shutil.rmtree("new")
    kshot("embed", *shards, "-o", "merged.npz")
    for collection in (shards, ["labelled.npz"], ["parts.txt"], ["merged.npz"]):
        assert run_commands(kshot, *collection) == expected


@pytest.mark.parametrize("item_count", [0, 3, 16, 101])
def test_select_shard_partitions_evenly(item_count):
    parts = [select_shard(range(item_count), Shard(number, 7)) for number in range(1, 8)]
    assert [item for part in parts for item in part] == list(range(item_count))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_commands_detect_missing_overlapping_and_mixed_shards(kshot, shards):
    assert "one of 4 shards" in kshot("predict", "shop.kshot", shards[0])
    assert "shard 2/4: missing" in kshot("predict", "shop.kshot", *shards[:3], status=1)
    kshot(*EMBED, "new", "--shard", "1/7", "-o", "empty.npz")
    assert "overlap" in kshot("predict", "shop.kshot", *shards, "empty.npz", status=2)
    shutil.copy(shards[0], "copy.npz")
    assert "overlap" in kshot("predict", "shop.kshot", *shards, "copy.npz", status=2)
    kshot(*EMBED, "photos", "--shard", "2/4", "-o", "other.npz")
    assert "different collections" in kshot("predict", "shop.kshot", *shards[:3], "other.npz", status=2)
    assert "I from 1 to N" in kshot(*EMBED, "new", "--shard", "0/4", "-o", "zero.npz", status=2)


def test_commands_combine_collections_whose_photos_have_the_same_names(kshot, model_path, write_photos):
    for camera, name in {"north": "crème", "south": "<b>tea"}.items():
        write_photos(Path(camera), [name], 2).joinpath(name).rename(f"{camera}/DCIM")
        kshot(*EMBED, f"{camera}/DCIM", "-o", f"{camera}.npz")
    assert "counts of 4 photos" in kshot("count", model_path, "north.npz", "south.npz")
    shutil.copy("new/crème/1-0.png", "north/DCIM/0-0.png")
    assert "counts of 4 photos" in kshot("count", model_path, "north.npz", "south.npz", "north")


def test_embed_resumes_a_killed_shard_and_skips_a_finished_one(kshot, model_path, packaged_network, monkeypatch):
    monkeypatch.setenv("KSHOT_EMBEDDINGS_CACHE_DIR", "cache")
    batch_sizes = []
    create_backbone = registry.create_network_backbone
    initialize = embedding._Pipeline.__init__

    def embed_batch(pixels):
        batch_sizes.append(len(pixels))
        if len(batch_sizes) == 2:
            raise KeyboardInterrupt
        return packaged_network.embed(pixels)

    def initialize_with_small_batches(pipeline, *arguments, **options):
        initialize(pipeline, *arguments, **options)
        pipeline._batch_size = 3

    monkeypatch.setattr(embedding._Pipeline, "__init__", initialize_with_small_batches)
    monkeypatch.setattr(
        registry, "create_network_backbone", lambda *a: create_backbone(*a)._replace(features=embed_batch)
    )
    command = (*EMBED, "photos", "--shard", "2/2", "-o", "part.npz")
    kshot(*command, status=130)
    kshot(*command)
    assert batch_sizes == [3, 2, 2]
    shutil.rmtree("cache")
    assert "up to date" in kshot(*command)
    Image.new("RGB", (40, 40), "red").save("photos/crème/0-2.png")
    assert "Wrote part.npz: 5 photos" in kshot(*command)
    assert batch_sizes == [3, 2, 2, 1]


def test_embed_calibrates_every_shard_on_the_whole_collection(kshot, model_path):
    Path("deep").mkdir()
    for name, level in {"a": 1000, "b": 60000}.items():
        Image.fromarray(np.linspace(0, level, 1600).reshape(40, 40).astype(np.uint16)).save(f"deep/{name}.png")
    for number in (1, 2):
        kshot(*EMBED, "deep", "--shard", f"{number}/2", "-o", f"{number}.npz")
    features = np.concatenate([np.load(f"{number}.npz")["features"] for number in (1, 2)])
    np.testing.assert_allclose(features, ks.embed("deep", "cifar100-cnn"), atol=1e-5)
    assert "intensity range" in kshot("predict", model_path, "1.npz", "2.npz", status=2)
    kshot("embed", "deep", "--model", model_path, "-o", "matching.npz")
    assert kshot("predict", model_path, "matching.npz") == kshot("predict", model_path, "deep")


def test_commands_refuse_features_of_another_backbone_or_crop(kshot, model_path):
    kshot(*EMBED, "new", "-o", "whole.npz")
    kshot(*EMBED, "photos", "--crop", "0,0,30,30", "-o", "cropped.npz")
    assert "the crop 0,0,30,30" in kshot("predict", model_path, "cropped.npz", status=2)
    assert "no crop" in kshot("suggest", "whole.npz", "cropped.npz", status=2)
    assert "crop must equal" in kshot("suggest", "new", "--model", model_path, "--crop", "0,0,30,30", status=2)
    model = ks.load_model(model_path)
    other = dataclasses.replace(model, backbone={**model.backbone, "fingerprint": "0123"})
    with pytest.raises(ks.InputError, match="fingerprint 0123"):
        ks.predict_photos(other, "whole.npz")

    content = bytearray(Path("whole.npz").read_bytes())
    content[content.index(np.load("whole.npz")["train_x"].tobytes())] ^= 1
    Path("damaged.npz").write_bytes(content)
    assert "damaged.npz is damaged" in kshot("predict", model_path, "damaged.npz", status=2)


def test_commands_read_both_layouts_of_release_0_2(kshot, model_path):
    paths = np.array(sorted(map(str, Path("photos").rglob("*.png"))))
    features = ks.embed(paths, "cifar100-cnn")
    np.savez("flat.npz", features=features, paths=paths)
    np.savez("labelled.npz", train_x=features, train_y=np.arange(9) // 3, train_paths=paths, class_names=list("abc"))
    expected = kshot("predict", model_path, "photos")
    for name in ("flat.npz", "labelled.npz"):
        assert kshot("predict", model_path, name).startswith(f"{expected}Files that record no backbone")
    shutil.rmtree("photos")
    assert [record["path"] for record in ks.predict_photos(ks.load_model(model_path), "flat.npz")] == paths.tolist()


def test_sort_finds_moved_photos_and_embeds_a_changed_one_again(kshot, model_path):
    kshot(*EMBED, Path("new").absolute(), "-o", "laptop/new.npz")
    Path("new").rename("laptop/new")
    shutil.copy("photos/<b>tea/0-0.png", "laptop/new/crème/1-0.png")
    Path("laptop/new/=1+1/1-1.png").unlink()
    output = kshot("sort", model_path, "laptop/new.npz", "-o", "stored", "--confidence", 0, status=1)
    assert "changed since they were embedded: 1" in output
    assert "Cannot sort laptop/new/=1+1/1-1.png" in output
    kshot("sort", model_path, "laptop/new", "-o", "expected", "--confidence", 0)
    assert list_sorted("stored") == list_sorted("expected")
    assert len(list_sorted("stored/_b_tea")) == 3


def test_sort_moves_the_photos_of_a_list_repeatably(kshot, model_path):
    names = list_sorted("new")
    Path("list.txt").write_text("\n".join(f"new/{name}" for name in names))
    for _ in range(2):
        kshot("sort", model_path, "list.txt", "-o", "out", "--move", "--confidence", 0)
        assert len(list_sorted("out")) == 6
    kshot("sort", "--undo", "out")
    assert list_sorted("new") == names


def test_count_groups_absent_photos_by_their_stored_dates(kshot, model_path):
    exif = Image.Exif()
    exif[ExifTags.Base.DateTime] = "2024:05:06 07:08:09"
    Image.open("new/crème/1-0.png").save("new/crème/dated.jpg", exif=exif)
    expected = kshot("count", model_path, "new", "--by", "date")
    kshot(*EMBED, "new", "-o", "new.npz")
    shutil.rmtree("new")
    assert "2024-05-06" in expected
    assert kshot("count", model_path, "new.npz", "--by", "date") == expected


def test_tables_of_boxes_round_trip(kshot, model_path):
    boxes = [(f"new/{name}", 0, top, 40, top + 20) for name in list_sorted("new") for top in (0, 20)]
    write_table("boxes.csv", ["path", "xmin", "ymin", "xmax", "ymax"], boxes)
    regions = [Region(path, box) for path, *box in boxes]
    kshot(*EMBED, "boxes.csv", "-o", "boxes.npz")
    assert open_embedding_file(Path("boxes.npz")).names.tolist() == list(map(str, regions))
    for name in ("out.csv", "out.json", "out.csv", "out.json"):
        kshot("predict", model_path, "boxes.npz", "-o", name)
    assert [(record["path"], *record["box"]) for record in json.loads(Path("out.json").read_text())] == boxes
    assert ks.predict_photos(ks.load_model(model_path), "out.csv").paths == regions

    for command in (("suggest", "boxes.csv", "--model", model_path), ("audit", model_path, "boxes.npz")):
        kshot(*command, "-n", 12, "-o", "table.csv", "--force")
        rows = read_label_rows("table.csv", print)
        assert {Region(row.path, row.get_pixel_box()) for row in rows} == set(regions)
    cells = ([row.path, Path(row.path).parent.name, *row.get_pixel_box()] for row in rows)
    write_table("table.csv", ["path", "label", "xmin", "ymin", "xmax", "ymax"], cells)
    Path("table.csv").write_text(Path("table.csv").read_text().replace('"crème",0,20', '"<b>tea",0,20'))
    kshot("sort", model_path, "boxes.csv", "--audit", "table.csv", "-o", "sorted")
    assert [name.split("/")[0] for name in list_sorted("sorted")] == sorted(["_b_tea", "=1+1", "_doubtful"] * 2)
    assert "cannot be moved" in kshot("sort", model_path, "boxes.csv", "--move", "-o", "moved", status=2)


def test_predict_photos_takes_no_upload_for_a_list(kshot, model_path):
    Path("upload").write_text("new")
    assert list(ks.predict_photos(ks.load_model(model_path), "upload").unreadable) == [Path("upload")]
    assert kshot("predict", model_path, "upload") == kshot("predict", model_path, "new")


@pytest.mark.skipif(sys.platform == "win32", reason="The launcher is a Bash script.")
def test_launcher_gives_each_task_its_shard(kshot, model_path):
    Path("python").write_text('#!/bin/sh\nprintf "%s\\n" "$KSHOT_EMBEDDINGS_CACHE_DIR" "$@"\n')
    Path("python").chmod(0o755)

    def launch_task(index, count, maximum, **variables):
        array = {"ID": index, "COUNT": count, "MAX": maximum}
        variables |= {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in array.items()}
        environment = os.environ | variables | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
        command = [LAUNCHER, "my parts", "new", "--model", "shop.kshot"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    for task in (launch_task(1, 2, 2), launch_task(2, 1, 2, SHARD_COUNT="2")):
        cache, _, module, *arguments = task.stdout.splitlines()
        assert (Path(cache).parent.name, module) == ("my parts", "kshot_jax.cli")
        kshot(*arguments)
    assert kshot("predict", model_path, *Path("my parts").glob("part*.npz")) == kshot("predict", model_path, "new")
    assert launch_task(2, 1, 2).returncode == 2
