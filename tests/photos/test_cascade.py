import shutil
from unittest import mock

import numpy as np
import pytest
from sklearn.preprocessing import normalize

import kshot_jax as ks
from kshot_jax.backbones.backbone import Backbone, create_training_views
from kshot_jax.backbones.embedding import embed_files, read_cached_features
from kshot_jax.backbones.registry import DEFAULT_BACKBONE
from kshot_jax.photos import cascade
from kshot_jax.photos.cascade import PhotoCascade, fit_with_cascade
from kshot_jax.photos.collection import fit_photo_collection

WIDTH = 24


def create_member(seed):
    """Return a backbone that projects the mean color, and counts its calls."""
    projection = np.random.default_rng(seed).normal(size=(3, WIDTH))

    def embed_pixels(pixels):
        return normalize(np.sin(pixels.mean(axis=(1, 2)) / 100 @ projection)).astype(np.float32)

    views = create_training_views(32, True)
    return Backbone(f"member {seed}", str(seed), views, mock.Mock(wraps=embed_pixels), feature_count=WIDTH)


def count_embedded(member):
    return sum(len(call.args[0]) for call in member.features.call_args_list)


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory, write_photos):
    directory = tmp_path_factory.mktemp("cascade")
    write_photos(directory / "labelled", "abc", 2, seed=1)
    write_photos(directory / "collection", "abc", 30)
    return directory


@pytest.fixture
def paths(photo_directory):
    return sorted(photo_directory.rglob("*.png"))


@pytest.fixture
def backbone(tmp_path, monkeypatch):
    monkeypatch.setenv("KSHOT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cascade, "MIN_PHOTO_COUNT", 50)
    members = (create_member(0), create_member(1))
    ensemble = Backbone(DEFAULT_BACKBONE, "ensemble", members[0].views, mock.Mock(), members=members)
    monkeypatch.setattr("kshot_jax.backbones.registry._load_ensemble", lambda _: ensemble)
    return ensemble


@pytest.fixture
def model(backbone, photo_directory, tmp_path):
    """A model whose photos are not in the cache."""
    fitted = ks.fit_photos(photo_directory / "labelled", notify=lambda _: None)
    shutil.rmtree(tmp_path / "cache")
    backbone.members[0].features.reset_mock()
    return fitted


def test_fit_with_cascade_caches_only_exact_features(model, paths, backbone):
    messages = []
    fit = fit_with_cascade(model, paths, backbone, notify=messages.append)
    embedded_count = count_embedded(backbone.members[0])
    assert embedded_count == fit.is_exact.sum() - len(model.examples) < len(paths) / 2
    assert len(read_cached_features(fit.hashes, backbone.members[0])) == embedded_count
    labels = dict(zip(fit.hashes, fit.posterior.classes[fit.posterior.predicted_indices], strict=True))
    assert [labels[fit.files[path]] for path in paths] == [path.parent.name for path in paths]
    assert f"Embedded {np.sum(~fit.is_exact)} of 96 photos with the small encoder only" in messages[0]
    assert "control sample of such photos, the whole backbone changed 0 of" in messages[0]


def test_fit_with_cascade_uses_cached_exact_features(model, paths, backbone):
    embedded = embed_files(paths, backbone)
    fit = fit_with_cascade(model, paths, backbone, notify=pytest.fail)
    expected = fit_photo_collection(model, embedded.features[np.argsort(embedded.hashes)], fit.hashes)
    np.testing.assert_allclose(fit.posterior.probabilities, expected.probabilities, atol=1e-6)


def test_fit_with_cascade_without_model_needs_no_costly_features(paths, backbone):
    fit = fit_with_cascade(None, paths, backbone)
    backbone.members[0].features.assert_not_called()
    class_by_hash = {key: path.parent.name for path, key in fit.files.items()}
    assert {class_by_hash[fit.hashes[row]] for row in fit.posterior.suggest_rows(3)} == set("abc")


@pytest.mark.parametrize("cause", ["small collection", "no members", "accelerator"])
def test_fit_with_cascade_is_exact(cause, paths, backbone, monkeypatch):
    monkeypatch.setattr(cascade, "is_cpu_backend", lambda: cause != "accelerator")
    sources = paths[:49] if cause == "small collection" else paths
    selected = backbone.members[0] if cause == "no members" else backbone
    assert fit_with_cascade(None, sources, selected, pytest.fail).is_exact.all()


def test_fit_with_cascade_rejects_unreadable_collection(tmp_path, backbone):
    (tmp_path / "empty.png").touch()
    with pytest.raises(ks.InputError, match="no readable image"):
        fit_with_cascade(None, [tmp_path / "empty.png"] * 50, backbone)


def test_embed_exactly_drops_deleted_and_changed_files(model, paths, backbone, tmp_path):
    copies = [shutil.copy(path, tmp_path / f"{index}.png") for index, path in enumerate(paths[:4])]
    photos = PhotoCascade(backbone, 50)
    hashes = photos.add_photos(copies).hashes
    copies[0].unlink()
    shutil.copy(paths[40], copies[1])
    photos.embed_exactly(hashes[:3])
    assert photos.get_exact_mask(hashes).tolist() == [False, False, True, False]
    posterior = fit_photo_collection(model, photos.estimate_features(hashes, model), hashes)
    assert photos.rank_pending(hashes, posterior) == hashes[3:]


@pytest.mark.parametrize("command", ["sort", "suggest"])
def test_command_uses_cascade_unless_exact(command, model, backbone, photo_directory, kshot):
    ks.save_model(model, "model.kshot")
    options = {"sort": ["model.kshot", "-o", "sorted"], "suggest": ["--model", "model.kshot"]}[command]
    arguments = [command, *options, photo_directory / "collection"]
    assert "small encoder only" in kshot(*arguments)
    assert count_embedded(backbone.members[0]) < 45
    assert "small encoder only" not in kshot(*arguments, "--exact")
    assert count_embedded(backbone.members[0]) == 90
