"""Sorting and undoing on text files that stand for photos: file_operations, sort_undo, sorted_files and the record."""

import contextlib
import errno
import json
import os
import shutil
import tempfile
import zlib
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from kshot_jax.errors import InputError
from kshot_jax.io.formats.sort_record import RECORD_NAME
from kshot_jax.photos.sort_plan import Decision, SortPlan
from kshot_jax.photos.sort_undo import undo_sort
from kshot_jax.photos.sorted_files import compute_file_hash
from kshot_jax.photos.sorting import find_collection_files, sort_predictions

PHOTOS = {"a/1.jpg": "one", "b/1.jpg": "two", "c/1.JPG": "three", "d/1.jpg": "one", "2.jpg": "four"}
SIDECARS = {"2.jpg.xmp": "four xmp", "2.CR2": "four raw", "b/1.MOV": "two video", "b/1.AAE": "two edits"}
FILES = PHOTOS | SIDECARS
MODES = ["copy", "link", "move"]
VERSION_1_RECORD = Path(__file__).parents[1] / "fixtures" / "sort-record-version-1.json"


def read_files(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file() and not path.name.startswith(".")]
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def write_files(directory, files):
    for name, text in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(text)


def run_sort(mode, label="cat", collection="photos", output="out", notify=print, **options):
    """Sort with the given label, or with the decision that the function `label` returns for a content hash."""
    paths, roots, moved, _ = find_collection_files(collection, Path(output), mode, notify)
    files = {path: compute_file_hash(path) for path in paths}
    decisions = {key: label(key) if callable(label) else Decision(label, "model") for key in files.values()}
    plan = SortPlan(["cat", "dog"], decisions)
    return sort_predictions(plan, files, Path(output), mode, roots=roots, moved=moved, **options)


def run_undo(output="out", collection=None):
    return undo_sort(Path(output), collection and Path(collection))


class Killed(BaseException):
    pass


@contextlib.contextmanager
def inject_faults(step_limit=None, is_cross_device=False):
    """Raise Killed at the file operation after `step_limit`, and optionally refuse renames out of a top directory."""
    step_count = 0

    def wrap(operation):
        def run_step(path, *arguments, **options):
            nonlocal step_count
            step_count += 1
            if step_limit is not None and step_count > step_limit:
                raise Killed
            if is_cross_device and operation.__name__ == "rename":
                sides = {any(part.startswith("out") for part in file.parts) for file in (path, *arguments)}
                if len(sides) == 2:
                    raise OSError(errno.EXDEV, "another file system")
            return operation(path, *arguments, **options)

        return run_step

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("rename", "unlink", "replace", "symlink_to"):
            patch.setattr(Path, name, wrap(getattr(Path, name)))
        yield


@pytest.fixture(autouse=True)
def collection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    write_files("photos", FILES)


@pytest.mark.parametrize("mode", MODES)
def test_sort_predictions_numbers_a_photo_and_its_sidecars_alike(mode):
    write_files("out", {"cat/2.jpg": "foreign"})
    for _ in range(2):
        assert run_sort(mode).counts == {"cat": 5, "dog": 0}
    assert read_files("out/cat") == {
        "2.jpg": "foreign",
        "2 (2).jpg": "four",
        "2 (2).jpg.xmp": "four xmp",
        "2 (2).CR2": "four raw",
        "1.jpg": "one",
        "1 (2).jpg": "two",
        "1 (2).MOV": "two video",
        "1 (2).AAE": "two edits",
        "1 (3).JPG": "three",
        "1 (4).jpg": "one",
    }
    assert read_files("photos") == ({} if mode == "move" else FILES)
    assert Path("out/cat/1.jpg").is_symlink() == (mode == "link")
    result = run_undo()
    assert (result.photo_count, result.problems) == (5, [])
    assert read_files("photos") == FILES
    assert read_files("out") == {"cat/2.jpg": "foreign"}


