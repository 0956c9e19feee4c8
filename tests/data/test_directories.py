import os
import subprocess
import sys
import unicodedata

import pytest
from PIL import Image

from kshot_jax import InputError
from kshot_jax.data.directories import find_images, load_directory, scan_classes
from kshot_jax.data.tables.records import TableOptions


def scan(project, prefer=("train",), **options):
    result = scan_classes(project.root, project.messages.append, prefer, TableOptions(**options))
    return {
        path.relative_to(project.root).as_posix(): label
        for path, label in zip(result.paths, result.labels, strict=True)
    }


def test_scan_classes_reports_everything_skipped(project):
    decomposed = unicodedata.normalize("NFD", "crème brûlée")
    project.create_files("fruit/apple/1.JPG", "fruit/pear/a b.jpeg", f"{decomposed}/x.png", ".22 calibre/a.jpg")
    project.create_files("fruit/apple/._1.JPG", "fruit/.DS_Store", "fruit/pear/Thumbs.db", "__MACOSX/a.jpg")
    project.create_files(".thumbnails/a.jpg", "fruit/apple/.trashed.jpg", "loose.jpg", "tea/notes.txt")
    project.create_files("_unknown/a.jpg", "_doubtful/cat/a.jpg", "no_label/a.jpg")
    (project.root / "fruit/loop").symlink_to(project.root)
    assert list(scan(project).values()) == [".22 calibre", "crème brûlée", "fruit/apple", "fruit/pear"]
    assert project.messages == [
        f"Not images, left out: tea/notes.txt (1 file in {project.root}: 1 .txt)",
        "Hidden by a leading dot, left out: .thumbnails, fruit/apple/.trashed.jpg",
        "Directories of photos without a class, left out: _doubtful/cat/ (1 photo), _unknown/ (1 photo), "
        "no_label/ (1 photo)",
        "Empty classes, left out: tea",
        "Photos in no class's directory, left out: loose.jpg",
    ]


def test_find_images_recognizes_content(tmp_path):
    names = ["photo", "photo 2024.05.01", "saved.jpg_large", "scan.dat"]
    for name, image_format in zip([*names, "camera.NEF"], ["JPEG", "JPEG", "WEBP", "TIFF", "TIFF"], strict=True):
        Image.new("RGB", (8, 8)).save(tmp_path / name, format=image_format)
    (tmp_path / "README").write_text("BMW notes")
    (tmp_path / "clip.mp4").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(40))
    os.mkfifo(tmp_path / "pipe")
    messages = []
    assert find_images(tmp_path, messages.append) == [tmp_path / name for name in names]
    assert "README, camera.NEF, clip.mp4, pipe (4 files" in messages[0]


def test_find_images_does_not_report_sidecars(project):
    project.create_files("a.jpg", "a.xmp", "b.xmp")
    find_images(project.root, project.messages.append, lambda paths: {p: [p.with_suffix(".xmp")] for p in paths})
    assert "left out: b.xmp (1 file" in project.log


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["train/cat", "train/dog", "test/cat", "val/cat"], ["cat", "dog"]),
        (["Training/cat", "Training/dog", "Validation/cat", "extra/cow"], ["cat", "dog"]),
        (["train/cat", "train/dog", "test"], ["cat", "dog"]),
        (["train/cat", "train/dog"], ["cat", "dog"]),
        (["training_set/cat", "training_set/dog", "test_set/cat"], ["cat", "dog"]),
        (["seg_train/seg_train/cat", "seg_train/seg_train/dog", "seg_test/seg_test/cat"], ["cat", "dog"]),
        (["archive/train/cat", "archive/train/dog", "archive/test/cat"], ["cat", "dog"]),
        (["cat/train", "cat/test", "dog/train", "dog/test"], ["cat", "dog"]),
        (["car", "test", "train"], ["car", "test", "train"]),
        (["car/van", "train/steam"], ["car/van", "train/steam"]),
        (["road/car", "rail/train"], ["rail/train", "road/car"]),
    ],
)
def test_scan_classes_distinguishes_parts_from_classes(project, directories, expected):
    project.create_files(*(f"{directory}/0.jpg" for directory in directories))
    assert list(scan(project).values()) == expected


