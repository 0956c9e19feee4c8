import base64

import pytest

from kshot_jax import InputError
from kshot_jax.data.tables.paths import resolve_paths


def resolve(project, *cells, table="labels.csv", images=None):
    (project.root / table).parent.mkdir(parents=True, exist_ok=True)
    found = resolve_paths(cells, project.root / table, images and project.root / images).found
    return [found[cell].resolve().relative_to(project.root).as_posix() if cell in found else None for cell in cells]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("img\\a.jpg", "img/a.jpg"),
        ("IMG/A.JPG", "img/a.jpg"),
        ('"C:\\Users\\me\\img\\a.jpg"', "img/a.jpg"),
        ("/home/nobody/old/img/a.jpg", "img/a.jpg"),
        ("\\\\nas\\share\\img\\a.jpg", "img/a.jpg"),
        ("project/img/a.jpg", "img/a.jpg"),
        ("a.jpg", "img/a.jpg"),
        ("img/a", "img/a.jpg"),
        ("42", "img/00042.png"),
        ("/data/local-files/?d=img%5Ca.jpg", "img/a.jpg"),
        ("http://localhost:8080/data/local-files/?d=me/img/b%20%231.jpg", "img/b #1.jpg"),
        ("/data/local-files/?d=img/c+d.jpg", "img/c+d.jpg"),
        ("/data/local-files/?d=img/b+%231.jpg", "img/b #1.jpg"),
        ("/data/upload/3/0a1b2c3d-b_1.jpg", "img/b #1.jpg"),
        ("/tasks/7/presign/?fileuri=" + base64.urlsafe_b64encode(b"s3://bucket/img/a.jpg").decode(), "img/a.jpg"),
        ("azure-blob://container/a.jpg", "img/a.jpg"),
        ("s3://bucket/img/b #1.jpg", "img/b #1.jpg"),
        ("https://example.com/img/a.jpg?signature=1/2", "img/a.jpg"),
        ("file:///C:/me/img/b%20%231.jpg", "img/b #1.jpg"),
        ("C:\\me\\img\\b #1.jpg", "img/b #1.jpg"),
        ("C:\\me\\img\\e%20f.jpg", "img/e%20f.jpg"),
        ("img/b%20%231.jpg", "img/b #1.jpg"),
    ],
)
def test_resolve_paths_finds_file(project, cell, expected):
    project.create_files("img/a.jpg", "img/a.xmp", "img/b #1.jpg", "img/c+d.jpg", "img/e%20f.jpg", "img/00042.png")
    assert resolve(project, cell) == [expected]


@pytest.mark.parametrize(
    "cell",
    [
        "C:\\p\\holiday\\2.jpg",
        "C:\\p\\holiday\\top.jpg",
        "s3://bucket/holiday/2.jpg",
        "/data/local-files/?d=holiday/2.jpg",
        "holiday/2.jpg",
        "C:\\p\\2025\\camera\\3.jpg",
        "img/2.png",
        "img",
        "nul\0.jpg",
        "x" * 5000,
    ],
    ids=lambda cell: cell[:30].replace("\0", ""),
)
def test_resolve_paths_rejects_contradicted_path(project, cell):
    project.create_files("img/2.jpg", "top.jpg", "2026/camera/3.jpg")
    assert resolve(project, cell) == [None]


def test_resolve_paths_does_not_replace_deleted_file(project):
    project.create_files("1.jpg", "old/2.jpg", "old/project/2.jpg")
    assert resolve(project, "1.jpg", "2.jpg", str(project.root / "2.jpg")) == ["1.jpg", None, None]


def test_resolve_paths_falls_back_to_working_directory(project, monkeypatch):
    project.create_files("img/a.jpg")
    monkeypatch.chdir(project.root)
    assert resolve(project, "img/a.jpg", table="deep/down/labels.csv") == ["img/a.jpg"]


@pytest.mark.parametrize("cell", ["/data/upload/1/0a1b2c3d-a.jpg", "/data/local-files/?d=photos/a.jpg", "photos/a.jpg"])
def test_resolve_paths_searches_sibling_directories(project, cell):
    project.create_files("photos/a.jpg")
    assert resolve(project, cell, table="exports/export.json") == ["photos/a.jpg"]


def test_resolve_paths_ignores_sibling_project(project):
    project.create_files("other/img/a.jpg", "other/b.jpg")
    assert resolve(project, "img/a.jpg", "b.jpg", table="this/labels.csv") == [None, None]


def test_resolve_paths_accepts_identical_copies(project):
    project.create_files("photos/a.jpg")
    project.write_file("sorted/cat/a.jpg", "photos/a.jpg")
    assert resolve(project, "/data/upload/1/0a1b2c3d-a.jpg") == ["photos/a.jpg"]


def test_resolve_paths_lists_different_files_with_same_name(project):
    project.create_files("train/a.jpg", "test/a.jpg")
    problems = resolve_paths(["a.jpg"], project.root / "labels.csv").problems
    assert "matches 2 different files" in problems["a.jpg"]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("labels.csv", ["train_images/1.jpg", "train_images/2.jpg", None]),
        ("testLabels.csv", ["test/1.jpg", None, "test/3.jpg"]),
    ],
)
def test_resolve_paths_matches_kaggle_ids_in_one_part(project, table, expected):
    project.create_files("train_images/1.jpg", "train_images/2.jpg", "test/1.jpg", "test/3.jpg")
    assert resolve(project, "1", "2", "3", table=table) == expected


def test_resolve_paths_prefers_directory_with_every_file(project):
    project.create_files("A/1.jpg", "A/2.jpg", "B/1.jpg")
    assert resolve(project, "1.jpg", "2.jpg") == ["A/1.jpg", "A/2.jpg"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.jpg"], ["img/1.jpg"]),
        (["C:\\holiday\\1.jpg", "C:\\holiday\\cat\\2.jpg"], ["img/1.jpg", "img/cat/2.jpg"]),
        (["x/1.jpg", "y/2.jpg"], ["img/1.jpg", "img/cat/2.jpg"]),
        (["C:\\img\\1.jpg", "C:\\holiday\\2.jpg"], ["img/1.jpg", None]),
    ],
)
def test_resolve_paths_uses_images_directory(project, cells, expected):
    project.create_files("1.jpg", "img/1.jpg", "img/cat/2.jpg")
    assert resolve(project, *cells, images="img") == expected


def test_resolve_paths_rejects_missing_images_directory(project):
    with pytest.raises(InputError, match="--images must be a directory"):
        resolve(project, "a.jpg", images="missing")
