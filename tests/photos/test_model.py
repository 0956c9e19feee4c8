"""`apply_edits`, the pending labels and their merging, with synthetic features and a fake text tower."""

import dataclasses
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kshot_jax as ks
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.io.formats.models import AcceptanceThreshold, Photo, read_model_file
from kshot_jax.io.formats.pending_labels import get_pending_path
from kshot_jax.photos import model_store
from kshot_jax.photos.changes import Change, format_change
from kshot_jax.photos.model import Edit, apply_edits, create_empty_model

RELEASE_FIXTURES = Path(__file__).parents[1] / "fixtures/release-0.2.0"


def make_vector(text):
    return np.random.default_rng(zlib.crc32(text.encode())).normal(size=128).astype(np.float32)


@pytest.fixture(scope="module")
def backbone():
    return load_backbone("cifar100-cnn")._replace(embed_names=lambda texts: np.stack(list(map(make_vector, texts))))


def make_label_edit(**labels):
    """Label the photos whose hashes are the keywords."""
    return Edit(labels=labels, photos={key: Photo(key, np.stack([make_vector(key)] * 2)) for key in labels})


def make_model(backbone, use_names=True):
    return apply_edits(
        create_empty_model(backbone, use_names), make_label_edit(a="cat", b="cat", c="dog"), backbone
    ).model


def get_labels(model):
    return {example.sha256: example.label for example in model.examples}


def get_state(model):
    vectors = [name.vector.tolist() for name in model.names]
    return model.examples, model.features.tolist(), model.descriptions, vectors, model.uses_names


def fail_to_load():
    pytest.fail("the backbone was loaded")


def test_apply_edits_allows_fewer_than_two_classes(backbone):
    result = apply_edits(create_empty_model(backbone), make_label_edit(a="cat"), backbone)
    assert result.model.classes == ["cat"]
    assert result.changes == (Change("class_added", "cat"), Change("photos_added", "cat", "", ("a",)))


def test_apply_edits_matches_class_names_by_spelling(backbone):
    model = apply_edits(make_model(backbone), make_label_edit(d="Cat", e="DOG "), fail_to_load).model
    assert get_labels(model) == {"a": "cat", "b": "cat", "c": "dog", "d": "cat", "e": "dog"}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (Edit(rename={"cat": "Cat"}), ["Renamed 'cat' to 'Cat'."]),
        (Edit(rename={"CAT": "Dog"}), ["Merged 'cat' into 'dog'."]),
        (Edit(rename={"cat": "dog", "dog": "cat"}), ["Renamed 'cat' to 'dog'.", "Renamed 'dog' to 'cat'."]),
        (Edit(remove_classes=["dog"]), ["Removed the class 'dog'.", "Dropped 1 photo from 'dog': c"]),
        (Edit(classes={"owl": "a bird"}), ["Added the class 'owl'.", "Described 'owl': a bird"]),
        (Edit(labels={"a": "dog"}), ["Corrected 1 photo from 'cat' to 'dog': a"]),
        (Edit(use_names=False), ["Class names are no longer used."]),
        (Edit(labels={"a": "cat"}, classes={"dog": None}), []),
    ],
)
def test_apply_edits_lists_changes(backbone, edit, expected):
    assert list(map(format_change, apply_edits(make_model(backbone), edit, backbone).changes)) == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Edit(rename={"owl": "cat"}), "no class 'owl'"),
        (Edit(labels={"new": "cat"}), "missing new"),
        (Edit(labels={"a": " "}), "nonempty string"),
        (Edit(classes={"cat": "a tabby"}, use_names=False), "turned off"),
    ],
)
def test_apply_edits_rejects_invalid_edit(backbone, edit, message):
    with pytest.raises(ks.InputError, match=message):
        apply_edits(make_model(backbone), edit, backbone)


def test_apply_edits_keeps_emptied_class_out_of_predictions(backbone, tmp_path):
    edit = dataclasses.replace(make_label_edit(c="fox"), classes={"owl": None})
    ks.save_model(apply_edits(make_model(backbone, use_names=False), edit, fail_to_load).model, tmp_path / "model")
    model = ks.load_model(tmp_path / "model")
    assert model.classes == ["cat", "fox"]
    assert model.empty_classes == ("dog", "owl")


@pytest.mark.parametrize(
    ("use_names", "edit", "is_kept"),
    [
        (False, Edit(rename={"cat": "Katze"}), True),
        (True, Edit(labels={"a": "cat"}), True),
        (True, make_label_edit(a="cat"), True),
        (True, Edit(rename={"cat": "Katze"}), False),
        (False, Edit(rename={"cat": "dog"}), False),
        (False, Edit(labels={"a": None}), False),
        (False, Edit(photos={"a": Photo("a", np.ones((2, 128), np.float32))}), False),
        (False, Edit(unlabelled=np.ones((1, 128))), False),
    ],
)
def test_apply_edits_clears_threshold_if_predictions_change(backbone, use_names, edit, is_kept):
    model = dataclasses.replace(make_model(backbone, use_names), acceptance_threshold=AcceptanceThreshold(0.9, 0.05, 9))
    result = apply_edits(model, edit, backbone)
    assert (result.model.acceptance_threshold is not None) == is_kept
    assert (Change("threshold_cleared") not in result.changes) == is_kept


