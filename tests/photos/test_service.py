"""Images in memory, and a model that serves many calls."""

import gc
import io
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from threadpoolctl import threadpool_info, threadpool_limits

import kshot_jax as ks
from kshot_jax.backbones import embedding
from kshot_jax.photos import prediction
from kshot_jax.photos.classifier import PhotoClassifier

PHOTO = Path("new/crème/1-0.png")


def make_image_forms():
    """Return PHOTO in every supported in-memory form."""
    pixels = np.asarray(Image.open(PHOTO))
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate by 90 degrees.
    rotated = io.BytesIO()
    Image.fromarray(np.rot90(pixels)).save(rotated, "PNG", exif=exif)
    encoded = [PHOTO.read_bytes(), bytearray(PHOTO.read_bytes()), rotated, Image.open(io.BytesIO(rotated.getvalue()))]
    with_alpha = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
    return [*encoded, pixels, pixels / 255, pixels.astype(int), jnp.asarray(pixels), with_alpha]


def test_predict_photos_treats_every_image_form_as_its_file(model_path):
    model = ks.load_model(model_path)
    expected = ks.predict_photos(model, PHOTO)[0]["probabilities"]
    forms = make_image_forms()
    for images in (*forms, forms, iter(forms), np.stack([forms[-1]] * 2)):
        for record in ks.predict_photos(model, images):
            assert record["probabilities"] == pytest.approx(expected, abs=1e-4)


def test_images_in_memory_write_and_print_nothing(model_path, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KSHOT_CACHE_DIR", str(tmp_path / "cache"))
    paths_before = set(tmp_path.rglob("*"))
    forms = make_image_forms()
    assert ks.embed(forms, "cifar100-cnn").shape == (len(forms), 128)
    ks.predict_photos(ks.fit_photos([forms[-1], forms[-1][::-1]], ["up", "down"], "cifar100-cnn"), forms)
    assert set(tmp_path.rglob("*")) == paths_before
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "invalid", [b"no image", np.zeros((3, 40, 40)), np.zeros((0, 4, 3)), io.StringIO("text"), None]
)
def test_predict_photos_names_index_of_invalid_image(model_path, invalid):
    with pytest.raises(ks.InputError, match="image 1"):
        ks.predict_photos(ks.load_model(model_path), [PHOTO.read_bytes(), invalid])


def test_fit_photos_treats_every_labelled_form_as_directories(model_path):
    expected = ks.load_model(model_path)
    paths = sorted(Path("photos").rglob("*.png"))
    images = [path.read_bytes() for path in paths]
    labels = [path.parent.name for path in paths]
    by_class = {label: [path.read_bytes() for path in Path("photos", label).iterdir()] for label in labels}
    half_model = ks.fit_photos(images[::2], labels=np.array(labels[::2]), backbone="cifar100-cnn")
    for model in (
        ks.fit_photos(images, labels, "cifar100-cnn"),
        ks.fit_photos(zip(images, labels, strict=True), backbone="cifar100-cnn"),
        ks.fit_photos(dict(zip(map(str, paths), labels, strict=True)), backbone="cifar100-cnn"),
        ks.fit_photos(by_class, backbone="cifar100-cnn"),
        ks.fit_photos({label: f"photos/{label}" for label in labels}, backbone="cifar100-cnn"),
        ks.update_model(half_model, images[1::2], labels[1::2]),
    ):
        assert [example[:2] for example in model.examples] == [example[:2] for example in expected.examples]
        np.testing.assert_allclose(model.features, expected.features, atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "message"), [(None, "need their classes"), (["a"], "2 images and 1 label"), ([np.nan] * 2, "got nan")]
)
def test_fit_photos_rejects_invalid_labels(labels, message):
    with pytest.raises(ks.InputError, match=message):
        ks.fit_photos([b"first", b"second"], labels=labels, backbone="cifar100-cnn")


def test_fit_photos_decodes_each_photo_once(tmp_path, write_photos):
    with mock.patch.object(embedding, "decode_area", wraps=embedding.decode_area) as decode_image:
        model = ks.fit_photos(write_photos(tmp_path, "ab", 2, seed=77), backbone="cifar100-cnn")
        ks.predict_photos(model, tmp_path)
    assert model.features.shape[1] > 1
    assert decode_image.call_count == 4


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_get_classifier_fits_once_on_one_blas_thread(model_path, monkeypatch):
    def fit_classifier(model):
        thread_counts_of_fits.append(get_blas_thread_counts())
        return PhotoClassifier(model)

    thread_counts_of_fits = []
    monkeypatch.setattr(prediction, "PhotoClassifier", fit_classifier)
    model = ks.load_model(model_path)
    images = [path.read_bytes() for path in sorted(Path("new").rglob("*.png"))] * 3
    with ThreadPoolExecutor(1) as executor:  # While a thread that set a limit is alive, no other can set one.
        limit = executor.submit(threadpool_limits, 2, "blas").result()
    with limit, ThreadPoolExecutor(6) as executor:
        thread_counts_before = get_blas_thread_counts()
        records = list(executor.map(lambda image: ks.predict_photos(model, image)[0], images))
        assert get_blas_thread_counts() == thread_counts_before
    assert thread_counts_of_fits == [{1}]
    assert records == [ks.predict_photos(model, image)[0] for image in images]


def test_get_classifier_does_not_keep_model_alive(model_path):
    model = ks.load_model(model_path)
    ks.predict_photos(model, PHOTO)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_documented_service_labels_posted_photo(model_path):
    page = (Path(__file__).parents[2] / "docs/service.md").read_text(encoding="utf-8")
    namespace = {"__name__": "service"}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], namespace)
    client = namespace["app"].test_client()
    assert client.post("/label", data=PHOTO.read_bytes()).json["label"] == "crème"
    response = client.post("/label", data=b"no photo")
    assert response.status_code == 400
    assert "not an image" in response.json["error"]
    assert client.post("/label", data=bytes(2**26 + 1)).status_code == 413
