"""Winograd convolution for the CPU: F(4 x 4, 3 x 3) of Lavin and Gray (2016), with a quarter of the multiplications.

Transformed arrays have the shape `[36, tiles, channels]`, so that a convolution is one batched matrix product.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Toom-Cook: a polynomial of degree 5 is determined by its values at these points and its leading coefficient.
_INTERPOLATION_POINTS = (0, 1, -1, 0.5, -2)
_TILE_SIZE = 4
# With fewer channels, the transforms cost more than the multiplications that they save.
_MIN_CHANNELS = 32


def _build_evaluation_matrix(term_count: int) -> np.ndarray:
    """Return the matrix that maps a polynomial's coefficients to its values and its leading coefficient."""
    return np.vstack([np.vander(_INTERPOLATION_POINTS, term_count, increasing=True), np.eye(term_count)[-1]])


_INPUT_TRANSFORM = np.linalg.inv(_build_evaluation_matrix(_TILE_SIZE + 2)).T
_OUTPUT_TRANSFORM = _build_evaluation_matrix(_TILE_SIZE).T
_KERNEL_TRANSFORM = np.kron(_build_evaluation_matrix(3), _build_evaluation_matrix(3))


def _apply_transform(matrix: np.ndarray, arrays: Sequence[Array], axis: int) -> Array:
    """Compute `matrix @ arrays` in one elementwise loop, and put the rows of the result along a new `axis`."""
    columns = matrix.T.astype(arrays[0].dtype).reshape(len(arrays), -1, *[1] * (arrays[0].ndim - axis))
    terms = (column * jnp.expand_dims(array, axis) for column, array in zip(columns, arrays, strict=True))
    # Without the barrier, XLA fuses consecutive transforms and recomputes the first for every term of the second.
    return jax.lax.optimization_barrier(sum(terms))


def _transform_tiles(matrix: np.ndarray, x: Array) -> Array:
    """Transform the rows and columns of each tile of `x[n, height, width, channels]`. `matrix` sets their overlap."""
    size = matrix.shape[1]
    slices = [slice(offset, offset + 1 - size or None, _TILE_SIZE) for offset in range(size)]
    rows = _apply_transform(matrix, [x[:, indices] for indices in slices], 0)
    tiles = _apply_transform(matrix, [rows[..., indices, :] for indices in slices], 1)
    return tiles.reshape(len(matrix) ** 2, -1, x.shape[-1])


def _transform_kernel(matrix: np.ndarray, kernel: Array) -> Array:
    return (matrix.astype(kernel.dtype) @ kernel.reshape(matrix.shape[1], -1)).reshape(-1, *kernel.shape[-2:])


def _convolve_forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    image_count, height, width, _ = x.shape
    padded = jax.lax.optimization_barrier(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))))
    tiles = _transform_tiles(_INPUT_TRANSFORM, padded)
    products = tiles @ _transform_kernel(_KERNEL_TRANSFORM, kernel)
    products = products.reshape(*_INPUT_TRANSFORM.shape, image_count, height // _TILE_SIZE, width // _TILE_SIZE, -1)
    columns = _apply_transform(_OUTPUT_TRANSFORM, jnp.unstack(products, axis=1), 4)
    outputs = _apply_transform(_OUTPUT_TRANSFORM, jnp.unstack(columns), 2)
    return outputs.reshape(image_count, height, width, -1), (tiles, kernel)


def _convolve_backward(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """Transpose the convolution with the same transforms; automatic differentiation would make them reductions."""
    tiles, kernel = residuals
    product_cotangent = _transform_tiles(_OUTPUT_TRANSFORM.T, cotangent)
    kernel_cotangent = _transform_kernel(_KERNEL_TRANSFORM.T, jnp.einsum("pti,pto->pio", tiles, product_cotangent))
    return _convolve_winograd(cotangent, kernel[::-1, ::-1].mT), kernel_cotangent.reshape(kernel.shape)


@jax.custom_vjp
def _convolve_winograd(x: Array, kernel: Array) -> Array:
    return _convolve_forward(x, kernel)[0]


_convolve_winograd.defvjp(_convolve_forward, _convolve_backward)


@jax.jit
def convolve_in_tiles(x: Array, kernel: Array) -> Array:
    """Compute `convolve_directly` for a 3 x 3 kernel. The ONNX export recognizes this call by its name."""
    height, width = x.shape[1:3]
    padding = ((0, 0), (0, -height % _TILE_SIZE), (0, -width % _TILE_SIZE), (0, 0))
    return _convolve_winograd(jnp.pad(x, padding), kernel)[:, :height, :width]


def convolve_directly(x: Array, kernel: Array) -> Array:
    """Convolve `x[n, height, width, channels]` with stride 1 and "SAME" padding."""
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolve_on_cpu(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """Replace `lax.conv_general_dilated` in an `nn.Conv` with stride 1 and "SAME" padding."""
    convolve = convolve_in_tiles if len(kernel) == 3 and x.shape[-1] >= _MIN_CHANNELS else convolve_directly
    return convolve(x, kernel)
