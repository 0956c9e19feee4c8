"""The file of a fitted `KShotClassifier`: its parameters and training set, from which loading refits it."""

from collections.abc import Mapping

import numpy as np

from kshot_jax.discriminant.learned_prior import LearnedPrior
from kshot_jax.errors import InputError
from kshot_jax.estimator import KShotClassifier, TrainingSet
from kshot_jax.inference import Adam, Advi, Map, Method, Nuts
from kshot_jax.io.archive import Arrays, Header, get_finite_array
from kshot_jax.io.formats.container import ESTIMATOR_FORMAT, open_container, save_container
from kshot_jax.io.formats.priors import deserialize_prior, serialize_prior
from kshot_jax.io.paths import PathLike
from kshot_jax.priors.base import Prior, Scaled
from kshot_jax.priors.bias import WithBias
from kshot_jax.priors.gaussian import Gaussian
from kshot_jax.priors.laplace import Laplace
from kshot_jax.priors.mixture import Mixture
from kshot_jax.priors.student import StudentT

# Stored name: (class, {file key: attribute}). A file can name only these classes, so loading runs no other code.
type _KeyMaps[T] = dict[str, tuple[type[T], dict[str, str]]]

_FAMILIES: _KeyMaps[Prior] = {
    "Gaussian": (Gaussian, {"mean": "mean", "root": "root"}),
    "StudentT": (StudentT, {"mean": "mean", "root": "root", "df": "df"}),
    "Laplace": (Laplace, {"location": "location", "scale": "scale"}),
    "Mixture": (Mixture, {"log_weights": "log_weights", "means": "means", "roots": "roots"}),
    "WithBias": (WithBias, {"weights": "weights", "bias": "bias"}),
    "Scaled": (Scaled, {"unit": "unit", "factor": "factor"}),
}
_METHODS: _KeyMaps[Method] = {
    "Map": (Map, {"weight_space": "weight_space", "tolerance": "tolerance", "max_steps": "max_steps"}),
    "Adam": (Adam, {"weight_space": "weight_space", "steps": "steps", "learning_rate": "learning_rate"}),
    "Advi": (
        Advi,
        {
            "weight_space": "weight_space",
            "full_rank": "full_rank",
            "steps": "steps",
            "draws": "draws",
            "learning_rate": "learning_rate",
        },
    ),
    "Nuts": (
        Nuts,
        {
            "weight_space": "weight_space",
            "warmup": "warmup",
            "draws": "draws",
            "chains": "chains",
            "first_tree_depth": "first_tree_depth",
            "max_tree_depth": "max_tree_depth",
            "target_accept_prob": "target_accept_prob",
        },
    ),
}


def _get_stored_fields[T](value: T, key_maps: _KeyMaps[T]) -> tuple[str, Header]:
    """Return the stored name of the type of `value`, and its attributes by file key."""
    for name, (value_type, attributes) in key_maps.items():
        if type(value) is value_type:
            return name, {key: getattr(value, attribute) for key, attribute in attributes.items()}
    raise InputError(
        f"A classifier with your own prior or inference method cannot be saved, because a file holds no code; "
        f"got a {type(value).__name__}."
    )


def serialize_density(prior: Prior, prefix: str = "density") -> tuple[Arrays, Header]:
    """Return the arrays of a softmax prior and the header's `density` object."""
    family, fields = _get_stored_fields(prior, _FAMILIES)
    arrays: Arrays = {}
    parts = {}
    for key, value in fields.items():
        if isinstance(value, Prior):
            part_arrays, parts[key] = serialize_density(value, f"{prefix}/{key}")
            arrays |= part_arrays
        else:
            arrays[f"{prefix}/{key}"] = value
    return arrays, {"family": family, "parts": parts}


