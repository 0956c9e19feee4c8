"""The default model's hyperparameters. `python -m tools.fit_hyperparameters` fits the packaged values."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import jax

from kshot_jax.array_ops import Scalar, scalar_exp, scalar_sigmoid
from kshot_jax.discriminant.task_statistics import QueryStatistics, TaskStatistics
from kshot_jax.errors import InputError
from kshot_jax.io.paths import ASSETS_DIRECTORY, PathLike

PACKAGED_HYPERPARAMETERS = ASSETS_DIRECTORY / "classifier-settings.json"

type Coefficients = Mapping[str, Mapping[str, Scalar]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantity:
    """A generalised linear function of statistics: inverse_link(intercept + slopes . covariates)."""

    intercept: Scalar
    slopes: tuple[Scalar, ...]
    covariates: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    inverse_link: Callable[[Scalar], Scalar] = dataclasses.field(metadata={"static": True})

    def evaluate_linear(self, statistics: TaskStatistics | None = None, /, **values: Scalar) -> Any:
        """Return the linear predictor. A covariate that is in neither `values` nor `statistics` raises."""
        total = self.intercept
        for name, slope in zip(self.covariates, self.slopes, strict=True):
            total = total + slope * (values[name] if name in values else attrgetter(name)(statistics))
        return total

    def __call__(self, statistics: TaskStatistics | None = None, /, **values: Scalar) -> Any:
        """Return the quantity's value."""
        return self.inverse_link(self.evaluate_linear(statistics, **values) if self.slopes else self.intercept)


def _positive(covariates: str = "") -> Any:
    """Declare a quantity with a log link and space-separated `covariates`."""
    return dataclasses.field(metadata={"inverse_link": scalar_exp, "covariates": tuple(covariates.split())})


def _round_exp(x: Scalar) -> Scalar:
    """Return the positive integer nearest to exp(x), with the gradient of exp(x)."""
    value = scalar_exp(x)
    if isinstance(value, jax.Array):
        return value + jax.lax.stop_gradient(value.round().clip(1) - value)
    return float(max(round(float(value)), 1))


def _positive_integer() -> Any:
    """Declare a quantity with a log link that is rounded."""
    return dataclasses.field(metadata={"inverse_link": _round_exp, "covariates": ()})


def _fraction(covariates: str = "") -> Any:
    """Declare a quantity with a logit link and space-separated `covariates`."""
    return dataclasses.field(metadata={"inverse_link": scalar_sigmoid, "covariates": tuple(covariates.split())})


