"""Preconditioned L-BFGS for one chunk of sets: the compiled part of multi-set retraining."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kshot_jax.array_ops import Array
from kshot_jax.inference import Map
from kshot_jax.inference.lbfgs import OptimizeResult, minimize
from kshot_jax.inference.target import any_in_batch
from kshot_jax.parallel import sequential_vmap
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.softmax.heads import Head, Layers
from kshot_jax.softmax.parameter_layout import ParameterLayout, build_layout
from kshot_jax.softmax.retraining.pair_preconditioning import (
    MAX_CLASS_COUNT,
    build_pair_preconditioner,
    compute_pair_statistics,
)
from kshot_jax.softmax.retraining.preconditioning import (
    build_preconditioner,
    compute_curvature_statistics,
    compute_jacobian,
    reparameterize_along_axes,
)
from kshot_jax.softmax.retraining.tile_likelihood import Block, evaluate_linear_tile, evaluate_nonlinear_tile
from kshot_jax.softmax.retraining.tiles import Tiles

# The preconditioner is rebuilt after each round of L-BFGS steps, and the rounds grow geometrically.
_FIRST_ROUND_STEPS = 8
_ROUND_GROWTH = 8
_MAX_ROUND_STEPS = 128
# Tiles with fewer first-layer rows than this take too little time to repay compiling more shapes of them.
_MIN_SPECIALIZED_TILE_ROWS = 64
# The first round starts far from the optimum, so it uses a subsample if that has enough examples per feature.
_SUBSAMPLE_STRIDE = 4
_MIN_SUBSAMPLE_EXAMPLES_PER_FEATURE = 4


class _TileShape(NamedTuple):
    """The part of a tile that is evaluated."""

    slot_count: int
    stride: int = 1  # between the block's examples


def _init_position(head: Head, layout: ParameterLayout, key: jax.Array, feature_count: int) -> jax.Array:
    """Start a linear head at its prior's location, a hidden layer near it, and later layers at `head`'s values."""
    if not head.hidden:
        return jnp.zeros(head.class_count * (feature_count + 1))
    first_rows, *later_rows = head.init_layers(key, feature_count)
    invert = sequential_vmap(jnp.linalg.inv)
    later_coordinates = [
        (rows - layer.to_rows(key, jnp.zeros_like(rows))) @ invert(compute_jacobian(layer)).T
        for layer, rows in zip(layout.layers[1:], later_rows, strict=True)
    ]
    return jnp.concatenate([rows.ravel() for rows in (first_rows, *later_coordinates)])


def retrain_chunk(settings: tuple[Head, Map], shared: tuple, items: tuple) -> tuple[Layers, Array, Array]:
    """Fit the heads of one chunk of sets. `items` and the results have a leading chunk axis of size one."""
    head, method = settings
    priors, inputs, (variances, axes), seed = shared
    tiles, set_indices = jax.tree.map(lambda leaf: leaf[0], items)
    key = jax.random.key(seed)
    first = reparameterize_along_axes(priors[0], axes)
    layout = build_layout(first, priors[1:], (*head.hidden, head.class_count))
    blocks = Block(inputs @ first.features, inputs @ first.offset, inputs[..., -1])

    slot_count = tiles.labels.shape[-1]
    is_grouped = tiles.block_indices.ndim > 1
    is_specialized = not is_grouped and slot_count * layout.row_counts[0] >= _MIN_SPECIALIZED_TILE_ROWS
    # Sets converge at different steps, so the last passes need only a narrow tile.
    widths = [slot_count, slot_count // 3] if is_specialized and slot_count >= 3 else [slot_count]
    subsample_size = head.class_count * inputs.shape[1] // _SUBSAMPLE_STRIDE
    has_enough_examples = subsample_size >= _MIN_SUBSAMPLE_EXAMPLES_PER_FEATURE * inputs.shape[2]
    is_quadratic_prior = not head.hidden and isinstance(priors[0], Gaussian)
    subsamples = is_specialized and is_quadratic_prior and has_enough_examples
    # The preconditioner captures most of such a problem's curvature, so a longer history saves no steps.
    history_size = 4 if subsamples else 8

    def index_parts(tile: Tiles, part_count: int) -> jax.Array:
        """Index `[part_count, slots]` into `[sets * part_count]`. A linear head's rows start at the block's class."""
        parts = jnp.arange(part_count)[:, None] + (0 if head.hidden else tile.labels[..., None, :])
        return tile.set_indices[..., None, :] * part_count + parts % part_count

    def sum_over_tiles(
        z: Array, is_active: Array, compute_terms: Callable[..., tuple], is_subsampled: jax.Array | None = None
    ) -> tuple:
        """Sum `compute_terms(tile_terms, features)`, of the shapes `[parts, slots, ...]`, to `[sets, parts, ...]`.

        A linear head's terms may cover only its first rows. Tiles with no active set are skipped. If
        `is_subsampled` is provided, each tile runs in its cheapest shape.
        """

        def compute_tile_terms(tile: Tiles, stride: int = 1) -> tuple:
            features, offset, weights = (leaf[tile.block_indices, ::stride] for leaf in blocks)
            block = Block(features, offset, weights * stride)
            if head.hidden:
                heads = jnp.take(z, tile.set_indices, axis=0, mode="clip")
                return compute_terms(evaluate_nonlinear_tile(layout, heads, tile.labels, block), block.features)
            rows = jnp.take(z.reshape(-1, inputs.shape[-1]), index_parts(tile, head.class_count), axis=0, mode="clip")
            return compute_terms(evaluate_linear_tile(rows, block), block.features)

        def add_group(shape: _TileShape, index: jax.Array, totals: tuple) -> tuple:
            block_indices, *slots = (leaf[group_order[index]] for leaf in compacted)
            group = Tiles(block_indices, *(leaf[..., : shape.slot_count] for leaf in slots))
            terms = jax.vmap(compute_tile_terms)(group) if is_grouped else compute_tile_terms(group, shape.stride)
            return tuple(
                total.at[index_parts(group, len(total) // len(z))[..., : term.shape[is_grouped], :]].add(
                    term, mode="drop"
                )
                for total, term in zip(totals, terms, strict=True)
            )

        is_slot_active = jnp.take(is_active, tiles.set_indices, mode="fill", fill_value=False)
        compacted = tiles
        used_widths = widths[:1] if is_subsampled is None else widths
        if len(used_widths) > 1:
            _, *slots = jax.lax.sort((~is_slot_active, tiles.set_indices, tiles.labels))
            compacted = Tiles(tiles.block_indices, *slots)
        active_counts = is_slot_active.sum(axis=-1).reshape(len(is_slot_active), -1).max(axis=1)
        group_order = jnp.argsort(-active_counts)
        first_tile = jax.tree.map(lambda leaf: leaf[(0,) * tiles.block_indices.ndim], tiles)
        first_terms = jax.eval_shape(compute_tile_terms, first_tile)
        totals = tuple(
            jnp.zeros((len(z) * (len(term) if head.hidden else head.class_count), *term.shape[2:]))
            for term in first_terms
        )
        bounds = [jnp.sum(active_counts > width) for width in (*used_widths, 0)]
        shapes = [_TileShape(width) for width in used_widths]
        if subsamples and is_subsampled is not None:
            bounds = [bounds[0], *(jnp.where(is_subsampled, bounds[-1], bound) for bound in bounds)]
            shapes.insert(0, _TileShape(slot_count, _SUBSAMPLE_STRIDE))
        for shape, (start, stop) in zip(shapes, itertools.pairwise(bounds), strict=True):
            totals = jax.lax.fori_loop(start, stop, functools.partial(add_group, shape), totals)
        return tuple(total.reshape(len(z), -1, *total.shape[1:]) for total in totals)

    def compute_loss_and_gradient(
        is_subsampled: jax.Array, z: jax.Array, is_active: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        values, gradients = sum_over_tiles(z, is_active, lambda terms, _: (terms.values, terms.gradient), is_subsampled)
        prior_values, prior_gradients = jax.vmap(jax.value_and_grad(layout.compute_log_prior))(z)
        return -values.sum(axis=1) - prior_values, -gradients.reshape(z.shape) - prior_gradients

    def create_preconditioner(z: Array, is_active: Array) -> Callable[[jax.Array], jax.Array]:
        if subsamples and head.class_count <= MAX_CLASS_COUNT:
            (statistics,) = sum_over_tiles(
                z, is_active, lambda terms, x: (compute_pair_statistics(terms.residuals, x)[None],)
            )
            return build_pair_preconditioner(variances, statistics)
        masses, sums = sum_over_tiles(z, is_active, lambda terms, x: compute_curvature_statistics(terms.residuals, x))
        return build_preconditioner(layout, variances, masses, sums)

    def run_round(state: tuple[OptimizeResult, jax.Array, jax.Array]) -> tuple[OptimizeResult, jax.Array, jax.Array]:
        (position, converged, steps), total_steps, round_steps = state
        round_steps = jnp.minimum(round_steps, method.max_steps - total_steps)
        precondition = create_preconditioner(position, ~converged)
        is_subsampled = subsamples & (total_steps == 0) & (round_steps < method.max_steps)
        objective = functools.partial(compute_loss_and_gradient, is_subsampled)
        result = minimize(
            objective, position, method.tolerance, round_steps, layout.l1, precondition, converged, history_size
        )
        result = OptimizeResult(result.position, result.converged & ~is_subsampled, steps + result.steps)
        next_round_steps = jnp.minimum(round_steps * _ROUND_GROWTH, _MAX_ROUND_STEPS)
        return result, total_steps + round_steps, next_round_steps

    def init_result(set_index: jax.Array) -> OptimizeResult:
        z = _init_position(head, layout, jax.random.fold_in(key, set_index), inputs.shape[-1] - 1)
        return OptimizeResult(z, jnp.zeros((), bool), jnp.zeros((), int))

    result, *_ = jax.lax.while_loop(
        lambda state: any_in_batch(~state[0].converged) & (state[1] < method.max_steps),
        run_round,
        (jax.vmap(init_result)(set_indices), jnp.zeros((), int), jnp.asarray(_FIRST_ROUND_STEPS)),
    )
    layers = layout.to_layers(key, jnp.asarray(result.position))
    return jax.tree.map(lambda leaf: leaf[None], (layers, result.converged, result.steps))
