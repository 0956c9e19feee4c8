"""Training recipes: the optimizer, its schedule and the data augmentation."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kshot_jax.backbones.cnn import Params


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a CNN's training."""

    epochs: float = 10.0
    optimizer: str = "muon"  # or "adam"
    batch_size: int = 128
    learning_rate: float = 4e-3
    weight_decay: float = 0.1  # Decoupled; the softmax layer has a Gaussian prior instead.
    head_variance: float = 0.04
    dropout_rate: float = 0.1
    batch_norm: bool = True
    flip: bool = True
    shift: int = 2  # The largest translation, in pixels.


RECIPES = {
    "fast": Recipe(),
    # Section 3.2.1 gives the optimizer, the dropout rate and the decayed layers.
    # launch/select_recipe.py chooses the duration, the learning rate and the augmentation.
    "thesis": Recipe(24.0, "adam", 128, 1e-3, dropout_rate=0.5, batch_norm=False, flip=True, shift=2),
}


def _mask_kernels(params: Params, prefix: str = "") -> Params:
    """Mark the kernels of the layers whose names start with `prefix`."""
    return jax.tree.map_with_path(lambda path, _: path[0].key.startswith(prefix) and path[1].key == "kernel", params)


def _get_muon_dimensions(params: Params) -> Params:
    """Treat each kernel as a matrix from its leading axes to its last; Adam updates the other parameters."""

    def get_dimensions(is_kernel: bool, leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
        output_axis = leaf.ndim - 1
        return optax.contrib.MuonDimensionNumbers(tuple(range(output_axis)), output_axis) if is_kernel else None

    return jax.tree.map(get_dimensions, _mask_kernels(params), params)


def make_optimizer(recipe: Recipe, step_count: int) -> optax.GradientTransformation:
    """Build the recipe's optimizer, with a linear warm-up over 5% of the steps and a linear decay to zero."""
    warmup_steps = max(step_count // 20, 1)
    warmup = optax.linear_schedule(recipe.learning_rate / 10, recipe.learning_rate, warmup_steps)
    decay = optax.linear_schedule(recipe.learning_rate, 0, max(step_count - warmup_steps, 1))
    schedule = optax.join_schedules([warmup, decay], [warmup_steps])
    if recipe.optimizer == "adam":
        mask = functools.partial(_mask_kernels, prefix="dense")
        return optax.adamw(schedule, weight_decay=recipe.weight_decay, mask=mask)
    return optax.contrib.muon(
        schedule,
        beta=0.9,
        weight_decay=recipe.weight_decay,
        muon_weight_dimension_numbers=_get_muon_dimensions,
        consistent_rms=0.2,
    )


def augment_images(key: Array, pixels: Array, recipe: Recipe) -> Array:
    """Translate each image of `pixels[n, height, width, 3]` at random, reflecting its border, and flip it."""
    image_count, height, width, _ = pixels.shape
    row_key, column_key, flip_key = jax.random.split(key, 3)

    def draw_indices(key: Array, size: int) -> Array:
        shifted = jnp.arange(size) + jax.random.randint(key, (image_count, 1), -recipe.shift, recipe.shift + 1)
        return size - 1 - jnp.abs(size - 1 - jnp.abs(shifted))

    rows = draw_indices(row_key, height)
    columns = draw_indices(column_key, width)
    if recipe.flip:
        columns = jnp.where(jax.random.bernoulli(flip_key, shape=(image_count, 1)), columns[:, ::-1], columns)
    return jax.vmap(lambda image, rows, columns: image[rows[:, None], columns])(pixels, rows, columns)