def test_sort_predictions_keeps_a_sidecar_away_from_another_photo_of_its_stem():
    write_files("cards", {"a/x.heic": "a", "a/x.mov": "a video", "a/x.jpg": "a jpeg", "b/x.png": "b"})
    run_sort("move", collection="cards")
    assert read_files("out/cat") == {"x.heic": "a", "x.mov": "a video", "x.jpg": "a jpeg", "x (2).png": "b"}


@pytest.mark.parametrize("mode", MODES)
def test_sort_predictions_keeps_paths(mode):
    run_sort(mode, keep_paths=True)
    assert read_files("out/cat") == FILES
    run_sort(mode, "dog", keep_paths=True)
    assert read_files("out") == {f"dog/{name}": text for name, text in FILES.items()}
    assert not Path("out/cat").exists()


def test_sort_predictions_keeps_the_names_of_several_collections():
    run_sort("copy", collection=["photos/a", "photos/c"], keep_paths=True)
    assert read_files("out") == {"cat/a/1.jpg": "one", "cat/c/1.JPG": "three"}


@pytest.mark.parametrize("mode", ["copy", "link"])
@pytest.mark.parametrize("change", [os.rename, shutil.copytree])
def test_sort_predictions_recognises_a_renamed_or_copied_collection(mode, change):
    run_sort(mode)
    expected = read_files("out")
    change("photos", "renamed")
    run_sort(mode, collection="renamed")
    assert read_files("out") == expected
    assert run_undo().problems == []
    assert read_files("out") == {}


@pytest.mark.parametrize("mode", MODES)
def test_sort_predictions_leaves_a_photo_where_a_person_moved_it(mode):
    run_sort(mode)
    Path("out/dog").mkdir()
    os.rename("out/cat/2.jpg", "out/dog/rex.jpg")
    for _ in range(2):
        result = run_sort(mode)
        assert (result.counts, result.pinned) == ({"cat": 4, "dog": 1}, 1)
    assert read_files("out/dog") == {"rex.jpg": "four", "rex.jpg.xmp": "four xmp", "rex.CR2": "four raw"}
    assert run_undo().problems == []
    assert read_files("photos") == FILES


def test_sort_predictions_keeps_an_edited_copy():
    run_sort("copy")
    Path("out/cat/1.jpg").write_text("edited")
    run_sort("copy", "dog")
    assert read_files("out/cat") == {"1.jpg": "edited"}
    assert sorted(read_files("out/dog").values()) == sorted(FILES.values())


def test_sort_predictions_refreshes_only_unedited_copies_of_sidecars():
    run_sort("copy")
    write_files("photos", {"2.jpg.xmp": "new xmp", "2.CR2": "new raw"})
    write_files("out", {"cat/2.CR2": "edited raw", "cat/2.txt": "caption"})
    run_sort("copy", "dog")
    files = read_files("out/dog")
    assert (files["2.jpg.xmp"], files["2.CR2"], files["2.txt"]) == ("new xmp", "edited raw", "caption")
    run_undo()
    assert read_files("out") == {"dog/2.CR2": "edited raw", "dog/2.txt": "caption"}


@pytest.mark.parametrize("is_collection_deleted", [False, True])
def test_sort_predictions_revises_moved_photos(is_collection_deleted):
    run_sort("move")
    write_files("out", {"cat/2.jpg": "rotated", "cat/2.txt": "caption"})
    if is_collection_deleted:
        shutil.rmtree("photos")
    assert run_sort("move", "dog").counts == {"cat": 0, "dog": 5}
    assert not Path("out/cat").exists()
    assert run_undo().problems == []
    assert read_files("photos") == FILES | {"2.jpg": "rotated", "2.txt": "caption"}


def test_sort_predictions_leaves_another_collection_alone():
    run_sort("move")
    write_files("card", {"2.jpg": "four"})
    assert run_sort("move", "dog", collection="card").counts == {"cat": 0, "dog": 1}
    run_undo()
    assert (read_files("photos"), read_files("card")) == (FILES, {"2.jpg": "four"})


