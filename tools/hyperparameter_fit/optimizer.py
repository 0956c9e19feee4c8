"""Minimises the queries' log loss by Adam, with gradients through the whole fit."""

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kshot_jax.discriminant.hyperparameters import COEFFICIENT_NAMES, Hyperparameters, build_hyperparameters
from kshot_jax.discriminant.posterior import compute_log_probs, compute_logits, fit_mode
from kshot_jax.discriminant.scores import compute_query_scores
from kshot_jax.io.atomic import write_text
from tools.hyperparameter_fit.episodes import Episode

# Coefficients, keyed by "quantity" for an intercept and by "quantity/covariate" for a slope.
type Values = dict[str, float]
type BatchSampler = Callable[[np.random.Generator], list[Episode]]

_KEYS = {
    (quantity, name): quantity if name == "intercept" else f"{quantity}/{name}"
    for quantity, names in COEFFICIENT_NAMES.items()
    for name in names
}
KEYS = tuple(_KEYS.values())
_MAX_EPISODE_GRADIENT_NORM = 1.5
_ERROR_INVERSE_TEMPERATURE = 6
_TEMPERATURE_NODES = np.linspace(-3, 3, 19, dtype=np.float32)


def _nest(values: Mapping[str, float]) -> dict[str, dict[str, float]]:
    return {q: {name: values[_KEYS[q, name]] for name in names} for q, names in COEFFICIENT_NAMES.items()}


def to_hyperparameters(values: Mapping[str, float]) -> Hyperparameters:
    """Build the model's hyperparameters from flat coefficients."""
    return build_hyperparameters(_nest(values))


def read_values(path: Path) -> Values:
    """Read the flat coefficients of a hyperparameter file."""
    coefficients = json.loads(path.read_bytes())
    return {key: coefficients[quantity][name] for (quantity, name), key in _KEYS.items()}


def write_values(path: Path, values: Values) -> None:
    """Write a hyperparameter file, with one quantity per line."""
    rounded = _nest({key: round(float(value), 3) for key, value in values.items()})
    lines = (f" {json.dumps(quantity)}: {json.dumps(coefficients)}" for quantity, coefficients in rounded.items())
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def _compute_loss(vector: jax.Array, episode: Episode, error_weight: float) -> tuple[jax.Array, jax.Array]:
    """Return the training objective, and the queries' log loss plus `error_weight` times a smooth error rate.

    The spread of the temperature is a variance between tasks, so it is fitted to the likelihood of a whole episode,
    whose queries share one temperature. Every other coefficient is fitted to the queries' marginal predictions.
    """
    hyperparameters = to_hyperparameters(dict(zip(KEYS, vector, strict=True)))
    data = episode.data
    counts = jnp.zeros(len(data.class_frequencies)).at[data.y].add(data.weights)
    data = data._replace(class_frequencies=data.class_frequencies * (counts + hyperparameters.class_pseudocount()))
    posterior, _ = fit_mode(hyperparameters, episode.prior, data, len(counts))
    scores = compute_query_scores(posterior.sources, posterior.means, episode.queries)
    spread = hyperparameters.temperature_spread(jax.lax.stop_gradient(posterior.sources.statistics))
    log_probs = compute_log_probs(posterior._replace(temperature_spread=jax.lax.stop_gradient(spread)), scores)
    one_hot = jax.nn.one_hot(episode.labels, len(counts))
    errors = 1 - jax.nn.softmax(_ERROR_INVERSE_TEMPERATURE * log_probs)
    loss = (one_hot * (error_weight * errors - log_probs)).sum(axis=1).mean()

    logits, log_frequencies = jax.lax.stop_gradient((compute_logits(posterior, scores), posterior.log_frequencies))
    tempered = jax.nn.log_softmax(jnp.exp(spread * _TEMPERATURE_NODES)[:, None, None] * logits + log_frequencies)
    log_likelihood = jax.nn.logsumexp((one_hot * tempered).sum(axis=(1, 2)) - _TEMPERATURE_NODES**2 / 2)
    return loss - log_likelihood / len(one_hot), loss


_compute_gradient = jax.jit(jax.grad(_compute_loss, has_aux=True))


def compute_losses(values: Values, episodes: list[Episode]) -> np.ndarray:
    """Return each episode's log loss."""
    vector = np.array([values[key] for key in KEYS], np.float32)
    return np.array([_compute_gradient(vector, episode, 0.0)[1] for episode in episodes])


def minimize_loss(
    values: Values,
    free_keys: Collection[str],
    draw_batch: BatchSampler,
    step_count: int,
    learning_rate: float,
    error_weight: float = 0.0,
) -> tuple[Values, list[float]]:
    """Optimise the coefficients at `free_keys`, and return all coefficients and each step's mean loss."""
    rng = np.random.default_rng(0)
    vector = np.array([values[key] for key in KEYS], np.float32)
    is_free = np.isin(KEYS, list(free_keys))
    optimizer = optax.adam(optax.linear_schedule(learning_rate, 0, step_count), b1=0.8, b2=0.98, eps=1e-4)

    @jax.jit
    def update(vector: jax.Array, state: optax.OptState, gradients: jax.Array) -> tuple[jax.Array, optax.OptState]:
        (total,), _ = optax.per_example_global_norm_clip([gradients], _MAX_EPISODE_GRADIENT_NORM)
        updates, state = optimizer.update(total / len(gradients), state)
        return optax.apply_updates(vector, updates), state

    state = optimizer.init(vector)
    losses = []
    for step in range(step_count):
        results = [_compute_gradient(vector, episode, error_weight) for episode in draw_batch(rng)]
        gradients = np.where(is_free, np.array([gradient for gradient, _ in results]), 0)
        if not np.isfinite(gradients).all():
            raise FloatingPointError(f"A gradient at step {step} is not finite.")
        vector, state = update(vector, state, gradients)
        losses.append(float(np.mean([loss for _, loss in results])))
    return dict(zip(KEYS, np.asarray(vector).tolist(), strict=True)), losses
