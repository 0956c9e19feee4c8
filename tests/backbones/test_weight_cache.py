from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from kshot_jax.backbones.pretrained import PretrainedModel
from kshot_jax.backbones.weight_cache import Weights, load_cached_weights

KERNEL = np.arange(64 * 32, dtype=np.float32).reshape(64, 32).T  # Not contiguous.
WEIGHTS = Weights({"layer": {"kernel": KERNEL.astype(jnp.bfloat16), "bias": KERNEL[0]}}, "fingerprint")


@pytest.fixture
def cache_path(tmp_path, monkeypatch):
    monkeypatch.setenv("KSHOT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/weights/entry.safetensors"


def test_load_cached_weights_converts_once_per_source_key(cache_path):
    convert = mock.Mock(return_value=WEIGHTS)
    for source_key in ("first", "first", "second", "second"):
        weights = load_cached_weights("entry", source_key, convert)
        chex.assert_trees_all_equal(weights.params, WEIGHTS.params, strict=True)
        assert weights.fingerprint == WEIGHTS.fingerprint
    assert convert.call_count == 2


def test_load_cached_weights_writes_valid_safetensors(cache_path):
    load_cached_weights("entry", "key", lambda: WEIGHTS)
    np.testing.assert_array_equal(safetensors.numpy.load_file(cache_path)["layer/bias"], KERNEL[0])


def test_load_cached_weights_needs_no_copy_on_cpu_device(cache_path):
    kernel = load_cached_weights("entry", "key", lambda: WEIGHTS).params["layer"]["kernel"]
    assert jax.device_put(kernel, jax.devices("cpu")[0]).unsafe_buffer_pointer() == kernel.ctypes.data


@pytest.mark.parametrize("corrupt", [lambda data: data[:-100], lambda data: data[:-100] + bytes(100), lambda _: b""])
def test_load_cached_weights_replaces_corrupt_file(cache_path, corrupt):
    load_cached_weights("entry", "key", lambda: WEIGHTS)
    content = cache_path.read_bytes()
    cache_path.write_bytes(corrupt(content))
    chex.assert_trees_all_equal(load_cached_weights("entry", "key", lambda: WEIGHTS).params, WEIGHTS.params)
    assert cache_path.stat().st_size == len(content)


def test_load_cached_weights_tolerates_unwritable_cache(cache_path, tmp_path):
    (tmp_path / "cache").touch()
    assert load_cached_weights("entry", "key", lambda: WEIGHTS) is WEIGHTS


def test_load_image_weights_detects_changed_checkpoint(cache_path, copy_checkpoint):
    path = copy_checkpoint("siglip") / "model.safetensors"
    original = PretrainedModel(str(path.parent)).load_image_weights()
    tensors = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file({name: tensor.astype(jnp.bfloat16) for name, tensor in tensors.items()}, path)
    rounded = PretrainedModel(str(path.parent)).load_image_weights()
    assert rounded.fingerprint != original.fingerprint
    chex.assert_trees_all_close(rounded.params, original.params, rtol=0.01)
