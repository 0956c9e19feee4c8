import dataclasses

import chex
import jax
import numpy as np
import pytest

from kshot_jax.backbones import training
from kshot_jax.backbones.cnn import Architecture, Cnn
from kshot_jax.backbones.network import Network, load_network, save_network
from kshot_jax.backbones.recipes import RECIPES
from kshot_jax.data.dataset import Dataset

TINY = Architecture(((6,), (8,)), (12,))
RESIDUAL = Architecture(((6, 6),), (), activation="leaky_relu", residual=True)
LABELS = np.arange(64) % 2
PIXELS = np.uint8(np.random.default_rng(0).integers(0, 128, (64, 8, 8, 3)) + 100 * np.eye(3)[LABELS][:, None, None])
DATA = Dataset(PIXELS, LABELS, np.zeros(64, bool), ("red", "green"), "")


@pytest.fixture(autouse=True)
def use_several_micro_batches(monkeypatch):
    monkeypatch.setattr(training, "_MICRO_BATCH_IMAGE_SIZE", PIXELS.shape[1])


def make_recipe(name):
    return dataclasses.replace(RECIPES[name], epochs=20, batch_size=32, learning_rate=0.01)


def predict_classes(network, inputs):
    return (network.embed(inputs) @ network.head[:, :-1].T + network.head[:, -1]).argmax(axis=1)


@pytest.mark.parametrize(
    ("name", "architecture", "on_cpu"), [("fast", TINY, True), ("thesis", TINY, True), ("fast", RESIDUAL, False)]
)
def test_train_network_fits_the_data_and_round_trips(tmp_path, monkeypatch, name, architecture, on_cpu):
    monkeypatch.setattr(training, "is_cpu_backend", lambda: on_cpu)
    save_network(tmp_path / "network.npz", training.train_network(DATA, architecture, make_recipe(name), -1))
    network = load_network(tmp_path / "network.npz")
    assert network.trained_classes == ("red", "green")
    assert network.architecture == architecture
    np.testing.assert_array_equal(predict_classes(network, PIXELS), LABELS)


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_train_network_resumes_to_the_same_weights(tmp_path, monkeypatch, is_corrupt):
    arguments = (DATA, TINY, make_recipe("fast"), 0)
    expected = training.train_network(*arguments)
    checkpoint_path = tmp_path / "checkpoint"
    get_batch_indices = training._get_batch_indices
    steps = []

    def interrupt_once(seed, step, *sizes):
        steps.append(step)
        if len(steps) == 25:
            raise KeyboardInterrupt
        return get_batch_indices(seed, step, *sizes)

    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training, "_get_batch_indices", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        training.train_network(*arguments, checkpoint_path)
    if is_corrupt:
        checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:999])
    chex.assert_trees_all_equal(training.train_network(*arguments, checkpoint_path).params, expected.params)
    assert steps[25] == (0 if is_corrupt else 24)


def test_train_network_on_trunk_outputs_completes_the_network():
    params = jax.jit(Cnn(TINY, 2).init)(jax.random.key(0), PIXELS)["params"]
    outputs = Network(TINY, params, DATA.class_names, 8).embed(PIXELS, trunk_only=True)
    top = training.train_network(dataclasses.replace(DATA, x=outputs), TINY, make_recipe("thesis"), 0)
    combined = Network(TINY, params | top.params, DATA.class_names, 8)
    np.testing.assert_allclose(combined.embed(PIXELS), top.embed(outputs), atol=1e-5)
    np.testing.assert_array_equal(predict_classes(combined, PIXELS), LABELS)
