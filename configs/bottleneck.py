"""Chapter 6: five widths of the feature layer. The networks share the packaged network's trained convolutions.

python -m kshot_jax.main --config=configs/bottleneck.py
python -m kshot_jax.main --config=configs/bottleneck.py:separate    # trains whole networks: hours on a CPU

docs/reproduction.md has the results.
"""

from ml_collections import ConfigDict

from kshot_jax.experiment.config.defaults import GAUSSIANS, PAPER, SMALL_MIXTURES, SMOKE, THESIS_NETWORK, make_config

type Variant = tuple[str, dict[str, object]]

LAYERS = {20: (256, 128, 20), 40: (256, 128, 40), 60: (256, 128, 60), 128: (256, 128), 256: (256, 256)}
TABLE_6_2: dict[str, object] = {
    "kshot.ways": 20,
    "kshot.shots": (5,),
    "kshot.episodes": 100,
    "kshot.priors": (),
    "concept.priors": (),
    "kshot.methods": ("logreg_tuned",),
}


def make_variant(field: str, width: int, overrides: dict[str, object] | None = None, suffix: str = "") -> Variant:
    """Return the variant that sets `field` to the dense layers with `width` features."""
    return f"{width} features{suffix}", {field: LAYERS[width], **(overrides or {})}


def make_protocol(field: str) -> dict[str, object]:
    """Return the chapter's full protocol; `field` is `top.dense` or `network.dense`."""
    all_priors: dict[str, object] = {"concept.priors": (*GAUSSIANS, *SMALL_MIXTURES)}
    variants = (
        make_variant(field, 20),
        make_variant(field, 40, all_priors | {"analyses": ("feature_map",)}),
        make_variant(field, 60),
        make_variant(field, 128, all_priors | {"analyses": ("feature_map", "explained_variance")}),
        make_variant(field, 256, all_priors),
        *(
            make_variant(field, width, TABLE_6_2 | {"kshot.classes": classes}, f", 20-way, {classes} classes")
            for classes in ("base", "new")
            for width in (128, 40, 20)
        ),
    )
    return {**PAPER, "kshot.episodes": 200, "variants": variants}


def get_config(preset: str = "") -> ConfigDict:
    return make_config(
        preset,
        {
            "name": "bottleneck",
            "title": "The bottleneck layer (chapter 6)",
            "data.source": "cifar100",
            "concept.priors": GAUSSIANS,
            "kshot.priors": ("gauss_iso", "gauss_map"),
            "kshot.methods": ("learned", "logreg_tuned", "logreg_temperature"),
            "sampling.priors": (),
            "variants": tuple(make_variant("top.dense", width) for width in LAYERS),
        },
        paper=make_protocol("top.dense"),
        separate=THESIS_NETWORK | make_protocol("network.dense"),
        smoke=SMOKE
        | {
            "network.epochs": 0.5,
            "top.epochs": 2.0,
            "data.per_class": 10,
            "sampling.priors": (),
            "variants": (make_variant("top.dense", 20), make_variant("top.dense", 256)),
        },
    )
