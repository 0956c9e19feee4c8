"""Burgess et al.: a Gaussian fitted to a small network's own softmax layer, as the prior for new classes.

python -m kshot_jax.main --config=configs/oneshot.py

docs/reproduction.md has the results.
"""

from ml_collections import ConfigDict

from kshot_jax.experiment.config.defaults import SMOKE, make_config

# The paper's network has 30.4% on its training classes; ours is near that after this many epochs.
EARLY_STOPPING = {"network.epochs": 0.55}


def get_config(preset: str = "") -> ConfigDict:
    return make_config(
        preset,
        {
            "name": "oneshot",
            "title": "One-shot learning in discriminative neural networks (Burgess et al.)",
            "data.source": "cifar100",
            "data.split": "alphabetical",
            "network.architecture": "quick",
            "network.epochs": 8.0,
            "multiset.retrain": False,
            "concept.priors": ("gauss_informed", "gauss_spherical"),
            "kshot.shots": (1, 5, 20),
            "kshot.from_test": False,
            "kshot.reference": "gauss_informed/map",
            "kshot.episodes": 200,
            "kshot.methods": ("learned", "cosine_nn", "logreg_l2", "logreg_tuned", "logreg_temperature"),
            "sampling.priors": ("gauss_informed",),
            "sampling.inference": ("nuts", "advi", "advi-fullrank"),
            "sampling.episodes": 20,
            "analyses": ("lambda_sweep",),
        },
        paper={
            "concept.splits": 50,
            "kshot.shots": (1, 2, 5, 20, 50),
            "variants": (("Stopped near 30%", EARLY_STOPPING), ("Fully trained", {})),
        },
        smoke=SMOKE
        | {
            "network.epochs": 0.5,
            "data.per_class": 10,
            "concept.priors": ("gauss_informed", "gauss_spherical"),
            "sampling.priors": ("gauss_informed",),
            "sampling.inference": ("advi",),
        },
    )
