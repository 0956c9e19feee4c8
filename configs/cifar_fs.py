"""The standard CIFAR-FS benchmark: 64 / 16 / 20 classes, 15 queries, with a network trained on the 64 alone.

python -m kshot_jax.main --config=configs/cifar_fs.py
python -m kshot_jax.main --config=configs/cifar_fs.py:dinov2

:dinov2 trains nothing. It embeds the 10,000 test images with DINOv2-small, and saves them as features.npz.
:quick and :brief only train a small network and save its features, for fitting the classifier's hyperparameters.
"""

from ml_collections import ConfigDict

from kshot_jax.experiment.config.defaults import CIFAR_FS, SMOKE, make_config

ONLY_FEATURES = {"data.save_features": True, "network.mirror": False, "kshot.shots": (), "concept.priors": ()}


def get_config(preset: str = "") -> ConfigDict:
    return make_config(
        preset,
        CIFAR_FS | {"name": "cifar_fs", "title": "CIFAR-FS", "network.architecture": "wide", "network.epochs": 14.0},
        paper={"kshot.episodes": 10000},
        dinov2={
            "title": "CIFAR-FS on DINOv2 features",
            "data.backbone": "facebook/dinov2-small",
            "data.backbone_size": 112,
            "data.only_test": True,
            "data.save_features": True,
        },
        quick=ONLY_FEATURES | {"network.architecture": "quick", "network.epochs": 8.0},
        brief=ONLY_FEATURES | {"network.architecture": "thesis", "network.epochs": 5.0},
        smoke=SMOKE | {"network.epochs": 0.5, "data.per_class": 10, "sampling.priors": ()},
    )
