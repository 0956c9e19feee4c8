from unittest import mock

import jax
import numpy as np
import pytest
from sklearn.preprocessing import normalize

import kshot_jax as ks
from kshot_jax.backbones import ensemble
from kshot_jax.backbones.embedding import embed_files
from kshot_jax.backbones.pretrained import PretrainedModel
from kshot_jax.backbones.registry import load_backbone


@pytest.fixture(autouse=True)
def use_tiny_checkpoints(monkeypatch, checkpoints):
    monkeypatch.setattr(ensemble, "CHECKPOINTS", (str(checkpoints / "siglip"), str(checkpoints / "dinov2")))
    monkeypatch.setattr(ensemble, "BLOCKS", (ensemble.FeatureBlock(32, 1.0), ensemble.FeatureBlock(32, 0.5)))


def test_load_ensemble_concatenates_scaled_blocks(pixels):
    siglip, dinov2 = (normalize(load_backbone(name).features(pixels)) for name in ensemble.CHECKPOINTS)
    expected = np.hstack([siglip, 0.5 * dinov2, ensemble.compute_color_features(pixels)])
    np.testing.assert_allclose(ensemble.load_ensemble("float32").features(pixels), expected, atol=1e-5)


def test_load_ensemble_bfloat16_approximates_float32(pixels):
    exact = ensemble.load_ensemble("float32")
    rounded = ensemble.load_ensemble("bfloat16")
    assert 0 < np.abs(exact.features(pixels) - rounded.features(pixels)).max() < 0.02
    assert exact.fingerprint == rounded.fingerprint


def test_load_ensemble_pads_text_features():
    vectors = ensemble.load_ensemble("float32").embed_names(["tea", "coffee"])
    assert (vectors != 0).tolist() == [[True] * 16 + [False] * 40] * 2


def test_load_ensemble_fingerprint_covers_blocks(monkeypatch):
    original = ensemble.load_ensemble("float32")
    monkeypatch.setattr(ensemble, "BLOCKS", (ensemble.FeatureBlock(32, 1.0), ensemble.FeatureBlock(24, 0.5)))
    changed = ensemble.load_ensemble("float32")
    assert changed.fingerprint != original.fingerprint
    assert changed.members[1].fingerprint != original.members[1].fingerprint


def test_embed_files_reuses_cached_member_features(tmp_path, monkeypatch, write_photos):
    monkeypatch.setenv("KSHOT_CACHE_DIR", str(tmp_path / "cache"))
    paths = sorted(write_photos(tmp_path / "photos", "ab", 2).rglob("*.png"))
    backbone = ensemble.load_ensemble("float32")
    large, small = (member._replace(features=mock.Mock(wraps=member.features)) for member in backbone.members)
    small_features = embed_files(paths, small).features
    large.features.assert_not_called()
    features = embed_files(paths, backbone._replace(members=(large, small))).features
    small.features.assert_called_once()
    np.testing.assert_array_equal(features[:, 16:], small_features)
    uncached = ks.embed([path.read_bytes() for path in paths], backbone._replace(members=()))
    np.testing.assert_allclose(features, uncached, atol=1e-6)


def test_compute_color_features_separates_classes_among_noise_features():
    rng = np.random.default_rng(0)
    labels = np.arange(69) % 3
    brightness = rng.uniform(40, 200, (69, 1, 1, 1))
    colors = rng.uniform(0.9, 1.1, (69, 1, 1, 3)) * (0.55 + 0.45 * np.eye(3)[labels, None, None])
    noise = rng.normal(size=(69, 1152)) * 0.6 / 1152**0.5
    features = np.hstack([noise, ensemble.compute_color_features(brightness * colors)])
    assert ks.KShotClassifier().fit(features[:9], labels[:9]).score(features[9:], labels[9:]) > 0.95


def test_compute_color_features_is_zero_for_gray():
    gray = np.array([30, 220]).reshape(2, 1, 1, 1) * np.ones(3)
    np.testing.assert_allclose(ensemble.compute_color_features(gray), 0, atol=1e-6)


def test_load_ensemble_counts_member_features(pixels):
    members = ensemble.load_ensemble("float32").members
    assert [member.feature_count for member in members] == [member.features(pixels).shape[1] for member in members]


def test_tuned_encoder_equals_exported_encoder(monkeypatch, pixels):
    monkeypatch.setattr("kshot_jax.backbones.pretrained.is_convolution_faster", lambda: True)
    model = PretrainedModel(ensemble.CHECKPOINTS[0])
    params = model.load_image_weights().params
    dot, convolution = (
        jax.jit(encoder.apply).trace(params, pixels) for encoder in (model.encoder, model.tuned_encoder)
    )
    assert ["conv_general" in str(traced.jaxpr) for traced in (dot, convolution)] == [False, True]
    expected, actual = (traced.lower().compile()(params, pixels) for traced in (dot, convolution))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
