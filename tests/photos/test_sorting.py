import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kshot_jax as ks
from kshot_jax.photos.collection_fit import fit_parsed_collection
from kshot_jax.photos.collection_parser import parse_collection
from kshot_jax.photos.sort_plan import Decision, SortPlan, assign_class_directories
from kshot_jax.photos.sorted_files import compute_file_hash
from kshot_jax.photos.sorting import sort_predictions


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("[!.]*.*"))


@given(st.sets(st.text("./\\: aA_\0", max_size=5), max_size=6))
def test_assign_class_directories_gives_distinct_safe_paths(names):
    names |= {"..", "/etc", "C:\\x", "CON", "_unknown", "_Doubtful/a", "é" * 300, "fruit/apple", "crème"}
    directories = assign_class_directories(names)
    assert len({str(directory).casefold() for directory in directories.values()}) == len(names)
    for directory in directories.values():
        assert not directory.is_absolute()
        assert directory.parts[0].casefold() not in ("_unknown", "_doubtful", "con")
        for part in directory.parts:
            assert not part.startswith(".")
            assert len(os.fsencode(part)) < 256
            assert set(part).isdisjoint("\\:\0")
    assert directories["fruit/apple"] == Path("fruit/apple")
    assert directories["crème"] == Path("crème")


def test_sort_predictions_separates_doubtful_and_unknown_photos(tmp_path):
    files = {}
    decisions = {}
    for status in ("person", "model", "doubtful", "unknown"):
        path = tmp_path / f"{status}.jpg"
        path.write_text(status)
        files[path] = compute_file_hash(path)
        decisions[files[path]] = Decision("cat", status)
    result = sort_predictions(SortPlan(["cat", "dog"], decisions), files, tmp_path / "out")
    expected = ["_doubtful/cat/doubtful.jpg", "_unknown/unknown.jpg", "cat/model.jpg", "cat/person.jpg"]
    assert list_files(tmp_path / "out") == expected
    assert result[:3] == ({"cat": 2, "dog": 0}, 1, 1)


def test_sort_photos_follows_the_collection_posterior(model_path):
    model = ks.load_model(model_path)
    posterior = fit_parsed_collection(parse_collection("new", print), model).posterior
    confidence = np.median(posterior.confidence)
    is_accepted = (posterior.confidence >= confidence) & ~posterior.is_unknown
    result = ks.sort_photos(model, "new", "out", how="link", confidence=confidence)
    assert list(result.counts.values()) == np.bincount(posterior.predicted_indices[is_accepted], minlength=3).tolist()
    assert result.accuracy == posterior.estimate_accuracy(is_accepted)


def test_sort_command_moves_revises_and_undoes(kshot, model_path):
    original = list_files("new")
    output = kshot("sort", model_path, "new", "-o", "new/out", "--move", "--confidence=0", "--keep-paths")
    assert "90% interval" in output
    assert "crème/crème/1-0.png" in list_files("new/out")
    kshot("add", model_path, "--rename", "crème", "cream")
    kshot("sort", model_path, "new", "-o", "new/out", "--move", "--confidence=0")
    assert list_files("new/out/cream") == ["1-0.png", "1-1.png"]
    assert ": 6." in kshot("sort", "--undo", "new/out")
    assert list_files("new") == original


def test_sort_command_files_labelled_photos_by_label_and_reports_unreadable_ones(kshot, model_path):
    Path("photos/broken.jpg").write_text("no image")
    assert "broken.jpg" in kshot("sort", model_path, "photos", "-o", "out", "--confidence=1", status=1)
    assert list_files("out/crème") == list_files("photos/crème")
    assert len(list_files("out")) == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new"], "-o DIR"),
        (["new", "-o", "out", "--move", "--link"], "not both"),
        (["new", "-o", "out", "--confidence=80"], "confidence must be"),
        (["new", "-o", "out", "--max-error=0.05"], "need --audit"),
        (["new", "-o", "shop.kshot"], "must be a directory"),
        (["absent", "-o", "out"], "absent"),
    ],
)
def test_sort_command_rejects_invalid_arguments(kshot, model_path, arguments, message):
    assert message in kshot("sort", model_path, *arguments, status=2)
    assert not Path("out").exists()


def test_sort_command_undoes_without_importing_jax(python, tmp_path):
    (tmp_path / ".kshot-sort.json").write_text('{"version": 1, "files": []}')
    code = "import sys; from kshot_jax.cli.main import main; main(sys.argv[1:]); print('jax' in sys.modules)"
    assert python("-c", code, "sort", "--undo", tmp_path).stdout.endswith(": 0.\nFalse\n")
