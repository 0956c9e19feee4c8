"""Chapter 5: heads with one hidden layer, retrained on 100 sets of 5, with a prior for each layer.

python -m kshot_jax.main --config=configs/nonlinear.py

docs/reproduction.md has the results.
"""

from ml_collections import ConfigDict

from kshot_jax.experiment.config.defaults import GAUSSIANS, PAPER, SMOKE, make_config

MAP_ONLY = {"sampling.priors": (), "analyses": ()}
# Figs. 5.4 and 5.5 have 20 sets of classes and no restarts.
MANY_SHOTS = MAP_ONLY | {
    "kshot.shots": (1, 100, 500),
    "kshot.episodes": 20,
    "kshot.restarts": 1,
    "kshot.priors": ("gauss_map",),
    "kshot.methods": ("learned", "logreg_tuned", "logreg_temperature"),
}
LINEAR = MAP_ONLY | {"multiset.hidden": 0, "kshot.inference": ("map",), "concept.splits": 5}
SECTION_5_3 = MAP_ONLY | {
    "multiset.num_sets": 1000,
    "concept.splits": 2,
    "concept.priors": ("gauss_iso", "gauss_map", "joint"),
}


def get_config(preset: str = "") -> ConfigDict:
    return make_config(
        preset,
        {
            "name": "nonlinear",
            "title": "Non-linear classifiers (chapter 5)",
            "multiset.num_sets": 100,
            "multiset.set_size": 5,
            "multiset.hidden": 5,
            "concept.priors": GAUSSIANS,
            "kshot.episodes": 100,
            "kshot.inference": ("adam",),
            "kshot.tune_scale": (),
            "sampling.priors": ("gauss_map",),
            "sampling.episodes": 20,
        },
        paper=PAPER
        | {
            "analyses": ("hidden_sizes",),
            "variants": (
                ("Hidden layer", {}),
                ("Linear", LINEAR),
                ("Many shots, new classes", MANY_SHOTS),
                ("Many shots, base classes", MANY_SHOTS | {"kshot.classes": "base"}),
                ("1,000 sets and a joint prior", SECTION_5_3),
            ),
        },
        smoke=SMOKE | {"multiset.num_sets": 32, "concept.priors": ("gauss_iso", "joint")},
    )
