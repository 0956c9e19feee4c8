"""Class names, descriptions and unlabelled photos, with a tiny SigLIP of random weights."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.backbones import text
from kshot_jax.photos import examples
from kshot_jax.photos.prediction import get_classifier

SIGLIP = Path(__file__).parents[1] / "fixtures/checkpoints/siglip"
TINY = f"--backbone={SIGLIP}"


@pytest.fixture
def pets_path(kshot, write_photos):
    write_photos(Path("photos"), ["cat", "dog"], 2)
    kshot("fit", "photos", "-o", "pets.kshot", TINY, "--describe", "dog", "a small terrier")
    return Path("pets.kshot")


def assert_descriptions(path, expected):
    model = ks.load_model(path)
    assert model.descriptions == expected
    np.testing.assert_allclose(model.class_vectors, ks.embed_names(expected, SIGLIP), atol=1e-5)


def test_fit_uses_directory_names_and_info_shows_trust(kshot, pets_path):
    assert_descriptions(pets_path, {"cat": "", "dog": "a small terrier"})
    output = kshot("info", pets_path)
    assert f"Trust in the classes' names: {get_classifier(ks.load_model(pets_path)).name_trust:.0%}" in output
    assert "a small terrier" in output


def test_add_keeps_names_off_until_given(kshot, pets_path, write_photos):
    kshot("fit", "photos", "-o", "plain.kshot", TINY, "--no-names")
    kshot("add", "plain.kshot", write_photos(Path("more"), ["fox"], 1))
    assert ks.load_model("plain.kshot").class_vectors is None
    assert "names are now used" in kshot("add", "plain.kshot", "--names", "owl")
    assert_descriptions("plain.kshot", dict.fromkeys(["cat", "dog", "fox", "owl"], ""))
    assert "'owl' with no photo" in kshot("add", "plain.kshot", "--no-names", status=2)
    kshot("add", pets_path, "--no-names")
    assert "names are not used" in kshot("info", pets_path)


def test_model_of_names_needs_no_text_tower_after_fit(kshot, pets_path, monkeypatch):
    classes = ["cat", "dog", "owl"]
    assert "3 classes, known by name alone" in kshot("fit", "--names", *classes, "-o", "names.kshot", TINY)
    nearest = (ks.embed("photos", SIGLIP) @ ks.embed_names(classes, SIGLIP).T).argmax(axis=1)
    monkeypatch.setattr(text, "embed_names", lambda *arguments: pytest.fail("the text tower ran"))
    assert ks.predict_photos(ks.load_model("names.kshot"), "photos").predicted_indices.tolist() == nearest.tolist()
    assert "on 4 photos" in kshot("evaluate", "names.kshot", "photos")
    assert "(0 to 2 per class)" in kshot("add", "names.kshot", "photos")
    assert "Removed the class 'owl'" in kshot("add", "names.kshot", "--remove", "owl")


def test_add_of_names_equals_fit(kshot, pets_path):
    kshot("add", pets_path, "--names", "owl", "Dog")
    output = kshot("add", pets_path, "--rename", "dog", "hound", "--describe", "Cat", "a tabby")
    assert output.splitlines()[:2] == ["Renamed 'dog' to 'hound'.", "Described 'cat': a tabby"]
    descriptions = {"cat": "a tabby", "hound": "a small terrier", "owl": ""}
    assert_descriptions(pets_path, descriptions)
    shutil.move("photos/dog", "photos/hound")
    expected = ks.predict_photos(ks.fit_photos("photos", backbone=SIGLIP, names=descriptions), "photos")
    assert list(ks.predict_photos(ks.load_model(pets_path), "photos")) == list(expected)
    kshot("add", pets_path, "--rename", "hound", "cat")
    assert_descriptions(pets_path, {"cat": "a tabby", "owl": ""})
    kshot("add", pets_path, "--describe", "cat", "")
    assert_descriptions(pets_path, {"cat": "", "owl": ""})


def test_fit_refuses_to_lose_names_and_descriptions(kshot, pets_path):
    kshot("add", pets_path, "--names", "owl")
    output = kshot("fit", "photos", "-o", pets_path, TINY, status=2)
    assert "would lose the classes added by name: owl; the descriptions of dog" in output
    kshot("fit", "photos", "-o", pets_path, TINY, "--describe", "dog", "a small terrier", "--names", "owl")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([TINY], "Give a directory"),
        (["--names", "cat", "Cat", TINY], "at least two"),
        (["--names", "cat", " ", TINY], "nonempty string"),
        (["--names", "cat", "owl", "photos", TINY], "before --names"),
        (["--names", "cat", "owl", "--no-names", TINY], "turned off"),
        (["--names", "cat", "owl", "--backbone=cifar100-cnn"], "cannot read names"),
        (["photos", "--describe", "dgo", "a terrier", TINY], "no class 'dgo'"),
        (["photos", "--unlabelled", "missing", TINY], "no usable image"),
    ],
)
def test_fit_rejects_invalid_evidence(kshot, write_photos, arguments, message):
    write_photos(Path("photos"), ["cat", "dog"], 2)
    assert message in kshot("fit", *arguments, "-o", "new.kshot", status=2)
    assert not Path("new.kshot").exists()


def test_add_stores_distinct_unlabelled_photos(kshot, pets_path, write_photos, monkeypatch):
    write_photos(Path("collection"), ["cat", "dog"], 5, seed=1)
    shutil.copy("collection/cat/1-0.png", "collection/copy.png")
    assert "Stored 10 unlabelled photos" in kshot("add", pets_path, "--unlabelled", "collection", "-o", "semi.kshot")
    supervised = ks.predict_photos(ks.load_model(pets_path), "collection")
    semi_supervised = ks.predict_photos(ks.load_model("semi.kshot"), "collection")
    assert not np.allclose(supervised.probabilities, semi_supervised.probabilities)
    kshot("add", "semi.kshot", "--names", "owl")
    assert len(ks.load_model("semi.kshot").unlabelled) == 10
    monkeypatch.setattr(examples, "MAX_UNLABELLED", 4)
    assert "4 evenly spaced" in kshot("add", pets_path, "--unlabelled", "collection")
