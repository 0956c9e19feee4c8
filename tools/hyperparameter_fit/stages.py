"""Which coefficients are fitted together, their initial values, and the episodes on which they are fitted."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from numpy.random import Generator

from kshot_jax.discriminant.hyperparameters import Hyperparameters
from tools.hyperparameter_fit.datasets import FeatureSet
from tools.hyperparameter_fit.episodes import (
    FEW_SHOT,
    MANY_SHOT,
    ONE_SHOT,
    TABLE,
    Episode,
    Shape,
    add_outlier,
    draw_class_vectors,
    draw_feature_set,
    draw_pool,
    draw_task,
    learn_priors,
    pad_prior,
    pad_task,
)
from tools.hyperparameter_fit.optimizer import KEYS, BatchSampler, Values


class Stage(NamedTuple):
    """A group of coefficients."""

    initial_values: Values
    # Returns None if the feature sets hold no evidence about these coefficients.
    build_sampler: Callable[[list[FeatureSet], Hyperparameters], BatchSampler | None]
    step_factor: int = 1
    error_weight: float = 0.0


def _get_max_width(feature_sets: list[FeatureSet]) -> int:
    return max(features.x.shape[-1] for features in feature_sets)


def _batch_episodes(draw_episode: Callable[[Generator, Shape], Episode], shapes: list[Shape]) -> BatchSampler:
    return lambda rng: [draw_episode(rng, shape) for shape in shapes]


def _build_plain_sampler(feature_sets: list[FeatureSet], shapes: list[Shape]) -> BatchSampler:
    def draw_episode(rng: Generator, shape: Shape) -> Episode:
        task = draw_task(rng, draw_feature_set(rng, feature_sets, shape), shape)
        return pad_task(add_outlier(rng, task) if rng.random() < 0.03 else task, shape, _get_max_width(feature_sets))

    return _batch_episodes(draw_episode, shapes)


def _build_example_sampler(feature_sets: list[FeatureSet], _: Hyperparameters) -> BatchSampler:
    return _build_plain_sampler(feature_sets, [ONE_SHOT] * 9 + [FEW_SHOT] * 6 + [TABLE] * 3 + [MANY_SHOT])


def _build_table_sampler(feature_sets: list[FeatureSet], _: Hyperparameters) -> BatchSampler:
    return _build_plain_sampler(feature_sets, [TABLE._replace(example_count=20)] * 20 + [TABLE] * 8)


def _build_name_sampler(feature_sets: list[FeatureSet], _: Hyperparameters) -> BatchSampler | None:
    named_sets = [features for features in feature_sets if features.class_vectors is not None]

    def draw_episode(rng: Generator, shape: Shape) -> Episode:
        zero_shot_fraction = rng.choice([0, 0.3, 0.7, 1], p=[0.7, 0.12, 0.06, 0.12])
        task = draw_task(rng, draw_feature_set(rng, named_sets, shape), shape, zero_shot_fraction)
        return pad_task(task, shape, _get_max_width(feature_sets), vectors=draw_class_vectors(rng, task, named_sets))

    shapes = [ONE_SHOT] * 10 + [FEW_SHOT] * 5
    if any(features.kind == "large" for features in named_sets):
        shapes.append(MANY_SHOT._replace(example_count=240))
    return _batch_episodes(draw_episode, shapes) if named_sets else None


def _build_view_sampler(feature_sets: list[FeatureSet], _: Hyperparameters) -> BatchSampler | None:
    view_sets = [features for features in feature_sets if features.x.shape[1] > 1]
    named_sets = [features for features in view_sets if features.class_vectors is not None]

    def draw_episode(rng: Generator, shape: Shape) -> Episode:
        task = draw_task(rng, draw_feature_set(rng, view_sets, shape), shape)
        vectors = None if task.features.class_vectors is None else draw_class_vectors(rng, task, named_sets)
        return pad_task(task, shape, _get_max_width(view_sets), min(s.x.shape[1] for s in view_sets), vectors)

    return _batch_episodes(draw_episode, [ONE_SHOT] * 8) if view_sets else None


def _build_pool_sampler(feature_sets: list[FeatureSet], _: Hyperparameters) -> BatchSampler:
    shape = ONE_SHOT._replace(class_count=16, kinds={"photos": 1, "large": 3, "table": 0.2})
    named_sets = [features for features in feature_sets if features.class_vectors is not None]

    def draw_episode(rng: Generator, has_names: bool) -> Episode:
        zero_shot_fraction = rng.choice([0, 0.4, 1], p=[0.7, 0.15, 0.15]) if has_names else 0
        features = draw_feature_set(rng, named_sets if has_names else feature_sets, shape)
        task = draw_task(rng, features, shape, zero_shot_fraction)
        vectors = draw_class_vectors(rng, task, named_sets) if has_names else None
        pool = draw_pool(rng, task, feature_sets)
        return pad_task(task, shape, _get_max_width(feature_sets), vectors=vectors, pool=pool)

    return lambda rng: [draw_episode(rng, bool(named_sets) and index < 2) for index in range(9)]


def _build_prior_sampler(feature_sets: list[FeatureSet], hyperparameters: Hyperparameters) -> BatchSampler:
    width = MANY_SHOT.feature_count
    base_sets = [s for s in feature_sets if s.kind != "table" and s.x.shape[-1] <= width and s.class_count >= 10]
    pairs = [pair for features in base_sets for pair in learn_priors(features, hyperparameters)]
    novel_sets = [novel for novel, _ in pairs]
    priors = {id(novel): jax.device_put(pad_prior(prior, width)) for novel, prior in pairs}

    def draw_episode(rng: Generator, shape: Shape) -> Episode:
        shape = shape._replace(class_count=16, feature_count=width, kinds={"photos": 1, "large": 3, "novel": 6})
        novel = draw_feature_set(rng, novel_sets, shape)
        mismatched = [s for s in novel_sets if s.x.shape[-1] == novel.x.shape[-1] and s.domain != novel.domain]
        owner = mismatched[rng.integers(len(mismatched))] if mismatched and rng.random() < 0.25 else novel
        return pad_task(draw_task(rng, novel, shape), shape, width, prior=priors[id(owner)])

    return _batch_episodes(draw_episode, [ONE_SHOT] * 10 + [FEW_SHOT] * 5)


def _build_network_sampler(feature_sets: list[FeatureSet], hyperparameters: Hyperparameters) -> BatchSampler | None:
    has_network = any(features.kind == "novel" for features in feature_sets)
    return _build_prior_sampler(feature_sets, hyperparameters) if has_network else None


def _select_slopes(*patterns: str) -> Values:
    """Return zero for each slope whose covariate's name contains one of `patterns`, outside the open-set model."""
    slopes = [key for key in KEYS if not key.startswith(("novel_class_odds", "unrelated_odds", "logit_variance_scale"))]
    return {key: 0.0 for key in slopes if any(pattern in key.partition("/")[2] for pattern in patterns)}