@pytest.mark.parametrize("output", ["photos", "photos/out", "."])
@pytest.mark.parametrize("mode", ["copy", "move"])
def test_sort_predictions_accepts_nested_directories(output, mode):
    for label in ("cat", "dog"):
        run_sort(mode, label, output=output)
    assert sorted(read_files(Path(output, "dog")).values()) == sorted(FILES.values())
    assert run_undo(output).problems == []
    assert read_files(".") == {f"photos/{name}": text for name, text in FILES.items()}


def test_find_collection_files_skips_the_copies_of_another_sort():
    run_sort("copy", output="photos/first")
    assert run_sort("copy", output="photos/second").counts["cat"] == 5


def test_find_collection_files_follows_no_link_for_a_move():
    write_files("archive", {"9.jpg": "nine", "8.jpg": "eight"})
    Path("photos/linked").symlink_to("../archive")
    Path("photos/0 alias").symlink_to("a")
    Path("photos/8.jpg").symlink_to("../archive/8.jpg")
    messages = []
    assert run_sort("move", notify=messages.append).counts["cat"] == 5
    assert read_files("archive") == {"9.jpg": "nine", "8.jpg": "eight"}
    assert "linked/9.jpg" in messages[-1]
    assert run_sort("copy", output="copies").counts["cat"] == 3


def test_transfer_files_refuses_a_linked_class_directory():
    Path("out").mkdir()
    Path("out/cat").symlink_to("../photos")
    with pytest.raises(InputError, match="symbolic link"):
        run_sort("copy")


def test_transfer_files_reports_a_failure_and_continues():
    write_files("out", {"dog": "a file, not a directory"})
    four = compute_file_hash(Path("photos/2.jpg"))
    result = run_sort("move", lambda key: Decision("dog" if key == four else "cat", "model"))
    assert list(result.failures) == [Path("photos/2.jpg").resolve()]
    assert set(read_files("photos")) == {"2.jpg", "2.jpg.xmp", "2.CR2"}


@pytest.mark.parametrize(("mode", "is_cross_device"), [("copy", False), ("move", False), ("move", True)])
@pytest.mark.parametrize("killed_run", ["sort", "second sort", "undo"])
def test_transfer_files_survives_a_kill_at_every_step(mode, is_cross_device, killed_run):
    for step_limit in range(100):
        is_finished = False
        if killed_run != "sort":
            run_sort(mode, "dog")
        with inject_faults(step_limit, is_cross_device):
            run_undo() if killed_run == "undo" else run_sort(mode)
            is_finished = True
        if step_limit % 2:
            run_sort(mode)
            assert sorted(read_files("out/cat").values()) == sorted(FILES.values())
        if Path("out", RECORD_NAME).exists():
            assert run_undo().problems == []
        assert read_files("photos") == FILES
        assert read_files("out") == {}
        if is_finished:
            break
    assert len(FILES) < step_limit < 99
    assert not list(Path().rglob("*.partial"))


def test_undo_sort_finds_photos_in_a_renamed_directory():
    run_sort("move")
    os.rename("out/cat", "out/to review")
    write_files("out", {"to review/2.jpg": "rotated"})
    assert run_undo().problems == []
    assert read_files("photos") == FILES | {"2.jpg": "rotated"}
    assert not Path("out", RECORD_NAME).exists()


def test_undo_sort_keeps_the_record_until_every_photo_is_back():
    run_sort("move")
    os.rename("out/cat/1.jpg", "elsewhere.jpg")
    for _ in range(2):
        assert "Not found" in run_undo().problems[0]
    os.rename("elsewhere.jpg", "out/found.jpg")
    assert run_undo().problems == []
    assert read_files("photos") == FILES


def test_undo_sort_accepts_a_photo_that_a_person_moved_back():
    run_sort("move")
    os.rename("out/cat/1 (3).JPG", "photos/mine.jpg")
    assert run_undo().problems == []


