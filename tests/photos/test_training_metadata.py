"""`metadata.csv`, loaded by Hugging Face's `datasets` library."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kshot_jax.data.label_tables import read_label_rows, write_table
from kshot_jax.photos.sort_plan import Decision, SortPlan, merge_decisions
from kshot_jax.photos.sorted_files import compute_file_hash
from kshot_jax.photos.sorting import sort_predictions


@pytest.fixture
def load_rows(monkeypatch, tmp_path):
    """Return the rows that ImageFolder loads, by the path of each image."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def load(**location):
        splits = datasets.load_dataset("imagefolder", cache_dir=str(tmp_path / "cache"), **location)
        assert list(splits) == ["train"]
        return {Path(row["image"].filename).relative_to(tmp_path).as_posix(): row for row in splits["train"]}

    return load


def sort_files(decisions, source="in", **options):
    Path(source).mkdir(exist_ok=True)
    files = {}
    for index in range(len(decisions)):
        Image.new("RGB", (8, 8), (index, len(source), 0)).save(path := Path(source, f"{source}{index}.png"))
        files[path] = compute_file_hash(path)
    plan = SortPlan(sorted({d.label for d in decisions}), dict(zip(files.values(), decisions, strict=True)))
    return sort_predictions(plan, files, Path("out"), **options)


def test_predict_writes_metadata_that_image_folder_loads(kshot, model_path, load_rows):
    shutil.copytree("photos", "new", dirs_exist_ok=True)
    for _ in range(2):
        kshot("predict", model_path, "new", "-o", "new/metadata.csv")
    rows = load_rows(data_dir="new")
    assert len(rows) == 15
    for name, row in rows.items():
        assert row["label"].removeprefix("'") == Path(name).parent.name
        assert row["label_source"] == ("person" if Path(name).name.startswith("0") else "model")
        np.testing.assert_array_equal(row["image"], Image.open(name))
    assert "lacks photos/" in kshot("predict", model_path, "photos", "-o", "new/metadata.csv", status=2)
    Path("new/metadata.csv").write_text(Path("new/metadata.csv").read_text().replace('"model"', '"person"'))
    assert "was edited" in kshot("predict", model_path, "new", "-o", "new/metadata.csv", status=2)


def test_sort_names_the_source_of_each_label(kshot, model_path, load_rows, write_photos):
    write_photos(Path("photos"), ["=1+1", "<b>tea", "crème"], 14, seed=2)
    kshot("audit", model_path, "photos", "-n", 20, "-o", "audit.csv")
    paths = [row.path for row in read_label_rows("audit.csv", print)]
    write_table("audit.csv", ["path", "label"], ([path, Path(path).parent.name] for path in paths))
    kshot("sort", model_path, "photos", "-o", "out", "--metadata", "--audit", "audit.csv", "--max-error", 0.3)
    sources = [row["label_source"] for row in load_rows(data_dir="out").values()]
    assert (sources.count("person"), sources.count("audit")) == (29, 22)
    assert sorted({row.label for row in read_label_rows("out/metadata.csv", print)}) == ["<b>tea", "=1+1", "crème"]
    kshot("sort", "--undo", "out")
    assert not list(Path("out").glob("*metadata*"))


def test_sort_predictions_revises_metadata(kshot, load_rows):
    decisions = [Decision("cat", "model", 0.9), Decision("train", "model", 0.8), Decision("cat", "doubtful", 0.5)]
    messages = []
    sort_files(decisions, metadata=True, notify=messages.append)
    assert "data_files=" in messages[0]
    sort_files([Decision("dog", "audit")], source="other")
    Path("out/cat/in0.png").rename("out/train/in0.png")
    sort_files(decisions)
    rows = load_rows(data_files="out/**")
    assert {name: (row["label"], row["label_source"]) for name, row in rows.items()} == {
        "out/dog/other0.png": ("dog", "audit"),
        "out/train/in0.png": ("train", "person"),
        "out/train/in1.png": ("train", "model"),
    }


def test_sort_keeps_edited_metadata(kshot, model_path):
    sort_files([Decision("cat", "model")], metadata=True)
    edited = Path("out/metadata.csv").read_text().replace('"cat"', '"dog"')
    Path("out/metadata.csv").write_text(edited)
    assert "was edited" in kshot("sort", model_path, "new", "-o", "out", "--metadata", status=2)
    assert "Kept, since edited" in kshot("sort", "--undo", "out", status=1)
    assert Path("out/metadata.csv").read_text() == edited


@pytest.mark.parametrize(
    ("other", "status"),
    [(("cat", "doubtful"), "model"), (("dog", "doubtful"), "doubtful"), (("cat", "unknown"), "doubtful")],
)
def test_merge_decisions_accepts_only_agreeing_boxes(other, status):
    assert merge_decisions([Decision(*other, 0.5), Decision("cat", "model", 0.9)]) == Decision("cat", status, 0.9)