def deserialize_density(arrays: Arrays, header: Header, prefix: str = "density") -> Prior:
    """Invert `serialize_density`."""
    family, attributes = _FAMILIES[header["family"]]
    fields: dict[str, Prior | np.ndarray] = {}
    for key, attribute in attributes.items():
        name = f"{prefix}/{key}"
        if key in header["parts"]:
            fields[attribute] = deserialize_density(arrays, header["parts"][key], name)
        else:
            fields[attribute] = get_finite_array(arrays, name, *arrays[name].shape)
    return family(**fields)


def serialize_inference(inference: str | Method) -> str | Header:
    """Return the header's `inference` value."""
    if isinstance(inference, str):
        return inference
    method, settings = _get_stored_fields(inference, _METHODS)
    return {"method": method, "settings": settings}


def deserialize_inference(stored: str | Header) -> str | Method:
    """Invert `serialize_inference`."""
    if isinstance(stored, str):
        return stored
    method, attributes = _METHODS[stored["method"]]
    return method(**{attribute: stored["settings"][key] for key, attribute in attributes.items()})


def _convert_object_array(labels: np.ndarray) -> np.ndarray:
    """Convert a data frame's object array, which only a pickle could store."""
    return np.array(labels.tolist()) if labels.dtype == object else labels


def _serialize_mapping(mapping: Mapping | None, prefix: str) -> Arrays:
    items = {} if mapping is None else dict(mapping.items())
    if not items:
        return {}
    return {f"{prefix}/classes": np.array(list(items)), f"{prefix}/values": np.array(list(items.values()), float)}


def _deserialize_mapping(arrays: Arrays, prefix: str) -> dict | None:
    if f"{prefix}/classes" not in arrays:
        return None
    return dict(zip(arrays[f"{prefix}/classes"].tolist(), arrays[f"{prefix}/values"], strict=True))


def save_estimator(estimator: KShotClassifier, path: PathLike) -> None:
    """Write a fitted estimator."""
    if not hasattr(estimator, "classes_"):
        raise InputError("This KShotClassifier has not been fitted, so there is nothing to save.")
    training_set = estimator.training_set_
    arrays = {
        "x": training_set.x,
        "labels": _convert_object_array(training_set.labels),
        "weights": training_set.weights,
        "declared": _convert_object_array(training_set.declared),
        **_serialize_mapping(estimator.class_vectors, "class_vectors"),
        **_serialize_mapping(estimator.class_frequencies, "class_frequencies"),
    }
    if training_set.unlabelled is not None:
        arrays["unlabelled"] = training_set.unlabelled
    header: Header = {
        "seed": estimator.seed_,
        "feature_names": list(getattr(estimator, "feature_names_in_", ())),
        "inference": serialize_inference(estimator.inference),
    }
    prior_arrays: Arrays = {}
    if isinstance(estimator.prior, LearnedPrior):
        prior_arrays, header["prior"] = serialize_prior(estimator.prior)
    elif estimator.prior is not None:
        prior_arrays, header["density"] = serialize_density(estimator.prior)
    save_container(path, ESTIMATOR_FORMAT, arrays | prior_arrays, header)


def load_estimator(path: PathLike) -> KShotClassifier:
    """Read an estimator and refit it."""
    with open_container(path, ESTIMATOR_FORMAT) as (arrays, header):
        prior: Prior | LearnedPrior | None = None
        if "prior" in header:
            prior = deserialize_prior(arrays, header["prior"])
        elif "density" in header:
            prior = deserialize_density(arrays, header["density"])
        seed = int(header["seed"])
        estimator = KShotClassifier(
            prior,
            deserialize_inference(header["inference"]),
            seed,
            class_vectors=_deserialize_mapping(arrays, "class_vectors"),
            class_frequencies=_deserialize_mapping(arrays, "class_frequencies"),
        )
        _, estimator.n_features_in_ = arrays["x"].shape
        if header["feature_names"]:
            estimator.feature_names_in_ = np.array(header["feature_names"], object)
        training_set = TrainingSet(
            arrays["x"], arrays["labels"], arrays["weights"], arrays["declared"], arrays.get("unlabelled")
        )
        return estimator.fit_training_set(training_set, seed)
