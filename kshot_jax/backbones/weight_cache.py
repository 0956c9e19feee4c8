"""A cache of converted weights, as safetensors files that are memory-mapped instead of read.

The safetensors library copies each tensor that it loads, and JAX would copy it again for each CPU device. A CPU
device uses an aligned, mapped array in place, so a command starts without a copy and its devices share the weights.
"""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from kshot_jax.backbones.architecture import Params
from kshot_jax.errors import InputError
from kshot_jax.io.atomic import atomic_write
from kshot_jax.io.paths import compute_hash, get_cache_directory

_ALIGNMENT_BYTES = 64
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.
_DTYPES = {"F32": np.dtype(np.float32), "BF16": np.dtype(jnp.bfloat16)}
_LAYOUT_VERSION = 2  # Increment it when an architecture's parameter tree changes.


class Weights(NamedTuple):
    params: Params
    fingerprint: str  # A hash of the checkpoint's tensors, independent of their sharding and of the precision used.


def _split_content(content: np.ndarray) -> tuple[dict, np.ndarray]:
    """Return the header and the tensor data of a safetensors file's bytes."""
    header_end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
    return json.loads(content[_LENGTH_BYTES:header_end].tobytes()), content[header_end:]


def _compute_checksum(data: np.ndarray) -> str:
    """Sum the bytes as 64-bit words. A cryptographic hash would take longer than embedding a photo."""
    word_end = len(data) // 8 * 8
    return str(int(data[:word_end].view(np.uint64).sum()) + int(data[word_end:].sum()))


def _read_weights(path: Path, version: str) -> Weights:
    header, data = _split_content(np.asarray(np.memmap(path, mode="r")))
    metadata = header.pop("__metadata__")
    if metadata["version"] != version or metadata["checksum"] != _compute_checksum(data):
        raise ValueError(f"{path} is stale or corrupt.")
    arrays = {
        name: data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in header.items()
    }
    return Weights(unflatten_dict(arrays, sep="/"), metadata["fingerprint"])


def _write_weights(path: Path, version: str, weights: Weights) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in flatten_dict(weights.params, sep="/").items()}
    header, data = _split_content(np.frombuffer(safetensors.numpy.save(arrays), np.uint8))
    metadata = {"version": version, "fingerprint": weights.fingerprint, "checksum": _compute_checksum(data)}
    encoded = json.dumps(header | {"__metadata__": metadata}).encode()
    encoded += b" " * (-(_LENGTH_BYTES + len(encoded)) % _ALIGNMENT_BYTES)  # The format allows trailing spaces.
    with atomic_write(path) as file:
        file.write(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)
        file.write(data.data)


def load_cached_weights(name: str, source_key: str, convert_weights: Callable[[], Weights]) -> Weights:
    """Return the entry `name`, calling `convert_weights` if it is missing, corrupt or has another `source_key`."""
    path = get_cache_directory("weights") / f"{name}.safetensors"
    version = compute_hash(source_key, _LAYOUT_VERSION)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return _read_weights(path, version)
    weights = convert_weights()
    with contextlib.suppress(InputError, OSError):  # An unwritable cache costs only time.
        _write_weights(path, version, weights)
        return _read_weights(path, version)
    return weights
