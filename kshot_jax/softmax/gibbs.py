"""The Gibbs step that lets a Markov chain move between the components of a mixture prior."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from kshot_jax.softmax.heads import compute_logits
from kshot_jax.softmax.parameter_layout import ParameterLayout


def build_gibbs_step(
    layout: ParameterLayout, curvature: jax.Array, log_likelihood: Callable[[jax.Array], jax.Array]
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Build `(key, z) -> z`, which resamples the component of each first-layer row in turn, given the other rows.

    `curvature[r]` approximates the likelihood's curvature in a row, and `log_likelihood` takes logits `[n, classes]`.
    """
    first = layout.layers[0]
    assert first.build_proposal is not None
    propose = first.build_proposal(curvature)
    transposed_features = first.features.T

    def gibbs_step(key: jax.Array, z: jax.Array) -> jax.Array:
        proposal_key, choice_key = jax.random.split(key)
        rows = layout.unpack(z)[0]
        moves, log_weights = propose(proposal_key, rows)
        # A move changes one row's outputs, so the head gets the outputs as its offset, under an empty first layer.
        layers = (rows[:, :0], *layout.to_later_layers(z))

        def score_outputs(outputs: jax.Array) -> jax.Array:
            return log_likelihood(compute_logits(layers, first.features[:, :0], outputs))

        def resample_row(outputs: jax.Array, item: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            row_index, output_changes, perturbed_log_weights = item
            candidates = jnp.tile(outputs, (len(output_changes), 1, 1)).at[:, row_index].add(output_changes)
            component = jnp.argmax(perturbed_log_weights + jax.vmap(score_outputs)(candidates))  # Gumbel-max
            return candidates[component], component

        row_indices = jnp.arange(len(rows))
        perturbed_log_weights = log_weights + jax.random.gumbel(choice_key, log_weights.shape)
        items = (row_indices, moves @ transposed_features, perturbed_log_weights)
        _, components = jax.lax.scan(resample_row, rows @ transposed_features + first.offset, items)
        return z.at[: rows.size].add(moves[row_indices, components].ravel())

    return gibbs_step
