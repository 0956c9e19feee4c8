"""Chapter 4: priors fitted to the softmax weights of 1,000 sets of 5 base classes.

python -m kshot_jax.main --config=configs/multiset.py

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

# Table 4.1 labels its 20- and 40-component rows "diag", but they behave like Table A.1's "full" ones.
TABLE_4_1 = (*GAUSSIANS, *SMALL_MIXTURES, "gmm20_diag", "gmm20_full", "gmm40_diag", "gmm40_full", "gmm70_full")
PROTOCOL = PAPER | {
    "concept.priors": (*TABLE_4_1, "gmm_superclass", *LAPLACES),
    "kshot.priors": (
        *GAUSSIANS,
        "gmm3_full",
        "gmm10_iso",
        "gmm10_full",
        "gmm20_full",
        "gmm_superclass",
        "laplace_diag",
    ),
    "kshot.tune_scale": ("*/map",),
    "sampling.priors": ("gauss_iso", "student_t", "gmm10_full"),
    "analyses": ("ridge_curves", "contexts", "clusters", "class_means"),
    "variants": (("Table 4.1", {}), ("Table A.1", {"multiset.num_sets": 100, "kshot.shots": (), "analyses": ()})),
}
THESIS = {
    "concept.priors": (*GAUSSIANS, "gmm3_full", "gmm10_iso", "gmm10_full", "gmm20_diag", "gmm20_full", "gmm70_full"),
    "kshot.priors": (*GAUSSIANS, "gmm10_full"),
    "kshot.episodes": 500,
    "sampling.priors": ("student_t", "gmm10_full"),
    "sampling.episodes": 100,
}


def get_config(preset: str = "") -> ConfigDict:
    return make_config(
        preset,
        {
            "name": "multiset",
            "title": "Multi-set training (chapter 4)",
            "multiset.num_sets": 1000,
            "multiset.set_size": 5,
            "kshot.tune_scale": (*GAUSSIANS_AT_MAP, "gmm3_full/map"),
            "analyses": ("ridge_curves", "class_means"),
        },
        paper=PROTOCOL,
        thesis=PROTOCOL | THESIS_NETWORK | THESIS,
        smoke=SMOKE | {"multiset.num_sets": 32},
    )