@pytest.mark.parametrize("output", ["out", "photos/out"])
def test_undo_sort_returns_photos_from_a_moved_output_directory(output):
    run_sort("move", output=output)
    Path("archive/photos").mkdir(parents=True)
    os.rename(output, "archive/out")
    assert run_undo("archive/out").collections == [Path("photos").resolve()]
    assert read_files("photos") == FILES


@pytest.mark.parametrize("change", [os.rename, shutil.copytree])
def test_undo_sort_follows_a_collection_that_moved_with_the_output(change):
    write_files("project/photos", FILES)
    run_sort("move", collection="project/photos", output="project/out")
    change("project", "other")
    assert run_undo("other/out").problems == []
    assert read_files("other/photos") == FILES


def test_undo_sort_follows_a_renamed_collection_that_holds_the_output():
    run_sort("move", output="photos/out")
    os.rename("photos", "renamed")
    run_undo("renamed/out")
    assert read_files("renamed") == FILES


@pytest.mark.parametrize("mode", ["copy", "move"])
def test_undo_sort_asks_for_a_collection_that_is_gone(mode):
    write_files("card/photos", FILES)
    run_sort(mode, collection="card/photos")
    os.rename("card", "disk")
    assert "--to" in run_undo().problems[0]
    assert len(read_files("out")) == len(FILES)
    assert run_undo(collection="disk/photos").problems == []
    assert read_files("disk/photos") == FILES


def test_undo_sort_overwrites_nothing():
    run_sort("move")
    write_files("photos", {"2.jpg": "new"})
    assert "2 (2).jpg" in run_undo().problems[0]
    files = read_files("photos")
    assert (files["2.jpg"], files["2 (2).jpg"], files["2 (2).CR2"]) == ("new", "four", "four raw")


def test_undo_sort_keeps_the_last_copy():
    run_sort("copy")
    write_files("photos", {"c/1.JPG": "edited"})
    os.rename("photos/2.jpg", "photos/a/renamed.jpg")
    assert run_undo().photo_count == 4
    assert list(read_files("out").values()) == ["three"]


@pytest.fixture
def version_1_files():
    """The files as 0.2.0 left them when it wrote the fixture; returns the collection before that sort."""
    shutil.rmtree("photos")
    write_files("photos", {"2.jpg": "four", "3.jpg": "five"})
    write_files("sorted", {"cat/1.jpg": "one", "cat/1 (2).jpg": "two", "_doubtful/dog/thé.JPG": "three"})
    write_files("sorted", {"_unknown/2.jpg": "four"})
    Path("sorted/dog").mkdir()
    Path("sorted/dog/3.jpg").symlink_to(Path("photos/3.jpg").resolve())
    shutil.copy(VERSION_1_RECORD, Path("sorted", RECORD_NAME))
    return {"a/1.jpg": "one", "b/1.jpg": "two", "c/thé.JPG": "three", "2.jpg": "four", "3.jpg": "five"}


@pytest.mark.parametrize("is_sorted_again", [False, True])
def test_load_sort_record_reads_version_1(version_1_files, is_sorted_again):
    if is_sorted_again:
        assert run_sort("copy", "dog", output="sorted").counts == {"cat": 0, "dog": 5}
    assert run_undo("sorted").photo_count == 5
    assert read_files("photos") == version_1_files
    assert read_files("sorted") == {}


def test_undo_sort_invents_no_collection_for_a_moved_version_1_record(version_1_files):
    Path("archive").mkdir()
    os.rename("sorted", "archive/sorted")
    for _ in range(2):
        assert "--to" in run_undo("archive/sorted").problems[0]
    assert os.listdir("archive") == ["sorted"]
    run_undo("archive/sorted", collection="photos")
    assert read_files("photos") == version_1_files


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "upgrade"),
        ({"files": [{}]}, "damaged"),
        ({"files": [{"from": "x", "to": "../photos/2.jpg", "sha256": "", "how": "move"}]}, "outside"),
    ],
)
def test_load_sort_record_rejects_invalid_records(change, message):
    write_files("out", {RECORD_NAME: json.dumps({"version": 1} | change)})
    with pytest.raises(InputError, match=message):
        run_undo()


