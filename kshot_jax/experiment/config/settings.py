"""Validates a config before any work starts, and converts its sections to objects."""

import copy
import dataclasses
import difflib
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from kshot_jax.backbones.cnn import ARCHITECTURES, Architecture
from kshot_jax.backbones.network import MAX_IMAGE_SIZE
from kshot_jax.backbones.recipes import RECIPES, Recipe
from kshot_jax.data.splits import SPLITS
from kshot_jax.errors import InputError
from kshot_jax.evaluation.baselines import BASELINES
from kshot_jax.experiment.config.plugins import load_plugins
from kshot_jax.inference import METHODS, Advi, Method, Nuts
from kshot_jax.priors.family import Family
from kshot_jax.priors.selection import find_family, list_families


class ClassifierInputs(NamedTuple):
    """The inputs that the default classifier receives."""

    title: str
    prior: bool = False  # Learned from the base classes.
    names: bool = False
    pool: bool = False  # The queries, without their labels.
    examples: bool = True


CLASSIFIER_METHODS = {
    "learned": ClassifierInputs("Learned prior", prior=True),
    "no_prior": ClassifierInputs("No prior"),
    "names_only": ClassifierInputs("Names alone", names=True, examples=False),
    "names": ClassifierInputs("No prior, with names", names=True),
    "pool": ClassifierInputs("No prior, with the pool", pool=True),
    "names_pool": ClassifierInputs("No prior, with names and the pool", names=True, pool=True),
    "learned_names": ClassifierInputs("Learned prior, with names", prior=True, names=True),
    "learned_pool": ClassifierInputs("Learned prior, with the pool", prior=True, pool=True),
    "learned_names_pool": ClassifierInputs("Learned prior, with names and the pool", prior=True, names=True, pool=True),
}
JOINT_PRIOR = "joint"
SCALED_SUFFIX = "/scaled"  # Ends the key of a method whose prior has a tuned scale.
_SEED_FIELDS = ("seed", "data.split_seed", "network.seed")
_RANGES: dict[str, tuple[float, float]] = {
    "data.image_size": (16, MAX_IMAGE_SIZE),
    "data.backbone_size": (0, 1024),
    "data.feature_scale": (1e-6, 1e6),
    "data.per_class": (0, math.inf),
    "finetune.episodes": (0, 10**7),
    "finetune.learning_rate": (1e-9, 1),
    "top.dense": (1, 8192),
    "top.dropout": (0, 0.95),
    "top.epochs": (1e-6, 1e4),
    "network.dense": (1, 8192),
    "network.epochs": (1e-6, 1e4),
    "network.learning_rate": (1e-9, 10),
    "network.weight_decay": (0, 1000),
    "network.shift": (0, 15),
    "multiset.num_sets": (1, 10**6),
    "multiset.set_size": (0, 10**4),
    "multiset.hidden": (0, 4096),
    "multiset.variance": (0, 1e12),
    "concept.splits": (1, 10**4),
    "concept.held_out": (1, math.inf),
    "kshot.ways": (2, math.inf),
    "kshot.shots": (1, math.inf),
    "kshot.queries": (0, math.inf),
    "kshot.episodes": (1, 10**7),
    "kshot.restarts": (1, math.inf),
    "sampling.episodes": (0, 10**7),
    "sampling.warmup": (1, 10**6),
    "sampling.draws": (4, 10**6),
    "sampling.chains": (1, 1024),
}
_CHOICES: dict[str, Collection[str]] = {
    "data.split": SPLITS,
    "network.architecture": ARCHITECTURES,
    "network.recipe": RECIPES,
    "kshot.classes": ("new", "base"),
    "kshot.inference": METHODS,
    "sampling.inference": METHODS,
}
_NAME_LIST_FIELDS = (
    *("concept.priors", "kshot.priors", "kshot.inference", "kshot.methods"),
    *("sampling.priors", "sampling.inference", "analyses", "include", "kshot.tune_scale"),
)


