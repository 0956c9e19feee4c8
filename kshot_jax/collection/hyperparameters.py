"""The fitted numbers of the collection model. `tools/fit_collection_hyperparameters.py` writes their file."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

from kshot_jax.io.paths import ASSETS_DIRECTORY, PathLike

PACKAGED_PATH = ASSETS_DIRECTORY / "collection-hyperparameters.json"


class GraphHyperparameters(NamedTuple):
    """How the rows are embedded and smoothed."""

    whitening: (
        float  # a component that holds the fraction v of its block's variance is scaled by (1 + whitening v)^-1/2
    )
    neighbor_rate: float  # a row has neighbor_rate * sqrt(rows of its cell) neighbors
    similarity_exponent: float  # a neighbor's weight is this power of its cosine similarity
    diffusion_length: float  # the mean length of the random walk over which a row is averaged


class ClassifierHyperparameters(NamedTuple):
    """The prior of the softmax's weights."""

    weight_variance: float
    intercept_variance: float  # relative to weight_variance
    smoothed_odds: float  # the prior variance of the smoothed embedding, relative to that of the plain one
    block_prior_count: float  # the degrees of freedom of the hyperprior on each block's variance
    name_weight_mean: float
    name_weight_scale: float
    name_centering: float  # the fraction of a name's mean score that is subtracted
    coverage_noise: float  # the noise variance of the Gaussian process that measures coverage


class CalibrationHyperparameters(NamedTuple):
    """Regression coefficients from the softmax's outputs to probabilities. `calibration.py` lists their features."""

    known_logit: tuple[float, ...]  # of the log odds that a row's class is known
    log_inverse_temperature: tuple[float, ...]
    neighbor_weight: float  # of the neighbors' log-probabilities
    frequency_weight: float  # of the log of each class's inferred frequency
    log_effect_scale: tuple[float, ...]  # of the collection's random effect on those log odds


class CollectionHyperparameters(NamedTuple):
    """All fitted numbers of the collection model."""

    graph: GraphHyperparameters
    classifier: ClassifierHyperparameters
    calibration: CalibrationHyperparameters
    kernel_sharpness: float  # the inverse of the cosine distance over which a label covers other rows


@functools.cache
def load_collection_hyperparameters(path: PathLike = PACKAGED_PATH) -> CollectionHyperparameters:
    """Read a file of hyperparameters. An unknown or a missing key raises a TypeError or a KeyError."""
    stored = json.loads(Path(path).read_text(encoding="utf-8"))
    calibration: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in stored.pop("calibration").items()
    }
    return CollectionHyperparameters(
        GraphHyperparameters(**stored.pop("graph")),
        ClassifierHyperparameters(**stored.pop("classifier")),
        CalibrationHyperparameters(**calibration),
        **stored,
    )


def format_collection_hyperparameters(hyperparameters: CollectionHyperparameters) -> str:
    """Return the JSON text that `load_collection_hyperparameters` reads."""
    groups = hyperparameters._asdict().items()
    return json.dumps(
        {name: group._asdict() if hasattr(group, "_asdict") else group for name, group in groups}, indent=1
    )