@given(data=st.data(), use_names=st.booleans())
def test_pending_labels_and_undo_reproduce_any_edit_sequence(backbone, tmp_path_factory, data, use_names):
    path = tmp_path_factory.mktemp("edits") / "model"
    names = st.sampled_from(["cat", "Cat", "dog", "fox", "owl"])
    model = model_store.open_photo_model(path, backbone, use_names)
    history = []
    for _ in range(6):
        existing = st.sampled_from(list(model.descriptions)) if model.descriptions else st.nothing()
        count = min(len(model.descriptions), 2)
        texts = st.sampled_from([None, "", "small"] if use_names else [None])
        edit = dataclasses.replace(
            make_label_edit(**data.draw(st.dictionaries(st.sampled_from("abcde"), names | st.none(), max_size=3))),
            rename=data.draw(st.dictionaries(existing, names, max_size=count)) if count else {},
            remove_classes=data.draw(st.lists(existing, max_size=1)) if count else (),
            classes=data.draw(st.dictionaries(names, texts, max_size=1)),
        )
        result = apply_edits(model, edit, backbone)
        history.append((get_state(model), result.undo))
        model = result.model
        model_store.append_pending(path, result)
        assert get_state(model_store.read_photo_model(path)) == get_state(model)
        if len(model.classes) > 1 and data.draw(st.booleans()):
            model_store.write_photo_model(model, path, store_trust=False)
    for expected, undo in reversed(history):
        result = apply_edits(model, undo, fail_to_load)
        model = result.model
        model_store.append_pending(path, result)
        assert get_state(model) == expected
        assert get_state(model_store.read_photo_model(path)) == expected


@pytest.fixture
def page_path(tmp_path):
    """A model that release 0.2.0's page left with pending labels."""
    for path in RELEASE_FIXTURES.glob("page.*"):
        shutil.copy(path, tmp_path)
    return tmp_path / "page.kshot"


PAGE_LABELS = {"0" * 64: "dog", "1" * 64: "cat", "3" * 64: "dog", "4" * 64: "fox"}


def test_load_model_includes_released_pending_labels(page_path):
    model = ks.load_model(page_path)
    assert get_labels(model) == PAGE_LABELS
    assert model.empty_classes == ("owl",)


def test_load_model_reads_released_pending_labels_without_model_file(page_path):
    page_path.unlink()
    assert get_labels(ks.load_model(page_path)) == {"0" * 64: "dog", "4" * 64: "fox"}


def test_commands_see_pending_labels(kshot, page_path, write_photos):
    write_photos(Path("new"), ["cat"], 1)
    kshot("predict", page_path, "new", "-o", "out.csv")
    assert "p(fox)" in Path("out.csv").read_text(encoding="utf-8")
    assert "4.png" in kshot("info", page_path, "--photos")
    assert "4.png" in kshot("check", page_path, "-n", 4)


def test_add_merges_pending_labels_and_overrides_them(kshot, page_path):
    kshot("add", page_path, "--move", "0.png", "fox")
    assert not get_pending_path(page_path).exists()
    assert get_labels(read_model_file(page_path).model) == PAGE_LABELS | {"0" * 64: "fox"}


def test_write_photo_model_supersedes_pending_labels_that_it_failed_to_delete(kshot, page_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", lambda *arguments, **options: None)
        kshot("add", page_path, "--move", "0.png", "fox")
    assert get_pending_path(page_path).exists()
    assert get_labels(ks.load_model(page_path))["0" * 64] == "fox"


def test_save_model_keeps_photos_labelled_since_loading(backbone, tmp_path):
    path = tmp_path / "model"
    model = make_model(backbone, use_names=False)
    ks.save_model(model, path)
    model_store.append_pending(path, apply_edits(model, make_label_edit(a="fox", b="fox", d="dog"), backbone))
    ks.save_model(apply_edits(model, Edit(labels={"a": "owl", "b": None}), backbone).model, path)
    assert get_labels(ks.load_model(path)) == {"a": "owl", "c": "dog", "d": "dog"}


def test_embed_missing_views_equals_fitting(tmp_path, write_photos):
    expected = ks.fit_photos(write_photos(tmp_path, ["cat", "dog"], 1), backbone="cifar100-cnn")
    backbone = load_backbone("cifar100-cnn")
    photos = {
        example.sha256: Photo("", features[[0, 0]], unviewed_path=tmp_path / example.name)
        for example, features in zip(expected.examples, expected.features, strict=True)
    }
    model = apply_edits(create_empty_model(backbone), Edit(labels=get_labels(expected), photos=photos), backbone).model
    model = apply_edits(model, model_store.embed_missing_views(model, backbone), backbone).model
    assert get_state(model) == get_state(expected)
    assert not model.unviewed_paths
