import io
import sys

import numpy as np
import pytest
from PIL import Image

from kshot_jax import InputError
from kshot_jax.data.tfds import load_tfds
from kshot_jax.data.views import Preprocessing

pytest.importorskip("array_record", reason="TensorFlow Datasets has no build for Python 3.15 or Windows")
tfds = pytest.importorskip("tensorflow_datasets")
INK = np.random.default_rng(0).random((6, 16, 16)) < np.linspace(0.2, 0.8, 6)[:, None, None]


class KshotStrokes(tfds.core.GeneratorBasedBuilder):
    """1-bit drawings, with a part that repeats the others, as Omniglot has."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(16, 16, 1)),
            "label": tfds.features.ClassLabel(names=["a", "b"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        parts = {"train": range(4), "test": range(4, 6), "small": range(2)}
        return {name: self._generate_examples(rows) for name, rows in parts.items()}

    def _generate_examples(self, rows):
        for row in rows:
            Image.fromarray(INK[row]).save(file := io.BytesIO(), "PNG")
            yield row, {"image": io.BytesIO(file.getvalue()), "label": row % 2}


class KshotModes(KshotStrokes):
    """One colour, stored with a palette and as CMYK."""

    VERSION = tfds.core.Version("1.0.0")

    def _generate_examples(self, rows):
        for row in rows:
            mode, image_format = [("P", "PNG"), ("CMYK", "JPEG")][row % 2]
            Image.new("RGB", (16, 16), (204, 102, 51)).convert(mode).save(file := io.BytesIO(), image_format)
            yield row, {"image": io.BytesIO(file.getvalue()), "label": row % 2}


class KshotAlphabets(KshotStrokes):
    """A test part with its own class."""

    VERSION = tfds.core.Version("1.0.0")

    def _split_generators(self, _):
        return {"train": self._generate_examples([0, 2]), "test": self._generate_examples([1, 3])}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def test_load_tfds_reads_main_parts_in_fixed_order():
    data = load_tfds("kshot_strokes", Preprocessing(16, 16))
    np.testing.assert_array_equal(data.x[..., 0], 255 * INK[[0, 2, 1, 3, 4, 5]])
    assert data.y.tolist() == [0, 0, 1, 1, 0, 1]
    assert data.is_test.sum() == 2
    assert data.class_names == ("a", "b")


def test_load_tfds_keeps_class_split():
    data = load_tfds("kshot_alphabets", Preprocessing(16, 16))
    assert data.test_classes == ("b",)
    assert not data.is_test.any()


def test_load_tfds_decodes_palette_and_cmyk():
    assert np.abs(load_tfds("kshot_modes", Preprocessing(16, 16)).x - np.array([204, 102, 51])).max() <= 2


def test_load_tfds_names_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match="pip install tensorflow-datasets"):
        load_tfds("kshot_strokes", Preprocessing(16, 16))


def test_load_tfds_reports_unknown_name_in_one_line():
    with pytest.raises(InputError, match="Cannot prepare tfds:kshot_nothing") as raised:
        load_tfds("kshot_nothing", Preprocessing(16, 16))
    assert "\n" not in str(raised.value)
