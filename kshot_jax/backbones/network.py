"""A trained CNN, and its file format."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from kshot_jax.backbones.cnn import ACTIVATIONS, Architecture, Cnn, Params
from kshot_jax.errors import InputError
from kshot_jax.io.archive import get_finite_array, load_arrays, save_arrays, wrap_parse_errors
from kshot_jax.io.paths import ASSETS_DIRECTORY, PathLike
from kshot_jax.parallel import is_cpu_backend, map_chunks

PACKAGED_NETWORK = ASSETS_DIRECTORY / "cifar100-network.npz"
THESIS_RECIPE_NETWORK = ASSETS_DIRECTORY / "cifar100-thesis-network.npz"
MAX_IMAGE_SIZE = 512
_FORMAT = {"format": "kshot-network", "version": 1}


@dataclass(frozen=True, eq=False)
class Network:
    """A `Cnn` without batch normalization, with its parameters and the classes that it was trained on."""

    architecture: Architecture
    params: Params
    trained_classes: tuple[str, ...]
    image_size: int
    mirror: bool = False  # Average each image's features with those of its horizontal flip.

    @property
    def head(self) -> np.ndarray:
        """The softmax weights `[classes, d + 1]`, with the bias last."""
        return np.asarray(self.params["head"]["layers"][0])

    def embed(self, inputs: np.ndarray, description: str | None = None, trunk_only: bool = False) -> np.ndarray:
        """Compute the features `[n, d]` of pixels or of trunk outputs; `trunk_only` returns the trunk outputs."""
        module = Cnn(self.architecture, len(self.trained_classes), trunk_only=trunk_only)
        chunk_size = 16 if is_cpu_backend() and inputs.ndim == 4 else 2048
        return map_chunks(_compute_features, (module, self.mirror), self.params, inputs, chunk_size, description)

    def apply(self, pixels: jax.Array) -> jax.Array:
        """Compute the features of `pixels` in a function that JAX can trace."""
        return _compute_features((Cnn(self.architecture, len(self.trained_classes)), self.mirror), self.params, pixels)


def _compute_features(settings: tuple[Cnn, bool], params: Params, pixels: jax.Array) -> jax.Array:
    module, mirror = settings

    def apply(pixels: jax.Array) -> Any:
        return module.apply({"params": params}, pixels)[0]

    return (apply(pixels) + apply(pixels[:, :, ::-1])) / 2 if mirror else apply(pixels)


def _flatten_params(params: Params) -> dict[str, Any]:
    """Map a file's array keys, `LAYER/kernel`, `LAYER/bias` and `head`, to the parameters."""
    return flatten_dict({**params, "head": params["head"]["layers"][0]}, sep="/")


def _encode_architecture(architecture: Architecture) -> dict[str, object]:
    return {
        "blocks": architecture.blocks,
        "dense": architecture.dense_widths,
        "kernel": architecture.kernel_size,
        "activation": architecture.activation,
        "residual": architecture.residual,
    }


def _decode_architecture(header: dict[str, Any]) -> Architecture:
    return Architecture(
        blocks=tuple(tuple(map(int, block)) for block in header["blocks"]),
        dense_widths=tuple(map(int, header["dense"])),
        kernel_size=int(header["kernel"]),
        activation=header["activation"],
        residual=bool(header.get("residual")),
    )


def save_network(path: PathLike, network: Network) -> None:
    """Write a network file, with the parameters in float16."""
    header = {
        **_FORMAT,
        "architecture": _encode_architecture(network.architecture),
        "trained_classes": network.trained_classes,
        "image_size": network.image_size,
        "mirror": network.mirror,
    }
    arrays = {key: np.asarray(array, np.float16) for key, array in _flatten_params(network.params).items()}
    save_arrays(path, arrays, header, compress=True)


def load_network(path: PathLike) -> Network:
    """Read a network file, and check each array against the shape that its architecture requires."""
    arrays, header = load_arrays(path)
    if any(header.get(key) != value for key, value in _FORMAT.items()):
        raise InputError(f"{path} is not a network file that this version of kshot_jax can read.")
    with wrap_parse_errors(path):
        architecture = _decode_architecture(header["architecture"])
        image_size = int(header["image_size"])
        class_names = tuple(map(str, header["trained_classes"]))
        if not 0 < architecture.kernel_size < image_size <= MAX_IMAGE_SIZE:
            raise ValueError(f"image_size must exceed the kernel size and be <= {MAX_IMAGE_SIZE}, got {image_size}")
        if architecture.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {architecture.activation!r}")
        module = Cnn(architecture, len(class_names))
        pixels = jax.ShapeDtypeStruct((1, image_size, image_size, 3), np.uint8)
        expected = _flatten_params(jax.eval_shape(lambda x: module.init(jax.random.key(0), x), pixels)["params"])
        stored = {key: get_finite_array(arrays, key, *leaf.shape).astype(np.float32) for key, leaf in expected.items()}
        params = unflatten_dict(stored, sep="/") | {"head": {"layers": (stored["head"],)}}
        return Network(architecture, params, class_names, image_size, bool(header["mirror"]))
