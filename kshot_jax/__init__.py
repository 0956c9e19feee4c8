"""Bayesian k-shot classification. Names are imported on first use, so that importing the package is instant."""

import importlib
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "errors": ("InputError",),
    "priors.gaussian": ("isotropic_prior",),
    "inference": ("Adam", "Advi", "Map", "Nuts"),
    "backbones.embed": ("embed",),
    "backbones.names": ("embed_names",),
    "priors.base": ("Prior", "pytree"),
    "priors.family": ("Family", "grid"),
    "priors.fit_prior": ("fit_prior",),
    "data.episodes": ("sample_episodes",),
    "evaluation.metrics": ("compare_episodes", "score_episodes"),
    "evaluation.own_methods": ("Learner",),
    "classifier.posterior": ("diagnostics_of", "fit_posterior", "predict_log_probs"),
    "classifier.chains": ("to_arviz",),
    "classifier.suggest": ("suggest",),
    "classifier.episodes": ("predict_episodes",),
    "classifier.extension": ("extend_head",),
    "classifier.learn_prior": ("learn_prior",),
    "retraining.multiset": ("retrain_sets",),
    "estimator": ("KShotClassifier",),
    "store.models": ("PhotoModel", "load_model", "save_model"),
    "store.priors": ("load_prior", "save_prior"),
    "photos.checking": ("check_model",),
    "photos.sorting": ("sort_photos",),
    "photos.suggesting": ("suggest_photos",),
    "photos.teaching": ("fit_photos", "photo_prior", "update_model"),
    "photos.labelling": ("predict_photos",),
    "photos.evaluating": ("evaluate_photos",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)  # noqa: PLE0605


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
