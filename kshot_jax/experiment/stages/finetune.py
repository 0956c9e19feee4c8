"""Fine-tunes a network on episodes of its base classes, with gradients through the classifier's fit."""

import dataclasses

import jax
import numpy as np
import optax

from kshot_jax.api import fit_posterior, predict_log_probs
from kshot_jax.backbones.cnn import Params
from kshot_jax.backbones.network import Network
from kshot_jax.backbones.recipes import Recipe, augment_images, make_optimizer
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.episodes import draw_episodes, make_feasible_plan
from kshot_jax.errors import InputError
from kshot_jax.progress import create_progress_bar

# Many classes with few queries each give more comparisons per image than a 5-way episode does.
_WAYS = 10
_SHOTS = 2
_QUERIES = 4


def finetune_network(network: Network, base: Dataset, episode_count: int, learning_rate: float, seed: int) -> Network:
    """Take one Adam step on the query NLL of each episode. The network's softmax layer is not updated."""
    episodes = draw_episodes(base, make_feasible_plan(base, _WAYS, _SHOTS, _QUERIES), seed, episode_count)
    recipe = Recipe(optimizer="adam", learning_rate=learning_rate, weight_decay=0.0)
    optimizer = make_optimizer(recipe, episode_count)
    support_size = episodes.support.shape[1]

    def compute_loss(params: Params, pixels: jax.Array) -> jax.Array:
        features = dataclasses.replace(network, params=params, mirror=False).apply(pixels)
        posterior = fit_posterior(None, features[:support_size], episodes.support_labels, episodes.ways)
        log_probs = predict_log_probs(posterior, features[support_size:])
        return -log_probs[np.arange(len(log_probs)), episodes.query_labels].mean()

    @jax.jit
    def run_step(
        params: Params, state: optax.OptState, step: int, pixels: jax.Array
    ) -> tuple[Params, optax.OptState, jax.Array]:
        pixels = augment_images(jax.random.fold_in(jax.random.key(seed), step), pixels, recipe)
        nll, gradient = jax.value_and_grad(compute_loss)(params, pixels)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, nll

    params = network.params
    state = jax.jit(optimizer.init)(params)
    with create_progress_bar("Fine-tuning", episode_count, "episode") as bar:
        for step, indices in enumerate(np.hstack([episodes.support, episodes.query])):
            params, state, nll = run_step(params, state, step, base.x[indices])
            if not np.isfinite(nll):
                raise InputError(f"Fine-tuning diverged; lower finetune.learning_rate from {learning_rate:g}.")
            bar.update()
    return dataclasses.replace(network, params=jax.device_get(params))
