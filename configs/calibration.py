"""What decides the calibration of the thesis's priors: one factor varies at a time.

python -m kshot_jax.main --config=configs/calibration.py

docs/reproduction.md has the results.
"""

from ml_collections import ConfigDict

from kshot_jax.experiment.config.defaults import SMOKE, THESIS_NETWORK, make_config

NEW_TOP = {"data.source": "cifar100", "top.dense": (256, 128)}
# The report draws a panel for each factor of variants that are labelled "Factor: level".
VARIANTS = (
    ("Network's recipe: fast", {}),
    ("Network's recipe: thesis", THESIS_NETWORK),
    ("Episodes' classes: new", {}),
    ("Episodes' classes: base", {"kshot.classes": "base"}),
    *((f"Features times: {scale:g}", {"data.feature_scale": scale}) for scale in (0.25, 1.0, 4.0)),
    *((f"Dropout: {rate:g}", NEW_TOP | {"top.dropout": rate}) for rate in (0.0, 0.5)),
    *((f"Weight decay, as a variance: {value:g}", {"multiset.variance": value}) for value in (0.01, 0.1, 1.0, 10.0)),
)


def get_config(preset: str = "") -> ConfigDict:
    return make_config(
        preset,
        {
            "name": "calibration",
            "title": "What decides calibration",
            "multiset.num_sets": 96,
            "multiset.set_size": 5,
            "concept.priors": ("gauss_iso",),
            "concept.splits": 1,
            "kshot.shots": (1, 5),
            "kshot.episodes": 200,
            "kshot.methods": ("logreg_tuned",),
            "sampling.priors": (),
            "variants": VARIANTS,
        },
        paper={"kshot.episodes": 2000},
        smoke=SMOKE | {"multiset.num_sets": 32, "sampling.priors": (), "variants": VARIANTS[2:4] + VARIANTS[-2:]},
    )
