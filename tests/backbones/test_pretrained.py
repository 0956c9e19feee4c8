import json

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import kshot_jax as ks
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.data.views import extract_view
from kshot_jax.io.paths import compute_hash

MODEL_TYPES = ["siglip", "dinov2", "dinov2_with_registers"]
SIGLIP2 = "google/siglip2-base-patch16-224"


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def update_config(directory, **changes):
    (directory / "config.json").write_text(json.dumps(read_json(directory / "config.json") | changes))


def make_gradient_image():
    rows, columns = np.mgrid[:300, :400]
    return np.stack([rows * columns // 97, rows + 2 * columns, rows ^ columns], axis=-1).astype(np.uint8)


def load_published_backbone(name):
    try:
        return load_backbone(name)
    except ks.InputError as error:
        if "network connection" in str(error) or "HF_HUB_OFFLINE" in str(error):
            pytest.skip(f"{name} is not cached, and the hub is unreachable")
        raise


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_embed_matches_transformers(checkpoints, model_type):
    features = ks.embed([checkpoints / "picture.png"], checkpoints / model_type)[0]
    np.testing.assert_allclose(features, read_json(checkpoints / "reference.json")[model_type]["image"], atol=1e-4)


def test_embed_texts_matches_transformers(checkpoints):
    """One text is padded and the other is truncated."""
    expected = read_json(checkpoints / "reference.json")["siglip"]["texts"]
    features = load_backbone(checkpoints / "siglip").embed_names(list(expected))
    np.testing.assert_allclose(features, list(expected.values()), atol=1e-4)


@pytest.mark.parametrize(("name", "head_shape"), [("facebook/dinov2-small", ()), ("microsoft/resnet-50", (1000, 2049))])
def test_embed_matches_transformers_on_published_weights(checkpoints, name, head_shape):
    """The reference is every eighth feature that transformers computes with its own image processor."""
    expected = np.array(read_json(checkpoints.parent / "reference_features.json")[name])
    backbone = load_published_backbone(name).with_views([[256, 224]])
    features = ks.embed([make_gradient_image()], backbone)[0, ::8]
    assert features @ expected / np.linalg.norm(features) / np.linalg.norm(expected) > 0.9999
    assert np.shape(backbone.head) == head_shape


def test_load_backbone_reproduces_siglip2_features():
    """These are every 96th feature, recorded when the port matched transformers on photos and on texts."""
    backbone = load_published_backbone(SIGLIP2)
    np.testing.assert_allclose(
        ks.embed([make_gradient_image()], backbone)[0, ::96],
        [-0.1852, -0.1223, 0.1425, 0.0559, -0.6171, -0.2067, 0.1744, 0.1493],
        atol=1e-3,
    )
    np.testing.assert_allclose(
        backbone.embed_names(["Zielona herbata, 绿茶"])[0, ::96],
        [-0.3032, -0.3549, -0.9987, 0.3214, 0.9147, -0.0659, 0.3289, -0.5744],
        atol=1e-3,
    )


def test_load_backbone_keeps_default_fingerprint_of_stored_models():
    assert load_published_backbone("siglip2+dinov2").fingerprint == "ddaae153d38ca779bbefc194"


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_load_backbone_first_view_keeps_both_ends_of_wide_image(checkpoints, model_type):
    image = np.zeros((30, 90, 3), np.uint8)
    image[:, :10, 0] = 255
    image[:, -10:, 2] = 255
    view = extract_view(Image.fromarray(image), load_backbone(checkpoints / model_type).preprocessing)
    assert (view[:, 0] == [255, 0, 0]).all()
    assert (view[:, -1] == [0, 0, 255]).all()


def test_load_backbone_matches_version_1_identity(checkpoints, copy_checkpoint):
    """Version 1 files hold a hash of all tensors sorted by name, and views of two numbers."""
    directory = copy_checkpoint("dinov2")
    (directory / "preprocessor_config.json").unlink()
    tensors = {}
    for path in directory.glob("*.safetensors"):
        tensors |= safetensors.numpy.load_file(path)
    backbone = load_backbone(directory).with_views([[256, 224], [400, 224], [126, 126], [252, 126]])
    assert backbone.fingerprint == compute_hash(*(tensors[name] for name in sorted(tensors)))
    assert not any(view.whole or view.bilinear for view in backbone.views)
    assert load_backbone(checkpoints / "dinov2").fingerprint != backbone.fingerprint  # Its normalization differs.


@pytest.mark.parametrize("view", [[100, 224], [10**6, 224], [4000, 4000]])
def test_with_views_rejects_unsupported_view(checkpoints, view):
    with pytest.raises(ValueError, match="does not support the view"):
        load_backbone(checkpoints / "dinov2").with_views([view])


@pytest.mark.parametrize("model_type", ["siglip", "dinov2"])
def test_load_backbone_reads_processor_config_of_transformers_5(checkpoints, copy_checkpoint, model_type):
    directory = copy_checkpoint(model_type)
    config = {"image_processor": read_json(directory / "preprocessor_config.json"), "processor_class": "Processor"}
    (directory / "processor_config.json").write_text(json.dumps(config))
    (directory / "preprocessor_config.json").unlink()
    expected = load_backbone(checkpoints / model_type)
    assert load_backbone(directory).fingerprint == expected.fingerprint
    assert load_backbone(directory).views == expected.views


@pytest.mark.parametrize(
    ("model_type", "corrupt", "message"),
    [
        ("siglip", lambda path: (path / "config.json").unlink(), "has no config.json"),
        ("siglip", lambda path: (path / "config.json").write_text('{"model_type": "dinov2"}'), "corrupt"),
        ("siglip", lambda path: (path / "model.safetensors").unlink(), "has no model.safetensors;"),
        ("siglip", lambda path: (path / "model.safetensors").write_text("no"), "corrupt"),
        ("siglip", lambda path: (path / "tokenizer.json").write_text("no"), "corrupt.*tokenizer.json"),
        ("siglip", lambda path: (path / "preprocessor_config.json").unlink(), "has no preprocessor_config"),
        ("dinov2", lambda path: next(path.glob("*-00002-*")).unlink(), "has no model-00002"),
        ("dinov2", lambda path: update_config(path, mlp_ratio=3), "do not match its config.json"),
        ("dinov2", lambda path: update_config(path, hidden_act="relu"), "hidden_act.*got 'relu'"),
    ],
)
def test_load_backbone_names_checkpoint_fault(copy_checkpoint, model_type, corrupt, message):
    directory = copy_checkpoint(model_type)
    corrupt(directory)
    with pytest.raises(ks.InputError, match=message):
        ks.embed_names(["tea"], directory)
