"""Files of every release open whole, and are written back with the same keys."""

import dataclasses
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.io.archive import load_arrays, load_header, save_arrays
from kshot_jax.io.formats import estimators
from kshot_jax.io.formats.container import compute_hyperparameter_fingerprint, is_same_backbone
from kshot_jax.io.formats.models import AcceptanceThreshold
from kshot_jax.photos.prediction import predict_features

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASE_FIXTURES = FIXTURES / "release-0.2.0"
VERSION_1_MODEL = FIXTURES / "version-1.kshot"
EXPECTED = json.loads((RELEASE_FIXTURES / "expected.json").read_text())


def test_load_model_reads_version_1():
    model = ks.load_model(VERSION_1_MODEL)
    expected = json.loads((FIXTURES / "version-1.json").read_text())
    log_probs = predict_features(model, np.array(expected["queries"])).log_probs
    assert model.classes == ["a", "b", "ç"]
    np.testing.assert_array_equal(model.features, load_arrays(VERSION_1_MODEL)[0]["features"])
    np.testing.assert_array_equal(log_probs.argmax(axis=1), np.argmax(expected["probabilities"], axis=1))


@pytest.mark.parametrize("name", ["version-1.kshot", "version-1.prior"])
def test_migrate_version_1_prior_preserves_geometry(name):
    prior = ks.load_prior(FIXTURES / name) if name.endswith("prior") else ks.load_model(FIXTURES / name).prior
    arrays, _ = load_arrays(FIXTURES / name)
    covariance = arrays["prior/root"] @ arrays["prior/root"].T
    means = arrays["prior/neighbours"]
    np.testing.assert_allclose(prior.metric @ prior.metric, 12 * covariance / np.trace(covariance), atol=1e-4)
    np.testing.assert_allclose(prior.base_means @ prior.base_means.T, means @ means.T, atol=1e-4)


def test_load_model_reads_version_2():
    model = ks.load_model(FIXTURES / "version-2.kshot")
    estimator = ks.load_model(FIXTURES / "version-2-estimator.kshot")
    assert model.classes == ["a", "b", "owl", "ç"]
    assert model.classes_without_photos == ["owl"]
    # The unlabelled rows cycle through the classes twice.
    assert predict_features(model, model.unlabelled).log_probs.argmax(axis=1).tolist() == [0, 1, 2, 3] * 2
    assert estimator.predict(model.unlabelled).tolist() == model.classes * 2


@pytest.mark.parametrize("name", ["version-2.kshot", "version-2.prior", "version-2-estimator.kshot"])
def test_save_only_adds_optional_keys_to_version_2(tmp_path, name):
    load, save = (ks.load_prior, ks.save_prior) if name.endswith("prior") else (ks.load_model, ks.save_model)
    save(load(FIXTURES / name), tmp_path / name)
    arrays, header = load_arrays(tmp_path / name)
    assert header.pop("hyperparameters") == compute_hyperparameter_fingerprint()
    header.pop("trust", None)
    np.testing.assert_equal((arrays, header), load_arrays(FIXTURES / name))


@pytest.mark.parametrize("family", EXPECTED["log_probs"])
def test_deserialize_density_round_trips_released_family(family):
    arrays, header = load_arrays(RELEASE_FIXTURES / f"family-{family}.kshot")
    prior = estimators.deserialize_density(arrays, header["density"])
    density_arrays = {key: array for key, array in arrays.items() if key.startswith("density/")}
    np.testing.assert_allclose(prior.log_prob(np.array(EXPECTED["rows"])), EXPECTED["log_probs"][family], rtol=1e-5)
    np.testing.assert_equal(estimators.serialize_density(prior), (density_arrays, header["density"]))


def test_load_model_reproduces_released_estimator():
    path = RELEASE_FIXTURES / "family-gauss_informed.kshot"
    probabilities = ks.load_model(path).predict_proba(load_arrays(path)[0]["x"][:2])
    np.testing.assert_allclose(probabilities, EXPECTED["probabilities"]["gauss_informed"], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("map", {"tolerance": 1e-3, "max_steps": 77, "weight_space": True}),
        ("adam", {"steps": 200, "learning_rate": 0.2}),
        ("advi", {"full_rank": True, "steps": 50, "draws": 20, "learning_rate": 0.1}),
        ("nuts", {"warmup": 30, "draws": 40, "chains": 2, "max_tree_depth": 5, "target_accept_prob": 0.7}),
    ],
)
def test_deserialize_inference_round_trips_released_settings(name, expected):
    method = estimators.deserialize_inference(load_header(RELEASE_FIXTURES / f"method-{name}.kshot")["inference"])
    assert type(method) is getattr(ks, name.capitalize())
    assert {field: getattr(method, field) for field in expected} == expected
    assert estimators.deserialize_inference(estimators.serialize_inference(method)) == method


