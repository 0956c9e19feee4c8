"""The packaged network, before and after fine-tuning on base-class episodes through the classifier.

python -m kshot_jax.main --config=configs/finetune.py

docs/reproduction.md has the results.
"""

from ml_collections import ConfigDict

from kshot_jax.experiment.config.defaults import SMOKE, make_config


def make_variants(episode_count: int) -> dict[str, object]:
    """Return the `variants` field that compares the network before and after fine-tuning."""
    return {"variants": (("As packaged", {}), ("Fine-tuned", {"finetune.episodes": episode_count}))}


def get_config(preset: str = "") -> ConfigDict:
    no_priors = {"concept.priors": (), "sampling.priors": ()}
    return make_config(
        preset,
        {
            "name": "finetune",
            "title": "Fine-tuning through the classifier",
            "data.source": "cifar100",
            "kshot.shots": (1, 5),
            "kshot.queries": 15,
            "kshot.methods": ("learned", "no_prior", "logreg_temperature"),
            "kshot.reference": "logreg_temperature",
        }
        | no_priors
        | make_variants(300),
        paper={"kshot.episodes": 10000} | make_variants(5000),
        smoke=SMOKE | {"data.per_class": 10} | no_priors | make_variants(2),
    )
