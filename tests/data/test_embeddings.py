import numpy as np
import pytest

from kshot_jax import InputError
from kshot_jax.data.embeddings import PACKAGED_FEATURES, load_embeddings, save_embeddings
from kshot_jax.data.splits import split_classes


def test_load_embeddings_packaged_head_classifies_base_classes():
    data = load_embeddings(PACKAGED_FEATURES)
    test = data.select_classes(split_classes("default", data.class_names, 0, data.trained_classes).base, "test")
    assert np.mean((test.x @ data.head[:, :-1].T + data.head[:, -1]).argmax(axis=1) == test.y) > 0.62


@pytest.mark.parametrize("labels", [[7, 3, 7], [7.0, 3.0, 7.0], ["7", "3", "7"], [b"7", b"3", b"7"], [[7], [3], [7]]])
def test_load_embeddings_accepts_label_type(tmp_path, labels):
    np.savez_compressed(tmp_path / "e.npz", train_x=np.eye(3, dtype=np.float16), train_y=labels, base_classes=[7])
    data = load_embeddings(tmp_path / "e.npz")
    assert [data.class_names[label] for label in data.y] == ["7", "3", "7"]
    assert data.trained_classes == ("7",)


@pytest.mark.parametrize(
    "arrays",
    [
        {"train_y": [0, 1], "val_y": [2, 3], "test_y": [4, 10]},
        {"train_y": [0, 1], "validation_y": ["2", "3"], "test_y": [4.0, 10.0]},
        {"train_y": [0, 1, 2, 3, 4, 10], "validation_classes": [2, 3], "test_classes": ["4", "10"]},
    ],
)
def test_load_embeddings_keeps_class_split_through_saving(tmp_path, arrays):
    features = {key[:-1] + "x": np.ones((len(y), 3)) for key, y in arrays.items() if key.endswith("_y")}
    np.savez(tmp_path / "e.npz", **arrays, **features)
    save_embeddings(tmp_path / "saved.npz", load_embeddings(tmp_path / "e.npz"))
    data = load_embeddings(tmp_path / "saved.npz")
    assert data.validation_classes == ("2", "3")
    assert set(data.test_classes) == {"4", "10"}
    assert not data.is_test.any()


def test_save_embeddings_quantises_within_half_a_step(tmp_path):
    x = np.random.default_rng(0).random((6, 3))
    np.savez(tmp_path / "e.npz", train_x=x, train_y=np.arange(6) % 2)
    save_embeddings(tmp_path / "q.npz", load_embeddings(tmp_path / "e.npz"), quantise=True)
    assert np.load(tmp_path / "q.npz")["train_x"].dtype == np.uint8
    np.testing.assert_allclose(load_embeddings(tmp_path / "q.npz").x, x, atol=0.5 / 255)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train_y": np.array(["a", None], object)}, "pickled"),
        ({"test_x": np.eye(2)}, "no array named test_y"),
        ({"class_names": ["only"]}, "none of the 1 classes"),
        ({"train_x": np.full((2, 2), np.nan)}, "NaN"),
        ({"train_y": [0, 1, 1]}, "train_y must have"),
        ({"head_weights": np.eye(2), "head_bias": [0.5]}, "head_bias"),
        ({"head_weights": np.eye(2), "head_bias": np.eye(2)}, "head_bias"),
        ({"test_classes": [0], "validation_classes": [0]}, "disjoint"),
        ({"test_classes": [5]}, "test_classes holds 5"),
    ],
)
def test_load_embeddings_names_cause_of_rejection(tmp_path, arrays, message):
    np.savez(tmp_path / "e.npz", **{"train_x": np.eye(2), "train_y": [0, 1]} | arrays)
    with pytest.raises(InputError, match=message):
        load_embeddings(tmp_path / "e.npz")