@pytest.mark.parametrize(("value_type", "attributes"), [*estimators._FAMILIES.values(), *estimators._METHODS.values()])
def test_key_map_covers_every_field(value_type, attributes):
    assert set(attributes.values()) == {field.name for field in dataclasses.fields(value_type)}


def test_load_prior_gives_identical_predictions(tmp_path, blobs, learned):
    ks.save_prior(learned, tmp_path / "prior")
    x, y = blobs(4, 3, seed=1)
    expected = ks.KShotClassifier(learned).fit(x, y).predict_proba(x)
    actual = ks.KShotClassifier(ks.load_prior(tmp_path / "prior")).fit(x, y).predict_proba(x)
    np.testing.assert_array_equal(actual, expected)


def test_save_model_writes_version_3_only_for_intensity_levels(tmp_path):
    model = ks.load_model(FIXTURES / "version-2.kshot")
    views = [[*view[:5], 0, 4095] for view in model.backbone["views"]]
    deep_model = dataclasses.replace(model, backbone={**model.backbone, "views": views})
    ks.save_model(deep_model, tmp_path / "deep")
    assert load_header(tmp_path / "deep")["version"] == 3
    assert is_same_backbone(ks.load_model(tmp_path / "deep").backbone, deep_model.backbone)
    assert not is_same_backbone(model.backbone, deep_model.backbone)


def test_load_model_drops_threshold_under_other_hyperparameters(tmp_path, capsys):
    threshold = AcceptanceThreshold(0.9, 0.05, 100)
    path = tmp_path / "model"
    ks.save_model(dataclasses.replace(ks.load_model(VERSION_1_MODEL), acceptance_threshold=threshold), path)
    assert ks.load_model(path).acceptance_threshold == threshold
    arrays, header = load_arrays(path)
    save_arrays(path, arrays, header | {"hyperparameters": "other"})
    assert ks.load_model(path).acceptance_threshold is None
    assert "acceptance threshold" in capsys.readouterr().err


def test_load_model_rejects_flipped_bit_in_every_member(tmp_path):
    source = tmp_path / "source"
    save_arrays(source, *load_arrays(VERSION_1_MODEL))
    assert len(ks.load_model(source).examples) == 6
    with zipfile.ZipFile(source) as archive:
        payloads = [archive.read(name) for name in archive.namelist()]
    for payload in payloads:
        content = bytearray(source.read_bytes())
        # The lowest bit of a float leaves a valid model, so only the checksum can reveal it.
        content[content.index(payload) + len(payload) - 4] ^= 1
        (tmp_path / "damaged").write_bytes(content)
        with pytest.raises(ks.InputError, match="Bad CRC"):
            ks.load_model(tmp_path / "damaged")


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.999])
def test_load_model_rejects_truncated_file(tmp_path, fraction):
    content = VERSION_1_MODEL.read_bytes()
    (tmp_path / "model").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ks.InputError, match="damaged"):
        ks.load_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "newer"),
        ({"examples": []}, "damaged"),
        ({"backbone": 3}, "damaged"),
        ({"format": "x"}, "not a kshot"),
    ],
)
def test_load_model_rejects_altered_header(tmp_path, change, message):
    arrays, header = load_arrays(VERSION_1_MODEL)
    save_arrays(tmp_path / "model", arrays, header | change)
    with pytest.raises(ks.InputError, match=message):
        ks.load_model(tmp_path / "model")


def test_save_model_rejects_prior_and_unfitted_estimator(tmp_path):
    with pytest.raises(ks.InputError, match="save_prior"):
        ks.save_model(ks.load_model(VERSION_1_MODEL).prior, tmp_path / "model")
    with pytest.raises(ks.InputError, match="not been fitted"):
        ks.save_model(ks.KShotClassifier(), tmp_path / "model")