_OPEN_SET_COVARIATES = " ".join(QueryStatistics._fields) + " names.trust support.inverse_shots"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hyperparameters:
    """Every fitted quantity, with its link and covariates. docs/method.md defines each."""

    # Standardisation
    outlier_radius: Quantity = _positive()
    duplicate_radius: Quantity = _positive()
    duplicate_radius_decay: Quantity = _positive()
    variance_cap: Quantity = _positive("inverse_count one_shot_feature_deficit")
    prior_dimension: Quantity = _positive()
    dimension_pseudocount: Quantity = _positive()
    separation_pseudocount: Quantity = _positive()
    # Class means
    between_fraction: Quantity = _fraction(
        "support.separation support.log_width support.feature_deficit support.one_shot_feature_deficit "
        "names.agreement prior.trust"
    )
    ridge: Quantity = _positive("support.log_width support.separation support.feature_deficit prior.trust")
    mean_norm_exponent: Quantity = _fraction(
        "support.log_width support.log_dimension support.feature_deficit prior.trust"
    )
    query_norm_exponent: Quantity = _fraction("support.log_width support.log_dimension support.feature_deficit")
    mean_norm_penalty: Quantity = _positive("support.log_width support.feature_deficit")
    degrees_of_freedom: Quantity = _positive("support.feature_deficit")
    view_fraction: Quantity = _fraction()
    view_scatter_scale: Quantity = _positive()
    # Neighbours
    kernel_exponent: Quantity = _positive_integer()
    neighbor_count_penalty: Quantity = _positive()
    # Names
    cosine_floor: Quantity = _positive()
    origin_pseudocount: Quantity = _positive()
    name_bias_pseudocount: Quantity = _positive()
    name_bias_pool_count: Quantity = _positive()
    name_trust: Quantity = _fraction()
    name_scale: Quantity = _positive()
    name_scale_spread: Quantity = _positive()
    name_noise_rate: Quantity = _fraction()
    name_own_correction: Quantity = _positive()
    name_cross_correction: Quantity = _positive()
    name_inverse_temperature: Quantity = _positive()
    # Learned prior
    shift_variance_floor: Quantity = _positive()
    prior_trust: Quantity = _fraction("distance_shift direction_shift variance_shift separation_loss")
    centre_pseudocount: Quantity = _positive("log_base_class_count")
    base_inverse_temperature: Quantity = _positive()
    hubness_penalty: Quantity = _positive()
    adjustment_fraction: Quantity = _fraction("prior.log_class_count")
    # Unlabelled examples
    pool_scatter_scale: Quantity = _positive("pool.variance_ratio names.trust")
    pool_saturation_count: Quantity = _positive()
    pool_inverse_temperature: Quantity = _positive()
    pool_match_inverse_temperature: Quantity = _positive()
    pool_max_count: Quantity = _positive("pool.shift pool.variance_ratio")
    pool_half_mass: Quantity = _positive()
    pool_count_scale: Quantity = _positive()
    # Stacking and prediction
    means_weight: Quantity = _positive(
        "support.log_dimension support.norm_variation support.dimension_reliability support.inverse_shots "
        "support.log_width support.separation support.log_class_count support.feature_deficit "
        "support.one_shot_feature_deficit names.agreement names.trust views.present views.variance pool.present "
        "prior.trust prior.unvalidated prior.norm_deficit"
    )
    neighbors_weight: Quantity = _positive("support.feature_deficit")
    names_weight: Quantity = _positive("names.agreement support.inverse_count")
    base_weight: Quantity = _positive("log_base_class_count")
    means_weight_spread: Quantity = _positive()
    other_weights_spread: Quantity = _positive()
    class_pseudocount: Quantity = _positive()
    temperature_spread: Quantity = _positive("support.log_shots support.inverse_count names.trust")
    # Open-set prediction and posterior draws
    novel_class_odds: Quantity = _positive(_OPEN_SET_COVARIATES)
    unrelated_odds: Quantity = _positive(_OPEN_SET_COVARIATES)
    unknown_threshold: Quantity = _positive()
    logit_variance_scale: Quantity = _positive("scatter_alignment support.inverse_shots support.log_shots")


# For each quantity, the keys of its coefficients in a file.
COEFFICIENT_NAMES = {
    field.name: ("intercept", *field.metadata["covariates"]) for field in dataclasses.fields(Hyperparameters)
}


def _check_keys(owner: str, provided: Mapping[str, object], expected: tuple[str, ...]) -> None:
    unknown = sorted(set(provided) - set(expected))
    missing = sorted(set(expected) - set(provided))
    if unknown or missing:
        raise InputError(f"Wrong keys in {owner}: unknown {unknown}, missing {missing}.")


def build_hyperparameters(coefficients: Coefficients) -> Hyperparameters:
    """Build hyperparameters from `{quantity: {coefficient: value}}`. An unknown or missing key raises InputError."""
    _check_keys("the hyperparameters", coefficients, tuple(COEFFICIENT_NAMES))
    quantities = {}
    for field in dataclasses.fields(Hyperparameters):
        values = coefficients[field.name]
        _check_keys(f"the hyperparameter {field.name}", values, COEFFICIENT_NAMES[field.name])
        slopes = tuple(values[name] for name in field.metadata["covariates"])
        quantities[field.name] = Quantity(values["intercept"], slopes, **field.metadata)
    return Hyperparameters(**quantities)


@functools.cache
def load_hyperparameters(path: PathLike = PACKAGED_HYPERPARAMETERS) -> Hyperparameters:
    """Read hyperparameters from the JSON file at `path`, by default the packaged one."""
    return build_hyperparameters(json.loads(Path(path).read_bytes()))