def list_field_names(config: ConfigDict, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every field."""
    for name, value in config.items():
        yield from list_field_names(value, f"{prefix}{name}.") if isinstance(value, ConfigDict) else [prefix + name]


def check_field_name(config: ConfigDict, name: str) -> None:
    """Raise `InputError`, with the closest match, if `config` has no field `name`."""
    names = list(list_field_names(config))
    if name not in names:
        matches = difflib.get_close_matches(name, names, 1) or [known for known in names if known.endswith(f".{name}")]
        raise InputError(f"The config has no field '{name}'." + (f" Did you mean '{matches[0]}'?" if matches else ""))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return () if value is None else value if isinstance(value, tuple) else (value,)


def _deduplicate(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def resolve_family(config: ConfigDict, name: str) -> Family:
    """Return the built-in or user-defined family with this key."""
    return load_plugins(config).families.get(name) or find_family("gauss_informed" if name == JOINT_PRIOR else name)


def _add_plugins(config: ConfigDict) -> None:
    """Add the included methods and families to the run."""
    methods, families = load_plugins(config)
    kshot = config.kshot
    built_in_methods = {*CLASSIFIER_METHODS, *BASELINES}
    if conflicts := {*built_in_methods, *list_families(), JOINT_PRIOR} & {*methods, *families}:
        raise InputError(f"'{conflicts.pop()}' is the key of a built-in method or prior; rename yours.")
    # Paired intervals need the reference to run too.
    reference = (kshot.reference,) if config.include and kshot.reference in built_in_methods else ()
    kshot.methods = _deduplicate(*kshot.methods, *reference, *methods)
    if kshot.priors:
        kshot.priors = _deduplicate(*kshot.priors, *families)
    if kshot.tune_scale:
        kshot.tune_scale = _deduplicate(*kshot.tune_scale, *(f"{name}/map" for name in families))
    config.concept.priors = _deduplicate(*config.concept.priors, *families)


def _normalize_fields(config: ConfigDict) -> None:
    """Split lists of names, check the numeric ranges, and reduce each seed to 32 bits."""
    for field in _NAME_LIST_FIELDS:
        # The flag parser reads `a,b` as one item, and concatenates repeated flags.
        names = (name.strip(" ()[]'\"") for item in config[field] for name in str(item).split(","))
        config.update_from_flattened_dict({field: _deduplicate(*filter(None, names))})
    for field, (minimum, maximum) in _RANGES.items():
        for value in _as_tuple(config[field]):
            if isinstance(config[field], tuple) and type(value) is not int:
                raise InputError(f"{field} must list integers, as in --config.{field}=1,5; got {value!r}.")
            if not minimum <= value <= maximum:
                constraint = f">= {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
                raise InputError(f"{field} must be {constraint}, got {value}.")
    config.update_from_flattened_dict({field: config[field] % 2**32 for field in _SEED_FIELDS})
    config.kshot.shots = tuple(sorted(set(config.kshot.shots)))


def _check_choices(config: ConfigDict, analyses: Collection[str]) -> None:
    methods = (*CLASSIFIER_METHODS, *BASELINES, *load_plugins(config).methods)
    for field, choices in {**_CHOICES, "kshot.methods": methods, "analyses": analyses}.items():
        for value in _as_tuple(config[field]):
            if value not in choices:
                raise InputError(f"{field} must be one of {', '.join(choices)}; got '{value}'.")
    reference = config.kshot.reference
    prior, _, inference = reference.removesuffix(SCALED_SUFFIX).partition("/")
    if reference not in methods and inference not in METHODS:
        raise InputError(
            f"kshot.reference must be one of {', '.join(methods)}, or a key such as gauss_iso/map; got '{reference}'."
        )
    if inference and prior not in CLASSIFIER_METHODS:
        resolve_family(config, prior)
    for name in list_prior_names(config):
        resolve_family(config, name)
    for name in config.sampling.inference:
        resolve_inference_method(config, name)


def _check_combinations(config: ConfigDict) -> None:
    multiset = config.multiset
    if config.top.dense and (config.data.backbone or not ARCHITECTURES[config.network.architecture].dense_widths):
        raise InputError("top.dense needs network.architecture 'thesis' or 'quick', and no data.backbone.")
    if config.finetune.episodes and (config.data.backbone or config.top.dense or not multiset.retrain):
        raise InputError(
            "finetune.episodes cannot be combined with data.backbone, top.dense or multiset.retrain=False."
        )
    if config.top.dense and config.network.mirror:
        raise InputError("top.dense cannot be combined with network.mirror.")
    if multiset.set_size == 1 or (multiset.num_sets > 1 and not multiset.set_size):
        raise InputError(
            f"multiset.set_size must be >= 2, or 0 (all base classes) with num_sets=1; got {multiset.set_size}."
        )
    if multiset.hidden and multiset.num_sets < 8:
        raise InputError(f"multiset.num_sets must be >= 8 to hold out sets of hidden layers, got {multiset.num_sets}.")
    if not multiset.retrain and (multiset.num_sets > 1 or multiset.hidden):
        raise InputError("multiset.retrain=False needs num_sets=1 and hidden=0; start from configs/general.py.")
    if JOINT_PRIOR in list_prior_names(config) and not (multiset.hidden and multiset.set_size == config.kshot.ways):
        raise InputError("The prior 'joint' needs multiset.hidden > 0, and kshot.ways equal to multiset.set_size.")


def validate_runs(config: ConfigDict, analyses: Collection[str]) -> dict[str, ConfigDict]:
    """Return the validated config of each variant, by label."""
    runs: dict[str, ConfigDict] = {}
    for variant in config.variants or [("", {})]:
        if not (isinstance(variant, tuple) and len(variant) == 2 and isinstance(variant[1], dict)):
            raise InputError(f"variants must hold (label, {{field: value}}) pairs, or be '()'; got {variant!r}.")
        label, overrides = variant
        run = copy.deepcopy(config)
        for field, value in overrides.items():
            check_field_name(run, field)
            try:
                run.update_from_flattened_dict({field: value})
            except TypeError as error:
                raise InputError(f"The variant '{label}' cannot set {field} to {value!r}.") from error
        _normalize_fields(run)
        _add_plugins(run)
        _check_choices(run, analyses)
        _check_combinations(run)
        if runs.setdefault(str(label), run) is not run:
            raise InputError(f"Two variants have the label '{label}'.")
    return runs


def list_prior_names(config: ConfigDict) -> tuple[str, ...]:
    """Return the keys of the families that any stage uses."""
    episode_priors = (*config.kshot.priors, *config.sampling.priors) if config.kshot.shots else ()
    names = _deduplicate(*config.concept.priors, *episode_priors)
    return tuple(name for name in names if name not in CLASSIFIER_METHODS)


def needs_class_vectors(config: ConfigDict) -> bool:
    """Return whether any method uses the classes' names."""
    names = (*config.kshot.methods, *config.sampling.priors)
    return any(CLASSIFIER_METHODS[name].names for name in names if name in CLASSIFIER_METHODS)


def resolve_network(network: ConfigDict) -> tuple[Architecture, Recipe]:
    """Return the architecture and the recipe of the config's `network` section, with its overrides applied."""
    architecture = ARCHITECTURES[network.architecture]
    fields = ("epochs", "learning_rate", "weight_decay", "flip", "shift")
    overrides = {field: network[field] for field in fields if network[field] is not None}
    return (
        dataclasses.replace(architecture, dense_widths=network.dense or architecture.dense_widths),
        dataclasses.replace(RECIPES[network.recipe], **overrides),
    )


def resolve_inference_method(config: ConfigDict, name: str) -> Method:
    """Return the inference method with this key, with the config's `sampling` settings."""
    method = METHODS[name]
    sampling = config.sampling
    if isinstance(method, Nuts):
        method = Nuts(sampling.warmup, sampling.draws, sampling.chains)
    if isinstance(method, Advi):
        method = dataclasses.replace(method, draws=sampling.draws)
    return dataclasses.replace(method, weight_space=sampling.weight_space and method.total_draws > 1)