def test_scan_classes_reports_unused_parts(project):
    project.create_files("train/cat/0.jpg", "train/dog/0.jpg", "test/cat/0.jpg", "extra/cow/0.jpg")
    scan(project)
    assert "Took train/ (2 photos); left out extra/ (1 photo), test/ (1 photo)." in project.log


TABLES = {
    "metadata.csv": "file_name,label\na.jpg,cat\nb.jpg,dog\n",
    "metadata.jsonl": '{"file_name": "a.jpg", "breed": "cat"}\n{"file_name": "b.jpg", "breed": "dog"}\n',
    "_classes.csv": "filename, cat, dog\na.jpg, 1, 0\nb.jpg, 0, 1\n",
    "annotations.xml": '<annotations><image name="a.jpg"><tag label="cat"/></image>'
    '<image name="b.jpg"><tag label="dog"/></image></annotations>',
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("part", ["train", "test"])
def test_scan_classes_reads_table_of_each_part(project, name, part):
    for directory in ("train", "test"):
        project.create_files(*(f"{directory}/{stem}.jpg" for stem in "abc"))
        project.write_file(f"{directory}/{name}", TABLES[name])
    assert scan(project, [part]) == {f"{part}/a.jpg": "cat", f"{part}/b.jpg": "dog"}
    assert f"without a label in the table, left out: {part}/c.jpg" in project.log


def test_scan_classes_reads_table_above_parts(project):
    project.create_files("train/a.jpg", "train/b.jpg", "test/a.jpg")
    project.write_file("metadata.csv", "file_name,label\ntrain/a.jpg,cat\ntrain/b.jpg,dog\ntest/a.jpg,dog")
    assert scan(project) == {"train/a.jpg": "cat", "train/b.jpg": "dog"}


def test_scan_classes_uses_directories_beside_captions(project):
    project.create_files("cat/a.jpg", "dog/b.jpg")
    project.write_file("metadata.csv", "file_name,text\ncat/a.jpg,asleep\ndog/b.jpg,running")
    assert scan(project) == {"cat/a.jpg": "cat", "dog/b.jpg": "dog"}


def test_scan_classes_requires_choice_between_columns(project):
    project.create_files("train/a.jpg", "test/a.jpg")
    project.write_file("train/metadata.csv", "file_name,breed,color\na.jpg,pug,tan")
    with pytest.raises(InputError, match="'breed', 'color'"):
        scan(project)
    assert scan(project, label_column="color") == {"train/a.jpg": "tan"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/a.jpg", "test/b.jpg", "labels.csv"], "only test/, train/.* labels.csv, give that table"),
        (["train/a.jpg", "test/b.jpg"], "only test/, train/"),
        (["images/a.jpg", "labels.csv"], "only images/"),
        (["train/a.jpg", "test/b.jpg", "train/metadata.parquet"], "Parquet is not supported"),
        (["a.jpg"], "no class directories"),
    ],
)
def test_scan_classes_rejects_directory_without_classes(project, files, message):
    project.create_files(*files)
    with pytest.raises(InputError, match=message):
        scan(project)


def test_load_directory_divides_examples_of_shared_classes(project):
    project.create_files(*(f"{part}/{name}/0.jpg" for part in ("train", "val") for name in ("ant", "bee")))
    project.create_files("test/Ant/0.jpg", "test/Bee/0.jpg")
    (project.root / "train/cow").mkdir()
    data = load_directory(project.root, project.messages.append)
    assert data.class_names == ("ant", "bee")
    assert data.is_test.tolist() == [False] * 4 + [True] * 2
    assert data.test_classes == ()
    assert "Empty classes, left out: train/cow" in project.messages


def test_load_directory_keeps_class_split(project):
    project.create_files("train/a/0.jpg", "train/d/0.jpg", "val/c/0.jpg", "test/b/0.jpg", "test/e/0.jpg")
    data = load_directory(project.root, project.messages.append)
    assert (data.validation_classes, data.test_classes) == (("c",), ("b", "e"))
    assert not data.is_test.any()


def test_import_does_not_load_numerical_libraries():
    script = (
        "import sys, kshot_jax.data.directories, kshot_jax.data.perceptual_hash;"
        "print(*{'jax', 'scipy', 'sklearn', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