step_limits = st.none() | st.integers(0, 30)


class SortStateMachine(RuleBasedStateMachine):
    """Interleaves sorts and undos, which may be killed, with a person's moves and renames."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir=".")).resolve()
        self.collection = self.root / "photos"
        self.output = self.root / "out"
        self.pinned = {}
        self.name_count = 0
        write_files(self.collection, FILES)

    def create_name(self, prefix):
        self.name_count += 1
        return f"{prefix}{self.name_count}"

    def list_sorted(self, pattern):
        return sorted(self.output.rglob(pattern, case_sensitive=False))

    def check_no_file_lost_or_duplicated(self):
        expected = Counter(FILES.values())
        paths = [path for path in self.root.rglob("[!.]*") if path.is_file() and not path.is_symlink()]
        assert Counter(path.read_text() for path in paths) >= expected
        assert Counter(read_files(self.output).values()) <= expected

    @rule(mode=st.sampled_from(MODES), seed=st.integers(0, 3), step_limit=step_limits, is_cross_device=st.booleans())
    def sort(self, mode, seed, step_limit, is_cross_device):
        def decide(key):
            number = zlib.crc32(f"{key}{seed}".encode())
            return Decision(["cat", "dog"][number % 2], ["model", "doubtful", "unknown"][number % 3])

        with inject_faults(step_limit, is_cross_device):
            assert run_sort(mode, decide, self.collection, self.output).failures == {}
            files = read_files(self.output)
            assert sorted(files.values()) == sorted(FILES.values())
            paths = {text: Path(name) for name, text in files.items()}
            assert paths["four raw"].with_suffix(".jpg") == paths["four"]
            assert all(paths[text].parent.name == directory for text, directory in self.pinned.items())
        self.check_no_file_lost_or_duplicated()

    @precondition(lambda self: (self.output / RECORD_NAME).exists())
    @rule(step_limit=step_limits, is_cross_device=st.booleans())
    def undo(self, step_limit=None, is_cross_device=False):
        self.pinned.clear()
        with inject_faults(step_limit, is_cross_device):
            assert undo_sort(self.output, self.collection if self.collection.name != "photos" else None).problems == []
            assert read_files(self.collection) == FILES
            assert self.list_sorted("[!.]*.*") == []
        self.check_no_file_lost_or_duplicated()

    @precondition(lambda self: self.list_sorted("*.jpg"))
    @rule(index=st.integers(0, 4), is_renamed=st.booleans())
    def move_photo(self, index, is_renamed):
        paths = self.list_sorted("*.jpg")
        path = paths[index % len(paths)]
        directory = self.output / self.create_name("class")
        directory.mkdir()
        if not path.exists():  # A dangling link, of unknown content.
            self.pinned.clear()
        elif path.read_text() != "one":
            self.pinned[path.read_text()] = directory.name
        path.rename(directory / ("renamed.jpg" if is_renamed else path.name))

    @precondition(lambda self: self.list_sorted("*.jpg"))
    @rule(index=st.integers(0, 4))
    def rename_class_directory(self, index):
        paths = self.list_sorted("*.jpg")
        directory = paths[index % len(paths)].parent
        name = self.create_name("class")
        directory.rename(directory.with_name(name))
        self.pinned = {text: name if old == directory.name else old for text, old in self.pinned.items()}

    @precondition(lambda self: self.output.exists())
    @rule()
    def move_output(self):
        parent = self.root / self.create_name("parent")
        parent.mkdir()
        self.output = self.output.rename(parent / self.create_name("out"))

    @rule()
    def rename_collection(self):
        self.collection = self.collection.rename(self.root / self.create_name("photos"))

    def teardown(self):
        if (self.output / RECORD_NAME).exists():
            self.undo()
        assert read_files(self.collection) == FILES


TestSortStateMachine = SortStateMachine.TestCase
TestSortStateMachine.settings = settings(
    max_examples=40,
    stateful_step_count=12,
    phases=[Phase.generate],
    report_multiple_bugs=False,
)
