import io
import os
import sys
from pathlib import Path

import pytest

from kshot_jax.data.path_lists import read_path_list
from kshot_jax.data.regions import Region
from kshot_jax.errors import InputError

NAMES = ["photos/a b/1.jpg", "photos/crème, 5%/#2.jpg", "photos/l'été/3.PNG"]
FORMATS = {
    "find": lambda paths: "".join(f"./{name}\n" for name in NAMES).encode(),
    "find -print0": lambda paths: "\0".join(NAMES).encode(),
    "dir /s /b": lambda paths: "".join("D:\\data\\" + name.replace("/", "\\") + "\r\n" for name in NAMES).encode(),
    "PowerShell": lambda paths: "".join(
        f"{line:<200}\r\n" for line in ["", "FullName", "---", *map(str, paths)]
    ).encode("utf-16"),
    "relative backslashes": lambda paths: "\r".join(NAMES).replace("/", "\\").encode("utf-8-sig"),
    "quotes": lambda paths: "\n\n".join(f'  "{path}" ' for path in paths).encode(),
    "URLs": lambda paths: "\r\n".join(["# a comment", *(path.as_uri() for path in paths)]).encode(),
    "repeats": lambda paths: "\n".join([*NAMES, *map(str, paths), *NAMES]).encode(),
    "directories": lambda paths: b"photos/a b\n" + "\n".join(name.rpartition("/")[0] for name in NAMES).encode(),
    "find without a filter": lambda paths: "\n".join(map(str, sorted(Path().rglob("*")))).encode(),
}


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [*NAMES, "photos/Thumbs.db", "photos/a b/._1.jpg", "photos/notes.md", "list.txt"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    return [tmp_path / name for name in NAMES]


def read_absolute(path, notify=print, **options):
    return [Path(os.path.abspath(item)) for item in read_path_list(Path(path), notify, **options)]


@pytest.mark.parametrize("name", FORMATS)
def test_read_path_list_gives_the_same_images_for_every_format(paths, name):
    Path("list.txt").write_bytes(FORMATS[name](paths))
    assert read_absolute("list.txt") == paths


def test_read_path_list_starts_from_the_list_or_the_working_directory(paths, monkeypatch):
    Path("lists").mkdir()
    Path("lists/here.txt").write_text("\n".join(NAMES))
    Path("lists/beside.txt").write_text("\n".join(f"../{name}" for name in NAMES))
    assert read_absolute("lists/here.txt") == paths
    assert read_absolute("lists/beside.txt") == paths
    monkeypatch.chdir("lists")
    assert read_absolute("here.txt", images="..") == paths


def test_read_path_list_refuses_a_path_that_exists_in_both_directories(paths):
    Path("other/photos/a b").mkdir(parents=True)
    Path("other", NAMES[0]).write_text("another photo")
    Path("other/list.txt").write_text(NAMES[0])
    with pytest.raises(InputError, match="one file in other and another in the working directory"):
        read_absolute("other/list.txt")


def test_read_path_list_keeps_missing_images_and_reports_other_lines(paths):
    Path("list.txt").write_text(f"{NAMES[0]}\nphotos/a b/3.PNG\nphotos/notes.md\n{NAMES[2]}#xywh=1,2,3,4")
    messages = []
    items = read_path_list(Path("list.txt"), messages.append)
    assert items == [Path(NAMES[0]), Path("photos/a b/3.PNG"), Region(NAMES[2], (1, 2, 4, 6))]
    assert messages == ["Lines of list.txt that are not images, left out: photos/notes.md"]


def test_read_path_list_reads_standard_input(paths, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(NAMES).encode())))
    assert read_absolute("-") == paths


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n \n", "lists no path"), (b"Dear all", "No line of"), ("\n".join(NAMES).encode("cp850"), "chcp 65001")],
)
def test_read_path_list_refuses_other_text(paths, content, message):
    Path("list.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_absolute("list.txt")
