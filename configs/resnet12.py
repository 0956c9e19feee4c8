"""CIFAR-FS with ResNet-12, the field's standard small backbone. It needs a GPU.

python -m kshot_jax.main --config=configs/resnet12.py
"""

from ml_collections import ConfigDict

from kshot_jax.experiment.config.defaults import CIFAR_FS, SMOKE, make_config


def get_config(preset: str = "") -> ConfigDict:
    return make_config(
        preset,
        CIFAR_FS
        | {
            "name": "resnet12",
            "title": "CIFAR-FS with ResNet-12",
            "network.architecture": "resnet12",
            "network.epochs": 60.0,
            "network.shift": 4,
        },
        paper={"kshot.episodes": 10000},
        smoke=SMOKE | {"network.epochs": 0.5, "data.per_class": 4, "sampling.priors": ()},
    )
