from pathlib import Path

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.backbones.text import clean_name, clean_names

SIGLIP = Path(__file__).parents[1] / "fixtures/checkpoints/siglip"


@pytest.mark.parametrize(
    "name",
    [
        "Green_Tea",
        "green-tea",
        "03 green tea",
        "GreenTea",
        "001.Green_Tea",
        "3) green  tea ",
        "3 - GREEN TEA",
        "n07935152-green_tea",
    ],
)
def test_clean_name_normalizes_directory_names(name):
    assert clean_name(name) == "green tea"


@pytest.mark.parametrize(
    "name", ["2 euro", "0.5 litre", "speed limit 20", "10-20 kg", "007", "iPhone", "A17", "Świeże", "绿茶", "__"]
)
def test_clean_name_keeps_meaningful_characters(name):
    assert clean_name(name) == name.lower()


def test_clean_names_removes_only_enumerating_numbers():
    assert clean_names(["2_dog", "1_cat", "3_red_fox"]) == ["dog", "cat", "red fox"]
    for names in (["1 cent", "2 cent", "1 euro"], ["1 star", "2 stars"], ["1 euro"], ["1 euro", "button"]):
        assert clean_names(names) == names


def test_embed_names_returns_unit_vectors_of_cleaned_names():
    vectors = ks.embed_names(["Green_Tea", "green-tea", "caf\udce9", "{} tea"], SIGLIP)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(vectors[0], vectors[1], atol=1e-6)


def test_embed_names_uses_descriptions():
    plain, described = ks.embed_names({"green tea": None, "Green tea": "a box of leaves"}, SIGLIP)
    np.testing.assert_allclose(plain, ks.embed_names("green tea", SIGLIP)[0], atol=1e-6)
    assert np.abs(plain - described).max() > 1e-3


@pytest.mark.parametrize(
    ("names", "backbone", "message"),
    [
        ([], SIGLIP, "at least one"),
        ([" "], SIGLIP, "non-empty string"),
        ([3], SIGLIP, "got 3"),
        ({"tea": 3}, SIGLIP, "description of 'tea'"),
        (["tea"], "cifar100-cnn", "cannot read names"),
    ],
)
def test_embed_names_rejects_invalid_input(names, backbone, message):
    with pytest.raises(ks.InputError, match=message):
        ks.embed_names(names, backbone)