_TABLE_SLOPES = _select_slopes("feature_deficit")
_NETWORK_SLOPES = _select_slopes("unvalidated", "norm_deficit")
_POOL_SLOPES = _select_slopes("pool.") | {"pool_scatter_scale/names.trust": 0.0}
_NAME_SLOPES = _select_slopes("names.") | {
    f"{q}/support.inverse_count": 0.0 for q in ("names_weight", "temperature_spread")
}
_SUPPORT_SLOPES = _select_slopes("support.", "inverse_count")

STAGES = {
    "examples": Stage(
        {key: 0.0 for key in _SUPPORT_SLOPES if key not in _TABLE_SLOPES | _NAME_SLOPES}
        | {"outlier_radius": 1.4, "duplicate_radius": -3, "duplicate_radius_decay": 3, "variance_cap": 1}
        | {"prior_dimension": 3, "dimension_pseudocount": 1, "separation_pseudocount": 1, "between_fraction": 0}
        | {"ridge": 0, "mean_norm_exponent": -1, "query_norm_exponent": 1, "mean_norm_penalty": -1}
        | {"degrees_of_freedom": 0, "kernel_exponent": 2, "neighbor_count_penalty": -2, "class_pseudocount": 3}
        | {"means_weight": 3, "neighbors_weight": 0, "means_weight_spread": -1, "other_weights_spread": -0.5}
        | {"temperature_spread": -0.7},
        _build_example_sampler,
        step_factor=2,
    ),
    "tables": Stage(_TABLE_SLOPES, _build_table_sampler, error_weight=2.0),
    "names": Stage(
        {key: 0.0 for key in _NAME_SLOPES if key not in _POOL_SLOPES}
        | {"cosine_floor": -4, "origin_pseudocount": -1, "name_bias_pseudocount": 1}
        | {"name_trust": 1, "name_scale": 2.5, "name_scale_spread": -1, "name_noise_rate": -4, "names_weight": 0}
        | {"name_own_correction": -1, "name_cross_correction": -1, "name_inverse_temperature": 3},
        _build_name_sampler,
    ),
    "views": Stage(_select_slopes("views.") | {"view_fraction": -1, "view_scatter_scale": 0}, _build_view_sampler),
    "pool": Stage(
        _POOL_SLOPES
        | {"pool_scatter_scale": -2, "pool_saturation_count": 5, "pool_inverse_temperature": 0, "pool_max_count": 1}
        | {"pool_match_inverse_temperature": 3, "pool_half_mass": 0, "pool_count_scale": 0, "name_bias_pool_count": 1},
        _build_pool_sampler,
    ),
    "prior": Stage(
        _select_slopes("prior.trust", "prior.log_class_count", "log_base_class_count")
        | {"shift_variance_floor": -5, "base_inverse_temperature": 2, "hubness_penalty": -0.5, "base_weight": -1}
        | {"adjustment_fraction": 1, "centre_pseudocount": 2, "prior_trust": 6, "prior_trust/separation_loss": -4}
        | {f"prior_trust/{name}_shift": -2 for name in ("distance", "direction", "variance")},
        _build_prior_sampler,
    ),
    "networks": Stage(_NETWORK_SLOPES, _build_network_sampler),
}
INITIAL_VALUES = dict.fromkeys(KEYS, 0.0) | {
    key: float(value) for stage in STAGES.values() for key, value in stage.initial_values.items()
}
