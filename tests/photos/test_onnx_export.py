import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from PIL import Image

import kshot_jax as ks
from kshot_jax.backbones import ensemble, registry
from kshot_jax.data.regions import FrameCrop
from kshot_jax.data.views import Preprocessing, extract_view
from kshot_jax.io.formats.models import AcceptanceThreshold
from kshot_jax.photos.onnx_export import build_preprocessing_graph, export_model, is_export

CHECKPOINTS = Path(__file__).parents[1] / "fixtures/checkpoints"
CLASSES = ["crème", "tea", "绿茶"]


@pytest.fixture
def onnxruntime():
    return pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")


@pytest.fixture(scope="module")
def photos(tmp_path_factory, write_photos):
    return write_photos(tmp_path_factory.mktemp("photos"), CLASSES, 2)


@pytest.fixture(scope="module")
def images(tmp_path_factory, write_photos):
    """One image of each class and one of another class, in four sizes."""
    paths = sorted(write_photos(tmp_path_factory.mktemp("new"), [*CLASSES, "unseen"], 1, seed=1).rglob("*.png"))
    sizes = [(48, 40), (20, 61), (100, 35), (1, 1)]
    return [np.asarray(Image.open(path).resize(size)) for path, size in zip(paths, sizes, strict=True)]


def assert_matches_predictions(session, model, images):
    for image, expected in zip(images, ks.predict_photos(model, images), strict=True):
        probabilities, familiarity, unknown = session.run(None, {"image": image})[:3]
        np.testing.assert_allclose(probabilities, list(expected["probabilities"].values()), atol=0.02)
        assert familiarity == pytest.approx(expected["familiarity"], abs=0.02)
        assert unknown == expected["unknown"]


def test_export_command_matches_predict_photos(kshot, onnxruntime, photos, images):
    kshot("fit", photos, "-o", "model.kshot", "--backbone=cifar100-cnn")
    Path("model.onnx").write_text("another program's file")
    assert "--force" in kshot("export", "model.kshot", "-o", "model.onnx", status=2)
    kshot("export", "model.kshot", "-o", "model.onnx", "--force")
    assert is_export(Path("model.onnx"))
    session = onnxruntime.InferenceSession("model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == CLASSES
    assert [(output.name, output.shape, output.type) for output in session.get_outputs()] == [
        ("probabilities", [3], "tensor(float)"),
        ("familiarity", [], "tensor(float)"),
        ("unknown", [], "tensor(bool)"),
    ]
    assert_matches_predictions(session, ks.load_model("model.kshot"), images)


def test_export_model_converts_bfloat16_ensemble_in_float32(onnxruntime, photos, images, tmp_path, monkeypatch):
    checkpoints = (str(CHECKPOINTS / "siglip"), str(CHECKPOINTS / "dinov2_with_registers"))
    monkeypatch.setattr(ensemble, "CHECKPOINTS", checkpoints)
    monkeypatch.setattr(ensemble, "BLOCKS", (ensemble.FeatureBlock(32, 1.0), ensemble.FeatureBlock(24, 0.3)))
    monkeypatch.setattr(registry, "_load_ensemble", ensemble.load_ensemble)  # Bypasses the process's cache.
    monkeypatch.setenv("KSHOT_PRECISION", "bfloat16")
    model = ks.fit_photos(photos)
    export_model(model, tmp_path / "model.onnx")
    assert_matches_predictions(onnxruntime.InferenceSession(tmp_path / "model.onnx"), model, images)


def test_export_model_adds_acceptance_output(photos, images, tmp_path):
    """This uses ONNX's reference evaluator, so it runs without onnxruntime."""
    model = ks.fit_photos(photos, backbone=CHECKPOINTS / "siglip")
    records = list(ks.predict_photos(model, images))
    lowest, second_lowest = sorted(record["probability"] for record in records if not record["unknown"])[:2]
    threshold = AcceptanceThreshold((lowest + second_lowest) / 2, max_error_rate=0.05, sample_size=100)
    export_model(dataclasses.replace(model, acceptance_threshold=threshold), tmp_path / "model.onnx")
    exported = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(exported, full_check=True)
    metadata = {entry.key: json.loads(entry.value) for entry in exported.metadata_props}
    assert metadata["acceptance_threshold"] == threshold._asdict()
    evaluator = ReferenceEvaluator(exported)
    assert_matches_predictions(evaluator, model, images)
    accepted = [evaluator.run(["accepted"], {"image": image})[0] for image in images]
    assert accepted == [not record["unknown"] and record["probability"] > lowest for record in records]


@pytest.mark.parametrize(
    "view",
    [
        Preprocessing(16, 16, whole=True, bilinear=True),
        Preprocessing(16, 16, whole=True),
        Preprocessing(21, 16),
        Preprocessing(20, 16, mirror=True),
    ],
)
def test_build_preprocessing_graph_matches_pillow(onnxruntime, view):
    opsets = [onnx.helper.make_opsetid("", 18)]
    model = onnx.helper.make_model_gen_version(build_preprocessing_graph(view), opset_imports=opsets)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for size in [(50, 173), (97, 31), (16, 16), (5, 9), (16, 40)]:
        # Mid-range values avoid clipping, whose result depends on the axis order of Pillow's version.
        image = np.random.default_rng(0).integers(50, 206, (*size, 3), np.uint8)
        errors = session.run(None, {"image": image})[0][0] - extract_view(Image.fromarray(image), view)
        assert np.abs(errors).max() <= 1
        assert abs(errors.mean()) < 0.1


@pytest.mark.parametrize(
    "crop", [FrameCrop(0.1, 1e-05, 0.55, 1, 1, 1), FrameCrop(5, 7, 35, 21, 40, 30), FrameCrop(5, 7, 35, 21)]
)
def test_build_preprocessing_graph_crops_or_fails_like_frame_crop(onnxruntime, crop):
    view = Preprocessing(16, 16, whole=True, frame_crop=crop)
    opsets = [onnx.helper.make_opsetid("", 18)]
    model = onnx.helper.make_model_gen_version(build_preprocessing_graph(view), opset_imports=opsets)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for size in [(40, 30), (100, 75), (201, 150), (20, 15), (50, 90)]:
        image = np.random.default_rng(0).integers(50, 206, (*size[::-1], 3), np.uint8)
        try:
            expected = extract_view(Image.fromarray(image).crop(crop.compute_box(size)), view)
        except ks.InputError:
            with pytest.raises(Exception, match="image_size_must_fit_the_crop"):
                session.run(None, {"image": image})
        else:
            assert np.abs(session.run(None, {"image": image})[0][0] - expected).max() <= 1
