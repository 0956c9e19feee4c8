"""Chapter 3: priors fitted to the one softmax layer of all the base classes.

python -m kshot_jax.main --config=configs/general.py

:thesis runs the thesis's protocol, with its main priors, on a network of the thesis's recipe.
docs/reproduction.md has its results.
"""

from ml_collections import ConfigDict

from kshot_jax.experiment.config.defaults import (
    GAUSSIANS,
    GAUSSIANS_AT_MAP,
    LAPLACES,
    PAPER,
    SMALL_MIXTURES,
    SMOKE,
    THESIS_NETWORK,
    make_config,
)

PROTOCOL = PAPER | {
    "concept.priors": (*GAUSSIANS, *SMALL_MIXTURES, "gmm_superclass", *LAPLACES),
    "kshot.priors": (*GAUSSIANS, "gmm3_iso", "gmm3_full", "gmm10_iso", "gmm10_full", "gmm_superclass", *LAPLACES),
    "sampling.priors": (*GAUSSIANS, "gmm3_iso", "laplace_diag"),
}
THESIS = {
    "kshot.episodes": 500,
    "kshot.priors": (*GAUSSIANS, "gmm3_full", "gmm10_full", "laplace_diag"),
    "kshot.tune_scale": (*GAUSSIANS_AT_MAP, "gmm10_full/map"),
    "sampling.priors": ("gauss_map", "student_t", "laplace_diag"),
    "sampling.episodes": 100,
    # The thesis fits its priors to the layer that the network was trained with.
    "variants": (
        ("The network's own layer", {"multiset.retrain": False}),
        ("A retrained layer", {"kshot.priors": GAUSSIANS, "sampling.priors": (), "analyses": ()}),
    ),
}


def get_config(preset: str = "") -> ConfigDict:
    return make_config(
        preset,
        {"name": "general", "title": "The general setup (chapter 3)", "analyses": ("ridge_curves", "weight_map")},
        paper=PROTOCOL,
        thesis=PROTOCOL | THESIS_NETWORK | THESIS,
        smoke=SMOKE,
    )
